"""Which rows each query may find: those whose key is inside, or outside, the query's interval."""

from typing import NamedTuple

import numpy as np

from ..devices.places import Array, Place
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
