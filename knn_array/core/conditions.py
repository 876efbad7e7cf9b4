"""The conditions that users pass as `where=`, and the interval of ranks that each one allows."""

import datetime
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..devices.device import Array
from .filters import PAST_EVERY_KEY
from .keys import Ranking, as_numpy_time
from .labels import TimeOverflowError, concatenated


class Comparison(NamedTuple):
    """A test of each row's key against each query's. `kind` is the function that made it."""

    kind: str
    row_keys: Any  # A string is the name of keys that the model stores.
    # Each argument with the queries' keys is here by name. None stands for the rows' own keys.
    query_keys: dict[str, Any]
    gap: Any = None

    @property
    def follows_categories(self) -> bool:
        """Whether keys are compared by any order that the user has declared for them."""
        return self.kind in ("earlier", "later", "between")

    def intervals(self, ranking: Ranking, asked: list[Array]) -> Array:
        """Return the (queries, 2) intervals of a Filter, for each argument's key or keys."""
        low: Any = 0
        high: Any = PAST_EVERY_KEY
        for name, keys in zip(self.query_keys, asked, strict=True):
            if self.kind in ("same", "different"):
                low, high = ranking.equal_to(keys, name)
            elif self.kind == "apart":
                low, high = _within_gap(ranking, keys, self.gap)
            elif self.kind == "earlier" or name == "high":
                high = ranking.count_below(keys, name)
            else:
                low = ranking.count_below(keys, name, or_equal=self.kind == "later")
        if getattr(low, "ndim", 0) == getattr(high, "ndim", 0) == 0:
            low, high = int(low), int(high)  # Python's integers are quicker than NumPy's.
        is_filled = low < high
        low, high = low * is_filled, high * is_filled
        if self.kind in ("different", "apart"):
            low, high = high, low + PAST_EVERY_KEY * (1 - is_filled)
        return np.array((low, high), np.int32).T.reshape(-1, 2)


class Exclusion(NamedTuple):
    """The row numbers that were given to `excluding`."""

    row_numbers: Any


@dataclass(frozen=True, eq=False)
class Condition:
    """What a row must meet to be found, to be passed as `where=`.

    It combines with another, or with a mask, by `&`.
    """

    parts: tuple[Any, ...]  # Each is a Comparison, an Exclusion or a user's mask.

    def __and__(self, other: Any) -> Condition:
        return Condition(self.parts + parts_of(other))

    __rand__ = __and__

    def __or__(self, other: Any = None) -> NoReturn:
        raise TypeError(
            "Conditions combine only with &. For either of two, search with each and merge the "
            "results, or pass a mask."
        )

    __ror__ = __invert__ = __or__

    def __bool__(self) -> NoReturn:
        raise TypeError("A condition is neither true nor false; combine conditions with &.")

    # These two make NumPy, CuPy and pandas leave `mask & condition` to this class.
    __array_ufunc__ = None
    __pandas_priority__ = 5000


def parts_of(where: Any) -> tuple[Any, ...]:
    """Return the parts of a condition, or else the one part that a mask is."""
    return where.parts if isinstance(where, Condition) else (where,)


def _within_gap(ranking: Ranking, asked: Array, gap: Any) -> tuple[Array, Array]:
    """Return for each key that is `asked` about the interval of the ranks within `gap` of it."""
    asked, owners = np.unique_inverse(asked.reshape(-1))
    middle = ranking.count_below(asked, "query_keys")
    count = len(ranking.distinct.values)
    keys = concatenated(ranking.distinct.values, asked)
    kind = keys.dtype.kind
    if kind in "mM" and not isinstance(gap, datetime.timedelta | np.timedelta64):
        raise TypeError(f'gap={gap!r} is not a timedelta; pass one such as np.timedelta64(7, "D").')
    if kind in "mM":
        span = gap if isinstance(gap, np.timedelta64) else as_numpy_time(gap)
        gap = concatenated(keys[:1] - keys[:1], np.array([span]), "gap", "the keys")[-1]
    if kind in "biu":  # The difference of two integers, the larger first, fits an unsigned one.
        keys = keys.astype(np.uint64)
    try:
        if not np.all(keys[:1] - keys[:1] <= gap):
            raise ValueError(f"gap={gap!r} is out of range; pass 0 or more.")
    except TypeError as error:
        raise TypeError(
            f"apart() needs numbers or times, and a gap of their kind ({error})."
        ) from error

    def count_near(first: Array, step: int, most: Array) -> Array:
        """Count by bisection the keys within the gap, going from the rank `first` by `step`."""
        least = np.zeros_like(most)
        while np.any(is_open := least < most):
            tried = (least + most + 1) // 2
            key = keys.take(first + step * (tried - 1), mode="clip")
            gaps = key - keys[count:] if step > 0 else keys[count:] - key
            is_near = np.asarray(gaps <= gap, bool)
            least = np.where(is_open & is_near, tried, least)
            most = np.where(is_open & ~is_near, tried - 1, most)
        return least

    try:
        with np.errstate(over="ignore"):
            below, above = count_near(middle - 1, -1, middle), count_near(middle, 1, count - middle)
    except OverflowError as error:
        raise TimeOverflowError("The gaps between the keys") from error
    return (middle - below)[owners], (middle + above)[owners]


def _comparing(kind: str, row_keys: Any, query_keys: Any, gap: Any = None) -> Condition:
    return Condition((Comparison(kind, row_keys, {"query_keys": query_keys}, gap),))


def same(row_keys: Any, query_keys: Any = None) -> Condition:
    """Allow only the rows with the query's key, such as its tenant or site.

    Keys are numbers, text or times. `row_keys` has one for each fitted row, or is the name of keys
    that were given to `fit`. `query_keys` has one for each query, or is one for all. Leave it out
    where the fitted rows are the queries.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [2]], [[0]], 1, where=ka.same(list("abb"), ["b"])).indices
    array([[1]])
    """
    return _comparing("same", row_keys, query_keys)


def different(row_keys: Any, query_keys: Any = None) -> Condition:
    """Allow only the rows without the query's key, such as its own patient.

    Keys are as for `same`.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [5]], None, 1, where=ka.different([7, 7, 8])).indices.ravel()
    array([2, 2, 1])
    """
    return _comparing("different", row_keys, query_keys)


def earlier(row_keys: Any, query_keys: Any = None) -> Condition:
    """Allow only the rows whose key is below the query's, such as its past.

    Keys are as for `same`.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [5]], [[5]], 1, where=ka.earlier([2020, 2024], [2024])).indices
    array([[0]])
    """
    return _comparing("earlier", row_keys, query_keys)


def later(row_keys: Any, query_keys: Any = None) -> Condition:
    """Allow only the rows whose key is above the query's, such as its future.

    Keys are as for `same`.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [5]], [[0]], 1, where=ka.later([2020, 2024], [2020])).indices
    array([[1]])
    """
    return _comparing("later", row_keys, query_keys)


def between(row_keys: Any, low: Any, high: Any) -> Condition:
    """Allow only the rows with low <= key < high, such as those of the last 30 days.

    Keys are as for `same`. Each bound is one key for all the queries, or one for each. A bound of
    None leaves that end open.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [2]], [[2]], 1, where=ka.between([7, 8, 9], 7, 9)).indices
    array([[1]])
    """
    bounds = {name: it for name, it in {"low": low, "high": high}.items() if it is not None}
    if not bounds:
        raise TypeError("between() has no bound; pass low, high or both.")
    return Condition((Comparison("between", row_keys, bounds),))


def apart(row_keys: Any, query_keys: Any = None, gap: Any = None) -> Condition:
    """Allow only the rows whose key is more than `gap` from the query's.

    Keys are numbers or times, and otherwise as for `same`.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [2]], [[0]], 1, where=ka.apart([10, 11, 12], [10], 1)).indices
    array([[2]])
    """
    if gap is None or np.ndim(gap):
        raise TypeError("apart() needs one gap for all the queries; pass gap=.")
    return _comparing("apart", row_keys, query_keys, gap)


def excluding(row_numbers: Any) -> Condition:
    """Allow only the rows that are not listed for the query, such as those that it has not seen.

    `row_numbers` has a list for each query, or one list for all. It may also be the indices of an
    earlier search, or a sparse matrix whose rows are the queries and whose entries mark rows.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [2]], [[0], [0]], 1, where=ka.excluding([[0, 1], []])).indices
    array([[2],
           [0]])
    """
    return Condition((Exclusion(row_numbers),))
