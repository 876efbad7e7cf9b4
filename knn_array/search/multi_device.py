"""A segment on several GPUs: a copy on each where the rows fit, and otherwise a shard on each."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..core.metrics import Metric
from ..core.selection import Neighbors, stack_queries
from ..devices.context import call_context, confirm_deferred
from ..devices.device import Array, Device
from ..devices.threads import CALL, parallel_map, split_evenly, thread_limit
from ..planning.planner import Plan
from .cache import SegmentCache
from .index import DrawQueries
from .ingest import MappedFile, is_read_only_map
from .params import SearchParams
from .segment import BaseSegment, Restriction, fits_on_device, merge_within_memory
from .streamed import make_segment


class MultiDeviceSegment(BaseSegment):
    """Rows with a part on each of several devices. Queries and neighbours are on the first.

    If the parts `are_copies`, each searches some of a batch's queries. Otherwise each searches
    its own rows for all of them.
    """

    def __init__(self, values: Any, metric: Metric, devices: Sequence[Device], first: int) -> None:
        super().__init__(values, metric, devices[0], first, None)
        self.devices = tuple(devices)
        self.are_copies = all(fits_on_device(values, metric, device) for device in devices)
        everything = [slice(0, self.count)] * len(devices)
        shares = everything if self.are_copies else _shares_by_memory(self.count, devices)
        self.parts: list[BaseSegment] = []
        for device, rows in zip(devices, shares, strict=True):
            if self.are_copies or rows.start < rows.stop:
                own = values if self.are_copies else values[rows, :]
                with call_context(device):
                    self.parts.append(make_segment(own, metric, device, first + rows.start))
        if self.are_copies:
            self.values = self.parts[0].values
        if is_read_only_map(self.values):
            self.file = MappedFile(self.values)

    @property
    def is_joinable(self) -> bool:
        return self.are_copies and self.parts[0].is_joinable

    @property
    def cache(self) -> SegmentCache:  # type: ignore[override]
        """The first part's cache, by which batches are sized."""
        return self.parts[0].cache

    def _with_parts(self, parts: list[BaseSegment]) -> Self:
        view = self._view()
        view.parts = parts
        return view

    def _on_each[R](self, work: Callable[[int], R], count: int, params: SearchParams) -> list[R]:
        """Return work(i) for the first `count` parts, each on its device and in its own thread."""

        def run(number: int) -> R:
            with call_context(self.parts[number].device, settings=params.settings):
                return work(number)

        self.device.wait()  # The other threads have other streams.
        with thread_limit(count):
            return parallel_map(run, range(count))

    def _drawing_for(self, part: BaseSegment, draw: DrawQueries) -> DrawQueries:
        def draw_there(most: int) -> Array:
            with call_context(self.device):
                queries = draw(most)
            return part.device.put(queries)

        return draw_there

    def renumbered(self, first: int) -> Self:
        view = self._with_parts([it.renumbered(it.first - self.first + first) for it in self.parts])
        view.first = first
        return view

    def restrict(self, restricted: Restriction, params: SearchParams) -> BaseSegment | None:
        parts = self._on_each(lambda i: restricted(self.parts[i]), len(self.parts), params)
        left = [part for part in parts if part is not None]
        return self._with_parts(left) if left else None

    def plan_call(self, draw: DrawQueries, params: SearchParams) -> Plan | None:
        params = params._replace(only_counts=False)

        def plan_part(number: int) -> Plan | None:
            part = self.parts[number]
            return part.plan_call(self._drawing_for(part, draw), params)

        first, *others = self._on_each(plan_part, len(self.parts), params)
        if first is None or None in others:
            return None
        if not self.are_copies:
            return first._replace(entries=first.entries + (params.k or 0) * len(self.parts))
        cost = first.option.cost._replace(query=first.option.cost.query / len(self.parts))
        return first._replace(option=first.option._replace(cost=cost))

    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        part = self.parts[0]
        (route,) = self._on_each(
            lambda _: part.explain(self._drawing_for(part, draw), params), 1, params
        )
        names = ", ".join(it.device.name for it in self.parts)
        what = "a copy of the rows" if self.are_copies else "a shard of the rows"
        return f"{route} Each of {names} has {what}."

    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        confirm_deferred()  # Queries that fail their checks must not reach the other threads.
        count = queries.shape[0]
        shares = [slice(0, count)] * len(self.parts)
        if self.are_copies:
            shares = split_evenly(count, -(-count // len(self.parts)))

        def search_part(number: int) -> Neighbors:
            part = self.parts[number]
            rows = shares[number]
            own = part.device.put(queries[rows, :])
            return part.search(own, params.for_queries(part.device, rows))

        answers = self._on_each(search_part, len(shares), params)
        gathered = [Neighbors(*map(self.device.put, found)) for found in answers]
        if self.are_copies:
            params.check_batch(count, max(it.indices.shape[1] for it in gathered), CALL.memory)
            found = stack_queries(self.device, gathered)
        else:
            found = merge_within_memory(self.device, gathered, params)
        self.device.wait()  # The answers' memory belongs to other threads' streams.
        return found


def _shares_by_memory(count: int, devices: Sequence[Device]) -> list[slice]:
    """Split `count` rows among the devices, in proportion to their free memory."""
    free = np.cumulative_sum([it.free_bytes() or 1 for it in devices], include_initial=True)
    edges = np.round(count * (free / free[-1])).astype(int).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def place_segment(
    values: Any, metric: Metric, devices: Sequence[Device], first: int = 0
) -> BaseSegment:
    """Return a segment of these rows on the devices, which may be just one."""
    if len(devices) == 1:
        return make_segment(values, metric, devices[0], first)
    return MultiDeviceSegment(values, metric, devices, first)
