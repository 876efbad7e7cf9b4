"""Rank, filter and lay out the candidates that a scan finds.

A run is one query's scores so far, none of them negative. Runs are read and written LANES entries
at a time, so they need that many spare entries.
"""

import operator
from typing import Any

import numpy as np
from numba import types

from ....core.filters import is_inside
from ....core.selection import ABSENT
from ....devices.device import Array
from ..arguments import COUNTED, LANES, FilterKeys, Results
from .inputs import kernel, reads, record, writes
from .vectors import F32, I8, I32, I64, Memory, Value, Variable, Vectors, traced

# As an int32, this is above the bits of every score.
TOP = 2**31 - 1
# For each mask of LANES bits, this lists its set lanes and then the others.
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
    mine = values.load(0, COUNTED)
    covered = Variable(v.constant(0, I32, COUNTED))
    with v.loop(0, count) as j:
        covered.set(covered.get() + (mine > values.load(j)).to(I32))
    valid = v.constant(range(COUNTED), I32) < count.to(I32)
    return v.where(valid & (covered.get() < rank.to(I32)), mine, 0).reduce(v.maximum)


def _rank_by_halving(v: Vectors, values: Memory, count: Value, rank: Value, spare: Value) -> Value:
    """Find a ranked value by bisection. Both ends move to real entries, so ties end it early."""
    whole = count & -LANES
    last = v.where(
        v.constant(range(LANES), I32) < (count - whole).to(I32), values.load(whole, LANES), TOP
    )

    def split(middle: Any) -> list[Value]:
        """Return the count and the largest of the entries up to `middle`, and the least other."""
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
        enough = below >= rank
        close = below - rank <= spare
        low.set(v.where(enough, v.where(close, left, low.get()), right))
        high.set(v.where(enough, left, high.get()))
    return high.get()


@traced(types.float32)
def rank_value(
    v: Vectors, table: Memory, start: Value, count: Value, rank: Value, spare: Value
) -> Value:
    """Return the rank-th smallest of `count` entries, or one up to `spare` later.

    It works on the bit patterns, which order such floats as integers.
    """
    values = table.at(start, I32)
    result = Variable(v.constant(0, I32))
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
        length = held.get()
        ties = Variable(most - below.get())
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
    """Write the positions of the scores, smallest first, by counting how many are below each."""
    values = scores.at(0, I32)
    ranks = scratch
    taken = scratch.at(scratch.shape[1])
    with v.loop(0, count, 2 * LANES) as i:
        mine = values.load(i, 2 * LANES)
        below = Variable(v.constant(0, I32, 2 * LANES))
        with v.loop(0, count) as j:
            below.set(below.get() + (mine > values.load(j)).to(I32))
        ranks.store(i, below.get())
        taken.store(i, v.constant(range(2 * LANES), I32) + i)
    with v.loop(0, count) as i:
        rank = ranks.load(i)
        position = taken.load(rank)  # Equal scores share a rank, and follow one another.
        taken.store(rank, position + 1)
        order.store(position, i.to(I32))


KEYS = record(FilterKeys(reads(types.int32, 2), reads(types.int32, 3)))


def interval_of(intervals: Memory, query: Value, condition: Value) -> tuple[Value, Value]:
    """Return the two ends of one query's interval in a filter."""
    ends = intervals.at((query * intervals.shape[1] + condition) * 2)
    return ends.load(0), ends.load(1)


@traced(types.int64)
def passes(v: Vectors, keys: FilterKeys, query: Value, row: Value) -> Value:
    """Return 1 if a row passes a query's filter, and otherwise 0."""
    conditions, total = keys.rows.shape
    result = Variable(v.constant(1, I64))
    with v.loop(0, conditions) as condition:
        key = keys.rows.load(condition * total + row)
        result.set(result.get() & is_inside(key, *interval_of(keys.intervals, query, condition)))
    return result.get()


RESULTS = record(Results(writes(types.int64, 2), writes(types.int32, 1), writes(types.float32, 1)))


@kernel(RESULTS, writes(types.int64, 2), writes(types.float32, 2))
def rectangle_kernel(_: str) -> Any:
    """Make the kernel that pads candidates into a row for each query."""

    def rectangle(results: Results, ids: Array, out: Array) -> None:
        spans, found, floors = results
        width = np.uint64(ids.shape[1])
        for query in range(np.uint64(len(spans))):
            start = np.uint64(spans[query, 0])
            count = np.uint64(spans[query, 1])
            for i in range(width):
                ids[query, i] = found[start + i] if i < count else ABSENT
            for i in range(np.uint64(out.shape[1])):
                out[query, i] = floors[start + i] if i < count else np.inf

    return rectangle
