"""Chooses a route for a job, from its shape, the data, and the kernels that are ready."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..core.devices import Array, Place
from ..core.metrics import Metric
from ..core.rows import Rows
from ..core.threads import thread_count
from ..kernels.cuda.trust import kernels_on
from ..kernels.protocol import leaf_rows
from ..kernels.spaces import screen_norm
from . import costs, probes
from .costs import Cost, Job
from .gate import GATE
from .index import Index
from .request import Want

# Sums of byte products must fit 32 bits, and float32 bounds must stay meaningful.
WIDEST_SCREEN = 1 << 16
# A probe of the data may cost this share of the job.
PROBE_SHARE = 0.05
# Waking another thread is worth it for a call that takes this many seconds.
WORTH_THREADS = 250e-6
# With fewer queries than this for each thread, threads share out the references instead.
QUERIES_PER_THREAD = 12
# On a device, pairs times features below which one tile beats a screen's launches.
SMALL_ON_DEVICE = 1 << 16

NAMES = {
    None: "direct distances",
    "portable": "portable matrix-product screen",
    "bytes": "byte screen",
    "projected": "byte screen on principal components",
    "tree": "k-d tree screen",
    "tensor": "GPU screen",
}


class Plan(NamedTuple):
    screen: str | None
    tuned: bool  # whether exact distances use a compiled kernel
    room: int  # candidates allowed for each query at the first attempt
    entries: int  # candidates that take up memory for each query
    seconds: float  # of one core for each query, estimated; 0 on a device
    shares: int  # threads that divide the references
    forgone: float  # seconds for each query that a kernel would save, were it loaded
    reason: str

    def describe(self) -> str:
        return f"{NAMES[self.screen]}, {'compiled' if self.tuned else 'Array API'}: {self.reason}"


class Route(NamedTuple):
    screen: str | None
    needs: tuple[str, ...]
    cost: Cost
    surplus: float = 1.0


def exact_needs(metric: Metric) -> tuple[str, ...]:
    """The compiled folds that preparing rows and measuring them take."""
    if metric.fold is None or not metric.fold.compilable:
        return ()
    names = [metric.fold.name]
    if metric.normalise is not None:
        names.append("euclidean")
    if metric.normalise == "mean_and_length" or metric.transform is not None:
        names.append("inner_product")
    return tuple(f"exact:{name}" for name in names)


def effort_of(metric: Metric) -> float:
    if metric.fold is None:
        return 1000.0
    if not metric.fold.compilable:
        return 10.0
    return 1.0 if metric.norm is not None else 3.0


def require_tuned(metric: Metric, place: Place) -> None:
    """Raise with the reason if algorithm="tuned" cannot be honoured."""
    reason = None
    if metric.function is not None or metric.name == "precomputed":
        reason = f"a {metric.name} metric has no kernel"
    elif not place.is_host:
        reason = kernels_on(place).unusable
    if reason is not None:
        raise RuntimeError(f'algorithm="tuned" cannot run: {reason}. Use algorithm="auto".')


def plan_for(
    index: Index, algorithm: str, want: Want, count: int, sample: Callable[[int], Array]
) -> Plan:
    """The plan for `count` queries. `sample(n)` gives up to n of them, on the index's device."""
    key = algorithm, want, count.bit_length()
    era = index.served.bit_length(), len(GATE.loaded)
    made, plan = index.plans.get(key, (None, None))
    if made != era or not index.place.is_host:
        plan = _Planner(index, algorithm, want, count, sample).plan()
        if len(index.plans) > 64:
            index.plans.clear()
        index.plans[key] = (era[0], len(GATE.loaded)), plan
    index.served += count
    GATE.forgone += count * plan.forgone
    assert isinstance(plan, Plan)
    return plan


class _Planner:
    def __init__(
        self, index: Index, algorithm: str, want: Want, count: int, sample: Callable[[int], Array]
    ) -> None:
        self.index, self.algorithm, self.want, self.sample = index, algorithm, want, sample
        self.job = Job(index.count, index.width, count, want.k or 32, effort_of(index.metric))
        self.exact = exact_needs(index.metric)
        self.screenable = (
            index.metric.norm is not None
            and index.width < WIDEST_SCREEN
            and index.count < 2**31 - 2**28
            and not (want.k is None and math.isinf(want.radius))
        )

    def plan(self) -> Plan:
        if self.algorithm == "tuned":
            require_tuned(self.index.metric, self.index.place)
        return self._on_host() if self.index.place.is_host else self._on_device()

    def _room(self, surplus: float = 1.0) -> int:
        return int(4 * self.job.k * surplus) + 256 + self.job.width // 4

    def _on_device(self) -> Plan:
        index, job = self.index, self.job
        small = (
            job.queries * job.references * job.width < SMALL_ON_DEVICE and self.algorithm == "auto"
        )
        tuned = self.algorithm != "portable" and not small and not kernels_on(index.place).unusable
        index.prepare(tuned)
        screen, reason = None, "no screen would pay"
        if (
            self.screenable
            and not small
            and 8 * job.k <= job.references
            and index.space is not None
        ):
            screen = "tensor" if tuned else "portable" if index.space.norm == 2 else None
            reason = "the best for this device and metric"
        return Plan(screen, tuned, self._room(), self._room(), 0.0, 1, 0.0, reason)

    def _seconds(self, route: Route) -> float:
        """This call, and as many queries again as have come so far: more are likely to follow."""
        index, job, cost = self.index, self.job, route.cost
        built = (route.screen, index.copies_for(self.want.k)) in index.built
        calls = 1 + index.served / job.queries
        return (0.0 if built else cost.build) + calls * (cost.call + job.queries * cost.query)

    def _routes(self) -> list[Route]:
        index, job, norm = self.index, self.job, self.index.metric.norm
        routes = [Route(None, (), costs.direct(job, False))]
        tunable = self.algorithm != "portable" and index.metric.fold is not None
        if tunable and self.exact:
            routes.append(Route(None, self.exact, costs.direct(job, True)))
        if not self.screenable or norm is None:
            return routes
        norm = self.norm = screen_norm(norm)
        if norm == 2:
            routes.append(Route("portable", (), costs.portable(job, False)))
        if not tunable:
            return routes
        if norm == 2 and self.exact:
            routes.append(Route("portable", self.exact, costs.portable(job, True)))
        if norm != math.inf and job.references * (job.width + 32) <= index.allowance:
            routes.append(Route("bytes", (*self.exact, f"bytes:{norm}"), costs.byte_scan(job)))
        if self._tree_fits():
            routes.append(self._tree(costs.tree_visits(job, leaf_rows(job.width))))
        return routes

    def _tree_fits(self) -> bool:
        needed = self.job.references * (10 * self.job.width + 24)
        return self.algorithm != "brute" and needed <= self.index.allowance

    def _tree(self, visits: float) -> Route:
        return Route("tree", (*self.exact, f"tree:{self.norm}"), costs.tree(self.job, visits))

    def _choose(self, routes: list[Route]) -> Route:
        """The cheapest route whose kernels are ready, or worth waiting for."""
        routes = sorted(routes, key=self._seconds)
        if self.algorithm == "tuned":  # compiled screens first, however small the job
            routes.sort(
                key=lambda route: route.screen in (None, "portable") and 1 + (not route.needs)
            )
        ready = min(self._this_call(r) for r in routes if GATE.loaded.issuperset(r.needs))
        for route in routes:
            saving = math.inf if self.algorithm == "tuned" else ready - self._this_call(route)
            if GATE.allows(route.needs, saving):
                return route
        raise AssertionError("direct distances need no kernel")

    def _this_call(self, route: Route) -> float:
        return route.cost.call + self.job.queries * route.cost.query

    def _on_host(self) -> Plan:
        index, routes = self.index, self._routes()
        route = self._choose(routes)
        tuned = bool(route.needs)
        index.prepare(tuned)
        if self.screenable and (route.screen is not None or self._seconds(route) > 0.01):
            if index.space is None:
                routes = [r for r in routes if r.screen is None]
            else:
                if self.want.k is None and self.job.queries > 8 * probes.PROBE_QUERIES:
                    self.job = self.job._replace(k=self._expected_within(route))
                    routes = self._routes()
                routes += self._probed_routes(route, tuned)
            route = self._choose(routes)
        if route.screen is not None:
            index.screen(route.screen, index.copies_for(self.want.k))

        job, threads = self.job, 1
        if self._this_call(route) > WORTH_THREADS:
            threads = min(thread_count(), max(1, job.references // 1024))
        shares = threads if job.queries < QUERIES_PER_THREAD * threads else 1
        forgone = (self._this_call(route) - min(map(self._this_call, routes))) / job.queries
        estimates = {
            NAMES[r.screen]: self._seconds(r) for r in sorted(routes, key=self._seconds)[::-1]
        }
        reason = "estimated core-seconds are " + ", ".join(
            f"{s:.2g} for {n}" for n, s in estimates.items()
        )
        if route != min(routes, key=self._seconds):
            reason += (
                "; asked for" if self.algorithm == "tuned" else "; the best is not compiled yet"
            )
        room = self._room(route.surplus)
        lean = self.want.k is not None and route.screen in (None, "tree")
        entries = job.k if lean else room
        return Plan(
            route.screen,
            bool(route.needs),
            room,
            entries,
            route.cost.query,
            shares,
            forgone,
            reason,
        )

    def _probe_queries(self, tuned: bool) -> Rows:
        return self.index.measure(tuned).prepare(self.sample(probes.PROBE_QUERIES))

    def _expected_within(self, route: Route) -> int:
        """About as many neighbours as the radius holds, from a sample of the references."""
        index, tuned = self.index, bool(route.needs)
        sample = index.rows.sample(max(256, min(index.count // 16, 2**18 // index.width)))
        distances = index.measure(tuned).dense(self._probe_queries(tuned), sample)
        return 16 + int((distances <= self.want.radius).mean() * index.count)

    def _probed_routes(self, best: Route, tuned: bool) -> list[Route]:
        """Routes whose cost depends on the data, where the job is long enough to look."""
        index, job, space = self.index, self.job, self.index.space
        assert space is not None
        if self.algorithm == "portable" or job.references < 256:
            return []
        budget, routes = self._seconds(best), []
        hinted = self.algorithm in ("kd_tree", "ball_tree")
        hopeful = self._seconds(self._tree(job.references / 100)) < 0.8 * budget
        if (
            self._tree_fits()
            and job.width > 4
            and hopeful
            and (hinted or budget * PROBE_SHARE > 1e-3)
        ):
            queries = self._probe_queries(tuned)
            if hinted or index.once(
                "plausible", lambda: probes.tree_is_plausible(index, space, queries)
            ):
                if GATE.allows(self._tree(0).needs, self._this_call(best) * 0.8):
                    key = "tree share", job.k.bit_length()
                    share = index.once(key, lambda: probes.tree_share(index, space, queries, job.k))
                    routes.append(self._tree(share * job.references + 4 * job.k))
        return routes
