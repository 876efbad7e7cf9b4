"""The sparse screen: a floor for every pair, at a cost that follows the references' entries."""

from typing import Any

import numpy as np
import scipy.sparse

from ...core.measure import Measure
from ...core.metrics import Metric, resolve_metric
from ...core.rows import Rows, scattered
from ...core.selection import least, marked, renumbered, stacked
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
            None if entries.width <= len(entries.data) + len(ids) else np.unique(entries.columns)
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
            columns = np.searchsorted(self.used, entries.columns)
            known = np.r_[self.used, -1][columns] == entries.columns
            columns, data, ends = (
                columns[known],
                data[known],
                np.cumulative_sum(known, include_initial=True)[ends],
            )
        return Table(ends, columns.astype(np.int32), data, bases), sizes

    def candidates(self, queries: Rows, request: Request) -> Candidates:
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
        ids = (self._by_arrays if self.kernel is None else self._by_kernel)(table, aims, request)
        return Candidates(ids, np.where(limits > 0, limits * (1 - 2.0**-21), -np.inf))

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
        results = empty_results(count, room, 0)
        self.kernel(self.table, self.ids, queries, aims, scratch, results)
        return as_rectangles(results)[0]

    def _by_arrays(self, queries: Table, aims: Aims, request: Request) -> Array:
        table, found = self.table, []
        each = len(table.bases) + len(table.data) * (self.space.kind == "gaps")
        for rows in spans(len(queries.bases), min(TILE, request.memory // (32 * each))):
            checkpoint()
            floors, limits = self._floors(queries, rows), aims.limits[rows]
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

    def _floors(self, queries: Table, rows: slice) -> Array:
        table, cells = self.table, slice(queries.ends[rows.start], queries.ends[rows.stop])
        active, positions = np.unique_inverse(queries.columns[cells])
        slots, lanes = np.zeros(self.width, np.int32), np.arange(rows.stop - rows.start)
        slots[active] = 1 + np.arange(len(active))
        values = np.zeros((1 + len(active), len(lanes)), self.space.dtype)
        values[
            1 + positions, np.repeat(lanes, np.diff(queries.ends[rows.start : rows.stop + 1]))
        ] = queries.data[cells]
        data, columns = table.data, slots[table.columns]
        if self.space.kind == "gaps":  # a product with ones adds up each row's terms
            values = np.abs(values[columns] - data[:, None]) - np.abs(values)[columns]
            data, columns = np.ones_like(data), np.arange(len(data))
        sums = (
            scipy.sparse.csr_array((data, columns, table.ends), (len(table.bases), len(values)))
            @ values
        )
        sums += table.bases[:, None]
        return np.ascontiguousarray(sums.T) + queries.bases[rows, None]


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
