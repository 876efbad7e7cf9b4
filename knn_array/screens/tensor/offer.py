"""When the GPU screen suits a job, and what it costs."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...engines.engine import Needs
from .. import costs
from ..costs import Cost
from ..offers import Material, Offer, Situation
from ..portable.offer import FLOAT32, FLOAT64
from ..protocol import Screen
lazy from .tuning import best_screen


class Rates(NamedTuple):
    """From data sheets. None is measured."""

    build_value: float = 0.004
    call: float = 1e6
    product: float = 4e-6
    score: float = 2.6e-4
    reopened_value: float = 0.01  # of a candidate's cell


RATES = {"default": Rates()}
# Timing the shapes compiles each of them, which takes about ten seconds in all.
WORTH_TIMING = 30.0
# With fewer references for each neighbour, too few cells would be left out.
ROWS_PER_NEIGHBOUR = 16
# A screen keeps about as much for a query's groups as for so many candidates.
GROUP_ENTRIES, MOST_NEIGHBOURS = 1024, 2048


def _build(k: int, worth_timing: bool, material: Material) -> Screen:
    return best_screen(material, k, worth_timing)


def _offer(situation: Situation, width: int | None, surplus: float) -> Offer:
    job, rates = situation.job, situation.job.rates(RATES)
    width, candidates = width or job.width, job.k * surplus
    scan = job.references * (width * rates.product + rates.score)
    query = scan + candidates * width * rates.reopened_value + costs.refine(job, True, candidates)
    cost = Cost.of(job.references * width * rates.build_value, rates.call, query)
    long = cost.query * (job.queries + situation.served) > WORTH_TIMING
    return Offer(
        "GPU screen",
        cost,
        (),
        functools.partial(_build, job.k, long),
        ("tensor", long),
        surplus=surplus,
        has_kernels=True,
        held=GROUP_ENTRIES + int(8 * candidates),
        fallbacks=(FLOAT32, FLOAT64) if situation.norm == 2 else (),
        rescan=functools.partial(_offer, situation),
    )


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    job, runs = situation.job, situation.machine.family == "cuda" and situation.tunable
    fits = job.k <= min(MOST_NEIGHBOURS, job.references // ROWS_PER_NEIGHBOUR)
    # Another norm bounds these so loosely that measuring every pair is the faster.
    if (
        runs
        and fits
        and rival is None
        and situation.norm
        and situation.norm == situation.metric.norm
    ):
        yield _offer(situation, None, 1.0)


def kernels() -> Needs:
    return ()
