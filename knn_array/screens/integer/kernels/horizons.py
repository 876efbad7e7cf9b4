"""Each query's buffer of candidates, and the horizon that it draws in.

`state` is the queries' stats, terms, horizons, counts, floors, guesses and rows, and their room.
"""

from typing import Any

import numpy as np

from ....engines.host.kernels.ranking import rank_value
from ....engines.host.kernels.signatures import helper
from .encoding import ROUNDING
from .layout import BASE, GAIN, HIDDEN, LENGTH, OWN, REACH, RESIDUAL, SCALE, SQUARE


@helper
def limit_to(is_dot: bool, horizon: float, query: Any, state: Any) -> None:
    """Set a query's horizon: drop what lies beyond, and fold it into the terms of the test."""
    stats, terms, horizons, counts, floors, guesses, found, _ = state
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
def review(is_dot: bool, rank: int, query: Any, state: Any) -> None:
    """Draw a horizon in to the rank-th guess. At rank 0 it moves only if the buffer is full."""
    _, _, horizons, counts, floors, guesses, found, room = state
    start = np.int64(query) * found.shape[1]
    full = counts[query] >= room
    if 0 < rank <= counts[query]:
        guess = rank_value(guesses, start, counts[query], rank, rank // 32)
        limit_to(is_dot, min(horizons[query], guess), query, state)
    if full and 4 * counts[query] > 3 * room:  # give up the farther half, or a fixed horizon whole
        half = rank_value(floors, start, counts[query], room // 2, room // 32) if rank else 0.0
        limit_to(is_dot, min(horizons[query], half * (1 - ROUNDING) - 1e-30), query, state)


@helper
def begin(is_dot: bool, hidden: float, query: Any, state: Any) -> None:
    stats, terms, horizons, counts = state[:4]
    own = np.float64(stats[RESIDUAL, query])
    length = stats[SQUARE, query] + own * own
    terms[query, GAIN], terms[query, OWN] = 2 * stats[SCALE, query], own
    terms[query, LENGTH], terms[query, HIDDEN] = length, hidden + 4 * ROUNDING * abs(length)
    counts[query] = 0
    limit_to(is_dot, horizons[query], query, state)
