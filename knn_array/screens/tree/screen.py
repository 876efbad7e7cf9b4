"""The tree screen: a k-d tree over float32 coordinates, for data with few effective dimensions."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.rows import Rows
from ...core.selection import renumber
from ...devices.device import HOST, Array
from ...engines.host.arguments import as_rectangles, empty_results, keys_of
from ...engines.host.kernel import Kernel, kernel_at
from ..options import ScreenInput
from ..partition import BLOCK, ORDER, Partition
from ..screen import Candidates, Screen, ScreenRequest, passes_self_test
from ..spaces import Space

# A search measures this many blocks between two chances to tighten its limit.
BLOCKS_AT_ONCE = 8
# A node has this many boxes, so that one vector tests them all.
FAN = 8
# Each width up to this one has a kernel of its own.
WIDEST_UNROLLED = 4
# A cluster of queries is within this share of its distance from the space's centre.
CLUSTER_WIDTH = 2.0**-8
# A cluster with this many queries repays a tree of its own.
WORTH_RECENTRING = 16
# After this many clusters that do not repay one, no more are sought.
MOST_MISSES = 4


class Tree(NamedTuple):
    """The tree, as the search kernel takes it. `Partition` describes the first three fields."""

    blocks: Any
    rows: Any
    starts: Any
    boxes: Any  # The shape is (nodes, features, 2, FAN), by level from the leaves' parents up.
    levels: Any  # These are the first node of each level.


class TreeQueries(NamedTuple):
    """The queries, as the search kernel takes them."""

    points: Any
    order: Any  # The queries are taken in this order.
    homes: Any  # In that order, each starts from this leaf.
    horizons: Any  # A horizon is infinite where the search is to find one.
    k: Any
    capacity: Any
    keys: Any


class TreeScratch(NamedTuple):
    """The search kernel's working memory. Its run is the rows found so far for one query."""

    scores: Any
    ids: Any
    ranked: Any  # These are the positions in the run, nearest first.
    counts: Any  # Ranking counts in these.
    box_scores: Any  # Each level has the scores of the children of the node on the current path.
    waiting: Any  # Each level has a bit for each of those children that is still to be visited.


def tree_kernel(norm: float, width: int) -> Kernel:
    """Return the search kernel for this norm and width."""
    variant = f"{norm:g} {width}" if width <= WIDEST_UNROLLED else f"{norm:g}"
    return kernel_at("screens.tree.kernels:search_kernel", variant, "screens.tree.screen:self_test")


def self_test(variant: str) -> bool:
    norm, _, width = variant.partition(" ")
    return passes_self_test(TreeScreen, float(norm), int(width or 7), 1000)


def leaf_rows(width: int) -> int:
    """Return the rows in a leaf. Boxes prune less as features are added, so leaves grow."""
    return 32 if width <= 2 else 48 if width <= WIDEST_UNROLLED else 96


def first_capacity(k: int) -> int:
    """Return the most candidates of a first attempt, which are the k best and their near ties."""
    return 2 * k + 8


class TreeScreen:
    """A partition of the references, under levels of boxes."""

    def __init__(
        self, space: Space, references: Rows, members: Array | None, leaf: int | None = None
    ) -> None:
        self.space = space
        self.members = members
        self.partition = leaves = Partition(
            space, references, members, leaf or leaf_rows(space.width)
        )
        boxes, levels = _levels_above(leaves.leaf_boxes)
        self.tree = Tree(leaves.blocks, leaves.rows, leaves.starts, boxes, levels)
        self.nbytes = leaves.blocks.nbytes + leaves.rows.nbytes + 2 * boxes.nbytes

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates:
        count = len(queries)
        k = request.k
        points = np.empty((count, self.space.width), np.float32)
        self.partition.read(queries, True, points)
        homes = np.empty(count, np.uint32)
        order = np.arange(count, dtype=np.int32)
        # Queries that are sorted by leaf find in the CPU's cache what the last one read.
        is_worth_sorting = 16 * count > len(self.partition.splits) > 64
        sizes = self.partition.descend(points, homes, counting=is_worth_sorting)
        if is_worth_sorting:
            ORDER(homes, 0, np.cumsum(sizes) - sizes, order)
            homes = homes.take(order)

        is_first_attempt = request.reach is None
        horizons = np.full(count, np.inf) if is_first_attempt else np.array(request.reach)
        capacity = max(first_capacity(k), 0 if is_first_attempt else request.capacity)
        keys = keys_of(request.filter, count, self.members)
        depth = len(self.tree.levels)
        run_length = capacity + 2 * k + (BLOCKS_AT_ONCE + 3) * BLOCK
        integers = np.empty((4, run_length), np.int32)
        scratch = TreeScratch(
            np.empty(run_length, np.float32),
            integers[0],
            integers[1],
            integers[2:],
            np.empty((depth, FAN), np.float32),
            np.empty(depth, np.int64),
        )
        results = empty_results(count, capacity)
        asked = TreeQueries(points, order, homes, horizons, k, capacity, keys)
        tree_kernel(self.space.norm, self.space.width)(self.tree, asked, scratch, results)
        ids = as_rectangles(results)[0]
        if self.members is not None:
            ids = renumber(HOST, ids, self.members)
        return Candidates(ids, horizons)


def _levels_above(boxes: Array) -> tuple[Array, Array]:
    """Group the leaves' boxes FAN to a node, level by level. Return `Tree.boxes` and `levels`."""
    levels: list[Array] = []
    while len(boxes) > 1 or not levels:
        empty = np.empty((-len(boxes) % FAN, *boxes.shape[1:]), np.float32)
        empty[:, 0] = np.inf
        empty[:, 1] = -np.inf
        grouped = np.concatenate([boxes, empty]).reshape(-1, FAN, *boxes.shape[1:])
        levels.append(grouped.transpose(0, 3, 2, 1))
        by_child = np.ascontiguousarray(grouped.swapaxes(0, 1))
        boxes = np.stack([by_child[:, :, 0].min(axis=0), by_child[:, :, 1].max(axis=0)], axis=1)
    first_nodes = np.cumsum([0] + [len(level) for level in levels[:-1]])
    return np.ascontiguousarray(np.concatenate(levels)), first_nodes


def recentred_trees(
    source: ScreenInput, queries: Rows, proved: Array
) -> Iterator[tuple[Screen, Array]]:
    """Yield a tree centred on each tight cluster of unproved queries, and the cluster's marks.

    Float32 cannot tell apart the rows of such a cluster when it lies far from the centre. The
    caller updates `proved` after each tree.
    """
    left = np.flatnonzero(~proved)
    points = source.space.coordinates(queries[left], as_queries=True, box=math.inf)
    misses = 0
    while len(left) >= WORTH_RECENTRING and misses < MOST_MISSES:
        near = np.abs(points - points[0]).max(axis=1) <= CLUSTER_WIDTH * np.abs(points[0]).max()
        cluster = left[near]
        left = left[~near]
        points = points[~near]
        if len(cluster) >= WORTH_RECENTRING:
            space = source.space.centred_on(queries[cluster])
            marks = np.isin(np.arange(len(queries)), cluster)
            yield TreeScreen(space, source.rows, source.members), marks
        if np.count_nonzero(proved[cluster]) < WORTH_RECENTRING:
            misses += 1
