"""When the box screen suits a job, and what it costs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...engines.engine import Needs
from .. import costs
from ..costs import Cost
from ..offers import Material, Offer, Situation
from ..portable.offer import FLOAT64
from ..protocol import Screen
lazy from .screen import BoxScreen


class Rates(NamedTuple):
    """From data sheets. None is measured."""

    build_row: float = 10
    call: float = 1e6
    visited_value: float = 0.005


RATES = {"default": Rates()}
WIDEST, MOST_NEIGHBOURS, LEAF = 8, 1024, 32
# Up to this width, float16 is too coarse for a scan of many rows, so only queries are costed.
NARROW = 4


def _build(material: Material) -> Screen:
    return BoxScreen(*material[:3])


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    job, rates = situation.job, situation.job.rates(RATES)
    runs = situation.machine.family == "cuda" and situation.tunable and situation.norm is not None
    if (
        runs
        and rival is None
        and situation.algorithm != "brute"
        and job.width <= WIDEST
        and job.k <= MOST_NEIGHBOURS
    ):
        visits = math.exp(min(costs.log_visits(job, LEAF), math.log(job.references)))
        query = visits * job.width * rates.visited_value + costs.refine(job, True, job.k)
        narrow = job.width <= NARROW
        cost = (
            Cost.of(0, 0, query)
            if narrow
            else Cost.of(job.references * rates.build_row, rates.call, query)
        )
        yield Offer(
            "GPU box screen",
            cost,
            (),
            _build,
            "boxes",
            has_kernels=True,
            fallbacks=(FLOAT64,) if situation.norm == 2 else (),
        )


def kernels() -> Needs:
    return ()
