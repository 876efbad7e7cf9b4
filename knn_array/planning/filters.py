"""Choose how to serve a filter, so that a search costs little more than the rows that pass.

A query has just its passing rows measured, or searches a few buckets, or searches every row. A
bucket is a copy of the rows with some successive keys, which has screens of its own.
"""

import math
from collections.abc import Container
from copy import replace
from typing import NamedTuple

import numpy as np

from ..core.filters import RowsByKey
from ..devices.device import Array
from ..screens import costs
from ..screens.options import NANOSECOND, Cost, PlanOption, Problem
from . import planner
from .planner import Plan


class FilterRates(NamedTuple):
    """The rates of serving a filter, in nanoseconds."""

    sort_row: float = 12  # This puts one row in the order of the keys.
    call: float = 30e3  # A batch whose passing rows are measured takes this long to start.
    query: float = 300
    passing_row: float = 15  # This lists one passing row, and selects from its distance.
    bucket: float = 400e3  # This makes one bucket and plans its search.
    copied_value: float = 0.6
    bucket_call: float = 100e3  # A batch takes this much more for each bucket that it searches.


FILTER_RATES = {
    "default": FilterRates(),
    "cuda": FilterRates(0.5, 400e3, 10, 0.3, 2e6, 0.005, 300e3),
}
# A bucket has about this many rows, times a power of BUCKET_GROWTH, unless one key has more.
FEWEST_BUCKET_ROWS = 16
BUCKET_GROWTH = 4
# A query whose rows are in more buckets than this searches every row instead.
MOST_VISITS = 8
# Buckets are weighed only for a job that would take this many seconds without them.
WORTH_BUCKETS = 2e-3
# With this many queries, those that few rows pass repay sorting the rows by their keys.
WORTH_SORTING = 16
# The sample may have missed queries that this many times as many rows pass, which are measured too.
UNSAMPLED_MARGIN = 4


class FilterPlan(NamedTuple):
    """How a filtered call is to run."""

    most_measured: float  # A query that at most this many rows pass has just those measured.
    bucket_rows: int  # The others search buckets of about this size or, with 0, every row.
    plan: Plan | None  # This sizes the batches. With None, the plan for every row does.


def bucket_edges(rows: RowsByKey, size: int) -> Array:
    """Return each bucket's first place in the order of the keys, and then the number of rows.

    The rows of one key stay together.
    """
    total = len(rows.keys)
    cuts = np.arange(0, total + size, size).clip(max=total)
    # Both ends of the key that holds a cut are edges, so that a large key is alone in its bucket.
    after = rows.firsts.searchsorted(cuts)
    stops, starts = rows.firsts[after], rows.firsts[np.maximum(after - 1, 0)]
    return np.union1d(stops, starts[stops - starts >= size // 2])


def bucket_spans(edges: Array, starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Return the first bucket of each run of rows, and how many it has. They may wrap around."""
    count = len(edges) - 1
    first = edges.searchsorted(starts, "right") - 1
    laps, last_place = np.divmod(starts + lengths - 1, edges[-1])
    last = edges.searchsorted(last_place, "right") - 1 + laps * count
    return first % count, np.minimum(last - first + 1, count)


def plan_filter(
    problem: Problem,
    options: list[PlanOption],
    rows: RowsByKey,
    intervals: Array,
    may_copy: bool,
    bucket_sizes: Container[int],
) -> FilterPlan:
    """Plan a call from a sample of its (queries, 2) intervals in the keys of `rows`.

    `options` are those for every row. Buckets exist already in the `bucket_sizes`.
    """
    rates = problem.rates(FILTER_RATES)
    starts, lengths = rows.runs(*intervals.T)
    expected = problem.queries + problem.earlier_queries
    calls = expected / problem.queries
    sorting = 0.0 if rows.is_sorted else problem.references * rates.sort_row * NANOSECOND
    pair = math.inf
    if problem.metric.fold is not None:
        pair = (costs.refine(problem, problem.may_use_kernels, 1) + rates.passing_row) * NANOSECOND
    measuring = np.maximum(lengths, 1) * pair + rates.query * NANOSECOND

    def total_seconds(cost: Cost) -> float:
        """Return the time of the expected calls, where each query takes the cheaper way."""
        return cost.build + calls * cost.call + expected * np.minimum(measuring, cost.query).mean()

    def most_measured(cost: Cost, references: float) -> float:
        # Where few rows pass, even a tree must look at many that do not.
        return max(cost.query / pair, math.sqrt(references * problem.k) / 4 * (pair < math.inf))

    whole = planner.choose(problem, options)
    cost = whole.cost._replace(build=problem.build_seconds(whole))
    if rows.is_sorted or expected >= WORTH_SORTING:
        seconds = total_seconds(cost) + sorting * bool(measuring.min() < cost.query)
        best = FilterPlan(most_measured(cost, problem.references), 0, None)
    else:
        seconds = problem.seconds(whole)
        best = FilterPlan(0, 0, None)

    cost = Cost(sorting, rates.call * NANOSECOND, float(measuring.mean()))
    if (measured := cost.build + calls * cost.call + expected * cost.query) < seconds:
        seconds = measured
        plan = _plan_for(problem, PlanOption("the rows that pass", cost))
        most = max(best.most_measured, UNSAMPLED_MARGIN * float(lengths.max()))
        best = FilterPlan(most, 0, plan)
    if not may_copy or seconds < WORTH_BUCKETS:
        return best

    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    last_seconds = math.inf
    for size in _bucket_sizes(problem.references) if len(lengths) else ():
        edges = bucket_edges(rows, size)
        if (priced := _in_buckets(problem, edges, starts, lengths, size in bucket_sizes)) is None:
            break
        inner, option = priced
        own_seconds = sorting + total_seconds(option.cost)
        if own_seconds < seconds:
            seconds = own_seconds
            # The buckets size their own batches, and share out the threads.
            extra_visits = int(bucket_spans(edges, starts, lengths)[1].max()) - 1
            plan = _plan_for(inner, option)._replace(
                entries=problem.k * (extra_visits + (problem.radius is not None)),
                slices=problem.machine.threads,
            )
            best = FilterPlan(most_measured(option.cost, inner.references), size, plan)
        if own_seconds > last_seconds or len(edges) >= len(rows.firsts):
            break
        last_seconds = own_seconds
    return best


def _plan_for(problem: Problem, option: PlanOption) -> Plan:
    """Return the plan by which batches are sized for that option."""
    return planner.plan_for(problem, option, [option])._replace(slices=1)


def _bucket_sizes(references: int) -> list[int]:
    """List the sizes of buckets that are worth pricing, largest first."""
    sizes = [FEWEST_BUCKET_ROWS]
    while sizes[-1] <= references // 2:
        sizes.append(sizes[-1] * BUCKET_GROWTH)
    return sizes[-2::-1]


def _in_buckets(
    problem: Problem, edges: Array, starts: Array, lengths: Array, are_built: bool
) -> tuple[Problem, PlanOption] | None:
    """Return the problem of a typical bucket, and its best option with the cost of all the buckets.

    Returns None if the sampled runs of rows would be in too many buckets.
    """
    rates = problem.rates(FILTER_RATES)
    count = len(edges) - 1
    first, visits = bucket_spans(edges, starts, lengths)
    if visits.max() > MOST_VISITS:
        return None
    ends = np.concatenate([edges, edges[1:] + edges[-1]])
    visited_rows = float((ends[first + visits] - ends[first]).mean())
    mean_visits = float(visits.mean())

    def touched(queries: int) -> float:
        """Estimate how many buckets so many queries search."""
        return count * -math.expm1(-queries * mean_visits / count)

    in_call = max(1.0, touched(problem.queries))
    inner = replace(
        problem,
        references=max(1, round(visited_rows / mean_visits)),
        queries=math.ceil(problem.queries * mean_visits / in_call),
        earlier_queries=int(problem.earlier_queries * mean_visits / count),
        passing_share=min(1.0, problem.passing_share * problem.references / visited_rows),
        built=frozenset(),
        distinct_references=None,
    )
    inner = replace(inner, k=min(inner.k, inner.references))
    option = planner.choose(inner, planner.options_by_shape(inner))
    build, call, query = option.cost
    made = touched(problem.queries + problem.earlier_queries) * (not are_built)
    copying = inner.references * inner.width * rates.copied_value * NANOSECOND
    # A query's typical bucket may be far larger than the mean one.
    own_share = min(1.0, problem.references / max(1.0, made) / inner.references)
    # Most of the work for each bucket is in Python, and so gains nothing from threads.
    threads = problem.machine.threads
    cost = Cost(
        made * ((build + copying) * own_share + threads * rates.bucket * NANOSECOND),
        in_call * threads * (call + rates.bucket_call * NANOSECOND),
        mean_visits * (query + rates.query * NANOSECOND),
    )
    name = f"{option.name}, in {count:,} buckets by key"
    return inner, option._replace(name=name, cost=cost)
