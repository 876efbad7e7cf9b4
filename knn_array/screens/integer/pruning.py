"""Blocks of similar rows, which a query skips if they are too far in a few coordinates."""

import math

import numpy as np

from ...core.rows import Rows
from ...devices.blas import matmul
from ...devices.device import Array
from ...engines.host.arguments import LANES
from .. import costs
from ..components import PRUNING_COMPONENTS, kth_distances, probe_components
from ..options import Problem
from ..partition import BLOCK, Partition
from ..profile import Profile
from ..projection import projection_of
from ..spaces import Space
from .layout import SHIFT, Pruning

# A block has about this many bytes of codes. A smaller one costs more to test than it saves.
BLOCK_BYTES = 72 << 10
# A block has between these numbers of rows.
BLOCK_ROWS = (64, 512)
# Blocks grow beyond that if there would be more than this many.
MOST_BLOCKS = 1 << 13
# Testing a block's rows one by one pays where their codes are this many times as long.
WORTH_ROWS = 6
HOMES = 2  # A query starts in this many neighbourhoods.
ROUNDING = 2.0**-18  # A float32 distance between a few coordinates has at most this relative error.
# The share of blocks visited is estimated from a sample, or for blocks, of this many rows.
BLOCK_PROBE_ROWS = 512

_NONE = np.empty((0, 0, 0), np.float32)
NO_PRUNING = Pruning(
    _NONE,
    _NONE,
    np.empty(0, np.int64),
    np.empty((0, 0), np.float32),
    np.empty((0, 0), np.uint8),
    0.0,
    np.empty(0),
)


class BlockPruner:
    """Cuts the rows into blocks: the leaves of a k-d tree over them or their projection."""

    def __init__(self, space: Space, references: Rows, members: Array | None, row_bytes: int):
        rows = min(max(BLOCK_BYTES // row_bytes, BLOCK_ROWS[0]), BLOCK_ROWS[1])
        tree = Partition(space, references, members, max(rows, len(references) // MOST_BLOCKS))
        present = tree.rows >= 0
        self.space = space
        self.boxes = tree.leaf_boxes
        self.starts = tree.starts
        self.sizes = np.diff(np.cumulative_sum(present, include_initial=True)[tree.starts * BLOCK])
        self.ids = tree.rows[present] if members is None else members[tree.rows[present]]
        self.points = tree.blocks if row_bytes >= WORTH_ROWS * space.width else _NONE
        sides = np.where(self.sizes[:, None, None] > 0, self.boxes, 0).sum(axis=1)
        firsts = np.arange(0, len(sides), 1 << SHIFT)
        filled = np.maximum(np.add.reduceat(self.sizes > 0, firsts, dtype=np.float32), 1)
        self.centres = np.add.reduceat(sides, firsts) / (2 * filled[:, None])

    def panels(self, lanes: int) -> tuple[Array, Array]:
        """Return row numbers, `lanes` to a panel padded with -1, and each block's first panel."""
        edges = np.cumulative_sum(-(-self.sizes // lanes), include_initial=True)
        padding = edges[:-1] * lanes - (np.cumsum(self.sizes) - self.sizes)
        ids = np.full(edges[-1] * lanes, -1, np.int32)
        ids[np.arange(len(self.ids)) + np.repeat(padding, self.sizes)] = self.ids
        return ids.reshape(-1, lanes), edges

    def pruning(self, queries: Rows, k: int, unit: float) -> Pruning:
        """Return what a scan needs to test the blocks, for horizons that count in `unit`s."""
        count = len(queries)
        centres = self.centres
        padded = -(-count // LANES) * LANES
        points = self.space.coordinates(queries, as_queries=True, dtype=np.float32)
        stretch, slack = self.space.allowance(queries)
        slacks = np.zeros(padded)
        sideways = np.zeros((points.shape[1], padded), np.float32)
        slacks[:count] = (slack + ROUNDING * np.abs(points).sum(axis=1)) * (1 + ROUNDING) + 2.0**-40
        sideways[:, :count] = points.T

        homes = np.zeros((len(centres), padded), np.uint8)
        wanted = HOMES + 3 * k * len(centres) // len(self.ids)
        if k and wanted < len(centres):
            nearness = np.vecdot(centres, centres) - 2 * matmul(points, centres.T)
            homes.T[:count] = nearness <= np.partition(nearness, wanted - 1)[:, wanted - 1, None]
        stretch *= unit * (1 + ROUNDING)
        return Pruning(self.boxes, self.points, self.starts, sideways, homes, stretch, slacks)


def probe_projection(profile: Profile) -> Space | None:
    """Find a few coordinates to test blocks in, or return None if no few would serve."""
    components = profile.fact(probe_components, PRUNING_COMPONENTS)
    if not components.most:
        return None
    basis = components.pooled() if profile.space.norm == 1 else components.basis
    return projection_of(profile.space, basis, profile.rows, profile.members)


def probe_visited_share(profile: Profile, k: int) -> float:
    """Estimate from a sample the share of the blocks that a query visits, given that projection."""
    space = profile.space
    projection = profile.fact(probe_projection)
    assert projection is not None
    queries = profile.queries
    sample = profile.sample(BLOCK_PROBE_ROWS)
    near = np.sort(profile.measure.dense(queries, sample), axis=1)[:, [1, 15]]
    near = np.column_stack([space.reach(column, queries) for column in near.T]) + 1e-20
    kth = kth_distances(near, k * len(sample) / len(profile.rows), space.width)[0]
    stretch, slack = projection.allowance(queries)
    gaps = projection.coordinates(queries, True)[:, None] - projection.coordinates(sample, False)
    limits = 1.1 * stretch * kth + slack
    passing = np.linalg.norm(gaps, projection.norm, axis=2) <= limits[:, None]
    return math.sqrt(passing.mean() + 1e-3)  # One row that passes opens its whole block.


def visited_share_by_shape(problem: Problem) -> float:
    """Estimate the share of the blocks that a query visits, if every feature matters."""
    log_share = costs.log_rows_visited(problem, BLOCK_PROBE_ROWS) - math.log(problem.references)
    excess = math.exp(0.55 * log_share)
    return excess / (excess + 2.2)
