"""A test, in a few coordinates, of which queries need a block of rows."""

import math

from numba import types

from ....engines.host.kernels.layout import LANES
from ....engines.host.kernels.signatures import reads, record
from ....engines.host.kernels.vectors import (
    F32,
    I64,
    Memory,
    Value,
    Variable,
    Vectors,
    lowest_bit,
    traced,
)
from ...tree.kernels.layout import BLOCK
from ...tree.kernels.search import box_gap, measure
from .layout import EVERYTHING, SHIFT, Signposts

SIGNPOSTS = record(
    Signposts(
        reads(types.float32, 3), reads(types.float32, 3), reads(types.int64, 1),
        reads(types.float32, 2), reads(types.uint8, 2), types.float64, reads(types.float64, 1),
    )
)  # fmt: skip


@traced(types.int64)
def choose_queries(
    v: Vectors, norm: str, guide: Signposts, leaf: Value, at_home: Value,
    horizons: Memory, chosen: Memory,
) -> Value:  # fmt: skip
    """List the queries at home in a leaf, or else the others that may find a row there."""
    boxes, blocks, starts, points, homes, stretch, slack = guide
    (width, count), active = points.shape, Variable(v.constant(0, I64))
    box, home = boxes.at(leaf * 2 * width), homes.at(leaf // (1 << SHIFT) * count)

    def limit(query: Value, lanes: int) -> Value:
        horizon = horizons.load(query, lanes)
        reach = v.where(
            horizon < EVERYTHING, horizon * stretch + slack.load(query, lanes), math.inf
        )
        reach = v.where(horizon < 0, 0.0, reach).to(F32)
        return reach * reach if norm == "2" else reach

    with v.loop(0, count, LANES) as first:
        marks = home.load(first, LANES) != 0
        bits = Variable(marks.mask())
        with v.when(at_home == 0):

            def gap(j: Value) -> Value:
                point = points.load(j * count + first, LANES)
                return box_gap(v, box.load(j), box.load(width + j), point)

            near = measure(v, norm, width, LANES, gap) < limit(first, LANES)
            bits.set(near.mask() & (bits.get() ^ -1))
        with v.repeat(lambda: bits.get() != 0):
            query = first + lowest_bit.trace(v, bits.get())
            bits.set(bits.get() & (bits.get() - 1))
            needed, block = Variable(at_home | (blocks.shape[0] == 0)), Variable(starts.load(leaf))
            with v.repeat(lambda: (needed.get() == 0) & (block.get() < starts.load(leaf + 1))):
                rows = blocks.at(block.get() * width * BLOCK)
                scores = measure(
                    v, norm, width, BLOCK,
                    lambda j: rows.load(j * BLOCK, BLOCK) - points.load(j * count + query),
                )  # fmt: skip
                needed.set((scores < limit(query, 0)).mask() != 0)
                block.set(block.get() + 1)
            chosen.store(active.get(), query)
            active.set(active.get() + needed.get().to(I64))
    return active.get()
