"""A segment under a filter, where each query takes the way that suits how many rows pass it."""

import functools
import math
from copy import replace

import numpy as np

from ..core.filters import RowsByKey, filter_with_keys
from ..core.selection import (
    ABSENT,
    Neighbors,
    all_padding,
    keep_marked,
    sort_neighbors,
    stack_queries,
)
from ..devices.context import assume_all_true, no_deferred_checks
from ..devices.device import Array
from ..devices.threads import CALL, parallel_map, split, stop_if_cancelled, thread_count
from ..planning import planner
from ..planning.filters import MOST_VISITS, FilterPlan, bucket_spans, plan_filter
from ..planning.planner import Plan
from .buckets import Buckets
from .direct import search_among
from .index import DrawQueries
from .layouts import gather_rows
from .params import RADIUS_ENTRY_BYTES, SearchParams
from .segment import MOST_PLANS, RESIDENT_SHARE, BaseSegment, Segment

# A call is planned from the intervals of about this many queries.
SAMPLED_QUERIES = 512
# A segment keeps its buckets for this many sets of keys, or sizes.
MOST_BUCKET_SETS = 2
# These part numbers stand for no part, for measuring the rows that pass, and for every row. The
# buckets have the numbers that follow.
NO_PART, MEASURED, WHOLE, FIRST_BUCKET = range(4)


class FilteredSegment(BaseSegment):
    """One call's search of `whole`, which has the keys of its filter.

    The condition that the fewest rows pass decides each query's way. With `may_copy` that may be
    buckets, and with `keep` the segment's cache keeps what is worked out.
    """

    def __init__(
        self, whole: Segment, params: SearchParams, may_copy: bool, keep: bool = True
    ) -> None:
        super().__init__(whole.values, whole.metric, whole.device, whole.first, whole.positions)
        assert params.filter is not None
        self.whole = whole
        self.cache = whole.cache
        self.count = whole.count
        self.may_copy = may_copy
        self.keep = keep
        intervals = params.filter.intervals
        sample = intervals[:: 1 + len(intervals) // SAMPLED_QUERIES]
        totals = [
            int(self._rows_by_key(condition).runs(sample[:, condition])[1].sum())
            for condition in range(sample.shape[1])
        ]
        self.condition = totals.index(min(totals))
        self.rows = self._rows_by_key(self.condition)
        self.sample = sample[:, self.condition]
        self.typical_rows = totals[self.condition] // len(sample)
        # The conditions are assumed to be independent.
        whole.passing_share *= math.prod([max(1, it / len(sample)) / self.count for it in totals])
        self.buckets: Buckets | None = None
        self.keeps_buckets = True

    def _rows_by_key(self, condition: int) -> RowsByKey:
        keys = self.whole.keys
        assert keys is not None
        if (rows := keys.rows_by_key.get(condition)) is None:
            column = keys.table[condition]
            rows = self.cache.by_key(column) if self.keep else RowsByKey(column, self.device)
            keys.rows_by_key[condition] = rows
        return rows

    def _make_plan(self, params: SearchParams) -> FilterPlan:
        cache = self.cache
        problem, options = self.whole.problem_and_options(params.at_most(self.count))
        sizes = [it.size for it in cache.buckets if it.rows is self.rows]
        may_copy = self.may_copy and cache.copy_bytes <= cache.max_screen_bytes
        if may_copy and not sizes and not self.device.is_host:
            may_copy = cache.copy_bytes <= RESIDENT_SHARE * self.device.available_bytes()
        return plan_filter(problem, options, self.rows, self.sample, may_copy, sizes)

    def plan_call(self, draw: DrawQueries, params: SearchParams) -> Plan:
        cache = self.cache
        key = (
            self.whole.plan_key(params),
            self.rows,
            self.typical_rows.bit_length(),
            cache.queries_served.bit_length(),
        )
        if (chosen := cache.filter_plans.get(key)) is None:
            if len(cache.filter_plans) >= MOST_PLANS:
                cache.filter_plans.clear()
            chosen = cache.filter_plans[key] = self._make_plan(params)
        self.most_measured = chosen.most_measured
        if chosen.plan is None:
            return self.whole.plan_call(draw, params)
        if chosen.bucket_rows:
            self.buckets = self._buckets(chosen.bucket_rows)
        cache.queries_served += params.total_queries
        return chosen.plan

    def _buckets(self, size: int) -> Buckets:
        """Return the buckets of that size, and decide whether this call keeps those that it copies.

        Large copies are kept only once the segment has been searched before, and if they fit.
        """
        cache = self.cache
        known = (it for it in cache.buckets if it.rows is self.rows and it.size == size)
        buckets = next(known, None) or Buckets(self.rows, size)
        cache.buckets = [*(it for it in cache.buckets if it is not buckets), buckets]
        del cache.buckets[:-MOST_BUCKET_SETS]
        if not buckets.kept and self.device.is_host and cache.copy_bytes > CALL.memory:
            free = self.device.available_bytes() if cache.queries_served else 0
            self.keeps_buckets = cache.copy_bytes <= RESIDENT_SHARE * free
        return buckets

    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        plan = self._make_plan(params).plan
        if plan is None:
            return self.whole.explain(draw, params)
        return planner.describe(plan, self.device.is_host)

    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        assert params.filter is not None
        count = queries.shape[0]
        starts, lengths = self.rows.runs(params.filter.intervals[:, self.condition])
        if len(starts) < count:
            starts, lengths = starts.repeat(count), lengths.repeat(count)
        is_measured = lengths <= self.most_measured
        measured = np.count_nonzero(is_measured)
        if measured == count:
            return self.whole.numbered(self._measure(queries, params, starts, lengths))
        if not measured and self.buckets is None:
            return self.whole.search(queries, params)

        # Each query has a row of the parts that it searches.
        parts = np.full((count, 1), WHOLE)
        if self.buckets is not None:
            first, visits = bucket_spans(self.buckets.edges, starts, lengths)
            visits[is_measured | (visits > MOST_VISITS)] = 0
            turns = np.arange(max(1, visits.max()))
            numbers = FIRST_BUCKET + (first[:, None] + turns) % self.buckets.count
            parts = np.where(turns < visits[:, None], numbers, NO_PART)
            parts[visits == 0, 0] = WHOLE
        parts[is_measured, 0] = MEASURED
        return self.whole.numbered(self._search_parts(queries, params, parts, starts, lengths))

    def _search_parts(
        self, queries: Array, params: SearchParams, parts: Array, starts: Array, lengths: Array
    ) -> Neighbors:
        """Search each part for the queries that list it in `parts`, and merge their neighbours."""
        device = self.device
        count, width = parts.shape
        flat = parts.ravel().astype(np.min_scalar_type(parts.max()))
        order = np.argsort(flat, stable=True)
        ends = np.cumsum(np.bincount(flat))
        numbers = (np.flatnonzero(np.diff(ends)) + 1).tolist()
        owners = {it: order[ends[it - 1] : ends[it]] // width for it in numbers}

        def search(number: int) -> Neighbors:
            stop_if_cancelled()
            chosen = owners[number]
            own = gather_rows(queries, chosen)
            own_params = replace(
                params.for_queries(device, chosen),
                total_queries=max(1, len(chosen) * params.total_queries // count),
            )
            if number == MEASURED:
                found = self._measure(own, own_params, starts[chosen], lengths[chosen])
            elif number == WHOLE or self.buckets is None:
                found = self.whole.search_own_rows(own, params.for_queries(device, chosen))
            else:
                bucket = number - FIRST_BUCKET
                found = self.buckets.search(
                    self.whole, bucket, own, own_params, self.condition, self.keeps_buckets
                )
            params.check_batch(count, width * found.indices.shape[1], memory)
            return found

        # A part with much of the work has all the threads, and the others have one each.
        memory = CALL.memory
        work = {it: int(lengths[owners[it]].sum()) + len(owners[it]) for it in numbers}
        is_threaded = device.is_host and self.metric.function is None
        most = sum(work.values()) / (2 * thread_count()) if is_threaded else 0
        small = sorted(
            (it for it in numbers if work[it] < most), key=work.__getitem__, reverse=True
        )
        answers = dict(zip(small, parallel_map(search, small), strict=True))
        ordered = [answers.get(it) or search(it) for it in numbers]

        stacked = stack_queries(device, [all_padding(device, 1, 1), *ordered])
        slots = np.empty(len(order), np.int64)
        slots[order] = np.maximum(np.arange(1 - ends[NO_PART], 1 + len(order) - ends[NO_PART]), 0)
        distances, ids = (
            device.xp.reshape(device.gather(it, device.put(slots)), (count, -1)) for it in stacked
        )
        if width == 1:
            return Neighbors(distances, ids)
        if params.k is None:
            distances, ids = keep_marked(device, distances, ids, ids != ABSENT)
        return sort_neighbors(device, distances, ids, params.k or ids.shape[1])

    def _measure(
        self, queries: Array, params: SearchParams, starts: Array, lengths: Array
    ) -> Neighbors:
        """Search by measuring only the rows that pass, which are among these runs."""
        longest = int(lengths.max())
        if not longest:
            return all_padding(self.device, len(lengths), 1)
        run = functools.partial(self._measure_runs, queries, params, starts, lengths, longest)
        return self.cache.engine.retrying(run)

    def _measure_runs(
        self, queries: Array, params: SearchParams, starts: Array, lengths: Array, longest: int
    ) -> Neighbors:
        device = self.device
        cache = self.cache
        keys = self.whole.keys
        assert keys is not None
        with_kernels = cache.prefer_exact_kernels(params.total_queries * longest, params.settings)
        with no_deferred_checks():
            references = (cache.prepared or cache.prepare_rows(with_kernels)).rows
        measure = cache.measure(with_kernels)
        rows = measure.prepare(queries, assume_all_true)
        filter = filter_with_keys(params.filter, keys.on_device).on(device)
        most_pairs = min(CALL.memory // RADIUS_ENTRY_BYTES, device.block_elements())
        answers = []
        for part in split(len(lengths), most_pairs // longest):
            stop_if_cancelled()
            ids = self.rows.positions(starts[part], lengths[part])
            if len(keys.table) > 1:
                is_listed = ids != ABSENT
                listed = device.xp.where(is_listed, ids, 0)
                passes = filter.for_queries(part).passes(listed, but=self.condition)
                ids = device.xp.where(passes, ids, ABSENT)
            own = params.for_queries(device, part)
            answers.append(search_among(measure, rows[part], references, ids, own))
            params.check_batch(len(lengths), answers[-1].indices.shape[1], CALL.memory)
        return stack_queries(device, answers)
