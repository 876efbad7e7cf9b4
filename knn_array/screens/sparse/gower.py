"""The screen of the Gower distance. The sparse scan runs it, on the features that a row has."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.measure import Measure
from ...core.metrics import Metric, resolve_metric
from ...core.rows import Rows
from ...devices.device import HOST, Array
from ...engines import engine_of
from ...engines.host.arguments import RECTANGLE, keys_of
from ...engines.host.kernel import kernel_at
from .. import costs
from ..bounds import FLOAT32
from ..options import Cost, PlanOption, Problem, ScreenInput
from ..screen import Candidates, OwnDistances, ScreenRequest, finds_the_nearest
from .scanning import TILE, QueryParams, SparseTable, horizons_of, scan_by_kernel

KERNELS = frozendict(
    {
        it: kernel_at(
            "screens.sparse.kernels:scan_kernel", f"gower {it}", "screens.sparse.gower:self_test"
        )
        for it in ("float32", "int16")
    }
)
# A number is clipped to this many ranges from its column's centre, which only shortens its gaps.
FARTHEST = 2.0
# In int16, the weights add up to at most this, and so does a gap between two numbers.
LARGEST_INTEGER = 32_000
# Float32 could lose a weight that is below this share of the largest.
LIGHTEST = 2.0**-40
# With more features than this, a tile of queries would not stay in the CPU's cache.
WIDEST = 4096
# A sample of this many rows places the columns' centres, and shows whether int16 is too coarse.
SAMPLE = 128
# Int16 is used only if it rounds a distance by less than this.
COARSEST = 2.0**-8
# It must also leave a typical row fewer than this many others that it cannot tell from copies.
MOST_UNRESOLVED = 32


def _scaled_weights(weights: Array, dtype: str) -> tuple[Array, float]:
    """Return the weights for a scan in `dtype`, and the most that it can add to a distance."""
    weights = weights / weights.max()
    if dtype == "float32":
        return weights, (2 * len(weights) + 16) * FLOAT32
    exact = weights * (LARGEST_INTEGER // max(weights.sum(), 2 * FARTHEST))
    whole = np.floor(exact)
    if not (whole[weights > 0].all()):
        return whole, 1.0
    lost = 1 - (whole[weights > 0] / exact[weights > 0]).min()
    return whole, 1 / whole[weights > 0].min() + lost / (1 - lost) + 16 * FLOAT32


def _build(metric: Metric, source: ScreenInput) -> GowerScreen:
    """Build the screen in int16, unless a sample shows that it needs float32."""
    assert metric.weights is not None
    error = _scaled_weights(metric.weights, "int16")[1]
    sample = source.rows.sample(SAMPLE, source.members)
    distances = Measure(metric, HOST, engine_of(HOST).arithmetic).dense(sample, sample)
    unresolved = np.mean((distances > 0) & (distances < 4 * error)) * len(source.rows)
    dtype = "int16" if error < COARSEST and unresolved < MOST_UNRESOLVED else "float32"
    return GowerScreen(metric, source.rows, source.members, dtype)


class GowerScreen:
    """The references in float32 or int16, scaled so that a feature's term is min(gap, weight).

    Feature j has its coordinate in column 2j of a scan's tables, and a query has its weight in the
    next. A query's missing value has a weight of 0. A reference's is in a column that no query has.
    """

    space = OwnDistances

    def __init__(self, metric: Metric, references: Rows, members: Array | None, dtype: str) -> None:
        assert metric.weights is not None
        assert metric.ranges is not None
        width = references.width
        self.dtype = dtype
        self.weights, self.error = _scaled_weights(metric.weights, dtype)
        # Unequal categories are at least 1 apart, so a range of 1 suits their codes.
        self.ranges = np.where(metric.ranges > 0, metric.ranges, 1.0)
        self.farthest = np.where(metric.ranges > 0, FARTHEST, 2.0**16)
        sample = np.sort(references.sample(SAMPLE, members).read(), axis=0)
        middles = np.count_nonzero(~np.isnan(sample), axis=0, keepdims=True) // 2
        self.centre = np.nan_to_num(np.take_along_axis(sample, middles, axis=0))

        self.ids = (np.arange(len(references)) if members is None else members).astype(np.int32)
        count = len(self.ids)
        data, columns = np.empty((count, width), dtype), np.empty((count, width), np.int32)
        own_columns = np.arange(0, 2 * width, 2, dtype=np.int32)

        def encode(rows: slice) -> None:
            data[rows], is_missing = self._coordinates(references.among(members, rows))
            np.maximum(own_columns, is_missing * np.int32(2 * width), out=columns[rows])

        HOST.map_blocks(encode, count, 8 * width)
        ends = np.arange(count + 1) * width
        self.table = SparseTable(ends, columns.ravel(), data.ravel(), np.zeros(count, np.float32))
        self.nbytes = sum(array.nbytes for array in self.table) + self.ids.nbytes

    def _coordinates(self, rows: Rows) -> tuple[Array, Array]:
        """Return the rows' coordinates, and marks for the missing values among them."""
        points = rows.read() - self.centre
        is_missing = np.isnan(points)
        with np.errstate(over="ignore"):
            points /= self.ranges
        np.fmax(np.fmin(points, self.farthest, out=points), -self.farthest, out=points)
        points *= self.weights
        if self.dtype == "int16":
            points = np.rint(points, out=points).astype(np.int32)
        return points.astype(self.dtype), is_missing

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates:
        count, width = len(queries), queries.width
        points, is_missing = self._coordinates(queries)
        table = SparseTable(
            np.arange(count + 1) * (2 * width),
            np.tile(np.arange(2 * width, dtype=np.int32), count),
            np.stack([points, (self.weights * ~is_missing).astype(self.dtype)], axis=2).ravel(),
            np.full(count, -1.001 * self.error, np.float32),
        )
        margins = np.full(count, 2.01 * self.error)
        limits = np.full(count, math.inf) if request.reach is None else request.reach + 2.0**-20
        keys = keys_of(request.filter, count)
        params = QueryParams(limits, margins, 1 + 2.0**-18, request.k, keys)
        references = self.table, self.ids, 2 * width + 2
        ids = scan_by_kernel(KERNELS[self.dtype], *references, table, params, request.capacity)
        return Candidates(ids, horizons_of(limits))


def self_test(variant: str) -> bool:
    """Return whether the kernel misses no neighbour, among rows with gaps and categories."""
    rng = np.random.default_rng(0)
    values = np.hstack([rng.random((400, 5)), rng.integers(0, 3, (400, 4))])
    rows = Rows(HOST, np.where(rng.random(values.shape) < 0.1, np.nan, values))
    params = {"w": 1 + rng.random(9), "ranges": [1] * 5 + [0] * 4}
    metric = resolve_metric("gower", 2, params, 9)
    distances = Measure(metric, HOST).dense(rows[:70], rows)
    return finds_the_nearest(
        GowerScreen(metric, rows, None, variant.split()[1]), rows[:70], distances
    )


class GowerRates(NamedTuple):
    """The rates of the Gower screen, in nanoseconds."""

    build: float = 200e3
    build_value: float = 6
    call: float = 100e3
    value: float = 1.2  # The kernel scores one value against a whole tile of queries.
    row: float = 10
    query: float = 1000
    neighbour: float = 400


GOWER_RATES = {"default": GowerRates()}


def options(problem: Problem) -> Iterator[PlanOption]:
    """Yield the screen, on a CPU."""
    metric = problem.metric
    can_run = problem.machine.is_cpu and problem.may_use_kernels and problem.width <= WIDEST
    if not can_run or metric.ranges is None or metric.weights is None:
        return
    if metric.weights[metric.weights > 0].min() < LIGHTEST * metric.weights.max():
        return
    rates = problem.rates(GOWER_RATES)
    values = problem.references * problem.width
    scan = (values * rates.value + problem.references * rates.row) / min(problem.queries, TILE)
    query = scan + rates.query + rates.neighbour * problem.k
    refine = costs.refine(problem, True, problem.k + 1)
    yield PlanOption(
        "Gower screen",
        Cost.of(rates.build + values * rates.build_value, rates.call, query + refine),
        kernels=(*problem.exact_kernels, RECTANGLE, *KERNELS.values()),
        build=functools.partial(_build, metric),
        key="gower",
        nbytes=8 * values + 16 * problem.references,
        has_kernels=True,
    )
