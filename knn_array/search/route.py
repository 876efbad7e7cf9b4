"""One call's plan for one index, which changes if kernels arrive or fail during the call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.filters import Filter, Listing
from ..core.selection import Neighbors
from ..devices.places import HOST, Array
from ..devices.threads import CALL
from ..planning.planner import Plan, Task
from .cascade import Cascade
from .index import Index
from .request import Settings, Want

# Putting the rows in order of their keys costs about as much as scanning them for so many queries.
WORTH_LISTING = 16


def task_of(
    index: Index, queries: Any, want: Want, settings: Settings, filter: Filter | None
) -> Task:
    count, (k, radius) = queries.shape[0], want.at_most(index.count)[:2]
    if not want.has_one_radius:
        radius = float(np.sort(HOST.put(radius), axis=None)[count // 2])
    return Task(
        index.metric, index.count, index.stored_width, count, k, radius,
        settings.algorithm, want.is_shared, index.exact,
        filter is not None,
    )  # fmt: skip


class Route:
    def __init__(
        self, index: Index, task: Task, draw: Callable[[int], Array], filter: Filter | None = None
    ) -> None:
        self.keys = None if filter is None else index.place.put(filter.keys)
        lists = filter is not None and filter.lows is not None and task.metric.fold is not None
        self.listing = (
            Listing(index.place, self.keys) if lists and task.queries >= WORTH_LISTING else None
        )
        self.index, self.task, self.draw, self.engine = index, task, draw, index.engine
        self.changes, self.must_be_tuned = -1, task.algorithm == "tuned"
        self.engine.guarded(self._current, self.must_be_tuned)
        index.served += task.queries
        if self.plan.wish is not None:
            self.engine.wish_for(*self.plan.wish)

    def _current(self) -> Plan:
        if self.changes != self.engine.changes:
            if self.must_be_tuned:
                self.engine.require_tuned(self.task.metric)
            assumptions, CALL.assumptions = CALL.assumptions, None  # plans are kept
            try:
                self.plan: Plan = self.index.ready(self.task, self.draw)
            finally:
                CALL.assumptions = assumptions
            self.changes = self.engine.changes
        return self.plan

    def search(self, block: Array, want: Want, memory: int) -> Neighbors:
        want = want.at_most(self.index.count)
        if self.keys is not None:
            filter = (
                Filter(self.keys) if want.filter is None else want.filter._replace(keys=self.keys)
            )
            want = want._replace(filter=filter.on(self.index.place))

        def run() -> Neighbors:
            cascade = Cascade(self.index, self._current(), want, memory, self.listing)
            return cascade.search(block)

        self.engine.refresh()
        return self.engine.guarded(run, self.must_be_tuned)
