"""Which rows each query may find: those whose key is inside, or outside, the query's interval."""

from typing import NamedTuple

import numpy as np

from ..devices.device import Array, Device
from .selection import ABSENT


class Filter(NamedTuple):
    """A key for each row, and an interval of keys for each query. Keys are int32 ranks.

    A row passes if its key is in [low, high), or with `outside` if it is not. A row with a key of
    -1 passes for no query.
    """

    keys: Array
    lows: Array | None = None  # With None, every query takes every row whose key is not -1.
    highs: Array | None = None
    outside: bool = False

    def on(self, device: Device) -> Filter:
        lows, highs = (
            None if ends is None else device.put(ends) for ends in (self.lows, self.highs)
        )
        return Filter(device.put(self.keys), lows, highs, self.outside)

    def for_queries(self, device: Device, which: slice | Array) -> Filter:
        """Return the filter of the queries in a slice, or at positions on `device`."""
        if self.lows is None or self.highs is None:
            return self
        ends = (
            it[which] if isinstance(which, slice) else device.gather(it, which)
            for it in (self.lows, self.highs)
        )
        return self._replace(lows=next(ends), highs=next(ends))

    def passes(self, keys: Array) -> Array:
        """Mark the keys that pass. They have a row for each query, or one row for all."""
        if self.lows is None or self.highs is None:
            return keys >= 0
        inside = (keys >= self.lows[:, None]) & (keys < self.highs[:, None])
        return ~inside & (keys >= 0) if self.outside else inside

    def intervals(self, device: Device, count: int) -> tuple[Array, Array]:
        if self.lows is None or self.highs is None:
            return device.full(count, 0, device.xp.int32), device.full(
                count, 2**31 - 1, device.xp.int32
            )
        return self.lows, self.highs


def masked_keys(keys: Array | None, mask: Array) -> Array:
    """Return NumPy row keys with -1 outside the mask. With no `keys`, the others get 0."""
    if keys is None:
        return np.subtract(mask, 1, dtype=np.int32)
    return np.where(mask, keys, np.int32(-1))


class RowsByKey:
    """The rows in order of their keys, so that those which pass for a query are one or two runs."""

    def __init__(self, device: Device, keys: Array) -> None:
        self.device = device
        self.order = device.xp.argsort(keys, stable=False)
        self.keys = device.gather(keys, self.order)
        self.first = int(device.xp.count_nonzero(keys < 0))

    def runs(self, filter: Filter, count: int) -> tuple[Array, Array]:
        """Return each query's first position and its count. Positions wrap around past the last."""
        xp = self.device.xp
        low, high = (
            xp.searchsorted(self.keys, ends) for ends in filter.intervals(self.device, count)
        )
        return (
            (high, self.keys.shape[0] - self.first - (high - low))
            if filter.outside
            else (low, high - low)
        )

    def ids(self, starts: Array, counts: Array) -> Array:
        device = self.device
        xp = self.device.xp
        span = max(1, self.keys.shape[0] - self.first)
        steps = device.arange(0, max(1, int(xp.max(counts))))
        positions = xp.minimum(
            (starts[:, None] - self.first + steps) % span + self.first, self.keys.shape[0] - 1
        )
        return xp.where(steps < counts[:, None], device.gather(self.order, positions), ABSENT)
