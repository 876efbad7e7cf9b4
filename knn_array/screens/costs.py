"""The costs that all routes share. Rates are in nanoseconds of one core, or of a whole GPU.

A cost is linear in each rate, so that `python -m benchmarks.rates` can fit them. Only their
ratios matter, and only roughly.
"""

import math
from typing import NamedTuple

from .options import NANOSECOND, Cost, Problem

# At most this many queries share one read of the references.
SHARING_QUERIES = 64
# With this many queries, a scan no longer waits for memory.
FEW_QUERIES = 8
# References with fewer values than this stay in a CPU's cache.
CACHED_VALUES = 1 << 19
# Selection has no k-th distance to go by until about this many rows have been measured.
FIRST_ROWS = 4096
# A screen passes this many candidates beyond its share.
EXTRA_CANDIDATES = 4


class DistanceRates(NamedTuple):
    """The rates of exact distances. For sparse rows a term is an entry, and for bits a byte."""

    call: float
    term: float  # This is one feature of one pair, in a tile of pairs.
    pair: float  # This stores one distance and selects from it.
    read: float  # This reads one value of the references, for a tile of queries.
    query: float
    neighbour: float  # This keeps one neighbour and puts it in order.
    first_pair: float  # Each of the FIRST_ROWS takes this much more.
    chosen_term: float  # This is one feature of a candidate, whose row must be fetched.
    cached_term: float  # This is one feature of a candidate that is in the CPU's cache.
    chosen_pair: float


class DuplicateRates(NamedTuple):
    """The rates of finding duplicate rows. They count double, since much runs on one thread."""

    row: float = 80
    value: float = 4


# The "cuda" rates come from data sheets.
COMPILED = {
    "default": DistanceRates(20e3, 0.09, 2.0, 0.3, 150, 40, 3, 0.3, 0.17, 22),
    "avx512": DistanceRates(26e3, 0.041, 0.91, 0.15, 18, 35, 0.35, 0.088, 0.079, 15),
    "cuda": DistanceRates(300e3, 5e-4, 0.03, 1.5e-3, 0, 0, 0, 2e-3, 2e-3, 0.2),
    "sparse": DistanceRates(20e3, 3.0, 8, 0, 150, 40, 3, 3.5, 3.5, 40),
}
PORTABLE = {
    "default": DistanceRates(20e3, 0.9, 2.0, 2.5, 150, 40, 3, 3.0, 3.0, 90),
    "avx512": DistanceRates(29e3, 0.58, 1.1, 3.1, 91, 61, 2.1, 1.9, 1.3, 24),
    "cuda": DistanceRates(1e6, 1e-3, 0.1, 0, 0, 0, 0, 0.1, 0.1, 0),
    "sparse": DistanceRates(150e3, 70, 60, 0, 150, 40, 3, 70, 70, 60),
    "bits": DistanceRates(100e3, 0.2, 8, 6, 150, 40, 3, 0.5, 0.5, 40),
}
DUPLICATES = {"default": DuplicateRates(), "avx512": DuplicateRates(38, 1.9)}


def direct(problem: Problem, with_kernels: bool) -> Cost:
    """Return the cost of measuring every pair."""
    rates = problem.rates(COMPILED if with_kernels else PORTABLE)
    term = problem.effort * rates.term + rates.read / min(problem.queries, SHARING_QUERIES)
    measuring = problem.references * (problem.width * term + rates.pair)
    selecting = rates.neighbour * problem.k + rates.first_pair * min(problem.references, FIRST_ROWS)
    return Cost.of(0, rates.call, measuring + rates.query + selecting * (not problem.only_counts))


def refine(problem: Problem, with_kernels: bool, candidates: float) -> float:
    """Return the nanoseconds to measure so many candidates of one query."""
    rates = problem.rates(COMPILED if with_kernels else PORTABLE)
    is_cached = problem.references * problem.width < CACHED_VALUES
    term = rates.cached_term if is_cached else rates.chosen_term
    pair = problem.width * problem.effort * term + rates.chosen_pair
    return min(candidates, problem.references) * pair


def finding_duplicates(problem: Problem) -> float:
    """Return the seconds to find the duplicates among the references."""
    rates = problem.rates(DUPLICATES)
    return problem.references * (rates.row + rates.value * problem.width) * NANOSECOND


def log_rows_visited(problem: Problem, leaf_rows: int) -> float:
    """Return the logarithm of the rows that a tree visits for a query, if every feature matters.

    They are the rows in a leaf's cube, grown by the k-th distance.
    """
    root = 1 / problem.width
    return problem.width * math.log(leaf_rows**root + 1.15 * (problem.k + 1) ** root)


def rows_visited(problem: Problem, leaf_rows: int) -> float:
    """Return the rows that such a tree visits, which are at most all of them."""
    return math.exp(min(log_rows_visited(problem, leaf_rows), math.log(problem.references)))
