"""Rows in their own dtype, with the per-row numbers that a metric applies when reading them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..devices.device import Array, Device

# A missing value is hashed as this number, which data seldom holds.
HASHED_GAP = -0.7315


@dataclass(slots=True)
class Rows:
    """Rows that are ready to be measured. Row i is (values[i] - scaling[i, 0]) / scaling[i, 1].

    Scaling each row as it is read spares cosine and correlation a float64 copy of the data.
    `is_zero` marks the rows that have no direction under those metrics, and is None where there are
    none.
    """

    device: Device
    values: Array
    scaling: Array | None = None
    is_zero: Array | None = None
    is_clear: bool = False  # No value is so near 0 that a term could underflow.

    def __len__(self) -> int:
        return int(self.values.shape[0])

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    @property
    def stored_width(self) -> int:
        """The number of values that a typical row stores."""
        return self.width

    def __getitem__(self, which: slice | Array) -> Rows:
        """Return a view of the rows in a slice, or a copy of those at integer positions."""
        return Rows(
            self.device,
            self._part(self.values, which),
            None if self.scaling is None else self._part(self.scaling, which),
            None if self.is_zero is None else self._part(self.is_zero, which),
            self.is_clear,
        )

    def _part(self, array: Array, which: slice | Array) -> Array:
        return array[which, ...] if isinstance(which, slice) else self.device.gather(array, which)

    def on(self, device: Device) -> Rows:
        """Return dense rows on another device."""
        arrays = self.values, self.scaling, self.is_zero
        values, scaling, is_zero = (None if it is None else device.put(it) for it in arrays)
        return Rows(device, values, scaling, is_zero, self.is_clear)

    def read(self) -> Array:
        """Return the rows as float64, with their scaling applied."""
        return self.device.read(self.values, self.scaling)

    def stored(self) -> Array:
        """Return as float64 the values that may be other than 0."""
        return self.read()

    def constant(self, value: float) -> Rows:
        return Rows(self.device, self.device.full((1, self.width), value))

    def times(self, factor: float) -> Rows:
        return Rows(self.device, self.read() * factor)

    def settled(self) -> Rows:
        """Return the rows in the form that is quickest to read, now that their scaling is final."""
        return self

    def beside(self, other: Rows) -> tuple[Array, Array, Array | slice]:
        """Return both as dense float64 over the columns that either uses, and those columns."""
        return self.read(), other.read(), slice(None)

    def hashes(self, products: Any) -> Array:
        """Return a hash of each row. `products` is the arithmetic of the inner product."""
        device = self.device
        xp = device.xp
        factors = np.random.default_rng(0).uniform(0.5, 1, (1, self.width)) / self.width
        probe = Rows(device, device.put(factors))
        hashes = products.dense(probe, self)[0, :]
        if not xp.any(xp.isnan(hashes)):
            return hashes

        def with_gaps_filled(block: slice) -> Array:
            values = self[block].read()
            filled = Rows(device, xp.where(xp.isnan(values), HASHED_GAP, values))
            return products.dense(probe, filled)[0, :]

        return xp.concat(device.map_blocks(with_gaps_filled, len(self), self.width))

    def equals_the_last(self) -> Array:
        """Mark each row after the first that equals the row before it. NaN equals NaN."""
        xp = self.device.xp
        values = self.read()
        is_gap = xp.isnan(values)
        are_equal = (values[1:, :] == values[:-1, :]) | (is_gap[1:, :] & is_gap[:-1, :])
        return xp.all(self.device.compact(are_equal.T), axis=0)

    def among(self, members: Array | None, which: slice | Array) -> Rows:
        """Return the rows at those positions of `members`, where None stands for every row."""
        if members is None:
            return self[which]
        return self[
            members[which] if isinstance(which, slice) else self.device.gather(members, which)
        ]

    def sample(self, count: int, members: Array | None = None) -> Rows:
        """Return up to `count` rows, spread so that no period in the data can hide from them."""
        total = len(self) if members is None else members.shape[0]
        which = slice(0, total) if total <= count else scattered(self.device, count, total)
        return self.among(members, which)


def scattered(device: Device, count: int, total: int) -> Array:
    """Return `count` distinct positions below `total`. Every prefix of them is evenly spread."""
    stride = max(1, round(total * 0.6180339887))
    while math.gcd(stride, total) != 1:
        stride += 1
    return device.arange(0, count) * stride % total
