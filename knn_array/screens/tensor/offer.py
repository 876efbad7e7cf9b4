"""When the GPU screen suits a job, and what it costs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from .. import costs
from ..costs import Cost
from ..offers import Material, Offer, Situation
from ..portable.offer import FLOAT32, FLOAT64, ROWS_PER_NEIGHBOUR
from ..protocol import Screen


class Rates(NamedTuple):
    """From data sheets. None is measured."""

    build_value: float = 0.05
    call: float = 1e6
    product: float = 4e-6
    score: float = 2.6e-4
    reopened_value: float = 0.13  # of a candidate's whole group


RATES = {"default": Rates()}


def _build(material: Material) -> Screen:
    from .screen import DeviceScreen

    return DeviceScreen(*material[:3])


def _offer(situation: Situation, width: int | None, surplus: float) -> Offer:
    job, rates = situation.job, situation.job.rates(RATES)
    width, candidates = width or job.width, job.k * surplus
    scan = job.references * (width * rates.product + rates.score)
    query = scan + candidates * width * rates.reopened_value + costs.refine(job, True, candidates)
    return Offer(
        "GPU screen", Cost.of(job.references * width * rates.build_value, rates.call, query), (),
        _build, "tensor", surplus=surplus, has_kernels=True,
        fallbacks=(FLOAT32, FLOAT64) if situation.norm == 2 else (),
        rescan=functools.partial(_offer, situation),
    )  # fmt: skip


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    job, runs = situation.job, situation.machine.family == "cuda" and situation.tunable
    if (
        runs
        and rival is None
        and situation.norm is not None
        and ROWS_PER_NEIGHBOUR * job.k <= job.references
    ):
        yield _offer(situation, None, 1.0)
