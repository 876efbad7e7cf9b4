"""Two screens of few features that need no kernel: SciPy's k-d tree, and one sorted column.

Both work in float64, so they also tell apart rows that are too close for the compiled tree.
"""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
lazy from scipy.spatial import KDTree

from ...core.rows import Rows
from ...core.selection import ABSENT, renumber
from ...devices.device import HOST, Array
from .. import costs
from ..options import Cost, PlanOption, Problem, ScreenInput
from ..screen import Candidates, ScreenRequest

# A distance between float64 coordinates has at most this relative error.
RELATIVE_ERROR = 2.0**-40
# Rounding the coordinates moves it by at most this share of the query's own size.
COORDINATE_ERROR = 2.0**-49
# Squares that underflow move it by less than this.
UNDERFLOW = 1e-140
# A first attempt takes this many rows beyond k, of which the last sets the horizon.
SPARE_ROWS = 1
# SciPy's tree is offered for at most this many features.
WIDEST = 16
# Each of its leaves has this many rows.
LEAF_ROWS = 16


class UncompiledRates(NamedTuple):
    """The rates of the two screens, in nanoseconds."""

    scipy_import: float = 300e6
    call: float = 100e3
    tree_row: float = 200  # This builds one row into the tree.
    tree_query: float = 600
    visited_row: float = 3
    visited_value: float = 1.2
    neighbour: float = 60
    sorted_row: float = 20
    sorted_query: float = 100


UNCOMPILED_RATES = UncompiledRates()


class _Float64Screen:
    """What the two screens share. `_nearest` finds rows by their float64 coordinates."""

    def __init__(self, source: ScreenInput) -> None:
        self.space = source.space
        self.members = source.members
        rows = source.rows.among(source.members, slice(None))
        self.count = len(rows)
        self._build(self.space.coordinates(rows, as_queries=False))
        self.nbytes = self.count * (8 * self.space.width + 16)

    def _build(self, points: Array) -> None:
        raise NotImplementedError

    def _nearest(self, points: Array, most: int, bounds: Array) -> tuple[Array, Array]:
        """Return about the `most` nearest rows within the bounds, padded with ABSENT.

        The second result is a floor under each query's distance to any other row.
        """
        raise NotImplementedError

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates:
        points = self.space.coordinates(queries, as_queries=True)
        slack = COORDINATE_ERROR * np.abs(points).sum(axis=1) + UNDERFLOW
        bounds = (request.first_horizons(HOST, len(points)) + 2 * slack) * (1 + 4 * RELATIVE_ERROR)
        most = request.k + SPARE_ROWS if request.reach is None else request.capacity
        if request.filter is not None and request.reach is None:
            most = min(2 * most + 8, request.capacity)
        ids, others = self._nearest(points, min(most, self.count), bounds)
        if self.members is not None:
            ids = renumber(HOST, ids, self.members)
        if request.filter is not None:
            ids = np.where(request.filter.passes(ids * (ids != ABSENT)), ids, ABSENT)
        return Candidates(ids, others * (1 - RELATIVE_ERROR) - slack)


class SciPyTreeScreen(_Float64Screen):
    """SciPy's KDTree, which serves wherever the compiled tree is not at hand."""

    def _build(self, points: Array) -> None:
        # Without compact nodes, the tree would be as deep as a row has copies.
        self.tree = KDTree(points, LEAF_ROWS, balanced_tree=False, compact_nodes=True)

    def _nearest(self, points: Array, most: int, bounds: Array) -> tuple[Array, Array]:
        bound = float(bounds.max())
        # Queries in the order of one feature find in the CPU's cache what others have read.
        order = np.argsort(points[:, 0])
        found = self.tree.query(points[order], most, p=self.space.norm, distance_upper_bound=bound)
        distances, ids = (np.empty_like(it, shape=(len(points), most)) for it in found)
        distances[order], ids[order] = (it.reshape(-1, most) for it in found)
        others = (
            np.minimum(distances[:, -1], bound) if most < self.count else np.full(len(ids), bound)
        )
        if bound == math.inf:
            return ids, others
        is_found = ids < self.count
        width = max(1, int(np.count_nonzero(is_found.any(axis=0))))
        return np.where(is_found, ids, ABSENT)[:, :width], others


class SortedScreen(_Float64Screen):
    """The rows of one feature in rising order, where a query's neighbours are one run."""

    def _build(self, points: Array) -> None:
        self.order = np.argsort(points[:, 0])
        self.values = np.concatenate([[-np.inf], points[self.order, 0], [np.inf]])

    def _nearest(self, points: Array, most: int, bounds: Array) -> tuple[Array, Array]:
        own = points[:, 0]
        values = self.values[1:-1]
        order = np.argsort(own)  # Successive searches then read the same cache lines.
        middle = np.empty_like(order)
        middle[order] = values.searchsorted(own[order])
        # Bisection finds the start of the run whose farthest row is the nearest.
        starts, latest = np.maximum(middle - most, 0), np.minimum(middle, self.count - most)
        for _ in range(most.bit_length()):
            tried = (starts + latest) // 2
            is_early = (tried < latest) & (
                own - values[tried] > self.values[tried + most + 1] - own
            )
            starts, latest = (
                np.where(is_early, tried + 1, starts),
                np.where(is_early, latest, tried),
            )
        stops = starts + most
        if bounds.min() < math.inf:
            starts = np.maximum(starts, values.searchsorted(own - bounds))
            stops = np.minimum(stops, values.searchsorted(own + bounds, "right"))
        places = starts[:, None] + np.arange(max(1, (stops - starts).max()))
        ids = np.where(places < stops[:, None], self.order.take(places, mode="clip"), ABSENT)
        return ids, np.minimum(own - self.values[starts], self.values[stops + 1] - own)


def options(problem: Problem) -> Iterator[PlanOption]:
    """Yield the screen that suits the width, with and without kernels for its refine."""
    width = problem.metric.coordinates(problem.width)
    is_allowed = problem.machine.is_cpu and problem.algorithm not in ("portable", "brute")
    if not is_allowed or problem.norm is None or width > WIDEST:
        return
    rates = UNCOMPILED_RATES
    rank = (problem.k + SPARE_ROWS) / problem.passing_share
    build: type[_Float64Screen]
    if width == 1 and not problem.is_filtered:
        name, build = "sorted screen", SortedScreen
        building = problem.references * rates.sorted_row
        query = rates.sorted_query
    else:
        name, build = "SciPy's k-d tree screen", SciPyTreeScreen
        building = problem.references * rates.tree_row
        building += rates.scipy_import * ("scipy.spatial" not in sys.modules)
        visited = costs.rows_visited(problem, LEAF_ROWS)
        query = rates.tree_query + rank * rates.neighbour
        query += visited * (rates.visited_row + width * rates.visited_value)
    for kernels in dict.fromkeys([(), problem.exact_kernels]):
        refine = costs.refine(problem, bool(kernels), rank)
        yield PlanOption(
            name,
            Cost.of(rates.call + building, rates.call, query + refine),
            kernels=kernels,
            build=build,
            key=name,
            nbytes=problem.references * (16 * width + 24),
            most_candidates=4 * problem.k + 16,
            batch=1 << 15,
        )
