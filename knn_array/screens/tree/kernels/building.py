"""Kernels that build the k-d tree.

The tree is complete and implicit: node i has children 2i and 2i + 1. Splits are the medians of
a sample. A split is a key, the coordinate and then the row number, so ties divide evenly too.
"""

from typing import Any

import numpy as np
from numba import types

from ....devices.places import Array
from ....engines.host.kernels.layout import LANES, Frame, Source
from ....engines.host.kernels.signatures import helper, kernel, reads, writes
from ....engines.host.kernels.sources import FRAME, SOURCE, each_coordinate, rows_ahead, run_of
from ....engines.host.kernels.vectors import I32, I64, Memory, Value, Vectors, traced
from .layout import BLOCK

ROW_BITS = 0xFFFFFFFF
VARIANCE_ROWS = 24  # enough to tell which feature is wide
DESCENDING_ROWS = 256  # taken down the tree together, so that their waits overlap


@traced(types.int64)
def key_of(v: Vectors, value: Value, row: Value) -> Value:
    """An integer that orders as (value, row) does."""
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
        pivot, keys[chosen] = keys[chosen], keys[high - 1]
        edge = np.uint64(low)
        for i in range(np.uint64(low), np.uint64(high - 1)):
            key = keys[i]
            keys[i] = keys[edge]
            keys[edge] = key
            edge += np.uint64(key < pivot)
        middle: Any = np.int64(edge)
        keys[high - 1], keys[middle] = keys[middle], pivot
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
    def points(source: Source, frame: Frame, out: Array) -> None:
        for first in range(0, len(out), LANES):
            _read_points(source, frame, first, out)

    return points


@kernel(
    reads(types.float32, 2), writes(types.int64, 1), types.int64, types.int64, types.int64,
    writes(types.int64, 2), writes(types.float32, 2),
)  # fmt: skip
def split_kernel(_: str) -> Any:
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
                feature, widest = 0, -1.0
                for j in range(width):
                    spread = sums[1, j] * seen - sums[0, j] * sums[0, j]
                    if spread > widest:
                        feature, widest = j, spread
                for i in range(low, high):
                    row = keys[i] & ROW_BITS
                    keys[i] = key_of(sample[row, feature], row)
                middle = (2 * (node - nodes) + 1) * len(keys) // (2 * nodes)
                select(keys, low, high, middle)
                splits[node, 0], splits[node, 1] = feature, keys[middle]

    return split


@kernel(
    reads(types.float32, 2), reads(types.int64, 2), types.int64,
    writes(types.uint32, 1), writes(types.int64, 1),
)  # fmt: skip
def descend_kernel(_: str) -> Any:
    def descend(points: Array, splits: Array, sampled: int, leaves: Array, sizes: Array) -> None:
        """Each point's leaf. A tie goes by a number drawn from the range of the sample's rows."""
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
    def order(leaves: Array, first: int, cursors: Array, rows: Array) -> None:
        """A counting sort: each row number, from `first` on, goes to its leaf's next free slot."""
        for row in range(len(leaves)):
            rows[cursors[leaves[row]]] = first + row
            cursors[leaves[row]] += 1

    return order


@kernel(
    reads(types.float32, 2), reads(types.int32, 1), reads(types.int64, 1),
    writes(types.float32, 3), writes(types.float32, 3),
)  # fmt: skip
def fill_kernel(_: str) -> Any:
    def fill(points: Array, rows: Array, starts: Array, blocks: Array, boxes: Array) -> None:
        """Copy each leaf's points into its blocks, and bound them. Padding lies at infinity."""
        width = points.shape[1]
        for leaf in range(len(boxes)):
            for j in range(width):
                boxes[leaf, 0, j], boxes[leaf, 1, j] = np.inf, -np.inf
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
    width, ids = points.shape[1], rows.load(block * BLOCK, BLOCK)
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
