"""Blocks of similar rows, which a query skips if they are too far in a few coordinates."""

import numpy as np

from ...core.rows import Rows
from ...devices.blas import matmul
from ...devices.places import Array
from ...engines.host.kernels.layout import LANES
from ..spaces import Space
from ..tree.kernels.layout import BLOCK
from ..tree.screen import TreeScreen
from .kernels.layout import SHIFT, Signposts

# Smaller blocks, or more of them, cost more to test than skipping them saves.
BLOCK_BYTES, BLOCK_ROWS, MOST_BLOCKS = 72 << 10, (64, 512), 1 << 13
# Testing a block's rows one by one pays where their codes are this many times as long.
WORTH_ROWS = 6
HOMES = 2  # neighbourhoods that a query starts in
ROUNDING = 2.0**-18  # of a float32 distance between a few coordinates

_NONE = np.empty((0, 0, 0), np.float32)
UNGUIDED = Signposts(
    _NONE, _NONE, np.empty(0, np.int64),
    np.empty((0, 0), np.float32), np.empty((0, 0), np.uint8), 0.0, np.empty(0),
)  # fmt: skip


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

    def signposts(self, queries: Rows, k: int, unit: float) -> Signposts:
        """For horizons that count in `unit`s of the base space."""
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
        return Signposts(self.boxes, self.points, self.starts, sideways, homes, stretch, slacks)
