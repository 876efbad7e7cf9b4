"""When the byte and word screens suit a job, and what they cost."""

import functools
import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

from ...engines.engine import Needs
from ...engines.host import cpu
from ...engines.host.buffers import RECTANGLE
from .. import costs
from ..costs import NS, Cost
from ..offers import Material, Offer, Situation
from ..portable.offer import FLOAT32, FLOAT64
from .guide import Guide
from .kernels.layout import TILES
from .screen import IntegerScreen, integer_kernels


class Rates(NamedTuple):
    build: float = 200e3
    build_row: float = 25
    build_value: float = 0.35
    build_byte: float = 0.15
    call: float = 120e3
    product: float = 0.0068  # of one byte of a row with a query
    read: float = 0.03  # the same byte, where a single query waits for memory
    score: float = 0.15
    review: float = 200  # of a query's buffer
    query_value: float = 1
    candidate: float = 15  # at each review


RATES = {
    "default": Rates(),
    "avx512": Rates(24e3, 6.7, 0.3, 0.071, 79e3, 0.0025, 0.025, 0.083, 83, 0.12, 2.6),
}
FIRST_REVIEW_ROWS = 1024
# The rounding of a distance, as a share of the spread of distances in one dimension. For words it
# grows with the root of the width.
BYTE_ROUNDING, WORD_ROUNDING = 0.041, 2e-5
ROW_BYTES = 32  # beyond its codes


class Coding(NamedTuple):
    name: str
    operation: str
    norm: float
    size: int


KINDS = Coding("byte", "dot", 2, 1), Coding("word", "words", 2, 2), Coding("byte", "gaps", 1, 1)


def _build(codes: Coding, material: Material) -> IntegerScreen:
    space, rows, members, _, sketch = material
    guide = None if sketch is None else Guide(sketch, rows, members, space.width * codes.size)
    return IntegerScreen(space, rows, members, codes.operation, guide)


def _surplus(situation: Situation, codes: Coding) -> float:
    """The spread of the distances shrinks as the dimension grows, and their rounding does not."""
    job, blur, normal = situation.job, situation.blur, NormalDist()
    share = min(job.k / job.references, 0.999)
    rounding = BYTE_ROUNDING if codes.size == 1 else WORD_ROUNDING * math.sqrt(job.width)
    passing = normal.cdf(normal.inv_cdf(share) + rounding * math.sqrt(blur.dimension))
    return max(passing, blur.byte_twins if codes.size == 1 else blur.word_twins) / share


def _offer(situation: Situation, codes: Coding, narrowed: int | None, surplus: float) -> Offer:
    job, rates = situation.job, situation.job.rates(RATES)
    width = narrowed or job.width
    row_bytes = width * codes.size
    scan = job.references * (
        row_bytes * (rates.product + rates.read / min(job.queries, costs.FEW) ** 2) + rates.score
    )
    reviews = 2 + math.log2(max(1, job.references / FIRST_REVIEW_ROWS))
    candidates = min(job.k * surplus + 1, job.references) ** 0.9 * (3 + reviews)
    keeping = rates.review * reviews + rates.query_value * width + rates.candidate * candidates
    row = rates.build_row + width * rates.build_value + row_bytes * rates.build_byte
    cost = Cost.of(
        rates.build + job.references * row,
        rates.call,
        scan + keeping + costs.finish(job, surplus),
    )
    return Offer(
        f"{codes.name} screen",
        cost,
        (*situation.exact, RECTANGLE, *integer_kernels(codes.operation)),
        functools.partial(_build, codes),
        codes,
        job.references * (row_bytes + ROW_BYTES),
        surplus,
        has_kernels=True,
        fallbacks=(FLOAT32, FLOAT64) if codes.norm == 2 else (),
        rescan=functools.partial(_offer, situation, codes),
        blurred=True,
        coarse=codes.size == 1,
        skippable=(row_bytes, scan * NS),
    )


def _kinds(family: str) -> list[Coding]:
    return [it for it in KINDS if f"{family.replace('avxvnni', 'avx2')}_{it.operation}" in TILES]


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    for codes in _kinds(situation.machine.family) if situation.tunable and rival is None else ():
        if codes.norm == situation.norm:
            yield _offer(situation, codes, None, _surplus(situation, codes))


def kernels() -> Needs:
    operations = [it.operation for it in _kinds(cpu.family())]
    return RECTANGLE, *(kernel for it in operations for kernel in integer_kernels(it))
