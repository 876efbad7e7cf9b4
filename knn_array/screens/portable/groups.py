"""Screening by the minima of groups of scores.

Selection looks only at each group's minimum. The few groups that pass are then opened.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...core.rows import Rows
from ...core.selection import least, rectangle, renumbered, split_and_merge
from ...devices.places import Array, Place
from ...devices.threads import checkpoint, parallel_map, spans
from ..bounds import ProductBound
from ..protocol import Candidates, Request, united
from ..spaces import Space

# Minima sorted for each neighbour: the k-th best of so many is nearly the k-th best of all.
POOL_PER_NEIGHBOUR = 16
OPENED_BYTES = 256  # of working memory, for each score of an opened group


class Chunk(NamedTuple):
    """`open(queries, groups)` gives the groups' scores, and each one's first row."""

    minima: Array  # (queries, groups)
    size: int  # the most rows that opening one group scores
    stride: int  # between the rows of a group's members
    open: Callable[[Array, Array], tuple[Array, Array]]


class Hits:
    """Flat (query, score, id) triples. A query that gathers more than `room` is given up."""

    def __init__(self, place: Place, count: int, request: Request) -> None:
        self.place, self.count, self.room = place, count, request.room
        self.scores_at_once = request.memory // OPENED_BYTES
        self.alive = place.full(count, True, place.xp.bool)
        self.parts: list[tuple[Array, Array, Array]] = []
        self.size, self.settle_at = 0, count * request.room // 2

    def add(self, chunk: Chunk, threshold: Array) -> None:
        xp, gather, groups = self.place.xp, self.place.gather, chunk.minima.shape[1]
        passing = chunk.minima <= xp.where(self.alive, threshold, -xp.inf)[:, None]
        cells = xp.nonzero(xp.reshape(passing, (-1,)))[0]
        if cells.shape[0] > self.room:
            ends = xp.searchsorted(cells, self.place.arange(0, (self.count + 1) * groups, groups))
            self.alive = self.alive & (ends[1:] - ends[:-1] <= self.room)
            cells = cells[gather(self.alive, cells // groups)]
        for part in spans(max(1, cells.shape[0]), self.scores_at_once // chunk.size):
            self._open(chunk, cells[part] if cells.shape[0] else cells, threshold)

    def _open(self, chunk: Chunk, cells: Array, threshold: Array) -> None:
        xp, gather, groups = self.place.xp, self.place.gather, chunk.minima.shape[1]
        owners = cells // groups
        scores, starts = chunk.open(owners, cells % groups)
        size, flat = scores.shape[1], (scores.size,)
        passed = xp.nonzero(xp.reshape(scores <= gather(threshold, owners)[:, None], flat))[0]
        ids = gather(starts, passed // size) + passed % size * chunk.stride
        self.parts.append(
            (gather(owners, passed // size), gather(xp.reshape(scores, flat), passed), ids)
        )
        self.size += passed.shape[0]
        if self.size > self.settle_at:
            self.settle(threshold)

    def settle(self, threshold: Array) -> Array:
        """Leave one part, sorted by query, of what still passes. Returns each query's count."""
        xp, gather = self.place.xp, self.place.gather
        owners, scores, ids = (xp.concat(list(part)) for part in zip(*self.parts, strict=True))
        order = xp.nonzero(scores <= gather(threshold, owners))[0]
        if len(self.parts) > 1:
            order = gather(order, xp.argsort(gather(owners, order), stable=True))
        owners = gather(owners, order)
        ends = xp.searchsorted(owners, self.place.arange(0, self.count + 1))
        counts = ends[1:] - ends[:-1]
        self.alive = self.alive & (counts <= self.room)
        keep = gather(self.alive, owners)
        order = order[keep]
        self.parts = [(owners[keep], gather(scores, order), gather(ids, order))]
        self.size = order.shape[0]
        self.settle_at = max(self.settle_at, 5 * self.size // 4)
        return xp.where(self.alive, counts, 0)


def _coarser(place: Place, minima: Array, wanted: int) -> Array:
    """Fewer minima, of larger groups, but no fewer than wanted."""
    count, factor = minima.shape[0], minima.shape[1] // max(wanted, 128)
    if factor < 2:
        return minima
    width = minima.shape[1] // factor
    return place.xp.min(
        place.xp.reshape(minima[:, : factor * width], (count, factor, width)), axis=1
    )


class GroupScreen(ABC):
    nbytes = 0

    def __init__(self, space: Space, references: Rows, members: Array | None) -> None:
        self.space, self.references, self.members = space, references, members
        self.place = references.place
        self.count = len(references) if members is None else members.shape[0]

    @abstractmethod
    def scan(
        self, queries: Rows, request: Request, turn: int
    ) -> tuple[ProductBound, Iterator[Chunk]]:
        """Score lifted queries against one slice, chunk by chunk. Padding scores infinity."""

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        lifted = self.space.lift(queries, as_queries=True)
        request = request._replace(slices=min(request.slices, -(-self.count // 1024)))
        search = functools.partial(self._in_slice, lifted, request)
        return split_and_merge(search, range(request.slices), united, parallel_map)

    def _in_slice(self, lifted: Rows, request: Request, turn: int) -> Candidates:
        place, xp, count, k = self.place, self.place.xp, len(lifted), request.k
        bound, chunks = self.scan(lifted, request, turn)
        hits = Hits(place, count, request)
        horizon = place.full(count, xp.inf) if request.reach is None else request.reach
        guessing = xp.isinf(horizon)
        best = None
        for chunk in chunks:
            checkpoint()
            if k:
                pool = _coarser(place, chunk.minima, POOL_PER_NEIGHBOUR * k)
                pool = pool if best is None else xp.concat([best, pool], axis=1)
                best = least(place, pool, k)
                if best.shape[1] == k:
                    guess = bound.horizon(xp.astype(best[:, -1], xp.float64))
                    if self.space.loose:
                        guess = xp.sqrt(guess * guess + self.space.hidden(lifted))
                    horizon = xp.where(guessing, xp.minimum(horizon, guess), horizon)
            ceiling = float(xp.finfo(chunk.minima.dtype).max)
            threshold = xp.astype(xp.minimum(bound.threshold(horizon), ceiling), chunk.minima.dtype)
            hits.add(chunk, threshold)
        counts = hits.settle(threshold)
        scores, ids = rectangle(place, counts, *hits.parts[0][1:])
        if self.members is not None:
            ids = renumbered(place, ids, self.members)
        floors = bound.floors(scores, horizon) if self.space.loose else None
        return Candidates(ids, xp.where(hits.alive, horizon, -xp.inf), floors)
