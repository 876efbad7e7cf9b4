"""The arithmetic of each distance: terms by feature, combined left to right, then finished.

`xp` is an Array API namespace or the vector namespace of the CPU kernels, so one definition
serves both. `w` has the feature's parameters, with its weight first. `d` is the number of features.
"""

import functools
import math
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..devices.device import Array

type Terms = Callable[[Any, Array, Array, Array], tuple[Array, ...]]
# Powers up to this are repeated multiplications, which round alike on every device.
LARGEST_MULTIPLIED_POWER = 16
# A fold that is to be compiled may use only these. Every kernel's namespace has them.
FUNCTIONS = "abs", "astype", "maximum", "minimum", "sqrt", "square", "where"
OPERATORS = "add radd sub rsub mul rmul truediv neg and or xor lt le gt ge eq ne".split()  # noqa: SIM905
_Traced = type("value", (), {f"__{name}__": lambda self, *_: self for name in OPERATORS})
_TRACED = types.SimpleNamespace(float64=None, **{name: lambda *_: _Traced() for name in FUNCTIONS})


@dataclass(frozen=True)
class Fold:
    """A distance as terms for each feature, which are added left to right and then finished."""

    name: str
    terms: Terms
    finish: Callable[..., Array] = lambda xp, d, total: total
    largest: bool = False  # The terms are combined by their maximum, not by their sum.
    parameters: int = 0  # Each feature has this many numbers of its own.
    compilable: bool = True  # It uses only correctly rounded operations.

    def __post_init__(self) -> None:
        """Refuse now a fold that no kernel could run, and not on the first large job."""
        value = _Traced()
        try:
            if self.compilable:
                self.finish(_TRACED, value, *self.terms(_TRACED, value, value, [value] * 2))
        except (AttributeError, TypeError) as error:
            raise TypeError(
                f"The fold {self.name} uses what a kernel lacks ({error}); write it with "
                f"{', '.join(FUNCTIONS)} and operators, or pass compilable=False."
            ) from error

    def terms_at(self, a: float, b: float) -> list[float]:
        return [float(t[0]) for t in self.terms(np, np.full(1, a), np.full(1, b), np.ones((2, 1)))]

    @property
    def suits_sparse(self) -> bool:
        """Whether the features that are 0 in both rows can be added together, in any order."""
        return not (self.parameters and any(self.terms_at(0, 0)))

    def from_counts(self, xp: Any, d: Any, first: Array, second: Array, both: Array) -> Array:
        """Return the distance between binary rows, from the ones in each and the ones in both."""
        counts = {(1, 1): lambda: both, (1, 0): lambda: first - both, (0, 1): lambda: second - both}
        columns = zip(*(self.terms_at(*pair) for pair in counts), strict=True)
        chosen = (
            [count() for count, term in zip(counts.values(), terms, strict=True) if term]
            for terms in columns
        )
        return self.finish(xp, d, *(functools.reduce(operator.add, parts) for parts in chosen))

    def __reduce__(self) -> tuple[Any, ...]:
        return fold_named, (self.name,)


def _ratio(xp: Any, above: Array, below: Array) -> Array:
    """Divide, with 0 / 0 taken as 0."""
    return above / xp.where(below == 0.0, 1.0, below)


def _count(xp: Any, condition: Array) -> Array:
    return xp.astype(condition, xp.float64)


def _squares(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array]:
    difference = a - b
    difference *= difference
    return (difference,)


def _squares_and_overlap(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    return *_squares(xp, a, b, w), xp.abs(a * b)


def _cosine(xp: Any, d: Array, squares: Array, overlap: Array) -> Array:
    """Finish the distance.

    Rows with nothing in common are exactly 1 apart, whatever the rounding.
    """
    return xp.where(overlap == 0.0, 1.0, squares * 0.5)


def _gaps(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array]:
    return (xp.abs(a - b),)


def _overlap(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    """Count the features that are true in just one row, and those that are true in both."""
    a, b = a != 0.0, b != 0.0
    return _count(xp, a ^ b), _count(xp, a & b)


def _table(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array, Array, Array]:
    """Count the features true only in the first row, only in the second, and in both."""
    first, second = a != 0.0, b != 0.0
    return (
        _count(xp, first & (b == 0.0)),
        _count(xp, second & (a == 0.0)),
        _count(xp, first & second),
    )


def _yule(xp: Any, d: Array, first: Array, second: Array, both: Array) -> Array:
    crossed = first * second
    return _ratio(xp, crossed * 2.0, both * (d - first - second - both) + crossed)


def _present_squares(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    (square,) = _squares(xp, a, b, w)
    present = square == square
    return xp.where(present, square, 0.0), _count(xp, present)


def _weighted_present_squares(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array, Array, Array]:
    square, present = _present_squares(xp, a, b, w)
    return w[0] * square, w[0] * present, present * 0.0 + w[0]


def _gower(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    """Weigh a gap's share of the range w[1], at most 1. With a range of 0, any gap counts as 1."""
    gap = xp.abs(a - b)
    weight = w[0] * _count(xp, gap == gap)
    share = _ratio(xp, xp.where(gap <= w[1], gap, 0.0), w[1])
    return weight * xp.where(gap <= w[1], share, 1.0), weight


def _mean(xp: Any, d: Array, total: Array, weight: Array) -> Array:
    return xp.where(weight == 0.0, math.inf, _ratio(xp, total, weight))


def _root(xp: Any, d: Array, total: Array) -> Array:
    return xp.sqrt(total)


def _quotient(xp: Any, d: Array, above: Array, below: Array) -> Array:
    return _ratio(xp, above, below)


def _scaled_root(xp: Any, d: Array, total: Array, present: Array) -> Array:
    return xp.where(present == 0.0, math.inf, xp.sqrt(_ratio(xp, total, present) * d))


_FOLDS = {
    fold.name: fold
    for fold in (
        Fold("sqeuclidean", _squares),
        Fold("euclidean", _squares, _root),
        Fold("cosine", _squares_and_overlap, _cosine),
        Fold("manhattan", _gaps),
        Fold("chebyshev", _gaps, largest=True),
        Fold("inner_product", lambda xp, a, b, w: (a * b,), lambda xp, d, total: 0.0 - total),
        Fold("hamming", lambda xp, a, b, w: (_count(xp, a != b),), lambda xp, d, n: n / d),
        Fold("jaccard", _overlap, lambda xp, d, one, both: _ratio(xp, one, one + both)),
        Fold("dice", _overlap, lambda xp, d, one, both: _ratio(xp, one, both * 2.0 + one)),
        Fold("rogerstanimoto", _overlap, lambda xp, d, one, both: one * 2.0 / (d + one)),
        Fold("russellrao", _overlap, lambda xp, d, one, both: (d - both) / d),
        Fold(
            "sokalsneath",
            _overlap,
            lambda xp, d, one, both: _ratio(xp, one * 2.0, both + one * 2.0),
        ),
        Fold("yule", _table, _yule),
        Fold("tanimoto", lambda xp, a, b, w: (xp.abs(a - b), xp.maximum(a, b)), _quotient),
        Fold("canberra", lambda xp, a, b, w: (_ratio(xp, xp.abs(a - b), xp.abs(a) + xp.abs(b)),)),
        Fold("braycurtis", lambda xp, a, b, w: (xp.abs(a - b), xp.abs(a) + xp.abs(b)), _quotient),
        Fold("nan_euclidean", _present_squares, _scaled_root),
        Fold(
            "weighted_nan_euclidean",
            _weighted_present_squares,
            lambda xp, d, total, present, whole: _scaled_root(xp, whole, total, present),
            parameters=1,
        ),
        Fold("gower", _gower, _mean, parameters=2),
    )
}


def _power(p: float) -> Fold:
    """Return the fold that adds |a - b| ** p. The metric takes the root, which needs `pow`."""
    whole = p.is_integer() and p <= LARGEST_MULTIPLIED_POWER

    def terms(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array]:
        gap = xp.abs(a - b)
        return (functools.reduce(lambda x, y: x * y, [gap] * int(p)) if whole else gap**p,)

    return Fold(f"power_{p!r}", terms, compilable=whole)


def _weighted(plain: Fold) -> Fold:
    def terms(xp: Any, a: Array, b: Array, w: Array) -> tuple[Array]:
        return (w[0] * plain.terms(xp, a, b, w)[0],)

    name = f"weighted_{plain.name}"
    return Fold(name, terms, plain.finish, plain.largest, 1, plain.compilable)


@functools.lru_cache(maxsize=128)
def fold_named(name: str) -> Fold:
    """Return the fold with this name, which may start with "weighted_" or "power_"."""
    kind, _, rest = name.partition("_")
    if kind == "weighted" and name not in _FOLDS:
        return _weighted(fold_named(rest))
    return _power(float(rest)) if kind == "power" else _FOLDS[name]


def common_folds() -> list[Fold]:
    """List every fold but those of a Minkowski p other than 1, 2 and infinity."""
    weighted = (fold_named(f"weighted_{name}") for name in ("euclidean", "manhattan", "chebyshev"))
    return [*_FOLDS.values(), *weighted]
