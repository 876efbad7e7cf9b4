"""Leave out the rows that are listed for each query, by searching for some spare neighbours."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.selection import ABSENT, Neighbors, keep_marked, pad_to, replace_queries, stack_queries
from ..devices.device import HOST, Array, Device
from ..devices.threads import CALL, split
from .layouts import gather_rows
from .params import ENTRY_BYTES, SearchParams

# A first search has spare neighbours for the whole lists of this share of the queries.
COVERED_SHARE = 0.9
# It has at most this many, since most of a long list is seldom among the nearest.
MOST_FIRST_SPARE = 64
# Each further search has this many times as many.
GROWTH = 8
# With its candidates, a spare neighbour takes as much memory as this many entries.
ENTRIES_PER_SPARE = 6

type Search = Callable[[Array, SearchParams], Neighbors]


def with_spare_neighbours(params: SearchParams) -> SearchParams:
    """Return a call's parameters with k raised, so that most queries have k left in the end."""
    if params.k is None:
        return params
    lengths = np.sort(np.diff(params.excluded.indptr))
    spare = min(int(lengths[int(COVERED_SHARE * len(lengths))]), MOST_FIRST_SPARE)
    return params._replace(k=params.k + spare, spare=spare)


def without_excluded(device: Device, found: Neighbors, excluded: Any) -> Neighbors:
    """Drop the neighbours that the CSR array `excluded` marks, and any padding."""
    ids = HOST.put(found.indices)
    owners, columns = np.nonzero(ids != ABSENT)
    is_kept = np.zeros(ids.shape, bool)
    if len(owners):
        is_kept[owners, columns] = ~excluded[owners, ids[owners, columns]]
    return keep_marked(device, *found, device.put(is_kept))


def search_excluding(
    device: Device, search: Search, queries: Array, params: SearchParams
) -> Neighbors:
    """Search one batch, and drop the excluded rows. Queries that are left short are searched again.

    The result has no spare neighbours.
    """
    found = search(queries, params)
    left = without_excluded(device, found, params.excluded)
    if params.k is None:
        return left
    k = params.k - params.spare
    left = Neighbors(*(array[:, :k] for array in pad_to(device, left, k)))
    if found.indices.shape[1] < params.k:
        return left
    could_find_more = (found.indices[:, -1:] != ABSENT) & (found.distances[:, -1:] <= params.edge)
    is_short = could_find_more[:, 0] & (left.indices[:, -1] == ABSENT)
    short = np.flatnonzero(HOST.put(is_short))
    if not len(short):
        return left
    longest = int(np.diff(params.excluded.indptr)[short].max())
    spare = min(1 << (longest - 1).bit_length(), GROWTH * max(params.spare, MOST_FIRST_SPARE))
    wider = params._replace(k=k + spare, spare=spare, total_queries=len(short))
    size = CALL.memory // 2 // (ENTRY_BYTES * ENTRIES_PER_SPARE * (k + spare))
    answers = [
        search_excluding(
            device, search, gather_rows(queries, short[it]), wider.for_queries(device, short[it])
        )
        for it in split(len(short), size)
    ]
    return replace_queries(device, left, is_short, stack_queries(device, answers))
