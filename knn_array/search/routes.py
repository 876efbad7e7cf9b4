"""The routes that are open to a job, and what each should cost."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.metrics import Metric
from ..devices.places import Place
from ..kernels.cuda.trust import kernels_on
from ..kernels.protocol import leaf_rows, tree_variant
from ..kernels.spaces import Space, is_faithful, screen_norm
from . import costs
from .costs import Cost, Job
from .gate import exact_needs
from .index import Design, Index
from .request import Want

# Sums of byte products must fit 32 bits, and float32 bounds must stay meaningful.
WIDEST_SCREEN = 1 << 16
# The CPU screens number their padded rows in 31 bits.
MOST_SCREENED_ROWS = 1 << 30
# On a device, pairs times features below which one tile beats a screen's launches.
SMALL_ON_DEVICE = 1 << 16
# The neighbours assumed within a radius, where the job is too small to look.
ASSUMED_WITHIN = 32
CODE_BYTES = {"bytes": 1, "words": 2}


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


def require_tuned(metric: Metric, place: Place) -> None:
    """Raise with the reason if algorithm="tuned" cannot be honoured."""
    reason = None if place.is_host else kernels_on(place).unusable
    if metric.fold is None:
        reason = f"a {metric.name} metric has no kernel"
    if reason is not None:
        raise RuntimeError(f'algorithm="tuned" cannot run: {reason}. Use algorithm="auto".')


class Offers:
    """The planner corrects `job`, `glance` and `norm` as it learns about the data."""

    def __init__(self, index: Index, algorithm: str, want: Want, count: int) -> None:
        self.index, self.algorithm = index, algorithm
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

    def by_shape(self) -> list[Route]:
        job = self.job
        if not self.on_host:
            return self._scans(job.width) or [Route(None, (), costs.direct_on_device(job))]
        routes = [Route(None, (), costs.direct(job, False)), *self._scans(job.width)]
        if self.tunable and self.exact:
            routes.append(Route(None, self.exact, costs.direct(job, True)))
        if self.tree_is_allowed():
            routes.append(self.tree(costs.tree_visits(job, leaf_rows(job.width))))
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

    def tree_is_allowed(self) -> bool:
        fits = self.job.references * (10 * self.job.width + 24) <= self.index.allowance
        return (
            self.on_host
            and self.tunable
            and self.norm is not None
            and self.algorithm != "brute"
            and fits
        )

    def tree(self, visits: float) -> Route:
        assert self.norm is not None
        needs = *self.exact, f"tree:{tree_variant(self.norm, self.job.width)}"
        return Route(Design("tree"), needs, costs.tree(self.job, visits))

    def projected(self, kept: int, surplus: float) -> list[Route]:
        """The scans of that many principal components."""
        routes, extra = [], costs.projection(self.job, kept, self.on_host)
        if self.on_host:
            extra = extra.plus(costs.loose_candidates(self.job, surplus))
        for design, needs, cost, _ in self._scans(kept + 1, surplus):
            assert design is not None
            routes.append(Route(design._replace(components=kept), needs, cost.plus(extra), surplus))
        return routes

    def guided(self, scan: Route, guide: Space, share: float) -> Route:
        """A scan of codes, made to visit only that share of the blocks."""
        design, needs, cost, surplus = scan
        assert design is not None
        row_bytes = CODE_BYTES[design.kind] * (design.components or self.job.width)
        cost = costs.guided(self.job, cost, row_bytes, share, guide is not self.index.space)
        needs = *needs, f"tree:{tree_variant(guide.norm, guide.width)}"
        return Route(design._replace(guided=True), needs, cost, surplus)

    def brackets(self, design: Design | None) -> bool:
        """Whether a screen gives ceilings. Blank rows are outside every screen."""
        if design is None or design.components or self.index.rows.blank is not None:
            return False
        return design.kind == "tree" or (design.kind in CODE_BYTES and self.norm == 2)
