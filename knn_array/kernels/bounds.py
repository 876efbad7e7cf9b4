"""The error bounds of the screens that score with a matrix product or a float32 sum."""

from __future__ import annotations

from ..core.devices import Array, Place

FLOAT32 = 2.0**-24
FLOAT64 = 2.0**-53
# TF32 keeps 10 bits of each operand. A setting outside the library can turn it on at any time.
TF32 = 2.0**-10
# Covers whatever underflows, or is flushed to zero, in a float32 sum of products.
UNDERFLOW = 2.0**-80
# Stands in for an infinite horizon: farther than any two points of the box.
BEYOND = 2.0**60


def product_error(width: int, rounding: float, operands: float = 0.0) -> float:
    """The relative error of a dot product, in any order, whose operands were rounded too."""
    return 1.1 * (width + 8) * rounding + 2.1 * operands


class ProductBound:
    """For scores |x|^2 - 2 q.x that are wrong by at most error * |x| * (|x| + 2 |q|)."""

    def __init__(self, place: Place, points: Array, error: float, longest: float = BEYOND) -> None:
        self.xp = xp = place.xp
        self.squares = xp.vecdot(points, points)
        self.lengths = xp.sqrt(self.squares)
        self.error, self.longest = error, place.full(1, longest)
        self.fine = product_error(points.shape[1], 2 * FLOAT64)

    def _slack(self, horizon: Array) -> Array:
        # A row within the horizon is no longer than |q| + horizon, so outliers cost nothing.
        length = self.xp.minimum(self.lengths + horizon, self.longest)
        coarse = self.error * length * (length + 2.0 * self.lengths)
        return coarse + self.fine * (length + self.lengths) ** 2 + UNDERFLOW

    def horizon(self, scores: Array) -> Array:
        square = self.xp.abs(scores + self.squares)
        return self.xp.sqrt(square + 1.25 * self._slack(self.xp.sqrt(square))) * (1 + 1e-9)

    def threshold(self, horizon: Array) -> Array:
        horizon = self.xp.where(horizon < BEYOND, horizon, BEYOND)
        return horizon * horizon - self.squares + self._slack(horizon)

    def floors(self, scores: Array, horizon: Array) -> Array:
        squares = scores + (self.squares - self._slack(horizon))[:, None]
        return self.xp.sqrt(self.xp.where(squares > 0.0, squares, 0.0))


class SumBound:
    """For scores that are the distance itself, from float32 coordinates and float32 sums."""

    def __init__(self, place: Place, points: Array) -> None:
        self.xp = xp = place.xp
        self.relative = 1 + 4 * product_error(points.shape[1], FLOAT32)
        self.absolute = 4 * FLOAT32 * xp.sum(xp.abs(points), axis=1) + UNDERFLOW

    def horizon(self, scores: Array) -> Array:
        return self.threshold(scores)

    def threshold(self, horizon: Array) -> Array:
        return (horizon + self.absolute) * self.relative

    def floors(self, scores: Array, horizon: Array) -> Array:
        return scores / self.relative - self.absolute[:, None]
