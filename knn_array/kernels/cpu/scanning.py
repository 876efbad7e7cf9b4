"""The byte screen's scan: tiles find pairs, and a buffer for each query keeps the best."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numba import types

from ...core.devices import Array
from ...core.selection import ABSENT
from .compiling import helper, kernel, reads, writes
from .encoding import ROUNDING
from .tiles import BASE, GAIN, REACH, RESIDUAL, SCALE, SQUARE, TILES, WORD, next_hit
from .vectors import F32, I32, I64, Memory, Value, Variable, Vectors, lowest_bit, traced

# Farther than any two points in the box, and small enough to square in float32.
EVERYTHING = 2.0**45
LANES = 8  # buffers are read this many entries at a time, so they have this many to spare


@traced(types.float32)
def _rank_value(v: Vectors, table: Memory, row: Value, count: Value, rank: Value) -> Value:
    """The rank-th smallest of table[row, :count], or one slightly later. None is negative.

    Bisects on the bit patterns, which order such floats as integers.
    """
    values, top = table.at(row * table.shape[1], I32), 2**31 - 1

    def over_values(first: int, combine: Any, term: Any) -> Value:
        total = Variable(v.constant(first, I32, LANES))
        with v.loop(0, count, LANES) as j:
            valid = v.constant(range(LANES), I32) < (count - j).to(I32)
            total.set(
                v.where(valid, combine(total.get(), term(values.load(j, LANES))), total.get())
            )
        return total.get().reduce(combine)

    low = Variable(over_values(top, v.minimum, lambda x: x))
    high = Variable(over_values(0, v.maximum, lambda x: x))
    with v.repeat(lambda: low.get() < high.get()):
        middle = low.get() + (high.get() - low.get()) // 2
        below = over_values(0, operator.add, lambda x: (x <= middle).to(I32)).to(I64)
        enough, close = below >= rank, (below - rank) * 32 <= rank
        low.set(v.where(enough, v.where(close, middle, low.get()), middle + 1))
        high.set(v.where(enough, middle, high.get()))
    return over_values(0, v.maximum, lambda x: v.where(x <= high.get(), x, 0)).bits_as(F32)


@helper
def _limit_to(is_dot: bool, horizon: float, query: int, state: Any) -> None:
    """Set a query's horizon: drop what lies beyond, and fold it into the terms of the test."""
    stats, terms, horizons, counts, floors, guesses, found = state
    kept = 0
    for i in range(counts[query]):
        floor = floors[query, i]
        floors[query, kept], guesses[query, kept] = floor, guesses[query, i]
        found[query, kept] = found[query, i]
        kept += floor <= horizon
    counts[query], horizons[query] = kept, horizon
    scale, residual = np.float64(stats[query, SCALE]), np.float64(stats[query, RESIDUAL])
    reach: float = (horizon + residual) * (1 + ROUNDING)
    if horizon < 0:
        gain, base, reach = 0.0, -np.inf, 0.0
    elif is_dot:
        square = stats[query, SQUARE] + residual * residual
        gain, base, reach = 2 * scale, reach * reach - square, 2 * reach
    else:
        gain, base, reach = 1.0, reach, 1 + ROUNDING
    terms[query, GAIN], terms[query, BASE], terms[query, REACH] = gain, base, reach


@helper
def _review(is_dot: bool, rank: int, query: int, state: Any) -> None:
    """Draw a horizon in to the rank-th guess. At rank 0 it moves only if the buffer is full."""
    _, _, horizons, counts, floors, guesses, found = state
    room = found.shape[1] - LANES
    full = counts[query] == room
    if 0 < rank <= counts[query]:
        guess = _rank_value(guesses, query, counts[query], rank)
        _limit_to(is_dot, min(horizons[query], guess), query, state)
    if full and 4 * counts[query] > 3 * room:  # give up the farther half, or a fixed horizon whole
        half = _rank_value(floors, query, counts[query], room // 2) if rank else 0.0
        _limit_to(is_dot, min(horizons[query], half * (1 - ROUNDING) - 1e-30), query, state)


@kernel(
    reads(types.uint8, 4), reads(types.float32, 3), reads(types.int64, 2),
    reads(types.uint8, 4), reads(types.float32, 2), reads(types.int32, 2),
    reads(types.int64, 2), reads(types.float32, 2), types.float64, reads(types.float64, 1),
    reads(types.int64, 1), writes(types.float64, 1),
    writes(types.float32, 2), writes(types.float32, 2), writes(types.int64, 2),
    writes(types.float32, 2), writes(types.int32, 1), writes(types.int64, 2),
)  # fmt: skip
def scan_kernel(name: str) -> Any:
    is_dot, lanes, height = name.endswith("dot"), TILES[name].panel, TILES[name].rows
    words = -(-height * lanes // WORD)

    def scan(
        codes: Array, stats: Array, ids: Array, query_codes: Array, query_stats: Array,
        starts: Array, visits: Array, bounds: Array, caution: float, hidden: Array, ranks: Array,
        horizons: Array, floors: Array, guesses: Array, found: Array,
        terms: Array, totals: Array, scratch: Array,
    ) -> int:  # fmt: skip
        """Collect every row whose floor is within its query's horizon, as the horizon shrinks.

        A visit is (first panel, stop, the rank to review at afterwards or 0). If there are
        `bounds`, a query makes the visits where its bound is negative, and then those where it
        is within the horizon. ranks[query] is k, or 0 for a fixed horizon. The last query is
        padding. Returns the length of the longest buffer.
        """
        counts, reviewed, chosen, masks = scratch[0], scratch[1], scratch[2], scratch[3]
        state = query_stats, terms, horizons, counts, floors, guesses, found
        count, room, guided = len(horizons) - 1, found.shape[1] - LANES, len(bounds) > 0
        for query in range(count + 1):
            _limit_to(is_dot, horizons[query], query, state)
        for turn in range(len(visits) * (1 + guided)):
            visit, active = turn % len(visits), 0
            for query in range(count):
                bound = bounds[visit, query] if guided else 0.0
                chosen[active] = query
                active += bound < 0 if guided and turn == visit else 0 <= bound <= horizons[query]
            for spare in range(active, active + height):
                chosen[spare] = count
            first, stop = 0, visits[visit, 1]
            while first < active:
                rows, panel = height if active - first > 2 else 1, visits[visit, 0]
                while True:
                    panel = next_hit(
                        name, (codes, stats), (query_codes, starts, terms), chosen,
                        first, rows, panel, stop, totals, masks,
                    )  # fmt: skip
                    if panel == stop:
                        break
                    for word in range(words):
                        bits = masks[word]
                        while bits:
                            cell = word * WORD + lowest_bit(bits)
                            bits &= bits - 1
                            query, lane = chosen[first + cell // lanes], cell % lanes
                            own = np.float64(query_stats[query, RESIDUAL])
                            other = np.float64(stats[panel, RESIDUAL, lane])
                            near: float = np.float64(totals[cell])
                            guess = near
                            if is_dot:
                                near *= -2.0 * query_stats[query, SCALE] * stats[panel, SCALE, lane]
                                near += own * own + query_stats[query, SQUARE]
                                near = max(near + other * other + stats[panel, SQUARE, lane], 0.0)
                                near, guess = math.sqrt(near), math.sqrt(near + hidden[query])
                            held = counts[query]
                            floors[query, held] = max(near * (1 - ROUNDING) - own - other, 0.0)
                            guesses[query, held] = guess * (1 + ROUNDING) + caution * (own + other)
                            found[query, held] = ids[panel, lane]
                            counts[query] = held = held + 1
                            if held == room or held == 2 * (reviewed[query] + ranks[query] + lanes):
                                _review(is_dot, ranks[query], query, state)
                                reviewed[query] = counts[query]
                    panel += 1
                first += rows
            for i in range(active if visits[visit, 2] else 0):
                query = chosen[i]
                if not guided or counts[query] > reviewed[query]:
                    _review(is_dot, min(ranks[query], visits[visit, 2]), query, state)
                    reviewed[query] = counts[query]
        width = 1
        for query in range(count):
            width = max(width, counts[query])
        for query in range(count):
            for i in range(counts[query], width):
                found[query, i], floors[query, i] = ABSENT, np.inf
        return width

    return scan
