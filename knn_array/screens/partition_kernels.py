"""Kernels that build the k-d tree.

The tree is complete and implicit: node i has children 2i and 2i + 1. Splits are the medians of
a sample. A split is a key, the coordinate and then the row number, so ties divide evenly too.
"""

from typing import Any

import numpy as np
from numba import types

from ..devices.device import Array
from ..engines.host.arguments import LANES, Frame, Source
from ..engines.host.kernels.inputs import (
    FRAME,
    SOURCE,
    each_coordinate,
    helper,
    kernel,
    reads,
    rows_ahead,
    run_of,
    writes,
)
from ..engines.host.kernels.vectors import F32, I32, I64, Memory, Value, Variable, Vectors, traced
from .partition import BLOCK

# These bits of a key hold its row number.
ROW_BITS = 0xFFFFFFFF
VARIANCE_ROWS = 24  # This many rows are enough to tell which feature is the widest.
# This many rows go down the tree together, so that their waits for memory overlap.
DESCENDING_ROWS = 256


@traced(types.int64)
def key_of(v: Vectors, value: Value, row: Value) -> Value:
    """Return an integer that orders as (value, row) does."""
    bits = value.bits_as(I32)
    return (v.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(I64) << 32) | row


@traced()
def _prefetch(v: Vectors, points: Memory, row: Value) -> None:
    v.prefetch(points.at(row * points.shape[1]))


@helper
def select(keys: Array, low: int, high: int, rank: int) -> None:
    """Partition the distinct keys[low:high] about the one that belongs at `rank`."""
    state = np.uint64(high)
    while high - low > 1:
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        chosen = low + np.int64((state >> np.uint64(33)) * np.uint64(high - low) >> np.uint64(31))
        pivot = keys[chosen]
        keys[chosen] = keys[high - 1]
        edge = np.uint64(low)
        for i in range(np.uint64(low), np.uint64(high - 1)):
            key = keys[i]
            keys[i] = keys[edge]
            keys[edge] = key
            edge += np.uint64(key < pivot)
        middle: Any = np.int64(edge)
        keys[high - 1] = keys[middle]
        keys[middle] = pivot
        if middle == rank:
            return
        if middle < rank:
            low = middle + 1
        else:
            high = middle


@traced()
def _read_points(
    v: Vectors, source: list[Any], frame: list[Any], first: Value, out: Memory
) -> None:
    count, width = out.shape
    rows, upcoming = (run_of(v, row, count) for row in (first, first + rows_ahead(v, source)))
    targets = [out.at(rows[lane] * width) for lane in range(LANES)]

    def store(j: Value, x: Value) -> None:
        for lane, target in enumerate(targets):
            target.store(j, x[lane])

    each_coordinate(v, source, frame, rows, upcoming, store)


@kernel(SOURCE, FRAME, writes(types.float32, 2))
def points_kernel(_: str) -> Any:
    """Make the kernel that writes rows' float32 coordinates."""

    def points(source: Source, frame: Frame, out: Array) -> None:
        for first in range(0, len(out), LANES):
            _read_points(source, frame, first, out)

    return points


@kernel(
    reads(types.float32, 2),
    writes(types.int64, 1),
    types.int64,
    types.int64,
    types.int64,
    writes(types.int64, 2),
    writes(types.float32, 2),
)
def split_kernel(_: str) -> Any:
    """Make the kernel that places the splits of a subtree."""

    def split(
        sample: Array, keys: Array, root: int, level: int, depth: int, splits: Array, sums: Array
    ) -> None:
        """Set splits[node] = (feature, key) below `root`, to `depth`."""
        width = sample.shape[1]
        for below in range(depth - level):
            nodes = 1 << (level + below)
            for node in range(root << below, (root + 1) << below):
                low, high = (
                    (node - nodes) * len(keys) // nodes,
                    (node - nodes + 1) * len(keys) // nodes,
                )
                origin = keys[low] & ROW_BITS
                for j in range(width):
                    sums[0, j] = sums[1, j] = 0
                seen = 0
                for i in range(low, high, max(1, (high - low) // VARIANCE_ROWS)):
                    row = keys[i] & ROW_BITS
                    seen += 1
                    for j in range(width):
                        gap = sample[row, j] - sample[origin, j]
                        sums[0, j] += gap
                        sums[1, j] += gap * gap
                feature = 0
                widest = -1.0
                for j in range(width):
                    spread = sums[1, j] * seen - sums[0, j] * sums[0, j]
                    if spread > widest:
                        feature = j
                        widest = spread
                for i in range(low, high):
                    row = keys[i] & ROW_BITS
                    keys[i] = key_of(sample[row, feature], row)
                middle = (2 * (node - nodes) + 1) * len(keys) // (2 * nodes)
                select(keys, low, high, middle)
                splits[node, 0] = feature
                splits[node, 1] = keys[middle]

    return split


@kernel(
    reads(types.float32, 2),
    reads(types.int64, 2),
    types.int64,
    writes(types.uint32, 1),
    writes(types.int64, 1),
)
def descend_kernel(_: str) -> Any:
    """Make the kernel that finds each point's leaf."""

    def descend(points: Array, splits: Array, sampled: int, leaves: Array, sizes: Array) -> None:
        """Write each point's leaf.

        A tie goes by a number drawn from the range of the sample's rows.
        """
        for first in range(0, len(points), DESCENDING_ROWS):
            start, stop = np.uint64(first), np.uint64(min(first + DESCENDING_ROWS, len(points)))
            for i in range(start, stop):
                leaves[i] = 1
            nodes = 1
            while nodes < len(splits):
                nodes *= 2
                for i in range(start, stop):
                    node = leaves[i]
                    drawn = (np.int64(i) * 2654435761 & ROW_BITS) * sampled >> 32
                    key = key_of(points[i, np.uint64(splits[node, 0])], drawn)
                    leaves[i] = 2 * node + (key >= splits[node, 1])
            for i in range(start, stop):
                leaves[i] -= nodes
                if len(sizes):
                    sizes[leaves[i]] += 1

    return descend


@kernel(reads(types.uint32, 1), types.int64, writes(types.int64, 1), writes(types.int32, 1))
def order_kernel(_: str) -> Any:
    """Make the kernel that sorts row numbers by leaf."""

    def order(leaves: Array, first: int, cursors: Array, rows: Array) -> None:
        """Put each row number, from `first` on, in its leaf's next free slot."""
        for row in range(len(leaves)):
            rows[cursors[leaves[row]]] = first + row
            cursors[leaves[row]] += 1

    return order


@kernel(
    reads(types.float32, 2),
    reads(types.int32, 1),
    reads(types.int64, 1),
    writes(types.float32, 3),
    writes(types.float32, 3),
)
def fill_kernel(_: str) -> Any:
    """Make the kernel that fills the leaves' blocks and boxes."""

    def fill(points: Array, rows: Array, starts: Array, blocks: Array, boxes: Array) -> None:
        """Copy each leaf's points into its blocks, and bound them. Padding lies at infinity."""
        width = points.shape[1]
        for leaf in range(len(boxes)):
            for j in range(width):
                boxes[leaf, 0, j] = np.inf
                boxes[leaf, 1, j] = -np.inf
            for block in range(starts[leaf], starts[leaf + 1]):
                for slot in range((block + 1) * BLOCK, min((block + 2) * BLOCK, len(rows))):
                    _prefetch(points, max(rows[slot], 0))
                _fill_block(points, rows, block, blocks, boxes, leaf)

    return fill


@traced()
def _fill_block(
    v: Vectors,
    points: Memory,
    rows: Memory,
    block: Value,
    blocks: Memory,
    boxes: Memory,
    leaf: Value,
) -> None:
    width = points.shape[1]
    ids = rows.load(block * BLOCK, BLOCK)
    starts = [points.at(v.maximum(ids[lane], 0).to(I64) * width) for lane in range(BLOCK)]
    lows, highs = boxes.at(2 * leaf * width), boxes.at((2 * leaf + 1) * width)
    with v.loop(0, width) as j:
        column = v.pack([start.load(j) for start in starts])
        padded = v.where(ids < 0, np.inf, column)
        blocks.store((block * width + j) * BLOCK, padded)
        lows.store(j, v.minimum(lows.load(j), padded.reduce(v.minimum)))
        highs.store(
            j, v.maximum(highs.load(j), v.where(ids < 0, -np.inf, column).reduce(v.maximum))
        )


# Every score starts here, so that none is subnormal, or below a limit of 0.
LEAST_SCORE = 2.0**-100


def vector_norm(v: Vectors, norm: str, width: Value, lanes: int, gap: Any) -> Value:
    """Combine gap(j) over the features, in two chains so that their waits overlap."""

    def add(total: Value, x: Value) -> Value:
        if norm == "2":
            return v.fma(x, x, total)
        return total + v.abs(x) if norm == "1" else v.maximum(total, v.abs(x))

    even, odd = (
        Variable(v.constant(LEAST_SCORE, F32, lanes)),
        Variable(v.constant(-0.0, F32, lanes)),
    )
    with v.loop(0, width & -2, 2) as j:
        even.set(add(even.get(), gap(j)))
        odd.set(add(odd.get(), gap(j + 1)))
    with v.when((width & 1) != 0):
        even.set(add(even.get(), gap(width - 1)))
    return v.maximum(even.get(), odd.get()) if norm == "inf" else even.get() + odd.get()


def box_gap(v: Vectors, low: Value, high: Value, x: Value) -> Value:
    """Return the signed gap from x to the interval [low, high], which is 0 inside it."""
    return v.minimum(v.maximum(x, low), high) - x
