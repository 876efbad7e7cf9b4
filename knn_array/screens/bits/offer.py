"""When the bit screen suits a job, and what it costs."""

from collections.abc import Iterator
from typing import NamedTuple

from ...core.bits import EXACT_COUNT
from ...core.metrics import BIT_METRICS
from ...engines.engine import Needs
from .. import costs
from ..costs import Cost
from ..offers import Offer, Situation
from .screen import BitScreen, scan_kernel


class Rates(NamedTuple):
    build: float = 100e3
    build_byte: float = 1.0
    call: float = 150e3
    byte: float = 0.01
    row: float = 0.2
    neighbour: float = 400


RATES = {"default": Rates()}


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    job, metric, rates = situation.job, situation.metric, situation.job.rates(RATES)
    if (
        metric.form == "bits"
        and metric.bits < EXACT_COUNT
        and situation.machine.is_cpu
        and situation.tunable
    ):
        query = job.references * (job.width * rates.byte + rates.row) + job.k * rates.neighbour
        build = rates.build + job.references * job.width * rates.build_byte
        yield Offer(
            "bit screen",
            Cost.of(build, rates.call, query + costs.refine(job, False, job.k)),
            (scan_kernel(metric.name),),
            lambda material: BitScreen(metric, *material[1:3]),
            "bits",
            has_kernels=True,
            held=job.k,
        )


def kernels() -> Needs:
    return tuple(map(scan_kernel, BIT_METRICS))
