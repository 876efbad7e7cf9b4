"""The integer screens' scan: tiles give totals, and a buffer for each query keeps the best."""

from typing import Any

import numpy as np
from numba import types

from ....devices.places import Array
from ....engines.host.kernels.filtering import KEYS, passes
from ....engines.host.kernels.layout import Keys, Results
from ....engines.host.kernels.results import RESULTS
from ....engines.host.kernels.signatures import helper, kernel, reads, record, writes
from ....engines.host.kernels.vectors import lowest_bit
from .guide import SIGNPOSTS, choose_queries
from .horizons import begin, limit_to, review
from .layout import (
    EVERYTHING,
    GROUP,
    SPARE,
    TILES,
    Aims,
    Buffers,
    Codes,
    Signposts,
    tile_name,
)
from .scoring import collect_group, first_guess, largest_residuals, passing_groups
from .tiles import multiply


@helper
def _filtered(keys: Keys, ids: Array, query: int, held: int, state: Any) -> int:
    """Drop those of the new candidates that do not pass. Returns how many are then held."""
    counts, floors, guesses, found = state[3:7]
    kept: int = counts[query]
    for i in range(kept, held):
        floors[query, kept], guesses[query, kept] = floors[query, i], guesses[query, i]
        found[query, kept] = found[query, i]
        kept += passes(keys, query, ids[found[query, i]])
    return kept


REFERENCES = record(Codes(reads(types.uint8, 4), reads(types.float32, 2)))
QUERIES = record(Codes(reads(types.uint8, 3), reads(types.float32, 2, "A")))
AIMS = record(
    Aims(
        reads(types.int64, 1),
        writes(types.float64, 1),
        reads(types.float64, 1),
        types.float64,
        KEYS,
    )
)
BUFFERS = record(
    Buffers(
        writes(types.float32, 3), writes(types.int32, 2), writes(types.float32, 2),
        writes(types.int32, 1), writes(types.float32, 2), writes(types.int64, 2),
    )
)  # fmt: skip


@kernel(
    REFERENCES, reads(types.int32, 1), QUERIES, AIMS, reads(types.int64, 2), SIGNPOSTS, BUFFERS,
    RESULTS, types.int64,
)  # fmt: skip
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
        (ranks, horizons, hidden, caution, keys), (spans, out, out_floors) = aims, results
        estimates, found, terms, totals, runs, counters = buffers
        counts, reviewed, chosen = counters[0], counters[1], counters[2]
        floors, guesses = estimates[0], estimates[1]
        peaks, bests, scores = runs[0], runs[1], runs[2]
        count, room, guided = len(ranks), found.shape[1] - SPARE, len(guide[0]) > 0
        state = query_stats, terms, horizons, counts, floors, guesses, found, room
        for spare in range(count, count + height):
            chosen[spare] = 0
        for i in range(count):
            chosen[i], reviewed[i] = i, 0
            begin(is_dot, hidden[i], np.uint64(i), state)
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
                    if k > 0 and not len(keys.rows) and horizons[query] == EVERYTHING:
                        guess = first_guess(
                            name, visit, totals, row, terms, i, caution, peaks, bests, wanted
                        )
                        limit_to(is_dot, min(EVERYTHING, guess), query, state)
                    groups = passing_groups(name, visit, totals, row, terms, i, peaks, bests)
                    while groups:
                        held = collect_group(
                            name, visit, totals, row, lowest_bit(groups), terms, i, caution,
                            scores, (floors, guesses, found), counts[query],
                        )  # fmt: skip
                        if len(keys.rows):
                            held = _filtered(keys, ids, i, held, state)
                        counts[query], groups = held, groups & (groups - 1)
                        if held >= min(room, 2 * (reviewed[query] + k) + GROUP):
                            review(is_dot, k, query, state)
                            reviewed[query] = counts[query]
                    if rank and (not guided or counts[query] > reviewed[query]):
                        review(is_dot, wanted, query, state)
                        reviewed[query] = counts[query]
                first += rows
        for i in range(count):
            query, end = np.uint64(i), np.uint64(filled)
            for slot in range(np.uint64(counts[i])):
                out[end + slot] = ids[np.uint32(found[query, slot])]
                if len(out_floors):
                    out_floors[end + slot] = floors[query, slot]
            spans[i, 0], spans[i, 1] = filled, counts[i]
            filled += counts[i]
        return filled

    return scan
