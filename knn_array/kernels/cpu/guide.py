"""Blocks of similar rows, and a test in a few coordinates of which queries need each block."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from ...core.rows import Rows
from ...devices.blas import matmul
from ...devices.places import Array
from ..spaces import Space
from .compiling import reads
from .tree_building import BLOCK
from .tree_screen import TreeScreen
from .tree_search import box_gap, measure
from .vectors import F32, I64, Memory, Value, Variable, Vectors, lowest_bit, traced

# Smaller blocks, or more of them, cost more to test than skipping them saves.
BLOCK_BYTES, BLOCK_ROWS, MOST_BLOCKS = 72 << 10, (64, 512), 1 << 13
# Testing a block's rows one by one pays where their codes are this many times as long.
WORTH_ROWS = 6
# A query starts with the nearest few neighbourhoods, each of 2 ** SHIFT blocks.
HOMES, SHIFT = 2, 2
ROUNDING = 2.0**-18  # of a float32 distance between a few coordinates
LANES = 8  # queries that are tested against a box at once

# Boxes, the tree's points and each leaf's first of them; the queries' points, their homes,
# and the terms that turn their horizons into distances here.
GUIDE = types.Tuple(
    (
        reads(types.float32, 3), reads(types.float32, 3), reads(types.int64, 1),
        reads(types.float32, 2), reads(types.uint8, 2), types.float64, reads(types.float64, 1),
    )
)  # fmt: skip
_NONE = np.empty((0, 0, 0), np.float32)
UNGUIDED = (
    _NONE, _NONE, np.empty(0, np.int64),
    np.empty((0, 0), np.float32), np.empty((0, 0), np.uint8), 0.0, np.empty(0),
)  # fmt: skip


@traced(types.int64)
def choose_queries(
    v: Vectors, norm: str, guide: list[Any], leaf: Value, at_home: Value,
    horizons: Memory, chosen: Memory,
) -> Value:  # fmt: skip
    """List the queries at home in a leaf, or else the others that may find a row there."""
    boxes, blocks, starts, points, homes, stretch, slack = guide
    (width, count), active = points.shape, Variable(v.constant(0, I64))
    box, home = boxes.at(leaf * 2 * width), homes.at(leaf // (1 << SHIFT) * count)

    def limit(query: Value, lanes: int) -> Value:
        horizon = horizons.load(query, lanes)
        reach = v.where(horizon < 0, 0.0, horizon * stretch + slack.load(query, lanes)).to(F32)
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


class Guide:
    """The blocks are the leaves of a k-d tree over the rows, or over a sketch of them."""

    def __init__(self, space: Space, references: Rows, members: Array | None, row_bytes: int):
        rows = min(max(BLOCK_BYTES // row_bytes, BLOCK_ROWS[0]), BLOCK_ROWS[1])
        tree = TreeScreen(space, references, members, max(rows, len(references) // MOST_BLOCKS))
        present = tree.rows >= 0
        self.space, self.boxes, self.starts = space, tree.leaf_boxes, tree.starts
        self.sizes = np.diff(np.cumulative_sum(present, include_initial=True)[tree.starts * BLOCK])
        self.ids = tree.rows[present] if members is None else members[tree.rows[present]]
        self.points = tree.blocks if row_bytes >= WORTH_ROWS * space.width else _NONE
        sides = np.where(self.sizes[:, None, None] > 0, self.boxes, 0).sum(axis=1)
        firsts = np.arange(0, len(sides), 1 << SHIFT)
        filled = np.maximum(np.add.reduceat(self.sizes > 0, firsts, dtype=np.float32), 1)
        self.centres = np.add.reduceat(sides, firsts) / (2 * filled[:, None])

    def panels(self, lanes: int) -> tuple[Array, Array]:
        """Row numbers, `lanes` to a panel and padded with -1, and each block's first panel."""
        edges = np.cumulative_sum(-(-self.sizes // lanes), include_initial=True)
        padding = edges[:-1] * lanes - (np.cumsum(self.sizes) - self.sizes)
        ids = np.full(edges[-1] * lanes, -1, np.int32)
        ids[np.arange(len(self.ids)) + np.repeat(padding, self.sizes)] = self.ids
        return ids.reshape(-1, lanes), edges

    def arguments(self, queries: Rows, k: int, unit: float) -> tuple[Any, ...]:
        """GUIDE, for horizons that count in `unit`s of the base space."""
        count, centres = len(queries), self.centres
        padded = -(-count // LANES) * LANES
        points = self.space.coordinates(queries, as_queries=True, dtype=np.float32)
        stretch, slack = self.space.allowance(queries)
        slacks, sideways = np.zeros(padded), np.zeros((points.shape[1], padded), np.float32)
        slacks[:count] = (slack + ROUNDING * np.abs(points).sum(axis=1)) * (1 + ROUNDING) + 2.0**-40
        sideways[:, :count] = points.T

        homes = np.zeros((len(centres), padded), np.uint8)
        wanted = HOMES + 3 * k * len(centres) // len(self.ids)
        if k and wanted < len(centres):
            nearness = np.vecdot(centres, centres) - 2 * matmul(points, centres.T)
            homes.T[:count] = nearness <= np.partition(nearness, wanted - 1)[:, wanted - 1, None]
        stretch *= unit * (1 + ROUNDING)
        return self.boxes, self.points, self.starts, sideways, homes, stretch, slacks
