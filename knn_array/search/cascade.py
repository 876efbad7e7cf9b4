"""Screen, refine, check. What is left goes to a wider or finer screen, or to direct search."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.duplicates import distinct
from ..core.filters import Filter, Listing
from ..core.rows import Rows
from ..core.selection import (
    ABSENT,
    Neighbors,
    kept,
    least,
    nobody,
    ordered,
    padded,
    replaced,
    smallest,
    stacked,
)
from ..devices.hoping import assumed, confirmed, holds
from ..devices.places import Array
from ..devices.threads import spans
from ..planning.planner import Plan
from ..screens.protocol import Request, Screen
from .direct import search_directly, search_listed
from .index import Index
from .request import ENTRY_BYTES, VOTED_ENTRY_BYTES, Want

# A retry is first tried on this many queries, and skipped if most of them fail.
PILOT = 8
# Past this share of the references, measuring candidates one by one is slower than tiles.
WIDEST_SHARE = 1 / 12
# A search for copies costs about as much as retries with room for this many candidates a row.
WASTE_PER_ROW = 8
# So do this many queries that a retry has not settled.
FAILED_RETRIES = 16
# Queries that justify a finer screen, with portable and with compiled direct distances.
WORTH_FINER = frozendict({False: 4, True: 48})
# A query is not screened if this share of the rows pass for it, or fewer; with no screen, more.
LISTED_SHARE = frozendict({False: 1 / 100, True: 1 / 4})
# A crowd of queries is within this share of its distance from the centre. So many of them repay a
# screen of their own, and after so many crowds that do not, no more are sought.
CROWD, WORTH_RECENTRING, MOST_MISSES = 2.0**-8, 16, 4


class Retry(NamedTuple):
    screen: Screen
    room: int
    fresh: bool = False  # whether to forget the distances found so far
    chosen: Array | None = None  # marks the queries that it is for, if not all that are unsure


class Cascade:
    """Answers one batch of queries from one index."""

    def __init__(
        self, index: Index, plan: Plan, want: Want, memory: int, listing: Listing | None = None,
    ) -> None:  # fmt: skip
        # A copy of a row cannot stand in for it under a filter.
        self.listing, self.copies = listing, None if want.filter else want.k
        self.index, self.plan, self.want, self.memory = index, plan, want, memory
        self.place, self.measure, self.references = (
            index.place,
            index.measure(plan.tuned),
            index.rows(),
        )

    def search(self, values: Array) -> Neighbors:
        if not self.plan.repeats:
            return self._search(values, self.want)
        gather, compact = self.place.gather, self.place.compact
        chosen, owners = distinct(Rows(self.place, values))
        found = self._search(gather(values, chosen), self.want.of(self.place, chosen))
        self.want.check_width(values.shape[0], found.indices.shape[1], self.memory)
        return type(found)(
            *(gather(compact(array), owners) for array in found if array is not None)
        )

    def _search(self, values: Array, want: Want) -> Neighbors:
        queries = self.measure.prepare(values, assumed)
        if not self.place.is_host and self.references.is_clear:
            self.measure.cleared(queries, math.inf, assumed)
        if want.filter is None or self.listing is None:
            return self._prepared(queries, want)
        xp, (starts, counts) = self.place.xp, self.listing.runs(want.filter, len(queries))
        few = counts <= int(self.index.count * LISTED_SHARE[self.plan.offer.build is None])
        chosen, others = xp.nonzero(few)[0], xp.nonzero(~few)[0]
        if not chosen.shape[0]:
            return self._prepared(queries, want)
        found = nobody(self.place, len(queries), 1)
        if others.shape[0]:
            rest: Any = self._prepared(queries[others], want.of(self.place, others))
            want.check_width(len(queries), rest.indices.shape[1], self.memory)
            found = replaced(self.place, found, ~few, rest)
        listed = (
            queries[chosen],
            self.references,
            want.of(self.place, chosen),
            self.memory,
            self.listing,
        )
        better = search_listed(self.measure, *listed, (starts[few], counts[few]))
        want.check_width(len(queries), better.indices.shape[1], self.memory)
        return replaced(self.place, found, few, better)

    def _prepared(self, queries: Rows, want: Want) -> Neighbors:
        xp = self.place.xp
        blanks = queries.blank is not None or self.references.blank is not None
        reaches_blanks = blanks and want.k is None and not holds(want.radius < 1)
        if self.plan.offer.build is None or reaches_blanks:
            return self._directly(queries, want)
        if queries.blank is None or not xp.any(queries.blank):
            return self._screened(queries, want)
        # A blank query is at distance 1 from every row, so the first that pass are its answer.
        blank, others = xp.nonzero(queries.blank)[0], xp.nonzero(~queries.blank)[0]
        first = self.references if want.filter else self.references[0 : want.k or 1]
        better = search_directly(
            self.measure, queries[blank], first, want.of(self.place, blank), self.memory
        )
        found = replaced(self.place, nobody(self.place, len(queries), 1), queries.blank, better)
        if not others.shape[0]:
            return found
        return replaced(
            self.place,
            found,
            ~queries.blank,
            self._screened(queries[others], want.of(self.place, others)),
        )

    def _directly(self, queries: Rows, want: Want) -> Neighbors:
        slices, tuned = self.plan.slices, self.plan.tuned
        memory = self.memory if want.k else self.memory // 2  # a tile, and all that is kept so far
        return search_directly(self.measure, queries, self.references, want, memory, slices, tuned)

    def _primary(self) -> Screen:
        assert self.plan.offer.build is not None
        return self.index.screen(self.plan.offer.key, self.plan.offer.build, self.copies)

    def _request(self, reach: Array | None, room: int, filter: Filter | None) -> Request:
        slices = self.plan.slices
        return Request(self.want.k or 0, reach, room, self.memory // slices, slices, filter)

    def _screened(self, queries: Rows, want: Want) -> Neighbors:
        xp, bound = self.place.xp, None
        if want.k is None:
            bound = (
                self.place.full(len(queries), want.radius)
                if want.has_one_radius
                else want.radius[:, 0]
            )
        screen = self._primary()
        found, sure = self._attempt_at_once(screen, queries, bound, self.plan.room, want)
        if confirmed(sure):
            return found
        bound = xp.asarray(found.distances[:, -1], copy=True) if bound is None else bound
        return self._retried(queries, found, sure, bound, want)

    def _retried(
        self, queries: Rows, found: Neighbors, sure: Array, bound: Array, want: Want
    ) -> Neighbors:
        place, xp, k = self.place, self.place.xp, self.want.k
        for screen, room, fresh, chosen in self._retries(queries, sure):
            unsure = ~sure if chosen is None else chosen
            left, known = queries[xp.nonzero(unsure)[0]], None if fresh and k else bound[unsure]
            theirs = want.of(place, xp.nonzero(unsure)[0])
            if len(left) > 4 * PILOT:
                few = slice(0, len(left), len(left) // PILOT)
                settled = self._attempt(
                    screen,
                    left[few],
                    None if known is None else known[few],
                    room,
                    theirs.of(place, few),
                )[1]
                if 2 * int(xp.count_nonzero(settled)) < PILOT:
                    continue
            better, sure[unsure] = self._attempt(screen, left, known, room, theirs)
            self.want.check_width(len(queries), better.indices.shape[1], self.memory)
            found = replaced(place, found, unsure, better)
            if xp.all(sure):
                return found
            if k is not None:
                bound = xp.minimum(bound, found.distances[:, -1])
        rest = xp.nonzero(~sure)[0]
        better = self._directly(queries[rest], want.of(place, rest))
        self.want.check_width(len(queries), better.indices.shape[1], self.memory)
        return replaced(place, found, ~sure, better)

    def _retries(self, queries: Rows, sure: Array) -> Iterator[Retry]:
        """Cheapest first. `sure` is kept up to date between them."""

        def unsettled() -> Rows:
            return queries[self.place.xp.nonzero(~sure)[0]]

        index, plan, k = self.index, self.plan, self.copies
        room, widest = 2 * plan.room, int(index.count * WIDEST_SHARE)
        if k is None and self.want.k is not None:
            yield Retry(self._primary(), room)
        elif k is not None:
            self._note_waste(len(unsettled()) * plan.room)
            known = index.copies_for(k)
            yield Retry(self._primary(), room)
            self._note_waste(len(unsettled()) * WASTE_PER_ROW * index.count // FAILED_RETRIES)
            if index.copies_for(k) != known:
                yield Retry(self._primary(), room)
        if plan.offer.recentres:
            yield from self._recentred(queries, sure, room)
        while room < widest:
            room = min(16 * room, widest)
            yield Retry(self._primary(), room)
        for key, build in plan.offer.fallbacks:
            if len(left := unsettled()) >= WORTH_FINER[plan.tuned]:
                finer = functools.partial(build, queries=left)
                screen = index.screen(key, finer, k) if key else finer(index.material(k))
                yield Retry(screen, room, fresh=True)

    def _recentred(self, queries: Rows, sure: Array, room: int) -> Iterator[Retry]:
        """Float32 cannot tell apart the rows of a tight crowd far from the centre, on the host."""
        material, build = self.index.material(self.copies), self.plan.offer.build
        assert build is not None
        left, misses = np.flatnonzero(~sure), 0
        points = material.space.coordinates(queries[left], as_queries=True, box=math.inf)
        while len(left) >= WORTH_RECENTRING and misses < MOST_MISSES:
            near = np.abs(points - points[0]).max(axis=1) <= CROWD * np.abs(points[0]).max()
            crowd, left, points = left[near], left[~near], points[~near]
            if len(crowd) >= WORTH_RECENTRING:
                space = material.space.centred_on(queries[crowd])
                chosen = np.isin(np.arange(len(queries)), crowd)
                yield Retry(build(material._replace(space=space)), room, True, chosen)
            misses += int(np.count_nonzero(sure[crowd])) < WORTH_RECENTRING

    def _note_waste(self, candidates: int) -> None:
        self.index.wasted += candidates
        if self.index.wasted >= WASTE_PER_ROW * self.index.count:
            self.index.find_copies(self.plan.tuned)

    def _attempt(
        self, screen: Screen, queries: Rows, bound: Array | None, room: int, want: Want
    ) -> tuple[Neighbors, Array]:
        """An answer for each query, and whether it is proven. `bound` caps the distances wanted."""
        size = max(
            1, self.memory // (room * (ENTRY_BYTES if self.want.k else 2 * VOTED_ENTRY_BYTES))
        )
        if len(queries) <= size:
            return self._attempt_at_once(screen, queries, bound, room, want)
        answers = []
        for rows in spans(len(queries), size):
            known = None if bound is None else bound[rows]
            answers.append(
                self._attempt_at_once(screen, queries[rows], known, room, want.of(self.place, rows))
            )
            self.want.check_width(len(queries), answers[-1][0].indices.shape[1], self.memory)
        found, sure = zip(*answers, strict=True)
        return stacked(self.place, found), self.place.xp.concat(list(sure))

    def _attempt_at_once(
        self, screen: Screen, queries: Rows, bound: Array | None, room: int, want: Want
    ) -> tuple[Neighbors, Array]:
        place, xp, k, space = self.place, self.place.xp, self.want.k, screen.space
        reach = None if bound is None else space.reach(bound, queries)
        ids, horizon, floors = screen.candidates(queries, self._request(reach, room, want.filter))
        if k is None:
            assert bound is not None
            distances = self.measure.pairs(queries, self.references, ids)
            within = kept(place, distances, ids, (distances <= bound[:, None]) & (ids != ABSENT))
            return ordered(place, *within, ids.shape[1]), reach <= horizon
        limit = None
        if floors is not None and ids.shape[1] > 2 * k:
            # The most promising few give a distance that rules most of the others out.
            first = place.pick(ids, smallest(place, floors, 2 * k).indices)
            limit = least(place, self.measure.pairs(queries, self.references, first), k)[:, -1]
            highest = xp.astype(
                xp.minimum(space.reach(limit, queries) * (1 + 1e-6), 1e38), floors.dtype
            )
            ids = kept(place, floors, ids, floors <= highest[:, None]).indices
        blank = self.index.blanks()
        if blank is not None and want.filter is None:
            first = blank[: min(k, blank.shape[0])]
            ids = xp.concat([ids, xp.broadcast_to(first, (len(queries), first.shape[0]))], axis=1)
        distances = self.measure.pairs(queries, self.references, ids)
        if limit is not None:
            distances, ids = kept(place, distances, ids, distances <= limit[:, None])
        found = padded(place, ordered(place, distances, ids, k), k)
        sure = space.reach(found.distances[:, -1], queries) <= horizon
        return found, sure if blank is None or want.filter is None else sure & (
            found.distances[:, -1] < 1.0
        )
