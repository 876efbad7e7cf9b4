"""Fitted rows as a list of segments, whose neighbours are merged by (distance, index)."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from ..core.metrics import Metric
from ..core.selection import Neighbors, all_padding
from ..devices.choosing import nearest_devices
from ..devices.context import FlagCheck, Settings, all_true, call_context
from ..devices.device import HOST, Array, Devices, is_sparse
from ..devices.threads import CALL, split
from ..engines import engine_of
from ..planning.planner import ASSUMED_WITHIN
from .batching import choose_batching
from .index import Batching, DrawQueries, Index
from .ingest import RowCheck, ingest
from .layouts import (
    cast_if_exact,
    choose_layout,
    concatenate_rows,
    from_layout,
    gather_rows,
    is_nearly_dense,
    stored_width,
    to_layout,
)
from .multi_device import place_segment
from .params import ENTRY_BYTES, SearchParams
from .restricting import restricted
from .segment import BaseSegment, Segment, merge_within_memory
from .streamed import StreamedSegment

# Queries are tested for being binary in blocks of this many values.
TESTED_VALUES = 1 << 22
# Segments with this many values together are joined, since each costs every search a call.
JOINED_VALUES = 1 << 17


class Segments(Index):
    """Successive segments with one layout, on the same devices. Adding rows adds a segment.

    `user_metric` is the metric as the user gave it, and `metric` has the layout of the segments.
    """

    def __init__(self, segments: Sequence[BaseSegment], user_metric: Metric) -> None:
        first = segments[0]
        self.segments = tuple(segments)
        self.user_metric = user_metric
        self.metric = first.metric
        self.device = first.device
        self.devices = first.devices
        self.engine = engine_of(self.device)
        self.count = sum(segment.count for segment in segments)
        # Rows of zeros and ones may be stored as bits, though the user did not pack them.
        self.is_packed = self.metric.layout == "bits" and not user_metric.packed
        self.width = self.metric.bits
        if not self.is_packed:
            self.width = first.values.shape[1] // user_metric.word_bytes

    @classmethod
    def fit(cls, values: Any, metric: Metric, devices: Devices, name: str, *, copy: bool) -> Self:
        """Check a user's rows, which errors call `name`, and store them or a copy of them."""
        engine = engine_of(devices[0])  # Making it registers the overrides that check the rows.
        if CALL.algorithm == "tuned":
            engine.require_kernels(metric)
        check = functools.partial(metric.check, name=name)
        return cls([_store_in_best_layout(values, metric, devices, check, copy)], metric)

    def restrict(self, queries: Any, params: SearchParams, keep: bool = True) -> Segments:
        self._check_files()
        if self.is_packed and queries is not None and not self._are_binary(queries):
            return self._unpacked.restrict(queries, params, keep)
        if params.mask is None and params.filter is None and self.count:
            return self
        restrict = functools.partial(restricted, params, keep)
        left = [segment.restrict(restrict, params) for segment in self.segments if segment.count]
        view = copy.copy(self)
        view.segments = tuple([segment for segment in left if segment is not None])
        return view

    def prepare(self, draw: DrawQueries, params: SearchParams, query_bytes: int) -> Batching:
        if self.engine.compiles:
            self.engine.poll()
        plans = [plan for it in self.segments if (plan := it.plan_call(draw, params)) is not None]
        if plans and len(plans) == len(self.segments):
            return choose_batching([it.cache for it in self.segments], plans, params, query_bytes)
        # Each batch loads the streamed rows again, so it takes as many queries as will fit.
        query_bytes += 2 * ENTRY_BYTES * (params.k or ASSUMED_WITHIN)
        if self.metric.layout != "sparse":
            query_bytes += 8 * self.width
        return Batching(max(1, CALL.memory // 4 // query_bytes), threads=1)

    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        if self.engine.compiles:
            self.engine.poll()
        best = None
        for segment in self.segments:
            found = segment.search(queries, params)
            best = (
                found if best is None else merge_within_memory(self.device, [best, found], params)
            )
        return all_padding(self.device, queries.shape[0], 1) if best is None else best

    def count_within(self, queries: Array, params: SearchParams) -> Array:
        if self.engine.compiles:
            self.engine.poll()
        none = self.device.full(queries.shape[0], 0, self.device.xp.int64)
        return sum((segment.count_within(queries, params) for segment in self.segments), none)

    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        lines = [segment.explain(draw, params) for segment in self.segments]
        lines = lines or ["no search: no row may be found."]
        if self.metric.layout == "sparse":
            lines[0] += " The rows are sparse, so the search runs on the host."
        elif any(segment.is_made_dense for segment in self.segments):
            lines[0] += " The sparse rows are searched as dense blocks."
        return "\n".join(lines)

    def check_queries(self, queries: Any, check_flags: FlagCheck = all_true) -> None:
        self.user_metric.check(queries, "The query array", check_flags)

    def convert_queries(self, queries: Any, are_stored_rows: bool) -> Any:
        if are_stored_rows and self.metric.layout == "bits":
            return queries
        return to_layout(queries, self.metric)

    def stored_arrays(self) -> list[Any]:
        return [segment.values for segment in self.segments]

    def rows(self) -> Any:
        self._check_files()
        return from_layout(concatenate_rows(self.stored_arrays()), self.metric)

    def moved(self, devices: Devices) -> Segments:
        self._check_files()
        if self.is_packed or any(map(is_sparse, self.stored_arrays())):
            segment = _store_in_best_layout(
                self.rows(), self.user_metric, devices, _no_check, False
            )
            return Segments([segment], self.user_metric)
        segments = []
        for old in self.segments:
            values = old.values
            if len(devices) == 1 and not isinstance(values, np.ndarray):
                values = devices[0].put(values)
            segments.append(place_segment(values, self.metric, devices, old.first))
        return Segments(segments, self.user_metric)

    def extended(self, values: Any, *, copy: bool) -> Segments:
        """Return these rows and then a user's `values`, in the same dtype if that loses nothing."""
        self._check_files()
        check = functools.partial(self.user_metric.check, name="X")
        added = _store(values, self.metric, self.devices, check, copy, self.count)
        if added is None:
            return self._unpacked.extended(values, copy=copy)
        cast = cast_if_exact(added.values, self.segments[0].values)
        if cast is not added.values:
            added = place_segment(cast, self.metric, self.devices, self.count)
        few_rows = JOINED_VALUES // stored_width(added.values)
        segments = append_and_join(self.segments, added, _join, few_rows)
        if isinstance(newest := segments[-1], Segment):
            newest.shared_plans = getattr(self.segments[-1], "shared_plans", None) or {}
        return Segments(segments, self.user_metric)

    def kept(self, mask: Array) -> Segments:
        """Return only the rows that a NumPy mask marks, numbered again from 0."""
        self._check_files()
        segments = []
        first = 0
        for old in self.segments:
            own = mask[old.first : old.first + old.count]
            if own.all():
                segment = old.renumbered(first)
            else:
                values = gather_rows(old.values, np.flatnonzero(own))
                segment = place_segment(values, self.metric, self.devices, first)
            segments.append(segment)
            first += segment.count
        return Segments([it for it in segments if it.count] or segments[:1], self.user_metric)

    @property
    def has_mapped_file(self) -> bool:
        """Whether any of the rows are borrowed from a read-only memory map."""
        return any(segment.file is not None for segment in self.segments)

    def _check_files(self) -> None:
        for segment in self.segments:
            if segment.file is not None:
                segment.file.check()

    def _are_binary(self, queries: Any) -> bool:
        blocks = split(queries.shape[0], TESTED_VALUES // self.width)
        return all(to_layout(queries[rows, :], self.metric) is not None for rows in blocks)

    @functools.cached_property
    def _unpacked(self) -> Segments:
        """The same rows, not as bits, for queries or new rows that are not all zeros and ones."""
        segment = _store_in_best_layout(
            self.rows(), self.user_metric, self.devices, _no_check, copy=False, may_pack=False
        )
        return Segments([segment], self.user_metric)

    def __copy__(self) -> Self:
        """Share the segments. The default would go through `__reduce__`, and fit them again."""
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        """Only Dask pickles an index. Its screens are rebuilt, and a GPU means the worker's own."""
        with call_context(self.device):
            rows = HOST.put(self.rows())
        return _unpickle, (type(self), rows, self.user_metric, self.device.is_cuda)


def _unpickle(kind: type[Segments], values: Any, metric: Metric, on_gpu: bool) -> Segments:
    """Fit the pickled rows again, on a GPU if they were on one and this process has one."""
    devices = nearest_devices("cuda" if on_gpu else "cpu")
    with call_context(devices[0], settings=Settings()):
        return kind.fit(values, metric, devices, "X", copy=False)


def _no_check(rows: Array) -> None:
    """Accept rows that have been checked before."""


def _store_in_best_layout(
    values: Any,
    metric: Metric,
    devices: Devices,
    check: RowCheck,
    copy: bool,
    may_pack: bool = True,
) -> BaseSegment:
    """Check a user's rows, and make a segment of them in the layout that suits them."""
    laid_out, device = choose_layout(values, metric, devices[0], may_pack)
    segment = _store(values, laid_out, (HOST,) if device is HOST else devices, check, copy)
    if segment is None:  # The rows are not all zeros and ones.
        return _store_in_best_layout(values, metric, devices, check, copy, may_pack=False)
    return segment


def _store(
    values: Any, metric: Metric, devices: Devices, check: RowCheck, copy: bool, first: int = 0
) -> BaseSegment | None:
    """Check a user's rows, and make a segment of them in the metric's layout.

    Returns None if that layout is bits, and the rows are not all zeros and ones.
    """
    device = devices[0]
    needs_converting = metric.layout != "dense" or (is_sparse(values) and is_nearly_dense(values))
    if needs_converting:
        values = ingest(device, values, check, copy=False)
        if (converted := to_layout(values, metric)) is None:
            return None
        copy = copy and (converted is values or metric.packed)  # Otherwise it is a copy already.
        values = converted
        check = _no_check
    # An upload makes a copy too, but shards on several GPUs also keep the host's rows.
    is_uploaded = device.is_cuda and len(devices) == 1 and isinstance(values, np.ndarray)
    values = ingest(device, values, check, copy=copy and not is_uploaded)
    segment = place_segment(values, metric, devices, first)
    if copy and is_uploaded and isinstance(segment, StreamedSegment) and segment.file is None:
        segment.values = values.copy()
    return segment


def _join(first: BaseSegment, second: BaseSegment) -> BaseSegment | None:
    """Join two successive segments into one, or return None if either may not be copied."""
    if not (first.is_joinable and second.is_joinable):
        return None
    values = concatenate_rows([first.values, second.values])
    return place_segment(values, first.metric, first.devices, first.first)


class HasCount(Protocol):
    """Anything that holds a number of rows."""

    @property
    def count(self) -> int: ...


def append_and_join[P: HasCount](
    parts: Sequence[P], new: P, join: Callable[[P, P], P | None], few: int = 0
) -> list[P]:
    """Return the parts and then `new`, with the last ones joined while they are of like size.

    So n rows make O(log n) parts, and each row is copied O(log n) times. `join` returns None for
    two parts that must stay apart. Parts with only a `few` rows together are joined too.
    """
    grown = [*parts, new]
    while len(grown) > 1 and grown[-2].count <= max(2 * grown[-1].count, few - grown[-1].count):
        joined = join(grown[-2], grown[-1])
        if joined is None:
            break
        grown[-2:] = [joined]
    return grown
