"""Which rows are the k nearest, where neither their order nor their distances are wanted.

A candidate is certainly among them if its ceiling is below the floors of all but k rows. Only
the others, which lie near the k-th distance, are measured. Only screens on the host give ceilings.
"""

import numpy as np

from ..core.measure import Measure
from ..core.rows import Rows
from ..core.selection import ABSENT, kept, least, ordered, padded
from ..devices.places import HOST, Array
from ..screens.protocol import Candidates
from ..screens.spaces import Space


def _inside(space: Space, queries: Rows, ceilings: Array, edge: Array) -> Array:
    return ceilings < space.clear_of(edge, queries).astype(ceilings.dtype)[:, None]


def nearest_set(
    measure: Measure, space: Space, queries: Rows, references: Rows, found: Candidates, k: int
) -> tuple[Array, Array, Array]:
    """The k rows, the queries for which that is not proven, and a bound on their distances."""
    ids, horizon, floors, ceilings = found
    assert floors is not None
    assert ceilings is not None
    count, width = ids.shape
    members = np.empty((count, k), np.int64)
    sure = np.zeros(count, bool)
    if width >= k:  # most queries have just k candidates, all clear of the horizon
        members[:] = ids[:, :k]
        sure[:] = np.all(ids[:, k:] == ABSENT, axis=1)  # each slice of the rows has its own padding
        sure[np.flatnonzero(~_inside(space, queries, ceilings[:, :k], horizon)) // k] = False
    rows = np.flatnonzero(~sure)
    if not rows.size:
        return members, rows, np.empty(0)

    ids, horizon, floors, ceilings = (
        a.take(rows, axis=0) for a in (ids, horizon, floors, ceilings)
    )
    queries = queries[rows]
    edge = np.minimum(least(HOST, floors, k + 1)[:, -1], horizon) if width > k else horizon
    inside = _inside(space, queries, ceilings, edge)
    lacking = k - np.count_nonzero(inside, axis=1)
    most = max(1, lacking.max())
    doubtful = kept(HOST, floors, ids, ~inside & (ids != ABSENT) & (lacking > 0)[:, None]).indices
    best = padded(
        HOST, ordered(HOST, measure.pairs(queries, references, doubtful), doubtful, most), most
    )
    chosen = np.hstack([inside, np.arange(most) < lacking[:, None]])
    members[rows] = np.hstack([ids, best.indices])[chosen].reshape(-1, k)
    last = best.distances[np.arange(len(rows)), np.maximum(lacking - 1, 0)]
    unsure = (lacking > 0) & ~(space.reach(last, queries) <= horizon)
    return members, rows[unsure], last[unsure]
