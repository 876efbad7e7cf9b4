"""One call's plan for one index, which changes if kernels arrive or fail during the call."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.filters import Filter, Listing
from ..core.rows import scattered
from ..core.selection import Neighbors, Voters
from ..devices.places import HOST, Array
from ..devices.threads import CALL
from ..planning.planner import Plan, Task
from ..screens.protocol import Recall, Request
from .cascade import Cascade
from .index import Index
from .progress import Progress
from .request import Settings, Want

# Putting the rows in order of their keys costs about as much as scanning them for so many queries.
WORTH_LISTING = 16
# Beyond half the working memory, a pairing may take so many bytes for each value of the rows.
PAIRING_VALUE_BYTES = 4
COMPARED_ROWS, FILTERED_ROWS = 8, 64
# With fewer pairs than this through a filter, horizons stay wide, and a pairing meets every row.
PASSING_SHARE = 0.6


def _are_rows(queries: Any, index: Index, rows: slice) -> bool:
    return np.array_equal(queries[rows], index.values[rows])


def _suit_pairing(queries: Any, index: Index, filter: Filter | None) -> bool:
    """As far as a few rows show."""
    on_host = isinstance(queries, np.ndarray) and isinstance(index.values, np.ndarray)
    if not (on_host and _are_rows(queries, index, slice(COMPARED_ROWS))):
        return False
    if filter is None:
        return True
    some = scattered(HOST, min(FILTERED_ROWS, index.count), index.count)
    return bool(filter.of(HOST, some).passes(filter.keys[None, some]).mean() >= PASSING_SHARE)


def task_of(
    index: Index, queries: Any, want: Want, settings: Settings, whole: bool, filter: Filter | None
) -> Task:
    """Unless the index holds the `whole` of the references, merging will take distances."""
    count, (k, radius, as_set), own = queries.shape[0], want.at_most(index.count)[:3], 0
    if not want.has_one_radius:
        radius = float(np.sort(HOST.put(radius), axis=None)[count // 2])
    if count == index.count and k and whole and _suit_pairing(queries, index, filter):
        own = CALL.memory // 2 + int(min(PAIRING_VALUE_BYTES * queries.size, index.allowance))
    return Task(
        index.metric, index.count, index.stored_width, count, k, radius,
        as_set and whole and not filter, settings.algorithm, want.is_shared, index.exact,
        filter is not None, own,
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
        self.recall: Recall | None = None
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

    def pair(self, queries: Any, filter: Filter | None, settings: Settings) -> None:
        """Find the candidates of all the queries now, if the plan is to pair the references."""
        index, offer, same = (
            self.index,
            self.plan.offer,
            functools.partial(_are_rows, queries, self.index),
        )
        if not (offer.pairing and offer.build and all(HOST.map_blocks(same, *queries.shape))):
            return
        screen = index.screen(offer.key, offer.build, self.task.copies)
        request = Request(self.task.k or 0, None, offer.pairing.room, CALL.memory, filter=filter)
        with contextlib.closing(Progress(index.count, settings.progress)) as progress:
            self.recall = offer.pairing.run(
                screen,
                index.rows(),
                request,
                lambda share: progress.advance(int(share * index.count)),
            )

    def search(self, block: Array, want: Want, memory: int) -> Neighbors | Voters:
        want = want.at_most(self.index.count)
        if self.keys is not None:
            filter = (
                Filter(self.keys) if want.filter is None else want.filter._replace(keys=self.keys)
            )
            want = want._replace(filter=filter.on(self.index.place))

        def run() -> Neighbors | Voters:
            cascade = Cascade(self.index, self._current(), want, memory, self.listing, self.recall)
            return cascade.search(block)

        self.engine.refresh()
        return self.engine.guarded(run, self.must_be_tuned)
