"""The error bounds of the screens that score with a matrix product or a float32 sum."""

from __future__ import annotations

import math

from ..devices.places import Array, Place, place_of

FLOAT32 = 2.0**-24
FLOAT64 = 2.0**-53
# TF32 keeps 10 bits of each operand. A setting outside the library can turn it on at any time.
TF32 = 2.0**-10
# Tensor cores truncate as they sum: published models of them stay within this for each term.
TENSOR_CORE = 2.0**-22
# float16 values below this are stored as 0.
HALF_FLUSH = 2.0**-14
# Covers whatever underflows, or is flushed to zero, in a float32 sum of products.
UNDERFLOW = 2.0**-80
# Stands in for an infinite horizon: farther than any two points of the box.
BEYOND = 2.0**60


def product_error(width: int, rounding: float, operands: float = 0.0) -> float:
    """The relative error of a dot product, in any order, whose operands were rounded too."""
    return 1.1 * (width + 8) * rounding + 2.1 * operands


class ProductBound:
    """For scores |x|^2 - 2 q.x that are wrong by at most error * |x| * (|x| + 2 |q|)."""

    def __init__(
        self, squares: Array, own_error: float, error: float, longest: float = BEYOND
    ) -> None:
        """`squares` are the queries' |q|^2, with a relative error of `own_error`."""
        self.xp = place_of(squares).xp
        self.squares, self.lengths = squares, self.xp.sqrt(squares)
        self.error, self.longest = error, longest
        self.fine = own_error + 16 * FLOAT64

    def _slack(self, horizon: Array) -> Array:
        # A row within the horizon is no longer than |q| + horizon, so outliers cost nothing.
        length = self.xp.minimum((self.lengths + horizon) * (1 + self.fine), self.longest)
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

    def __init__(self, sizes: Array, width: int) -> None:
        """`sizes` are the queries' 1-norms."""
        self.relative = 1 + 4 * product_error(width, FLOAT32)
        self.absolute = 4 * FLOAT32 * sizes + UNDERFLOW

    def horizon(self, scores: Array) -> Array:
        return self.threshold(scores)

    def threshold(self, horizon: Array) -> Array:
        return (horizon + self.absolute) * self.relative

    def floors(self, scores: Array, horizon: Array) -> Array:
        return scores / self.relative - self.absolute[:, None]


class HalfBound:
    """For products of float16 points, which are `gain` times the space's coordinates, rounded.

    A reference's rounded point is within loss * (its length) + flush of its true one, and each
    query's loss is measured. The rest is the triangle inequality.
    """

    def __init__(self, squares: Array, losses: Array, loss: float, width: int, gain: float) -> None:
        self.rounded = ProductBound(
            squares, product_error(width, FLOAT64), product_error(width, TENSOR_CORE)
        )
        self.gain, self.loss = gain, 1.01 * loss + 2.0**-40
        own = self.rounded.xp.sqrt(losses) + math.sqrt(width) * HALF_FLUSH
        self.fixed = 1.01 * own + self.loss * self.rounded.lengths

    @staticmethod
    def relative_loss(place: Place, squares: Array, losses: Array, width: int) -> float:
        xp, flush = place.xp, math.sqrt(width) * HALF_FLUSH
        beyond = xp.maximum(xp.sqrt(losses) - flush, 0.0)
        return float(xp.max(beyond / xp.maximum(xp.sqrt(squares), HALF_FLUSH)))

    def _widened(self, distance: Array) -> Array:
        return distance * (1 + self.loss) + self.fixed

    def horizon(self, scores: Array) -> Array:
        return self._widened(self.rounded.horizon(scores)) / self.gain

    def threshold(self, horizon: Array) -> Array:
        return self.rounded.threshold(self._widened(horizon * self.gain))

    def floors(self, scores: Array, horizon: Array) -> Array:
        scaled = self.rounded.xp.minimum(horizon * self.gain, BEYOND)
        widened = self._widened(scaled)
        margin = widened - scaled
        return (self.rounded.floors(scores, widened) - margin[:, None]) / self.gain
