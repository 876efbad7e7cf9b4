"""Sort rows into the leaves of a k-d tree, for the tree screen and for the pruning of blocks."""

import math

import numpy as np

from ..core.rows import Rows, scattered
from ..devices.device import HOST, Array
from ..devices.threads import parallel_map, split, thread_count
from ..engines.host.arguments import aligned, source_of
from ..engines.host.kernel import kernel_at
from .spaces import Space

# This many rows of a leaf are stored, and measured, side by side.
BLOCK = 16
# Each leaf has this many rows of the sample that places the splits. More would even out the
# leaves, and cost more than that saves.
SAMPLED_PER_LEAF = 6
# Below this many rows, a step of the build is not worth sharing between threads.
SHARED_ROWS = 1 << 14

PARTITION_KERNELS = POINTS, SPLIT, DESCEND, ORDER, FILL = tuple(
    kernel_at(f"screens.partition_kernels:{step}_kernel")
    for step in ("points", "split", "descend", "order", "fill")
)


class Partition:
    """The float32 coordinates of rows, in leaves of about `rows_per_leaf` rows.

    `blocks` has shape (blocks, features, BLOCK), and is padded with infinity. `rows` has their
    positions among `members`, padded with -1. `starts` has each leaf's first block, and
    `leaf_boxes` each leaf's lowest and highest corner, with shape (leaves, 2, features).
    """

    def __init__(
        self, space: Space, references: Rows, members: Array | None, rows_per_leaf: int
    ) -> None:
        self.space = space
        count = len(references) if members is None else len(members)
        points = np.empty((count, space.width), np.float32)

        def read(part: slice) -> None:
            self.read(references.among(members, part), False, points[part])

        HOST.map_blocks(read, count, references.width)
        depth = max(0, round(math.log2(count / rows_per_leaf)))
        self._place_splits(points, depth)
        self._sort_into_leaves(points)
        self.blocks = aligned((self.starts[-1], space.width, BLOCK), np.float32)
        self.leaf_boxes = np.empty((1 << depth, 2, space.width), np.float32)

        def fill(leaves: slice) -> None:
            starts = self.starts[leaves.start :]
            FILL(points, self.rows, starts, self.blocks, self.leaf_boxes[leaves])

        parallel_map(fill, split(1 << depth, (SHARED_ROWS << depth) // count))

    def read(self, rows: Rows, as_queries: bool, out: Array) -> None:
        """Write the rows' coordinates into `out`."""
        POINTS(source_of(self.space.lift(rows, as_queries)), self.space.frame, out)

    def descend(self, points: Array, leaves: Array, counting: bool) -> Array:
        """Write each point's leaf into `leaves`. If `counting`, return each leaf's count."""
        sizes = np.zeros(len(self.splits) if counting else 0, np.int64)
        DESCEND(points, self.splits, self.sampled, leaves, sizes)
        return sizes

    def _place_splits(self, points: Array, depth: int) -> None:
        self.sampled = min(len(points), SAMPLED_PER_LEAF << depth)
        sample = points.take(scattered(HOST, self.sampled, len(points)), axis=0)
        keys = np.arange(self.sampled)
        self.splits = np.zeros((1 << depth, 2), np.int64)

        def split_below(root: int, level: int, stop: int) -> None:
            sums = np.empty((2, points.shape[1]), np.float32)
            SPLIT(sample, keys, root, level, stop, self.splits, sums)

        # The top levels are split first, so that each thread gets a subtree.
        top = min(depth, (thread_count() - 1).bit_length()) if len(points) > SHARED_ROWS else 0
        split_below(1, 0, top)
        parallel_map(lambda root: split_below(root, top, depth), range(1 << top, 2 << top))

    def _sort_into_leaves(self, points: Array) -> None:
        """Set `rows` and `starts` by a counting sort, in which each thread takes a part."""
        leaves = np.empty(len(points), np.uint32)
        parts = split(len(points), max(SHARED_ROWS, -(-len(points) // thread_count())))
        sizes = parallel_map(lambda part: self.descend(points[part], leaves[part], True), parts)
        counts = np.cumsum([np.zeros(len(self.splits), np.int64), *sizes], axis=0)
        self.starts = np.cumulative_sum(-(-counts[-1] // BLOCK), include_initial=True)
        self.rows = np.full(self.starts[-1] * BLOCK, -1, np.int32)
        cursors = counts + self.starts[:-1] * BLOCK

        def place_rows(i: int) -> None:
            ORDER(leaves[parts[i]], parts[i].start, cursors[i], self.rows)

        parallel_map(place_rows, range(len(parts)))
