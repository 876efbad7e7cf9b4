"""When the GPU screen suits a job, in which precision, and what it costs."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...core.rows import Rows, scattered
from ...devices.places import HOST
from ...devices.threads import CALL
from ...engines.engine import Needs
from .. import costs
from ..costs import Cost
from ..offers import Fallback, Material, Offer, Situation
from ..portable.offer import FLOAT32, FLOAT64
from ..profile import Profile
from ..protocol import Request, Screen
lazy from .screen import DeviceScreen


class Rates(NamedTuple):
    """These are nanoseconds of a whole H100, estimated from its data sheet."""

    build_value: float
    call: float
    product: float  # One term of one pair takes this long.
    score: float  # Each pair takes this much more.
    read: float  # A call reads each value of the table at least once.
    reopened_value: float  # Each feature of a candidate takes this long, with its whole cell.


HALF_RATES = Rates(0.004, 400e3, 3.4e-6, 1e-4, 7e-4, 0.01)
BYTE_RATES = Rates(0.012, 400e3, 1.7e-6, 5e-5, 3.5e-4, 0.005)
GAP_RATES = Rates(0.004, 400e3, 1.5e-4, 3e-4, 1.4e-3, 0.01)
# Any table takes this many nanoseconds to build, most of them in Python.
BUILD = 2e6
# With fewer references for each neighbour, too few cells would be left out.
ROWS_PER_NEIGHBOUR = 16
MOST_NEIGHBOURS = 2048
# A screen keeps about as much for a query's groups as for so many candidates.
GROUP_ENTRIES = 1024
# With fewer features, products are not what takes the time, and int8 rounds too coarsely.
NARROWEST_IN_BYTES = 48
# Beyond this many candidates for a query, most of its groups would be reopened whole.
MOST_BYTE_CANDIDATES = 512
# The probe of int8 takes this share of the references, and of k, but no fewer rows than this.
PROBED_SHARE = 1 / 8
FEWEST_PROBED_ROWS = 1 << 16


def _build(material: Material, queries: Rows | None = None, in_bytes: bool = False) -> Screen:
    return DeviceScreen(material.space, material.rows, material.members, in_bytes)


FLOAT16 = Fallback("tensor", _build)


def byte_surplus(profile: Profile, k: int) -> float:
    """Measure the candidates for each neighbour that int8 gives, on a sample of the references."""
    place, total = profile.rows.place, profile.screened
    count = min(total, max(FEWEST_PROBED_ROWS, int(total * PROBED_SHARE)))
    chosen = scattered(place, count, total)
    if (members := profile.data.directed()) is not None:
        chosen = place.gather(members, chosen)
    sample_k = max(min(k, 2), k * count // total)
    screen = DeviceScreen(profile.space, profile.rows, chosen, in_bytes=True)
    request = Request(sample_k, None, 4 * MOST_BYTE_CANDIDATES, CALL.memory // 2)
    screen.candidates(profile.queries, request)
    return max(1.0, float(HOST.put(screen.counts)[:, 0].mean()) / sample_k)


def _cost(situation: Situation, rates: Rates, surplus: float) -> Cost:
    job = situation.job
    values = job.references * job.width
    candidates = job.k * surplus
    scan = values * rates.product + job.references * rates.score
    query = scan + candidates * job.width * rates.reopened_value
    return Cost.of(
        BUILD + values * rates.build_value,
        rates.call + values * rates.read,
        query + costs.refine(job, True, candidates),
    )


def _plain_offer(situation: Situation) -> Offer:
    is_product = situation.norm == 2
    return Offer(
        "GPU screen",
        _cost(situation, HALF_RATES if is_product else GAP_RATES, 1.0),
        build=FLOAT16.build,
        key=FLOAT16.key,
        has_kernels=True,
        held=GROUP_ENTRIES + 8 * situation.job.k,
        fallbacks=(FLOAT32, FLOAT64) if is_product else (),
    )


def byte_offer(situation: Situation, surplus: float) -> Offer:
    return Offer(
        "GPU screen in int8",
        _cost(situation, BYTE_RATES, surplus),
        build=functools.partial(_build, in_bytes=True),
        key="tensor in bytes",
        surplus=surplus,
        has_kernels=True,
        held=GROUP_ENTRIES + int(8 * situation.job.k * surplus),
        fallbacks=(FLOAT16, FLOAT32, FLOAT64),
    )


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    job = situation.job
    runs = situation.machine.family == "cuda" and situation.tunable
    fits = job.k <= min(MOST_NEIGHBOURS, job.references // ROWS_PER_NEIGHBOUR)
    # Another norm bounds a metric so loosely that measuring every pair is the faster.
    if not (runs and fits and situation.norm and situation.norm == situation.metric.norm):
        return
    if rival is None:
        yield _plain_offer(situation)
    elif (
        situation.norm == 2
        and job.width >= NARROWEST_IN_BYTES
        and situation.seconds(byte_offer(situation, 1.0)) < situation.seconds(rival)
    ):
        surplus = situation.profile.fact(byte_surplus, job.k)
        if job.k * surplus <= MOST_BYTE_CANDIDATES:
            yield byte_offer(situation, surplus)


def kernels() -> Needs:
    return ()
