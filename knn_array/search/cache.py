"""What a segment builds from its rows on first use, and keeps for later calls."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core.distances import PortableArithmetic
from ..core.duplicates import copy_numbers
from ..core.filters import RowsByKey
from ..core.measure import Measure
from ..core.metrics import Metric, resolve_metric
from ..core.rows import Rows
from ..core.underflow import CHEAP_VALUES
from ..devices.context import Settings, no_deferred_checks
from ..devices.device import Array, device_of, is_sparse
from ..devices.threads import Lock
from ..engines import engine_of
from ..planning.filters import FilterPlan
from ..planning.planner import Plan
from ..screens import costs
from ..screens.options import NANOSECOND, Problem, ScreenInput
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
# A segment keeps its rows' order by at most this many sets of keys.
MOST_KEY_ORDERS = 8


class PreparedRows(NamedTuple):
    """Rows that are ready to be measured. Under cosine and correlation, some may be zero rows."""

    rows: Rows
    zero: Array | None  # These are the positions of the zero rows, if there are any.
    nonzero: Array | None  # These are the positions of the others. None stands for all.


class Duplicates:
    """What is known of the copies among the rows. Under a filter, copies also have equal `keys`."""

    def __init__(self, keys: Array | None = None) -> None:
        self.keys = keys
        self.numbers: Array | None = None  # Each row has this many copies before it.
        self.most = 0  # This is the largest of those numbers.
        self.retried_candidates = 0  # This adds up the capacity of every retried query.

    def first_copies(self, k: int | None) -> FirstCopies | None:
        """Return the copies that a screen must hold to find k neighbours.

        None stands for all, and is returned if few copies are known, or for a radius search.
        """
        if k is None or self.numbers is None:
            return None
        step = 1 << max(0, k.bit_length() - 3)  # Similar values of k share one screen.
        count = -(-k // step) * step
        return FirstCopies(self, count) if self.most >= 2 * count + 16 else None


class FirstCopies(NamedTuple):
    """The first `count` copies of each row."""

    duplicates: Duplicates
    count: int  # type: ignore[assignment]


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
        # A copy of the rows takes about this many bytes, with a screen of its own.
        itemsize = getattr(values.dtype, "itemsize", 8)
        self.copy_bytes = self.count * (values_per_row * (itemsize + 2) + BUDGET_PER_ROW)

        self.lock = Lock()
        self.prepared: PreparedRows | None = None
        self.measures: dict[bool, tuple[int, Measure]] = {}
        self.facts: dict[Hashable, Any] = {}  # These are the results of the planner's probes.
        self.duplicates = Duplicates()  # These are for searches with no filter.
        # The oldest screen comes first.
        self.screens: dict[tuple[Hashable, FirstCopies | None], Screen] = {}
        self.plans: dict[Hashable, Plan] = {}
        # The plans are dropped when the queries served or the screens differ from these.
        self.plans_made_at: Hashable = None
        self.queries_served = 0
        self.filter_plans: dict[Hashable, FilterPlan] = {}
        self.rows_by_key: list[RowsByKey] = []  # The oldest comes first.
        self.buckets: list[Any] = []  # These are the latest Buckets, with the oldest first.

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

    def find_duplicates(self, duplicates: Duplicates, with_kernels: bool) -> None:
        """Find the rows that are equal, so that a screen can hold only the first k of each."""
        with self.lock:
            if duplicates.numbers is not None:
                return
            if with_kernels and self.metric.layout != "sparse":
                self._prefer_hashing_kernel()
            backend = self.engine.arithmetic if with_kernels else PortableArithmetic
            numbers = copy_numbers(self.prepare_rows(with_kernels).rows, backend, duplicates.keys)
            duplicates.most = int(self.device.xp.max(numbers))
            duplicates.numbers = numbers

    def _prefer_hashing_kernel(self) -> None:
        """Rows are hashed by an inner product, which costs as much as one direct search."""
        metric = resolve_metric("inner_product", 2, None, self.width)
        problem = Problem(metric, self.count, self.width, 1, 1, self.engine.machine())
        saving = costs.direct(problem, False).query - costs.direct(problem, True).query
        self.engine.prefer(self.engine.exact_kernels(metric.folds), saving)

    def for_pairs(self, pairs: int, settings: Settings) -> tuple[Measure, Rows]:
        """Return a Measure and the prepared rows, for a call that measures so many chosen pairs.

        The metric's kernels are loaded first, if those pairs repay that.
        """
        engine = self.engine
        if settings.algorithm == "tuned":
            engine.require_kernels(self.metric)
            engine.load(self.metric_kernels)
        with_kernels = settings.algorithm != "portable" and engine.why_no_kernels is None
        if with_kernels and None in [kernel.entry for kernel in self.metric_kernels]:
            problem = Problem(self.metric, self.count, self.width, 1, 1, engine.machine())
            saving = costs.refine(problem, False, 1) - costs.refine(problem, True, 1)
            engine.prefer(self.metric_kernels, pairs * saving * NANOSECOND)
        if (prepared := self.prepared) is None:
            with no_deferred_checks():
                prepared = self.prepare_rows(with_kernels)
        return self.measure(with_kernels), prepared.rows

    def by_key(self, keys: Array) -> RowsByKey:
        """Return the rows by these NumPy keys. Equal keys get the same object again."""
        for known in self.rows_by_key:
            if np.array_equal(known.keys, keys):
                break
        else:
            known = RowsByKey(keys.copy(), self.device)
        others = [it for it in self.rows_by_key if it is not known]
        self.rows_by_key = [*others, known][-MOST_KEY_ORDERS:]
        return known

    def members(self, copies: FirstCopies | None) -> Array | None:
        """Return the positions of the rows that a screen holds. None stands for all.

        It holds no zero row, and only these `copies` of any other.
        """
        assert self.prepared is not None
        if copies is None:
            return self.prepared.nonzero
        numbers: Array = copies.duplicates.numbers
        keep = numbers < copies.count
        is_zero = self.prepared.rows.is_zero
        return self.device.xp.nonzero(keep if is_zero is None else keep & ~is_zero)[0]

    def screen_input(self, copies: FirstCopies | None) -> ScreenInput:
        """Return what a screen of these copies is built from."""
        assert self.prepared is not None
        space = known_space(self.facts)
        return ScreenInput(space, self.prepared.rows, self.members(copies), self.max_screen_bytes)

    def screen(
        self, key: Hashable, build: Callable[[ScreenInput], Screen], copies: FirstCopies | None
    ) -> Screen:
        """Return the screen with this key, and build it if need be. Older ones make way for it."""
        if (screen := self.screens.get((key, copies))) is not None:
            return screen
        with self.lock:
            if (screen := self.screens.get((key, copies))) is None:
                screen = build(self.screen_input(copies))
                self.device.wait()
                # A screen of the copies under another filter's keys will not be used again.
                current = self.duplicates, copies and copies.duplicates
                kept = [
                    ((older_key, held), it)
                    for (older_key, held), it in self.screens.items()
                    if held is None or held.duplicates in current
                ]
                kept.append(((key, copies), screen))
                while len(kept) > 1 and sum(it.nbytes for _, it in kept) > self.budget:
                    del kept[0]
                self.screens = dict(kept)
            return screen
