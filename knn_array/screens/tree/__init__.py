"""When the CPU's k-d tree suits a job, and what it costs."""

import functools
import itertools
import math
from collections.abc import Iterator
from copy import replace
from typing import NamedTuple

import numpy as np

from ...devices.blas import matmul
from ...devices.device import HOST, Array
from ...engines.engine import Kernels
from ...engines.host.arguments import RECTANGLE
from .. import costs
from ..options import Cost, PlanOption, Problem, ScreenInput
from ..partition import PARTITION_KERNELS
from ..profile import SAMPLE_ELEMENTS, Profile
from .screen import (
    WIDEST_UNROLLED,
    TreeScreen,
    count_kernel,
    first_capacity,
    leaf_rows,
    recentred_trees,
    tree_kernel,
)


class TreeRates(NamedTuple):
    """The rates of building and searching the tree, in nanoseconds."""

    build: float = 400e3
    build_row: float = 50
    build_value: float = 2.0
    call: float = 50e3
    value: float = 0.09  # This measures one value of a row in a visited leaf.
    read: float = 0.12  # That value takes this much more where a single query waits for memory.
    row: float = 0.35
    query: float = 200
    query_value: float = 1
    ranking: float = 0.05  # This compares one pair of neighbours.
    refused_row: float = 20  # A filter refuses this row, which is nearer than the k-th that passes.


TREE_RATES = {
    "default": TreeRates(),
    "avx512": TreeRates(61e3, 26, 1.2, 56e3, 0.03, 0.1, 0.37, 160, 3.7, 0.056),
}
# Ranking takes quadratic time up to about this k.
QUADRATIC_NEIGHBOURS = 400
# A tree sorts each batch, so that a query finds in the cache what the last one read.
TREE_BATCH = 1 << 15
# While it is built, a tree takes this many bytes for each value.
VALUE_BYTES = 10
# It also takes this many for each row.
ROW_BYTES = 24
# The data is probed only if a tree that visits this share of the rows would win clearly.
IDEAL_SHARE = 0.01
# A tree wins clearly if it takes this share of its rival's time.
CLEAR_WIN = 0.8
# Splitting a feature prunes little once neighbours are this many of its deviations apart.
HOPELESS_DEVIATIONS = 2.5
# The probe's tree has at most this many rows.
PROBED_ROWS = 2048
# Each of its leaves has this many.
PROBED_LEAF_ROWS = 16
# A real search visits this many times the leaves that it must, before its limit is tight.
DETOURS = 1.6
# Large leaves have this many times the usual rows.
LARGE_LEAVES = 8
# Their tree takes this share of the usual time to build.
LARGE_LEAF_BUILD = 0.65
# Counting starts from the root, and so takes this many times as long for each row of a leaf.
COUNTING_DETOURS = 2


def _build(source: ScreenInput, leaf: int | None = None) -> TreeScreen:
    return TreeScreen(source.space, source.rows, source.members, leaf)


def _option(problem: Problem, visited_rows: float) -> PlanOption:
    assert problem.norm is not None
    rates = problem.rates(TREE_RATES)
    width = problem.width
    value = rates.value + rates.read / min(problem.queries, costs.FEW_QUERIES) ** 2
    walk = visited_rows * (width * value + rates.row) + rates.query + width * rates.query_value
    walk += rates.refused_row * min(problem.k * (1 / problem.passing_share - 1), problem.references)
    ranking = rates.ranking * min(problem.k, QUADRATIC_NEIGHBOURS) * problem.k
    refine = costs.refine(problem, True, problem.k + costs.EXTRA_CANDIDATES)
    build = rates.build + problem.references * (width * rates.build_value + rates.build_row)
    search = tree_kernel(problem.norm, problem.metric.coordinates(width))
    return PlanOption(
        "k-d tree screen",
        Cost.of(build, rates.call, walk + ranking + refine),
        kernels=(*problem.exact_kernels, RECTANGLE, *PARTITION_KERNELS, search),
        build=_build,
        key="tree",
        nbytes=problem.references * (VALUE_BYTES * width + ROW_BYTES),
        has_kernels=True,
        most_candidates=first_capacity(problem.k),
        batch=TREE_BATCH,
        own_retries=recentred_trees,
    )


def _option_by_shape(problem: Problem, leaf: int) -> PlanOption:
    """Price a tree with leaves of so many rows, as if every feature mattered."""
    return _option(problem, costs.rows_visited(problem, leaf))


def _large_leaf_option(problem: Problem) -> PlanOption:
    """Price a tree with large leaves, which suits few queries because it is quicker to build."""
    leaf = LARGE_LEAVES * leaf_rows(problem.width)
    option = _option_by_shape(problem, leaf)
    return option._replace(
        cost=option.cost._replace(build=LARGE_LEAF_BUILD * option.cost.build),
        build=functools.partial(_build, leaf=leaf),
        key="tree with large leaves",
    )


def _counting_option(problem: Problem) -> PlanOption:
    """Price counting, which measures only the leaves on the surface of each query's ball."""
    assert problem.norm is not None
    width = problem.width
    leaf = leaf_rows(width)
    outer = costs.rows_visited(problem, leaf)
    inner = max(0.0, problem.k ** (1 / width) - leaf ** (1 / width)) ** width
    option = _option(replace(problem, k=1), COUNTING_DETOURS * max(leaf, outer - inner))
    return option._replace(kernels=(*option.kernels, count_kernel(problem.norm)), counts=True)


def _can_run(problem: Problem) -> bool:
    is_allowed = problem.may_use_kernels and problem.algorithm != "brute"
    return is_allowed and problem.machine.is_cpu and problem.norm is not None


def options(problem: Problem) -> Iterator[PlanOption]:
    """Yield the tree, priced as if every feature mattered."""
    if _can_run(problem) and problem.can_count_boxes:
        yield _counting_option(problem)
    elif _can_run(problem):
        yield _option_by_shape(problem, leaf_rows(problem.width))
        if problem.width <= WIDEST_UNROLLED:
            yield _large_leaf_option(problem)


def probed_options(problem: Problem, profile: Profile, rival: PlanOption) -> Iterator[PlanOption]:
    """Yield the tree as a sample prices it. It may prune far better than the width suggests."""
    if not _can_run(problem):
        return
    ideal = _option(problem, IDEAL_SHARE * problem.references)
    if problem.seconds(ideal) >= CLEAR_WIN * problem.seconds(rival):
        return
    if problem.algorithm.endswith("_tree") or profile.fact(_probe_is_prunable):
        rounded_k = 1 << problem.probed_rank.bit_length() >> 1
        share = profile.fact(_probe_visited_share, rounded_k)
        yield _option(problem, share * problem.references + 4 * problem.k)


def _sampled(profile: Profile, count: int) -> tuple[Array, Array, Array]:
    """Return the coordinates of `count` rows and of some queries, and their squared distances."""
    points = profile.space.coordinates(profile.sample(count), as_queries=False)
    queries = profile.space.coordinates(profile.queries, as_queries=True)
    squares = np.vecdot(points, points) - 2 * matmul(queries, points.T)
    return points, queries, squares + np.vecdot(queries, queries)[:, None]


def _probe_is_prunable(profile: Profile) -> bool:
    """Return whether neighbours are close, compared with the spread of the widest feature."""
    count = min(max(SAMPLE_ELEMENTS // profile.space.width, 128), 1024)
    points, _, squares = _sampled(profile, count)
    # The second nearest row is taken, because the first may be the query itself.
    nearest = np.sort(np.partition(squares, 1, axis=1)[:, 1])
    return bool(nearest[len(nearest) // 2] < HOPELESS_DEVIATIONS**2 * points.var(axis=0).max())


def _probe_visited_share(profile: Profile, k: int) -> float:
    """Estimate the share of the rows that a query visits, from a tree over a sample in NumPy."""
    norm = profile.space.norm
    count = min(PROBED_ROWS, 8 * SAMPLE_ELEMENTS // profile.space.width)
    points, queries, squares = _sampled(profile, max(2 * PROBED_LEAF_ROWS, count))
    sampled_share = len(points) / len(profile.rows)
    rank = min(max(1, int(k * sampled_share)), len(points)) - 1
    reach = np.linalg.norm(queries - points[np.argpartition(squares, rank)[:, rank]], norm, axis=1)

    depth = int(math.log2(len(points) / PROBED_LEAF_ROWS))
    nodes = np.arange(len(points) >> depth << depth)[None]
    for _ in range(depth):
        widest = points[nodes[:, :: max(1, nodes.shape[1] // 16)]].var(axis=1).argmax(axis=1)
        order = np.argpartition(points[nodes, widest[:, None]], nodes.shape[1] // 2)
        nodes = HOST.pick(nodes, order).reshape(2 * len(nodes), -1)

    leaves = points[nodes.T]
    gaps = np.clip(queries[:, None], leaves.min(axis=0), leaves.max(axis=0)) - queries[:, None]
    needed = np.mean(np.linalg.norm(gaps, norm, axis=2) <= reach[:, None])
    share = min(1.0, DETOURS * max(needed, 1 / len(nodes)))
    # Among all the rows, the neighbours are closer than in the sample.
    return float(share * sampled_share ** (0.35 * (1 - share)))


def all_kernels() -> Kernels:
    """List the kernels that the tree may need."""
    variants = itertools.product((1.0, 2.0, math.inf), range(1, WIDEST_UNROLLED + 2))
    counting = map(count_kernel, (1.0, 2.0, math.inf))
    return RECTANGLE, *PARTITION_KERNELS, *itertools.starmap(tree_kernel, variants), *counting
