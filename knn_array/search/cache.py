"""What a segment builds from its rows on first use, and keeps for later calls."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core.distances import PortableArithmetic
from ..core.duplicates import copy_numbers
from ..core.measure import Measure
from ..core.metrics import Metric, resolve_metric
from ..core.rows import Rows
from ..core.underflow import CHEAP_VALUES
from ..devices.device import Array, device_of, is_sparse
from ..devices.threads import Lock
from ..engines import engine_of
from ..planning.planner import Plan
from ..screens import costs
from ..screens.options import Problem, ScreenInput
from ..screens.profile import Profile, known_space
from ..screens.screen import Screen
from .index import DrawQueries
from .layouts import stored_width

# All of a segment's screens together may keep this many bytes for each value.
BUDGET_PER_VALUE = 6
# They may also keep this many for each row.
BUDGET_PER_ROW = 64
# A sparse entry has a column number too, so it counts as this many values.
VALUES_PER_SPARSE_ENTRY = 3


class PreparedRows(NamedTuple):
    """Rows that are ready to be measured. Under cosine and correlation, some may be zero rows."""

    rows: Rows
    zero: Array | None  # These are the positions of the zero rows, if there are any.
    nonzero: Array | None  # These are the positions of the others. None stands for all.


class SegmentCache:
    """The prepared rows, probes, duplicates, screens and plans of one segment.

    Any thread may use it. No one screen may keep more than `max_screen_bytes`.
    """

    def __init__(self, values: Array, metric: Metric, max_screen_bytes: float = math.inf) -> None:
        self.values = values
        self.metric = metric
        self.max_screen_bytes = max_screen_bytes
        self.device = device_of(values)
        self.engine = engine_of(self.device)
        self.count = values.shape[0]
        self.width = stored_width(values)
        self.metric_kernels = self.engine.exact_kernels(metric.folds, metric.layout)
        values_per_row = self.width * (VALUES_PER_SPARSE_ENTRY if is_sparse(values) else 1)
        row_budget = BUDGET_PER_VALUE * values_per_row + BUDGET_PER_ROW
        self.budget = min(max_screen_bytes, self.count * row_budget)

        self.lock = Lock()
        self.prepared: PreparedRows | None = None
        self.measures: dict[bool, tuple[int, Measure]] = {}
        self.facts: dict[Hashable, Any] = {}  # These are the results of the planner's probes.
        self.copy_numbers: Array | None = None  # Each row has this many equal rows before it.
        self.most_copies = 0
        self.screens: dict[tuple[Hashable, int | None], Screen] = {}  # The oldest comes first.
        self.plans: dict[Hashable, Plan] = {}
        # The plans are dropped when the queries served, duplicates or screens differ from these.
        self.plans_made_at: Hashable = None
        self.queries_served = 0
        self.retried_candidates = 0  # This adds up the capacity of every retried query.

    def measure(self, with_kernels: bool) -> Measure:
        """Return what computes exact distances. Kernels do not change its results."""
        version, measure = self.measures.get(with_kernels, (None, None))
        if measure is None or version != self.engine.version:
            version = self.engine.version
            backend = self.engine.backend(self.metric.layout) if with_kernels else None
            measure = Measure(self.metric, self.device, backend)
            self.device.wait()  # Another thread may use it at once, on another stream.
            self.measures[with_kernels] = version, measure
        return measure

    def prepare_rows(self, with_kernels: bool, keep: bool = True) -> PreparedRows:
        """Return the prepared rows. With `keep`, they are prepared only once."""
        with self.lock:
            if self.prepared is not None:
                return self.prepared
            measure = self.measure(with_kernels)
            most_read = CHEAP_VALUES if isinstance(self.values, np.ndarray) else math.inf
            rows = measure.mark_if_clear(measure.prepare(self.values), most_read)
            prepared = PreparedRows(rows, None, None)
            if rows.is_zero is not None:
                nonzero = self.device.xp.nonzero
                prepared = PreparedRows(rows, nonzero(rows.is_zero)[0], nonzero(~rows.is_zero)[0])
            self.device.wait()
            if keep:
                self.prepared = prepared
            return prepared

    def profile(self, draw: DrawQueries, with_kernels: bool, keep: bool = True) -> Profile:
        """Return a Profile for the planner, with its own copy of the facts known so far."""
        prepared = self.prepared or self.prepare_rows(with_kernels, keep)
        measure = self.measure(with_kernels)
        return Profile(measure, prepared.rows, prepared.nonzero, draw, dict(self.facts))

    def keep_facts(self, profile: Profile) -> None:
        """Keep the results of the profile's probes for later plans."""
        self.device.wait()
        self.facts = profile.facts | self.facts

    def find_duplicates(self, with_kernels: bool) -> None:
        """Find the rows that are equal, so that a screen can hold only the first k of each."""
        with self.lock:
            if self.copy_numbers is not None:
                return
            if with_kernels and self.metric.layout != "sparse":
                self._prefer_hashing_kernel()
            backend = self.engine.arithmetic if with_kernels else PortableArithmetic
            numbers = copy_numbers(self.prepare_rows(with_kernels).rows, backend)
            self.most_copies = int(self.device.xp.max(numbers))
            self.copy_numbers = numbers

    def _prefer_hashing_kernel(self) -> None:
        """Rows are hashed by an inner product, which costs as much as one direct search."""
        metric = resolve_metric("inner_product", 2, None, self.width)
        problem = Problem(metric, self.count, self.width, 1, 1, self.engine.machine())
        saving = costs.direct(problem, False).query - costs.direct(problem, True).query
        self.engine.prefer(self.engine.exact_kernels(metric.folds), saving)

    def copies_to_keep(self, k: int | None) -> int | None:
        """Return k rounded up, as the number of copies of a row that a screen holds.

        None stands for all, and is returned if few copies are known. Pass None for a search in
        which a copy cannot stand in for a row, which is one by radius or with a filter.
        """
        if k is None or self.copy_numbers is None:
            return None
        step = 1 << max(0, k.bit_length() - 3)  # Similar values of k share one screen.
        copies = -(-k // step) * step
        return copies if self.most_copies >= 2 * copies + 16 else None

    def members(self, copies: int | None) -> Array | None:
        """Return the positions of the rows that a screen holds. None stands for all.

        It holds no zero row, and at most `copies` of any other.
        """
        assert self.prepared is not None
        if copies is None or self.copy_numbers is None:
            return self.prepared.nonzero
        keep = self.copy_numbers < copies
        is_zero = self.prepared.rows.is_zero
        return self.device.xp.nonzero(keep if is_zero is None else keep & ~is_zero)[0]

    def screen_input(self, k: int | None) -> ScreenInput:
        """Return what a screen is built from. `k` is as for `copies_to_keep`."""
        assert self.prepared is not None
        members = self.members(self.copies_to_keep(k))
        return ScreenInput(
            known_space(self.facts), self.prepared.rows, members, self.max_screen_bytes
        )

    def screen(
        self, key: Hashable, build: Callable[[ScreenInput], Screen], k: int | None
    ) -> Screen:
        """Return the screen with this key, and build it if need be. Older ones make way for it."""
        full_key = key, self.copies_to_keep(k)
        if (screen := self.screens.get(full_key)) is not None:
            return screen
        with self.lock:
            if (screen := self.screens.get(full_key)) is None:
                screen = build(self.screen_input(k))
                self.device.wait()
                kept = [*self.screens.items(), (full_key, screen)]
                while len(kept) > 1 and sum(it.nbytes for _, it in kept) > self.budget:
                    del kept[0]
                self.screens = dict(kept)
            return screen
