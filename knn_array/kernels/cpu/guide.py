"""Blocks of similar rows, and a lower bound on each query's distance to each block."""

from __future__ import annotations

import numpy as np

from ...core.devices import Array
from ...core.rows import Rows
from ...core.threads import matmul
from ..projection import ProjectedSpace
from .byte_screen import BLOCK_BYTES
from .tree_building import BLOCK
from .tree_screen import TreeScreen

# Smaller blocks, or more of them, cost more to bound than skipping them saves.
BLOCK_ROWS, MOST_BLOCKS = (128, 1024), 2048
ROUNDING = 2.0**-18  # of a float32 distance between a few coordinates


class Guide:
    """The blocks are the leaves of a k-d tree over a few principal components."""

    def __init__(
        self, space: ProjectedSpace, references: Rows, members: Array | None, row_bytes: int
    ) -> None:
        rows = min(max(BLOCK_BYTES // row_bytes, BLOCK_ROWS[0]), BLOCK_ROWS[1])
        tree = TreeScreen(space, references, members, max(rows, len(references) // MOST_BLOCKS))
        present = tree.rows >= 0
        sizes = np.diff(np.cumulative_sum(present, include_initial=True)[tree.starts * BLOCK])
        self.space, self.sizes = space, sizes[sizes > 0]
        self.ids = tree.rows[present] if members is None else members[tree.rows[present]]
        self.lows, self.highs = np.moveaxis(tree.leaf_boxes[sizes > 0], 1, 0)

    def panels(self, lanes: int) -> tuple[Array, Array]:
        """Row numbers, `lanes` to a panel and padded with -1, and each block's first panel."""
        edges = np.cumulative_sum(-(-self.sizes // lanes), include_initial=True)
        padding = edges[:-1] * lanes - (np.cumsum(self.sizes) - self.sizes)
        ids = np.full(edges[-1] * lanes, -1)
        ids[np.arange(len(self.ids)) + np.repeat(padding, self.sizes)] = self.ids
        return ids.reshape(-1, lanes), edges

    def bounds(self, queries: Rows, k: int, magnification: float) -> Array:
        """(blocks, queries), in the base space, magnified. Each query's nearest blocks are -1."""
        points = self.space.coordinates(queries, as_queries=True, dtype=np.float32)
        squares = np.zeros((len(self.sizes), len(points)), np.float32)
        for x, low, high in zip(points.T.copy(), self.lows.T, self.highs.T, strict=True):
            gaps = np.minimum(np.maximum(x, low[:, None]), high[:, None]) - x
            squares += gaps * gaps
        stretch, slack = self.space.allowance(queries)
        slack += ROUNDING * np.abs(points).sum(axis=1) + 2.0**-40
        bounds = np.sqrt(squares) * (1 - ROUNDING) - slack * (1 + ROUNDING)
        bounds = (np.maximum(bounds, 0) * (magnification / stretch)).astype(np.float32)

        centres, homes = (self.lows + self.highs) / 2, 2 + 3 * k // int(self.sizes.mean())
        if k and homes < len(centres):
            nearness = np.vecdot(centres, centres) - 2 * matmul(points, centres.T)
            bounds.T[nearness <= np.partition(nearness, homes - 1)[:, homes - 1, None]] = -1
        return bounds
