"""Round rows to integer codes, measure what was lost, and lay them out for the tiles.

For dot products, a row is SCALE * codes, SQUARE is that point's squared length less RESIDUAL
squared, and RESIDUAL is at least its distance from the true point. For sums of gaps the codes
are the coordinates, and RESIDUAL is in the 1-norm. Each lane of a vector is another row.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types

from ...devices.device import Array
from ...engines.host.arguments import LANES, Frame, Source
from ...engines.host.kernels.inputs import (
    FRAME,
    SOURCE,
    each_coordinate,
    kernel,
    reads,
    record,
    rows_ahead,
    writes,
)
from ...engines.host.kernels.vectors import (
    F32,
    F64,
    I32,
    I64,
    Memory,
    Value,
    Variable,
    Vectors,
    traced,
)
from .layout import SQUARE, TILES, Codes, Tile, tile_name
from .tiles import segment_length

# This keeps 1 / scale within float32 for a row at the centre.
SMALLEST_SCALE = 2.0**-28
# This share of each squared term covers float32 rounding in the scan's test.
ROUNDING = 2.0**-19


class _Encoder:
    """Emits the encoding of LANES rows, whose coordinates are in `columns`."""

    def __init__(self, v: Vectors, name: str, columns: Memory, steps: Value, segments: Value):
        self.v = v
        self.columns = columns
        self.steps = steps
        self.segments = segments
        self.tile: Tile = TILES[name]
        self.is_dot = not name.endswith("gaps")
        self.length = segment_length(steps, segments)

    def _zeros(self, dtype: Any, count: int) -> list[Variable]:
        return [Variable(self.v.constant(0, dtype, LANES)) for _ in range(count)]

    @contextlib.contextmanager
    def _each_step(self, segment: Value) -> Iterator[tuple[Value, list[Value]]]:
        first = segment * self.length
        features = self.tile.features
        with self.v.loop(first, self.v.minimum(first + self.length, self.steps)) as step:
            here = self.columns.at(step * (features * LANES))
            yield step, [here.load(feature * LANES, LANES) for feature in range(features)]

    def _by_half(self, totals: list[Variable]) -> list[Value]:
        size = len(totals) // self.tile.halves
        return [_sum(totals[first : first + size]) for first in range(0, len(totals), size)]

    def choose_scale(self) -> Value:
        """Return the finest scale at which no code, and no segment of codes, is too large."""
        v = self.v
        tile = self.tile
        if not self.is_dot:
            return v.constant(1, F32, LANES)
        peak, longest = self._zeros(F32, 2)
        with v.loop(0, self.segments) as segment:
            squares = self._zeros(F32, tile.features)
            with self._each_step(segment) as (_, point):
                peak.set(v.maximum(peak.get(), functools.reduce(v.maximum, map(v.abs, point))))
                for total, x in zip(squares, point, strict=True):
                    total.set(v.fma(x, x, total.get()))
            longest.set(functools.reduce(v.maximum, self._by_half(squares), longest.get()))
        meeting = (self.length * (tile.features // tile.halves)).to(F32)
        headroom = tile.limit - 0.51 * v.sqrt(meeting)  # Rounding lengthens a segment.
        finest = v.maximum(v.sqrt(longest.get()) / headroom, peak.get() / tile.peak)
        return v.maximum(finest, SMALLEST_SCALE)

    def _packed(self, codes: list[Value], is_query: Value) -> Value:
        """Put codes side by side in 32 bits. A bias keeps them from borrowing from each other."""
        v = self.v
        tile = self.tile
        ones = sum(1 << shift for shift in range(0, 32, tile.bits))
        sign = 1 << tile.bits - 1
        signs = v.constant(sign * ones if self.is_dot else 0, I32)
        signed = is_query | (tile.offset == 0)
        word = functools.reduce(operator.add, (c << i * tile.bits for i, c in enumerate(codes)))
        return (word + v.where(signed, signs, tile.offset * ones)) ^ v.where(signed, signs, 0)

    def round(self, scale: Value, out: Memory, stride: Value, is_query: Value) -> list[Value]:
        """Write each step's codes. Returns the sums of squared codes, and of losses."""
        v = self.v
        tile = self.tile
        (squares,) = self._zeros(I32, 1)
        losses = self._zeros(F32, 2)
        inverse = v.constant(1, F32) / scale
        with v.loop(0, self.segments) as segment:
            sums = self._zeros(I32, tile.halves)
            with self._each_step(segment) as (step, point):
                codes = []
                for i, x in enumerate(point):
                    rounded = v.math("rint", x * inverse)
                    loss = v.fma(-rounded, scale, x)
                    lost = losses[i % 2]
                    lost.set(
                        v.fma(loss, loss, lost.get()) if self.is_dot else lost.get() + v.abs(loss)
                    )
                    code = rounded.to(I32)
                    total = sums[i * tile.halves // len(point)]
                    squares.set(squares.get() + code * code)
                    total.set(total.get() + code)
                    codes.append(code)
                word = self._packed(codes[:4], is_query)
                if tile.group == 8:
                    alternating = [lane + half for lane in range(LANES) for half in (0, LANES)]
                    word = word.shuffle(alternating, self._packed(codes[4:], is_query))
                out.store(step * stride, word)
            if tile.offset:  # This cancels what the references' offset adds to a query's totals.
                with v.when(is_query):
                    low, *high = (total.get() * -tile.offset for total in sums)
                    start = (low & 0xFFFF) | (high[0] << 16) if high else low
                    out.store((self.steps + segment) * stride, start)
        return [squares.get().to(F64), _sum(losses).to(F64)]

    def stats(self, scale: Value, squares: Value, losses: Value) -> list[Value]:
        v = self.v
        width = (self.steps * self.tile.features).to(F64)
        slack = (width + 24) * 2.0**-23 + 1
        if not self.is_dot:
            return [-scale, squares * 0.0, losses * slack + (width + 16) * 2.0**-15]
        square = squares * scale * scale
        residual = v.sqrt(losses) * slack + v.sqrt(square) * 2.0**-21 + 2.0**-40
        return [scale, square * (1 - ROUNDING) - residual * residual * (1 + ROUNDING), residual]


def _sum(totals: list[Variable]) -> Value:
    return functools.reduce(operator.add, (total.get() for total in totals))


@traced()
def _encode(
    v: Vectors,
    name: str,
    source: list[Any],
    frame: list[Any],
    ids: Memory,
    blocks: Memory,
    position: Value,
    segments: Value,
    is_query: Value,
    columns: Memory,
    out: Memory,
    stats: Memory,
) -> None:
    is_query = is_query != 0
    lanes = ids.shape[1]
    dwords = TILES[name].group // 4
    later = v.minimum(position + rows_ahead(v, source), ids.shape[0] * lanes - LANES)
    rows, upcoming = (ids.load(first, LANES).to(I64) for first in (position, later))
    each_coordinate(
        v,
        source,
        frame,
        v.maximum(rows, 0),
        v.maximum(upcoming, 0),
        lambda j, x: columns.store(j * LANES, x),
    )
    panel = position // lanes
    block = blocks.load(panel)
    lane = position - panel * lanes
    encoder = _Encoder(v, name, columns, out.shape[1] - v.where(is_query, segments, 0), segments)
    scale = encoder.choose_scale()
    target = out.at(0, I32).at((block * out.shape[1] * lanes + lane) * dwords)
    found = encoder.stats(scale, *encoder.round(scale, target, lanes * dwords, is_query))
    found[SQUARE] = v.where(rows < 0, np.inf, found[SQUARE])
    for kind, value in enumerate(found):
        stats.store(kind * stats.shape[1] + block * lanes + lane, value.to(F32))


@kernel(
    SOURCE,
    FRAME,
    reads(types.int32, 2),
    reads(types.int64, 1),
    types.int64,
    types.int64,
    writes(types.float32, 1),
    record(Codes(writes(types.uint8, 4), writes(types.float32, 2))),
)
def encode_kernel(variant: str) -> Any:
    """Make the kernel that encodes rows for that tile."""
    name = tile_name(variant)

    def encode(
        source: Source,
        frame: Frame,
        ids: Array,
        blocks: Array,
        segments: int,
        is_query: int,
        columns: Array,
        encoded: Codes,
    ) -> None:
        """Encode the rows ids[i] into block blocks[i].

        An id of -1 is padding. `columns` starts as 0.
        """
        out, stats = encoded
        for position in range(0, ids.size, LANES):
            _encode(
                name, source, frame, ids, blocks, position, segments, is_query, columns, out, stats
            )

    return encode
