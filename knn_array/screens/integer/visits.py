"""Which rows share a panel, and the order in which a scan visits the panels.

A visit is (first panel, stop, the rank to review at afterwards or 0, the guide's leaf).
"""

import functools
import itertools
import math

import numpy as np

from ...core.rows import scattered
from ...devices.places import HOST, Array
from .kernels.layout import GROUP

# What all the queries scan before moving on: its codes and totals stay in the L2 cache.
VISIT_BYTES, VISIT_ROWS = 128 << 10, 1024
# What the calling thread can scan while it wakes the others, and they report back.
HEAD_START_BYTES = 3 << 20
EVERY_RANK = 1 << 62


def scattered_panels(count: int, members: Array | None, lanes: int) -> tuple[Array, Array]:
    """Panels of rows that lie far apart, and an order in which any prefix is a fair sample."""
    count = count if members is None else len(members)
    panels = -(-count // lanes)
    ids = np.arange(panels, dtype=np.int32)[:, None] + np.arange(lanes, dtype=np.int32) * panels
    if members is not None:
        ids = members.take(ids, mode="clip").astype(np.int32)
    ids.T.flat[count:] = -1
    return ids, scattered(HOST, panels, panels)


def likely_rank(k: int, share: float) -> int:
    """A share of the rows holds about that share of the k nearest, and rarely this many."""
    expected = k * share
    return min(k, int(expected + 3.4 * math.sqrt(expected) + 2.6))


def in_turn(shape: tuple[int, ...], first: int, stop: int, k: int, guessing: bool) -> Array:
    """For panels whose codes have this shape. A review comes each time the length doubles."""
    _, steps, lanes, group = shape
    rows = min(VISIT_BYTES // (steps * group), VISIT_ROWS)
    longest = max(1, (rows if rows < GROUP else rows // GROUP * GROUP) // lanes)
    visits, review, total = [], longest, stop - first
    for start in range(0, total, longest):
        end, rank = min(start + longest, total), 0
        if end in (review, total):
            rank, review = likely_rank(k, end / total) if guessing else k, 2 * review
        visits.append((first + start, first + end, rank, 0))
    return np.array(visits, np.int64).reshape(-1, 4)


@functools.lru_cache(maxsize=128)
def visits_to_all(
    shape: tuple[int, ...], slices: int, queries: int, k: int, guessing: bool
) -> list[Array]:
    """For each thread's slice of scattered panels."""
    panels = shape[0]
    lead = min(panels // 4, HEAD_START_BYTES // (queries * math.prod(shape[1:])))
    ends = [lead + (panels - lead) * i // slices for i in range(1, slices + 1)]
    return [in_turn(shape, *span, k, guessing) for span in itertools.pairwise([0, *ends])]


def visits_to_leaves(edges: Array, lanes: int) -> Array:
    """For a guide's blocks, which start at those panels."""
    longest = VISIT_ROWS // lanes
    pieces = -(-np.diff(edges) // longest)
    leaves = np.repeat(np.arange(len(pieces)), pieces)
    starts = edges[leaves] + longest * (np.arange(len(leaves)) - np.searchsorted(leaves, leaves))
    stops = np.minimum(starts + longest, edges[leaves + 1])
    return np.column_stack([starts, stops, np.full(len(leaves), EVERY_RANK), leaves])
