"""Answer one batch from one segment: screen, refine, verify, and retry what is not proved."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..core.rows import Rows
from ..core.selection import (
    ABSENT,
    Neighbors,
    all_padding,
    count_neighbors,
    cut_at,
    keep_marked,
    pad_to,
    partition_smallest,
    replace_queries,
    smallest,
    sort_neighbors,
    sort_within,
    stack_queries,
)
from ..devices.context import all_true, assume_all_true, confirm_all_true
from ..devices.device import Array
from ..devices.threads import CALL, split
from ..planning.planner import Plan
from ..screens.screen import Screen, ScreenRequest
from .cache import Duplicates, FirstCopies, SegmentCache
from .direct import count_directly, search_directly
from .params import ENTRY_BYTES, RADIUS_ENTRY_BYTES, SearchParams

# A retry is first tried on this many queries, and is skipped if most of them fail.
PILOT_QUERIES = 8
# Past this share of the references, measuring candidates one by one is slower than tiles.
WIDEST_SHARE = 1 / 12
# Look for duplicate rows once retries have had capacity for this many candidates for each row.
CANDIDATES_PER_ROW = 8
# Also look for duplicate rows once this many queries have failed a retry.
FAILED_RETRIES = 16
# This many unproved queries repay a finer screen, where direct distances have no kernel.
WORTH_FINER = 4
# Where direct distances have a kernel, it takes this many.
WORTH_FINER_WITH_KERNELS = 48

type Search = Callable[[Rows, SearchParams], Neighbors]


class Retry(NamedTuple):
    """Another attempt at the queries that are not proved."""

    screen: Screen
    capacity: int
    starts_afresh: bool = False  # The screen is to ignore the distances found so far.
    queries: Array | None = None  # It is only for these marked queries. None stands for all.


class Cascade:
    """The search of one batch, by one plan. `duplicates` are those under any filter."""

    def __init__(
        self, cache: SegmentCache, plan: Plan, params: SearchParams, duplicates: Duplicates
    ) -> None:
        assert cache.prepared is not None
        self.cache = cache
        self.plan = plan
        self.duplicates = duplicates
        self.device = cache.device
        self.measure = cache.measure(plan.uses_kernels)
        self.references = cache.prepared.rows
        self.zero_rows = cache.prepared.zero
        self.memory = CALL.memory
        self.k = params.k

    @property
    def copies(self) -> FirstCopies | None:
        """The copies of a row that can be neighbours, as far as they are known now."""
        return self.duplicates.first_copies(self.k)

    def prepare(self, values: Array) -> Rows:
        """Prepare a batch of queries for the metric."""
        queries = self.measure.prepare(values, assume_all_true)
        if not self.device.is_host and self.references.is_clear:
            self.measure.mark_if_clear(queries, math.inf, assume_all_true)
        return queries

    def search(self, queries: Rows, params: SearchParams) -> Neighbors:
        """Return the neighbours of prepared queries."""
        xp = self.device.xp
        option = self.plan.option
        if option.build is None:
            return self._search_directly(queries, params)
        # A zero row is at distance 1 from every row, and no screen holds one.
        has_zero_rows = queries.is_zero is not None or self.zero_rows is not None
        if has_zero_rows and params.k is None and not all_true(params.edge < 1):
            return self._search_directly(queries, params)
        if queries.is_zero is not None and xp.any(queries.is_zero):
            return self._in_two_parts(queries, params, queries.is_zero, self._search_zero_queries)

        radii = self._radii(queries, params) if params.k is None else None
        screen = self.cache.screen(option.key, option.build, self.copies)
        found, proved = self._attempt(screen, queries, params, radii, self.plan.capacity)
        if confirm_all_true(proved):
            return found
        limits = self._radii(queries, params)
        if params.k is not None:
            limits = xp.minimum(limits, found.distances[:, -1])
        return self._retry(queries, params, found, proved, limits)

    def count_within(self, queries: Rows, params: SearchParams) -> Array:
        """Return how many rows are within the radius of each prepared query."""
        option = self.plan.option
        if option.build is None:
            return count_directly(self.measure, queries, self.references, params, self.memory)
        if not option.counts or queries.is_zero is not None or self.zero_rows is not None:
            return count_neighbors(self.search(queries, params))
        screen: Any = self.cache.screen(option.key, option.build, None)
        radii = self._radii(queries, params)
        inside, ids = screen.count_within(queries, radii, self.plan.capacity)
        distances = self.measure.pairs(queries, self.references, ids)
        counts = inside + ((distances <= radii[:, None]) & (ids != ABSENT)).sum(axis=1)
        if (unproved := (inside < 0).nonzero()[0]).size:
            found = self.search(queries[unproved], params.for_queries(self.device, unproved))
            counts[unproved] = count_neighbors(found)
        return counts

    def _radii(self, queries: Rows, params: SearchParams) -> Array:
        """Return each query's radius, which may be infinite."""
        if params.radii is None:
            return self.device.full(len(queries), params.radius)
        return params.radii[:, 0]

    def _attempt(
        self,
        screen: Screen,
        queries: Rows,
        params: SearchParams,
        limits: Array | None,
        capacity: int,
    ) -> tuple[Neighbors, Array]:
        """Screen and refine. Return each query's answer, and whether its horizon proves it.

        No neighbour is wanted beyond the distances `limits`, if they are given.
        """
        device = self.device
        k = params.k
        slices = self.plan.slices
        reach = None if limits is None else screen.space.reach(limits, queries)
        radii = self._radii(queries, params) if k and params.has_radius else None
        farthest = None
        if reach is None and radii is not None:
            farthest = screen.space.reach(radii, queries)
        request = ScreenRequest(
            k or 0, reach, capacity, self.memory // slices, slices, params.filter, farthest
        )
        ids, horizon, floors = screen.candidates(queries, request)
        if k is None:
            assert limits is not None
            distances = self.measure.pairs(queries, self.references, ids)
            if params.only_counts:  # Rows that are only to be counted need no order.
                return cut_at(device, Neighbors(distances, ids), limits[:, None]), reach <= horizon
            return sort_within(device, distances, ids, limits[:, None]), reach <= horizon

        kth = None
        if floors is not None and ids.shape[1] > 2 * k:
            ids, kth = self._narrow_by_floors(screen, queries, ids, floors, k)
        if self.zero_rows is not None and params.filter is None:
            first = self.zero_rows[: min(k, self.zero_rows.shape[0])]
            shared = device.xp.broadcast_to(first, (len(queries), first.shape[0]))
            ids = device.xp.concat([ids, shared], axis=1)
        distances = self.measure.pairs(queries, self.references, ids)
        if kth is not None:
            distances, ids = keep_marked(device, distances, ids, distances <= kth[:, None])
        found = pad_to(device, sort_neighbors(device, distances, ids, k), k)
        needed = found.distances[:, -1]
        if radii is not None:
            needed = device.xp.minimum(needed, radii)
        proved = screen.space.reach(needed, queries) <= horizon
        if self.zero_rows is not None and params.filter is not None:
            proved &= needed < 1.0  # Otherwise a zero row that passes could be nearer.
        return found, proved

    def _narrow_by_floors(
        self, screen: Screen, queries: Rows, ids: Array, floors: Array, k: int
    ) -> tuple[Array, Array]:
        """Measure the 2k most promising candidates, and drop those that cannot beat their k-th.

        Returns the candidates that are left, and that k-th distance.
        """
        device = self.device
        promising = device.pick(ids, smallest(device, floors, 2 * k).indices)
        distances = self.measure.pairs(queries, self.references, promising)
        kth = partition_smallest(device, distances, k)[:, -1]
        reach = device.xp.minimum(screen.space.reach(kth, queries) * (1 + 1e-6), 1e38)
        could_be_nearer = floors <= device.xp.astype(reach, floors.dtype)[:, None]
        return keep_marked(device, floors, ids, could_be_nearer).indices, kth

    def _retries(self, queries: Rows, params: SearchParams, proved: Array) -> Iterator[Retry]:
        """Yield the retries, cheapest first. The caller updates `proved` after each."""
        cache = self.cache
        option = self.plan.option
        capacity = 2 * self.plan.capacity

        def first_screen() -> Screen:
            assert option.build is not None
            return cache.screen(option.key, option.build, self.copies)

        # 1. The same screen runs again, now that a k-th distance is known.
        if params.k is not None:
            self._note_retried(proved, self.plan.capacity)
            copies_before = self.copies
            yield Retry(first_screen(), capacity)
            # 2. It runs without the extra copies of rows, if those have just been found.
            self._note_retried(proved, CANDIDATES_PER_ROW * cache.count / FAILED_RETRIES)
            if self.copies != copies_before:
                yield Retry(first_screen(), capacity)

        # 3. The screen makes any retries of its own.
        if option.own_retries is not None:
            source = cache.screen_input(self.copies)
            for screen, marks in option.own_retries(source, queries, proved):
                yield Retry(screen, capacity, starts_afresh=True, queries=marks)

        # 4. It runs with more and more capacity.
        widest = int(cache.count * WIDEST_SHARE)
        while capacity < widest:
            capacity = min(16 * capacity, widest)
            yield Retry(first_screen(), capacity)

        # 5. Finer screens run, if enough queries are left to repay them.
        for key, build in option.fallbacks:
            left = queries[self.device.xp.nonzero(~proved)[0]]
            if len(left) >= (WORTH_FINER_WITH_KERNELS if self.plan.uses_kernels else WORTH_FINER):
                if key is None:
                    screen = build(cache.screen_input(self.copies), left)
                else:
                    finer = functools.partial(build, queries=left)
                    screen = cache.screen(key, finer, self.copies)
                yield Retry(screen, capacity, starts_afresh=True)

    def _note_retried(self, proved: Array, candidates_each: float) -> None:
        """Add to the cost of retries so far, and look for duplicate rows once that pays."""
        unproved = self.device.xp.nonzero(~proved)[0].shape[0]
        self.duplicates.retried_candidates += int(unproved * candidates_each)
        if self.duplicates.retried_candidates >= CANDIDATES_PER_ROW * self.cache.count:
            self.cache.find_duplicates(self.duplicates, self.plan.uses_kernels)

    def _retry(
        self, queries: Rows, params: SearchParams, found: Neighbors, proved: Array, limits: Array
    ) -> Neighbors:
        """Run the retries until every query is proved, and measure every pair for any that is not.

        `limits` are the radii, or the k-th distances found so far.
        """
        device = self.device
        xp = device.xp
        for retry in self._retries(queries, params, proved):
            marks = ~proved if retry.queries is None else retry.queries
            chosen = xp.nonzero(marks)[0]
            known = None if retry.starts_afresh and params.k else limits[marks]
            attempt = retry, queries[chosen], params.for_queries(device, chosen), known
            if chosen.shape[0] > 4 * PILOT_QUERIES and not self._is_promising(*attempt):
                continue
            better, proved[marks] = self._attempt_in_parts(*attempt)
            params.check_batch(len(queries), better.indices.shape[1], self.memory)
            found = replace_queries(device, found, marks, better)
            if xp.all(proved):
                return found
            if params.k is not None:
                limits = xp.minimum(limits, found.distances[:, -1])
        return self._replace_marked(found, ~proved, queries, params, self._search_directly)

    def _is_promising(
        self, retry: Retry, queries: Rows, params: SearchParams, limits: Array | None
    ) -> bool:
        """Return whether a retry proves at least half of a few of the queries."""
        few = slice(0, len(queries), len(queries) // PILOT_QUERIES)
        own_limits = None if limits is None else limits[few]
        own_params = params.for_queries(self.device, few)
        proved = self._attempt_in_parts(retry, queries[few], own_params, own_limits)[1]
        return 2 * int(self.device.xp.count_nonzero(proved)) >= PILOT_QUERIES

    def _attempt_in_parts(
        self, retry: Retry, queries: Rows, params: SearchParams, limits: Array | None
    ) -> tuple[Neighbors, Array]:
        """Like `_attempt`, for as many queries at a time as fit in the working memory."""
        entry_bytes = ENTRY_BYTES if params.k else 2 * RADIUS_ENTRY_BYTES
        answers = []
        marks = []
        for rows in split(len(queries), self.memory // (retry.capacity * entry_bytes)):
            own_limits = None if limits is None else limits[rows]
            own_params = params.for_queries(self.device, rows)
            found, proved = self._attempt(
                retry.screen, queries[rows], own_params, own_limits, retry.capacity
            )
            params.check_batch(len(queries), found.indices.shape[1], self.memory)
            answers.append(found)
            marks.append(proved)
        return stack_queries(self.device, answers), self.device.xp.concat(marks)

    def _search_directly(self, queries: Rows, params: SearchParams) -> Neighbors:
        # A radius search holds a tile and also all that it has kept so far.
        memory = self.memory if params.k else self.memory // 2
        has_every_kernel = self.plan.uses_kernels and not self.cache.engine.withdrawn
        return search_directly(
            self.measure,
            queries,
            self.references,
            params,
            memory,
            self.plan.slices,
            has_every_kernel,
        )

    def _search_zero_queries(self, queries: Rows, params: SearchParams) -> Neighbors:
        """A zero query is equally far from every row, so the first that pass are its answer."""
        first = self.references if params.filter else self.references[0 : params.k or 1]
        return search_directly(self.measure, queries, first, params, self.memory)

    def _in_two_parts(
        self, queries: Rows, params: SearchParams, marks: Array, search_marked: Search
    ) -> Neighbors:
        """Answer the marked queries by `search_marked`, and the others by `search`."""
        found = all_padding(self.device, len(queries), 1)
        found = self._replace_marked(found, ~marks, queries, params, self.search)
        return self._replace_marked(found, marks, queries, params, search_marked)

    def _replace_marked(
        self, found: Neighbors, marks: Array, queries: Rows, params: SearchParams, search: Search
    ) -> Neighbors:
        """Return `found`, with the marked queries answered anew by `search`."""
        chosen = self.device.xp.nonzero(marks)[0]
        if not chosen.shape[0]:
            return found
        better = search(queries[chosen], params.for_queries(self.device, chosen))
        params.check_batch(len(queries), better.indices.shape[1], self.memory)
        return replace_queries(self.device, found, marks, better)
