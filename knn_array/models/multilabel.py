"""The vote on a sparse multilabel y, which gives the answers of the dense y."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core import votes
from ..devices.device import HOST, Array
from ..devices.threads import CALL, split
from ..search.layouts import concatenate_rows
from .targets import Targets

# Each label of each neighbour takes this many bytes of working memory.
LABEL_BYTES = 256
# A label with less than this share of the vote has lost, however the others' share is rounded.
LOSING_SHARE = 0.5 - 1e-6


def _in_chunks(targets: Targets, positions: Array) -> Iterator[tuple[Any, Array, Array]]:
    """Yield each chunk's indicators, the marks of the positions in it, and their rows there."""
    first = 0
    for chunk in targets.chunks:
        is_inside = (positions >= first) & (positions < first + chunk.count)
        yield chunk.indicators, is_inside, positions[is_inside] - first
        first += chunk.count


def indicators_at(targets: Targets, positions: Array) -> Any:
    """Return as a CSR matrix the labels of the rows at flat NumPy positions. Padding has none."""
    total = None
    for indicators, is_inside, own in _in_chunks(targets, positions):
        rows = indicators[own]
        ends = rows.indptr[np.cumulative_sum(is_inside, include_initial=True)]
        rows = type(rows)((rows.data, rows.indices, ends), (len(positions), rows.shape[1]))
        total = rows if total is None else total + rows
    return total


def sparse_vote(targets: Targets, ids: Array, weights: Array | None, tie_break: str | None) -> Any:
    """Return a CSR matrix of each query's winning labels or, with no `tie_break`, of their shares.

    `ids` and any `weights` are in NumPy, with shape (queries, k).
    """
    lengths = np.zeros(ids.shape, np.int64)
    for indicators, is_inside, own in _in_chunks(targets, ids):
        lengths[is_inside] = indicators.indptr[own + 1] - indicators.indptr[own]
    turns = np.cumsum(lengths.sum(axis=1)) // max(1, CALL.memory // LABEL_BYTES)
    edges = [0, *(np.flatnonzero(np.diff(turns)) + 1).tolist(), len(ids)]
    return concatenate_rows(
        [
            _vote_at_once(targets, ids[part], None if weights is None else weights[part], tie_break)
            for part in itertools.starmap(slice, itertools.pairwise(edges))
        ]
    )


def _vote_at_once(
    targets: Targets, ids: Array, weights: Array | None, tie_break: str | None
) -> Any:
    count, k = ids.shape
    width = targets.sparse_labels
    indicators = indicators_at(targets, ids.ravel())
    # There is an entry for each label of each neighbour, and a pair for each label of each query.
    neighbours = np.repeat(np.arange(ids.size), np.diff(indicators.indptr))
    pairs, pair_of = np.unique_inverse(neighbours // k * width + indicators.indices)
    queries, labels = np.divmod(pairs, width)
    if weights is None:
        results = np.bincount(pair_of) / k
    else:  # NumPy's bincount adds in the order given, which is that of the neighbours.
        totals = votes.total_weight(HOST, weights)[queries, 0]
        results = np.bincount(pair_of, weights.ravel()[neighbours]) / totals
    if tie_break is not None:
        # The few labels that may have won are put to the same vote as those of a dense y.
        contested = np.flatnonzero(results >= LOSING_SHARE)
        results = np.zeros(len(pairs), indicators.dtype)
        for part in split(len(contested), CALL.memory // LABEL_BYTES // k):
            own = contested[part]
            entries = np.flatnonzero(np.isin(pair_of, own))
            codes = np.zeros((len(own), k), np.int64)
            codes[own.searchsorted(pair_of[entries]), neighbours[entries] % k] = 1
            own_weights = None if weights is None else weights[queries[own]]
            results[own] = votes.winners(HOST, codes, own_weights, 2, tie_break)
    kept = np.flatnonzero(results)
    ends = queries[kept].searchsorted(np.arange(count + 1))
    return type(indicators)((results[kept], labels[kept], ends), (count, width))
