"""When the portable screen suits a job, and what it costs."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...core.rows import Rows
from ...engines.engine import Needs
from .. import costs
from ..costs import Cost, Job
from ..offers import Fallback, Material, Offer, Situation
from .screen import PortableScreen


class Rates(NamedTuple):
    build: float = 150e3
    build_row: float = 40
    build_value: float = 2.0
    call: float = 300e3
    product: float = 0.024  # of one pair of values
    read: float = 0.2  # a value of the table, for a tile of queries
    score: float = 0.6
    query: float = 900
    query_value: float = 3
    first_score: float = 2  # more for each of the first rows, whose groups are small
    candidate: float = 150
    neighbour_row: float = 0.025  # groups shrink as k grows


RATES = {
    "default": Rates(),
    "avx512": Rates(22e3, 15, 0.98, 170e3, 0.023, 0.3, 0.6, 120, 4.2, 1.3, 18, 0.0063),
    "cuda": Rates(0, 0, 0.05, 2e6, 5e-5, 0, 3e-3, 0, 0, 0, 10, 0),  # from data sheets
}
FIRST_ROWS, MOST_GROUPED_ROWS = 1000, 200_000
# NumPy's refine is so dear that too hopeful a surplus costs more than too careful a one.
CAUTION = 6
# Off a CPU, a screen pays only with this many references for each neighbour.
ROWS_PER_NEIGHBOUR = 8


def _table_bytes(count: int, width: int) -> int:
    return 4 * count * (width + 1)


def build(material: Material, queries: Rows | None = None) -> PortableScreen:
    space, rows, members, allowance = material[:4]
    return PortableScreen(
        space, rows, members, stored=_table_bytes(len(rows), space.width) <= allowance
    )


def _build_fine(material: Material, queries: Rows) -> PortableScreen:
    near = material.space.centred_on(queries)
    return PortableScreen(near, material.rows, material.members, fine=True, stored=False)


FLOAT32, FLOAT64 = Fallback("portable", build), Fallback(None, _build_fine)


def float_surplus(situation: Situation) -> float:
    return max(1.0, situation.blur.float_twins * situation.job.references / situation.job.k)


def selecting(job: Job, tuned: bool, width: int, surplus: float) -> float:
    """All of a query's work but its scores."""
    rates = job.rates(RATES)
    rows = min(job.references, MOST_GROUPED_ROWS)
    neighbour = rates.candidate * surplus + rates.neighbour_row * rows
    first = rates.first_score * min(job.references, FIRST_ROWS)
    candidates = job.k * (surplus if tuned else 1 + CAUTION * (surplus - 1)) + 1
    query = rates.query + rates.query_value * width + first + job.k * neighbour
    return query + costs.refine(job, tuned, candidates)


def _offer(situation: Situation, tuned: bool, width: int | None, surplus: float) -> Offer:
    job, rates = situation.job, situation.job.rates(RATES)
    width = width or job.width
    row = width * (rates.product + rates.read / min(job.queries, costs.SHARING)) + rates.score
    cost = Cost.of(
        rates.build + job.references * (rates.build_row + width * rates.build_value),
        rates.call,
        job.references * row + selecting(job, tuned, width, surplus),
    )
    return Offer(
        "portable screen",
        cost,
        situation.exact if tuned else (),
        build,
        "portable",
        surplus=surplus,
        fallbacks=(FLOAT64,),
        blurred=True,
        rescan=functools.partial(_offer, situation, tuned),
    )


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    job = situation.job
    if situation.norm != 2 or rival is not None:
        return
    if situation.machine.is_cpu or (
        not situation.tunable and ROWS_PER_NEIGHBOUR * job.k <= job.references
    ):
        surplus = float_surplus(situation)
        yield _offer(situation, False, None, surplus)
        if situation.exact:
            yield _offer(situation, True, None, surplus)


def kernels() -> Needs:
    return ()
