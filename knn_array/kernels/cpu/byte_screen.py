"""The byte screen: int8 dot products for the 2-norm, and uint8 sums of gaps for the 1-norm."""

from __future__ import annotations

import math

import numpy as np

from ...core.devices import HOST, Array
from ...core.rows import Rows, scattered
from ...core.threads import map_blocks
from ..protocol import Candidates, Request
from ..spaces import BOX, Space
from .compiling import Kernel
from .encoding import LANES, encode_kernel
from .scanning import EVERYTHING, scan_kernel
from .sources import is_native, source_of
from .tiles import MASK_WORDS, STATS, TERMS, TILES, runnable_tiles

# Rows from which the range of the uint8 codes is chosen.
RANGE_SAMPLE = 512
_NO_STARTS = np.empty((0, 0, 0), np.int32)


def best_tile(norm: float) -> str | None:
    names = runnable_tiles("dot" if norm == 2 else "gaps") if norm in (1, 2) else []
    return names[0] if names else None


def byte_kernels(name: str) -> list[Kernel]:
    return [encode_kernel(name), scan_kernel(name)]


def aligned_bytes(shape: tuple[int, ...]) -> Array:
    """Starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.__array_interface__["data"][0] % 64
    return raw[start : start + size].reshape(shape)


class ByteScreen:
    divisible = True

    def __init__(self, space: Space, references: Rows, members: Array | None, name: str) -> None:
        self.space, self.name, self.tile = space, name, TILES[name]
        self.steps = -(-space.width // self.tile.group)
        self.segments = -(-self.steps // self.tile.segment)
        self.frame, self.unit = (space.centre, space.factors, -BOX, BOX), 1.0
        if space.norm == 1:
            self._fit_range(references.sample(RANGE_SAMPLE, members))
        # Rounding errors mostly cancel, so this share of their worst case nearly always suffices.
        self.caution = min(1.0, 0.12 + 2.5 / math.sqrt(space.width))

        # A panel's rows lie far apart, and panels are scattered: any prefix is a fair sample.
        count, lanes = len(references) if members is None else len(members), self.tile.panel
        panels = -(-count // lanes)
        ids = np.full(panels * lanes, -1)
        ids[:count] = np.arange(count) if members is None else members
        ids = np.ascontiguousarray(ids.reshape(lanes, panels).T)
        order = scattered(HOST, panels, panels)
        blocks = np.empty_like(order)
        blocks[order] = np.arange(panels)
        self.ids = ids.take(order, axis=0)
        self.codes = aligned_bytes((panels, self.steps, lanes, self.tile.group))
        self.stats = aligned_bytes((panels, STATS, 4 * lanes)).view(np.float32)

        def encode(part: slice) -> None:
            rows, chosen = references, ids[part]
            if space.lifts or not is_native(rows):
                rows = space.lift(rows[np.maximum(chosen, 0).ravel()], as_queries=False)
                chosen = np.where(chosen < 0, -1, np.arange(chosen.size).reshape(chosen.shape))
            self._encode(rows, chosen, blocks[part], self.codes, self.stats, _NO_STARTS)

        map_blocks(
            encode,
            panels,
            lanes * references.width // (1 if space.lifts or not is_native(references) else 4),
            True,
        )

    def _fit_range(self, sample: Rows) -> None:
        """One step size for every column, and a window of 255 steps in each."""
        space = self.space
        points = space.coordinates(sample, as_queries=False)
        low, high = points.min(axis=0), points.max(axis=0)
        spans = (high - low)[high > low]
        span = float(min(spans.max(), 2 * np.median(spans))) if spans.size else 1.0
        values = sample.read()
        if space.metric.weights is None and np.all(values == np.rint(values)):
            span = 255 * space.scale if span <= 255 * space.scale else span  # whole numbers fit
        self.unit = max(span / 255, 2.0**-200)
        spare = np.floor(np.maximum(span - (high - low), 0) / (2 * self.unit)) * self.unit
        low = np.maximum(low - spare, np.minimum(-span / 2, high - span - spare))
        centre = space.centre + np.divide(
            low, space.factors, np.zeros_like(low), where=space.factors > 0
        )
        self.frame = centre, space.factors / self.unit, 0.0, 255.0

    def _encode(
        self, rows: Rows, ids: Array, blocks: Array, codes: Array, stats: Array, starts: Array
    ) -> None:
        padded = -(-self.steps * self.tile.group // LANES) * LANES + LANES
        scratch = np.zeros(padded, np.float32), np.empty(padded, np.uint8), np.empty(2)
        encode_kernel(self.name).run(
            *source_of(rows),
            *self.frame,
            ids,
            blocks,
            self.segments,
            codes,
            stats,
            starts,
            *scratch,
        )

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        count, tile = len(queries), self.tile
        rows = tile.rows if count > 2 else 1
        groups = -(-count // rows)
        codes = np.empty((groups, self.steps, rows, tile.group), np.uint8)
        stats = np.empty((groups, STATS, rows), np.float32)
        starts = np.zeros((groups, self.segments, rows), np.int32)
        ids = np.minimum(np.arange(groups * rows), count - 1).reshape(groups, rows)
        lifted = self.space.lift(queries, as_queries=True)
        self._encode(lifted, ids, np.arange(groups), codes, stats, starts)

        if request.reach is None:
            horizons, ranks = np.full(count, EVERYTHING), np.full(count, request.k)
        else:
            horizons = np.minimum(request.reach * (1 + 1e-9) / self.unit, EVERYTHING)
            ranks = np.where(np.isinf(request.reach), request.k, 0)
        part, parts = request.share
        share = slice(len(self.ids) * part // parts, len(self.ids) * (part + 1) // parts)
        shape = count, request.room + LANES
        floors, guesses = np.empty((2, *shape), np.float32)
        found = np.empty(shape, np.int64)
        width = scan_kernel(self.name).run(
            self.codes[share], self.stats[share], self.ids[share], codes, stats, starts,
            request.k, request.reach is None, self.caution, self.space.hidden(lifted), horizons, ranks, floors, guesses, found,
            np.empty((groups * rows, TERMS), np.float32), aligned_bytes((4 * tile.rows * tile.panel,)).view(np.int32),
            np.empty(MASK_WORDS, np.int64), np.zeros(count, np.int64),
        )  # fmt: skip
        unit = self.unit * (1 - 1e-12)
        horizon = np.where(horizons == EVERYTHING, np.inf, horizons * unit)
        lower = floors[:, :width] * np.float32(self.unit) if self.space.loose else None
        return Candidates(found[:, :width], horizon, lower)
