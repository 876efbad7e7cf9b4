"""Chooses a route for a job, from its shape, the data, and the kernels that are ready."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..core.rows import Rows
from ..devices.places import Array
from ..devices.threads import thread_count
from ..kernels.protocol import tree_room
from . import costs, probes
from .components import MOST_COMPONENTS
from .gate import GATE
from .index import SKETCHED_WIDTH, Design, Index
from .request import Want
from .routes import ASSUMED_WITHIN, CODE_BYTES, Offers, Route

# A job must be this many times as long as a probe of the data, to be worth one.
PROBE_RATIO = 12
FEWEST_PROBED_ROWS, FEWEST_GUIDED_ROWS = 256, 4096
# With fewer queries than this for each thread, threads share out the references instead.
QUERIES_PER_THREAD = 12
# Above this share of equal pairs, a sample holds enough copies to go by.
REPEATING = 1.5e-4
LISTED = 5  # routes in a description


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


class _Planner(Offers):
    def __init__(
        self, index: Index, algorithm: str, want: Want, count: int, sample: Callable[[int], Array]
    ) -> None:
        super().__init__(index, algorithm, want, count)
        self.want, self.sample = want, sample

    def plan(self) -> Plan:
        index, routes = self.index, self.by_shape()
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
            routes = self.by_shape()
            members = index.members()
            screened = index.count if members is None else members.shape[0]
            if self.norm is not None and long and screened >= FEWEST_PROBED_ROWS:
                routes += self._probed_tree(self._choose(routes))
                routes = self._with_components(routes)
                routes += self._guided(routes)
            route = self._choose(routes)
            if long and route.screen is not None and self._swamped_by_copies():
                routes = self._without_copies(routes)
                route = self._choose(routes)
        if route.screen is not None:
            index.screen(route.screen, index.copies_for(self.want.k))

        job, threads = self.job, 1
        if self.on_host and self._this_call(route) > costs.WORTH_THREADS and index.metric.fold:
            threads = min(thread_count(), max(1, job.references // 1024))
        loose = route.screen and route.screen.components  # its candidates have a long tail
        room = (
            int(min(job.k * (2 + (6 if loose else 2.5) * route.surplus), 2 * job.references)) + 128
        )
        entries = (
            {None: job.k, "tree": tree_room(job.k)}.get(route.kind, room) if self.want.k else room
        )
        return Plan(
            route,
            tuned=bool(route.needs) if self.on_host else self.tunable,
            room=room,
            entries=entries,
            shares=threads if job.queries < QUERIES_PER_THREAD * threads else 1,
            as_set=costs.settles_set(job, route.surplus) and self.brackets(route.screen),
            repeats=long and self.on_host and self._queries_repeat(),
            forgone=self.on_host
            * (self._this_call(route) - min(map(self._this_call, routes)))
            / job.queries,
            estimates=[(self._seconds(r), r) for r in sorted(routes, key=self._seconds)],
        )

    def _queries_repeat(self) -> bool:
        if self.job.queries < 4 * probes.REPEAT_ROWS:
            return False
        return probes.equal_share(self.sample(probes.REPEAT_ROWS)) > REPEATING

    def _swamped_by_copies(self) -> bool:
        """Whether a typical row has so many copies that a first attempt could not hold them."""
        index, k = self.index, self.want.k
        if k is None or not self.on_host or "copy numbers" in index.built:
            return False
        share = index.once(
            "equal", lambda: probes.equal_share(index.rows.sample(probes.REPEAT_ROWS).values)
        )
        return share > REPEATING and share * index.count > 2 * tree_room(k) + 128

    def _without_copies(self, routes: list[Route]) -> list[Route]:
        """Find the copies before any screen is built, unless a direct search costs less."""
        direct = [route for route in routes if route.screen is None]
        if self._seconds(self._choose(direct)) < costs.finding_copies(self.job):
            return direct
        self.index.find_copies(self.tuned)
        members = self.index.members(self.index.copies_for(self.want.k))
        if members is None or 2 * len(members) > self.index.count:
            return routes
        self.job = self.job._replace(references=len(members))
        return direct + [route for route in self.by_shape() if route.screen is not None]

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

    @functools.cached_property
    def _queries(self) -> Rows:
        return self.index.measure(self.tuned).prepare(self.sample(probes.PROBE_QUERIES))

    def _probed_tree(self, best: Route) -> list[Route]:
        """A tree may prune far better than the number of features suggests."""
        index, job, ideal = self.index, self.job, self.tree(self.job.references / 100)
        if not self.tree_is_allowed() or self._seconds(ideal) > 0.8 * self._seconds(best):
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
        return [self.tree(share * job.references + 4 * job.k)]

    def _worth_projecting(self, routes: list[Route], kept: int, margin: float) -> bool:
        cost = costs.projection(self.job, kept, self.on_host).build
        limited = self.index.allowance < math.inf
        return not limited and margin * cost < self._seconds(self._choose(routes))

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
        return [self.guided(scan, space, share) for scan in scans]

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
            else:
                routes = routes + self.projected(kept, surplus)
        return routes
