"""When the GPU's two screens suit a job, in which precision, and what they cost.

The tensor screen scores every pair. The box screen skips far rows, where there are few features.
All the rates are nanoseconds of a whole H100, estimated from its data sheet.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...core.rows import Rows, scattered
from ...devices.device import HOST
from ...devices.threads import CALL
from .. import costs
from ..options import Cost, Fallback, PlanOption, Problem, ScreenInput
from ..profile import Profile
from ..screen import Screen, ScreenRequest
from .names import BOX_SCREEN, tensor_screen_name
lazy from .boxes import BoxScreen
lazy from .tensor import TensorScreen


class TensorRates(NamedTuple):
    """The rates of the tensor screen in one precision."""

    build_value: float
    call: float
    product: float  # One term of one pair takes this long.
    score: float  # Each pair takes this much more.
    read: float  # A call reads each value of the table at least once.
    reopened_value: float  # Each feature of a candidate takes this long, with its whole cell.


class BoxRates(NamedTuple):
    """The rates of the box screen."""

    build_row: float = 10
    call: float = 1e6
    visited_value: float = 0.005


HALF_RATES = TensorRates(0.004, 400e3, 3.4e-6, 1e-4, 7e-4, 0.01)
BYTE_RATES = TensorRates(0.012, 400e3, 1.7e-6, 5e-5, 3.5e-4, 0.005)
GAP_RATES = TensorRates(0.004, 400e3, 1.5e-4, 3e-4, 1.4e-3, 0.01)
BOX_RATES = BoxRates()
# Any table takes this many nanoseconds to build, most of them in Python.
TABLE_BUILD = 2e6
# With fewer references for each neighbour, too few cells would be left out.
ROWS_PER_NEIGHBOUR = 16
# The tensor screen finds at most this many neighbours.
MOST_NEIGHBOURS = 2048
# The tensor screen keeps about as much for a query's groups as for so many candidates.
GROUP_ENTRIES = 1024
# With fewer features, products are not what takes the time, and int8 rounds too coarsely.
NARROWEST_IN_BYTES = 48
# Beyond this many candidates for a query, most of its groups would be reopened whole.
MOST_BYTE_CANDIDATES = 512
# The probe of int8 takes this share of the references, and of k.
PROBED_SHARE = 1 / 8
# The probe takes at least this many rows.
FEWEST_PROBED_ROWS = 1 << 16
# The box screen takes at most this many features.
WIDEST_IN_BOXES = 8
# It finds at most this many neighbours.
MOST_NEIGHBOURS_IN_BOXES = 1024
# Each of its leaves has this many rows.
BOX_LEAF_ROWS = 32
# Up to this width, float16 is too coarse for a scan of many rows, so boxes are always taken.
ALWAYS_IN_BOXES = 4


def _build_tensor(
    source: ScreenInput, queries: Rows | None = None, in_bytes: bool = False
) -> Screen:
    return TensorScreen(source.space, source.rows, source.members, in_bytes)


def _build_boxes(source: ScreenInput) -> Screen:
    return BoxScreen(source.space, source.rows, source.members)


FLOAT16 = Fallback("tensor", _build_tensor)


def probe_byte_candidates(profile: Profile, k: int) -> float:
    """Measure the candidates per neighbour that int8 gives, on a sample of the references."""
    device = profile.rows.device
    total = profile.screened
    count = min(total, max(FEWEST_PROBED_ROWS, int(total * PROBED_SHARE)))
    chosen = scattered(device, count, total)
    if profile.members is not None:
        chosen = device.gather(profile.members, chosen)
    sample_k = max(min(k, 2), k * count // total)
    screen = TensorScreen(profile.space, profile.rows, chosen, in_bytes=True)
    request = ScreenRequest(sample_k, None, 4 * MOST_BYTE_CANDIDATES, CALL.memory // 2)
    screen.candidates(profile.queries, request)
    return max(1.0, float(HOST.put(screen.counts)[:, 0].mean()) / sample_k)


def _tensor_option(problem: Problem, rates: TensorRates, per_neighbour: float) -> PlanOption:
    values = problem.references * problem.width
    candidates = problem.k * per_neighbour
    scan = values * rates.product + problem.references * rates.score
    reopening = candidates * problem.width * rates.reopened_value
    return PlanOption(
        "GPU screen",
        Cost.of(
            TABLE_BUILD + values * rates.build_value,
            rates.call + values * rates.read,
            scan + reopening + costs.refine(problem, True, candidates),
        ),
        build=_build_tensor,
        key=FLOAT16.key,
        candidates_per_neighbour=per_neighbour,
        has_kernels=True,
        is_coarse=True,
        most_candidates=GROUP_ENTRIES + int(8 * candidates),
    )


def _byte_option(problem: Problem, per_neighbour: float) -> PlanOption:
    return _tensor_option(problem, BYTE_RATES, per_neighbour)._replace(
        name="GPU screen in int8",
        build=functools.partial(_build_tensor, in_bytes=True),
        key="tensor in bytes",
        fallbacks=(FLOAT16,) if _suits_tensor_screen(problem) else (),
    )


def _box_option(problem: Problem) -> PlanOption:
    query = costs.rows_visited(problem, BOX_LEAF_ROWS) * problem.width * BOX_RATES.visited_value
    query += costs.refine(problem, True, problem.k)
    if problem.width <= ALWAYS_IN_BOXES:
        cost = Cost.of(0, 0, query)
    else:
        cost = Cost.of(problem.references * BOX_RATES.build_row, BOX_RATES.call, query)
    return PlanOption("GPU box screen", cost, build=_build_boxes, key="boxes", has_kernels=True)


def _can_run(problem: Problem, name: str) -> bool:
    """Return whether the screen with that name may run for this problem."""
    machine = problem.machine
    has_kernel = machine.family == "cuda" and name not in machine.withdrawn
    return has_kernel and problem.may_use_kernels and problem.norm is not None


def _suits_tensor_screen(problem: Problem, in_bytes: bool = False) -> bool:
    # Another norm bounds a metric so loosely that measuring every pair is the faster.
    is_own_norm = problem.norm == problem.metric.norm
    most = min(MOST_NEIGHBOURS, problem.references // ROWS_PER_NEIGHBOUR)
    name = tensor_screen_name(problem.norm, in_bytes)
    return _can_run(problem, name) and is_own_norm and problem.k <= most


def options(problem: Problem) -> Iterator[PlanOption]:
    """Yield the tensor screen in float16 or float32, and the box screen, where they suit."""
    if _suits_tensor_screen(problem):
        yield _tensor_option(problem, HALF_RATES if problem.norm == 2 else GAP_RATES, 1.0)
    is_narrow = problem.width <= WIDEST_IN_BOXES and problem.k <= MOST_NEIGHBOURS_IN_BOXES
    if is_narrow and _can_run(problem, BOX_SCREEN) and problem.algorithm != "brute":
        yield _box_option(problem)


def probed_options(problem: Problem, profile: Profile, rival: PlanOption) -> Iterator[PlanOption]:
    """Yield the tensor screen in int8, if it could beat `rival` and gives few candidates."""
    suits_bytes = problem.norm == 2 and problem.width >= NARROWEST_IN_BYTES
    has_tensor_cores = problem.machine.has_tensor_cores
    if not (suits_bytes and has_tensor_cores and _suits_tensor_screen(problem, in_bytes=True)):
        return
    if problem.seconds(_byte_option(problem, 1.0)) < problem.seconds(rival):
        per_neighbour = profile.fact(probe_byte_candidates, problem.k)
        if problem.k * per_neighbour <= MOST_BYTE_CANDIDATES:
            yield _byte_option(problem, per_neighbour)
