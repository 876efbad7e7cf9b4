"""The kernel that searches the k-d tree, from each query's own leaf outwards.

Boxes are grouped FAN to a node, so that one vector tests them all. Rows that score below the
limit join a run, and the limit is drawn in whenever the run has grown well past k.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types

from ...devices.places import Array
from .compiling import kernel, reads, writes
from .ranking import LANES, append_marked, keep_up_to, rank_all, rank_value
from .results import RESULTS
from .tree_building import BLOCK
from .vectors import F32, I8, I64, Memory, Value, Variable, Vectors, lowest_bit, traced

FAN = 8
BLOCKS_AT_ONCE = 8
# Measuring this many values costs as much as drawing the limit in, which is then worth doing.
REVIEW_WORK = 3000
# Every score starts here, so that none is subnormal, or below a limit of 0.
LEAST = 2.0**-100
EVERYTHING = 2.0**120


def longest_run(k: int, room: int) -> int:
    return room + 2 * k + (BLOCKS_AT_ONCE + 3) * BLOCK


def measure(v: Vectors, norm: str, width: Value, lanes: int, gap: Any) -> Value:
    """Combine gap(j) over the features, in two chains so that their waits overlap."""

    def add(total: Value, x: Value) -> Value:
        if norm == "2":
            return v.fma(x, x, total)
        return total + v.abs(x) if norm == "1" else v.maximum(total, v.abs(x))

    even, odd = Variable(v.constant(LEAST, F32, lanes)), Variable(v.constant(-0.0, F32, lanes))
    with v.loop(0, width & -2, 2) as j:
        even.set(add(even.get(), gap(j)))
        odd.set(add(odd.get(), gap(j + 1)))
    with v.when((width & 1) != 0):
        even.set(add(even.get(), gap(width - 1)))
    return v.maximum(even.get(), odd.get()) if norm == "inf" else even.get() + odd.get()


def box_gap(v: Vectors, low: Value, high: Value, x: Value) -> Value:
    return v.minimum(v.maximum(x, low), high) - x


def _read_variant(v: Vectors, variant: str, points: Memory) -> tuple[str, Value, bool]:
    """The norm, the width, and whether the kernel is for that width alone."""
    norm, _, few = variant.partition(" ")
    return norm, v.constant(int(few), I64) if few else points.shape[1], bool(few)


@traced(types.int64)
def _score_blocks(
    v: Vectors, variant: str, blocks: Memory, rows: Memory, first: Value, stop: Value,
    points: Memory, query: Value, limit: Value, run: list[Memory], count: Value,
) -> Value:  # fmt: skip
    (norm, width, few), held = _read_variant(v, variant, points), Variable(count)
    point = points.at(query * width)
    with v.loop(first, stop) as block:
        here = blocks.at(block * width * BLOCK)
        score = measure(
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
    v: Vectors, variant: str, boxes: Memory, node: Value, points: Memory, query: Value,
    limit: Value, scores: Memory, level: Value,
) -> Value:  # fmt: skip
    norm, width, _ = _read_variant(v, variant, points)
    sides, point = boxes.at(node * width * (2 * FAN)), points.at(query * width)

    def gap(j: Value) -> Value:
        low, high = (sides.load((2 * j + side) * FAN, FAN) for side in (0, 1))
        return box_gap(v, low, high, point.load(j).spread(FAN))

    score = measure(v, norm, width, FAN, gap)
    scores.store(level * FAN, score)
    return (score < limit).mask()


@traced()
def _fetch(v: Vectors, tables: list[Memory], query: Value) -> None:
    """Start fetching a later query's row of each table: queries are taken in no order."""
    for table in tables:
        row = table.at(0, I8).at(query * table.stride)
        v.prefetch(row)
        if len(table.shape) > 1:
            v.prefetch(row.at(table.stride - 1))


@kernel(
    reads(types.float32, 3), reads(types.int32, 1), reads(types.int64, 1),
    reads(types.float32, 4), reads(types.int64, 1),
    reads(types.float32, 2), reads(types.uint32, 1), reads(types.int32, 1),
    types.int64, types.int64, types.int64,
    writes(types.float64, 1), *RESULTS, writes(types.float32, 1), writes(types.int32, 2),
    writes(types.float32, 2), writes(types.int64, 1),
)  # fmt: skip
def search_kernel(variant: str) -> Any:
    """The variant is a norm and, where there are few features, their number."""
    norm, _, few = variant.partition(" ")
    squared, fixed_width, u = norm == "2", int(few or 0), np.uint64

    def search(
        blocks: Array, rows: Array, starts: Array, boxes: Array, levels: Array,
        points: Array, homes: Array, order: Array, k: int, room: int, most_sorted: int,
        horizons: Array, spans: Array, found: Array, bounds: Array,
        scores: Array, scratch: Array, box_scores: Array, waiting: Array,
    ) -> int:  # fmt: skip
        """Find the k best and their near ties, or all within a finite horizon. Returns the work.

        The query order[i] starts from the leaf homes[i]. u() spares a test for negative indices.
        """
        width = fixed_width or points.shape[1]
        relative = 1 + (width + 8) * 2.0**-22
        ids, ranked, work, filled = scratch[2], scratch[3], 0, 0
        run = scores, ids

        def length(score: Any) -> Any:
            return math.sqrt(score) if squared else score

        def score_at(reach: float) -> Any:
            return np.float32(min(reach * reach if squared else reach, EVERYTHING))

        def past(score: Any, absolute: float) -> Any:
            """A limit that gives a horizon beyond a row with this score."""
            return score_at((length(score) + 3 * absolute) * relative**3)

        for turn in range(len(order)):
            query, later = np.int64(order[turn]), u(min(turn + 2, len(order) - 1))
            _fetch((points, horizons, spans), np.int64(order[later]))
            absolute = 2.0**-40
            for j in range(width):
                absolute += abs(points[u(query), j]) * 2.0**-22
            fixed = k == 0 or horizons[u(query)] < np.inf
            limit = score_at((horizons[u(query)] + absolute) * relative)
            held, review, due = 0, room + 1 if fixed else k + 2 + k // 2, work

            # `node` is at `level`, where leaves are level 0; waiting[l] marks its parent's
            # children that are still to be visited, and `top` is the highest level reached.
            node, level, top, first = np.int64(homes[turn]), 0, 0, -1
            while level < len(levels) and limit > 0:
                if level == 0:
                    first = starts[u(node)] if first < 0 else first
                    last = min(starts[u(node + 1)], first + BLOCKS_AT_ONCE)
                    held = _score_blocks(
                        variant, blocks, rows, first, last, points, query, limit, run, held
                    )
                    work += (last - first) * BLOCK
                    first = last if last < starts[u(node + 1)] else -1
                else:
                    level -= 1
                    below = levels[u(level)] + node
                    waiting[u(level)] = _score_boxes(
                        variant, boxes, below, points, query, limit, box_scores, level
                    )
                    node *= FAN
                    work += 2 * FAN
                while True:
                    done = level == len(levels)
                    if fixed:
                        if held >= review:
                            limit, held = np.float32(0), 0
                    elif (
                        held > k and (k > most_sorted or held > min(room, 64) + k)
                        if done
                        else held >= review or (work > due and held > k + 1 + k // 8)
                    ):
                        spare = 0 if done else (k + 3) // 4 if fixed_width else k // 16
                        kth = rank_value(scores, 0, held, k, spare)
                        limit = min(limit, past(kth, absolute))
                        held = keep_up_to(run, held, limit, held)
                        if held > room:  # too many ties: the query will be tried again
                            limit, held = kth, keep_up_to(run, held, kth, k + spare)
                        review = held + 2 + k + min(k, BLOCK) // 2
                        due = work + REVIEW_WORK // width + 2 * k
                    if done or first >= 0:
                        break
                    while level < len(levels):
                        if level == top:
                            parent = levels[u(level)] + (node >> 3)
                            waiting[u(level)] = ~(1 << (node & (FAN - 1))) & _score_boxes(
                                variant, boxes, parent, points, query, limit, box_scores, level
                            )
                            top += 1
                        if waiting[u(level)] == 0:
                            node >>= 3
                            level += 1
                            continue
                        child = lowest_bit(waiting[u(level)])
                        waiting[u(level)] &= waiting[u(level)] - 1
                        if box_scores[u(level), u(child)] < limit:
                            node = node & -FAN | child
                            break
                    if level < len(levels):
                        break

            if fixed or k > most_sorted:
                for i in range(u(held)):
                    ranked[i] = i
            else:
                rank_all(scores, held, scratch, ranked)
                if held > k:
                    kept, beyond = k, past(scores[u(ranked[u(k - 1)])], absolute)
                    while kept < min(held, room) and scores[u(ranked[u(kept)])] < beyond:
                        kept += 1
                    if kept < held:
                        limit, held = scores[u(ranked[u(kept)])], kept
            for i in range(u(held)):
                found[u(filled) + i] = ids[u(ranked[i])]
            for i in range(u(held if bounds.size else 0)):
                edge = length(scores[u(ranked[i])])
                bounds[0, u(filled) + i] = edge / relative - absolute
                bounds[1, u(filled) + i] = (edge + absolute) * relative
            spans[u(query), 0], spans[u(query), 1] = filled, held
            filled += held
            if limit == 0:
                horizons[u(query)] = -np.inf
            elif not fixed and limit < EVERYTHING:
                horizons[u(query)] = length(limit) / relative - absolute
        return work

    return search
