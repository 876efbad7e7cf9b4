"""Fitted references: one or more parts, searched one by one and merged by (distance, index)."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.growing import appended
from ..core.metrics import Metric
from ..core.rows import Rows
from ..core.selection import Neighbors, merged, renumbered, stacked
from ..core.validation import is_read_only_map, taken
from ..devices.boundary import Boundary
from ..devices.places import HOST, Array, Place, nearest_place, place_of
from ..devices.threads import CALL, parallel_map, spans, thread_count, using
from ..kernels.cuda.trust import with_fallback
from .batches import Schedule, Searcher
from .cascade import Cascade
from .costs import WORTH_THREADS
from .index import Index
from .planner import Plan, plan_for
from .request import ENTRY_BYTES, Settings, Want
from .routes import require_tuned

# A batch should take this long: far above its overhead, and short enough to balance threads.
BATCH_SECONDS = 0.04
# Fewer queries than this share each read of the references too little...
EFFICIENT_BATCH = 1280
# A tree sorts each batch, so that a query finds in the cache what the last one read...
EFFICIENT_TREE_BATCH = 1 << 15
# ...unless they would take longer than this, and so delay Ctrl-C.
LONGEST_BATCH_SECONDS = 0.4
# References this small stay in the cache, so it pays to keep a batch's queries there too.
CACHED_ELEMENTS = 1 << 21
DEVICE_BATCH = 1 << 14
# Device bytes for each value of resident references, and for each row, that their screen may take.
DEVICE_INDEX_BYTES, DEVICE_ROW_BYTES = 4, 96
# The share of a device's free memory that references and their screen may take.
RESIDENT_SHARE = 0.6


class Part:
    """Successive references. Without an `index`, they are too large to keep one."""

    def __init__(self, values: Array, metric: Metric, place: Place) -> None:
        self.values, self.count = values, values.shape[0]
        self.index: Index | None = None
        memory, elements, free = CALL.memory, math.prod(values.shape), place.free_bytes()
        rewritten = metric.transform is not None or metric.lift == "sphere"
        if place.is_host and is_read_only_map(values):
            if elements * (12 if rewritten else 1) + 64 * self.count <= memory // 2:
                self.index = Index(values, metric, allowance=memory // 2)
        elif free is None or self._bytes_on(place, rewritten) <= RESIDENT_SHARE * free:
            self.values = place.put(values)
            self.values = place.compact(self.values) if place.is_cuda else self.values
            self.index = Index(self.values, metric)

    def _bytes_on(self, place: Place, rewritten: bool) -> int:
        moved = self.values.dtype.itemsize if place_of(self.values) is not place else 0
        each = moved + DEVICE_INDEX_BYTES + 16 * rewritten
        return int(self.count * (self.values.shape[1] * each + DEVICE_ROW_BYTES))


class References(Searcher):
    def __init__(self, parts: Sequence[Part], metric: Metric, place: Place) -> None:
        self.parts, self.metric, self.place = tuple(parts), metric, place
        self.count, self.width = sum(part.count for part in parts), parts[0].values.shape[1]

    @classmethod
    def fit(
        cls,
        values: Array,
        metric: Metric,
        place: Place,
        settings: Settings,
        name: str,
        *,
        copy: bool,
    ) -> References:
        check = functools.partial(metric.check, name=name)
        uploads = place.is_cuda and isinstance(values, np.ndarray)  # which makes a copy anyway
        part = Part(taken(place, values, check, copy=copy and not uploads), metric, place)
        if copy and uploads and part.index is None and not is_read_only_map(values):
            part.values = values.copy()
        if settings.algorithm == "tuned":
            require_tuned(metric, place)
        return cls([part], metric, place)

    def extended(self, more: References) -> References:
        """These references and then those."""

        def join(first: Part, second: Part) -> Part | None:
            if any(part.index is None or is_read_only_map(part.values) for part in (first, second)):
                return None
            return Part(_joined([first, second]), self.metric, self.place)

        return References(appended(self.parts, more.parts[0], join), self.metric, self.place)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only Dask pickles these. Screens are rebuilt, and a GPU means the worker's own."""
        with Boundary(self.place):
            return _arrived, (HOST.put(self.values), self.metric, self.place.is_cuda)

    @property
    def values(self) -> Array:
        return self.parts[0].values if len(self.parts) == 1 else _joined(self.parts)

    def check(self, block: Array) -> None:
        self.metric.check(block, "The query array")

    def _plan(
        self, index: Index, queries: Array, want: Want, settings: Settings
    ) -> tuple[Plan, Want]:
        def sample(count: int) -> Array:
            source = place_of(queries)
            with source.active():
                block = Rows(source, queries).sample(count).values
            return self.load(block, slice(0, block.shape[0]))

        want = want if want.k is None or want.k <= index.count else Want(index.count)
        return plan_for(index, settings.algorithm, want, queries.shape[0], sample), want

    def explain(self, queries: Array, want: Want, settings: Settings) -> str:
        return "\n".join(
            "in blocks, each planned as it is loaded"
            if part.index is None
            else self._plan(part.index, queries, want, settings)[0].describe()
            for part in self.parts
        )

    def schedule(self, queries: Array, want: Want, settings: Settings, row_bytes: int) -> Schedule:
        if self.place.is_host:
            return self._schedule(queries, want, settings, row_bytes)
        # A GPU kernel can fail at any batch, so each is planned by itself.
        guarded = functools.partial(with_fallback, self.place, settings.algorithm == "tuned")

        def search(block: Array) -> Neighbors:
            return guarded(lambda: self._schedule(block, want, settings, row_bytes).search(block))

        size = guarded(lambda: self._schedule(queries, want, settings, row_bytes)).size
        return Schedule(size, False, search)

    def _schedule(self, queries: Array, want: Want, settings: Settings, row_bytes: int) -> Schedule:
        memory, count = CALL.memory, queries.shape[0]
        indexes = [part.index for part in self.parts if part.index is not None]
        if len(self.parts) > 1 or not indexes:  # merging takes distances
            want = want._replace(as_set=False)
        if len(indexes) < len(self.parts):
            row_bytes += 8 * self.width + 2 * ENTRY_BYTES * (want.k or 32)
            search = functools.partial(
                self._search_in_blocks, want=want, settings=settings, memory=memory
            )
            return Schedule(max(1, memory // 4 // row_bytes), False, search)

        plans = [self._plan(index, queries, want, settings) for index in indexes]
        size, threads = self._batching([plan for plan, _ in plans], want, count, memory, row_bytes)
        cascades = [
            Cascade(index, *plan, memory // threads)
            for index, plan in zip(indexes, plans, strict=True)
        ]
        if len(cascades) == 1:
            return Schedule(size, threads > 1, cascades[0].search)
        searches = [(cascade.search, cascade.index.count) for cascade in cascades]
        return Schedule(size, threads > 1, lambda block: self._merge(block, searches, want, memory))

    def _batching(
        self, plans: list[Plan], want: Want, count: int, memory: int, row_bytes: int
    ) -> tuple[int, int]:
        """The queries in a batch, and the threads that run batches side by side."""
        if count == 1:
            return 1, 1
        seconds = sum(plan.route.cost.query for plan in plans)
        threaded = seconds * count > 2 * WORTH_THREADS and all(plan.shares == 1 for plan in plans)
        threads = thread_count() if threaded and self.metric.function is None else 1
        entries = max(plan.entries for plan in plans) + (want.k or 0) * len(plans)
        size = memory // threads // (row_bytes + 32 * self.width + ENTRY_BYTES * entries)
        if self.place.is_host:
            batch = EFFICIENT_TREE_BATCH if plans[0].route.kind == "tree" else EFFICIENT_BATCH
            efficient = min(batch, max(24, LONGEST_BATCH_SECONDS / seconds))
            if self.count * self.width < CACHED_ELEMENTS:
                efficient, size = 24, min(size, max(128, CACHED_ELEMENTS // 4 // self.width))
            size = min(size, int(max(BATCH_SECONDS / seconds, efficient)))
        else:
            size = min(size, DEVICE_BATCH)
        batches = -(-count // max(1, size))
        batches += -batches % threads
        return -(-count // batches), threads

    def _merge(
        self,
        block: Array,
        searches: Sequence[tuple[Callable[[Array], Neighbors], int]],
        want: Want,
        memory: int,
    ) -> Neighbors:
        best, offset = None, 0
        for search, count in searches:
            distances, ids = search(block)
            found = Neighbors(distances, renumbered(self.place, ids, offset))
            best = found if best is None else merged(self.place, [best, found], want.k)
            want.check_width(block.shape[0], best.indices.shape[1], memory)
            offset += count
        assert best is not None
        return best

    def _search_in_blocks(
        self, queries: Array, want: Want, settings: Settings, memory: int
    ) -> Neighbors:
        """Load, index, search and drop each block of references in turn."""

        def search(source: Index | Array, block: Array) -> Neighbors:
            index = (
                source if isinstance(source, Index) else Index(self.place.put(source), self.metric)
            )
            plan, asked = self._plan(index, block, want, settings)
            size, threads = self._batching([plan], asked, block.shape[0], memory // 4, 0)
            cascade = Cascade(index, plan, asked, memory // 4 // threads)
            with using(threads if threads > 1 or plan.shares == 1 else settings.n_jobs):
                answers = parallel_map(
                    lambda rows: cascade.search(block[rows, :]), spans(block.shape[0], size)
                )
            want.check_width(block.shape[0], max(a.indices.shape[1] for a in answers), memory)
            return stacked(self.place, answers)

        block_rows = max(1, memory // 2 // (14 * self.width + 64))
        searches: list[tuple[Any, int]] = []
        for part in self.parts:
            if part.index is not None:
                searches.append((functools.partial(search, part.index), part.count))
            else:
                blocks = (part.values[rows, :] for rows in spans(part.count, block_rows))
                searches += [(functools.partial(search, block), block.shape[0]) for block in blocks]
        return self._merge(queries, searches, want, memory)


def _joined(parts: Sequence[Part]) -> Array:
    """On the host, if any of them is there."""
    places = {place_of(part.values) for part in parts}
    place = HOST if HOST in places else places.pop()
    arrays = [place.put(part.values) for part in parts]
    if any(array.dtype != arrays[0].dtype for array in arrays):
        arrays = [place.widen(array) for array in arrays]
    return place.xp.concat(arrays)


def _arrived(values: Array, metric: Metric, on_gpu: bool) -> References:
    place = nearest_place("cuda" if on_gpu else "cpu")
    with Boundary(place):
        return References([Part(values, metric, place)], metric, place)
