"""The scan of rows against themselves, in which each total serves both of its rows.

A row's test of a query is the query's test of the row, with SQUARE and -BASE exchanged, and
RESIDUAL and REACH. The `mirror` holds the rows' terms in the form of stats, so one test does both.
"""

from typing import Any

import numpy as np
from numba import types

from ....devices.places import Array
from ....engines.host.kernels.filtering import passes
from ....engines.host.kernels.layout import LANES
from ....engines.host.kernels.signatures import helper, kernel, reads, writes
from ....engines.host.kernels.vectors import lowest_bit
from .horizons import begin, limit_to, review
from .layout import (
    BASE,
    EVERYTHING,
    GAIN,
    GROUP,
    REACH,
    RESIDUAL,
    SCALE,
    SQUARE,
    TILES,
    Aims,
    Buffers,
    Codes,
    tile_name,
)
from .scanning import AIMS, BUFFERS, QUERIES, REFERENCES
from .scoring import collect_pair, first_guess, largest_residuals, passing_groups, passing_rows
from .tiles import multiply_apart

# A buffer is reviewed when it has grown by about this much more than what it must hold.
GROWTH = 16


@helper
def _review(
    is_dot: bool, rank: int, query: Any, state: Any, reviewed: Array, mirror: Array
) -> None:
    review(is_dot, rank, query, state)
    terms, counts = state[1], state[3]
    mirror[SQUARE, query], mirror[RESIDUAL, query] = -terms[query, BASE], terms[query, REACH]
    reviewed[query] = counts[query]


@kernel(
    REFERENCES, reads(types.int32, 1), QUERIES, AIMS, reads(types.int64, 2), BUFFERS,
    writes(types.float32, 2), writes(types.int64, 1), writes(types.float32, 2), types.int64,
)  # fmt: skip
def pair_kernel(variant: str) -> Any:
    name = tile_name(variant)
    is_dot, lanes, height = not name.endswith("gaps"), TILES[name].panel, TILES[name].rows

    def pair(
        references: Codes, ids: Array, queries: Codes, aims: Aims, visits: Array,
        buffers: Buffers, mirror: Array, chosen: Array, turned: Array, closing: int,
    ) -> None:  # fmt: skip
        """The `chosen` positions meet those visited, and if `closing` all are then reviewed.

        A block meets itself first. `chosen` ends in a tile of padding. Buffers hold row numbers.
        """
        (codes, stats), (ranks, horizons, _, caution, keys) = references, aims
        estimates, found, terms, totals, runs, counters = buffers
        counts, reviewed, floors, guesses = counters[0], counters[1], estimates[0], estimates[1]
        count, k, room = len(chosen) - height, ranks[0], found.shape[1] - LANES
        state = stats, terms, horizons, counts, floors, guesses, found, room
        sides = 1 if chosen[0] == visits[0, 0] * lanes else 2
        for i in range(count if sides == 1 else 0):
            query = np.uint64(chosen[i])
            begin(is_dot, 0.0, query, state)
            mirror[SCALE, query] = stats[SCALE, query]
            _review(is_dot, 0, query, state, reviewed, mirror)
        for turn in range(len(visits)):
            start, stop = visits[turn, 0], visits[turn, 1]
            first, length = start * lanes, (stop - start) * lanes
            forward = stats, first, length
            for side in range(sides):
                largest_residuals(name, (mirror if side else stats, first, length), runs[3 * side])
            for i in range(count):
                row, own = i % height, chosen[i]
                if not row:
                    multiply_apart(name, codes, queries[0], chosen, i, height, start, stop, totals)
                if sides == 1 and not len(keys.rows) and horizons[own] == EVERYTHING:
                    guess = first_guess(
                        name, forward, totals, row, terms, own, caution, runs[0], runs[1], k
                    )  # fmt: skip
                    limit_to(is_dot, min(EVERYTHING, guess), np.uint64(own), state)
                turned[0, GAIN], turned[0, BASE] = terms[own, GAIN], -stats[SQUARE, own]
                turned[0, REACH] = stats[RESIDUAL, own]
                for side in range(sides):
                    visit = mirror if side else stats, first, length
                    table, at = (turned, 0) if side else (terms, own)
                    groups = passing_groups(
                        name, visit, totals, row, table, at, runs[3 * side], runs[1]
                    )
                    while groups:
                        group, groups = lowest_bit(groups), groups & (groups - 1)
                        bits = passing_rows(name, visit, totals, row, group, table, at, runs[2])
                        while bits:
                            lane, bits = lowest_bit(bits), bits & (bits - 1)
                            theirs = first + group * GROUP + lane
                            asking, other = (theirs, own) if side else (own, theirs)
                            if len(keys.rows) and not passes(keys, ids[asking], ids[other]):
                                continue
                            query, held = np.uint64(asking), counts[asking]
                            collect_pair(
                                name, forward, totals, row, group, lane, terms,
                                asking, other, caution, (floors, guesses), held,
                            )  # fmt: skip
                            found[query, np.uint64(held)], counts[query] = ids[other], held + 1
                            if held + 1 >= min(room, 2 * reviewed[query] + k + GROWTH):
                                _review(is_dot, k, query, state, reviewed, mirror)
        for side in range(sides if closing else 0):
            first = visits[0, 0] * lanes if side else chosen[0]
            for position in range(first, visits[-1, 1] * lanes if side else first + count):
                _review(is_dot, k, np.uint64(position), state, reviewed, mirror)

    return pair
