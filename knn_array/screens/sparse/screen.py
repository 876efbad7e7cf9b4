"""The sparse screen: a floor for every pair, at a cost that follows the references' entries."""

import functools
import itertools
from typing import Any

import numpy as np
lazy import scipy.sparse

from ...core.measure import Measure
from ...core.metrics import Metric, resolve_metric
from ...core.rows import Rows
from ...core.selection import (
    ABSENT,
    partition_smallest,
    renumber,
    select_marked,
    stack_queries,
    to_rectangle,
)
from ...core.sparse import Entries, SparseRows
from ...devices.device import HOST, Array
from ...devices.threads import split, stop_if_cancelled
from ...engines.host.arguments import keys_of
from ...engines.host.kernel import Kernel, kernel_at
from ..screen import Candidates, ScreenRequest, finds_the_nearest, reaches_of
from .scanning import TILE, QueryParams, SparseTable, horizons_of, scan_by_kernel
from .space import MARGINS, FixedPointSpace, SparseSpace

# A table of up to this many columns is cheaper than looking up those that are used.
NARROW_TABLE = 1 << 17


def sparse_kernel(kind: str, dtype: Any) -> Kernel:
    """Return the kernel that scans by "products" or by "gaps", with data in that dtype."""
    variant = f"{kind} {np.dtype(dtype).name}"
    return kernel_at(
        "screens.sparse.kernels:scan_kernel", variant, "screens.sparse.screen:self_test"
    )


class SparseScreen:
    """The references' entries, scanned by a kernel if `compiled`, and else by SciPy or NumPy.

    Only the kernel takes int16, for rows of length 1.
    """

    def __init__(
        self, metric: Metric, references: Rows, members: Array | None, dtype: Any, compiled: bool
    ):
        ids = np.arange(len(references)) if members is None else members
        entries = references.values[ids].compact()
        self.is_fixed_point = dtype == np.int16
        assert compiled or not self.is_fixed_point
        space = (FixedPointSpace if self.is_fixed_point else SparseSpace)(metric, entries, dtype)
        self.space = space
        self.kernel = sparse_kernel(space.kind, dtype) if compiled else None
        self.used = (
            None
            if entries.width <= max(len(entries.data) + len(ids), NARROW_TABLE)
            else np.union1d(0, entries.columns)
        )
        columns = (
            entries.columns if self.used is None else np.searchsorted(self.used, entries.columns)
        )
        self.width = max(1, entries.width if self.used is None else len(self.used))
        data, bases, _ = space.coordinates(entries, as_queries=False)
        self.table = SparseTable(np.r_[0, entries.stops], columns.astype(np.int32), data, bases)
        self.ids = ids.astype(np.int32)
        self.nbytes = sum(array.nbytes for array in self.table) + self.ids.nbytes

    def _queries(self, queries: Rows) -> tuple[SparseTable, Array]:
        """Return the queries' table and margins.

        A column that no reference has adds only to the base.
        """
        entries = queries.values.compact()
        data, bases, margins = self.space.coordinates(entries, as_queries=True)
        columns = entries.columns
        ends = np.r_[0, entries.stops]
        if self.used is not None:
            columns = np.searchsorted(self.used, entries.columns).astype(np.int32)
            known = self.used.take(columns, mode="clip") == entries.columns
            ends = np.searchsorted(np.flatnonzero(known), ends)
            columns = columns[known]
            data = data[known]
        return SparseTable(ends, columns.astype(np.int32, copy=False), data, bases), margins

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates:
        count = len(queries)
        # A tile holds a value for each of its queries at each column that any of them stores.
        columns = min(
            self.width, np.add.reduceat(queries.values.lengths, range(0, count, TILE)).max()
        )
        tile_fits = columns * TILE * self.table.data.itemsize <= request.memory // 2
        if count > 1 and not tile_fits:
            return self._in_halves(queries, request)
        if self.is_fixed_point and not tile_fits:
            return Candidates(np.full((1, 1), ABSENT), np.full(1, -np.inf))
        table, margins = self._queries(queries)
        error = MARGINS * self.space.error
        limits = (
            np.full(len(queries), np.inf)
            if request.reach is None
            else request.reach * (1 + 2.0**-20)
        )
        params = QueryParams(
            limits,
            margins,
            1 + error + 2.0**-18,
            request.k,
            keys_of(request.filter, len(queries)),
        )
        if self.kernel is not None and tile_fits:
            references = self.table, self.ids, self.width
            ids = scan_by_kernel(self.kernel, *references, table, params, request.capacity)
        else:
            ids = self._by_arrays(table, params, request)
        found = Candidates(ids, horizons_of(limits))
        # Under these metrics, all the rows that share no column with a query are equally far.
        has_ties = self.space.metric.normalise is not None or self.space.is_inner
        if has_ties and request.k and request.reach is not None and request.filter is None:
            return self._settle_few_shared(found, table, request)
        return found

    @functools.cached_property
    def _rows_by_column(self) -> Entries:
        """The inverted index, in which each column lists the rows that store it."""
        ends, columns, data, _ = self.table
        index = scipy.sparse.csr_array((data, columns, ends), (len(self.ids), self.width)).tocsc()
        rows = self.ids[index.indices]
        return Entries(index.indptr[:-1], index.indptr[1:], rows, rows, len(self.ids))

    def _settle_few_shared(
        self, found: Candidates, queries: SparseTable, request: ScreenRequest
    ) -> Candidates:
        """Prove the retried queries that share a column with few rows, where all the others tie.

        The candidates of such a query are those few rows, and the first k of the others.
        """
        lists = self._rows_by_column[queries.columns]
        counts = np.diff(np.cumulative_sum(lists.lengths, include_initial=True)[queries.ends])
        is_few = counts <= request.capacity // 2
        if not is_few.any():
            return found
        rows = lists[np.repeat(is_few, np.diff(queries.ends))].compact().columns
        shared = to_rectangle(HOST, counts[is_few], rows, rows).indices
        firsts = self.ids[: shared.shape[1] + request.k]
        ids = np.sort(np.hstack([shared, np.tile(firsts, (len(shared), 1))]), axis=1)
        ids[:, 1:][ids[:, 1:] == ids[:, :-1]] = ABSENT
        width = max(ids.shape[1], found.ids.shape[1])
        found = found._replace(ids=_widened(found.ids, width))
        found.ids[is_few] = _widened(ids, width)
        found.horizon[is_few] = np.inf
        return found

    def _in_halves(self, queries: Rows, request: ScreenRequest) -> Candidates:
        halves = split(len(queries), (len(queries) + 1) // 2)
        found = [self.candidates(queries[rows], request.for_queries(rows)) for rows in halves]
        width = max(half.ids.shape[1] for half in found)
        ids = [_widened(half.ids, width) for half in found]
        return Candidates(np.concatenate(ids), np.concatenate([half.horizon for half in found]))

    def _by_arrays(
        self, queries: SparseTable, params: QueryParams, request: ScreenRequest
    ) -> Array:
        table = self.table
        found = []
        each = len(table.bases) + len(table.data) * (self.space.kind == "gaps")
        for rows in split(len(queries.bases), min(TILE, request.memory // (32 * each))):
            stop_if_cancelled()
            floors = self._floors(queries, rows, request.memory)
            limits = params.limits[rows]
            if request.filter is not None:
                allowed = request.filter.for_queries(rows).passes(self.ids)
                floors = np.where(allowed, floors, np.inf)
            if params.k:
                guess = (
                    np.maximum(partition_smallest(HOST, floors, params.k)[:, -1], 0) * params.growth
                    + params.margins[rows]
                )
                limits[:] = np.where(
                    (limits == np.inf) & (params.k <= floors.shape[1]), guess, limits
                )
            passing = floors <= np.minimum(limits, np.finfo(float).max)[:, None]
            crowded = np.count_nonzero(passing, axis=1) > request.capacity
            passing[crowded] = False
            limits[crowded] = -np.inf
            found.append(select_marked(HOST, floors, passing))
        return renumber(HOST, stack_queries(HOST, found).indices, self.ids)

    def _floors(self, queries: SparseTable, rows: slice, memory: int) -> Array:
        table = self.table
        cells = slice(queries.ends[rows.start], queries.ends[rows.stop])
        stored = queries.columns[cells]
        lanes = np.arange(rows.stop - rows.start, dtype=np.int8)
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
        if self.space.kind == "gaps":  # A product with ones adds up each row's terms.
            values = values[columns]
            sizes = np.abs(values)
            np.abs(np.subtract(values, data[:, None], out=values), out=values)
            values -= sizes
            data, columns = np.ones_like(data), np.arange(len(data), dtype=np.int32)
        ends = (ends - ends[0]).astype(np.int32)
        sums = scipy.sparse.csr_array((data, columns, ends), (stop - first, len(values))) @ values
        sums += table.bases[first:stop, None]
        return sums


def _widened(ids: Array, width: int) -> Array:
    """Return candidates with padding added, up to `width` for each query."""
    return np.pad(ids, [(0, 0), (0, width - ids.shape[1])], constant_values=ABSENT)


def self_test(variant: str) -> bool:
    """Return whether the variant's kernel misses no neighbour."""
    kind, dtype = variant.split()
    rng = np.random.default_rng(0)
    metric = resolve_metric("minkowski", 1 if kind == "gaps" else 2, None, 90)
    values = rng.random((400, 90)) * (rng.random((400, 90)) < 0.2)
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    rows = SparseRows(HOST, Entries.of(scipy.sparse.csr_array(values)))
    screen = SparseScreen(metric, rows, None, np.dtype(dtype), compiled=True)
    distances = Measure(metric, HOST).dense(Rows(HOST, values[:70]), Rows(HOST, values))
    return finds_the_nearest(screen, rows[:70], reaches_of(screen.space, rows[:70], distances))
