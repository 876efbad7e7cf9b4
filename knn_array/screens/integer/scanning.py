"""The integer screens' scan: tiles give totals, and a buffer for each query keeps the best.

The helpers share a tuple, `state`: the queries' stats, terms and horizons, their buffers' counts,
floors, guesses and positions, and the buffers' capacity.
"""

import math
from typing import Any

import numpy as np
from numba import types

from ...core.filters import is_inside
from ...devices.device import Array
from ...engines.host.arguments import LANES, FilterKeys, Results
from ...engines.host.kernels.candidates import KEYS, RESULTS, interval_of, rank_value
from ...engines.host.kernels.inputs import helper, kernel, reads, record, writes
from ...engines.host.kernels.vectors import (
    F32,
    I64,
    Memory,
    Value,
    Variable,
    Vectors,
    lowest_bit,
    traced,
)
from ..partition import BLOCK
from ..partition_kernels import box_gap, vector_norm
from .encoding import ROUNDING
from .layout import (
    BASE,
    EVERYTHING,
    GAIN,
    GROUP,
    HIDDEN,
    LENGTH,
    OWN,
    REACH,
    RESIDUAL,
    SCALE,
    SHIFT,
    SPARE,
    SQUARE,
    TILES,
    Buffers,
    Codes,
    Pruning,
    QueryParams,
    tile_name,
)
from .scoring import collect_group, first_guess, largest_residuals, passing_groups
from .tiles import multiply

# A query has this as its count at the last tightening, until its first visit.
UNVISITED = -1


@helper
def set_horizon(is_dot: bool, horizon: float, query: Any, state: Any) -> None:
    """Set a query's horizon: drop what lies beyond, and fold it into the terms of the test."""
    stats, terms, horizons, counts, floors, guesses, found, _ = state
    kept = np.uint64(0)
    for i in range(np.uint64(counts[query])):
        floor = floors[query, i]
        floors[query, kept] = floor
        guesses[query, kept] = guesses[query, i]
        found[query, kept] = found[query, i]
        kept += np.uint64(floor <= horizon)
    counts[query] = kept
    horizons[query] = horizon
    residual = np.float64(stats[RESIDUAL, query])
    reach: float = (horizon + residual) * (1 + ROUNDING)
    if horizon < 0:
        base = -np.inf
        reach = 0.0
    elif is_dot:
        base = reach * reach - stats[SQUARE, query] - residual * residual
        reach = 2 * reach
    else:
        base = reach
        reach = 1 + ROUNDING
    terms[query, BASE] = base
    terms[query, REACH] = reach


@helper
def tighten(is_dot: bool, rank: int, query: Any, state: Any) -> None:
    """Lower a horizon to the rank-th guess. At rank 0 it moves only if the buffer is full."""
    _, _, horizons, counts, floors, guesses, found, capacity = state
    start = np.int64(query) * found.shape[1]
    full = counts[query] >= capacity
    if 0 < rank <= counts[query]:
        guess = rank_value(guesses, start, counts[query], rank, rank // 32)
        set_horizon(is_dot, min(horizons[query], guess), query, state)
    if (
        full and 4 * counts[query] > 3 * capacity
    ):  # The farther half is given up, or the whole of a fixed horizon.
        half = (
            rank_value(floors, start, counts[query], capacity // 2, capacity // 32) if rank else 0.0
        )
        set_horizon(is_dot, min(horizons[query], half * (1 - ROUNDING) - 1e-30), query, state)


@helper
def start_query(is_dot: bool, hidden: float, query: Any, state: Any) -> None:
    """Set a query's terms, empty its buffer, and apply its first horizon."""
    stats, terms, horizons, counts = state[:4]
    own = np.float64(stats[RESIDUAL, query])
    length = stats[SQUARE, query] + own * own
    terms[query, GAIN] = 2 * stats[SCALE, query]
    terms[query, OWN] = own
    terms[query, LENGTH] = length
    terms[query, HIDDEN] = hidden + 4 * ROUNDING * abs(length)
    counts[query] = 0
    set_horizon(is_dot, horizons[query], query, state)


PRUNING = record(
    Pruning(
        reads(types.float32, 3),
        reads(types.float32, 3),
        reads(types.int64, 1),
        reads(types.float32, 2),
        reads(types.uint8, 2),
        types.float64,
        reads(types.float64, 1),
    )
)


@traced(types.int64)
def choose_queries(
    v: Vectors,
    norm: str,
    pruning: Pruning,
    leaf: Value,
    at_home: Value,
    horizons: Memory,
    chosen: Memory,
) -> Value:
    """List the queries at home in a leaf, or else the others that may find a row there."""
    boxes, blocks, starts, points, homes, stretch, slack = pruning
    (width, count) = points.shape
    active = Variable(v.constant(0, I64))
    box = boxes.at(leaf * 2 * width)
    home = homes.at(leaf // (1 << SHIFT) * count)

    def limit(query: Value, lanes: int) -> Value:
        horizon = horizons.load(query, lanes)
        reach = v.where(
            horizon < EVERYTHING, horizon * stretch + slack.load(query, lanes), math.inf
        )
        reach = v.where(horizon < 0, 0.0, reach).to(F32)
        return reach * reach if norm == "2" else reach

    with v.loop(0, count, LANES) as first:
        marks = home.load(first, LANES) != 0
        bits = Variable(marks.mask())
        with v.when(at_home == 0):

            def gap(j: Value) -> Value:
                point = points.load(j * count + first, LANES)
                return box_gap(v, box.load(j), box.load(width + j), point)

            near = vector_norm(v, norm, width, LANES, gap) < limit(first, LANES)
            bits.set(near.mask() & (bits.get() ^ -1))
        with v.repeat(lambda: bits.get() != 0):
            query = first + lowest_bit.trace(v, bits.get())
            bits.set(bits.get() & (bits.get() - 1))
            needed = Variable(at_home | (blocks.shape[0] == 0))
            block = Variable(starts.load(leaf))
            with v.repeat(lambda: (needed.get() == 0) & (block.get() < starts.load(leaf + 1))):
                rows = blocks.at(block.get() * width * BLOCK)
                scores = vector_norm(
                    v,
                    norm,
                    width,
                    BLOCK,
                    lambda j: rows.load(j * BLOCK, BLOCK) - points.load(j * count + query),
                )
                needed.set((scores < limit(query, 0)).mask() != 0)
                block.set(block.get() + 1)
            chosen.store(active.get(), query)
            active.set(active.get() + needed.get().to(I64))
    return active.get()


@helper
def _gather_keys(keys: FilterKeys, ids: Array, first: int, group: int, visit_keys: Array) -> None:
    """Copy into `visit_keys` the keys of one group of the visit whose rows start at `first`."""
    start = first + group * GROUP
    for condition in range(len(keys.rows)):
        for i in range(np.uint64(min(GROUP, len(ids) - start))):
            row = np.uint32(max(ids[np.uint64(start) + i], 0))
            visit_keys[condition, np.uint64(group * GROUP) + i] = keys.rows[condition, row]


@traced(types.int64)
def _allowed_rows(
    v: Vectors, keys: FilterKeys, visit_keys: Memory, query: Value, group: Value
) -> Value:
    """Return a bit for each row of a visit's group that passes the query's filter."""
    bits = Variable(v.constant(-1, I64))
    with v.loop(0, keys.rows.shape[0]) as condition:
        own = visit_keys.load(condition * visit_keys.shape[1] + group * GROUP, GROUP)
        bits.set(bits.get() & is_inside(own, *interval_of(keys.intervals, query, condition)).mask())
    return bits.get()


REFERENCES = record(Codes(reads(types.uint8, 4), reads(types.float32, 2)))
QUERIES = record(Codes(reads(types.uint8, 3), reads(types.float32, 2, "A")))
QUERY_PARAMS = record(
    QueryParams(
        reads(types.int64, 1),
        writes(types.float64, 1),
        reads(types.float64, 1),
        types.float64,
        KEYS,
    )
)
BUFFERS = record(
    Buffers(
        writes(types.float32, 3),
        writes(types.int32, 2),
        writes(types.float32, 2),
        writes(types.int32, 1),
        writes(types.float32, 2),
        writes(types.int64, 2),
        writes(types.int32, 2),
    )
)


@kernel(
    REFERENCES,
    reads(types.int32, 1),
    QUERIES,
    QUERY_PARAMS,
    reads(types.int64, 2),
    PRUNING,
    BUFFERS,
    RESULTS,
    types.int64,
)
def scan_kernel(variant: str) -> Any:
    """Make the kernel that scans with that tile."""
    name = tile_name(variant)
    is_dot = not name.endswith("gaps")
    lanes = TILES[name].panel
    height = TILES[name].rows
    norm = "2" if is_dot else "1"

    def scan(
        references: Codes,
        ids: Array,
        queries: Codes,
        params: QueryParams,
        visits: Array,
        pruning: Pruning,
        buffers: Buffers,
        results: Results,
        filled: int,
    ) -> int:
        """Collect every row whose floor is within its query's horizon, as the horizon shrinks.

        With pruning, the visits are made twice: by the queries at home there, then by the rest.
        Results are added from `filled` on, and their new end is returned.
        """
        (codes, stats) = references
        (query_codes, query_stats) = queries
        (ranks, horizons, hidden, caution, keys) = params
        (spans, out, out_floors) = results
        estimates, found, terms, totals, runs, counters, visit_keys = buffers
        counts = counters[0]
        tightened = counters[1]
        chosen = counters[2]
        floors, guesses = estimates[0], estimates[1]
        peaks = runs[0]
        bests = runs[1]
        scores = runs[2]
        count = len(ranks)
        capacity = found.shape[1] - SPARE
        prunes = len(pruning[0]) > 0
        state = query_stats, terms, horizons, counts, floors, guesses, found, capacity
        for spare in range(count, count + height):
            chosen[spare] = 0
        for i in range(count):
            chosen[i] = i
            tightened[i] = UNVISITED
            start_query(is_dot, hidden[i], np.uint64(i), state)
        for turn in range(len(visits) * (1 + prunes)):
            start, stop, rank, leaf = visits[turn % len(visits)]
            visit = (stats, start * lanes, (stop - start) * lanes)
            active = count
            first = 0
            gathered = 0  # A bit marks each group whose keys are in `visit_keys`.
            if prunes:
                active = choose_queries(norm, pruning, leaf, turn < len(visits), horizons, chosen)
            if active:
                largest_residuals(name, visit, peaks)
            while first < active:
                rows = height if active - first > 2 else 1
                multiply(name, codes, query_codes, chosen, first, rows, start, stop, totals)
                for row in range(min(rows, active - first)):
                    i = chosen[first + row]
                    query = np.uint64(i)
                    k = ranks[query]
                    wanted = min(k, rank or k)
                    is_new = tightened[query] == UNVISITED or horizons[query] == EVERYTHING
                    tightened[query] = max(tightened[query], 0)
                    if k > 0 and not len(keys.rows) and is_new:
                        guess = first_guess(
                            name, visit, totals, row, terms, i, caution, peaks, bests, wanted
                        )
                        set_horizon(is_dot, min(horizons[query], guess), query, state)
                    groups = passing_groups(name, visit, totals, row, terms, i, peaks, bests)
                    while groups:
                        group = lowest_bit(groups)
                        groups = groups & (groups - 1)
                        if len(keys.rows) and not gathered >> group & 1:
                            _gather_keys(keys, ids, start * lanes, group, visit_keys)
                            gathered |= 1 << group
                        allowed = _allowed_rows(keys, visit_keys, i, group)
                        if not allowed:
                            continue
                        held = collect_group(
                            name,
                            visit,
                            totals,
                            row,
                            group,
                            allowed,
                            terms,
                            i,
                            caution,
                            scores,
                            (floors, guesses, found),
                            counts[query],
                        )
                        counts[query] = held
                        if held >= min(capacity, 2 * (tightened[query] + k) + GROUP):
                            tighten(is_dot, k, query, state)
                            tightened[query] = counts[query]
                    if rank and (not prunes or counts[query] > tightened[query]):
                        tighten(is_dot, wanted, query, state)
                        tightened[query] = counts[query]
                first += rows
        for i in range(count):
            query = np.uint64(i)
            end = np.uint64(filled)
            for slot in range(np.uint64(counts[i])):
                out[end + slot] = ids[np.uint32(found[query, slot])]
                if len(out_floors):
                    out_floors[end + slot] = floors[query, slot]
            spans[i, 0] = filled
            spans[i, 1] = counts[i]
            filled += counts[i]
        return filled

    return scan
