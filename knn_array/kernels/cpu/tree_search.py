"""The kernel that searches the k-d tree, from each query's own leaf outwards.

Boxes are grouped FAN to a node, so that one vector tests them all. A candidate is a key: its
float32 score, then its place in the blocks. Such keys order alike as integers and as float64.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types

from ...core.devices import Array
from ...core.selection import ABSENT
from .compiling import kernel, reads, writes
from .tree_building import BLOCK, ROW_BITS, key_of, select
from .vectors import F32, F64, I32, Memory, Value, Variable, Vectors, lowest_bit, traced

FAN = 8
# Up to this many keys are kept sorted. More are appended, and halved when the buffer fills.
SORTED_KEYS = 40
# Every score starts here, so that no key is a subnormal float64.
LEAST = 2.0**-100
EVERYTHING = 2.0**120
_EMPTY = int(np.float32(EVERYTHING).view(np.int32)) << 32


def _score(v: Vectors, norm: str, width: Value, lanes: int, gap: Any) -> Value:
    """Combine gap(j) over the features, in two chains so that their waits overlap."""

    def add(total: Value, x: Value) -> Value:
        if norm == "2":
            return v.fma(x, x, total)
        return total + v.abs(x) if norm == "1" else v.maximum(total, v.abs(x))

    even, odd = Variable(v.constant(LEAST, F32, lanes)), Variable(v.constant(0, F32, lanes))
    with v.loop(0, width & -2, 2) as j:
        even.set(add(even.get(), gap(j)))
        odd.set(add(odd.get(), gap(j + 1)))
    with v.when((width & 1) != 0):
        even.set(add(even.get(), gap(width - 1)))
    return v.maximum(even.get(), odd.get()) if norm == "inf" else even.get() + odd.get()


@traced(types.int64)
def _score_block(
    v: Vectors, norm: str, blocks: Memory, block: Value, points: Memory, query: Value,
    limit: Value, scores: Memory,
) -> Value:  # fmt: skip
    width = points.shape[1]
    rows, point = blocks.at(block * width * BLOCK), points.at(query * width)
    score = _score(v, norm, width, BLOCK, lambda j: rows.load(j * BLOCK, BLOCK) - point.load(j))
    scores.store(0, score)
    return (score < limit).mask()


@traced(types.int64)
def _score_boxes(
    v: Vectors, norm: str, boxes: Memory, node: Value, points: Memory, query: Value,
    limit: Value, scores: Memory, level: Value,
) -> Value:  # fmt: skip
    width = points.shape[1]
    sides, point = boxes.at(node * width * (2 * FAN)), points.at(query * width)

    def gap(j: Value) -> Value:
        low, high, x = (
            sides.load(2 * j * FAN, FAN),
            sides.load((2 * j + 1) * FAN, FAN),
            point.load(j),
        )
        return v.maximum(v.maximum(low - x, x - high), 0.0)

    score = _score(v, norm, width, FAN, gap)
    scores.store(level * FAN, score)
    return (score < limit).mask()


@traced()
def _insert(v: Vectors, keys: Memory, count: Value, key: Value) -> None:
    """Insert into sorted keys, dropping the last, with no branch on the data."""
    slots, new = keys.at(0, F64), key.bits_as(F64)
    before = Variable(v.constant(0, F64, 4))
    with v.loop(0, count, 4) as j:
        old = slots.load(j, 4)
        slots.store(j, v.maximum(v.minimum(old, new), before.get().shuffle([3, 4, 5, 6], old)))
        before.set(old)


@traced(types.float32)
def _score_of(v: Vectors, key: Value) -> Value:
    return key.bits_as(I32, 2)[1].bits_as(F32)


@kernel(
    reads(types.float32, 3), reads(types.int32, 1), reads(types.int64, 1),
    reads(types.float32, 4), reads(types.int64, 1),
    reads(types.float32, 2), reads(types.uint32, 1), reads(types.int32, 1), types.int64,
    writes(types.float64, 1), writes(types.int64, 2), writes(types.int64, 1),
    writes(types.int64, 1), writes(types.float32, 1), writes(types.float32, 2),
    writes(types.int64, 1),
)  # fmt: skip
def search_kernel(norm: str) -> Any:
    squared = norm == "2"

    def search(
        blocks: Array, rows: Array, starts: Array, boxes: Array, levels: Array,
        points: Array, homes: Array, order: Array, k: int,
        horizons: Array, found: Array, counts: Array,
        keys: Array, scores: Array, box_scores: Array, waiting: Array,
    ) -> int:  # fmt: skip
        """Fill `found` with the k best, or with all within a finite horizon. Returns the work."""
        width, room = points.shape[1], found.shape[1]
        relative = 1 + (width + 8) * 2.0**-22
        work = 0
        for query in order:
            absolute = 2.0**-40
            for j in range(width):
                absolute += abs(points[query, j]) * 2.0**-22
            fixed = horizons[query] < np.inf or k == 0
            is_sorted = not fixed and k < SORTED_KEYS
            reach = (horizons[query] + absolute) * relative
            limit = np.float32(min(reach * reach if squared else reach, EVERYTHING))
            held = 0
            if is_sorted:
                for i in range(k + 4):
                    keys[i] = _EMPTY

            # `node` is at `level`, where leaves are level 0; waiting[l] marks its parent's
            # children that are still to be visited, and `top` is the highest level reached.
            node, level, top = np.int64(homes[query]), 0, 0
            while limit > 0:
                if level == 0:
                    for block in range(starts[node], starts[node + 1]):
                        bits = _score_block(norm, blocks, block, points, query, limit, scores)
                        work += BLOCK
                        while bits:
                            lane = lowest_bit(bits)
                            bits &= bits - 1
                            key = key_of(scores[lane], block * BLOCK + lane)
                            if is_sorted:
                                _insert(keys, k + 1, key)
                            else:
                                keys[held] = key
                                held += 1
                        if is_sorted:
                            limit = _score_of(keys[k])
                        elif fixed and held > room:
                            limit, held = np.float32(0), 0
                        elif not fixed and held > 2 * k:
                            select(keys, 0, held, k)
                            limit, held = _score_of(keys[k]), k + 1
                else:
                    level -= 1
                    waiting[level] = _score_boxes(
                        norm, boxes, levels[level] + node, points, query, limit, box_scores, level
                    )
                    node *= FAN
                    work += 2 * FAN
                while level < len(levels):
                    if level == top:
                        waiting[level] = ~(1 << (node & (FAN - 1))) & _score_boxes(
                            norm,
                            boxes,
                            levels[level] + (node >> 3),
                            points,
                            query,
                            limit,
                            box_scores,
                            level,
                        )
                        top += 1
                    if waiting[level] == 0:
                        node >>= 3
                        level += 1
                        continue
                    child = lowest_bit(waiting[level])
                    waiting[level] &= waiting[level] - 1
                    if box_scores[level, child] < limit:
                        node = node & -FAN | child
                        break
                if level == len(levels):
                    break

            if is_sorted:
                held = k
                while held and keys[held - 1] == _EMPTY:
                    held -= 1
            elif not fixed and held > k:
                select(keys, 0, held, k)
                limit, held = _score_of(keys[k]), k
            for i in range(held):
                found[query, i] = rows[keys[i] & ROW_BITS]
            counts[query] = held
            if limit == 0:
                horizons[query] = -np.inf
            elif not fixed and limit < EVERYTHING:
                edge = math.sqrt(limit) if squared else limit
                horizons[query] = edge / relative - absolute
        longest = 1
        for held in counts:
            longest = max(longest, held)
        for query in range(len(counts)):
            for i in range(counts[query], longest):
                found[query, i] = ABSENT
        return work

    return search
