"""A segment is a set of stored rows that is searched as one. It is resident, or else streamed."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from copy import replace
from typing import Any, Self

import numpy as np

from ..core.duplicates import distinct_rows
from ..core.filters import Filter, RowsByKey, masked_keys
from ..core.metrics import Metric
from ..core.rows import Rows
from ..core.selection import Neighbors, merge_neighbors, renumber, stack_queries
from ..devices.context import no_deferred_checks, warn_once
from ..devices.device import Array, Device, device_of, is_sparse
from ..devices.threads import CALL, memory_limit, parallel_map, split
from ..engines.engine import KernelError
from ..planning import planner
from ..planning.planner import Plan
from ..screens.options import PlanOption, Problem
from .batching import choose_batching
from .cache import SegmentCache
from .cascade import Cascade
from .index import DrawQueries
from .ingest import MappedFile, is_read_only_map
from .layouts import gather_rows, sample_of_rows
from .params import SearchParams

# A screen on a GPU takes at most this many bytes for each value.
DEVICE_SCREEN_BYTES = 4
# A screen on the host takes at least this many bytes for each value.
HOST_SCREEN_BYTES = 1
# A metric that rewrites the rows adds this many bytes for each value.
REWRITTEN_BYTES = 11
# A segment and its screen take this many more bytes for each row.
ROW_BYTES = 64
# Resident rows and their screen may take this share of a GPU's free memory.
RESIDENT_SHARE = 0.6
# A block that is loaded, screened, searched and dropped takes this many bytes for each value.
BLOCK_VALUE_BYTES = 14
# The rows that a mask passes are always copied into a segment of their own below this share.
SMALL_SUBSET = 1 / 32
# Up to this share they are copied if that spares as much scanning as building a screen costs.
LARGEST_SUBSET = 3 / 4
# Building a screen costs as much as scanning its rows for this many queries.
QUERIES_PER_BUILD = 100
# Sorting the rows by their keys costs about as much as scanning them for this many queries.
WORTH_SORTING_KEYS = 16
# A segment caches at most this many plans.
MOST_PLANS = 64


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
        # During one call, these are the rows' filter keys. A row with a key of -1 is never found.
        self.keys: Array | None = None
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

    def with_keys(self, keys: Array, params: SearchParams) -> Self:
        """Return a view of the segment for one call, whose rows have these NumPy filter keys."""
        view = copy.copy(self)
        view.keys = keys
        return view

    def renumbered(self, first: int) -> Self:
        """Return a view of the segment whose rows have the positions from `first` on."""
        view = copy.copy(self)
        view.first = first
        view.subset = None
        return view

    def restrict(self, params: SearchParams, keep: bool) -> BaseSegment | None:
        """Apply the mask and the row keys of `params`. Return None if no row is left.

        With `keep`, a copy of the rows that pass the mask is kept for later calls.
        """
        own = slice(self.first, self.first + self.count)
        keys = None if params.filter is None else params.filter.keys[own]
        segment = self
        if params.mask is not None:
            mask = params.mask[own]
            passing = int(np.count_nonzero(mask))
            if not passing:
                return None
            if self._is_worth_copying(passing / self.count, params.total_queries):
                segment = self._subset_for(mask, keep)
                keys = None if keys is None else keys[segment.positions]
            elif passing < self.count:
                keys = masked_keys(keys, mask)
        return segment if keys is None else segment.with_keys(keys, params)

    def _is_worth_copying(self, share: float, queries: int) -> bool:
        repays_build = share <= LARGEST_SUBSET and (1 - share) * queries >= QUERIES_PER_BUILD
        spares_calls = self.metric.function is not None and share < 1
        return repays_build or spares_calls or share <= SMALL_SUBSET

    def _subset_for(self, mask: Array, keep: bool) -> BaseSegment:
        subset = self.subset
        if subset is None or not np.array_equal(subset[0], mask):
            positions = np.flatnonzero(mask)
            subset = (
                mask.copy(),
                make_segment(self.values, self.metric, self.device, self.first, positions),
            )
            if keep:
                self.device.wait()  # Another thread may use it at once, on another stream.
                self.subset = subset
        return subset[1]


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
        self.rows_by_key: RowsByKey | None = None
        if positions is None and not self.is_made_dense:
            self.values = self.cache.values  # Only the copy on the device is kept.

    @property
    def is_joinable(self) -> bool:
        return self.file is None

    def with_keys(self, keys: Array, params: SearchParams) -> Self:
        view = super().with_keys(self.device.put(keys), params)
        has_intervals = params.filter is not None and params.filter.lows is not None
        if has_intervals and self.metric.fold and params.total_queries >= WORTH_SORTING_KEYS:
            view.rows_by_key = RowsByKey(self.device, view.keys)
        return view

    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        device = self.device
        if params.k is not None and params.k > self.count:
            params = params.at_most(self.count)
        if self.keys is not None:
            filter = Filter(self.keys) if params.filter is None else params.filter
            params = replace(params, filter=filter._replace(keys=self.keys).on(device))
        found = None
        while found is None:
            try:
                # The plan is made anew if kernels have arrived or failed since the last batch.
                plan = self._plan(functools.partial(sample_of_rows, queries), params)
                cascade = Cascade(self.cache, plan, params, self.rows_by_key)
                if plan.merges_equal_queries:
                    found = _search_distinct(cascade, queries, params)
                else:
                    found = cascade.search(cascade.prepare(queries), params)
            except KernelError as error:
                self.engine.withdraw(error)
        if self.numbers is None and not self.first:
            return found
        numbers = self.first if self.numbers is None else self.numbers
        return Neighbors(found.distances, renumber(device, found.indices, numbers))

    def plan_call(self, draw: DrawQueries, params: SearchParams) -> Plan:
        """Return the plan for a new call, with its kernels loaded and its screen built."""
        cache = self.cache
        state = cache.queries_served.bit_length(), cache.copy_numbers is None, *cache.screens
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
            problem, options = self._problem_and_options(params)
            profile = self.cache.profile(draw, problem.may_use_kernels, keep=False)
            return planner.plan(problem, profile, options)

        return planner.describe(self.engine.retrying(preview), self.device.is_host)

    def _plan(self, draw: DrawQueries, params: SearchParams) -> Plan:
        """Return the cached plan for calls like this one, and make it if there is none."""
        key = (
            params.total_queries.bit_length(),
            params.k,
            params.radius,
            params.settings,
            params.is_same_for_all,
            self.keys is None,
        )
        plan = self.cache.plans.get((key, self.engine.version))
        if plan is None:
            with no_deferred_checks():  # What planning builds outlives this batch.
                plan = self._make_plan(draw, params)
            self.cache.plans[key, self.engine.version] = plan
        return plan

    def _make_plan(self, draw: DrawQueries, params: SearchParams) -> Plan:
        cache = self.cache
        if params.settings.algorithm == "tuned":
            self.engine.require_kernels(self.metric)
        problem, options = self._problem_and_options(params)
        if cache.prepared is None and planner.choose(problem, options).kernels:
            self.engine.load(problem.exact_kernels)  # They also prepare and probe the rows.
        profile = cache.profile(draw, problem.may_use_kernels)
        plan = planner.plan(problem, profile, options)
        cache.keep_facts(profile)
        if plan.finds_duplicates:
            cache.find_duplicates(plan.uses_kernels)
            return self._make_plan(draw, params)
        self.engine.load(plan.option.kernels)
        if plan.option.build is not None:
            cache.screen(
                plan.option.key, plan.option.build, params.k if self.keys is None else None
            )
        return plan

    def _problem_and_options(self, params: SearchParams) -> tuple[Problem, list[PlanOption]]:
        """Describe the search for the planner, and list its options by shape.

        If the best of them lacks kernels, the engine first gets a chance to find those on disk.
        """
        cache = self.cache
        copies = cache.copies_to_keep(params.k if self.keys is None else None)
        distinct = None
        if cache.copy_numbers is not None:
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
                return self._problem_and_options(params)
        return problem, options


def _search_distinct(cascade: Cascade, queries: Array, params: SearchParams) -> Neighbors:
    """Search each distinct query once, and give its answer to all its copies."""
    device = cascade.device
    chosen, owners = distinct_rows(Rows(device, queries))
    found = cascade.search(cascade.prepare(device.gather(queries, chosen)), params)
    params.check_batch(queries.shape[0], found.indices.shape[1], CALL.memory)
    return Neighbors(*(device.gather(device.compact(array), owners) for array in found))


class StreamedSegment(BaseSegment):
    """Rows too large to keep with a screen. Each batch of queries loads them block by block."""

    def plan_call(self, draw: DrawQueries, params: SearchParams) -> None:
        return None

    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        return "in blocks: no index fits, so each block is planned as it is loaded."

    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        params = replace(params, total_queries=queries.shape[0])
        value_bytes = BLOCK_VALUE_BYTES + 8 * self.is_made_dense
        block_rows = CALL.memory // 2 // (value_bytes * self.values.shape[1] + ROW_BYTES)
        best = None
        for rows in split(self.count, block_rows):
            found = self._search_block(rows, queries, params)
            best = (
                found if best is None else merge_within_memory(self.device, [best, found], params)
            )
        assert best is not None
        return best

    def _search_block(self, rows: slice, queries: Array, params: SearchParams) -> Neighbors:
        device = self.device
        if self.positions is None:
            block = Segment(self.values[rows, :], self.metric, device, self.first + rows.start)
        else:
            block = Segment(self.values, self.metric, device, self.first, self.positions[rows])
        if self.keys is not None:
            block = block.with_keys(self.keys[rows], params)

        def search(part: slice) -> Neighbors:
            return block.search(queries[part, :], params.for_queries(device, part))

        # The block takes half of the working memory, and the queries and their results a quarter.
        with memory_limit(CALL.memory // 4):
            plan = block.plan_call(functools.partial(sample_of_rows, queries), params)
            size, threads = choose_batching([block.cache], [plan], params, 0)
            parts = split(queries.shape[0], size)
            answers = parallel_map(search, parts) if threads > 1 else list(map(search, parts))
        widest = max(found.indices.shape[1] for found in answers)
        params.check_batch(queries.shape[0], widest, CALL.memory)
        return stack_queries(device, answers)


def merge_within_memory(device: Device, parts: list[Neighbors], params: SearchParams) -> Neighbors:
    """Merge one batch's neighbours among disjoint rows, or raise BatchTooLargeError."""
    merged = merge_neighbors(device, parts, params.k)
    count, width = merged.indices.shape
    params.check_batch(count, width, CALL.memory // 2)
    return merged


def _resident_bytes(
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
    size = _resident_bytes(values, metric, device, positions, DEVICE_SCREEN_BYTES)
    free = device.reclaim(size / RESIDENT_SHARE)
    return free is None or size <= RESIDENT_SHARE * free


def make_segment(
    values: Any, metric: Metric, device: Device, first: int = 0, positions: Array | None = None
) -> BaseSegment:
    """Return a resident segment, or a streamed one if the rows and a screen do not fit.

    On the host, only memory maps and sparse rows that are made dense can be streamed. The arguments
    are those of BaseSegment.
    """
    max_screen_bytes = math.inf
    is_resident = True
    if not device.is_host:
        is_resident = fits_on_device(values, metric, device, positions)
        if not is_resident:
            warn_once(
                f"The references do not fit the free memory of {device.name}, so they are searched "
                "in blocks, which is much slower. Free some memory, store them in a narrower "
                'dtype, or add GPUs with device="cuda:all".'
            )
    elif (is_sparse(values) and metric.layout != "sparse") or is_read_only_map(values):
        max_screen_bytes = CALL.memory // 2
        size = _resident_bytes(values, metric, device, positions, HOST_SCREEN_BYTES)
        is_resident = size <= max_screen_bytes

    segment: BaseSegment
    if is_resident:
        segment = Segment(values, metric, device, first, positions, max_screen_bytes)
    else:
        segment = StreamedSegment(values, metric, device, first, positions)
    if positions is None and is_read_only_map(segment.values):
        segment.file = MappedFile(segment.values)
    return segment
