"""A segment under a filter, where each query takes the way that suits how many rows pass it."""

import functools
import math

import numpy as np

from ..core.filters import MASK_INTERVAL, RowsByKey, filter_with_keys, is_inside
from ..core.selection import (
    ABSENT,
    Neighbors,
    all_padding,
    keep_marked,
    sort_neighbors,
    stack_queries,
    write_queries,
)
from ..devices.context import assume_all_true
from ..devices.device import HOST, Array
from ..devices.threads import (
    CALL,
    memory_limit,
    parallel_map,
    split,
    stop_if_cancelled,
    thread_count,
)
from ..planning import planner
from ..planning.filters import MOST_VISITS, FilterPlan, bucket_spans, plan_filter
from ..planning.planner import Plan
from .batching import allows_threads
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
        assert params.filter is not None
        vars(self).update(vars(whole))
        self.whole = whole
        self.may_copy = may_copy
        self.keep = keep
        intervals = params.filter.intervals
        self.sample = sample = intervals[:: 1 + len(intervals) // SAMPLED_QUERIES]
        if len(sample) == 1:  # Python's integers are quicker than arrays of one.
            runs = [self._rows_by_key(i).runs(*it) for i, it in enumerate(sample[0].tolist())]
            passing = [int(length) for _, length in runs]
        else:
            runs = [
                self._rows_by_key(i).runs(*it) for i, it in enumerate(sample.transpose(1, 2, 0))
            ]
            passing = [int(lengths.mean()) for _, lengths in runs]
        self.typical_rows = min(passing)
        self.condition = passing.index(self.typical_rows)
        self.rows = self._rows_by_key(self.condition)
        # The conditions are assumed to be independent.
        whole.passing_share *= math.prod([max(1, it) / self.count for it in passing])
        self.buckets: Buckets | None = None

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
        sizes = [it.size for it in cache.buckets if it.rows is self.rows and it.kept]
        may_copy = self.may_copy and cache.copy_bytes <= cache.max_screen_bytes
        if may_copy and not sizes and not self.device.is_host:
            may_copy = cache.copy_bytes <= RESIDENT_SHARE * self.device.available_bytes()
        return plan_filter(
            problem, options, self.rows, self.sample[:, self.condition], may_copy, sizes
        )

    def plan_call(self, draw: DrawQueries, params: SearchParams) -> Plan:
        if params.only_counts:
            params = params._replace(only_counts=False)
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
        """Return the buckets of that size, as the segment's most recently used."""
        cache = self.cache
        known = (it for it in cache.buckets if it.rows is self.rows and it.size == size)
        buckets = next(known, None) or Buckets(self.rows, size)
        others = [it for it in cache.buckets if it is not buckets]
        cache.buckets = [*others, buckets][-MOST_BUCKET_SETS:]
        return buckets

    def _keeps_buckets(self, params: SearchParams, batch_size: int) -> bool:
        """Return whether buckets are kept after this batch, and not just copied one at a time.

        They are if another batch or call is likely to need them, and they fit.
        """
        cache = self.cache
        if self.buckets is None or self.buckets.kept:
            return True
        is_reused = cache.queries_served > params.total_queries
        if cache.copy_bytes <= CALL.memory:
            return is_reused or batch_size < params.total_queries
        return is_reused and cache.copy_bytes <= RESIDENT_SHARE * self.device.available_bytes()

    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        plan = self._make_plan(params).plan
        if plan is None:
            return self.whole.explain(draw, params)
        return planner.describe(plan, self.device.is_host)

    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        assert params.filter is not None
        count = queries.shape[0]
        if count == 1 and (ids := self._few_passing(params.filter.intervals)) is not None:
            run = functools.partial(self._measure_one, queries, params, ids)
            return self.whole.numbered(self.cache.engine.retrying(run))
        starts, lengths = self.rows.runs(*params.filter.intervals[:, self.condition].T)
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

    def _few_passing(self, intervals: Array) -> Array | None:
        """Return in NumPy the rows that pass for one query, if they are a few in one run."""
        assert self.keys is not None
        ends = intervals[0].tolist()
        start, length = self.rows.runs(*ends[self.condition])
        if not 0 < length <= min(self.most_measured, self.count - start):
            return None
        ids = HOST.put(self.rows.order[int(start) : int(start + length)])
        for condition, keys in enumerate(self.keys.table):
            if condition != self.condition:
                interval = ends[condition] if condition < len(ends) else MASK_INTERVAL
                ids = ids.compress(is_inside(keys.take(ids), *interval))
        return ids

    def _measure_one(self, queries: Array, params: SearchParams, ids: Array) -> Neighbors:
        """Search for one query by measuring the rows `ids`. A service makes many such calls."""
        device = self.device
        if not len(ids):
            return all_padding(device, 1, 1)
        measure, references = self.cache.for_pairs(params.total_queries * len(ids), params.settings)
        rows = measure.prepare(queries, assume_all_true)
        return search_among(measure, rows, references, device.put(np.array(ids[None])), params)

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
        cells = {it: order[ends[it - 1] : ends[it]] for it in numbers}
        memory = CALL.memory
        keeps_buckets = self._keeps_buckets(params, count)
        # Neighbours of a known number go straight to their cells. Others wait for the widest.
        merged = all_padding(device, len(flat), min(params.k or 0, self.count))

        def search(number: int) -> Neighbors | None:
            stop_if_cancelled()
            chosen = cells[number] // width
            own = gather_rows(queries, chosen)
            own_params = params.for_queries(device, chosen)
            if number == MEASURED:
                found = self._measure(own, own_params, starts[chosen], lengths[chosen])
            elif number == WHOLE or self.buckets is None:
                found = self.whole.search_own_rows(own, own_params)
            else:
                total = max(1, len(chosen) * params.total_queries // count)
                found = self.buckets.search(
                    self.whole,
                    number - FIRST_BUCKET,
                    own,
                    own_params._replace(total_queries=total),
                    self.condition,
                    keeps_buckets,
                )
            if params.k is None:
                params.check_batch(count, width * found.indices.shape[1], memory)
                return found
            write_queries(device, merged, cells[number], found)
            return None

        # A part with much of the work has all the threads, and the others have one each.
        work = {it: int((lengths[cells[it] // width] + 1).sum()) for it in numbers}
        is_threaded = allows_threads(self.metric, device)
        most = sum(work.values()) / (2 * thread_count()) if is_threaded else 0
        numbers.sort(key=work.__getitem__, reverse=True)
        with memory_limit(memory // 2):
            answers = [search(it) for it in numbers if work[it] >= most]
            answers += parallel_map(search, numbers[len(answers) :])
        if waiting := [(n, it) for n, it in zip(numbers, answers, strict=True) if it is not None]:
            widest = max(found.indices.shape[1] for _, found in waiting)
            merged = all_padding(device, len(flat), widest)
            for number, found in waiting:
                write_queries(device, merged, cells[number], found)
        if width == 1:
            return merged
        distances, ids = (device.xp.reshape(it, (count, -1)) for it in merged)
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
        measure, references = cache.for_pairs(params.total_queries * longest, params.settings)
        rows = measure.prepare(queries, assume_all_true)
        filter = filter_with_keys(params.filter, keys.on_device).on(device)
        most_pairs = min(CALL.memory // RADIUS_ENTRY_BYTES, device.block_elements())
        answers = []
        for part in split(len(lengths), most_pairs // longest):
            stop_if_cancelled()
            ids = self.rows.positions(starts[part], lengths[part])
            if len(keys.table) > 1:
                listed = device.xp.minimum(ids, self.count - 1)
                passes = filter.for_queries(part).passes(listed, but=self.condition)
                ids = device.xp.where(passes, ids, ABSENT)
            own = params.for_queries(device, part)
            answers.append(search_among(measure, rows[part], references, ids, own))
            params.check_batch(len(lengths), answers[-1].indices.shape[1], CALL.memory)
        return stack_queries(device, answers)
