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
# Codes that all the queries scan before moving on: they stay in the L2 cache.
BLOCK_BYTES = 192 << 10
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
        middle = low.get() + Value(v, v.builder.lshr((high.get() - low.get()).llvm, I32(1)))
        below = over_values(0, operator.add, lambda x: (x <= middle).to(I32)).to(I64)
        enough, close = below >= rank, (below - rank) * 32 <= rank
        low.set(v.where(enough, v.where(close, middle, low.get()), middle + 1))
        high.set(v.where(enough, middle, high.get()))
    return over_values(0, v.maximum, lambda x: v.where(x <= high.get(), x, 0)).bits_as(F32)


@helper
def _drop_beyond(
    limit: float, query: int, counts: Array, floors: Array, guesses: Array, found: Array
) -> None:
    kept = 0
    for i in range(counts[query]):
        floor = floors[query, i]
        floors[query, kept], guesses[query, kept] = floor, guesses[query, i]
        found[query, kept] = found[query, i]
        kept += floor <= limit
    counts[query] = kept


@helper
def _set_terms(is_dot: bool, horizon: float, stats: Array, query: int, terms: Array) -> None:
    """Fold a query's horizon into the three numbers that the tile's test takes."""
    group, lane = divmod(query, stats.shape[2])
    scale, residual = (
        np.float64(stats[group, SCALE, lane]),
        np.float64(stats[group, RESIDUAL, lane]),
    )
    reach = (horizon + residual) * (1 + ROUNDING)
    if horizon < 0:
        gain, base, reach = 0.0, -np.inf, 0.0
    elif is_dot:
        square = stats[group, SQUARE, lane] + residual * residual
        gain, base, reach = 2 * scale, reach * reach - square, 2 * reach
    else:
        gain, base, reach = 1.0, reach, 1 + ROUNDING
    terms[query, GAIN], terms[query, BASE], terms[query, REACH] = gain, base, reach


@kernel(
    reads(types.uint8, 4), reads(types.float32, 3), reads(types.int64, 2),
    reads(types.uint8, 4), reads(types.float32, 3), reads(types.int32, 3),
    types.int64, types.boolean, types.float64, reads(types.float64, 1),
    writes(types.float64, 1), writes(types.int64, 1),
    writes(types.float32, 2), writes(types.float32, 2), writes(types.int64, 2),
    writes(types.float32, 2), writes(types.int32, 1), writes(types.int64, 1), writes(types.int64, 1),
)  # fmt: skip
def scan_kernel(name: str) -> Any:
    is_dot, lanes = name.endswith("dot"), TILES[name].panel
    words = -(-TILES[name].rows * lanes // WORD)

    def scan(
        codes: Array, stats: Array, ids: Array, query_codes: Array, query_stats: Array, starts: Array,
        k: int, bold: bool, caution: float, hidden: Array, horizons: Array, ranks: Array,
        floors: Array, guesses: Array, found: Array,
        terms: Array, totals: Array, masks: Array, counts: Array,
    ) -> int:  # fmt: skip
        """Collect every row whose floor is within its query's horizon, as the horizon shrinks.

        ranks[query] is k, or 0 for a fixed horizon. Returns the length of the longest buffer.
        """
        panels, rows, count = len(codes), starts.shape[2], len(horizons)
        room = found.shape[1] - LANES
        for query in range(len(terms)):
            _set_terms(
                is_dot, horizons[query] if query < count else -1.0, query_stats, query, terms
            )
        most = max(1, BLOCK_BYTES // (codes.size // panels))
        start, review = 0, (2 if bold or not k else 2 + 2 * k // lanes)
        while start < panels:
            stop = min(start + most, review, panels)
            for group in range(len(starts)):
                panel = start
                while True:
                    panel = next_hit(
                        name,
                        (codes, stats),
                        (query_codes, starts),
                        terms,
                        group,
                        panel,
                        stop,
                        totals,
                        masks,
                    )
                    if panel == stop:
                        break
                    for word in range(words):
                        bits = masks[word]
                        while bits:
                            cell = word * WORD + lowest_bit(bits)
                            bits &= bits - 1
                            row, lane = cell // lanes, cell % lanes
                            query = group * rows + row
                            own = np.float64(query_stats[group, RESIDUAL, row])
                            other = np.float64(stats[panel, RESIDUAL, lane])
                            near = np.float64(totals[cell])
                            if is_dot:
                                near *= (
                                    -2.0
                                    * query_stats[group, SCALE, row]
                                    * stats[panel, SCALE, lane]
                                )
                                near += own * own + query_stats[group, SQUARE, row]
                                near += other * other + stats[panel, SQUARE, lane]
                                near = math.sqrt(max(near, 0.0))
                            held = counts[query]
                            floors[query, held] = max(near * (1 - ROUNDING) - own - other, 0.0)
                            near = math.sqrt(near * near + hidden[query]) * (1 + ROUNDING)
                            guesses[query, held] = near + caution * (own + other)
                            found[query, held] = ids[panel, lane]
                            counts[query] = held + 1
                            if held + 1 == room:
                                limit = horizons[query]
                                if 0 < ranks[query] < room:
                                    limit = min(
                                        limit, _rank_value(guesses, query, room, ranks[query])
                                    )
                                    _drop_beyond(limit, query, counts, floors, guesses, found)
                                if not ranks[query]:
                                    limit = -1.0
                                elif 4 * counts[query] > 3 * room:  # give up the farther half
                                    half = _rank_value(floors, query, counts[query], room // 2)
                                    limit = min(limit, half * (1 - ROUNDING) - 1e-30)
                                _drop_beyond(limit, query, counts, floors, guesses, found)
                                horizons[query] = limit
                                _set_terms(is_dot, limit, query_stats, query, terms)
                    panel += 1
            start = stop
            if stop == review or stop == panels:
                review = 2 * review
                # Rows come in scattered order, so the share seen holds about its share of the k.
                expected = k * stop / panels
                rank = min(k, int(expected + 3.4 * math.sqrt(expected) + 2.6)) if bold else k
                for query in range(count):
                    if ranks[query] and counts[query] >= rank:
                        limit = min(
                            horizons[query], _rank_value(guesses, query, counts[query], rank)
                        )
                        _drop_beyond(limit, query, counts, floors, guesses, found)
                        horizons[query] = limit
                        _set_terms(is_dot, limit, query_stats, query, terms)
        width = 1
        for query in range(count):
            width = max(width, counts[query])
        for query in range(count):
            for i in range(counts[query], width):
                found[query, i], floors[query, i] = ABSENT, np.inf
        return width

    return scan
