"""From one query's integer totals to its candidates.

A row's score is GAIN * SCALE * total - SQUARE, and it passes if that is above
-(BASE + REACH * RESIDUAL). Rows are tested in groups first, by each lane's best score.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

from numba import types

from ...engines.host.arguments import COUNTED
from ...engines.host.kernels.candidates import rank_value
from ...engines.host.kernels.vectors import (
    F32,
    I32,
    I64,
    Memory,
    Value,
    Variable,
    Vectors,
    lowest_bit,
    traced,
)
from .encoding import ROUNDING
from .layout import (
    BASE,
    GAIN,
    GROUP,
    HIDDEN,
    LENGTH,
    OWN,
    REACH,
    RESIDUAL,
    SCALE,
    SQUARE,
    TERMS,
    TILES,
)


class _Visit:
    """Emits code for one visit, which is the rows' stats, the first row and the number of rows."""

    def __init__(self, v: Vectors, name: str, visit: list[Any]) -> None:
        self.v = v
        self.tile = TILES[name]
        self.lanes = TILES[name].score_lanes
        self.is_dot = not name.endswith("gaps")
        stats, self.start, self.length = visit
        self.stats = [stats.at(kind * stats.shape[1] + self.start) for kind in range(3)]
        self.groups = (self.length + (GROUP - 1)) // GROUP

    def over_group(self, group: Value, combine: Any, term: Any, whole: bool) -> Value:
        """Combine term(group, offset) over a group's vectors. Only the last may not be whole."""
        if whole:
            terms = [term(group, offset) for offset in range(0, GROUP, self.lanes)]
            while len(terms) > 1:
                terms = list(map(combine, terms[::2], terms[1::2]))
            result: Value = terms[0]
            return result
        total = Variable(term(group, 0))
        with self.v.loop(self.lanes, self.length - group * GROUP, self.lanes) as offset:
            total.set(combine(total.get(), term(group, offset)))
        return total.get()

    def largest_by_group(self, term: Any) -> Iterator[tuple[Value, Value]]:
        """Emit the caller's code for each (group, the largest term in each of its lanes)."""
        v = self.v
        whole = self.length // GROUP
        with v.loop(0, whole) as group:
            yield group, self.over_group(group, v.maximum, term, whole=True)
        with v.when(whole < self.groups):
            yield whole, self.over_group(whole, v.maximum, term, whole=False)

    def stat(self, kind: int, group: Value, offset: Any) -> Value:
        result: Value = self.stats[kind].at(group * GROUP).load(offset, self.lanes)
        return result

    def score(self, totals: Memory, row: Value, gain: Value, group: Value, offset: Any) -> Value:
        """Return the scores of one vector of rows, for the query in that `row` of the tile."""
        panel = self.tile.panel
        here = totals.at(group * (GROUP * self.tile.rows) + row * panel)
        cell = (offset & -panel) * self.tile.rows + (offset & panel - 1)
        total = here.load(cell, self.lanes).to(F32)
        square = self.stat(SQUARE, group, offset)
        if not self.is_dot:
            return -total - square
        return self.v.fma(total * self.stat(SCALE, group, offset), gain, -square)

    def bar(self, terms: list[Value], residual: Value) -> Value:
        return self.v.fma(residual, -terms[REACH], -terms[BASE])

    def estimates(
        self, terms: list[Value], caution: Value, score: Value, residual: Value
    ) -> tuple[Value, Value]:
        """Return a proved floor under a row's distance, and a guess that is seldom below it."""
        v = self.v
        near = -score
        guess = -score
        if self.is_dot:
            square = v.maximum(v.fma(residual, residual, terms[LENGTH]) - score, 0.0)
            near = v.sqrt(square)
            guess = v.sqrt(square + terms[HIDDEN])
        lost = residual + terms[OWN]
        floor = v.maximum(near * (1 - ROUNDING) - lost * (1 + ROUNDING), 0.0)
        return floor, v.fma(lost, caution, guess * (1 + 4 * ROUNDING))


def _terms_of(terms: Memory, query: Value) -> list[Value]:
    return [terms.load(query * TERMS + kind) for kind in range(HIDDEN + 1)]


@traced()
def largest_residuals(v: Vectors, name: str, visit: list[Any], peaks: Memory) -> None:
    """Store the largest residual in each lane of each group of a visit."""
    rows = _Visit(v, name, visit)
    for group, peak in rows.largest_by_group(functools.partial(rows.stat, RESIDUAL)):
        peaks.store(group * rows.lanes, peak)


@traced(types.int64)
def passing_groups(
    v: Vectors,
    name: str,
    visit: list[Any],
    totals: Memory,
    row: Value,
    terms: Memory,
    query: Value,
    peaks: Memory,
    bests: Memory,
) -> Value:
    """Return a bit for each group in which a row may pass, and store each lane's best score."""
    rows = _Visit(v, name, visit)
    own = _terms_of(terms, query)
    bits = Variable(v.constant(0, I64))
    for group, best in rows.largest_by_group(functools.partial(rows.score, totals, row, own[GAIN])):
        bests.store(group * rows.lanes, best)
        passes = best > rows.bar(own, peaks.load(group * rows.lanes, rows.lanes))
        bits.set(bits.get() | (passes.mask() != 0).to(I64) << group)
    return bits.get()


@traced(types.float32)
def first_guess(
    v: Vectors,
    name: str,
    visit: list[Any],
    totals: Memory,
    row: Value,
    terms: Memory,
    query: Value,
    caution: Value,
    peaks: Memory,
    bests: Memory,
    rank: Value,
) -> Value:
    """Guess the rank-th distance in a visit, or return infinity.

    The lanes' best rows are distinct, so the guesses at their distances, folded down to a few for
    each rank, give one cheaply.
    """
    passing_groups.trace(v, name, visit, totals, row, terms, query, peaks, bests)
    rows = _Visit(v, name, visit)
    own = _terms_of(terms, query)
    enough = v.maximum(4 * rank, COUNTED)
    count = rows.groups * rows.lanes
    kept = v.minimum((enough + (rows.lanes - 1)) & -rows.lanes, count)
    slot = Variable(count * 0)
    with v.loop(0, count, rows.lanes) as j:
        best = bests.load(j, rows.lanes)
        peak = peaks.load(j, rows.lanes)
        guess = rows.estimates(own, caution, best, peak)[1]
        before = bests.load(slot.get(), rows.lanes)
        bests.store(slot.get(), v.where(j < kept, guess, v.minimum(guess, before)))
        slot.set(v.where(slot.get() + rows.lanes < kept, slot.get() + rows.lanes, 0))
    result = Variable(v.constant(math.inf, F32))
    with v.when(3 * rank <= 2 * kept):
        result.set(rank_value.trace(v, bests, v.constant(0, I64), kept, rank, rank // 8))
    return result.get()


@traced(types.int64)
def passing_rows(
    v: Vectors,
    name: str,
    visit: list[Any],
    totals: Memory,
    row: Value,
    group: Value,
    terms: Memory,
    query: Value,
    scores: Memory,
) -> Value:
    """Return a bit for each row of a group that passes, and store their scores."""
    rows = _Visit(v, name, visit)
    own = _terms_of(terms, query)
    bits = Variable(v.constant(0, I64))

    def mark(group: Value, offset: Any) -> Value:
        score = rows.score(totals, row, own[GAIN], group, offset)
        scores.store(offset, score)
        return (score > rows.bar(own, rows.stat(RESIDUAL, group, offset))).mask() << offset

    for whole in (True, False):
        with v.when((group < rows.length // GROUP) == int(whole)):
            bits.set(rows.over_group(group, operator.or_, mark, whole))
    return bits.get()


@traced(types.int64)
def collect_group(
    v: Vectors,
    name: str,
    visit: list[Any],
    totals: Memory,
    row: Value,
    group: Value,
    allowed: Value,
    terms: Memory,
    query: Value,
    caution: Value,
    scores: Memory,
    buffers: list[Memory],
    held: Value,
) -> Value:
    """Append the rows that pass, and have a bit in `allowed`, to the query's buffers.

    Those hold its floors, guesses and positions. Returns its count.
    """
    rows = _Visit(v, name, visit)
    own = _terms_of(terms, query)
    count = Variable(held)
    near = passing_rows.trace(v, name, visit, totals, row, group, terms, query, scores)
    bits = Variable(near & allowed)
    with v.repeat(lambda: bits.get() != 0):
        lane = lowest_bit.trace(v, bits.get())
        slot = group * GROUP + lane
        found = rows.estimates(own, caution, scores.load(lane), rows.stats[RESIDUAL].load(slot))
        for buffer, value in zip(buffers, (*found, (rows.start + slot).to(I32)), strict=True):
            buffer.store(query * buffer.shape[1] + count.get(), value)
        bits.set(bits.get() & (bits.get() - 1))
        count.set(count.get() + 1)
    return count.get()
