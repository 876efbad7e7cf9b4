"""Which rows each query may find: those whose key is inside, or outside, the query's interval."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..devices.origins import on_host
from ..devices.places import HOST, Array, Place
from .labels import as_labels, concatenated, encode
from .selection import ABSENT


class Filter(NamedTuple):
    """Keys are int32 ranks. A row with a key of -1 passes for no query."""

    keys: Array
    lows: Array | None = None  # None where every query takes every other row
    highs: Array | None = None
    outside: bool = False

    def on(self, place: Place) -> Filter:
        lows, highs = (
            None if ends is None else place.put(ends) for ends in (self.lows, self.highs)
        )
        return Filter(place.put(self.keys), lows, highs, self.outside)

    def of(self, place: Place, which: slice | Array) -> Filter:
        """For some of the queries."""
        if self.lows is None or self.highs is None:
            return self
        ends = (
            it[which] if isinstance(which, slice) else place.gather(it, which)
            for it in (self.lows, self.highs)
        )
        return self._replace(lows=next(ends), highs=next(ends))

    def passes(self, keys: Array) -> Array:
        """For keys with a row for each query, or one row for all."""
        if self.lows is None or self.highs is None:
            return keys >= 0
        inside = (keys >= self.lows[:, None]) & (keys < self.highs[:, None])
        return ~inside & (keys >= 0) if self.outside else inside

    def intervals(self, place: Place, count: int) -> tuple[Array, Array]:
        if self.lows is None or self.highs is None:
            return place.full(count, 0, place.xp.int32), place.full(
                count, 2**31 - 1, place.xp.int32
            )
        return self.lows, self.highs


def masked(filter: Filter | None, mask: Array) -> Filter:
    """In NumPy."""
    if filter is None:
        return Filter(np.subtract(mask, 1, dtype=np.int32))
    return filter._replace(keys=np.where(mask, filter.keys, np.int32(-1)))


class Listing:
    """The rows in order of their keys, so that those which pass for a query are two runs."""

    def __init__(self, place: Place, keys: Array) -> None:
        self.place, self.order = place, place.xp.argsort(keys, stable=False)
        self.keys = place.gather(keys, self.order)
        self.first = int(place.xp.count_nonzero(keys < 0))

    def runs(self, filter: Filter, count: int) -> tuple[Array, Array]:
        """Each query's first position, and how many it has. They wrap around past the last."""
        xp = self.place.xp
        low, high = (
            xp.searchsorted(self.keys, ends) for ends in filter.intervals(self.place, count)
        )
        return (
            (high, self.keys.shape[0] - self.first - (high - low))
            if filter.outside
            else (low, high - low)
        )

    def ids(self, starts: Array, counts: Array) -> Array:
        place, xp, span = self.place, self.place.xp, max(1, self.keys.shape[0] - self.first)
        steps = place.arange(0, max(1, int(xp.max(counts))))
        positions = xp.minimum(
            (starts[:, None] - self.first + steps) % span + self.first, self.keys.shape[0] - 1
        )
        return xp.where(steps < counts[:, None], place.gather(self.order, positions), ABSENT)


class Condition(NamedTuple):
    """What `same`, `different`, `earlier` and `apart` return, to be passed as `where=`."""

    kind: str
    row_keys: Any
    query_keys: Any
    gap: Any = None

    def resolved(self, queries: int) -> Filter:
        rows = _keys(self.row_keys, "row_keys")
        asked = rows if self.query_keys is None else _keys(self.query_keys, "query_keys")
        asked = np.full(queries, asked) if asked.ndim == 0 else asked
        if rows.ndim != 1 or asked.shape != (queries,):
            raise ValueError(
                f"{self.kind}() got keys of shapes {rows.shape} and {asked.shape}; pass one key "
                f"for each fitted row, and one for each of {queries} queries."
            )
        distinct, ranks = encode(concatenated(rows, asked, "query_keys", "the rows' keys"), HOST)
        keys, own = np.split(ranks.astype(np.int32), [len(rows)])
        if self.kind in ("earlier", "apart") and distinct.values.dtype.kind == "O":
            _check_order(distinct.values)
        if self.kind == "earlier":
            return Filter(keys, np.zeros_like(own), own)
        if self.kind != "apart":
            return Filter(keys, own, own + 1, self.kind == "different")
        lows, highs = _within_gap(distinct.values, self.gap)
        return Filter(keys, lows[own], highs[own], outside=True)


def _keys(given: Any, name: str) -> Array:
    keys = on_host(given.compute() if hasattr(given, "compute") else given)
    try:
        return as_labels(keys, name)
    except ValueError as error:
        raise ValueError(f"{name} has missing or infinite keys; give every row a key.") from error


def _check_order(values: Array) -> None:
    try:
        np.less(values[:-1], values[1:])
    except TypeError as error:
        raise TypeError(f"The keys cannot be put in order ({error}); use one type.") from error


def _within_gap(values: Array, gap: Any) -> tuple[Array, Array]:
    """For each of the rising values, the ranks of those no more than `gap` from it."""
    kind, ranks = values.dtype.kind, np.arange(len(values))
    if kind in "mM" and not isinstance(gap, datetime.timedelta | np.timedelta64):
        raise TypeError(f'gap={gap!r} has no unit; for times pass one, as np.timedelta64(7, "D").')
    gap = gap.to_timedelta64() if hasattr(gap, "to_timedelta64") else gap
    gap = np.timedelta64(gap) if kind in "mM" else gap
    # The difference of two integers, the larger first, always fits an unsigned one.
    values = (
        values.astype(np.uint64)
        if kind in "biu"
        else values.astype(float)
        if kind == "f"
        else values
    )
    low, high = np.zeros_like(ranks), ranks  # the lowest rank within the gap lies between these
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
    """Rows with the query's key, such as its tenant or site.

    Keys are numbers, text or times: one for each fitted row, and one for each query or one for
    all. Leave out `query_keys` where the fitted rows are the queries.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [2]], [[0]], 1, where=ka.same(list("abb"), ["b"])).indices
    array([[1]])
    """
    return Condition("same", row_keys, query_keys)


def different(row_keys: Any, query_keys: Any = None) -> Condition:
    """Rows without the query's key, such as its own patient or class. Keys are as for `same`.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [5]], None, 1, where=ka.different([7, 7, 8])).indices.ravel()
    array([2, 2, 1])
    """
    return Condition("different", row_keys, query_keys)


def earlier(row_keys: Any, query_keys: Any = None) -> Condition:
    """Rows whose key is below the query's, so none from its future. Keys are as for `same`.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [5]], [[5]], 1, where=ka.earlier([2020, 2024], [2024])).indices
    array([[0]])
    """
    return Condition("earlier", row_keys, query_keys)


def apart(row_keys: Any, query_keys: Any, gap: Any) -> Condition:
    """Rows whose key is more than `gap` from the query's, so no overlapping window.

    Keys are numbers or times, and `query_keys` is None where the fitted rows are the queries.

    >>> import knn_array as ka
    >>> ka.kneighbors([[0], [1], [2]], [[0]], 1, where=ka.apart([10, 11, 12], [10], 1)).indices
    array([[2]])
    """
    return Condition("apart", row_keys, query_keys, gap)


def resolved(
    where: Any, queries: int, by_position: Callable[[Array, str], Array]
) -> tuple[Array | None, Filter | None]:
    """A mask or a filter. `by_position` checks that an array has one entry for each row."""
    if isinstance(where, Condition):
        filter = where.resolved(queries)
        return None, filter._replace(keys=by_position(filter.keys, "row_keys"))
    given = on_host(where.compute() if hasattr(where, "compute") else where)
    mask = np.asarray(given)
    if mask.dtype.kind != "b" or mask.ndim != 1 or np.ma.is_masked(given):
        raise TypeError(
            "where must be a boolean for each fitted row, or come from same, different, earlier or "
            f"apart; got {mask.dtype} values of shape {mask.shape}."
        )
    return by_position(mask.copy(), "where"), None
