"""The box screen: a GPU's search of few features, in which one warp walks the boxes for a query."""

import functools
import math
from typing import Any

import triton
import triton.language as tl

from ...core.rows import Rows
from ...devices.device import HOST, Array
from ...engines.cuda.launches import Launch
from ...engines.cuda.programs import program
from ..bounds import SumBound, horizon_and_threshold
from ..screen import Candidates, ScreenRequest
from ..spaces import Space
from .collecting import append, pad
from .names import BOX_SCREEN
from .scanning import allowed
from .self_test import verify_screen
from .tables import GAPS, ROWS, Encoder, Keys

FAN = tl.constexpr(32)  # A leaf has this many rows, and a node this many boxes.
# This many of a cell's rows show which of its features is the widest.
SPANNING_ROWS = tl.constexpr(8)


@triton.jit
def _measures(
    lows: tl.tensor,
    highs: tl.tensor,
    total: tl.int64,
    first: tl.tensor,
    point: tl.tensor,
    count: tl.int64,
    NORM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the distances from the point to FAN boxes, or to rows, which are their own corners."""
    slots = first + tl.arange(0, FAN)
    measure = tl.zeros((FAN,), tl.float32)
    for j in tl.static_range(WIDTH):
        x = tl.load(point + j * count)
        low, high = (
            tl.load(lows + j * total + slots, slots < total),
            tl.load(highs + j * total + slots, slots < total),
        )
        gap = tl.abs(tl.minimum(tl.maximum(x, low), high) - x)
        measure = (
            measure + gap * gap
            if NORM == 2
            else measure + gap
            if NORM == 1
            else tl.maximum(measure, gap)
        )
    return tl.where(slots < total, tl.sqrt_rn(measure) if NORM == 2 else measure, float("inf"))


@triton.jit
def _take_nearest(measures: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the least measure, its position, and the measures with that one made infinite."""
    least = tl.min(measures)
    position = tl.min(
        tl.where(measures == least, tl.arange(0, measures.shape[0]), measures.shape[0] - 1)
    )
    return (
        least,
        position,
        tl.where(tl.arange(0, measures.shape[0]) == position, float("inf"), measures),
    )


@triton.jit
def _count_below(measures: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.sum((measures < limit).to(tl.int32))


@triton.jit
def _keep_least(
    best: tl.tensor, limit: tl.tensor, measures: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    for _ in range(_count_below(measures, limit)):
        least, _position, measures = _take_nearest(measures)
        if least < limit:
            _worst, slot, best = _take_nearest(best)
            best = tl.where(tl.arange(0, best.shape[0]) == slot, -least, best)
            limit = tl.minimum(limit, -tl.min(best))
    return best, limit


@triton.jit
def walk(
    queries: tl.tensor,
    order: tl.tensor,
    points: tl.tensor,
    leaves: tl.tensor,
    nodes: tl.tensor,
    tops: tl.tensor,
    members: tl.tensor,
    limits: tl.tensor,
    horizons: tl.tensor,
    ids: tl.tensor,
    visited: tl.tensor,
    keys: tl.tensor,
    intervals: tl.tensor,
    stride: tl.int64,
    total: tl.int64,
    k: tl.int64,
    capacity: tl.int64,
    NORM: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    FILTER: tl.constexpr,
) -> None:
    """With SLOTS, set the query's limit to its k-th measure. Without, collect the rows within its
    limit. Nearer boxes come first, and `visited` counts the leaves."""
    query = tl.load(order + program())
    point = queries + query
    found = ids + query * capacity
    held = capacity * 0
    seen = capacity * 0
    n_leaves = (total + FAN - 1) // FAN
    n_nodes = (n_leaves + FAN - 1) // FAN
    n_tops = (n_nodes + FAN - 1) // FAN
    # `best` holds the k least so far, negated. Only what is below the limit changes them.
    if SLOTS:
        best = tl.where(tl.arange(0, SLOTS) < k, float("-inf"), float("inf"))
        limit = tl.full((), 2.0**127, tl.float32)
    else:  # The limit becomes the next float32, so that a test for "below" includes it.
        limit = (tl.load(limits + query).to(tl.float32).to(tl.int32, bitcast=True) + 1).to(
            tl.float32, bitcast=True
        )
    start = capacity * 0
    nearest = tl.full((), float("inf"), tl.float32)
    for first in range(0, n_tops, FAN):
        near = tl.min(
            _measures(tops, tops + WIDTH * n_tops, n_tops, first, point, stride, NORM, WIDTH)
        )
        start = tl.where(near < nearest, first, start)
        nearest = tl.minimum(near, nearest)
    for turn in range(0, n_tops, FAN):
        first = (start + turn) % ((n_tops + FAN - 1) // FAN * FAN)
        top_gaps = _measures(tops, tops + WIDTH * n_tops, n_tops, first, point, stride, NORM, WIDTH)
        for _top in range(_count_below(top_gaps, limit)):
            top_gap, top, top_gaps = _take_nearest(top_gaps)
            below = (first + top) * FAN
            node_gaps = _measures(
                nodes,
                nodes + WIDTH * n_nodes,
                n_nodes * (top_gap < limit),
                below,
                point,
                stride,
                NORM,
                WIDTH,
            )
            for _node in range(_count_below(node_gaps, limit)):
                node_gap, node, node_gaps = _take_nearest(node_gaps)
                lowest = (below + node) * FAN
                gaps = _measures(
                    leaves,
                    leaves + WIDTH * n_leaves,
                    n_leaves * (node_gap < limit),
                    lowest,
                    point,
                    stride,
                    NORM,
                    WIDTH,
                )
                for _leaf in range(_count_below(gaps, limit)):
                    gap, leaf, gaps = _take_nearest(gaps)
                    if gap < limit:
                        rows = (lowest + leaf) * FAN
                        seen = seen + 1
                        measures = _measures(
                            points, points, total, rows, point, stride, NORM, WIDTH
                        )
                        if FILTER:
                            own_keys = keys + rows + tl.arange(0, FAN)
                            asked = intervals + query * (2 * FILTER)
                            passing = allowed(own_keys, total + FAN, asked, FILTER)
                            measures = tl.where(passing, measures, float("inf"))
                        if SLOTS:
                            best, limit = _keep_least(best, limit, measures)
                        else:
                            held = append(
                                measures < limit,
                                members + rows + tl.arange(0, FAN),
                                found,
                                held,
                                capacity,
                            )
                            limit = tl.where(held > capacity, 0.0, limit)
    if SLOTS:
        tl.store(limits + query, -tl.min(best).to(tl.float64))
    else:
        pad(found, held, capacity, FAN)
        tl.store(horizons + query, float("-inf"), held > capacity)
    tl.store(visited + query, seen)


@triton.jit
def split_keys(
    points: tl.tensor,
    order: tl.tensor,
    keys: tl.tensor,
    stride: tl.int64,
    count: tl.int64,
    size: tl.int64,
    width: tl.int64,
) -> None:
    """Write keys that sort each cell of `size` rows, in `order`, along its widest feature.

    `points` is (width, stride). A program takes two leaves' rows, which are in one cell.
    """
    slots = program() * (2 * FAN) + tl.arange(0, 2 * FAN)
    cell = program() * (2 * FAN) // size
    length = tl.minimum(count - cell * size, size)
    some = tl.load(order + cell * size + length * tl.arange(0, SPANNING_ROWS) // SPANNING_ROWS)
    widest = width * 0
    longest = tl.full((), -1.0, tl.float32)
    for feature in range(width):
        x = tl.load(points + feature * stride + some)
        span = tl.max(x) - tl.min(x)
        widest = tl.where(span > longest, feature, widest)
        longest = tl.maximum(span, longest)
    rows = tl.load(order + slots, slots < count, 0)
    bits = tl.load(points + widest * stride + rows).to(tl.int32, bitcast=True)
    tl.store(
        keys + slots, (cell << 32) + tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), slots < count
    )


FAN_OUT: int = FAN.value
# Fewer queries than this gain nothing from being taken in spatial order.
FEWEST_SORTED = 1024
# The self-test has this many rows, which fill more than one node.
SELF_TEST_ROWS = 1137


class BoxScreen:
    """Rows in spatial order, under three levels of boxes."""

    name = BOX_SCREEN

    def __init__(
        self, space: Space, references: Rows, members: Array | None, is_self_test: bool = False
    ):
        self.space = space
        self.device = space.device
        self.references = references
        self.is_self_test = is_self_test
        self.encoder = Encoder(self.name, space, GAPS)
        self.engine = self.encoder.engine
        xp = space.device.xp
        members = self.device.arange(0, len(references)) if members is None else members
        table = self.encoder.empty(-(-len(members) // ROWS) * ROWS, ROWS)
        self.encoder.references(references, members, table)
        order = self._spatial_order(table.values.array, len(members))
        self.points = xp.take(table.values.array, order, axis=1)
        self.members = xp.take(members, order)
        self.levels = [self._around(self.points[None], self.points[None])]
        for _ in range(2):
            self.levels.append(self._around(self.levels[-1][:1], self.levels[-1][1:]))
        self.nbytes = self.points.nbytes + self.members.nbytes + 2 * self.levels[0].nbytes
        lows, highs = HOST.put(self.levels[-1])
        self.axis = int((highs.max(axis=1) - lows.min(axis=1)).argmax())

    def _spatial_order(self, table: Array, count: int) -> Array:
        """Return the order of a table's rows in a k-d tree's leaves, by one sort for each level."""
        device = self.device
        order = device.arange(0, count)
        keys = device.empty(count, device.xp.int64)
        size = FAN_OUT * 2 ** max(0, math.ceil(math.log2(count / FAN_OUT)))
        programs = -(-count // (2 * FAN_OUT))
        while size > FAN_OUT:
            arguments = table, order, keys, table.shape[1], count, size, self.space.width
            self.engine.launch(self.name, Launch(split_keys, programs, arguments, warps=2))
            order = device.gather(order, device.xp.argsort(keys))
            size //= 2
        return order

    def _around(self, lows: Array, highs: Array) -> Array:
        """Return the corners of a box around each FAN_OUT of these, as (2, features, boxes)."""
        xp = self.device.xp
        count = lows.shape[2]
        padded = xp.minimum(
            self.device.arange(0, -(-count // FAN_OUT) * FAN_OUT), count - 1
        ).reshape(-1, FAN_OUT)
        return xp.concat([xp.min(lows[:, :, padded], axis=3), xp.max(highs[:, :, padded], axis=3)])

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates:
        device = self.device
        xp = self.device.xp
        count = len(queries)
        k = request.k
        lifted = self.space.lift(queries, as_queries=True)
        if not self.is_self_test:
            build = functools.partial(BoxScreen, is_self_test=True)
            verify_screen(self, lifted, request.filter, build, SELF_TEST_ROWS)
        table, sums = self.encoder.queries(lifted, ROWS)
        points = table.values.array
        order = (
            xp.argsort(points[self.axis, :count])
            if count >= FEWEST_SORTED
            else device.arange(0, count)
        )
        ids = device.empty((count, request.capacity), xp.int64)
        self.visited = device.empty((2, count), xp.int64)

        keys = Keys.of(
            request.filter, self.members, len(self.members) + FAN_OUT, count, points.shape[1]
        )

        def launch_walk(limits: Array, horizon: Array, slots: int) -> None:
            arguments = (
                points,
                order,
                self.points,
                *self.levels,
                self.members,
                limits,
                horizon,
                ids,
                self.visited[int(slots == 0)],
                *keys[:2],
                points.shape[1],
                len(self.members),
                k,
                request.capacity,
            )
            constants = {
                "NORM": int(min(self.space.norm, 3)),
                "WIDTH": self.space.width,
                "SLOTS": slots,
                "FILTER": keys.conditions,
            }
            self.engine.launch(self.name, Launch(walk, count, arguments, constants, warps=1))

        def aim(xp: Any, sizes: Array, kth: Array, reach: Array) -> tuple[Array, Array]:
            return horizon_and_threshold(xp, SumBound(sizes, self.space.width), kth, reach)

        kth = device.full(count, math.inf)
        reach = device.full(count, math.inf) if request.reach is None else request.reach
        if k:
            launch_walk(kth, kth, FAN_OUT if k <= FAN_OUT else 1 << (k - 1).bit_length())
        horizon, threshold = device.elementwise(aim, sums[1], kth, reach)
        launch_walk(threshold, horizon, 0)
        return Candidates(ids, horizon)
