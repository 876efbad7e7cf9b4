"""What each route should cost, in seconds of one core.

The figures were fitted on one AVX2 machine. Only their ratios matter, and only roughly.
"""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import NamedTuple

from ..core.metrics import Metric

NS = 1e-9
# Waking another thread is worth it for a call that takes this long.
WORTH_THREADS = 250e-6
# A first look at a sample of the data.
GLANCE = 1e-3
# With fewer queries than this, a scan waits for memory instead of arithmetic.
FEW = 8


class Job(NamedTuple):
    references: int
    width: int
    queries: int  # in one call
    k: int  # or the expected number within a radius
    effort: float  # of one term of the metric, where Euclidean is 1


class Glance(NamedTuple):
    """What a few rows show of the data."""

    dimension: float  # as the angles between rows suggest
    byte_twins: float = 0.0  # the share of pairs so close that bytes cannot rank them
    float_twins: float = 0.0  # the same for float32 products


class Cost(NamedTuple):
    build: float
    call: float
    query: float

    def plus(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))


def effort_of(metric: Metric) -> float:
    if metric.fold is None:
        return 1000.0
    if not metric.fold.compilable:
        return 10.0
    return 1.0 if metric.norm is not None else 3.0


def _read_once(job: Job, nanoseconds: float) -> float:
    """Each query's share of one pass over the references."""
    return job.references * job.width * nanoseconds * NS / min(job.queries, 64)


def _refine(job: Job, tuned: bool, candidates: float) -> float:
    each = job.width * job.effort * (0.3 if tuned else 3.0) + (30 if tuned else 90)
    return min(candidates, job.references) * each * NS


def direct(job: Job, tuned: bool) -> Cost:
    pair = job.width * job.effort * (0.09 if tuned else 0.9) + 2.0
    selection = 150 + 40 * job.k + 3 * min(job.references, 4096)
    query = (job.references * pair + selection) * NS + _read_once(job, 0.3 if tuned else 2.5)
    return Cost(0.0, 20e-6, query)


def portable(job: Job, width: int, surplus: float, tuned: bool) -> Cost:
    scan = job.references * (width * (0.024 + 0.2 / min(job.queries, 64)) + 0.6)
    selection = (
        500
        + 3 * width
        + min(job.references, 1000)
        + job.k * (150 * surplus + min(job.references, 2e5) / 40)
    )
    build = 150e-6 + job.references * (width * 1.2 + 40) * NS
    # NumPy's refine is so dear that too hopeful a surplus costs more than too careful a one.
    refine = _refine(job, tuned, job.k * (surplus if tuned else 6 * surplus - 5) + 1)
    return Cost(build, 300e-6, (scan + selection) * NS + refine)


def float_surplus(job: Job, glance: Glance) -> float:
    return max(1.0, glance.float_twins * job.references / job.k)


def byte_surplus(job: Job, glance: Glance) -> float:
    """Candidates for each neighbour, for distances whose spread shrinks as the dimension grows."""
    normal, share = NormalDist(), min(job.k / job.references, 0.999)
    passing = normal.cdf(normal.inv_cdf(share) + 0.041 * math.sqrt(glance.dimension))
    return max(passing, glance.byte_twins) / share


def _byte_pass(job: Job, width: int) -> float:
    return job.references * (width * (0.007 + 0.03 / min(job.queries, FEW) ** 2) + 0.17) * NS


def byte_scan(job: Job, width: int, surplus: float) -> Cost:
    candidates = min(job.k * surplus + 4, job.references)
    keeping = 300 + 2.5 * width + 70 * min(candidates + 12 * math.sqrt(candidates), job.references)
    build = 250e-6 + job.references * (width * 1.2 + 50) * NS
    return Cost(
        build, 120e-6, _byte_pass(job, width) + keeping * NS + _refine(job, True, candidates)
    )


def guided(job: Job, plain: Cost, width: int, share: float) -> Cost:
    """A byte scan that visits only a share of the blocks."""
    skipped = Cost(
        1e-3 + job.references * 120 * NS, 150e-6, 3e-6 - (1 - share) * 0.93 * _byte_pass(job, width)
    )
    return plain.plus(projection(job, 7, on_host=True)).plus(skipped)


def direct_on_device(job: Job) -> Cost:
    return Cost(0.0, 1e-3, job.references * (job.width + 100) * 1e-12)


def scan_on_device(job: Job, width: int, surplus: float, tuned: bool) -> Cost:
    """From data-sheet rates, in seconds of the device. None of it is measured."""
    scan = job.references * (width + 64) * (4e-15 if tuned else 5e-14)
    opening = job.k * surplus * (128 * width * 1e-12 + job.width * (1e-11 if tuned else 1e-10))
    return Cost(job.references * width * 5e-11, 2e-3, scan + opening)


def projection(job: Job, kept: int, on_host: bool) -> Cost:
    """What it adds to a scan, to find principal components and put rows on them."""
    row = job.width * ((kept * 0.025 + 1.2) * NS if on_host else kept * 1e-12 + 5e-11)
    return Cost(
        2e-3 + job.width * min(8 * kept, 768) * 4e-8 + job.references * row, 200e-6, 3 * row
    )


def tree_visits(job: Job, leaf: int) -> float:
    """Rows that a query measures if every feature matters: a leaf's cube, grown by the radius."""
    side = leaf ** (1 / job.width) + 1.15 * (job.k + 1) ** (1 / job.width)
    return math.exp(min(job.width * math.log(side), math.log(job.references)))


def tree(job: Job, visits: float) -> Cost:
    walk = visits * (job.width * 0.07 + 0.5) + 150 + 35 * job.k
    build = 400e-6 + job.references * (job.width * 3.0 + 50) * NS
    return Cost(build, 50e-6, walk * NS + _refine(job, True, job.k) / 2)
