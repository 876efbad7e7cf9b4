"""The box screen's kernel: one warp walks the boxes for one query."""

import triton
import triton.language as tl

from ...engines.cuda.programs import program
from ..tensor.collecting import append, pad
from ..tensor.scanning import allowed

FAN = tl.constexpr(32)  # rows in a leaf, and boxes in a node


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
    """From the point to FAN boxes, or to rows, which are their own corners."""
    slots, measure = first + tl.arange(0, FAN), tl.zeros((FAN,), tl.float32)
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
    """The least, its position, and the others."""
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
    room: tl.int64,
    NORM: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    FILTER: tl.constexpr,
) -> None:
    """With SLOTS, set the query's limit to its k-th measure. Without, collect the rows within its
    limit. Nearer boxes come first, and `visited` counts the leaves."""
    query = tl.load(order + program())
    point, found, held, seen = queries + query, ids + query * room, room * 0, room * 0
    n_leaves = (total + FAN - 1) // FAN
    n_nodes = (n_leaves + FAN - 1) // FAN
    n_tops = (n_nodes + FAN - 1) // FAN
    if SLOTS:  # the k least so far, negated; only what is below the limit can change them
        best = tl.where(tl.arange(0, SLOTS) < k, float("-inf"), float("inf"))
        limit = tl.full((), 2.0**127, tl.float32)
    else:  # the next float32, so that a test for "below" includes the limit
        limit = (tl.load(limits + query).to(tl.float32).to(tl.int32, bitcast=True) + 1).to(
            tl.float32, bitcast=True
        )
    start, nearest = room * 0, tl.full((), float("inf"), tl.float32)
    for first in range(0, n_tops, FAN):
        near = tl.min(
            _measures(tops, tops + WIDTH * n_tops, n_tops, first, point, stride, NORM, WIDTH)
        )
        start, nearest = tl.where(near < nearest, first, start), tl.minimum(near, nearest)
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
                        rows, seen = (lowest + leaf) * FAN, seen + 1
                        measures = _measures(
                            points, points, total, rows, point, stride, NORM, WIDTH
                        )
                        if FILTER:
                            low, high = (
                                tl.load(intervals + query),
                                tl.load(intervals + stride + query),
                            )
                            passing = allowed(
                                tl.load(keys + rows + tl.arange(0, FAN)), low, high, FILTER
                            )
                            measures = tl.where(passing, measures, float("inf"))
                        if SLOTS:
                            best, limit = _keep_least(best, limit, measures)
                        else:
                            held = append(
                                measures < limit,
                                members + rows + tl.arange(0, FAN),
                                found,
                                held,
                                room,
                            )
                            limit = tl.where(held > room, 0.0, limit)
    if SLOTS:
        tl.store(limits + query, -tl.min(best).to(tl.float64))
    else:
        pad(found, held, room, FAN)
        tl.store(horizons + query, float("-inf"), held > room)
    tl.store(visited + query, seen)
