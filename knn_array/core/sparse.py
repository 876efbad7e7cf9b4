"""Sparse rows, which are NumPy's. A term between two zeros adds nothing to a sum, so merging two
rows in column order gives the bits of their dense distance."""

import itertools
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..devices.places import HOST, Array, Place
from ..devices.threads import checkpoint
from .folds import Fold
from .rows import Rows
from .selection import ABSENT

# Entries that are merged at once.
MERGED_ENTRIES = 1 << 17
# A few rows this narrow can be made dense whole.
NARROW = 4096


@dataclass(slots=True)
class Entries:
    """Row i is columns[starts[i]:stops[i]], rising, and their data. Rows share both."""

    starts: Array
    stops: Array
    columns: Array
    data: Array
    width: int
    dtype = np.dtype(np.float64)

    @classmethod
    def of(cls, matrix: Any) -> Entries:
        """From a canonical CSR matrix."""
        ends, data = matrix.indptr.astype(np.int64), np.ascontiguousarray(matrix.data, np.float64)
        return cls(
            ends[:-1],
            ends[1:],
            np.ascontiguousarray(matrix.indices, np.int64),
            data,
            matrix.shape[1],
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts), self.width

    @property
    def lengths(self) -> Array:
        return self.stops - self.starts

    @property
    def size(self) -> int:
        return int(self.lengths.sum())

    def __getitem__(self, which: slice | Array) -> Entries:
        return Entries(self.starts[which], self.stops[which], self.columns, self.data, self.width)

    def compact(self) -> Entries:
        """The same rows, with only their own entries, end to end."""
        lengths = self.lengths
        ends = np.cumulative_sum(lengths, include_initial=True)
        if len(lengths) and np.array_equal(self.starts[1:], self.stops[:-1]):
            cells: Any = slice(self.starts[0], self.stops[-1])
        else:
            cells = np.repeat(self.starts - ends[:-1], lengths) + np.arange(ends[-1])
        return Entries(ends[:-1], ends[1:], self.columns[cells], self.data[cells], self.width)

    def owners(self) -> Array:
        """Of a compact set's entries."""
        return np.repeat(np.arange(len(self.starts)), self.lengths)


class SparseRows(Rows):
    """`values` are Entries. Any scaling is folded into their data once they are prepared."""

    __slots__ = ()

    @property
    def stored_width(self) -> int:
        return 1 + int(self.values.size) // max(1, len(self))

    def __getitem__(self, which: slice | Array) -> SparseRows:
        blank = None if self.blank is None else self.blank[which]
        return SparseRows(HOST, self.values[which], None, blank, self.is_clear)

    def stored(self) -> Array:
        return self.values.compact().data

    def constant(self, value: float) -> Rows:
        assert value == 0
        return SparseRows(
            HOST, replace(self.values, starts=np.zeros(1, int), stops=np.zeros(1, int))
        )

    def times(self, factor: float) -> Rows:
        entries = self.values.compact()
        return SparseRows(HOST, replace(entries, data=entries.data * factor))

    def settled(self) -> Rows:
        assert self.scaling is not None
        data = np.repeat(self.scaling[:, 1], self.values.lengths)
        return SparseRows(
            HOST,
            replace(self.values, data=np.divide(self.values.data, data, out=data)),
            None,
            self.blank,
        )

    def beside(self, other: Rows) -> tuple[Array, Array, Array | slice]:
        sides = self.values.compact(), other.values.compact()
        used = (
            np.arange(self.width)
            if self.width <= NARROW
            else np.unique(np.r_[0, sides[0].columns, sides[1].columns])
        )
        dense = np.zeros((2, len(self), len(used)))
        for side, entries in zip(dense, sides, strict=True):
            side[entries.owners(), np.searchsorted(used, entries.columns)] = entries.data
        return dense[0], dense[1], used

    def hashes(self, _: Any) -> Array:
        entries = self.values.compact()
        probe = 0.5 + (entries.columns * 0.6180339887498949 % 1.0) ** 2
        return np.bincount(entries.owners(), entries.data * probe, len(self)).astype(np.float64)

    def equals_the_last(self) -> Array:
        lengths = self.values.lengths
        alike = np.flatnonzero(lengths[1:] == lengths[:-1])
        a, b = self.values[alike].compact(), self.values[alike + 1].compact()
        equal = np.zeros(len(self) - 1, bool)
        equal[alike] = (
            np.bincount(a.owners(), (a.columns != b.columns) | (a.data != b.data), len(alike)) == 0
        )
        return equal


class SparseArithmetic:
    def __init__(self, place: Place, fold: Fold, weights: Array | None) -> None:
        self.fold, self.weights = fold, weights

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        shape = len(queries), len(references)
        return self.pairs(queries, references, np.broadcast_to(np.arange(shape[1]), shape))

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        owners, slots = np.nonzero(ids != ABSENT)
        a, b, out = (
            queries.values[owners],
            references.values[ids[owners, slots]],
            np.full(ids.shape, np.inf),
        )
        work = np.cumsum(a.lengths + b.lengths + 1)
        cuts = np.searchsorted(
            work, np.arange(MERGED_ENTRIES, work[-1] if len(work) else 0, MERGED_ENTRIES)
        )
        for part in itertools.starmap(slice, itertools.pairwise(np.unique([0, *cuts, len(work)]))):
            checkpoint()
            out[owners[part], slots[part]] = self._merged(a[part].compact(), b[part].compact())
        return out

    def _merged(self, a: Entries, b: Entries) -> Array:
        count, fold = len(a.starts), self.fold
        owners, columns = np.r_[a.owners(), b.owners()], np.r_[a.columns, b.columns]
        fits = count * a.width < 2**63
        order = (
            np.argsort(owners * a.width + columns, stable=True)
            if fits
            else np.lexsort((columns, owners))
        )
        owners, columns = owners[order], columns[order]
        new = np.ones(len(order), bool)
        new[1:] = (columns[1:] != columns[:-1]) | (owners[1:] != owners[:-1])
        cells, owners, columns = np.empty_like(order), owners[new], columns[new]
        cells[order] = np.cumsum(new) - 1
        left, right = np.zeros((2, len(owners)))
        left[cells[: len(a.data)]], right[cells[len(a.data) :]] = a.data, b.data
        terms = fold.terms(np, left, right, None if self.weights is None else self.weights[columns])
        unstored, totals = (
            a.width - np.bincount(owners, minlength=count),
            np.zeros((len(terms), count)),
        )
        for total, term, of_zeros in zip(totals, terms, fold.terms_at(0, 0), strict=True):
            (np.maximum if fold.largest else np.add).at(total, owners, term)  # in the order given
            total += unstored * of_zeros
        return fold.finish(np, float(a.width), *totals)
