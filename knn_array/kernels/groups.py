"""Screening by the minima of groups of scores, shared by the portable and the CUDA screens.

Selection looks only at each group's minimum. The few groups that pass are then opened.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from ..core.devices import Array, Place
from ..core.rows import Rows
from ..core.selection import rectangle, renumbered
from ..core.threads import checkpoint
from .protocol import Candidates, Request
from .spaces import Space


class Bound(Protocol):
    """How a batch of queries' scores relate to their distances in the space."""

    def horizon(self, scores: Array) -> Array:
        """A guess at a distance that covers a row with this score."""

    def threshold(self, horizon: Array) -> Array:
        """Proven: no row within the horizon scores more than this."""

    def floors(self, scores: Array, horizon: Array) -> Array:
        """Proven: a row within the horizon that has this score is at least this far away."""


class Chunk(NamedTuple):
    minima: Array  # (queries, groups)
    open: Callable[[Array, Array], tuple[Array, Array]]  # (query, group) pairs -> scores, ids


class Hits:
    """Flat (query, score, id) triples. A query that gathers more than `room` is given up."""

    def __init__(self, place: Place, count: int, room: int) -> None:
        self.place, self.count, self.room = place, count, room
        self.alive = place.full(count, True, place.xp.bool)
        self.parts: list[tuple[Array, Array, Array]] = []
        self.size = 0

    def add(self, owners: Array, scores: Array, ids: Array, threshold: Array) -> None:
        xp, gather = self.place.xp, self.place.gather
        passed = xp.nonzero(xp.reshape(scores <= gather(threshold, owners)[:, None], (-1,)))[0]
        flat = (gather(xp.reshape(array, (-1,)), passed) for array in (scores, ids))
        self.parts.append((gather(owners, passed // scores.shape[1]), next(flat), next(flat)))
        self.size += passed.shape[0]
        if self.size > 2 * self.count * self.room:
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
        return xp.where(self.alive, counts, 0)


class GroupScreen(ABC):
    divisible = True

    def __init__(self, space: Space, references: Rows, members: Array | None) -> None:
        self.space, self.references, self.members = space, references, members
        self.place = references.place
        self.count = len(references) if members is None else members.shape[0]

    @abstractmethod
    def scan(self, queries: Rows, request: Request) -> tuple[Bound, Iterator[Chunk]]:
        """Score the queries chunk by chunk. Padding scores infinity."""

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        place, xp, count, k = self.place, self.place.xp, len(queries), request.k
        bound, chunks = self.scan(queries, request)
        hits = Hits(place, count, request.room)
        horizon = place.full(count, xp.inf) if request.reach is None else request.reach
        guessing = xp.isinf(horizon)
        best = None
        for minima, open_groups in chunks:
            checkpoint()
            if k:
                pool = minima if best is None else xp.concat([best, minima], axis=1)
                best = xp.sort(pool, axis=1, stable=False)[:, : min(k, pool.shape[1])]
                if best.shape[1] == k:
                    guess = bound.horizon(xp.astype(best[:, -1], xp.float64))
                    horizon = xp.where(guessing, xp.minimum(horizon, guess), horizon)
            ceiling = float(xp.finfo(minima.dtype).max)
            threshold = xp.astype(
                xp.clip(bound.threshold(horizon), -ceiling, ceiling), minima.dtype
            )
            passing = minima <= threshold[:, None]
            if minima.shape[1] > request.room:
                hits.alive = hits.alive & (xp.count_nonzero(passing, axis=1) <= request.room)
            cells = xp.nonzero(xp.reshape(passing & hits.alive[:, None], (-1,)))[0]
            owners = cells // minima.shape[1]
            hits.add(owners, *open_groups(owners, cells % minima.shape[1]), threshold)
        counts = hits.settle(threshold)
        scores, ids = rectangle(place, counts, *hits.parts[0][1:])
        if self.members is not None:
            ids = renumbered(place, ids, self.members)
        floors = bound.floors(scores, horizon) if self.space.surplus > 1 else None
        return Candidates(ids, xp.where(hits.alive, horizon, -xp.inf), floors)
