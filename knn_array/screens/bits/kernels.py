"""Count the bits that a query shares with each row, and keep the nearest rows."""

import functools
from typing import Any

import numpy as np
from numba import types

from ...core.folds import fold_named
from ...devices.device import Array
from ...engines.host.kernels.candidates import KEYS, passes
from ...engines.host.kernels.inputs import helper, kernel, reads, record, writes
from ...engines.host.kernels.vectors import (
    F32,
    F64,
    I32,
    I64,
    Memory,
    Value,
    Variable,
    Vectors,
    lowest_bit,
    traced,
)
from . import GROUP, BitQueries, BitTable, Found

# One vector counts the bits of this many rows.
LANES = 16
# All the queries scan this many bytes before moving on, so that they stay in the L1 cache.
VISIT_BYTES = 24 << 10
ROUNDING = 2.0**-18  # A distance in float32 has at most this relative error.


@traced(types.int64)
def _nearer(
    v: Vectors,
    name: str,
    table: BitTable,
    group: Value,
    queries: BitQueries,
    query: Value,
    limit: Value,
    distances: Memory,
) -> Value:
    """Return a bit for each row of the group that is nearer than the limit, and store distances."""
    fold = fold_named(name)
    words = table.words.at(group * table.words.shape[1] * GROUP)
    shared = [Variable(v.constant(0, I32, LANES)) for _ in range(0, GROUP, LANES)]
    with v.loop(queries.ends.load(query), queries.ends.load(query + 1)) as entry:
        here = words.at(queries.positions.load(entry) * GROUP)
        own = queries.words.load(entry)
        for i, total in enumerate(shared):
            total.set(total.get() + v.count_bits(here.load(i * LANES, LANES) & own))

    def distance(i: int, dtype: Any) -> Value:
        counts = (
            queries.ones.load(query),
            table.ones.load(group * GROUP + i * LANES, LANES),
            shared[i].get(),
        )
        result: Value = fold.from_counts(
            v, table.bits.to(dtype), *(count.to(dtype).spread(LANES) for count in counts)
        )
        return result

    bits = Variable(v.constant(0, I64))
    roughly = [distance(i, F32) for i in range(len(shared))]
    with v.when(
        (functools.reduce(v.minimum, roughly) < (limit * (1 + ROUNDING) + 1e-30).to(F32)).mask()
        != 0,
        likely=False,
    ):
        for i in range(len(shared)):
            distances.store(i * LANES, exact := distance(i, F64))
            bits.set(bits.get() | (exact < limit).mask() << i * LANES)
    return bits.get()


@helper
def _replace_worst(distances: Array, ids: Array, k: int, distance: float, row: int) -> None:
    """Put a new row in the heap in place of the worst. Being the latest, it loses every tie."""
    slot = 0
    while 2 * slot + 1 < k:
        child = 2 * slot + 1
        if child + 1 < k and (distances[child + 1], ids[child + 1]) > (
            distances[child],
            ids[child],
        ):
            child += 1
        if distances[child] <= distance:
            break
        distances[slot] = distances[child]
        ids[slot] = ids[child]
        slot = child
    distances[slot] = distance
    ids[slot] = row


@kernel(
    record(BitTable(reads(types.int32, 3), reads(types.float32, 1), types.int64, types.int64)),
    record(
        BitQueries(
            reads(types.int64, 1),
            reads(types.int64, 1),
            reads(types.int32, 1),
            reads(types.float32, 1),
        )
    ),
    record(
        Found(
            writes(types.float64, 2),
            writes(types.int64, 2),
            writes(types.int64, 1),
            writes(types.float64, 1),
            types.int64,
            KEYS,
        )
    ),
    writes(types.float64, 1),
)
def scan_kernel(name: str) -> Any:
    """Make the kernel that scans bits by the named fold."""

    def scan(table: BitTable, queries: BitQueries, found: Found, distances: Array) -> None:
        """Fill the heaps, which start as padding.

        A query past its capacity gets a limit of -infinity.
        """
        groups = len(table.words)
        limits = found.limits
        k = found.k
        step = max(1, VISIT_BYTES // (4 * GROUP * table.words.shape[1]))
        for first in range(0, groups, step):
            for query in range(len(limits)):
                for group in range(first, min(first + step, groups)):
                    bits = _nearer(name, table, group, queries, query, limits[query], distances)
                    while bits:
                        lane = lowest_bit(bits)
                        bits = bits & (bits - 1)
                        row = group * GROUP + lane
                        held = found.counts[query]
                        if row >= table.count or distances[lane] >= limits[query]:
                            continue
                        if len(found.keys.rows) and not passes(found.keys, query, row):
                            continue
                        if k:
                            _replace_worst(
                                found.distances[query], found.ids[query], k, distances[lane], row
                            )
                            limits[query] = found.distances[query, 0]
                        elif held < found.ids.shape[1]:
                            found.ids[query, held] = row
                            found.counts[query] = held + 1
                        else:
                            limits[query] = -np.inf

    return scan
