"""The integer screens' scan: tiles give totals, and a buffer for each query keeps the best."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from ....devices.places import Array
from ....engines.host.kernels.filtering import KEYS, passes
from ....engines.host.kernels.layout import Keys, Results
from ....engines.host.kernels.ranking import COUNTED, rank_value
from ....engines.host.kernels.results import RESULTS
from ....engines.host.kernels.signatures import helper, kernel, reads, record, writes
from ....engines.host.kernels.vectors import lowest_bit
from .encoding import ROUNDING
from .guide import SIGNPOSTS, choose_queries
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
    SPARE,
    SQUARE,
    TILES,
    Aims,
    Buffers,
    Codes,
    Signposts,
    tile_name,
)
from .scoring import collect_group, guess_from_bests, largest_residuals, passing_groups
from .tiles import multiply


@helper
def _limit_to(is_dot: bool, horizon: float, query: Any, state: Any) -> None:
    """Set a query's horizon: drop what lies beyond, and fold it into the terms of the test."""
    stats, terms, horizons, counts, floors, guesses, found = state
    kept = np.uint64(0)
    for i in range(np.uint64(counts[query])):
        floor = floors[query, i]
        floors[query, kept], guesses[query, kept] = floor, guesses[query, i]
        found[query, kept] = found[query, i]
        kept += np.uint64(floor <= horizon)
    counts[query], horizons[query] = kept, horizon
    residual = np.float64(stats[RESIDUAL, query])
    reach: float = (horizon + residual) * (1 + ROUNDING)
    if horizon < 0:
        base, reach = -np.inf, 0.0
    elif is_dot:
        base, reach = reach * reach - stats[SQUARE, query] - residual * residual, 2 * reach
    else:
        base, reach = reach, 1 + ROUNDING
    terms[query, BASE], terms[query, REACH] = base, reach


@helper
def _review(is_dot: bool, rank: int, query: Any, state: Any) -> None:
    """Draw a horizon in to the rank-th guess. At rank 0 it moves only if the buffer is full."""
    _, _, horizons, counts, floors, guesses, found = state
    room, start = found.shape[1] - SPARE, np.int64(query) * found.shape[1]
    full = counts[query] >= room
    if 0 < rank <= counts[query]:
        guess = rank_value(guesses, start, counts[query], rank, rank // 32)
        _limit_to(is_dot, min(horizons[query], guess), query, state)
    if full and 4 * counts[query] > 3 * room:  # give up the farther half, or a fixed horizon whole
        half = rank_value(floors, start, counts[query], room // 2, room // 32) if rank else 0.0
        _limit_to(is_dot, min(horizons[query], half * (1 - ROUNDING) - 1e-30), query, state)


@helper
def _filtered(keys: Keys, ids: Array, query: int, held: int, state: Any) -> int:
    """Drop those of the new candidates that do not pass. Returns how many are then held."""
    _, _, _, counts, floors, guesses, found = state
    kept: int = counts[query]
    for i in range(kept, held):
        floors[query, kept], guesses[query, kept] = floors[query, i], guesses[query, i]
        found[query, kept] = found[query, i]
        kept += passes(keys, query, ids[found[query, i]])
    return kept


@kernel(
    record(Codes(reads(types.uint8, 4), reads(types.float32, 2))),
    reads(types.int32, 1),
    record(Codes(reads(types.uint8, 3), reads(types.float32, 2, "A"))),
    record(
        Aims(
            reads(types.int64, 1),
            writes(types.float64, 1),
            reads(types.float64, 1),
            types.float64,
            KEYS,
        )
    ),
    reads(types.int64, 2),
    SIGNPOSTS,
    record(
        Buffers(
            writes(types.float32, 3),
            writes(types.int32, 2),
            writes(types.float32, 2),
            writes(types.int32, 1),
            writes(types.float32, 2),
            writes(types.int64, 2),
        )
    ),
    RESULTS,
    types.int64,
)
def scan_kernel(variant: str) -> Any:
    name = tile_name(variant)
    is_dot, lanes, height = not name.endswith("gaps"), TILES[name].panel, TILES[name].rows
    norm = "2" if is_dot else "1"

    def scan(
        references: Codes, ids: Array, queries: Codes, aims: Aims, visits: Array,
        guide: Signposts, buffers: Buffers, results: Results, filled: int,
    ) -> int:  # fmt: skip
        """Collect every row whose floor is within its query's horizon, as the horizon shrinks.

        With a guide, the visits are made twice: by the queries at home there, then by the rest.
        Results are added from `filled` on, and their new end is returned.
        """
        (codes, stats), (query_codes, query_stats) = references, queries
        (ranks, horizons, hidden, caution, keys), (spans, out, bounds) = aims, results
        estimates, found, terms, totals, runs, counters = buffers
        counts, reviewed, chosen = counters[0], counters[1], counters[2]
        floors, guesses = estimates[0], estimates[1]
        peaks, bests, scores = runs[0], runs[1], runs[2]
        state = query_stats, terms, horizons, counts, floors, guesses, found
        count, room, guided = len(ranks), found.shape[1] - SPARE, len(guide[0]) > 0
        for spare in range(count, count + height):
            chosen[spare] = 0
        for i in range(count):
            query = np.uint64(i)
            own = np.float64(query_stats[RESIDUAL, query])
            length = query_stats[SQUARE, query] + own * own
            terms[query, GAIN], terms[query, OWN] = 2 * query_stats[SCALE, query], own
            terms[query, LENGTH] = length
            terms[query, HIDDEN] = hidden[query] + 4 * ROUNDING * abs(length)
            chosen[query], counts[query], reviewed[query] = i, 0, 0
            _limit_to(is_dot, horizons[query], query, state)
        for turn in range(len(visits) * (1 + guided)):
            start, stop, rank, leaf = visits[turn % len(visits)]
            visit, active, first = (stats, start * lanes, (stop - start) * lanes), count, 0
            if guided:
                active = choose_queries(norm, guide, leaf, turn < len(visits), horizons, chosen)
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
                    seeding = k > 0 and not len(keys.rows) and horizons[query] == EVERYTHING
                    while True:
                        groups = passing_groups(name, visit, totals, row, terms, i, peaks, bests)
                        if not seeding:
                            break
                        # Lanes' bests are distinct rows, so they give a first horizon cheaply.
                        seeding = False
                        known = guess_from_bests(
                            name, visit, terms, i, caution, peaks, bests, max(COUNTED, 4 * wanted)
                        )
                        if 3 * wanted > 2 * known:
                            break
                        guess = rank_value(bests, 0, known, wanted, wanted // 8)
                        _limit_to(is_dot, min(EVERYTHING, guess), query, state)
                    while groups:
                        held = collect_group(
                            name, visit, totals, row, lowest_bit(groups), terms, i, caution,
                            scores, (floors, guesses, found), counts[query],
                        )  # fmt: skip
                        if len(keys.rows):
                            held = _filtered(keys, ids, i, held, state)
                        counts[query], groups = held, groups & (groups - 1)
                        if held >= min(room, 2 * (reviewed[query] + k) + GROUP):
                            _review(is_dot, k, query, state)
                            reviewed[query] = counts[query]
                    if rank and (not guided or counts[query] > reviewed[query]):
                        _review(is_dot, wanted, query, state)
                        reviewed[query] = counts[query]
                first += rows
        for i in range(count):
            query, end = np.uint64(i), np.uint64(filled)
            for slot in range(np.uint64(counts[i])):
                out[end + slot] = ids[np.uint32(found[query, slot])]
                for side in range(len(bounds)):
                    bounds[side, end + slot] = estimates[side, query, slot]
            spans[i, 0], spans[i, 1] = filled, counts[i]
            filled += counts[i]
        return filled

    return scan
