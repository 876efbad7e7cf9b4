"""Chooses a route for a job, from its shape, the data, and the kernels that are ready."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..core.devices import Array, Place
from ..core.metrics import Metric
from ..core.rows import Rows
from ..core.threads import thread_count
from ..kernels.cuda.trust import kernels_on
from ..kernels.protocol import leaf_rows, tree_variant
from ..kernels.spaces import is_faithful, screen_norm
from . import costs, probes
from .components import MOST_COMPONENTS
from .costs import Cost, Job
from .gate import GATE, exact_needs
from .index import SKETCHED_WIDTH, Design, Index
from .request import Want

# Sums of byte products must fit 32 bits, and float32 bounds must stay meaningful.
WIDEST_SCREEN = 1 << 16
# The tree numbers its padded rows in 31 bits.
MOST_SCREENED_ROWS = 1 << 30
# A job must be this many times as long as a probe of the data, to be worth one.
PROBE_RATIO = 12
FEWEST_PROBED_ROWS, FEWEST_GUIDED_ROWS = 256, 4096
# With fewer queries than this for each thread, threads share out the references instead.
QUERIES_PER_THREAD = 12
# On a device, pairs times features below which one tile beats a screen's launches.
SMALL_ON_DEVICE = 1 << 16
LISTED = 5  # routes in a description
CODE_BYTES = {"bytes": 1, "words": 2}
# The neighbours assumed within a radius, where the job is too small to look.
ASSUMED_WITHIN = 32


class Route(NamedTuple):
    screen: Design | None
    needs: tuple[str, ...]  # CPU kernels
    cost: Cost
    surplus: float = 1.0  # candidates for each neighbour

    @property
    def kind(self) -> str | None:
        return self.screen and self.screen.kind

    def __str__(self) -> str:
        return str(self.screen or "direct distances")


class Plan(NamedTuple):
    route: Route
    tuned: bool  # whether exact distances use a compiled kernel
    room: int  # candidates allowed for each query at the first attempt
    entries: int  # candidates that take up memory for each query
    shares: int  # threads that divide the references
    as_set: bool  # whether to measure only the candidates whose membership is in doubt
    repeats: bool  # whether to look for copies among the queries
    forgone: float  # seconds for each query that a kernel would save, were it loaded
    estimates: list[tuple[float, Route]]

    def describe(self) -> str:
        cheapest: dict[str, float] = {}
        for seconds, route in self.estimates:
            cheapest.setdefault(str(route), seconds)
        listed = ", ".join(f"{s:.2g} s for {name}" for name, s in list(cheapest.items())[:LISTED])
        reason = "the cheapest" if self.route == self.estimates[0][1] else "ready or asked for"
        return f"{self.route}, {'compiled' if self.tuned else 'Array API'}: {reason}, of {listed}"


def require_tuned(metric: Metric, place: Place) -> None:
    """Raise with the reason if algorithm="tuned" cannot be honoured."""
    reason = None if place.is_host else kernels_on(place).unusable
    if metric.fold is None:
        reason = f"a {metric.name} metric has no kernel"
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
        metric, self.on_host = index.metric, index.place.is_host
        k, effort = want.k or ASSUMED_WITHIN, costs.effort_of(metric)
        self.job = Job(
            index.count, index.width, count, k, effort, want.as_set and is_faithful(metric)
        )
        self.exact = exact_needs(metric)
        self.glance = index.built.get("glance", costs.Glance(min(index.width, 64)))  # a hope
        self.tunable = algorithm != "portable" and metric.fold is not None
        self.norm = None if metric.norm is None else screen_norm(metric.norm)
        too_large = index.width >= WIDEST_SCREEN or index.count >= MOST_SCREENED_ROWS
        if too_large or math.isinf(want.radius):
            self.norm = None
        if algorithm == "tuned":
            require_tuned(metric, index.place)
        elif not self.on_host:
            small = count * index.count * index.width < SMALL_ON_DEVICE and algorithm != "portable"
            self.tunable = self.tunable and not small and not kernels_on(index.place).unusable
            self.norm = None if small else self.norm

    def plan(self) -> Plan:
        index, routes = self.index, self._routes()
        route = self._choose(routes)
        self.tuned = bool(route.needs) if self.on_host else self.tunable
        index.prepare(self.tuned)
        long = self._seconds(route) > PROBE_RATIO * costs.GLANCE
        if self.norm is not None and (route.screen is not None or long):
            if index.space is None:
                self.norm = None
            elif self.want.k is None and long:
                within = probes.expected_within(index, self.tuned, self._queries, self.want.radius)
                self.job = self.job._replace(k=ASSUMED_WITHIN // 2 + within)
            if self.norm is not None and route.kind in ("portable", *CODE_BYTES) and self.on_host:
                self.glance = index.once("glance", lambda: probes.glance(index))
            routes = self._routes()
            members = index.members()
            screened = index.count if members is None else members.shape[0]
            if self.norm is not None and long and screened >= FEWEST_PROBED_ROWS:
                routes += self._probed_tree(self._choose(routes))
                routes = self._with_components(routes)
                routes += self._guided(routes)
            route = self._choose(routes)
        if route.screen is not None:
            index.screen(route.screen, index.copies_for(self.want.k))

        job, threads = self.job, 1
        if self.on_host and self._this_call(route) > costs.WORTH_THREADS and index.metric.fold:
            threads = min(thread_count(), max(1, job.references // 1024))
        spare = (
            6 if route.screen and route.screen.components else 2.5
        )  # loose spaces have long tails
        room = int(min(job.k * (2 + spare * route.surplus), 2 * job.references)) + 128
        lean = self.want.k is not None and route.kind in (None, "tree")
        return Plan(
            route,
            tuned=bool(route.needs) if self.on_host else self.tunable,
            room=room,
            entries=job.k + 4 if lean else room,
            shares=threads if job.queries < QUERIES_PER_THREAD * threads else 1,
            as_set=costs.settles_set(job, route.surplus) and self._brackets(route.screen),
            repeats=long and self.on_host and self._queries_repeat(),
            forgone=self.on_host
            * (self._this_call(route) - min(map(self._this_call, routes)))
            / job.queries,
            estimates=[(self._seconds(r), r) for r in sorted(routes, key=self._seconds)],
        )

    def _brackets(self, design: Design | None) -> bool:
        """Whether a screen gives ceilings. Blank rows are outside every screen."""
        if design is None or design.components or self.index.rows.blank is not None:
            return False
        return design.kind == "tree" or (design.kind in CODE_BYTES and self.norm == 2)

    def _queries_repeat(self) -> bool:
        if self.job.queries < 4 * probes.REPEAT_QUERIES:
            return False
        return probes.has_repeats(self.sample(probes.REPEAT_QUERIES))

    def _this_call(self, route: Route) -> float:
        return route.cost.call + self.job.queries * route.cost.query

    def _seconds(self, route: Route) -> float:
        """This call, and as many queries again as have come so far: more are likely to follow."""
        index = self.index
        built = (route.screen, index.copies_for(self.want.k)) in index.built
        calls = 1 + index.served / self.job.queries
        return (0.0 if built else route.cost.build) + calls * self._this_call(route)

    def _choose(self, routes: list[Route]) -> Route:
        """The cheapest route whose kernels are ready, or worth waiting for."""
        routes = sorted(routes, key=self._seconds)
        if self.algorithm == "tuned":  # kernels, however small the job
            routes.sort(key=lambda route: (route.kind in (None, "portable"), not route.needs))
        ready = min(self._this_call(r) for r in routes if GATE.loaded.issuperset(r.needs))

        def saving(route: Route) -> float:
            return math.inf if self.algorithm == "tuned" else ready - self._this_call(route)

        return next(route for route in routes if GATE.allows(route.needs, saving(route)))

    def _routes(self) -> list[Route]:
        job = self.job
        if not self.on_host:
            return self._scans(job.width) or [Route(None, (), costs.direct_on_device(job))]
        routes = [Route(None, (), costs.direct(job, False)), *self._scans(job.width)]
        if self.tunable and self.exact:
            routes.append(Route(None, self.exact, costs.direct(job, True)))
        if self._tree_is_allowed():
            routes.append(self._tree(costs.tree_visits(job, leaf_rows(job.width))))
        return routes

    def _scans(self, width: int, surplus: float | None = None) -> list[Route]:
        """The screens that look at every row, over `width` coordinates."""
        job, norm, routes = self.job, self.norm, []
        if not self.on_host:
            if norm is not None and (self.tunable or norm == 2) and 8 * job.k <= job.references:
                kind = "tensor" if self.tunable else "portable"
                routes.append(
                    Route(
                        Design(kind),
                        (),
                        costs.scan_on_device(job, width, surplus or 1, self.tunable),
                        surplus or 1,
                    )
                )
            return routes
        if norm == 2:
            spare = surplus or costs.float_surplus(job, self.glance)
            for needs in {(), self.exact if self.tunable else ()}:
                cost = costs.portable(job, width, spare, bool(needs))
                routes.append(Route(Design("portable"), needs, cost, spare))
        for kind, size in CODE_BYTES.items():
            fits = job.references * (width * size + 32) <= self.index.allowance
            if self.tunable and fits and (norm == 2 or (norm, size) == (1, 1)):
                spare = surplus or costs.code_surplus(job, self.glance, size)
                cost = costs.code_scan(job, width, size, spare, norm == 2 and surplus is None)
                routes.append(Route(Design(kind), (*self.exact, f"{kind}:{norm}"), cost, spare))
        return routes

    def _tree_is_allowed(self) -> bool:
        fits = self.job.references * (10 * self.job.width + 24) <= self.index.allowance
        return (
            self.on_host
            and self.tunable
            and self.norm is not None
            and self.algorithm != "brute"
            and fits
        )

    def _tree(self, visits: float) -> Route:
        assert self.norm is not None
        needs = *self.exact, f"tree:{tree_variant(self.norm, self.job.width)}"
        return Route(Design("tree"), needs, costs.tree(self.job, visits))

    @functools.cached_property
    def _queries(self) -> Rows:
        return self.index.measure(self.tuned).prepare(self.sample(probes.PROBE_QUERIES))

    def _probed_tree(self, best: Route) -> list[Route]:
        """A tree may prune far better than the number of features suggests."""
        index, job, ideal = self.index, self.job, self._tree(self.job.references / 100)
        if not self._tree_is_allowed() or self._seconds(ideal) > 0.8 * self._seconds(best):
            return []
        hinted = self.algorithm in ("kd_tree", "ball_tree")
        if not (
            hinted
            or index.once("plausible", lambda: probes.tree_is_plausible(index, self._queries))
        ):
            return []
        if not GATE.allows(ideal.needs, self._this_call(best) - self._this_call(ideal)):
            return []
        key = "tree share", job.k.bit_length()
        share = index.once(key, lambda: probes.tree_share(index, self._queries, job.k))
        return [self._tree(share * job.references + 4 * job.k)]

    def _worth_projecting(self, routes: list[Route], kept: int, margin: float) -> bool:
        cost = costs.projection(self.job, kept, self.on_host).build
        return self.index.allowance == math.inf and margin * cost < self._seconds(
            self._choose(routes)
        )

    def _guided(self, routes: list[Route]) -> list[Route]:
        """The scans of codes among these routes, made to skip far blocks, where that could pay."""
        index, job, sketched = self.index, self.job, self.job.width >= SKETCHED_WIDTH
        scans = [route for route in routes if route.kind in CODE_BYTES]
        unwanted = self.algorithm == "brute" or index.allowance < math.inf
        if unwanted or not scans or job.references < FEWEST_GUIDED_ROWS:
            return []
        if not sketched:
            assert index.space is not None
            space, share = index.space, costs.share_of_blocks(job)
        elif self._worth_projecting(routes, 0, 3) and (
            found := index.sketch(lambda: self._queries)
        ):
            space, probe = found, (index, self.tuned, self._queries, found, job.k)
            share = index.once(("share", job.k), lambda: probes.sketch_share(*probe))
        else:
            return []
        guided, tree = [], f"tree:{tree_variant(space.norm, space.width)}"
        for design, needs, cost, surplus in scans:
            assert design is not None
            row_bytes = CODE_BYTES[design.kind] * (design.components or job.width)
            cost = costs.guided(job, cost, row_bytes, share, sketched)
            guided.append(Route(design._replace(guided=True), (*needs, tree), cost, surplus))
        return guided

    def _with_components(self, routes: list[Route]) -> list[Route]:
        """Add the routes that use principal components, where finding them could pay."""
        index, job = self.index, self.job
        if self.norm != 2 or job.width < 32:
            return routes
        if not self._worth_projecting(routes + self._guided(routes), job.width // 8, 5):
            return routes
        many = index.components(MOST_COMPONENTS, lambda: self._queries)
        for kept, surplus in index.once(("choices", job.k), lambda: many.predict(job.k)):
            if kept is None:  # what rounding to bytes costs on this data
                cost = costs.code_scan(job, job.width, 1, surplus, brackets=True)
                routes = [
                    r._replace(cost=cost, surplus=surplus)
                    if r.screen == Design("bytes") and surplus > r.surplus
                    else r
                    for r in routes
                ]
                continue
            extra = costs.projection(job, kept, self.on_host)
            for design, needs, cost, _ in self._scans(kept + 1, surplus):
                assert design is not None
                routes.append(
                    Route(design._replace(components=kept), needs, cost.plus(extra), surplus)
                )
        return routes
