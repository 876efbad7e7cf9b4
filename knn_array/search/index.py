"""One block of references on one device, and whatever has been built from it so far."""

import copy
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..core.distances import PortableArithmetic
from ..core.duplicates import copy_numbers
from ..core.folds import fold_named
from ..core.measure import Measure
from ..core.metrics import Metric
from ..core.rows import Rows
from ..core.underflow import CHEAP_VALUES
from ..devices.places import Array, is_sparse, place_of
from ..devices.threads import CALL, Lock
from ..engines import engine_of
from ..planning import planner
from ..planning.planner import History, Plan, Task
from ..screens import costs
from ..screens.offers import Material
from ..screens.profile import Profile
from ..screens.protocol import Screen
from .forms import stored_width

# All of an index's screens together may keep this much for each value, and for each row.
VALUE_BYTES, ROW_BYTES = 6, 64
MOST_PLANS = 64


class Index:
    """Everything is built on first use. `allowance` caps the bytes of any one screen."""

    def __init__(
        self,
        values: Array,
        metric: Metric,
        allowance: float = math.inf,
    ) -> None:
        self.values, self.metric, self.allowance = values, metric, allowance
        self.place, (self.count, self.width) = place_of(values), values.shape
        self.engine, self.lock = engine_of(self.place), Lock()
        self.exact = self.engine.exact_needs(metric.folds, metric.form)
        self.stored_width = stored_width(values)
        self.budget = min(
            allowance,
            self.count
            * (VALUE_BYTES * self.stored_width * (1 + 2 * is_sparse(values)) + ROW_BYTES),
        )
        self.made: dict[Hashable, Any] = {}
        self.facts: dict[Hashable, Any] = {}  # the profile's
        self.screens: dict[tuple[Hashable, int | None], Screen] = {}  # the oldest first
        self.plans: dict[Hashable, tuple[Hashable, Plan]] = {}
        self.served = 0  # queries so far, over which a screen's cost can be spread
        self.wasted = 0  # candidates that retries have had room for

    def _once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.made:
            with self.lock:
                if key not in self.made:
                    made = make()
                    self.place.wait()  # another thread may use it at once, on another stream
                    self.made[key] = made
        result: T = self.made[key]
        return result

    def measure(self, tuned: bool = True) -> Measure:
        """Tuned, it uses whichever kernels are at hand. The bits are the same."""
        backend = self.engine.backend(self.metric.form) if tuned else None
        stamp, measure = self.made.get(("measure", tuned), (None, None))
        if stamp != self.engine.changes:
            stamp, measure = self.engine.changes, Measure(self.metric, self.place, backend)
            self.place.wait()
            self.made["measure", tuned] = stamp, measure
        assert isinstance(measure, Measure)
        return measure

    def rows(self, tuned: bool = True) -> Rows:
        def prepare() -> Rows:
            measure, most = (
                self.measure(tuned),
                CHEAP_VALUES if isinstance(self.values, np.ndarray) else math.inf,
            )
            return measure.cleared(measure.prepare(self.values), most)

        return self.made.get("rows") or self._once("rows", prepare)

    def _marked(self, blank: bool) -> Array | None:
        marks = self.rows().blank
        return (
            None
            if marks is None
            else self._once(blank, lambda: self.place.xp.nonzero(marks == blank)[0])
        )

    def directed(self) -> Array | None:
        return self._marked(blank=False)

    def blanks(self) -> Array | None:
        return self._marked(blank=True)

    def find_copies(self, tuned: bool) -> None:
        backend = self.engine.arithmetic if tuned else PortableArithmetic
        if tuned and "copies" not in self.made and self.metric.form != "sparse":
            hashing = self.engine.exact_needs([fold_named("inner_product")])
            job = costs.Job(self.count, self.width, 1, 1, 1.0, self.engine.machine().family)
            self.engine.prefer(
                hashing, costs.direct(job, False).query - costs.direct(job, True).query
            )
        self._once("copies", lambda: copy_numbers(self.rows(), backend))

    def copies_for(self, k: int | None) -> int | None:
        """How many copies of a row a search must keep, or None if that is no known gain."""
        if k is None or "copies" not in self.made:
            return None
        step = 1 << max(0, k.bit_length() - 3)  # similar values of k use one screen
        copies = -(-k // step) * step
        most = self._once("most copies", lambda: int(self.place.xp.max(self.made["copies"])))
        return copies if most >= 2 * copies + 16 else None

    def members(self, copies: int | None) -> Array | None:
        """The rows that a screen holds: none that is blank, and at most `copies` of any one."""
        if copies is None:
            return self.directed()
        keep, blank = self.made["copies"] < copies, self.rows().blank
        return self.place.xp.nonzero(keep if blank is None else keep & ~blank)[0]

    def material(self, k: int | None) -> Material:
        dense = self.metric.form == "dense"
        space: Any = Profile(self, lambda _: None, self.facts).space if dense else None
        return Material(space, self.rows(), self.members(self.copies_for(k)), self.allowance)

    def screen(self, key: Hashable, build: Callable[[Material], Screen], k: int | None) -> Screen:
        """Older screens give way to a new one, so that all stay within the budget."""
        full = key, self.copies_for(k)
        if (screen := self.screens.get(full)) is None:
            with self.lock:
                if (screen := self.screens.get(full)) is None:
                    screen = build(self.material(k))
                    self.place.wait()
                    kept = [*self.screens.items(), (full, screen)]
                    while len(kept) > 1 and sum(it.nbytes for _, it in kept) > self.budget:
                        del kept[0]
                    self.screens = dict(kept)
        return screen

    def _history(self, k: int | None) -> History:
        copies, distinct = self.copies_for(k), None
        if "copies" in self.made:
            members = self.members(copies)
            distinct = self.count if members is None else members.shape[0]
        built = frozenset(key for key, kept in self.screens if kept == copies)
        return History(self.allowance, self.served, built, distinct)

    def preview(self, task: Task, draw: Callable[[int], Array]) -> Plan:
        """The plan, made on a twin of this index, so that nothing is kept."""
        twin = copy.copy(self)
        twin.made = dict(self.made)
        twin.rows(task.algorithm != "portable")
        profile = Profile(twin, draw, dict(self.facts))
        return planner.plan(task, profile, self.engine.machine(), twin._history(task.copies))

    def ready(self, task: Task, draw: Callable[[int], Array]) -> Plan:
        """The plan, with its kernels loaded and its screen built. Like calls share one."""
        key = task.queries.bit_length(), task[4:], CALL.n_jobs
        stamp, plan = self.plans.get(key, (None, None))
        if plan is None or stamp != self._stamp():
            plan = self._planned(task, Profile(self, draw, self.facts))
            if len(self.plans) >= MOST_PLANS:
                self.plans.clear()
            self.plans[key] = self._stamp(), plan
        if plan.offer.build is not None:
            self.screen(plan.offer.key, plan.offer.build, task.copies)
        return plan

    def _stamp(self) -> Hashable:
        return self.served.bit_length(), self.engine.changes, "copies" in self.made, *self.screens

    def _planned(self, task: Task, profile: Profile) -> Plan:
        machine, history = self.engine.machine(), self._history(task.copies)
        if "rows" not in self.made:  # preparing and probing them is faster with kernels
            situation = planner.situation_of(task, profile, machine, history)
            if situation.exact and not machine.would_obtain(situation.exact, -math.inf):
                needs = situation.choose(planner.by_shape(situation)).needs
                self.engine.obtain(situation.exact if needs else ())
            self.rows(situation.tunable)
        plan = planner.plan(task, profile, machine, history)
        if plan.finds_copies:
            self.find_copies(plan.tuned)
            return self._planned(task, profile)
        self.engine.obtain(plan.offer.needs)
        if plan.offer.build is not None:
            self.screen(plan.offer.key, plan.offer.build, task.copies)
        return plan
