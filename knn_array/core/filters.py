"""Which rows each query may find: those whose keys are all in the query's intervals."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from ..devices.device import Array, Device, device_of
from .selection import ABSENT

# Every key is below this.
PAST_EVERY_KEY = 2**31 - 1
# A mask is one more condition, in which the rows that it allows have the key 0.
MASK_INTERVAL = 0, 1
_MASK_INTERVALS = np.array([[MASK_INTERVAL]], np.int32)


class Filter(NamedTuple):
    """For each condition, a key for each row and an interval for each query. All are int32.

    A row passes if each of its keys is in [low, high). An interval with low > high wraps around,
    and so holds the keys outside [high, low). No key is negative.
    """

    keys: Array  # The shape is (conditions, rows).
    intervals: Array  # The shape is (queries, conditions, 2). One row stands for every query.

    def on(self, device: Device) -> Filter:
        return Filter(device.put(self.keys), device.put(self.intervals))

    def for_queries(self, which: slice | Array) -> Filter:
        """Return the filter of the queries in a slice, or at positions."""
        if self.intervals.shape[0] == 1:
            return self
        return Filter(self.keys, select_rows(self.intervals, which))

    def passes(self, rows: slice | Array, but: int | None = None) -> Array:
        """Mark the rows that pass every condition, except the one numbered `but`.

        `rows` is a slice, positions, or a row of positions for each query. The result has a row
        for each row of `intervals`.
        """

        def holds(condition: int) -> Array:
            keys = select_rows(self.keys[condition, :], rows)
            return is_inside(
                keys, self.intervals[:, condition, :1], self.intervals[:, condition, 1:]
            )

        tested = [it for it in range(self.keys.shape[0]) if it != but]
        return functools.reduce(operator.and_, map(holds, tested))


def is_inside(keys: Any, low: Any, high: Any) -> Any:
    """Mark the keys in an interval, which wraps around if low > high."""
    return (keys >= low) ^ (keys >= high) ^ (low > high)


def select_rows(array: Array, which: slice | Array) -> Array:
    """Return the array's rows in a slice, or at positions that may be on any device."""
    if isinstance(which, slice):
        return array[which, ...]
    device = device_of(array)
    return device.gather(array, device.put(which))


def keys_with_mask(keys: Array | None, mask: Array | None) -> Array:
    """Return the NumPy keys of some conditions, if there are any, and then those of any mask."""
    if mask is None:
        return np.ascontiguousarray(keys)
    refused = ~mask[None]
    return refused.astype(np.int32) if keys is None else np.concatenate([keys, refused])


def filter_with_keys(filter: Filter | None, keys: Array) -> Filter:
    """Return a filter's NumPy intervals, if there is one, with keys from `keys_with_mask`."""
    if filter is None:
        return Filter(keys, _MASK_INTERVALS)
    intervals = filter.intervals
    if keys.shape[0] > intervals.shape[1]:
        intervals = np.concatenate([intervals, _MASK_INTERVALS.repeat(len(intervals), 0)], axis=1)
    return Filter(keys, intervals)


class RowsByKey:
    """The rows in the order of one condition's NumPy keys, where an interval holds one run.

    A run that passes the last row goes on from the first.
    """

    def __init__(self, keys: Array, device: Device) -> None:
        self.keys = keys
        self.device = device
        # The rows with the key i have the places from firsts[i] to firsts[i + 1] in the order.
        self.firsts = np.cumulative_sum(np.bincount(keys), include_initial=True)

    @functools.cached_property
    def order(self) -> Array:
        """The rows' positions, on the device."""
        order = self.device.xp.argsort(self.device.put(self.keys), stable=False)
        self.device.wait()  # Another thread may use it at once, on another stream.
        return order

    @property
    def is_sorted(self) -> bool:
        """Whether `order` has been worked out."""
        return "order" in vars(self)

    def runs(self, low: Array | int, high: Array | int) -> tuple[Array, Array]:
        """Return the first place and the length of the run in one interval, or in each of many."""
        starts = self.firsts.take(low, mode="clip")
        return starts, self.firsts.take(high, mode="clip") - starts + len(self.keys) * (low > high)

    def positions(self, starts: Array, lengths: Array) -> Array:
        """Return on the device the rows of each run, padded with ABSENT."""
        device = self.device
        total = len(self.keys)
        steps = device.arange(0, max(1, int(lengths.max())))
        places = device.put(starts)[:, None] + steps
        positions = device.gather(self.order, places % total)
        return device.xp.where(steps < device.put(lengths)[:, None], positions, ABSENT)
