"""The kernel that searches the k-d tree, from each query's own leaf outwards.

Boxes are grouped FAN to a node, so that one vector tests them all. Rows that score below the
limit join a run, and the limit is tightened whenever the run has grown well past k.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from ...devices.device import Array
from ...engines.host.arguments import LANES, FilterKeys, Results
from ...engines.host.kernels.candidates import (
    KEYS,
    RESULTS,
    append_marked,
    interval_of,
    keep_up_to,
    passes,
    rank_all,
    rank_value,
)
from ...engines.host.kernels.inputs import helper, kernel, reads, record, writes
from ...engines.host.kernels.vectors import (
    I8,
    I32,
    I64,
    Memory,
    Value,
    Variable,
    Vectors,
    lowest_bit,
    traced,
)
from ..partition import BLOCK
from ..partition_kernels import box_gap, vector_norm
from .screen import BLOCKS_AT_ONCE, FAN, Tree, TreeQueries, TreeScratch

# Measuring this many values costs as much as tightening the limit, which is then worth doing.
TIGHTENING_WORK = 3000
# Every row scores below this limit, which float32 holds.
EVERYTHING = 2.0**120
# Ranking takes quadratic time. Up to this k, it saves more than that in the final sort.
MOST_RANKED = 320
u = np.uint64  # An unsigned index spares Numba's test for a negative one.


def _read_variant(v: Vectors, variant: str, points: Memory) -> tuple[str, Value, bool]:
    """Return the norm, the width, and whether the kernel is for that width alone."""
    norm, _, few = variant.partition(" ")
    return norm, v.constant(int(few), I64) if few else points.shape[1], bool(few)


@traced(types.int64)
def _score_blocks(
    v: Vectors,
    variant: str,
    blocks: Memory,
    rows: Memory,
    first: Value,
    stop: Value,
    points: Memory,
    query: Value,
    limit: Value,
    run: list[Memory],
    count: Value,
) -> Value:
    (norm, width, few) = _read_variant(v, variant, points)
    held = Variable(count)
    point = points.at(query * width)
    with v.loop(first, stop) as block:
        here = blocks.at(block * width * BLOCK)
        score = vector_norm(
            v, norm, width, BLOCK, lambda j: here.load(j * BLOCK, BLOCK) - point.load(j)
        )
        halves = [score.shuffle(range(lane, lane + LANES)) for lane in (0, LANES)]
        masks = [(half < limit).mask() for half in halves]
        # With few features, appending nothing is quicker than a wrong guess at this branch.
        with v.when((masks[0] | masks[1] | int(few)) != 0):
            for i, (mask, half) in enumerate(zip(masks, halves, strict=True)):
                ids = rows.load(block * BLOCK + i * LANES, LANES)
                held.set(append_marked(v, mask, half, ids, run, held.get()))
    return held.get()


@traced(types.int64)
def _score_boxes(
    v: Vectors,
    variant: str,
    boxes: Memory,
    node: Value,
    points: Memory,
    query: Value,
    limit: Value,
    scores: Memory,
    level: Value,
) -> Value:
    norm, width, _ = _read_variant(v, variant, points)
    sides = boxes.at(node * width * (2 * FAN))
    point = points.at(query * width)

    def gap(j: Value) -> Value:
        low, high = (sides.load((2 * j + side) * FAN, FAN) for side in (0, 1))
        return box_gap(v, low, high, point.load(j).spread(FAN))

    score = vector_norm(v, norm, width, FAN, gap)
    scores.store(level * FAN, score)
    return (score < limit).mask()


@traced(types.int64)
def _may_pass(v: Vectors, queries: TreeQueries, query: Value, node: Value) -> Value:
    """Return a bit for each of a node's boxes whose keys could pass the query's filter."""
    ranges = queries.key_ranges
    conditions = ranges.shape[1]
    bits = Variable(v.constant(-1, I64))
    with v.loop(0, conditions) as condition:
        low, high = interval_of(queries.keys.intervals, query, condition)
        ends = ranges.at((node * conditions + condition) * (2 * FAN))
        reaches_low, is_below_high = (
            (ends.load(FAN, FAN) >= low).mask(),
            (ends.load(0, FAN) < high).mask(),
        )
        either, both = reaches_low | is_below_high, reaches_low & is_below_high
        bits.set(bits.get() & v.where(low > high, either, both))
    return bits.get()


@traced(types.int64)
def _nearest_box(v: Vectors, scores: Memory, level: Value, waiting: Value) -> Value:
    """Return the box with the least score, of those at a level that have a bit in `waiting`."""
    bits = v.constant(1, I32, FAN) << v.constant(range(FAN), I32)
    own = v.where((bits & waiting) != 0, scores.load(level * FAN, FAN), math.inf)
    return lowest_bit.trace(v, (own == own.reduce(v.minimum)).mask() & waiting)


@traced()
def _fetch(v: Vectors, tables: list[Memory], query: Value) -> None:
    """Start fetching a later query's row of each table: queries are taken in no order."""
    for table in tables:
        row = table.at(0, I8).at(query * table.stride)
        v.prefetch(row)
        if len(table.shape) > 1:
            v.prefetch(row.at(table.stride - 1))


class _Rounding(NamedTuple):
    """A row within r of the query measures at most (r + absolute) * relative."""

    squared: bool  # A score is the square of that measure.
    absolute: float
    relative: float


@helper
def rounding_of(squared: bool, points: Array, query: int, width: int) -> _Rounding:
    """Return the rounding of one query's float32 scores."""
    absolute = 2.0**-40
    for j in range(width):
        absolute += abs(points[u(query), j]) * 2.0**-22
    return _Rounding(squared, absolute, 1 + (width + 8) * 2.0**-22)


@helper
def _length(rounding: _Rounding, score: Any) -> Any:
    return math.sqrt(score) if rounding.squared else score


@helper
def score_at(rounding: _Rounding, reach: float) -> Any:
    """Return the score of a row at that distance."""
    return np.float32(min(reach * reach if rounding.squared else reach, EVERYTHING))


@helper
def _past(rounding: _Rounding, score: Any) -> Any:
    """Return a limit that gives a horizon beyond a row with this score."""
    return score_at(
        rounding, (_length(rounding, score) + 3 * rounding.absolute) * rounding.relative**3
    )


@helper
def _tighten(
    queries: TreeQueries,
    scratch: TreeScratch,
    rounding: _Rounding,
    limit: Any,
    held: int,
    spare: int,
) -> tuple[Any, int]:
    """Lower the limit to just past the k-th score, or one up to `spare` later, and cut the run."""
    run = (scratch.scores, scratch.ids)
    kth = rank_value(scratch.scores, 0, held, queries.k, spare)
    limit = min(limit, _past(rounding, kth))
    held = keep_up_to(run, held, limit, held)
    if held > queries.capacity:  # There are too many ties, so the query will be retried.
        return kth, keep_up_to(run, held, kth, queries.k + spare)
    return limit, held


@helper
def _rank(
    queries: TreeQueries, scratch: TreeScratch, rounding: _Rounding, limit: Any, held: int
) -> tuple[Any, int]:
    """Fill in `ranked`, and keep only the k best and their near ties."""
    scores = scratch.scores
    ranked = scratch.ranked
    kept = queries.k
    rank_all(scores, held, scratch.counts, ranked)
    if held <= kept:
        return limit, held
    beyond = _past(rounding, scores[u(ranked[u(kept - 1)])])
    while kept < min(held, queries.capacity) and scores[u(ranked[u(kept)])] < beyond:
        kept += 1
    return (scores[u(ranked[u(kept)])] if kept < held else limit), kept


@helper
def _filtered(keys: FilterKeys, query: int, scratch: TreeScratch, kept: int, held: int) -> int:
    """Drop those of the run's rows from `kept` on that do not pass. Returns its length."""
    for i in range(kept, held):
        scratch.scores[kept] = scratch.scores[i]
        scratch.ids[kept] = scratch.ids[i]
        kept += passes(keys, query, scratch.ids[i])
    scratch.refused[0] += held - kept
    return kept


def _walk_for(variant: str) -> Any:
    few = " " in variant

    @helper
    def next_leaf(
        tree: Tree,
        queries: TreeQueries,
        query: int,
        scratch: TreeScratch,
        limit: Any,
        node: int,
        top: int,
    ) -> tuple[int, int, int]:
        """Return the next leaf after `node` whose box is below the limit or -1, `top`, and the
        work.

        Leaves are at level 0, and `top` is the highest level that the walk has reached.
        """
        points = queries.points
        boxes = tree.boxes
        levels = tree.levels
        scores = scratch.box_scores
        waiting = scratch.waiting
        level = work = 0
        while level < len(levels):
            # The walk is new to this level, so every sibling is still to be visited.
            if level == top:
                parent = levels[u(level)] + (node >> 3)
                near = _score_boxes(variant, boxes, parent, points, query, limit, scores, level)
                near &= _may_pass(queries, query, parent)
                waiting[u(level)] = near & ~(1 << (node & (FAN - 1)))
                top += 1
            if waiting[u(level)] == 0:
                node = node >> 3
                level = level + 1
                continue
            # A query far from the rows that pass would tighten its limit slowly in any other order.
            if len(queries.key_ranges):
                child = _nearest_box(scores, level, waiting[u(level)])
            else:
                child = lowest_bit(waiting[u(level)])
            waiting[u(level)] ^= 1 << child
            if scores[u(level), u(child)] < limit:
                node = node & -FAN | child
                if level == 0:
                    return node, top, work
                level -= 1
                below = levels[u(level)] + node
                near = _score_boxes(variant, boxes, below, points, query, limit, scores, level)
                waiting[u(level)] = near & _may_pass(queries, query, below)
                node = node * FAN
                work = work + 2 * FAN
        return -1, top, work

    @helper
    def walk(
        tree: Tree,
        queries: TreeQueries,
        query: int,
        leaf: int,
        scratch: TreeScratch,
        rounding: _Rounding,
        limit: Any,
        fixed: bool,
    ) -> tuple[Any, int]:
        """Gather the run of one query, from its own leaf outwards. Returns the limit and the
        run's length. A `fixed` limit stays, or falls to 0 if the run outgrows its capacity."""
        points = queries.points
        k = queries.k
        run = (scratch.scores, scratch.ids)
        held = top = work = due = 0
        tighten_at = queries.capacity + 1 if fixed else k + 2 + k // 2
        first = tree.starts[u(leaf)]
        while leaf >= 0 and limit > 0:
            last = min(tree.starts[u(leaf + 1)], first + BLOCKS_AT_ONCE)
            before = held
            held = _score_blocks(
                variant, tree.blocks, tree.rows, first, last, points, query, limit, run, held
            )
            if len(queries.keys.rows):
                held = _filtered(queries.keys, query, scratch, before, held)
            work = work + (last - first) * BLOCK
            first = last
            if fixed:
                if held >= tighten_at:
                    return np.float32(0), 0
            elif held >= tighten_at or (work > due and held > k + 1 + k // 8):
                spare = (k + 3) // 4 if few else k // 16
                limit, held = _tighten(queries, scratch, rounding, limit, held, spare)
                tighten_at = held + 2 + k + min(k, BLOCK) // 2
                due = work + TIGHTENING_WORK // points.shape[1] + 2 * k
            if first == tree.starts[u(leaf + 1)]:
                leaf, top, measured = next_leaf(tree, queries, query, scratch, limit, leaf, top)
                work = work + measured
                first = tree.starts[u(max(leaf, 0))]
        return limit, held

    return walk


TREE = record(
    Tree(
        reads(types.float32, 3),
        reads(types.int32, 1),
        reads(types.int64, 1),
        reads(types.float32, 4),
        reads(types.int64, 1),
    )
)


@kernel(
    TREE,
    record(
        TreeQueries(
            reads(types.float32, 2),
            reads(types.int32, 1),
            reads(types.uint32, 1),
            writes(types.float64, 1),
            types.int64,
            types.int64,
            types.int64,
            KEYS,
            reads(types.int32, 4),
            types.int64,
        )
    ),
    record(
        TreeScratch(
            writes(types.float32, 1),
            writes(types.int32, 1),
            writes(types.int32, 1),
            writes(types.int32, 2),
            writes(types.float32, 2),
            writes(types.int64, 1),
            writes(types.int64, 1),
        )
    ),
    RESULTS,
)
def search_kernel(variant: str) -> Any:
    """Make the search for a variant, which is a norm and, for few features, their number."""
    norm, _, few = variant.partition(" ")
    squared = norm == "2"
    fixed_width = int(few or 0)
    walk = _walk_for(variant)

    def search(tree: Tree, queries: TreeQueries, scratch: TreeScratch, results: Results) -> None:
        """Find each query's k best and their near ties, or all within its finite horizon."""
        points, order, homes, horizons, k, capacity = queries[:6]
        width = fixed_width or points.shape[1]
        filled = scratch.refused[0] = 0
        for turn in range(len(order)):
            # The queries so far, with a margin, show whether all of them would refuse too many.
            if scratch.refused[0] > queries.most_refused * min(1.0, turn / len(order) + 1 / 16):
                scratch.refused[0] = queries.most_refused + 1
                return
            query = np.int64(order[turn])
            later = u(min(turn + 2, len(order) - 1))
            _fetch((points, horizons, results.spans), np.int64(order[later]))
            rounding = rounding_of(squared, points, query, width)
            _, absolute, relative = rounding
            fixed = k == 0 or (horizons[u(query)] < np.inf and not queries.may_tighten)
            home = np.int64(homes[turn])
            first = score_at(rounding, (horizons[u(query)] + absolute) * relative)
            limit, held = walk(tree, queries, query, home, scratch, rounding, first, fixed)

            if not fixed and held > k and (k > MOST_RANKED or held > min(capacity, 64) + k):
                limit, held = _tighten(queries, scratch, rounding, limit, held, 0)
            if fixed or k > MOST_RANKED:
                for i in range(u(held)):
                    scratch.ranked[i] = i
            else:
                limit, held = _rank(queries, scratch, rounding, limit, held)
            for i in range(u(held)):
                results.ids[u(filled) + i] = scratch.ids[u(scratch.ranked[i])]
            results.spans[u(query), 0] = filled
            results.spans[u(query), 1] = held
            filled += held
            if limit == 0:
                horizons[u(query)] = -np.inf
            elif limit < first:
                horizons[u(query)] = _length(rounding, limit) / relative - absolute

    return search
