"""Round rows to bytes, measure what was lost, and lay them out for the tiles.

For dot products, a row is SCALE * codes, SQUARE is that point's squared length less RESIDUAL
squared, and RESIDUAL is at least its distance from the true point. For sums of gaps the codes
are the coordinates, and RESIDUAL is in the 1-norm.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numba import types

from ...core.devices import Array
from .compiling import kernel, reads, writes
from .sources import FRAME, SOURCE, prefetch_row, read_point
from .tiles import RESIDUAL, SCALE, SQUARE, TILES
from .vectors import F32, I8, I16, I32, I64, Memory, Value, Variable, Vectors, traced

LANES = 8
# Keeps 1 / scale within float32 for a row at the centre.
SMALLEST_SCALE = 2.0**-28
# The share of each squared term that covers float32 rounding in the tile's test.
ROUNDING = 2.0**-19


@traced(types.float32)
def _choose_scale(v: Vectors, name: str, point: Memory, steps: Value, length: Value) -> Value:
    """The finest scale at which no code, and no segment of codes, is too large."""
    tile = TILES[name]
    peak, longest = Variable(v.constant(0, F32, 4)), Variable(v.constant(0, F32, 4))
    with v.loop(0, steps, length) as first:
        squares = Variable(v.constant(0, F32, LANES))
        stop = v.minimum(first + length, steps)
        with v.loop(first, stop, 2) as step:
            x = v.where(
                v.constant(range(LANES), I32) < ((stop - step) * 4).to(I32),
                point.load(step * 4, LANES),
                0,
            )
            squares.set(squares.get() + x * x)
            peak.set(v.maximum(peak.get(), v.abs(x).reduce(v.maximum, 4)))
        total = squares.get().reduce(operator.add, 4)
        longest.set(v.maximum(longest.get(), total + total.shuffle([1, 0, 3, 2])))
    room = tile.limit - 0.51 * v.sqrt((2 * length).to(F32))  # rounding lengthens a segment
    by_length = v.sqrt(longest.get().reduce(v.maximum)) / room
    by_peak = peak.get().reduce(v.maximum) / tile.peak
    return v.maximum(v.maximum(by_length, by_peak), SMALLEST_SCALE)


@traced()
def _round(
    v: Vectors, name: str, point: Memory, scale: Value, offset: Value, codes: Memory, sums: Memory
) -> None:
    """Fill `codes`, and put the sums of squared codes and of losses in `sums`."""
    squares, losses = Variable(v.constant(0, I32, LANES)), Variable(v.constant(0, F32, LANES))
    inverse = v.constant(1, F32) / scale
    with v.loop(0, point.shape[0], LANES) as j:
        x = point.load(j, LANES)
        rounded = v.math("rint", x * inverse)
        loss, code = v.fma(-rounded, scale, x), rounded.to(I32)
        losses.set(losses.get() + (loss * loss if name.endswith("dot") else v.abs(loss)))
        squares.set(squares.get() + code * code)
        codes.store(j, (code + offset).to(I8))
    sums.store(0, squares.get().reduce(operator.add).to(sums.dtype))
    sums.store(1, losses.get().reduce(operator.add).to(sums.dtype))


@traced()
def _interleave(
    v: Vectors, name: str, codes: Memory, out: Memory, block: Value, lane: Value
) -> None:
    group = I32 if TILES[name].group == 4 else I64
    _, steps, lanes, _ = out.shape
    source, target = codes.at(0, group), out.at(0, group).at(block * steps * lanes + lane)
    with v.loop(0, steps) as step:
        target.store(step * lanes, source.load(step))


@traced(types.int32)
def _starting_total(v: Vectors, name: str, codes: Memory, first: Value, stop: Value) -> Value:
    """Cancels what the offset on the references' codes adds to a query's total over some steps."""
    tile = TILES[name]
    total = Variable(v.constant(0, I32, 4))
    with v.loop(first, stop) as step:
        total.set(total.get() + ((codes.load(step * 4, 4).to(I32) ^ 128) - 128))
    excess = total.get() * -tile.offset
    if name == "avx2_dot":
        return (excess.shuffle([0, 2]) + excess.shuffle([1, 3])).to(I16).bits_as(I32)
    return excess.reduce(operator.add)


@kernel(
    *SOURCE, *FRAME, reads(types.int64, 2), reads(types.int64, 1), types.int64,
    writes(types.uint8, 4), writes(types.float32, 3), writes(types.int32, 2),
    writes(types.float32, 1), writes(types.uint8, 1), writes(types.float64, 1),
)  # fmt: skip
def encode_kernel(name: str) -> Any:
    is_dot, unsigned = name.endswith("dot"), TILES[name].offset

    def encode(
        values: Array, itemsize: int, scaling: Array,
        centre: Array, factors: Array, lowest: float, highest: float,
        ids: Array, blocks: Array, segments: int, out: Array, stats: Array, starts: Array,
        point: Array, codes: Array, sums: Array,
    ) -> None:  # fmt: skip
        """Rows ids[i] go to out[blocks[i]]; -1 is padding. Only queries have `starts`."""
        source, frame = (values, itemsize, scaling), (centre, factors, lowest, highest)
        steps = out.shape[1]
        length = (steps + segments - 1) // segments
        offset = 0 if len(starts) else unsigned
        slack = 1 + (point.size + 8) * 2.0**-23
        for i in range(len(ids)):
            block = blocks[i]
            for lane in range(ids.shape[1]):
                if i + 1 < len(ids) and ids[i + 1, lane] >= 0:
                    prefetch_row(source, ids[i + 1, lane], 512)
                read_point(source, max(ids[i, lane], 0), frame, point, 0)
                scale = _choose_scale(name, point, steps, length) if is_dot else np.float32(1)
                _round(name, point, scale, offset, codes, sums)
                _interleave(name, codes, out, block, lane)
                if is_dot:
                    square = sums[0] * scale * scale
                    residual = math.sqrt(sums[1]) * slack + math.sqrt(square) * 2.0**-21 + 2.0**-40
                    square = square * (1 - ROUNDING) - residual * residual * (1 + ROUNDING)
                else:
                    square, residual = 0.0, sums[1] * slack + point.size * 2.0**-15
                stats[block, SCALE, lane] = scale if is_dot else -1.0
                stats[block, SQUARE, lane] = square if ids[i, lane] >= 0 else np.inf
                stats[block, RESIDUAL, lane] = residual
                if len(starts) and unsigned:
                    for segment in range(segments):
                        first = segment * length
                        stop = min(first + length, steps)
                        starts[block, segment] = _starting_total(name, codes, first, stop)

    return encode
