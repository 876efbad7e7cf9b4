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
CACHED_VALUES = 1 << 19


class Job(NamedTuple):
    references: int
    width: int
    queries: int  # in one call
    k: int  # or the expected number within a radius
    effort: float  # of one term of the metric, where Euclidean is 1
    as_set: bool = False  # whether the neighbours may come without order or distances


class Glance(NamedTuple):
    """What a few rows show of the data."""

    dimension: float  # as the angles between rows suggest
    byte_twins: float = 0.0  # the share of pairs so close that bytes cannot rank them
    word_twins: float = 0.0  # the same for 16-bit codes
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
    read = 0.17 if job.references * job.width < CACHED_VALUES else 0.3
    each = job.width * job.effort * (read if tuned else 3.0) + (22 if tuned else 90)
    return min(candidates, job.references) * each * NS


def _settling_set(job: Job, surplus: float) -> float:
    """Rounding brings in about as many candidates as it leaves in doubt among the k."""
    doubtful = job.k * min(surplus, 3 * (surplus - 1))
    sorting = 150e-6 / job.queries + (600 + 8 * job.k * surplus) * NS
    return sorting + _refine(job, True, doubtful + min(8, 6 * doubtful))


def settles_set(job: Job, surplus: float) -> bool:
    return job.as_set and _settling_set(job, surplus) < 0.7 * _refine(
        job, True, job.k * surplus + 4
    )


def _finish(job: Job, surplus: float, brackets: bool) -> float:
    if brackets and settles_set(job, surplus):
        return _settling_set(job, surplus)
    return _refine(job, True, job.k * surplus + 4)


def direct(job: Job, tuned: bool) -> Cost:
    pair = job.width * job.effort * (0.09 if tuned else 0.9) + 2.0
    selection = 150 + 40 * job.k + 3 * min(job.references, 4096)
    query = (job.references * pair + selection) * NS + _read_once(job, 0.3 if tuned else 2.5)
    return Cost(0.0, 20e-6, query)


def portable(job: Job, width: int, surplus: float, tuned: bool) -> Cost:
    scan = job.references * (width * (0.024 + 0.2 / min(job.queries, 64)) + 0.6)
    selection = (
        900
        + 3 * width
        + 2 * min(job.references, 1000)
        + job.k * (150 * surplus + min(job.references, 2e5) / 40)
    )
    build = 150e-6 + job.references * (width * 2.0 + 40) * NS
    # NumPy's refine is so dear that too hopeful a surplus costs more than too careful a one.
    refine = _refine(job, tuned, job.k * (surplus if tuned else 6 * surplus - 5) + 1)
    return Cost(build, 300e-6, (scan + selection) * NS + refine)


def float_surplus(job: Job, glance: Glance) -> float:
    return max(1.0, glance.float_twins * job.references / job.k)


def code_surplus(job: Job, glance: Glance, size: int) -> float:
    """Candidates for each neighbour, for codes of `size` bytes. The spread of the distances
    shrinks as the dimension grows, while rounding's share of them does not."""
    normal, share = NormalDist(), min(job.k / job.references, 0.999)
    blur = 0.041 if size == 1 else 2e-5 * math.sqrt(job.width)
    passing = normal.cdf(normal.inv_cdf(share) + blur * math.sqrt(glance.dimension))
    return max(passing, glance.byte_twins if size == 1 else glance.word_twins) / share


def _code_pass(job: Job, row_bytes: int) -> float:
    each = row_bytes * (0.0068 + 0.03 / min(job.queries, FEW) ** 2) + 0.15
    return job.references * each * NS


def code_scan(job: Job, width: int, size: int, surplus: float, brackets: bool) -> Cost:
    candidates = min(job.k * surplus + 1, job.references)
    reviews = 1 + math.log2(max(1, job.references / 1024))
    keeping = 200 * (1 + reviews) + width + 15 * candidates**0.9 * (4 + reviews)
    build = 200e-6 + job.references * (width * (0.35 + 0.15 * size) + 25) * NS
    scan = _code_pass(job, width * size)
    return Cost(build, 120e-6, scan + keeping * NS + _finish(job, surplus, brackets))


def guided(job: Job, plain: Cost, row_bytes: int, share: float, sketched: bool) -> Cost:
    """A scan of codes that visits only a share of the blocks."""
    tests = 1200 + job.references * min(0.12, 0.008 + row_bytes / 1000 * sketched)
    saving = (1 - share) * _code_pass(job, row_bytes)
    cost = plain.plus(Cost(1e-3 + job.references * 100 * NS, 150e-6, tests * NS - saving))
    return cost.plus(projection(job, 15, on_host=True)) if sketched else cost


def share_of_blocks(job: Job) -> float:
    """What a guide visits if every feature matters. Large blocks soon cover all there is."""
    excess = math.exp(0.55 * (_log_visits(job, 512) - math.log(job.references)))
    return excess / (excess + 2.2)


def finding_copies(job: Job) -> float:
    """Much of it runs on one thread, so it counts double."""
    return job.references * (80 + 4 * job.width) * NS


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


def loose_candidates(job: Job, surplus: float) -> Cost:
    """On the host, what it adds to refine in two rounds, since a projection ranks rows poorly."""
    return Cost(0.0, 100e-6, (2500 + 40 * min(job.k * surplus, job.references)) * NS)


def _log_visits(job: Job, leaf: int) -> float:
    """Of the rows in a leaf's cube, grown by the radius."""
    return job.width * math.log(leaf ** (1 / job.width) + 1.15 * (job.k + 1) ** (1 / job.width))


def tree_visits(job: Job, leaf: int) -> float:
    """Rows that a query measures if every feature matters."""
    return math.exp(min(_log_visits(job, leaf), math.log(job.references)))


def tree(job: Job, visits: float) -> Cost:
    walk = visits * (job.width * 0.09 + 0.35) + 200 + job.width + min(20, job.k / 20) * job.k
    build = 400e-6 + job.references * (job.width * 2.0 + 50) * NS
    return Cost(build, 50e-6, walk * NS + _finish(job, 1.0, brackets=True))
