"""When the byte and word screens suit a job, and what they cost.

These CPU screens round the rows to 8- or 16-bit codes. They multiply the codes for the 2-norm, and
add up their gaps for the 1-norm. With a BlockPruner, a query skips the blocks that are too far.
"""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

from ...engines.engine import Kernels
from ...engines.host import cpu
from ...engines.host.arguments import RECTANGLE
from ...engines.host.arithmetic import PRODUCTS
from .. import costs
from ..components import PRUNING_COMPONENTS, is_worth_projecting, projection_cost
from ..options import Cost, PlanOption, Problem, ScreenInput
from ..partition import PARTITION_KERNELS
from ..profile import Profile
from ..spaces import Space
from .layout import TILES
from .pruning import BlockPruner, probe_projection, probe_visited_share, visited_share_by_shape
from .screen import IntegerScreen, integer_kernels


class ScanRates(NamedTuple):
    """The rates of a scan of every row, in nanoseconds."""

    build: float = 200e3
    build_row: float = 25
    build_value: float = 0.35
    build_byte: float = 0.15
    call: float = 120e3
    product: float = 0.0068  # This multiplies one byte of a row by a query's.
    read: float = 0.03  # That byte takes this much more where a single query waits for memory.
    score: float = 0.15
    tighten: float = 200  # This tightens one query's horizon.
    query_value: float = 1
    candidate: float = 15  # Each candidate takes this long whenever the horizon is tightened.


class PruningRates(NamedTuple):
    """The rates of sorting rows into blocks and of testing the blocks, in nanoseconds."""

    build: float = 1e6
    build_row: float = 100
    call: float = 150e3
    query: float = 1200
    box_row: float = 0.008  # This tests a block's box, for each row in it.
    projected_byte: float = 0.001  # Longer rows make smaller blocks, which take more tests.
    projected_row: float = 0.12  # The tests take at most this long for each row.


SCAN_RATES = {
    "default": ScanRates(),
    "avx512": ScanRates(24e3, 6.7, 0.3, 0.071, 79e3, 0.0025, 0.025, 0.083, 83, 0.12, 2.6),
}
PRUNING_RATES = {
    "default": PruningRates(),
    "avx512": PruningRates(120e3, 30, 42e3, 1700, 0.0044, 0.0024, 0.22),
}
# A horizon is first tightened after this many rows, and again whenever their number doubles.
FIRST_TIGHTENING = 1024
# Bytes round a distance by this share of the spread of the distances in one dimension.
BYTE_ROUNDING = 0.041
# Words round it by this share, times the square root of the width.
WORD_ROUNDING = 2e-5
# A row takes this many bytes beyond its codes.
ROW_BYTES = 32
# Fewer rows than this make too few blocks to skip.
FEWEST_PRUNED_ROWS = 4096
# With this many features or more, blocks are tested in a projection of them.
PROJECTED_WIDTH = 24
# A job must take this many times as long as finding that projection.
WORTH_PROJECTING = 3


class Coding(NamedTuple):
    """A kind of code, and the operation of the tile that scans it."""

    name: str
    operation: str
    norm: float
    itemsize: int


CODINGS = Coding("byte", "dot", 2, 1), Coding("word", "words", 2, 2), Coding("byte", "gaps", 1, 1)


def _codings(family: str) -> list[Coding]:
    """List the codings for which this family of CPUs has a tile."""
    family = family.replace("avxvnni", "avx2")
    return [coding for coding in CODINGS if f"{family}_{coding.operation}" in TILES]


def _usable_codings(problem: Problem) -> list[Coding]:
    if not problem.may_use_kernels:
        return []
    return [coding for coding in _codings(problem.machine.family) if coding.norm == problem.norm]


def _build(coding: Coding, pruning_space: Space | None, source: ScreenInput) -> IntegerScreen:
    pruner = None
    if pruning_space is not None:
        row_bytes = source.space.width * coding.itemsize
        pruner = BlockPruner(pruning_space, source.rows, source.members, row_bytes)
    return IntegerScreen(source.space, source.rows, source.members, coding.operation, pruner)


def _candidates_per_neighbour(problem: Problem, coding: Coding) -> float:
    """The spread of the distances shrinks as the dimension grows, and their rounding does not."""
    if problem.projection is not None:
        return problem.projection.candidates_per_neighbour
    resolution = problem.resolution
    share = min(problem.k / problem.references, 0.999)
    is_byte = coding.itemsize == 1
    rounding = BYTE_ROUNDING if is_byte else WORD_ROUNDING * math.sqrt(problem.width)
    normal = NormalDist()
    passing = normal.cdf(normal.inv_cdf(share) + rounding * math.sqrt(resolution.dimension))
    if is_byte:
        return max(passing / share, resolution.byte_ties / share, resolution.fewest_byte_candidates)
    return max(passing, resolution.word_ties) / share


def _pass_time(problem: Problem, coding: Coding) -> float:
    """Return the nanoseconds in which one query is scored against every row."""
    rates = problem.rates(SCAN_RATES)
    byte = rates.product + rates.read / min(problem.queries, costs.FEW_QUERIES) ** 2
    return problem.references * (problem.scan_width * coding.itemsize * byte + rates.score)


def _scan_option(problem: Problem, coding: Coding) -> PlanOption:
    rates = problem.rates(SCAN_RATES)
    width = problem.scan_width
    row_bytes = width * coding.itemsize
    per_neighbour = _candidates_per_neighbour(problem, coding)
    candidates = problem.k * per_neighbour

    tightenings = 2 + math.log2(max(1, problem.references / FIRST_TIGHTENING))
    buffered = min(candidates + 1, problem.references) ** 0.9 * (3 + tightenings)
    keeping = rates.tighten * tightenings + rates.query_value * width + rates.candidate * buffered
    refine = costs.refine(problem, True, candidates + costs.EXTRA_CANDIDATES)
    build_row = rates.build_row + width * rates.build_value + row_bytes * rates.build_byte
    return PlanOption(
        f"{coding.name} screen",
        Cost.of(
            rates.build + problem.references * build_row,
            rates.call,
            _pass_time(problem, coding) + keeping + refine,
        ),
        kernels=(*problem.exact_kernels, RECTANGLE, *integer_kernels(coding.operation)),
        build=functools.partial(_build, coding, None),
        key=coding,
        nbytes=problem.references * (row_bytes + ROW_BYTES),
        candidates_per_neighbour=per_neighbour,
        has_kernels=True,
        is_coarse=True,
        needs_resolution=True,
    )


def _pruned_option(
    problem: Problem, coding: Coding, space: Space | None, visited_share: float
) -> PlanOption:
    """Price a scan that tests blocks in `space`, and visits that share of them.

    With no `space`, the price is that of a projection that has yet to be found.
    """
    scan = _scan_option(problem, coding)
    rates = problem.rates(PRUNING_RATES)
    is_projected = space is None or space.loose
    row = rates.box_row
    if is_projected:
        row += problem.scan_width * coding.itemsize * rates.projected_byte
    testing = rates.query + problem.references * min(row, rates.projected_row)
    skipped = (1 - visited_share) * _pass_time(problem, coding)
    building = rates.build + problem.references * rates.build_row
    cost = scan.cost.plus(Cost.of(building, rates.call, testing - skipped))
    kernels = (*scan.kernels, *PARTITION_KERNELS)
    if is_projected:
        cost = cost.plus(projection_cost(problem, PRUNING_COMPONENTS))
        kernels += (PRODUCTS,)
    return scan._replace(
        name=f"{scan.name}, skipping far blocks",
        cost=cost,
        kernels=kernels,
        build=functools.partial(_build, coding, space),
        key=(coding, "pruned"),
    )


def options(problem: Problem) -> list[PlanOption]:
    """List the scans of every row."""
    return [_scan_option(problem, coding) for coding in _usable_codings(problem)]


def probed_options(problem: Problem, profile: Profile, rival: PlanOption) -> list[PlanOption]:
    """List the scans that skip far blocks, if any could beat `rival`."""
    codings = _usable_codings(problem)
    is_allowed = problem.algorithm != "brute" and problem.max_screen_bytes == math.inf
    if not codings or not is_allowed or problem.references < FEWEST_PRUNED_ROWS:
        return []
    if problem.width < PROJECTED_WIDTH:
        space, share = profile.space, visited_share_by_shape(problem)
    else:
        ideal = min(problem.seconds(_pruned_option(problem, it, None, 0.0)) for it in codings)
        could_win = ideal < problem.seconds(rival)
        if not (could_win and is_worth_projecting(problem, rival, 0, WORTH_PROJECTING)):
            return []
        if (space := profile.fact(probe_projection)) is None:
            return []
        share = profile.fact(probe_visited_share, problem.k)
    return [_pruned_option(problem, coding, space, share) for coding in codings]


def all_kernels() -> Kernels:
    """List the kernels that these screens may need on this CPU."""
    operations = [coding.operation for coding in _codings(cpu.family())]
    return RECTANGLE, *(kernel for it in operations for kernel in integer_kernels(it))
