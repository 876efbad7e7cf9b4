"""When the sparse screen suits a job, and what it costs."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.metrics import Metric
from ...core.rows import Rows
from ...devices.device import HOST
from ...engines import engine_of
from ...engines.engine import Kernels
from ...engines.host.arguments import RECTANGLE
from .. import costs
from ..options import Cost, Fallback, PlanOption, Problem, ScreenInput
from ..screen import Screen
from . import gower
from .scanning import TILE
from .screen import SparseScreen, sparse_kernel


class SparseRates(NamedTuple):
    """The rates of building and scanning sparse rows, in nanoseconds."""

    build: float = 500e3
    build_entry: float = 3.5
    fixed_point_build_entry: float = 1.2
    call: float = 200e3
    entry: float = 2.0  # The kernel scores one entry against a whole tile of queries.
    fixed_point_entry: float = 1.2
    row: float = 12
    query: float = 2000
    neighbour: float = 400
    array_product: float = 0.3  # SciPy multiplies one entry by one query.
    array_gap: float = 3.0  # NumPy takes one entry's gap from one query.
    array_floor: float = 8.0  # NumPy finishes the floor of one pair.


SPARSE_RATES = {"default": SparseRates()}
# In int16, each neighbour brings one more candidate for so many entries in a row.
ENTRIES_PER_CANDIDATE = 600
# With this many entries in a row, float32 sums bound nothing.
LONGEST_IN_FLOAT32 = 1 << 14
# The float64 kernel is reckoned to save this many seconds, which compiles it in the background.
FLOAT64_SAVING = 0.1


def _build(
    metric: Metric, dtype: Any, with_kernel: bool, source: ScreenInput, queries: Rows | None = None
) -> Screen:
    if source.rows.values.lengths.max() >= LONGEST_IN_FLOAT32:
        dtype = np.float64
    kernel = sparse_kernel("gaps" if metric.norm == 1 else "products", dtype)
    if with_kernel:  # Float64 is seldom needed, so no plan waits for its kernel.
        engine_of(HOST).prefer((RECTANGLE, kernel), FLOAT64_SAVING)
    is_loaded = with_kernel and kernel.entry is not None
    return SparseScreen(metric, source.rows, source.members, dtype, is_loaded)


def _option(problem: Problem, dtype: Any, with_kernel: bool) -> PlanOption:
    metric = problem.metric
    rates = problem.rates(SPARSE_RATES)
    kind = "gaps" if metric.norm == 1 else "products"
    is_fixed_point = dtype == np.int16
    entries = problem.references * problem.width
    kernels: Kernels = ()
    if with_kernel:
        kernels = *problem.exact_kernels, RECTANGLE, sparse_kernel(kind, dtype)
        entry = rates.fixed_point_entry if is_fixed_point else rates.entry
        scan = (entries * entry + problem.references * rates.row) / min(problem.queries, TILE)
    else:
        entry = rates.array_gap if kind == "gaps" else rates.array_product
        scan = entries * entry + problem.references * rates.array_floor
    per_neighbour = 1 + is_fixed_point * problem.width / ENTRIES_PER_CANDIDATE
    refine = costs.refine(problem, with_kernel, problem.k * per_neighbour + 2)
    build = rates.build + entries * (
        rates.fixed_point_build_entry if is_fixed_point else rates.build_entry
    )
    in_float64 = functools.partial(_build, metric, np.float64, with_kernel)
    return PlanOption(
        "sparse screen in int16" if is_fixed_point else "sparse screen",
        Cost.of(build, rates.call, scan + rates.query + rates.neighbour * problem.k + refine),
        kernels=kernels,
        build=functools.partial(_build, metric, dtype, with_kernel),
        key=("sparse", dtype, with_kernel),
        candidates_per_neighbour=per_neighbour,
        has_kernels=with_kernel,
        fallbacks=(Fallback(("float64", with_kernel), in_float64),),
    )


def options(problem: Problem) -> Iterator[PlanOption]:
    """Yield the Gower screen, or the sparse screen with each kernel that suits, and with none."""
    metric = problem.metric
    yield from gower.options(problem)
    has_bound = metric.norm in (1, 2) and metric.lift != "binary"
    if not (metric.layout == "sparse" and has_bound and problem.is_screenable):
        return
    yield _option(problem, np.float32, with_kernel=False)
    if problem.may_use_kernels:
        for dtype in (np.float32, np.int16) if metric.normalise else (np.float32,):
            yield _option(problem, dtype, with_kernel=True)


def all_kernels() -> Kernels:
    """List the kernels that the sparse screen may need."""
    variants = itertools.product(("products", "gaps"), (np.float32, np.float64))
    fixed_point = sparse_kernel("products", np.int16)
    return (
        RECTANGLE,
        *itertools.starmap(sparse_kernel, variants),
        fixed_point,
        *gower.KERNELS.values(),
    )
