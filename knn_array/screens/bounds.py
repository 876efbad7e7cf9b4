"""The error bounds of the screens that score with a matrix product or a float32 sum."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from ..devices.device import Array

# This is the relative rounding error of float32.
FLOAT32 = 2.0**-24
# This is the relative rounding error of float64.
FLOAT64 = 2.0**-53
# TF32 keeps 10 bits of each operand. A setting outside the library can turn it on at any time.
TF32 = 2.0**-10
# Tensor cores truncate as they sum: published models of them stay within this for each term.
TENSOR_CORE = 2.0**-22
# Longer rows are summed in pieces, or the worst case of their rounding would let every row pass.
LONGEST_SUM = 2048
# This covers whatever underflows, or is flushed to zero, in a float32 sum of products.
UNDERFLOW = 2.0**-80
# This covers the same in a distance that is not squared.
ROOT_OF_UNDERFLOW = 2.0**-40
# This stands in for an infinite horizon. It is farther than any two points of the box.
BEYOND = 2.0**60
# Padding scores infinity, and must pass no threshold. Float32 holds this.
LARGEST_SCORE = 2.0**127


class Bound(Protocol):
    """How a batch of queries' scores relate to their distances in the space."""

    def horizon(self, scores: Array) -> Array:
        """Guess a distance that covers a row with this score."""

    def threshold(self, horizon: Array) -> Array:
        """Return a score that no row within the horizon exceeds, by proof."""


def horizon_and_threshold(xp: Any, bound: Bound, kth: Array, reach: Array) -> tuple[Array, Array]:
    """Return the horizons and their thresholds.

    Without a reach, the k-th score sets the horizon.
    """
    guess = bound.horizon(kth)
    horizon = xp.where(reach == math.inf, xp.where(kth == math.inf, kth, guess), reach)
    return horizon, xp.minimum(bound.threshold(horizon), LARGEST_SCORE)


def product_error(width: int, rounding: float, operands: float = 0.0) -> float:
    """Return the relative error of a dot product in any order, whose operands were rounded too."""
    return 1.1 * (width + 8) * rounding + 2.1 * operands


def summed(pieces: Iterator[Array]) -> Array:
    """Add up the pieces of a long sum. Its error is then one piece's, and a term for each other."""
    total = next(pieces)
    for piece in pieces:
        total += piece
    return total


class ProductBound:
    """The bound of scores |x|^2 - 2 q.x that are wrong by at most error * |x| * (|x| + 2 |q|)."""

    def __init__(
        self, xp: Any, squares: Array, own_error: float, error: float, longest: float = BEYOND
    ) -> None:
        """`squares` are the queries' |q|^2, with a relative error of `own_error`."""
        self.xp = xp
        self.squares = squares
        self.lengths = self.xp.sqrt(squares)
        self.error = error
        self.longest = longest
        self.fine = own_error + 16 * FLOAT64

    def _slack(self, horizon: Array) -> Array:
        # A row within the horizon is no longer than |q| + horizon, so outliers cost nothing.
        length = self.xp.minimum((self.lengths + horizon) * (1 + self.fine), self.longest)
        coarse = self.error * length * (length + 2.0 * self.lengths)
        return coarse + self.fine * self.xp.square(length + self.lengths) + UNDERFLOW

    def horizon(self, scores: Array) -> Array:
        square = self.xp.abs(scores + self.squares)
        return self.xp.sqrt(square + 1.25 * self._slack(self.xp.sqrt(square))) * (1 + 1e-9)

    def threshold(self, horizon: Array) -> Array:
        horizon = self.xp.where(horizon < BEYOND, horizon, BEYOND)
        return horizon * horizon - self.squares + self._slack(horizon)

    def floors(self, scores: Array, horizon: Array) -> Array:
        """Return a floor under the distance of a row within the horizon that has this score."""
        squares = scores + (self.squares - self._slack(horizon))[:, None]
        return self.xp.sqrt(self.xp.where(squares > 0.0, squares, 0.0))


class SumBound:
    """The bound of scores that are the distance itself, from float32 coordinates and sums."""

    def __init__(self, sizes: Array, width: int) -> None:
        """`sizes` are the queries' 1-norms."""
        self.relative = 1 + 4 * product_error(width, FLOAT32)
        self.absolute = 4 * FLOAT32 * sizes + ROOT_OF_UNDERFLOW

    def horizon(self, scores: Array) -> Array:
        return self.threshold(scores)

    def threshold(self, horizon: Array) -> Array:
        return (horizon + self.absolute) * self.relative


class Rounding(NamedTuple):
    """The terms of the bound for rows that are rounded to float16 or int8.

    Each reference's score is lowered by `penalty` times its squared residual. That and a squared
    distance larger by the share `slack` cover the residual, whatever it is. The cover is tightest
    where the residual is `slack` times the distance.
    """

    width: int
    slack: float
    error: float  # This is the relative error of a score's own arithmetic.
    caution: float  # A guess allows for this share of the worst that rounding can do.

    @property
    def penalty(self) -> float:
        return 2 + 1 / self.slack


def rounding_to_halves(width: int) -> Rounding:
    """Return the bound's terms for float16 rows of that width."""
    return Rounding(width, 2.0**-9, product_error(width, TENSOR_CORE), 1.0)


def rounding_to_bytes(width: int) -> Rounding:
    """Return the bound's terms for int8. Products are exact, and roundings mostly cancel."""
    return Rounding(width, 2.0**-7, product_error(8, FLOAT32), min(1.0, 3 / math.sqrt(width)))


class RoundedBound:
    """The bound of products of float16 or int8 points, which are `gain` times the coordinates.

    `squares` are the rounded queries' squared lengths, and `losses` their squared residuals.
    """

    def __init__(
        self, xp: Any, squares: Array, losses: Array, rounding: Rounding, gain: float
    ) -> None:
        own_error = product_error(rounding.width, FLOAT64)
        self.rounded = ProductBound(xp, squares, own_error, 1.125 * rounding.error)
        self.rounding = rounding
        self.gain = gain
        # The second term covers the float64 rounding of the coordinates themselves.
        self.residuals = 1.001 * xp.sqrt(losses) + 2.0**-40 * self.rounded.lengths

    def _widened(self, distance: Array, share: float) -> Array:
        growth = math.sqrt(1 + share * self.rounding.slack) + 2.0**-40
        return (distance + share * self.residuals) * growth

    def horizon(self, scores: Array) -> Array:
        return self._widened(self.rounded.horizon(scores), self.rounding.caution) / self.gain

    def threshold(self, horizon: Array) -> Array:
        return self.rounded.threshold(self._widened(horizon * self.gain, 1.0))
