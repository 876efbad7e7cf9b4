"""When the stream screen suits a job, and what it costs."""

from collections.abc import Iterator
from typing import NamedTuple

from ...engines.engine import Needs
from ...engines.host.kernels.layout import PADDING, VECTORS
from ...engines.host.products import PRODUCTS
from ..costs import Cost
from ..offers import Material, Offer, Situation
from ..portable import offer as portable
from .screen import StreamScreen


class Rates(NamedTuple):
    build: float = 150e3
    call: float = 300e3
    value: float = 0.3  # of the references, for each batch
    row: float = 5
    product: float = 0.026
    score: float = 1.2


RATES = {"default": Rates(), "avx512": Rates(18e3, 160e3, 0.19, 3.8, 0.011, 0.98)}
# The queries of a batch stay in the L2 cache.
BATCH = 96


def _build(material: Material) -> StreamScreen:
    return StreamScreen(*material[:3])


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    job, metric, rates = situation.job, situation.metric, situation.job.rates(RATES)
    suits = situation.norm == 2 and metric.lift is None and metric.coordinates(job.width) >= PADDING
    if rival is not None or not (suits and situation.machine.is_cpu and situation.tunable):
        return
    batch, surplus = min(job.queries, BATCH), portable.float_surplus(situation)
    pair = job.width * rates.product * (batch + -batch % VECTORS) / batch + rates.score
    scan = job.references * ((job.width * rates.value + rates.row) / batch + pair)
    yield Offer(
        "stream screen",
        Cost.of(rates.build, rates.call, scan + portable.selecting(job, True, job.width, surplus)),
        (*situation.exact, PRODUCTS),
        _build,
        "stream",
        surplus=surplus,
        has_kernels=True,
        batch=BATCH,
        fallbacks=(portable.FLOAT64,),
        checks=True,
        blurred=True,
    )


def kernels() -> Needs:
    return (PRODUCTS,)
