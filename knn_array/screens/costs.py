"""The costs that all routes share. Rates are in nanoseconds of one core, or of a whole GPU.

A cost is linear in each rate, so that `python -m benchmarks.rates` can fit them. Only their
ratios matter, and only roughly.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

NS = 1e-9
# Queries that share one read of the references, at most.
SHARING = 64
# With this many queries, a scan no longer waits for memory.
FEW = 8
# References with fewer values stay in a CPU's cache.
CACHED_VALUES = 1 << 19


class Job(NamedTuple):
    references: int
    width: int
    queries: int  # in one call
    k: int  # or the number expected within a radius
    effort: float  # of one term of the metric, where Euclidean is 1
    family: str  # of the machine, or the form of rows that are not dense

    def rates[R](self, table: Mapping[str, R]) -> R:
        return table.get(self.family, table["default"])


class Cost(NamedTuple):
    """In seconds."""

    build: float
    call: float
    query: float

    @classmethod
    def of(cls, build: float, call: float, query: float) -> Cost:
        """From nanoseconds."""
        return cls(build * NS, call * NS, query * NS)

    def plus(self, other: Cost) -> Cost:
        return Cost(self.build + other.build, self.call + other.call, self.query + other.query)


class Measuring(NamedTuple):
    """Exact distances, by a kernel or in the Array API."""

    call: float
    term: float  # in a tile of pairs
    pair: float  # to store one and select from it
    read: float  # a value of the references, for a tile of queries
    query: float
    neighbour: float  # to keep and order
    first_pair: float  # more for each of the first rows, before there is a k-th distance
    chosen_term: float  # of a candidate, whose row must be fetched
    cached_term: float  # the same where the references are in the cache
    chosen_pair: float


class Copies(NamedTuple):
    """Finding copies. Much of it runs on one thread, so it counts double."""

    row: float = 80
    value: float = 4


COMPILED = {
    "default": Measuring(20e3, 0.09, 2.0, 0.3, 150, 40, 3, 0.3, 0.17, 22),
    "avx512": Measuring(26e3, 0.041, 0.91, 0.15, 18, 35, 0.35, 0.088, 0.079, 15),
    "cuda": Measuring(300e3, 5e-4, 0.03, 1.5e-3, 0, 0, 0, 2e-3, 2e-3, 0.2),  # from data sheets
    "sparse": Measuring(20e3, 3.0, 8, 0, 150, 40, 3, 3.5, 3.5, 40),  # for each entry of a row
}
PORTABLE = {
    "sparse": Measuring(150e3, 70, 60, 0, 150, 40, 3, 70, 70, 60),
    "bits": Measuring(100e3, 0.2, 8, 6, 150, 40, 3, 0.5, 0.5, 40),  # for each byte
    "default": Measuring(20e3, 0.9, 2.0, 2.5, 150, 40, 3, 3.0, 3.0, 90),
    "avx512": Measuring(29e3, 0.58, 1.1, 3.1, 91, 61, 2.1, 1.9, 1.3, 24),
    "cuda": Measuring(1e6, 1e-3, 0.1, 0, 0, 0, 0, 0.1, 0.1, 0),
}
COPIES = {"default": Copies(), "avx512": Copies(38, 1.9)}
FIRST_ROWS = 4096
# A screen passes this many candidates beyond its share.
EXTRA_CANDIDATES = 4


def direct(job: Job, tuned: bool) -> Cost:
    rates = job.rates(COMPILED if tuned else PORTABLE)
    pair = (
        job.width * (job.effort * rates.term + rates.read / min(job.queries, SHARING)) + rates.pair
    )
    first = rates.first_pair * min(job.references, FIRST_ROWS)
    return Cost.of(
        0, rates.call, job.references * pair + rates.query + rates.neighbour * job.k + first
    )


def refine(job: Job, tuned: bool, candidates: float) -> float:
    rates = job.rates(COMPILED if tuned else PORTABLE)
    term = rates.cached_term if job.references * job.width < CACHED_VALUES else rates.chosen_term
    return min(candidates, job.references) * (job.width * job.effort * term + rates.chosen_pair)


def finish(job: Job, surplus: float) -> float:
    """From one query's candidates to its answer, with a kernel."""
    return refine(job, True, job.k * surplus + EXTRA_CANDIDATES)


def finding_copies(job: Job) -> float:
    """In seconds."""
    rates = job.rates(COPIES)
    return job.references * (rates.row + rates.value * job.width) * NS


def log_visits(job: Job, leaf: int) -> float:
    """Of the rows in a leaf's cube, grown by the k-th distance, if every feature matters."""
    return job.width * math.log(leaf ** (1 / job.width) + 1.15 * (job.k + 1) ** (1 / job.width))
