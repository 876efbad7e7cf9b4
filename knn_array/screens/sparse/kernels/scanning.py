"""One pass over the references' entries scores a tile of queries, each in its own lane."""

from typing import Any

import numpy as np
from numba import types

from ....devices.places import Array
from ....engines.host.kernels.filtering import KEYS, passes
from ....engines.host.kernels.layout import Results
from ....engines.host.kernels.ranking import keep_up_to, rank_value
from ....engines.host.kernels.results import RESULTS
from ....engines.host.kernels.signatures import helper, reads, record, writes
from ....engines.host.kernels.vectors import (
    I64,
    Memory,
    Value,
    Variable,
    Vectors,
    lowest_bit,
    traced,
)
from .layout import SPARE, TILE, Aims, Scratch, Table


@traced(types.int64)
def _next_hit(v: Vectors, kind: str, table: Table, scratch: Scratch, first: Value) -> Value:
    """The first row from there on that passes for some query, or the end. It leaves the floors."""
    row, count, lanes = Variable(first), table.bases.shape[0], scratch.lanes
    own, limits = lanes.load(0, TILE), lanes.load(TILE, TILE)
    with v.repeat(lambda: row.get() < count) as leave:
        total = Variable(own + table.bases.load(row.get()))
        with v.loop(table.ends.load(row.get()), table.ends.load(row.get() + 1)) as entry:
            slot = scratch.slots.load(table.columns.load(entry).to(I64)).to(I64)
            a, b = scratch.values.load(slot * TILE, TILE), table.data.load(entry)
            total.set(
                v.fma(a, b, total.get())
                if kind == "products"
                else total.get() + (v.abs(a - b) - v.abs(a))
            )
        hit = (total.get() <= limits).mask() != 0
        with v.when(hit, likely=False):
            lanes.store(2 * TILE, total.get())
        leave(hit)
        row.set(row.get() + 1)
    return row.get()


@traced(types.int64)
def _passing(v: Vectors, lanes: Memory) -> Value:
    return (lanes.load(2 * TILE, TILE) <= lanes.load(TILE, TILE)).mask()


@helper
def _spread(queries: Table, first: int, stop: int, scratch: Scratch) -> None:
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
def _review(aims: Aims, query: int, lane: int, scratch: Scratch) -> None:
    """Draw the limit in. If the buffer is still nearly full, give up the ties at the k-th."""
    floors, found, held, k = (
        scratch.floors[lane],
        scratch.found[lane],
        scratch.counts[0, lane],
        aims.k,
    )
    room, limit = len(floors) - SPARE, scratch.lanes[1, lane]
    if aims.limits[query] == np.inf and 0 < k <= held:
        kth = rank_value(floors, 0, held, k, 0)
        limit = min(limit, np.float32(kth * aims.growth + aims.margins[query]))
        held = keep_up_to((floors, found), held, np.float32(limit), held)
        if 4 * held > 3 * room:
            limit, held = kth * (1 - 2.0**-20) - 1e-30, keep_up_to((floors, found), held, kth, k)
    elif held >= room:
        limit = -np.inf
    scratch.lanes[1, lane], scratch.counts[0, lane] = limit, held
    scratch.counts[1, lane] = min(room, 2 * held + k + 2)


def scan_kernel(variant: str) -> Any:
    """The variant is "products" or "gaps", and the dtype of the sums."""
    kind, dtype = variant.split()
    real = getattr(types, dtype)

    def scan(
        table: Table, ids: Array, queries: Table, aims: Aims, scratch: Scratch, results: Results
    ) -> None:
        """Leaves each query's final limit in `aims`."""
        lanes, counts, filled = scratch.lanes, scratch.counts, 0
        for first in range(0, len(queries.bases), TILE):
            size = min(TILE, len(queries.bases) - first)
            _spread(queries, first, first + size, scratch)
            for lane in range(TILE):
                lanes[0, lane] = queries.bases[first + min(lane, size - 1)]
                lanes[1, lane] = aims.limits[first + lane] if lane < size else -np.inf
                counts[0, lane], counts[1, lane] = (
                    0,
                    min(2 * aims.k + 2, scratch.floors.shape[1] - SPARE),
                )
            row = _next_hit(kind, table, scratch, 0)
            while row < len(ids):
                bits = _passing(lanes)
                while bits:
                    hit, bits = np.uint64(lowest_bit(bits)), bits & (bits - 1)
                    if len(aims.keys.rows) and not passes(
                        aims.keys, first + np.int64(hit), ids[row]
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
                        _review(aims, first + np.int64(hit), np.int64(hit), scratch)
                row = _next_hit(kind, table, scratch, row + 1)
            for lane in range(size):
                _review(aims, first + lane, lane, scratch)
                aims.limits[first + lane], held = lanes[1, lane], counts[0, lane]
                results.spans[first + lane, 0], results.spans[first + lane, 1] = filled, held
                for i in range(held):
                    results.ids[filled + i] = scratch.found[lane, i]
                filled += held
            for entry in range(queries.ends[first], queries.ends[first + size]):
                scratch.slots[queries.columns[entry]] = 0

    rows = record(
        Table(reads(types.int64, 1), reads(types.int32, 1), reads(real, 1), reads(real, 1))
    )
    wanted = record(
        Aims(writes(types.float64, 1), reads(types.float64, 1), types.float64, types.int64, KEYS)
    )
    scratch = Scratch(
        writes(types.int32, 1),
        writes(real, 2),
        writes(real, 2),
        writes(types.int64, 2),
        writes(types.float32, 2),
        writes(types.int32, 2),
    )
    return scan, (rows, reads(types.int32, 1), rows, wanted, record(scratch), RESULTS)
