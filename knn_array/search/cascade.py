"""Screen, refine, check. What is left goes to a wider or finer screen, or to direct search."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..core.rows import Rows
from ..core.selection import (
    ABSENT,
    Neighbors,
    kept,
    least,
    ordered,
    padded,
    replaced,
    smallest,
    stacked,
)
from ..devices.places import Array
from ..devices.threads import spans
from ..kernels.portable import PortableScreen
from ..kernels.protocol import Request, Screen
from .direct import search_directly
from .duplicates import distinct
from .index import Design, Index
from .membership import nearest_set
from .planner import Plan
from .request import ENTRY_BYTES, Want

# A retry is first tried on this many queries, and skipped if most of them fail.
PILOT = 8
# Past this share of the references, measuring candidates one by one is slower than tiles.
WIDEST_SHARE = 1 / 12
# Unsettled queries that justify a search for duplicates, which costs about as much as they do.
STUBBORN = 16
# So do retries that have had room for this many candidates for each reference.
RETRIED_PER_ROW = 8
# Queries that justify a finer screen, with portable and with compiled direct distances.
WORTH_FINER = {False: 4, True: 48}


class Cascade:
    """Answers one batch of queries from one index."""

    def __init__(self, index: Index, plan: Plan, want: Want, memory: int) -> None:
        self.index, self.plan, self.want, self.memory = index, plan, want, memory
        self.place, self.measure = index.place, index.measure(plan.tuned)
        self.references = index.prepare(plan.tuned)

    def search(self, values: Array) -> Neighbors:
        if not self.plan.repeats:
            return self._search(values)
        gather = self.place.gather
        chosen, owners = distinct(Rows(self.place, values))
        found = self._search(gather(values, chosen))
        self.want.check_width(values.shape[0], found.indices.shape[1], self.memory)
        return Neighbors(*(gather(self.place.compact(array), owners) for array in found))

    def _search(self, values: Array) -> Neighbors:
        queries, xp, want = self.measure.prepare(values), self.place.xp, self.want
        blanks = queries.blank is not None or self.references.blank is not None
        if self.plan.route.screen is None or (blanks and want.k is None and want.radius >= 1):
            return self._directly(queries)
        if queries.blank is None:
            return self._screened(queries)
        # A blank query is at distance 1 from every row, so the first rows are its answer.
        first = self.references[0 : want.k or 1]
        found = search_directly(self.measure, queries, first, want, self.memory)
        others = xp.nonzero(~queries.blank)[0]
        if not others.shape[0]:
            return found
        return replaced(self.place, found, ~queries.blank, self._screened(queries[others]))

    def _directly(self, queries: Rows) -> Neighbors:
        return search_directly(
            self.measure, queries, self.references, self.want, self.memory, self.plan.shares
        )

    def _primary(self) -> Screen:
        assert self.plan.route.screen is not None
        return self.index.screen(self.plan.route.screen, self.index.copies_for(self.want.k))

    def _screened(self, queries: Rows) -> Neighbors:
        place, xp, k = self.place, self.place.xp, self.want.k
        bound = place.full(len(queries), self.want.radius) if k is None else None
        found, sure = self._attempt_at_once(self._primary(), queries, bound, self.plan.room)
        if xp.all(sure):
            return found
        if bound is None:
            bound = xp.asarray(found.distances[:, -1], copy=True)
        for screen, room, fresh in self._retries(lambda: queries[xp.nonzero(~sure)[0]]):
            unsure = ~sure
            left, known = queries[xp.nonzero(unsure)[0]], None if fresh and k else bound[unsure]
            if len(left) > 4 * PILOT:
                few = slice(0, len(left), len(left) // PILOT)
                settled = self._attempt(
                    screen, left[few], None if known is None else known[few], room
                )[1]
                if 2 * int(xp.count_nonzero(settled)) < PILOT:
                    continue
            better, sure[unsure] = self._attempt(screen, left, known, room)
            self.want.check_width(len(queries), better.indices.shape[1], self.memory)
            found = replaced(place, found, unsure, better)
            if xp.all(sure):
                return found
            if k is not None:
                bound = xp.minimum(bound, found.distances[:, -1])
        better = self._directly(queries[xp.nonzero(~sure)[0]])
        self.want.check_width(len(queries), better.indices.shape[1], self.memory)
        return replaced(place, found, ~sure, better)

    def _retries(self, unsettled: Callable[[], Rows]) -> Iterator[tuple[Screen, int, bool]]:
        """(screen, room, whether to forget the distances found so far), cheapest first."""
        index, plan, k = self.index, self.plan, self.want.k
        if k is not None:
            index.retried += len(unsettled()) * plan.room
            if index.retried >= RETRIED_PER_ROW * index.count:
                index.find_copies(plan.tuned)
            known = index.copies_for(k)
            yield self._primary(), 2 * plan.room, False
            index.stubborn += len(unsettled())
            if index.stubborn >= STUBBORN:
                index.find_copies(plan.tuned)
            if index.copies_for(k) != known:
                yield self._primary(), 2 * plan.room, False
        room, widest = 2 * plan.room, int(index.count * WIDEST_SHARE)
        while room < widest:
            room = min(16 * room, widest)
            yield self._primary(), room, False

        space, copies = index.space, index.copies_for(k)
        assert space is not None
        if space.norm != 2:
            return
        if (
            plan.route.kind != "tree"
            and plan.route.screen != Design("portable")
            and len(unsettled()) >= WORTH_FINER[plan.tuned]
        ):
            yield index.screen(Design("portable"), copies), room, True
        left = unsettled()
        if len(left) >= WORTH_FINER[plan.tuned]:
            near, members = space.centred_on(left), index.members(copies)
            fine = PortableScreen(near, self.references, members, fine=True, stored=False)
            yield fine, room, True

    def _attempt(
        self, screen: Screen, queries: Rows, bound: Array | None, room: int
    ) -> tuple[Neighbors, Array]:
        """An answer for each query, and whether it is proven. `bound` caps the distances wanted."""
        size = max(1, self.memory // (room * ENTRY_BYTES))
        if len(queries) <= size:
            return self._attempt_at_once(screen, queries, bound, room)
        answers = []
        for rows in spans(len(queries), size):
            known = None if bound is None else bound[rows]
            answers.append(self._attempt_at_once(screen, queries[rows], known, room))
            self.want.check_width(len(queries), answers[-1][0].indices.shape[1], self.memory)
        found, sure = zip(*answers, strict=True)
        return stacked(self.place, found), self.place.xp.concat(list(sure))

    def _attempt_at_once(
        self, screen: Screen, queries: Rows, bound: Array | None, room: int
    ) -> tuple[Neighbors, Array]:
        place, xp, k, space = self.place, self.place.xp, self.want.k, screen.space
        reach = None if bound is None else space.reach(bound, queries)
        shares, bracket = self.plan.shares, self.plan.as_set and bound is None
        request = Request(k or 0, reach, room, self.memory // shares, shares, bracket)
        ids, horizon, floors, ceilings = candidates = screen.candidates(queries, request)
        if k is not None and ceilings is not None:
            return nearest_set(self.measure, space, queries, self.references, candidates, k)
        if k is None:
            distances = self.measure.pairs(queries, self.references, ids)
            within = kept(place, distances, ids, (distances <= self.want.radius) & (ids != ABSENT))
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
        blank = self.index.blank_ids
        if blank is not None:
            first = blank[: min(k, blank.shape[0])]
            ids = xp.concat([ids, xp.broadcast_to(first, (len(queries), first.shape[0]))], axis=1)
        distances = self.measure.pairs(queries, self.references, ids)
        if limit is not None:
            distances, ids = kept(place, distances, ids, distances <= limit[:, None])
        found = padded(place, ordered(place, distances, ids, k), k)
        return found, space.reach(found.distances[:, -1], queries) <= horizon
