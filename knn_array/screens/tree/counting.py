"""The kernel that counts the rows within a radius. A box that is wholly inside is not opened."""

from typing import Any

import numpy as np
from numba import types

from ...devices.device import Array
from ...engines.host.arguments import Results
from ...engines.host.kernels.candidates import RESULTS
from ...engines.host.kernels.inputs import helper, kernel, reads, writes
from ...engines.host.kernels.vectors import Memory, Value, Vectors, lowest_bit, traced
from ..partition import BLOCK
from ..partition_kernels import box_gap, vector_norm
from .kernels import TREE, rounding_of, score_at
from .screen import FAN, Tree

# The bits of a mask from here on are for a second test of the same lanes.
UPPER_HALF = 32


@traced(types.int64)
def _test_boxes(
    v: Vectors, norm: str, boxes: Memory, node: Value, points: Memory, query: Value, limits: Any
) -> Value:
    """Return bits for the boxes that reach within the outer limit, and for those wholly inside."""
    width = points.shape[1]
    sides = boxes.at(node * width * (2 * FAN))

    def gaps(j: Value) -> tuple[Value, Value]:
        low, high = (sides.load((2 * j + side) * FAN, FAN) for side in (0, 1))
        x = points.load(query * width + j).spread(FAN)
        return box_gap(v, low, high, x), v.maximum(v.abs(low - x), v.abs(high - x))

    nearest = vector_norm(v, norm, width, FAN, lambda j: gaps(j)[0])
    farthest = vector_norm(v, norm, width, FAN, lambda j: gaps(j)[1])
    return (nearest < limits[1]).mask() | (farthest < limits[0]).mask() << UPPER_HALF


@traced(types.int64)
def _test_block(
    v: Vectors, norm: str, blocks: Memory, block: Value, points: Memory, query: Value, limits: Any
) -> Value:
    """Return bits for the rows between the two limits, and above them the count of those inside."""
    width = points.shape[1]
    here = blocks.at(block * width * BLOCK)
    point = points.at(query * width)
    score = vector_norm(
        v, norm, width, BLOCK, lambda j: here.load(j * BLOCK, BLOCK) - point.load(j)
    )
    inside = (score < limits[0]).mask()
    return (score < limits[1]).mask() ^ inside | v.count_bits(inside) << UPPER_HALF


@kernel(
    TREE,
    reads(types.int64, 1),
    reads(types.float32, 2),
    reads(types.float64, 2),
    types.int64,
    writes(types.int64, 2),
    writes(types.int64, 1),
    RESULTS,
)
def count_kernel(norm: str) -> Any:
    """Make the kernel that counts by that norm."""
    squared = norm == "2"

    @helper
    def limits_of(points: Array, query: int, reaches: Array) -> tuple[Any, Any]:
        """Return the scores below which a row is surely inside, and may be inside."""
        rounding = rounding_of(squared, points, query, points.shape[1])
        _, absolute, relative = rounding
        inner = max(0.0, reaches[query, 0] / relative**2 - 2 * absolute)
        return score_at(rounding, inner), score_at(
            rounding, (reaches[query, 1] + absolute) * relative
        )

    def count(
        tree: Tree,
        firsts: Array,
        points: Array,
        reaches: Array,
        capacity: int,
        stack: Array,
        counts: Array,
        results: Results,
    ) -> None:
        """Count each query's rows within its first reach, and list the others within its second.

        `firsts` has the number of rows before each leaf. A query with more than `capacity` to list
        gets a count of -1. `stack` holds the (level, node) pairs that are still to be opened.
        """
        filled = 0
        leaves = len(firsts) - 1
        for query in range(len(points)):
            limits = limits_of(points, query, reaches)
            total = listed = 0
            stack[0, 0], stack[0, 1] = len(tree.levels) - 1, 0
            waiting = 1
            while waiting and listed <= capacity:
                waiting -= 1
                level, node = stack[waiting, 0], stack[waiting, 1]
                bits = _test_boxes(
                    norm, tree.boxes, tree.levels[level] + node, points, query, limits
                )
                inside = bits >> UPPER_HALF
                bits &= (1 << FAN) - 1
                while bits:
                    lane = lowest_bit(bits)
                    bits &= bits - 1
                    child = node * FAN + lane
                    if inside >> lane & 1:
                        stop = min((child + 1) << 3 * level, leaves)
                        total += firsts[np.uint64(stop)] - firsts[np.uint64(child << 3 * level)]
                    elif level:
                        stack[waiting, 0], stack[waiting, 1] = level - 1, child
                        waiting += 1
                    else:
                        for block in range(tree.starts[child], tree.starts[child + 1]):
                            rows = _test_block(norm, tree.blocks, block, points, query, limits)
                            total += rows >> UPPER_HALF
                            rows &= (1 << BLOCK) - 1
                            while rows:
                                if listed < capacity:
                                    row = tree.rows[block * BLOCK + lowest_bit(rows)]
                                    results.ids[filled + listed] = row
                                listed += 1
                                rows &= rows - 1
            counts[query] = total if listed <= capacity else -1
            results.spans[query, 0] = filled
            results.spans[query, 1] = listed * (listed <= capacity)
            filled += results.spans[query, 1]

    return count
