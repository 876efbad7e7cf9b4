"""Rank short runs of scores, none of them negative, with few branches on the data."""

from __future__ import annotations

import operator
from typing import Any

from numba import types

from .vectors import F32, I8, I32, I64, Memory, Value, Variable, Vectors, traced

LANES = 8  # runs are read and written this many entries at a time, so they need as many to spare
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


@traced(types.float32)
def rank_value(
    v: Vectors, table: Memory, start: Value, count: Value, rank: Value, spare: Value
) -> Value:
    """The rank-th smallest of `count` entries, or one up to `spare` later.

    Bisects on the bit patterns, which order such floats as integers.
    """
    values, top = table.at(start, I32), 2**31 - 1
    whole = count & -LANES
    last = v.constant(range(LANES), I32) < (count - whole).to(I32)

    def over_values(first: int, combine: Any, term: Any) -> Value:
        total = Variable(v.where(last, term(values.load(whole, LANES)), first))
        with v.loop(0, whole, LANES) as j:
            total.set(combine(total.get(), term(values.load(j, LANES))))
        return total.get().reduce(combine)

    low = Variable(over_values(top, v.minimum, lambda x: x))
    high = Variable(over_values(0, v.maximum, lambda x: x))
    with v.repeat(lambda: low.get() < high.get()):
        middle = low.get() + (high.get() - low.get()) // 2
        below = over_values(0, operator.add, lambda x: (x <= middle).to(I32)).to(I64)
        enough, close = below >= rank, below - rank <= spare
        low.set(v.where(enough, v.where(close, middle, low.get()), middle + 1))
        high.set(v.where(enough, middle, high.get()))
    return over_values(0, v.maximum, lambda x: v.where(x <= high.get(), x, 0)).bits_as(F32)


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
        place = taken.load(rank)  # equal scores share a rank, and follow one another
        taken.store(rank, place + 1)
        order.store(place, i.to(I32))
