"""Rows in their own dtype, with the per-row numbers that a metric applies when reading them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..devices.places import Array, Place


@dataclass(slots=True)
class Rows:
    """Row i reads as (values[i] - scaling[i, 0]) / scaling[i, 1], in float64.

    Scaling on the way spares cosine and correlation a float64 copy of the data. `blank` marks
    the rows that have no direction, and is None where there are none.
    """

    place: Place
    values: Array
    scaling: Array | None = None
    blank: Array | None = None
    is_clear: bool = False  # whether no value is so near 0 that a term could underflow

    def __len__(self) -> int:
        return int(self.values.shape[0])

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    def __getitem__(self, which: slice | Array) -> Rows:
        """The rows in a slice, as a view, or at integer positions, as a copy."""
        return Rows(
            self.place,
            self._part(self.values, which),
            None if self.scaling is None else self._part(self.scaling, which),
            None if self.blank is None else self._part(self.blank, which),
            self.is_clear,
        )

    def _part(self, array: Array, which: slice | Array) -> Array:
        return array[which, ...] if isinstance(which, slice) else self.place.gather(array, which)

    def read(self) -> Array:
        return self.place.read(self.values, self.scaling)

    def among(self, members: Array | None, which: slice | Array) -> Rows:
        """The rows at those positions of `members`, where None stands for every row."""
        if members is None:
            return self[which]
        return self[
            members[which] if isinstance(which, slice) else self.place.gather(members, which)
        ]

    def sample(self, count: int, members: Array | None = None) -> Rows:
        """At most `count` rows, spread so that no period in the data can hide from them."""
        total = len(self) if members is None else members.shape[0]
        if total <= count:
            return self.among(members, slice(0, total))
        return self.among(members, scattered(self.place, count, total))


def scattered(place: Place, count: int, total: int) -> Array:
    """`count` distinct positions below `total`, every prefix of them evenly spread."""
    stride = max(1, round(total * 0.6180339887))
    while math.gcd(stride, total) != 1:
        stride += 1
    return place.arange(0, count) * stride % total
