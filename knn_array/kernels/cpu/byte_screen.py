"""The byte screen: int8 dot products for the 2-norm, and uint8 sums of gaps for the 1-norm."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from ...core.devices import HOST, Array
from ...core.rows import Rows, scattered
from ...core.threads import map_blocks, parallel_map, spans
from ..protocol import Candidates, Request, united
from ..spaces import BOX, Space
from .compiling import Kernel
from .encoding import LANES, encode_kernel
from .scanning import EVERYTHING, scan_kernel
from .sources import is_native, source_of
from .tiles import MASK_WORDS, STATS, TERMS, TILES, runnable_tiles

if TYPE_CHECKING:
    from .guide import Guide

# Codes that all the queries scan before moving on: they stay in the L2 cache.
BLOCK_BYTES = 192 << 10
# Rows from which the range of the uint8 codes is chosen.
RANGE_SAMPLE = 512
_NO_STARTS, _NO_BOUNDS = np.empty((0, 0), np.int32), np.empty((0, 0), np.float32)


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


def _scattered_panels(count: int, members: Array | None, lanes: int) -> tuple[Array, Array]:
    """Panels of rows that lie far apart, and an order in which any prefix is a fair sample."""
    count = count if members is None else len(members)
    panels = -(-count // lanes)
    ids = np.full(panels * lanes, -1)
    ids[:count] = np.arange(count) if members is None else members
    return np.ascontiguousarray(ids.reshape(lanes, panels).T), scattered(HOST, panels, panels)


@functools.lru_cache(maxsize=256)
def _visits(first: int, stop: int, longest: int, k: int, bold: bool) -> Array:
    """Cut a scan of scattered panels into visits, with a review each time its length doubles."""
    visits, start, review, total = [], 0, 2, stop - first
    while start < total:
        end, rank = min(start + longest, review, total), 0
        if end in (review, total):
            # The share of the rows seen holds about that share of the k, and rarely this many.
            expected, review = k * end / total, 2 * review
            rank = min(k, int(expected + 3.4 * math.sqrt(expected) + 2.6)) if bold else k
        visits.append((first + start, first + end, rank))
        start = end
    return np.array(visits, np.int64).reshape(-1, 3)


class ByteScreen:
    """With a guide, rows lie block by block, and a query skips the blocks that are too far."""

    def __init__(
        self,
        space: Space,
        references: Rows,
        members: Array | None,
        name: str,
        guide: Guide | None = None,
    ) -> None:
        self.guide = guide
        self.space, self.name, self.tile = space, name, TILES[name]
        self.steps = -(-space.width // self.tile.group)
        self.segments = -(-self.steps // self.tile.segment)
        self.frame, self.unit = (space.centre, space.factors, -BOX, BOX), 1.0
        if space.norm == 1:
            self._fit_range(references.sample(RANGE_SAMPLE, members))
        # Rounding errors mostly cancel, so this share of their worst case nearly always suffices.
        self.caution = min(1.0, 0.12 + 2.5 / math.sqrt(space.width))

        lanes = self.tile.panel
        if guide is None:
            ids, order = _scattered_panels(len(references), members, lanes)
        else:
            ids, self.edges = guide.panels(lanes)
            order = np.arange(len(ids))
        panels, blocks = len(ids), np.empty_like(order)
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
        ranges = (high - low)[high > low]
        span = float(min(ranges.max(), 2 * np.median(ranges))) if ranges.size else 1.0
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
        count, tile, k = len(queries), self.tile, request.k
        slots = np.arange(count + 1)  # the last is padding
        codes = np.empty((count + 1, self.steps, 1, tile.group), np.uint8)
        stats = np.empty((count + 1, STATS, 1), np.float32)
        starts = np.zeros((count + 1, self.segments), np.int32)
        lifted = self.space.lift(queries, as_queries=True)
        self._encode(lifted, slots[:, None] % count, slots, codes, stats, starts)

        horizons, ranks = np.full(count + 1, EVERYTHING), np.full(count, k)
        horizons[-1] = -1.0
        if request.reach is not None:
            horizons[:-1] = np.minimum(request.reach * (1 + 1e-9) / self.unit, EVERYTHING)
            ranks[np.isfinite(request.reach)] = 0
        hidden = self.space.hidden(lifted)

        def scan(visits: Array, bounds: Array = _NO_BOUNDS) -> Candidates:
            shape, shrunk = (count, request.room + LANES), horizons.copy()
            floors, guesses = np.empty((2, *shape), np.float32)
            found = np.empty(shape, np.int64)
            width = scan_kernel(self.name).run(
                self.codes, self.stats, self.ids, codes, stats[:, :, 0], starts,
                visits, bounds, self.caution, hidden, ranks, shrunk,
                floors, guesses, found, np.empty((count + 1, TERMS), np.float32),
                aligned_bytes((4 * tile.rows * tile.panel,)).view(np.int32),
                np.zeros((4, count + tile.rows + MASK_WORDS), np.int64),
            )  # fmt: skip
            lower = floors[:, :width] * np.float32(self.unit) if self.space.loose else None
            return Candidates(found[:, :width], shrunk[:-1], lower)

        if self.guide is None:
            panels, bold = len(self.ids), request.reach is None
            longest = max(1, BLOCK_BYTES * panels // self.codes.size)
            shares = spans(panels, -(-panels // request.shares))
            found = united(
                parallel_map(scan, [_visits(s.start, s.stop, longest, k, bold) for s in shares])
            )
        else:
            edges = self.edges
            visits = np.column_stack([edges[:-1], edges[1:], np.full(len(edges) - 1, k)])
            found = scan(visits, self.guide.bounds(queries, k, self.space.magnification))
        horizon = found.horizon * (self.unit * (1 - 1e-12))
        return found._replace(horizon=np.where(found.horizon == EVERYTHING, np.inf, horizon))
