"""Which rows a model still has, and their numbers. Searches know only positions."""

import functools
from copy import replace
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.selection import NO_ROW, with_public_padding
from ..devices.device import HOST, Array, device_of
from ..devices.origins import computed, on_host

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class RowIds:
    """The numbers that users know the stored rows by. A search knows only their positions.

    The first rows have the numbers in `table`, and each later one has its position plus `gone`.
    """

    stored: int
    table: Array = field(default_factory=lambda: _NONE)
    gone: int = 0  # This many removed rows are no longer stored.
    # These are the positions of the removed rows that are still stored.
    removed: Array = field(default_factory=lambda: _NONE)

    @property
    def count(self) -> int:
        """The number of rows that have not been removed."""
        return self.stored - len(self.removed)

    @property
    def end(self) -> int:
        """One past the last number that has been given out."""
        return self.stored + self.gone

    @functools.cached_property
    def present(self) -> Array | None:
        """A mask of the stored rows that is false for removed ones, or None if there are none."""
        if not len(self.removed):
            return None
        mask = np.ones(self.stored, bool)
        mask[self.removed] = False
        return mask

    def _all(self) -> Array:
        return np.concatenate([self.table, np.arange(len(self.table), self.stored) + self.gone])

    @property
    def numbers(self) -> Array:
        """The numbers of the rows that have not been removed, in rising order."""
        return np.delete(self._all(), self.removed)

    def numbers_at(self, positions: Array) -> Array:
        """Return the numbers of the rows at these positions, and NO_ROW for padding."""
        numbers = with_public_padding(positions + self.gone if self.gone else positions)
        if not len(self.table):
            return numbers
        device = device_of(positions)
        xp = device.xp
        listed = positions < len(self.table)
        return xp.where(
            listed, device.put(self.table[HOST.put(xp.where(listed, positions, 0))]), numbers
        )

    def by_position(self, values: Array, name: str) -> Array:
        """Return a value for each stored row.

        `values` has one for each row number ever given out, or one for each row that is left.
        """
        if len(values) == self.end:
            return values[self._all()] if self.gone else values
        if len(values) != self.count:
            also = f", or for each of the {self.end} numbers given out" * (self.count != self.end)
            raise ValueError(
                f"{name} has {len(values)} values; pass one for each of the {self.count} "
                f"fitted rows{also}."
            )
        return np.insert(values, self.removed - np.arange(len(self.removed)), 0)

    def extended(self, count: int) -> RowIds:
        """Return the numbering with `count` more rows."""
        return replace(self, stored=self.stored + count)

    def find(self, numbers: Array) -> tuple[Array, Array]:
        """Return the positions of the rows with these int64 numbers, and which are stored."""
        later = numbers - self.gone
        positions: Array = np.searchsorted(self.table, numbers)
        listed = positions < len(self.table)
        is_stored = (later >= len(self.table)) & (later < self.stored)
        is_stored[listed] = self.table[positions[listed]] == numbers[listed]
        return np.where(listed, positions, later), is_stored

    def positions_of(self, row_numbers: Any, method: str) -> Array:
        """Return the positions of the rows that a user gave to `method`. All must be there."""
        given = on_host(computed(row_numbers))
        numbers = np.asarray(sorted(given) if isinstance(given, set | frozenset) else given)
        if numbers.size and (numbers.dtype.kind not in "iu" or np.ma.is_masked(given)):
            raise TypeError(
                f"{method} takes row numbers, not {numbers.dtype} values; "
                "for a mask, pass row_numbers_[mask]."
            )
        flat = numbers.astype(np.int64).ravel()
        positions, known = self.find(flat)
        removed = self.removed
        known &= removed.searchsorted(positions) == removed.searchsorted(positions, "right")
        if not known.all():
            remedy = "row_numbers_ lists those that it has"
            if NO_ROW in flat:
                remedy = "leave out the padding, as in indices[indices != NO_ROW]"
            raise ValueError(
                f"The model has no row {np.unique(flat[~known])[:5].tolist()}, so {method} did "
                f"nothing; {remedy}."
            )
        return positions.reshape(numbers.shape)

    def without(self, row_numbers: Any) -> RowIds:
        """Return the numbering with these rows removed too, or raise if one is not there."""
        positions = self.positions_of(row_numbers, "remove").ravel()
        removed = np.sort(np.concatenate([self.removed, positions]))
        return replace(self, removed=removed[np.diff(removed, prepend=-1) > 0])

    def compacted(self) -> RowIds:
        """Return the numbering once the removed rows are no longer stored."""
        return RowIds(self.count, self.numbers, self.end - self.count)
