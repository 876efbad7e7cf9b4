"""One call's plan for one index, which changes if kernels arrive or fail during the call."""

from __future__ import annotations

from collections.abc import Callable

from ..core.selection import Neighbors, Voters
from ..devices.places import Array
from ..devices.threads import CALL
from ..planning.planner import Plan, Task
from .cascade import Cascade
from .index import Index
from .request import Want


class Route:
    def __init__(self, index: Index, task: Task, draw: Callable[[int], Array]) -> None:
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

    def search(self, block: Array, want: Want, memory: int) -> Neighbors | Voters:
        def run() -> Neighbors | Voters:
            return Cascade(
                self.index, self._current(), want.at_most(self.index.count), memory
            ).search(block)

        self.engine.refresh()
        return self.engine.guarded(run, self.must_be_tuned)
