"""The sparse screen: a floor for every pair, at a cost that follows the references' entries."""

import itertools
from typing import Any

import numpy as np
import scipy.sparse

from ...core.measure import Measure
from ...core.metrics import Metric, resolve_metric
from ...core.rows import Rows, scattered
from ...core.selection import ABSENT, least, marked, renumbered, stacked
from ...core.sparse import Entries, SparseRows
from ...devices.places import HOST, Array
from ...devices.threads import checkpoint, spans
from ...engines.host.buffers import aligned, as_rectangles, empty_results, keys_of
from ..bounds import UNDERFLOW
from ..protocol import Candidates, Request
from ..trial import holds_the_nearest
from .kernels.layout import SPARE, TILE, Aims, Scratch, Table
from .offer import scan_kernel
from .space import SparseSpace

# Rows are sorted by length within runs of this many, so that the scan's loops end predictably.
SORTED_RUN = 4096
# A limit allows for this many times the error, so that it covers the k-th row's own distance.
MARGINS = 8


class SparseScreen:
    """Without `compiled`, SciPy's product or NumPy's sums give the floors."""

    def __init__(
        self, metric: Metric, references: Rows, members: Array | None, dtype: Any, compiled: bool
    ):
        ids = np.arange(len(references)) if members is None else members
        entries = references.values[ids].compact()
        self.space = space = SparseSpace(metric, entries, dtype)
        self.kernel = scan_kernel(space.kind, dtype) if compiled else None
        self.used = (
            None
            if entries.width <= len(entries.data) + len(ids)
            else np.union1d(0, entries.columns)
        )
        columns = (
            entries.columns if self.used is None else np.searchsorted(self.used, entries.columns)
        )
        self.width = max(1, entries.width if self.used is None else len(self.used))
        data, bases, _ = space.coordinates(entries, as_queries=False)
        order = scattered(HOST, len(ids), len(ids))  # any prefix is a fair sample
        order = order[
            np.argsort((np.arange(len(ids)) // SORTED_RUN << 40) + entries.lengths[order])
        ]
        ends = np.r_[0, entries.stops]
        small = np.int32 if len(data) < 2**31 else np.int64
        rows = scipy.sparse.csr_array(
            (data, columns.astype(small), ends.astype(small)), (len(ids), self.width)
        )[order]
        self.table = Table(
            rows.indptr.astype(np.int64),
            rows.indices.astype(np.int32, copy=False),
            rows.data,
            bases[order],
        )
        self.ids = ids[order].astype(np.int32)
        self.nbytes = sum(array.nbytes for array in self.table) + self.ids.nbytes

    def _queries(self, queries: Rows) -> tuple[Table, Array]:
        """A column that no reference has adds only to the base."""
        entries = queries.values.compact()
        data, bases, sizes = self.space.coordinates(entries, as_queries=True)
        columns, ends = entries.columns, np.r_[0, entries.stops]
        if self.used is not None:
            columns = np.searchsorted(self.used, entries.columns).astype(np.int32)
            known = self.used.take(columns, mode="clip") == entries.columns
            ends = np.searchsorted(np.flatnonzero(known), ends)
            columns, data = columns[known], data[known]
        return Table(ends, columns.astype(np.int32, copy=False), data, bases), sizes

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        count = len(queries)
        # A tile holds a value for each of its queries at each column that any of them stores.
        columns = min(
            self.width, np.add.reduceat(queries.values.lengths, range(0, count, TILE)).max()
        )
        tile_fits = columns * TILE * np.dtype(self.space.dtype).itemsize <= request.memory // 2
        if count > 1 and not tile_fits:
            return self._in_halves(queries, request)
        (table, sizes), error = self._queries(queries), MARGINS * self.space.error
        limits = (
            np.full(len(queries), np.inf)
            if request.reach is None
            else request.reach * (1 + 2.0**-20)
        )
        aims = Aims(
            limits,
            error * sizes + 4 * UNDERFLOW,
            1 + error + 2.0**-18,
            request.k,
            keys_of(request.filter, len(queries)),
        )
        scan = self._by_kernel if self.kernel is not None and tile_fits else self._by_arrays
        ids = scan(table, aims, request)
        return Candidates(ids, np.where(limits > 0, limits * (1 - 2.0**-21), -np.inf))

    def _in_halves(self, queries: Rows, request: Request) -> Candidates:
        halves = spans(len(queries), (len(queries) + 1) // 2)
        found = [self.candidates(queries[rows], request.of(HOST, rows)) for rows in halves]
        width = max(half.ids.shape[1] for half in found)
        ids = [
            np.pad(half.ids, [(0, 0), (0, width - half.ids.shape[1])], constant_values=ABSENT)
            for half in found
        ]
        return Candidates(np.concatenate(ids), np.concatenate([half.horizon for half in found]))

    def _by_kernel(self, queries: Table, aims: Aims, request: Request) -> Array:
        assert self.kernel is not None
        count, dtype, room = len(queries.bases), self.space.dtype, request.room + SPARE
        most = np.diff(queries.ends[[*range(0, count, TILE), count]]).max()
        values = aligned((1 + min(most, self.width), TILE), dtype)
        values[0] = 0
        scratch = Scratch(
            np.zeros(self.width, np.int32),
            values,
            aligned((3, TILE), dtype),
            np.empty((2, TILE), np.int64),
            np.empty((min(count, TILE), room), np.float32),
            np.empty((min(count, TILE), room), np.int32),
        )
        results = empty_results(count, room)
        self.kernel(self.table, self.ids, queries, aims, scratch, results)
        return as_rectangles(results)[0]

    def _by_arrays(self, queries: Table, aims: Aims, request: Request) -> Array:
        table, found = self.table, []
        each = len(table.bases) + len(table.data) * (self.space.kind == "gaps")
        for rows in spans(len(queries.bases), min(TILE, request.memory // (32 * each))):
            checkpoint()
            floors, limits = self._floors(queries, rows, request.memory), aims.limits[rows]
            if request.filter is not None:
                allowed = request.filter.of(HOST, rows).passes(request.filter.keys[self.ids][None])
                floors = np.where(allowed, floors, np.inf)
            if aims.k:
                guess = (
                    np.maximum(least(HOST, floors, aims.k)[:, -1], 0) * aims.growth
                    + aims.margins[rows]
                )
                limits[:] = np.where(
                    (limits == np.inf) & (aims.k <= floors.shape[1]), guess, limits
                )
            passing = floors <= np.minimum(limits, np.finfo(float).max)[:, None]
            crowded = np.count_nonzero(passing, axis=1) > request.room
            passing[crowded], limits[crowded] = False, -np.inf
            found.append(marked(HOST, floors, passing))
        return renumbered(HOST, stacked(HOST, found).indices, self.ids)

    def _floors(self, queries: Table, rows: slice, memory: int) -> Array:
        table, cells = self.table, slice(queries.ends[rows.start], queries.ends[rows.stop])
        stored, lanes = queries.columns[cells], np.arange(rows.stop - rows.start, dtype=np.int8)
        # Each column that a query stores gets a slot, and all others share slot 0.
        slots = np.zeros(self.width, np.int32)
        slots[stored] = 1
        slots *= np.cumsum(slots, dtype=np.int32)
        values = np.zeros((1 + slots.max(), len(lanes)), self.space.dtype)
        owners = np.repeat(lanes, np.diff(queries.ends[rows.start : rows.stop + 1]))
        values[slots[stored], owners] = queries.data[cells]
        floors = np.empty((len(lanes), len(table.bases)), self.space.dtype)
        cuts = np.searchsorted(
            table.ends, range(0, len(table.data), min(max(1 << 12, memory // 64), 1 << 24))
        )
        for first, stop in itertools.pairwise(np.unique(np.r_[0, cuts, len(table.bases)])):
            floors[:, first:stop] = self._sums(first, stop, slots, values).T
        floors += queries.bases[rows, None]
        return floors

    def _sums(self, first: int, stop: int, slots: Array, values: Array) -> Array:
        """Return (references, queries): the base and the terms of references `first` to `stop`."""
        table = self.table
        ends = table.ends[first : stop + 1]
        data = table.data[ends[0] : ends[-1]]
        columns = slots[table.columns[ends[0] : ends[-1]]]
        if self.space.kind == "gaps":  # a product with ones adds up each row's terms
            values = values[columns]
            sizes = np.abs(values)
            np.abs(np.subtract(values, data[:, None], out=values), out=values)
            values -= sizes
            data, columns = np.ones_like(data), np.arange(len(data), dtype=np.int32)
        ends = (ends - ends[0]).astype(np.int32)
        sums = scipy.sparse.csr_array((data, columns, ends), (stop - first, len(values))) @ values
        sums += table.bases[first:stop, None]
        return sums


def trial(variant: str) -> bool:
    kind, dtype = variant.split()
    rng, metric = (
        np.random.default_rng(0),
        resolve_metric("minkowski", 1 if kind == "gaps" else 2, None, 90),
    )
    values = rng.random((400, 90)) * (rng.random((400, 90)) < 0.2)
    rows = SparseRows(HOST, Entries.of(scipy.sparse.csr_array(values)))
    screen = SparseScreen(metric, rows, None, np.dtype(dtype), compiled=True)
    distances = Measure(metric, HOST).dense(Rows(HOST, values[:70]), Rows(HOST, values))
    return holds_the_nearest(screen, rows[:70], distances)
