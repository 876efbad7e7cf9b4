"""Rank short runs of scores, none of them negative, with few branches on the data.

Runs are read and written LANES entries at a time, so they need as many to spare.
"""

import operator
from typing import Any

from numba import types

from .layout import COUNTED, LANES
from .vectors import F32, I8, I32, I64, Memory, Value, Variable, Vectors, traced

TOP = 2**31 - 1
# For each mask of LANES bits, its set lanes and then the others.
_SET_FIRST = [
    lane
    for mask in range(1 << LANES)
    for lane in sorted(range(LANES), key=lambda i: ~mask >> i & 1)
]


def append_marked(
    v: Vectors, mask: Value, scores: Value, ids: Value, run: list[Memory], held: Value
) -> Value:
    """Append the marked lanes to the run's scores and ids, and return its new length."""
    lanes = v.table("set_lanes_first", _SET_FIRST, I8).load(mask * LANES, LANES).to(I32)
    run[0].store(held, scores.permuted(lanes))
    run[1].store(held, ids.permuted(lanes))
    return held + v.count_bits(mask)


def _rank_by_counting(v: Vectors, values: Memory, count: Value, rank: Value) -> Value:
    mine, covered = values.load(0, COUNTED), Variable(v.constant(0, I32, COUNTED))
    with v.loop(0, count) as j:
        covered.set(covered.get() + (mine > values.load(j)).to(I32))
    valid = v.constant(range(COUNTED), I32) < count.to(I32)
    return v.where(valid & (covered.get() < rank.to(I32)), mine, 0).reduce(v.maximum)


def _rank_by_halving(v: Vectors, values: Memory, count: Value, rank: Value, spare: Value) -> Value:
    """Both ends are moved to entries of the run, so that ties end the search early."""
    whole = count & -LANES
    last = v.where(
        v.constant(range(LANES), I32) < (count - whole).to(I32), values.load(whole, LANES), TOP
    )

    def split(middle: Any) -> list[Value]:
        """How many entries are at most `middle`, the largest of them, and the least of the rest."""
        totals = [Variable(v.constant(first, I32, LANES)) for first in (0, 0, TOP)]
        combiners = operator.add, v.maximum, v.minimum

        def add(x: Value) -> None:
            above = x > middle
            terms = above.to(I32), v.where(above, 0, x), v.where(above, x, TOP)
            for total, combine, term in zip(totals, combiners, terms, strict=True):
                total.set(combine(total.get(), term))

        add(last)
        with v.loop(0, whole, LANES) as j:
            add(values.load(j, LANES))
        above, *ends = (t.get().reduce(c) for t, c in zip(totals, combiners, strict=True))
        return [whole + LANES - above, *ends]

    low, high = Variable(split(-1)[2]), Variable(split(TOP - 1)[1])
    with v.repeat(lambda: low.get() < high.get()):
        below, left, right = split(low.get() + (high.get() - low.get()) // 2)
        enough, close = below >= rank, below - rank <= spare
        low.set(v.where(enough, v.where(close, left, low.get()), right))
        high.set(v.where(enough, left, high.get()))
    return high.get()


@traced(types.float32)
def rank_value(
    v: Vectors, table: Memory, start: Value, count: Value, rank: Value, spare: Value
) -> Value:
    """The rank-th smallest of `count` entries, or one up to `spare` later.

    It works on the bit patterns, which order such floats as integers.
    """
    values, result = table.at(start, I32), Variable(v.constant(0, I32))
    with v.builder.if_else((count <= COUNTED).llvm) as (few, many):
        with few:
            result.set(_rank_by_counting(v, values, count, rank))
        with many:
            result.set(_rank_by_halving(v, values, count, rank, spare))
    return result.get().bits_as(F32)


@traced(types.int64)
def keep_up_to(v: Vectors, run: list[Memory], count: Value, limit: Value, most: Value) -> Value:
    """Keep the scores below the limit, and those at it while the run is shorter than `most`."""
    held, below = Variable(v.constant(0, I64)), Variable(v.constant(0, I64))
    with v.loop(0, count, LANES) as j:
        valid = v.constant(range(LANES), I32) < (count - j).to(I32)
        scores, ids = (part.load(j, LANES) for part in run)
        below.set(below.get() + v.count_bits((valid & (scores < limit)).mask()))
        marks = (valid & (scores <= limit)).mask()
        held.set(append_marked(v, marks, scores, ids, run, held.get()))
    with v.when(held.get() > most, likely=False):
        length, ties = held.get(), Variable(most - below.get())
        held.set(v.constant(0, I64))
        with v.loop(0, length) as i:
            tied = run[0].load(i) == limit
            for part in run:
                part.store(held.get(), part.load(i))
            held.set(held.get() + ((tied == 0) | (ties.get() > 0)).to(I64))
            ties.set(ties.get() - tied.to(I64))
    return held.get()


@traced()
def rank_all(v: Vectors, scores: Memory, count: Value, scratch: Memory, order: Memory) -> None:
    """The positions of the scores, smallest first, by counting how many are below each."""
    values, ranks, taken = scores.at(0, I32), scratch, scratch.at(scratch.shape[1])
    with v.loop(0, count, 2 * LANES) as i:
        mine, below = values.load(i, 2 * LANES), Variable(v.constant(0, I32, 2 * LANES))
        with v.loop(0, count) as j:
            below.set(below.get() + (mine > values.load(j)).to(I32))
        ranks.store(i, below.get())
        taken.store(i, v.constant(range(2 * LANES), I32) + i)
    with v.loop(0, count) as i:
        rank = ranks.load(i)
        position = taken.load(rank)  # equal scores share a rank, and follow one another
        taken.store(rank, position + 1)
        order.store(position, i.to(I32))
