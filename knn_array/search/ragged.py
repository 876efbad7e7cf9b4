"""Neighbours within a radius, of which each query has its own number."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..core.selection import ABSENT, Neighbors
from ..devices.origins import Origin
from ..devices.places import HOST, Array, Place, place_of


class Ragged(NamedTuple):
    """Flat neighbours, of which the first counts[0] belong to query 0, and so on."""

    counts: Array
    distances: Array
    indices: Array

    def given(self, origin: Origin) -> Ragged:
        """As arrays of that kind, with the counts in NumPy."""
        return Ragged(HOST.put(self.counts), origin.give(self.distances), origin.give(self.indices))


def flattened(found: Neighbors, target: Place) -> Ragged:
    """The neighbours are in order, so any padding is last."""
    if isinstance(found.indices, np.ndarray) and np.all(found.indices[:, -1] != ABSENT):
        count, width = found.indices.shape
        return Ragged(*map(target.put, (np.full(count, width), *map(np.ravel, found))))
    present, (counts,) = found.indices != ABSENT, count_within(found)
    return Ragged(*map(target.put, (counts, found.distances[present], found.indices[present])))


def end_to_end(pieces: Sequence[Ragged]) -> Ragged:
    """In NumPy."""
    return Ragged(*map(np.concatenate, zip(*pieces, strict=True)))


def by_query(pieces: Sequence[Ragged]) -> Neighbors:
    """Object arrays, with a view for each query. The counts must be in NumPy."""

    def views(field: int) -> Iterator[Array]:
        for piece in pieces:
            ends = np.cumulative_sum(piece.counts, include_initial=True).tolist()
            yield from (piece[field][a:b] for a, b in itertools.pairwise(ends))

    count = sum(len(piece.counts) for piece in pieces)
    return Neighbors(*(np.fromiter(views(field), object, count) for field in (1, 2)))


def count_within(found: Neighbors) -> tuple[Array]:
    xp = place_of(found.indices).xp
    return (xp.astype(xp.count_nonzero(found.indices != ABSENT, axis=1), xp.int64, copy=False),)
