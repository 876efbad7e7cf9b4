"""Sparse rows, which are NumPy's. A term between two zeros adds nothing to a sum, so merging two
rows in column order gives the bits of their dense distance."""

import itertools
from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import scipy.sparse

from ..devices.device import HOST, Array, Device
from ..devices.threads import CALL, stop_if_cancelled
from .folds import Fold
from .rows import Rows
from .selection import ABSENT

# At most this many entries are merged at once.
MERGED_ENTRIES = 1 << 17
# The working memory allows one merged entry for each of this many bytes.
MEMORY_PER_ENTRY = 1024
# A few rows this narrow can be made dense whole.
NARROW = 4096


@dataclass(slots=True)
class Entries:
    """Sparse rows. Row i has the rising columns[starts[i]:stops[i]], and their data."""

    starts: Array
    stops: Array
    columns: Array
    data: Array
    width: int
    dtype = np.dtype(np.float64)

    @classmethod
    def of(cls, matrix: Any) -> Entries:
        """Make entries from a canonical CSR matrix."""
        ends = matrix.indptr.astype(np.int64)
        data = np.ascontiguousarray(matrix.data, np.float64)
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
        """Return the same rows with only their own entries, end to end."""
        lengths = self.lengths
        ends = np.cumulative_sum(lengths, include_initial=True)
        if len(lengths) and np.array_equal(self.starts[1:], self.stops[:-1]):
            cells: Any = slice(self.starts[0], self.stops[-1])
        else:
            cells = np.repeat(self.starts - ends[:-1], lengths) + np.arange(ends[-1])
        return Entries(ends[:-1], ends[1:], self.columns[cells], self.data[cells], self.width)

    def row_sums(self, terms: Array) -> Array:
        """Add up a term for each entry, row by row and in order. The entries must be compact."""
        one_column = terms, np.zeros(len(terms), np.int64), np.r_[0, self.stops]
        return scipy.sparse.csr_array(one_column, (len(self.starts), 1)) @ np.ones(1)

    def owners(self) -> Array:
        """Return the row of each entry. The entries must be compact."""
        return np.repeat(np.arange(len(self.starts)), self.lengths)


class SparseRows(Rows):
    """Rows whose `values` are Entries. Preparing them folds any scaling into their data."""

    __slots__ = ()

    @property
    def stored_width(self) -> int:
        return 1 + int(self.values.size) // max(1, len(self))

    def __getitem__(self, which: slice | Array) -> SparseRows:
        is_zero = None if self.is_zero is None else self.is_zero[which]
        return SparseRows(HOST, self.values[which], None, is_zero, self.is_clear)

    def stored(self) -> Array:
        return self.values.compact().data

    def times(self, factor: float) -> Rows:
        entries = self.values.compact()
        return SparseRows(HOST, replace(entries, data=entries.data * factor))

    def lengths(self) -> Array:
        """Return each row's Euclidean distance from the origin."""
        entries = self.values.compact()
        return np.sqrt(entries.row_sums(entries.data * entries.data))

    def settled(self) -> Rows:
        assert self.scaling is not None
        data = np.repeat(self.scaling[:, 1], self.values.lengths)
        return SparseRows(
            HOST,
            replace(self.values, data=np.divide(self.values.data, data, out=data)),
            None,
            self.is_zero,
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
        return entries.row_sums(entries.data * probe)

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
    """The arithmetic of sparse rows, in NumPy."""

    def __init__(self, device: Device, fold: Fold, weights: Array | None) -> None:
        self.fold = fold
        self.weights = weights

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        shape = len(queries), len(references)
        return self.pairs(queries, references, np.broadcast_to(np.arange(shape[1]), shape))

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        owners, slots = np.nonzero(ids != ABSENT)
        a = queries.values[owners]
        b = references.values[ids[owners, slots]]
        out = np.full(ids.shape, np.inf)
        most = max(64, min(MERGED_ENTRIES, CALL.memory // MEMORY_PER_ENTRY))
        sizes = a.lengths + b.lengths + 1
        work = np.cumsum(sizes)
        long = np.flatnonzero(sizes > most)
        cuts = np.searchsorted(work, np.arange(most, sizes.sum(), most))
        ends = np.unique(np.r_[0, cuts, long, long + 1, len(work)])  # A long pair stands alone.
        for part in itertools.starmap(slice, itertools.pairwise(ends)):
            out[owners[part], slots[part]] = self._distances(a[part], b[part], most)
        return out

    def _distances(self, a: Entries, b: Entries, most: int) -> Array:
        """Measure row i of `a` against row i of `b`, merging about `most` entries at a time."""
        count = len(a.starts)
        of_zeros = self.fold.terms_at(0, 0)
        totals = np.zeros((len(of_zeros), count))
        unstored = np.full(count, a.width)
        for left, right in _column_ranges(a, b, most) if count == 1 else [(a, b)]:
            stop_if_cancelled()
            unstored -= self._add_terms(left.compact(), right.compact(), totals)
        for total, term in zip(totals, of_zeros, strict=True):
            total += unstored * term
        return self.fold.finish(np, float(a.width), *totals)

    def _add_terms(self, a: Entries, b: Entries, totals: Array) -> Array:
        """Add the terms of the columns that either row stores, and count those for each pair."""
        count = len(a.starts)
        fold = self.fold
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
        cells = np.empty_like(order)
        owners = owners[new]
        columns = columns[new]
        cells[order] = np.cumsum(new) - 1
        left, right = np.zeros((2, len(owners)))
        left[cells[: len(a.data)]] = a.data
        right[cells[len(a.data) :]] = b.data
        terms = fold.terms(
            np, left, right, None if self.weights is None else self.weights[:, columns]
        )
        for total, term in zip(totals, terms, strict=True):
            # The terms are combined in the order given.
            (np.maximum if fold.largest else np.add).at(total, owners, term)
        return np.bincount(owners, minlength=count)


def _column_ranges(a: Entries, b: Entries, most: int) -> Iterator[tuple[Entries, Entries]]:
    """Split one row of each at the same columns, into pairs of at most `most` entries."""
    columns = [row.columns[row.starts[0] : row.stops[0]] for row in (a, b)]
    edges = np.unique(np.r_[0, columns[0][:: most // 2], columns[1][:: most // 2], a.width])
    ranges = []
    for row, own in zip((a, b), columns, strict=True):
        cuts = row.starts[0] + np.searchsorted(own, edges)
        ranges.append(replace(row, starts=cuts[:-1], stops=cuts[1:]))
    for i in range(len(edges) - 1):
        yield ranges[0][i : i + 1], ranges[1][i : i + 1]
