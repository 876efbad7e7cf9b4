"""Rows in their own dtype, with the per-row numbers that a metric applies when reading them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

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

    @property
    def stored_width(self) -> int:
        """The values that a typical row takes."""
        return self.width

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

    def stored(self) -> Array:
        """The values that may be other than 0, as float64."""
        return self.read()

    def constant(self, value: float) -> Rows:
        return Rows(self.place, self.place.full((1, self.width), value))

    def times(self, factor: float) -> Rows:
        return Rows(self.place, self.read() * factor)

    def settled(self) -> Rows:
        """Once the scaling is final."""
        return self

    def beside(self, other: Rows) -> tuple[Array, Array, Array | slice]:
        """Both as dense float64, over columns that hold all that is not 0, and those columns."""
        return self.read(), other.read(), slice(None)

    def hashes(self, products: Any) -> Array:
        """Equal for equal rows. `products` is the arithmetic of the inner product."""
        probe = np.random.default_rng(0).uniform(0.5, 1, (1, self.width)) / self.width
        return products.dense(Rows(self.place, self.place.put(probe)), self)[0, :]

    def equals_the_last(self) -> Array:
        """For each row but the first."""
        values = self.read()
        return self.place.xp.all(self.place.compact((values[1:, :] == values[:-1, :]).T), axis=0)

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
        which = slice(0, total) if total <= count else scattered(self.place, count, total)
        return self.among(members, which)


def scattered(place: Place, count: int, total: int) -> Array:
    """`count` distinct positions below `total`, every prefix of them evenly spread."""
    stride = max(1, round(total * 0.6180339887))
    while math.gcd(stride, total) != 1:
        stride += 1
    return place.arange(0, count) * stride % total
