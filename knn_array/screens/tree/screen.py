"""The tree screen: a k-d tree over float32 coordinates, for data with few effective dimensions."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.filters import PAST_EVERY_KEY
from ...core.measure import Measure
from ...core.metrics import resolve_metric
from ...core.rows import Rows
from ...core.selection import ABSENT
from ...devices.device import HOST, Array
from ...devices.threads import Lock, split
from ...engines.host.arguments import as_rectangles, empty_results, keys_of
from ...engines.host.kernel import Kernel, kernel_at
from ..options import ScreenInput
from ..partition import BLOCK, ORDER, Partition
from ..screen import Candidates, Counted, Screen, ScreenRequest, passes_self_test
from ..spaces import BOX, Space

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
# Under a filter, a query is expected to refuse at least this many rows.
REFUSED_PER_QUERY = 32
# The keys of this many leaves are read at a time, which stay in the CPU's cache.
RANGED_LEAVES = 1024
_NO_KEY_RANGES = np.empty((0, 0, 2, FAN), np.int32)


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
    horizons: Any
    k: Any
    capacity: Any
    may_tighten: Any  # With 0, a finite horizon is fixed.
    keys: Any
    # These are the least and greatest keys below each box, as `Tree.boxes` has its corners. They
    # may be left out, and then the search gives up if it would refuse over `most_refused` rows.
    key_ranges: Any
    most_refused: Any


class TreeScratch(NamedTuple):
    """The search kernel's working memory. Its run is the rows found so far for one query."""

    scores: Any
    ids: Any
    ranked: Any  # These are the positions in the run, nearest first.
    counts: Any  # Ranking counts in these.
    box_scores: Any  # Each level has the scores of the children of the node on the current path.
    waiting: Any  # Each level has a bit for each of those children that is still to be visited.
    refused: Any  # This one number counts the rows that the filter has refused.


def tree_kernel(norm: float, width: int) -> Kernel:
    """Return the search kernel for this norm and width."""
    variant = f"{norm:g} {width}" if width <= WIDEST_UNROLLED else f"{norm:g}"
    return kernel_at("screens.tree.kernels:search_kernel", variant, "screens.tree.screen:self_test")


def count_kernel(norm: float) -> Kernel:
    """Return the kernel that counts the rows within a radius, by this norm."""
    return kernel_at(
        "screens.tree.counting:count_kernel", f"{norm:g}", "screens.tree.screen:counts_rightly"
    )


def counts_rightly(variant: str) -> bool:
    """Return whether that kernel's counts and lists enclose the true counts, and list few rows."""
    rows = Rows(HOST, np.random.default_rng(0).random((3000, 2)))
    space = Space(resolve_metric("minkowski", float(variant), None, 2), rows)
    radii = np.linspace(0, 1, 9)
    found = TreeScreen(space, rows, None).count_within(rows[:9], radii, 4)
    distances = Measure(space.metric, HOST).dense(rows[:9], rows)
    listed = np.take_along_axis(distances, found.ids % len(rows), 1) <= radii[:, None]
    counts = found.inside + np.count_nonzero(listed & (found.ids != ABSENT), axis=1)
    return np.array_equal(counts, np.count_nonzero(distances <= radii[:, None], axis=1))


def self_test(variant: str) -> bool:
    norm, _, width = variant.partition(" ")
    return passes_self_test(TreeScreen, float(norm), int(width or 7), 1000)


def leaf_rows(width: int) -> int:
    """Return the rows in a leaf. Boxes prune less as features are added, so leaves grow."""
    return 32 if width <= 2 else 48 if width <= WIDEST_UNROLLED else 96


def first_capacity(k: int) -> int:
    """Return the most candidates of a first attempt, which are the k best and their near ties."""
    return 2 * k + 8


class KeyRanges:
    """The ranges of one filter's keys in a tree's boxes.

    Working them out reads every key, so it waits until searches have refused as many rows.
    """

    def __init__(self, keys: Array) -> None:
        self.keys = keys
        self.refused = 0
        self.ranges = _NO_KEY_RANGES
        self.lock = Lock()

    def work_out(self, tree: Tree) -> None:
        """Set `ranges`, unless another thread has."""
        with self.lock:
            if self.ranges is _NO_KEY_RANGES:
                parts = split(len(tree.starts) - 1, RANGED_LEAVES)
                leaves = np.concatenate([self._of_leaves(tree, part) for part in parts])
                self.ranges = _levels_above(leaves, PAST_EVERY_KEY)[0]

    def _of_leaves(self, tree: Tree, leaves: slice) -> Array:
        """Return the (leaves, 2, conditions) ranges. Those of an empty leaf mean nothing."""
        slots = tree.starts[leaves.start : leaves.stop + 1] * BLOCK
        rows = np.append(tree.rows[slots[0] : slots[-1]], -1)  # The last leaves may be empty.
        keys = self.keys.take(rows, axis=1)
        padding = np.flatnonzero(rows < 0)
        sides = []
        for extreme, neutral in (np.minimum, PAST_EVERY_KEY), (np.maximum, -1):
            keys[:, padding] = neutral
            sides.append(extreme.reduceat(keys, slots[:-1] - slots[0], axis=1).T)
        return np.stack(sides, axis=1)


class TreeScreen:
    """A partition of the references, under levels of boxes."""

    def __init__(
        self, space: Space, references: Rows, members: Array | None, leaf: int | None = None
    ) -> None:
        self.space = space
        self.key_ranges: KeyRanges | None = None  # These are for the latest filter.
        self.partition = leaves = Partition(
            space, references, members, leaf or leaf_rows(space.width)
        )
        boxes, levels = _levels_above(leaves.leaf_boxes, np.inf)
        rows = leaves.rows
        if members is not None:
            rows[...] = np.where(rows < 0, rows, members[rows])
        self.tree = Tree(leaves.blocks, rows, leaves.starts, boxes, levels)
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
        capacity = max(first_capacity(k), 0 if is_first_attempt else request.capacity)
        keys = keys_of(request.filter, count)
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
            np.empty(1, np.int64),
        )
        results = empty_results(count, capacity)
        search = tree_kernel(self.space.norm, self.space.width)

        def run(ranges: Array, most_refused: int) -> Array:
            horizons = request.first_horizons(HOST, count)
            asked = points, order, homes, horizons, k, capacity, int(is_first_attempt)
            search(self.tree, TreeQueries(*asked, keys, ranges, most_refused), scratch, results)
            return horizons

        if request.filter is None:
            horizons = run(_NO_KEY_RANGES, 0)
        else:
            horizons = self._run_filtered(run, request.filter.keys, count, scratch)
        return Candidates(as_rectangles(results)[0], horizons)

    @functools.cached_property
    def rows_before_leaves(self) -> Array:
        """The number of rows before each leaf, and then of all the rows."""
        filled = np.count_nonzero(self.tree.rows.reshape(-1, BLOCK) >= 0, axis=1)
        return np.cumulative_sum(filled, include_initial=True)[self.tree.starts]

    def count_within(self, queries: Rows, radii: Array, capacity: int) -> Counted:
        count = len(queries)
        points = np.empty((count, self.space.width), np.float32)
        self.partition.read(queries, True, points)
        outer = self.space.reach(radii, queries)
        # Clipping shortens distances, so no row near the edge of the box is surely inside.
        clearance = BOX / 2 - np.abs(points).max(axis=1)
        reaches = np.column_stack(
            [np.minimum(self.space.sure_reach(radii, queries), clearance), outer]
        )
        stack = np.empty((FAN * len(self.tree.levels), 2), np.int64)
        inside = np.empty(count, np.int64)
        results = empty_results(count, capacity)
        arguments = self.rows_before_leaves, points, reaches, capacity, stack, inside, results
        count_kernel(self.space.norm)(self.tree, *arguments)
        return Counted(inside, as_rectangles(results)[0])

    def _run_filtered(
        self, run: Callable[[Array, int], Array], keys: Array, count: int, scratch: TreeScratch
    ) -> Array:
        """Return run(key ranges, most refused) for `count` queries, with ranges once they pay."""
        known = self.key_ranges
        if known is None or known.keys is not keys:
            known = self.key_ranges = KeyRanges(keys)
        if known.ranges is _NO_KEY_RANGES:
            most_refused = len(self.tree.rows) - known.refused
            if count * REFUSED_PER_QUERY < most_refused:
                horizons = run(_NO_KEY_RANGES, most_refused)
                known.refused += int(scratch.refused[0])
                if scratch.refused[0] <= most_refused:
                    return horizons
            known.work_out(self.tree)
        return run(known.ranges, 1 << 62)


def _levels_above(boxes: Array, beyond: float) -> tuple[Array, Array]:
    """Group the leaves' boxes FAN to a node, level by level. Return `Tree.boxes` and `levels`.

    No coordinate reaches `beyond`.
    """
    levels: list[Array] = []
    while len(boxes) > 1 or not levels:
        empty = np.empty((-len(boxes) % FAN, *boxes.shape[1:]), boxes.dtype)
        empty[:, 0] = beyond
        empty[:, 1] = -beyond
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
