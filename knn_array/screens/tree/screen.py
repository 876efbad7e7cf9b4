"""The tree screen: a k-d tree over float32 coordinates, for data with few effective dimensions."""

import math

import numpy as np

from ...core.rows import Rows, scattered
from ...core.selection import renumbered
from ...devices.places import HOST, Array
from ...devices.threads import parallel_map, spans, thread_count
from ...engines.host.buffers import aligned, as_rectangles, empty_results, keys_of, source_of
from ...engines.host.kernel import Kernel, kernel_at
from ..protocol import Candidates, Request
from ..spaces import Space
from ..trial import finds_all
from .kernels.layout import BLOCK, BLOCKS_AT_ONCE, FAN, Queries, Scratch, Tree

# Sampled rows for each leaf. More would even out the leaves, and cost more than that saves.
SAMPLED_PER_LEAF = 6
# Below this many rows, a step of the build is not worth sharing between threads.
SHARED_ROWS = 1 << 14


WIDEST_UNROLLED = 4
BUILDERS = POINTS, SPLIT, DESCEND, ORDER, FILL = tuple(
    kernel_at(f"screens.tree.kernels.building:{step}_kernel")
    for step in ("points", "split", "descend", "order", "fill")
)


def search_kernel(norm: float, width: int) -> Kernel:
    """It is compiled for each norm, and for each of the smallest widths."""
    variant = f"{norm:g} {width}" if width <= WIDEST_UNROLLED else f"{norm:g}"
    return kernel_at(
        "screens.tree.kernels.search:search_kernel", variant, "screens.tree.screen:trial"
    )


def trial(variant: str) -> bool:
    norm, _, few = variant.partition(" ")
    return finds_all(TreeScreen, HOST, float(norm), int(few or 7), 1000)


def leaf_rows(width: int) -> int:
    """Rows in a leaf of the tree. Boxes prune less as features are added, so leaves grow."""
    return 32 if width <= 2 else 48 if width <= WIDEST_UNROLLED else 96


def tree_room(k: int) -> int:
    """The most candidates that the tree returns at a first attempt: the k best, and their ties."""
    return 2 * k + 8


class TreeScreen:
    def __init__(
        self, space: Space, references: Rows, members: Array | None, leaf: int | None = None
    ) -> None:
        self.space, self.members = space, members
        count, width = len(references) if members is None else len(members), space.width
        points = np.empty((count, width), np.float32)
        HOST.map_blocks(
            lambda part: self._read(references.among(members, part), False, points[part]),
            count, references.width,
        )  # fmt: skip
        depth = max(0, round(math.log2(count / (leaf or leaf_rows(width)))))
        self._split(points, depth)

        self._sort_into_leaves(points)

        self.blocks = aligned((self.starts[-1], width, BLOCK), np.float32)
        boxes = np.empty((1 << depth, 2, width), np.float32)
        parallel_map(
            lambda part: FILL(
                points, self.rows, self.starts[part.start :], self.blocks, boxes[part]
            ),
            spans(1 << depth, (SHARED_ROWS << depth) // count),
        )
        self.leaf_boxes = boxes
        self._stack(boxes)
        self.nbytes = self.blocks.nbytes + self.rows.nbytes + 2 * self.boxes.nbytes

    def _read(self, rows: Rows, as_queries: bool, out: Array) -> None:
        space = self.space
        source = source_of(space.lift(rows, as_queries))
        POINTS(source, space.frame, out)

    def _split(self, points: Array, depth: int) -> None:
        self.sampled = min(len(points), SAMPLED_PER_LEAF << depth)
        sample = points.take(scattered(HOST, self.sampled, len(points)), axis=0)
        keys = np.arange(self.sampled)
        self.splits = np.zeros((1 << depth, 2), np.int64)

        def split(root: int, level: int, stop: int) -> None:
            sums = np.empty((2, points.shape[1]), np.float32)
            SPLIT(sample, keys, root, level, stop, self.splits, sums)

        top = min(depth, (thread_count() - 1).bit_length()) if len(points) > SHARED_ROWS else 0
        split(1, 0, top)
        parallel_map(lambda root: split(root, top, depth), range(1 << top, 2 << top))

    def _sort_into_leaves(self, points: Array) -> None:
        """Set `rows`, leaf by leaf and padded with -1 to whole blocks, and each leaf's start."""
        homes = np.empty(len(points), np.uint32)
        parts = spans(len(points), max(SHARED_ROWS, -(-len(points) // thread_count())))

        def descend(part: slice) -> Array:
            return self._descend(points[part], homes[part], counting=True)

        counts = np.cumsum([np.zeros(len(self.splits), np.int64), *parallel_map(descend, parts)], 0)
        self.starts = np.cumulative_sum(-(-counts[-1] // BLOCK), include_initial=True)
        self.rows = np.full(self.starts[-1] * BLOCK, -1, np.int32)
        cursors = counts + self.starts[:-1] * BLOCK
        parallel_map(
            lambda i: ORDER(homes[parts[i]], parts[i].start, cursors[i], self.rows),
            range(len(parts)),
        )

    def _descend(self, points: Array, homes: Array, counting: bool) -> Array:
        """Fill in each point's leaf. If counting, returns how many each leaf has."""
        sizes = np.zeros(len(self.splits) * counting, np.int64)
        DESCEND(points, self.splits, self.sampled, homes, sizes)
        return sizes

    def _stack(self, boxes: Array) -> None:
        """Group the boxes FAN to a node, level by level, as (node, feature, side, child)."""
        levels: list[Array] = []
        while len(boxes) > 1 or not levels:
            empty = np.empty((-len(boxes) % FAN, *boxes.shape[1:]), np.float32)
            empty[:, 0], empty[:, 1] = np.inf, -np.inf
            grouped = np.concatenate([boxes, empty]).reshape(-1, FAN, *boxes.shape[1:])
            levels.append(grouped.transpose(0, 3, 2, 1))
            by_child = np.ascontiguousarray(grouped.swapaxes(0, 1))
            boxes = np.stack([by_child[:, :, 0].min(axis=0), by_child[:, :, 1].max(axis=0)], axis=1)
        self.boxes = np.ascontiguousarray(np.concatenate(levels))
        self.levels = np.cumsum([0] + [len(level) for level in levels[:-1]])

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        count, k = len(queries), request.k
        points, homes = np.empty((count, self.space.width), np.float32), np.empty(count, np.uint32)
        self._read(queries, True, points)
        order, sort = np.arange(count, dtype=np.int32), 16 * count > len(self.splits) > 64
        sizes = self._descend(points, homes, counting=sort)
        if sort:  # neighbouring queries share leaves in the cache
            ORDER(homes, 0, np.cumsum(sizes) - sizes, order)
            homes = homes.take(order)

        first_try = request.reach is None
        horizons = np.full(count, np.inf) if first_try else np.array(request.reach)
        room = max(tree_room(k), 0 if first_try else request.room)
        results = empty_results(count, room)
        depth, run = len(self.levels), room + 2 * k + (BLOCKS_AT_ONCE + 3) * BLOCK
        integers, keys = np.empty((4, run), np.int32), keys_of(request.filter, count, self.members)
        search_kernel(self.space.norm, self.space.width)(
            Tree(self.blocks, self.rows, self.starts, self.boxes, self.levels),
            Queries(points, order, homes, horizons, k, room, keys),
            Scratch(
                np.empty(run, np.float32), integers[0], integers[1], integers[2:],
                np.empty((depth, FAN), np.float32), np.empty(depth, np.int64),
            ),
            results,
        )  # fmt: skip
        ids = as_rectangles(results)[0]
        if self.members is not None:
            ids = renumbered(HOST, ids, self.members)
        return Candidates(ids, horizons)
