"""What users pass as `where=`, and how its keys become a filter."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ..devices.device import HOST, Array, is_from
from ..devices.origins import on_host
from .filters import Filter
from .inputs import is_missing
from .labels import TimeOverflowError, as_labels, concatenated, encode

type ByPosition = Callable[[Array, str], Array]
ONE_AT_A_TIME = (
    "where takes one mask or one condition. For two, search each group in turn, or give same() a "
    "key that joins both."
)


@dataclass(frozen=True, eq=False)
class Condition:
    """A filter made by `same`, `different`, `earlier` or `apart`, to be passed as `where=`."""

    kind: str
    row_keys: Any
    query_keys: Any
    gap: Any = None

    def __and__(self, other: Any) -> NoReturn:
        raise TypeError(ONE_AT_A_TIME)

    __or__ = __rand__ = __ror__ = __and__
    __array_ufunc__ = None

    def resolved(self, queries: int, by_position: ByPosition, present: Array | None) -> Filter:
        rows, zoned = _keys(self.row_keys, "row_keys")
        asked, also = (
            (rows, zoned) if self.query_keys is None else _keys(self.query_keys, "query_keys")
        )
        if zoned != also and rows.dtype.kind == asked.dtype.kind:
            raise TypeError("Only some of the keys have a time zone; give one to all, or to none.")
        if type(self.query_keys) in (int, float) and rows.dtype.kind == "f":
            asked = _rounded_like(asked, rows)
        asked = np.full(queries, asked) if asked.ndim == 0 else asked
        if asked is rows and rows.ndim == 1 and len(rows) > queries:  # Some rows have been removed.
            stored = by_position(rows, "row_keys")
            left = stored if present is None else stored[present]
            asked = left if len(left) == queries else rows
        if rows.ndim != 1 or asked.shape != (queries,):
            given = "no query_keys" if self.query_keys is None else f"query_keys of {asked.shape}"
            raise ValueError(
                f"{self.kind}() got row_keys of shape {rows.shape} and {given}; pass one key "
                f"for each fitted row, and one for each of {queries} queries."
            )
        asked = asked if queries else rows[:0]
        distinct, ranks = encode(concatenated(rows, asked, "query_keys", "the rows' keys"), HOST)
        if self.kind == "earlier" and (order := _declared_order(self.row_keys)) is not None:
            ranks = _positions(distinct.values, order)[ranks]
        keys, own = np.split(ranks.astype(np.int32), [len(rows)])
        if self.kind in ("earlier", "apart") and distinct.values.dtype.kind == "O":
            _check_order(distinct.values)
        if self.kind == "earlier":
            return Filter(keys, np.zeros_like(own), own)
        if self.kind != "apart":
            return Filter(keys, own, own + 1, self.kind == "different")
        try:
            with np.errstate(over="ignore"):
                lows, highs = _within_gap(distinct.values, self.gap)
        except OverflowError as error:
            raise TimeOverflowError("The gaps between the keys") from error
        return Filter(keys, lows[own], highs[own], outside=True)


def _rounded_like(key: Array, keys: Array) -> Array:
    """Round a Python number to the keys' float dtype, as NumPy does, so that 0.1 matches."""
    with np.errstate(over="ignore"):
        rounded = key.astype(keys.dtype)
    return rounded if np.isfinite(rounded) else key


def _dtype_of(keys: Any) -> Any:
    """Return the dtype of the keys, which Arrow calls their type."""
    return getattr(keys, "dtype", getattr(keys, "type", None))


def _keys(given: Any, name: str) -> tuple[Array, bool]:
    """Return a user's keys in NumPy, and whether they had a time zone. Zoned times become UTC."""
    dtype = _dtype_of(given)
    zoned = bool(getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None))
    if zoned and hasattr(dtype, "unit"):  # Otherwise pandas would give objects.
        given = np.asarray(given, f"datetime64[{dtype.unit}]")
    try:
        keys = as_labels(on_host(given.compute() if hasattr(given, "compute") else given), name)
    except TimeOverflowError:
        raise
    except ValueError as error:
        raise ValueError(f"{name} has missing or infinite keys; give every row a key.") from error
    times = datetime.date | datetime.timedelta
    if keys.dtype.kind != "O" or not keys.size or not all(isinstance(k, times) for k in keys.flat):
        return keys, zoned
    zones = {getattr(key, "tzinfo", None) is not None for key in keys.flat}
    if len(zones) > 1:
        raise TypeError(f"Only some of {name} have a time zone; give one to all, or to none.")
    return as_labels([_as_time(key) for key in keys.flat], name).reshape(keys.shape), zones.pop()


def _as_time(key: Any) -> Any:
    if hasattr(key, "to_numpy"):  # The times of pandas have nanoseconds.
        return key.to_numpy()
    if getattr(key, "tzinfo", None) is not None:
        key = key.astimezone(datetime.UTC).replace(tzinfo=None)
    if not isinstance(key, datetime.timedelta):
        return np.datetime64(key)
    if np.timedelta64(key).item() != key:
        raise TimeOverflowError(f"Spans such as {key}")
    return np.timedelta64(key)


def _declared_order(keys: Any) -> Array | None:
    """Return the categories of an ordered Categorical, Enum or Arrow dictionary, if it is one."""
    dtype = _dtype_of(keys)
    if not (getattr(dtype, "ordered", False) or is_from(dtype, "polars", "Enum")):
        return None
    if is_from(dtype, "pyarrow", "DictionaryType"):
        whole = keys.combine_chunks() if hasattr(keys, "chunks") else keys
        return _keys(whole.dictionary, "row_keys")[0]
    return _keys(dtype.categories, "row_keys")[0]


def _positions(values: Array, order: Array) -> Array:
    codes = encode(concatenated(order, values, "query_keys", "the categories"), HOST)[1]
    if codes.max() >= len(order):
        raise ValueError("query_keys has a value outside the ordered categories; add it to them.")
    return np.argsort(codes[: len(order)])[codes[len(order) :]]


def _check_order(values: Array) -> None:
    try:
        np.less(values[:-1], values[1:])
    except TypeError as error:
        raise TypeError(f"The keys cannot be put in order ({error}); use one type.") from error


def _within_gap(values: Array, gap: Any) -> tuple[Array, Array]:
    """Return for each of the rising values the interval of the ranks within `gap` of it."""
    kind = values.dtype.kind
    ranks = np.arange(len(values))
    if kind in "mM" and not isinstance(gap, datetime.timedelta | np.timedelta64):
        raise TypeError(f'gap={gap!r} is not a timedelta; pass one such as np.timedelta64(7, "D").')
    if kind in "mM":
        span = gap if isinstance(gap, np.timedelta64) else _as_time(gap)
        gap = concatenated(values[:1] - values[:1], np.array([span]), "gap", "the keys")[-1]
    if kind in "biu":  # The difference of two integers, the larger first, fits an unsigned one.
        values = values.astype(np.uint64)
    # The lowest rank within the gap lies between `low` and `high`.
    low, high = np.zeros_like(ranks), ranks
    try:
        if not np.all(values[:1] - values[:1] <= gap):
            raise ValueError(f"gap={gap!r} is out of range; pass 0 or more.")
    except TypeError as error:
        raise TypeError(
            f"apart() needs numbers or times, and a gap of their kind ({error})."
        ) from error
    while np.any(low < high):
        middle = (low + high) // 2
        near = np.asarray(values - values[middle] <= gap, bool)
        low, high = np.where(near, low, middle + 1), np.where(near, middle, high)
    return low.astype(np.int32), np.searchsorted(low, ranks, side="right").astype(np.int32)


def same(row_keys: Any, query_keys: Any = None) -> Condition:
    """Allow only the rows with the query's key, such as its tenant or site.

    Keys are numbers, text or times: one for each fitted row, and one for each query or one for
    all. Leave out `query_keys` where the fitted rows are the queries.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [2]], [[0]], 1, where=ka.same(list("abb"), ["b"])).indices
    array([[1]])
    """
    return Condition("same", row_keys, query_keys)


def different(row_keys: Any, query_keys: Any = None) -> Condition:
    """Allow only the rows without the query's key, such as its own patient.

    Keys are as for `same`.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [5]], None, 1, where=ka.different([7, 7, 8])).indices.ravel()
    array([2, 2, 1])
    """
    return Condition("different", row_keys, query_keys)


def earlier(row_keys: Any, query_keys: Any = None) -> Condition:
    """Allow only the rows whose key is below the query's, such as its past.

    Keys are as for `same`.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [5]], [[5]], 1, where=ka.earlier([2020, 2024], [2024])).indices
    array([[0]])
    """
    return Condition("earlier", row_keys, query_keys)


def apart(row_keys: Any, query_keys: Any = None, gap: Any = None) -> Condition:
    """Allow only the rows whose key is more than `gap` from the query's.

    Keys are numbers or times. Leave out `query_keys` where the fitted rows are the queries.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [2]], [[0]], 1, where=ka.apart([10, 11, 12], [10], 1)).indices
    array([[2]])
    """
    if gap is None or np.ndim(gap):
        raise TypeError("apart() needs one gap for all the queries; pass gap=.")
    return Condition("apart", row_keys, query_keys, gap)


def resolve_where(
    where: Any, queries: int, by_position: ByPosition, present: Array | None = None
) -> tuple[Array | None, Filter | None]:
    """Turn a user's `where` into a mask or a Filter, and return (mask, filter).

    `by_position` checks an array that has an entry for each row, and returns it by stored position.
    `present` marks the stored rows that have not been removed, where None stands for all.
    """
    if isinstance(where, Condition):
        filter = where.resolved(queries, by_position, present)
        return None, filter._replace(keys=by_position(filter.keys, "row_keys"))
    given = on_host(where.compute() if hasattr(where, "compute") else where)
    if isinstance(given, list | tuple) and any(isinstance(it, Condition) for it in given):
        raise TypeError(ONE_AT_A_TIME)
    mask = np.asarray(given)
    if np.ma.is_masked(given) or (mask.dtype.kind == "O" and any(map(is_missing, mask.flat))):
        raise ValueError("where has missing values; decide them, as with fillna(False).")
    if mask.dtype.kind != "b" or mask.ndim != 1:
        raise TypeError(
            "where must be a boolean for each fitted row, or come from same, different, earlier or "
            f"apart; got {mask.dtype} values of shape {mask.shape}."
        )
    return by_position(mask.copy(), "where"), None
