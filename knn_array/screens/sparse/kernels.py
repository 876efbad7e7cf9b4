"""One pass over the references' entries scores a tile of queries, each in its own lane."""

from typing import Any

import numpy as np
from numba import types

from ...devices.device import Array
from ...engines.host.arguments import Results
from ...engines.host.kernels.candidates import KEYS, RESULTS, keep_up_to, passes, rank_value
from ...engines.host.kernels.inputs import helper, reads, record, writes
from ...engines.host.kernels.vectors import (
    F32,
    I16,
    I32,
    I64,
    Memory,
    Value,
    Variable,
    Vectors,
    lowest_bit,
    traced,
)
from .scanning import SPARE, TILE, QueryParams, SparseScratch, SparseTable
from .space import PRODUCT_STEP


def _gower_floors(v: Vectors, table: SparseTable, scratch: SparseScratch, row: Value) -> Value:
    """Like `_floors`, for the tables of a GowerScreen."""
    total, weight = (Variable(v.constant(0, table.data.dtype, TILE)) for _ in range(2))
    with v.loop(table.ends.load(row), table.ends.load(row + 1)) as entry:
        slots = scratch.slots.at(table.columns.load(entry).to(I64))
        a, w = (scratch.values.load(slots.load(i).to(I64) * TILE, TILE) for i in (0, 1))
        gap = a - table.data.load(entry)
        # In int16, a difference of two categories' coordinates may wrap, and is then shorter.
        term = (
            v.minimum(v.abs(gap), w) if gap.is_float else v.math("umin", v.maximum(gap, 0 - gap), w)
        )
        total.set(total.get() + term)
        weight.set(weight.get() + w)
    # With no feature in common, the mean is NaN. Any floor above 1 then suits infinity.
    return v.minimum(total.get().to(F32) / weight.get().to(F32), 2.0) + scratch.lanes.load(0, TILE)


def _floors(v: Vectors, kind: str, table: SparseTable, scratch: SparseScratch, row: Value) -> Value:
    """Return the floors of one row, with a lane for each query of the tile."""
    if kind == "gower":
        return _gower_floors(v, table, scratch, row)
    is_fixed_point = table.data.dtype == I16
    bases = scratch.lanes.load(0, TILE) + table.bases.load(row)
    total = Variable(v.constant(0, I16, TILE) if is_fixed_point else bases)
    with v.loop(table.ends.load(row), table.ends.load(row + 1)) as entry:
        slot = scratch.slots.load(table.columns.load(entry).to(I64)).to(I64)
        a, b = scratch.values.load(slot * TILE, TILE), table.data.load(entry).spread(TILE)
        if is_fixed_point:
            total.set(total.get() + (a.to(I32) * b.to(I32) >> 16).to(I16))
        elif kind == "products":
            total.set(v.fma(a, b, total.get()))
        else:
            total.set(total.get() + (v.abs(a - b) - v.abs(a)))
    return v.fma(total.get().to(F32), PRODUCT_STEP, bases) if is_fixed_point else total.get()


@traced(types.int64)
def _next_hit(
    v: Vectors, kind: str, table: SparseTable, scratch: SparseScratch, first: Value
) -> Value:
    """Return the next row that passes for some query, or the end, and store its floors."""
    row = Variable(first)
    lanes = scratch.lanes
    limits = lanes.load(TILE, TILE)
    with v.repeat(lambda: row.get() < table.bases.shape[0]) as leave:
        floors = _floors(v, kind, table, scratch, row.get())
        hit = (floors <= limits).mask() != 0
        with v.when(hit, likely=False):
            lanes.store(2 * TILE, floors)
        leave(hit)
        row.set(row.get() + 1)
    return row.get()


@traced(types.int64)
def _passing(v: Vectors, lanes: Memory) -> Value:
    return (lanes.load(2 * TILE, TILE) <= lanes.load(TILE, TILE)).mask()


@helper
def _spread(queries: SparseTable, first: int, stop: int, scratch: SparseScratch) -> None:
    """Give each of the tile's columns a slot, which holds its value in each query."""
    used = 0
    for query in range(first, stop):
        for entry in range(queries.ends[query], queries.ends[query + 1]):
            column = queries.columns[entry]
            if scratch.slots[column] == 0:
                scratch.slots[column] = used = used + 1
                for lane in range(TILE):
                    scratch.values[used, lane] = 0
            scratch.values[scratch.slots[column], query - first] = queries.data[entry]


@helper
def _tighten(params: QueryParams, query: int, lane: int, scratch: SparseScratch) -> None:
    """Lower the limit. If the buffer is still nearly full, give up the ties at the k-th floor."""
    floors = scratch.floors[lane]
    found = scratch.found[lane]
    held = scratch.counts[0, lane]
    k = params.k
    capacity = len(floors) - SPARE
    limit = scratch.lanes[1, lane]
    if params.limits[query] == np.inf and 0 < k <= held:
        kth = rank_value(floors, 0, held, k, 0)
        limit = min(limit, np.float32(kth * params.growth + params.margins[query]))
        held = keep_up_to((floors, found), held, np.float32(limit), held)
        if 4 * held > 3 * capacity:
            # Floors below 0 are held as 0, so at 0 they all tie.
            limit = kth * (1 - 2.0**-20) - 1e-30 if kth > 0 else -np.inf
            held = keep_up_to((floors, found), held, kth, k)
    elif held >= capacity:
        limit = -np.inf
    scratch.lanes[1, lane] = limit
    scratch.counts[0, lane] = held
    scratch.counts[1, lane] = min(capacity, 2 * held + k + 2)


def scan_kernel(variant: str) -> Any:
    """Make the scan for a variant: "products", "gaps" or "gower", and then the data's dtype."""
    kind, dtype = variant.split()
    stored = getattr(types, dtype)
    real = types.float64 if dtype == "float64" else types.float32

    def scan(
        table: SparseTable,
        ids: Array,
        queries: SparseTable,
        params: QueryParams,
        scratch: SparseScratch,
        results: Results,
    ) -> None:
        """Collect each query's candidates, and leave its final limit in `params`."""
        lanes = scratch.lanes
        counts = scratch.counts
        filled = 0
        for first in range(0, len(queries.bases), TILE):
            size = min(TILE, len(queries.bases) - first)
            _spread(queries, first, first + size, scratch)
            for lane in range(TILE):
                lanes[0, lane] = queries.bases[first + min(lane, size - 1)]
                lanes[1, lane] = params.limits[first + lane] if lane < size else -np.inf
                counts[0, lane] = 0
                counts[1, lane] = min(2 * params.k + 2, scratch.floors.shape[1] - SPARE)
            row = _next_hit(kind, table, scratch, 0)
            while row < len(ids):
                bits = _passing(lanes)
                while bits:
                    hit = np.uint64(lowest_bit(bits))
                    bits = bits & (bits - 1)
                    if len(params.keys.rows) and not passes(
                        params.keys, first + np.int64(hit), ids[row]
                    ):
                        continue
                    slot = np.uint64(counts[0, hit])
                    # A floor may only fall as it is rounded, and ranking takes none below 0.
                    scratch.floors[hit, slot] = (
                        lanes[2, hit] * (1 - 2.0**-22) if lanes[2, hit] > 0 else 0.0
                    )
                    scratch.found[hit, slot] = ids[row]
                    counts[0, hit] += 1
                    if counts[0, hit] >= counts[1, hit]:
                        _tighten(params, first + np.int64(hit), np.int64(hit), scratch)
                row = _next_hit(kind, table, scratch, row + 1)
            for lane in range(size):
                _tighten(params, first + lane, lane, scratch)
                params.limits[first + lane] = lanes[1, lane]
                held = counts[0, lane]
                results.spans[first + lane, 0] = filled
                results.spans[first + lane, 1] = held
                for i in range(held):
                    results.ids[filled + i] = scratch.found[lane, i]
                filled += held
            for entry in range(queries.ends[first], queries.ends[first + size]):
                scratch.slots[queries.columns[entry]] = 0

    rows = record(
        SparseTable(reads(types.int64, 1), reads(types.int32, 1), reads(stored, 1), reads(real, 1))
    )
    wanted = record(
        QueryParams(
            writes(types.float64, 1), reads(types.float64, 1), types.float64, types.int64, KEYS
        )
    )
    scratch = SparseScratch(
        writes(types.int32, 1),
        writes(stored, 2),
        writes(real, 2),
        writes(types.int64, 2),
        writes(types.float32, 2),
        writes(types.int32, 2),
    )
    return scan, (rows, reads(types.int32, 1), rows, wanted, record(scratch), RESULTS)
