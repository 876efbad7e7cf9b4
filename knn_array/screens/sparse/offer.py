"""When the sparse screen suits a job, and what it costs."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.metrics import Metric
from ...core.rows import Rows
from ...devices.places import HOST
from ...engines import engine_of
from ...engines.engine import Needs
from ...engines.host.buffers import RECTANGLE
from ...engines.host.engine import WORTH_COMPILING
from ...engines.host.kernel import Kernel, kernel_at
from .. import costs
from ..costs import Cost
from ..offers import Fallback, Material, Offer, Situation
from ..protocol import Screen
from .kernels.layout import TILE
lazy from .screen import SparseScreen


class Rates(NamedTuple):
    build: float = 500e3
    build_row: float = 100
    build_entry: float = 12
    call: float = 200e3
    entry: float = 2.0  # for a whole tile of queries
    row: float = 4.0
    query: float = 2000
    neighbour: float = 400
    # Without a kernel, for each query: an entry in a product, or in a sum of gaps, and a floor.
    array_product: float = 0.3
    array_gap: float = 3.0
    array_floor: float = 8.0


RATES = {"default": Rates()}
# With so many entries in a row, float32 sums bound nothing.
LONGEST_IN_FLOAT32 = 1 << 14


def scan_kernel(kind: str, dtype: Any) -> Kernel:
    variant = f"{kind} {np.dtype(dtype).name}"
    return kernel_at(
        "screens.sparse.kernels.scanning:scan_kernel", variant, "screens.sparse.screen:trial"
    )


def _build(
    metric: Metric, dtype: Any, compiled: bool, material: Material, queries: Rows | None = None
) -> Screen:
    dtype = dtype if material.rows.values.lengths.max() < LONGEST_IN_FLOAT32 else np.float64
    kernel = scan_kernel("gaps" if metric.norm == 1 else "products", dtype)
    if compiled and kernel.entry is None:  # float64 is seldom needed, so no route waits for it
        engine_of(HOST).prefer((RECTANGLE, kernel), WORTH_COMPILING)
    return SparseScreen(
        metric, material.rows, material.members, dtype, compiled and kernel.entry is not None
    )


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    job, metric, rates = situation.job, situation.metric, situation.job.rates(RATES)
    if (
        metric.form != "sparse"
        or metric.norm not in (1, 2)
        or metric.lift == "binary"
        or not situation.profile.screened
    ):
        return
    kind, entries = "gaps" if metric.norm == 1 else "products", job.references * job.width
    by_kernel = (entries * rates.entry + job.references * rates.row) / min(job.queries, TILE)
    by_arrays = (
        entries * (rates.array_gap if kind == "gaps" else rates.array_product)
        + job.references * rates.array_floor
    )
    build = rates.build + job.references * rates.build_row + entries * rates.build_entry
    for compiled in (False, True)[: 1 + situation.tunable]:
        query = rates.query + rates.neighbour * job.k + costs.refine(job, compiled, job.k + 2)
        yield Offer(
            "sparse screen",
            Cost.of(build, rates.call, query + (by_kernel if compiled else by_arrays)),
            (*situation.exact, RECTANGLE, scan_kernel(kind, np.float32)) if compiled else (),
            functools.partial(_build, metric, np.float32, compiled),
            ("sparse", compiled),
            has_kernels=compiled,
            fallbacks=(
                Fallback(
                    ("float64", compiled), functools.partial(_build, metric, np.float64, compiled)
                ),
            ),
        )


def kernels() -> Needs:
    variants = itertools.product(("products", "gaps"), (np.float32, np.float64))
    return RECTANGLE, *itertools.starmap(scan_kernel, variants)
