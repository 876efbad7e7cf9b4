"""What each route should cost, in seconds of one core.

The figures were fitted on one AVX2 machine. Only their ratios matter, and only roughly.
"""

from __future__ import annotations

import math
from typing import NamedTuple

NS = 1e-9
# With fewer queries than this, a scan waits for memory instead of arithmetic.
FEW = 8


class Job(NamedTuple):
    references: int
    width: int
    queries: int  # in one call
    k: int  # or the expected number within a radius
    effort: float  # of one term of the metric, where Euclidean is 1


class Cost(NamedTuple):
    build: float
    call: float
    query: float


def _read_once(job: Job, nanoseconds: float) -> float:
    """Each query's share of one pass over the references."""
    return job.references * job.width * nanoseconds * NS / min(job.queries, 64)


def _refine(job: Job, tuned: bool, candidates: float) -> float:
    each = job.width * job.effort * (0.4 if tuned else 3.0) + (40 if tuned else 90)
    return min(candidates, job.references) * each * NS


def direct(job: Job, tuned: bool) -> Cost:
    pair = job.width * job.effort * (0.09 if tuned else 0.9) + 2.0
    selection = 150 + 40 * job.k + 3 * min(job.references, 4096)
    query = (job.references * pair + selection) * NS + _read_once(job, 0.2 if tuned else 2.5)
    return Cost(0.0, 20e-6, query)


def portable(job: Job, tuned: bool) -> Cost:
    scan = job.references * (job.width * 0.024 + 0.6) * NS + _read_once(job, 0.2)
    selection = (600 + job.k * 200 + job.k * min(job.references, 2e5) / 40) * NS
    build = 150e-6 + job.references * (job.width * 2.2 + 40) * NS
    return Cost(build, 200e-6, scan + selection + _refine(job, tuned, job.k + 1))


def byte_scan(job: Job, width: int | None = None, surplus: float = 1.0) -> Cost:
    width, k = width or job.width, job.k * surplus
    scan = job.references * (width * (0.007 + 0.03 / min(job.queries, FEW) ** 2) + 0.2) * NS
    keeping = (500 + 100 * min(k + 6 * math.sqrt(k), job.references)) * NS
    build = 250e-6 + job.references * (width * 0.9 + 60) * NS
    candidates = k if surplus > 1 else 2 * k + 4 + job.width / 16
    return Cost(build, 70e-6, scan + keeping + _refine(job, True, candidates))


def tree_visits(job: Job, leaf: int) -> float:
    """Rows that a query measures if every feature matters: a leaf's cube, grown by the radius."""
    side = leaf ** (1 / job.width) + 1.15 * (job.k + 1) ** (1 / job.width)
    return math.exp(min(job.width * math.log(side), math.log(job.references)))


def tree(job: Job, visits: float) -> Cost:
    walk = visits * (job.width * 0.07 + 0.5) + 150 + 35 * job.k
    build = 400e-6 + job.references * (job.width * 3.0 + 50) * NS
    return Cost(build, 50e-6, walk * NS + _refine(job, True, job.k) / 2)
