"""A segment is a set of stored rows that is searched as one."""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np

from ..core.duplicates import distinct_rows
from ..core.filters import Filter, RowsByKey, filter_with_keys
from ..core.metrics import Metric
from ..core.rows import Rows
from ..core.selection import Neighbors, count_neighbors, merge_neighbors, renumber, stack_queries
from ..devices.context import no_deferred_checks
from ..devices.device import Array, Device, device_of, is_sparse
from ..devices.threads import CALL, parallel_map, split_evenly, thread_count
from ..engines.engine import KernelError
from ..planning import planner
from ..planning.planner import Plan
from ..screens.options import PlanOption, Problem
from ..screens.profile import Profile
from .batching import choose_batching
from .cache import Duplicates, SegmentCache
from .cascade import Cascade
from .index import DrawQueries
from .ingest import MappedFile
from .layouts import gather_rows, sample_of_rows
from .params import SearchParams

# A screen on a GPU takes at most this many bytes for each value.
DEVICE_SCREEN_BYTES = 4
# A metric that rewrites the rows adds this many bytes for each value.
REWRITTEN_BYTES = 11
# A segment and its screen take this many more bytes for each row.
ROW_BYTES = 64
# Resident rows and their screen may take this share of a GPU's free memory.
RESIDENT_SHARE = 0.6
# With a query for so many values, or for each row, reading them once to rule out underflow pays.
VALUES_PER_QUERY_CHECKED = 32
# A segment caches at most this many plans.
MOST_PLANS = 64

# This function returns a segment as one call is to search it, or None if no row may be found.
type Restriction = Callable[[BaseSegment], BaseSegment | None]


class RowKeys:
    """The keys of a segment's rows under one filter, and what has been worked out from them.

    `table` is in NumPy, with shape (conditions, rows). Any mask is the last condition.
    """

    def __init__(self, table: Array, device: Device) -> None:
        self.table = table
        self.device = device
        self.rows_by_key: dict[int, RowsByKey] = {}  # These are for some of the conditions.

    @functools.cached_property
    def on_device(self) -> Array:
        table = self.device.put(self.table)
        self.device.wait()  # Another thread may use it at once, on another stream.
        return table

    @functools.cached_property
    def duplicates(self) -> Duplicates:
        return Duplicates(self.on_device)


class BaseSegment(ABC):
    """The rows of `values`, or only those at `positions`.

    Among all the stored rows of the model, row i of `values` has the position `first + i`.
    """

    cache: SegmentCache  # Only a segment that has plans has this.

    def __init__(
        self, values: Any, metric: Metric, device: Device, first: int, positions: Array | None
    ) -> None:
        self.values = values
        self.metric = metric
        self.device = device
        self.devices: tuple[Device, ...] = (device,)
        self.first = first
        self.positions = positions
        self.count: int = values.shape[0] if positions is None else len(positions)
        self.is_made_dense = is_sparse(values) and metric.layout != "sparse"
        self.file: MappedFile | None = None
        self.keys: RowKeys | None = None  # A view for one call may have these.
        self.passing_share = 1.0  # In that call, this share of the rows pass a typical query.
        # These are the arrays that keys were last made from, and those keys.
        self.latest_keys: tuple[Sequence[Any], RowKeys] | None = None
        # This is the latest mask whose rows were copied, and the segment of that copy.
        self.subset: tuple[Array, BaseSegment] | None = None

    @property
    def is_joinable(self) -> bool:
        """Whether the rows may be copied into a larger segment. Streamed or mapped ones may not."""
        return False

    @abstractmethod
    def plan_call(self, draw: DrawQueries, params: SearchParams) -> Plan | None:
        """Return the plan for a new call, ready to run, or None if the rows are streamed."""

    @abstractmethod
    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        """Describe the plan that a new call would get, without keeping or building anything."""

    @abstractmethod
    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        """Return one loaded batch's neighbours, as positions among all the stored rows."""

    def count_within(self, queries: Array, params: SearchParams) -> Array:
        """Return how many rows are within the radius of each query of one loaded batch."""
        return count_neighbors(self.search(queries, params._replace(only_counts=False)))

    def restrict(self, restricted: Restriction, params: SearchParams) -> BaseSegment | None:
        """Return restricted(segment), which is applied to each part on the part's own device."""
        return restricted(self)

    def with_keys(self, keys: RowKeys, passing_share: float) -> Self:
        """Return a view of the segment for one call, whose filter tests these keys."""
        view = self._view()
        view.keys = keys
        view.passing_share = float(passing_share)
        return view

    def keys_from(self, sources: Sequence[Any], make: Callable[[], Array], keep: bool) -> RowKeys:
        """Return the keys make(), which is called only if the `sources` are new objects.

        With `keep`, the result is returned again for as long as the keys stay equal.
        """
        earlier, keys = self.latest_keys or ((), None)
        if keys is None or not all(map(operator.is_, earlier, sources)):
            table = make()
            if keys is None or not np.array_equal(keys.table, table):
                keys = RowKeys(table, self.device)
            if keep:
                self.latest_keys = sources, keys
        return keys

    def renumbered(self, first: int) -> Self:
        """Return a view of the segment whose rows have the positions from `first` on."""
        view = self._view()
        view.first = first
        view.subset = view.latest_keys = None
        return view

    def _view(self) -> Self:
        """Return a shallow copy. `copy.copy` would take a tenth of a one-row call."""
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view


class Segment(BaseSegment):
    """Rows that stay on the working device, with a cache of their plans and screens."""

    def __init__(
        self,
        values: Any,
        metric: Metric,
        device: Device,
        first: int = 0,
        positions: Array | None = None,
        max_screen_bytes: float = math.inf,
    ) -> None:
        super().__init__(values, metric, device, first, positions)
        loaded = values if positions is None else gather_rows(values, positions)
        loaded = device.put(loaded.toarray() if self.is_made_dense else loaded)
        self.cache = SegmentCache(
            device.compact(loaded) if device.is_cuda else loaded, metric, max_screen_bytes
        )
        self.engine = self.cache.engine
        self.numbers = None if positions is None else device.put(positions + first)
        # Segments with like rows may share this, so that a short job is planned once for all.
        self.shared_plans: dict[Hashable, Plan] | None = None
        if positions is None and not self.is_made_dense:
            self.values = self.cache.values  # Only the copy on the device is kept.

    @property
    def is_joinable(self) -> bool:
        return self.file is None

    @property
    def duplicates(self) -> Duplicates:
        """What is known of the rows that can stand in for each other in this call."""
        return self.cache.duplicates if self.keys is None else self.keys.duplicates

    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        return self.numbered(self.search_own_rows(queries, params))

    def numbered(self, found: Neighbors) -> Neighbors:
        """Turn positions in the segment into positions among all the stored rows."""
        if self.numbers is None and not self.first:
            return found
        numbers = self.first if self.numbers is None else self.numbers
        return Neighbors(found.distances, renumber(self.device, found.indices, numbers))

    def search_own_rows(self, queries: Array, params: SearchParams) -> Neighbors:
        """Like `search`, with positions in the segment."""
        return self._run(_search, queries, params)

    def count_within(self, queries: Array, params: SearchParams) -> Array:
        return self._run(_count_within, queries, params)

    def _run[R](
        self, run: Callable[[Cascade, Array, SearchParams], R], queries: Array, params: SearchParams
    ) -> R:
        """Return run(cascade, queries, params), by the plan and the keys of this call."""
        if params.k is not None and params.k > self.count:
            params = params.at_most(self.count)
        if self.keys is not None:
            filter = filter_with_keys(params.filter, self.keys.on_device).on(self.device)
            params = params._replace(filter=filter)
        while True:
            try:
                # The plan is made anew if kernels have arrived or failed since the last batch.
                plan = self._plan(functools.partial(sample_of_rows, queries), params)
                return run(Cascade(self.cache, plan, params, self.duplicates), queries, params)
            except KernelError as error:
                self.engine.withdraw(error)

    def plan_call(self, draw: DrawQueries, params: SearchParams) -> Plan:
        """Return the plan for a new call, with its kernels loaded and its screen built."""
        cache = self.cache
        state = cache.queries_served.bit_length(), *cache.screens
        if state != cache.plans_made_at or len(cache.plans) >= MOST_PLANS:
            cache.plans.clear()
            cache.plans_made_at = state
        params = params.at_most(self.count)
        plan = self.engine.retrying(functools.partial(self._plan, draw, params))
        cache.queries_served += params.total_queries
        if plan.missing is not None:
            self.engine.note_missing(*plan.missing)
        return plan

    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        params = params.at_most(self.count)

        def preview() -> Plan:
            problem, options = self.problem_and_options(params)
            return planner.plan(problem, self._profile(draw, params, problem, keep=False), options)

        return planner.describe(self.engine.retrying(preview), self.device.is_host)

    def plan_key(self, params: SearchParams) -> Hashable:
        """Return what is equal for the calls that one plan serves."""
        return (
            params.total_queries.bit_length(),
            params.k,
            None if params.k else params.radius,
            params.only_counts,
            self.keys is None,
            params.settings,
            params.is_same_for_all,
            math.frexp(self.passing_share)[1],
            self.duplicates.numbers is None,
            self.engine.version,
        )

    def _plan(self, draw: DrawQueries, params: SearchParams) -> Plan:
        """Return the cached plan for calls like this one, and make it if there is none."""
        plan = self.cache.plans.get(self.plan_key(params))
        if plan is None:
            with no_deferred_checks():  # What planning builds outlives this batch.
                plan = self._make_plan(draw, params)
                self.engine.load(plan.option.kernels)
                if plan.option.build is not None:
                    copies = self.duplicates.first_copies(params.k)
                    self.cache.screen(plan.option.key, plan.option.build, copies)
            self.cache.plans[self.plan_key(params)] = plan
        return plan

    def _make_plan(self, draw: DrawQueries, params: SearchParams) -> Plan:
        cache = self.cache
        if params.settings.algorithm == "tuned":
            self.engine.require_kernels(self.metric)
        shared = {} if self.shared_plans is None else self.shared_plans
        key = self.count.bit_length(), cache.plans_made_at, thread_count(), self.plan_key(params)
        if (plan := shared.get(key)) is not None and self._can_follow(plan, draw):
            return plan
        problem, options = self.problem_and_options(params)
        if cache.prepared is None and planner.choose(problem, options).kernels:
            self.engine.load(problem.exact_kernels)  # They also prepare and probe the rows.
        profile = self._profile(draw, params, problem, keep=True)
        if params.total_queries >= self.count * min(1, cache.width / VALUES_PER_QUERY_CHECKED):
            profile.measure.mark_if_clear(profile.rows, math.inf)
        plan = planner.plan(problem, profile, options)
        cache.keep_facts(profile)
        if plan.finds_duplicates:
            cache.find_duplicates(self.duplicates, plan.uses_kernels)
            return self._make_plan(draw, params)
        if plan.suits_other_rows:
            shared[key] = plan
        return plan

    def _profile(
        self, draw: DrawQueries, params: SearchParams, problem: Problem, keep: bool
    ) -> Profile:
        """Return the Profile of the rows, the queries and their filter."""
        profile = self.cache.profile(draw, problem.may_use_kernels, keep)
        if (keys := self.keys) is not None:

            def draw_filter(count: int) -> Filter:
                filter = filter_with_keys(params.filter, keys.table)
                return filter._replace(intervals=sample_of_rows(filter.intervals, count))

            profile.draw_filter = draw_filter
        return profile

    def _can_follow(self, plan: Plan, draw: DrawQueries) -> bool:
        """Prepare the rows for another segment's plan. Return whether its screen can be built."""
        profile = self.cache.profile(draw, plan.uses_kernels)
        if plan.option.build is None:
            return True
        can_screen = profile.screened and (self.metric.layout != "dense" or profile.space)
        self.cache.keep_facts(profile)
        return bool(can_screen)

    def problem_and_options(self, params: SearchParams) -> tuple[Problem, list[PlanOption]]:
        """Describe the search for the planner, and list its options by shape.

        If the best of them lacks kernels, the engine first gets a chance to find those on disk.
        """
        cache = self.cache
        copies = self.duplicates.first_copies(params.k)
        distinct = None
        if self.duplicates.numbers is not None:
            members = cache.members(copies)
            distinct = self.count if members is None else members.shape[0]
        problem = Problem(
            self.metric,
            references=self.count,
            width=cache.width,
            queries=params.total_queries,
            k=params.k or planner.ASSUMED_WITHIN,
            machine=self.engine.machine(),
            radius=params.radius if params.k is None else None,
            algorithm=params.settings.algorithm,
            metric_kernels=cache.metric_kernels,
            is_filtered=self.keys is not None,
            only_counts=params.only_counts,
            passing_share=self.passing_share,
            equal_queries_agree=params.is_same_for_all,
            max_screen_bytes=cache.max_screen_bytes,
            earlier_queries=cache.queries_served,
            built=frozenset([key for key, kept in cache.screens if kept == copies]),
            distinct_references=distinct,
        )
        options = planner.options_by_shape(problem)
        if missing := planner.missing_kernels(
            problem, planner.choose_ready(problem, options), options
        ):
            version = self.engine.version
            self.engine.look_in_cache(missing[1])
            if self.engine.version != version:
                return self.problem_and_options(params)
        return problem, options


def _count_within(cascade: Cascade, queries: Array, params: SearchParams) -> Array:
    return cascade.count_within(cascade.prepare(queries), params)


def _search(cascade: Cascade, queries: Array, params: SearchParams) -> Neighbors:
    """Search the queries. Where the plan says so, equal ones are searched once."""
    if not cascade.plan.merges_equal_queries:
        return cascade.search(cascade.prepare(queries), params)
    device = cascade.device
    chosen, owners = distinct_rows(Rows(device, queries))
    found = cascade.search(cascade.prepare(device.gather(queries, chosen)), params)
    params.check_batch(queries.shape[0], found.indices.shape[1], CALL.memory)
    return Neighbors(*(device.gather(device.compact(array), owners) for array in found))


def search_in_parts(segment: BaseSegment, queries: Array, params: SearchParams) -> Neighbors:
    """Plan and run a search of loaded queries, in as many parts as suit the segment's plan."""
    device = segment.device
    count = queries.shape[0]
    plan = segment.plan_call(functools.partial(sample_of_rows, queries), params)
    assert plan is not None
    size, threads = choose_batching([segment.cache], [plan], params, 0)
    if threads == 1 and count <= size:
        return segment.search(queries, params)

    def search(part: slice) -> Neighbors:
        return segment.search(queries[part, :], params.for_queries(device, part))

    parts = split_evenly(count, min(size, -(-count // threads)))
    answers = parallel_map(search, parts) if threads > 1 else list(map(search, parts))
    widest = max(found.indices.shape[1] for found in answers)
    params.check_batch(count, widest, CALL.memory)
    return stack_queries(device, answers)


def merge_within_memory(device: Device, parts: list[Neighbors], params: SearchParams) -> Neighbors:
    """Merge one batch's neighbours among disjoint rows, or raise BatchTooLargeError."""
    merged = merge_neighbors(device, parts, params.k)
    count, width = merged.indices.shape
    params.check_batch(count, width, CALL.memory // 2)
    return merged


def resident_bytes(
    values: Any, metric: Metric, device: Device, positions: Array | None, screen_bytes: int
) -> int:
    """Return the memory that a resident segment adds, if its screen has so many bytes a value."""
    is_made_dense = is_sparse(values) and metric.layout != "sparse"
    is_copied = is_made_dense or positions is not None or device_of(values) is not device
    is_rewritten = metric.transform is not None or metric.lift == "sphere"
    itemsize = getattr(values.dtype, "itemsize", 8)
    value_bytes = screen_bytes + is_copied * itemsize + is_rewritten * REWRITTEN_BYTES
    count = values.shape[0] if positions is None else len(positions)
    return int(count * (values.shape[1] * value_bytes + ROW_BYTES))


def fits_on_device(
    values: Any, metric: Metric, device: Device, positions: Array | None = None
) -> bool:
    """Return whether the rows and a screen fit in a device's own memory, if it has any."""
    size = resident_bytes(values, metric, device, positions, DEVICE_SCREEN_BYTES)
    free = device.reclaim(size / RESIDENT_SHARE)
    return free is None or size <= RESIDENT_SHARE * free
