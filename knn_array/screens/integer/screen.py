"""The integer screens: 8- or 16-bit products for the 2-norm, and sums of gaps for the 1-norm."""

import functools
import math

import numpy as np

from ...core.rows import Rows
from ...core.selection import split_and_merge
from ...devices.places import HOST, Array
from ...devices.threads import parallel_map, spans
from ...engines.host.buffers import (
    aligned,
    as_rectangles,
    empty_results,
    is_native,
    keys_of,
    source_of,
)
from ...engines.host.kernel import Kernel, kernel_at
from ...engines.host.kernels.layout import LANES, Frame, Results
from ..protocol import Candidates, Request, united
from ..spaces import Space
from ..trial import finds_all
from .guide import UNGUIDED, Guide
from .kernels.layout import (
    EVERYTHING,
    GROUP,
    SPARE,
    STATS,
    TERMS,
    TILES,
    Aims,
    Buffers,
    Codes,
    Signposts,
    tile_name,
)
from .visits import VISIT_ROWS, scattered_panels, visits_to_all, visits_to_leaves

# Codes this small are quick to read again, so few queries at a time keep their buffers cached too.
CACHED_BYTES, CACHED_QUERIES = 1 << 20, 384
# Rows from which the range of the uint8 codes is chosen.
RANGE_SAMPLE = 512


def integer_kernels(variant: str) -> tuple[Kernel, Kernel]:
    """To encode and to scan, with one tile."""
    folder = "screens.integer"
    return (
        kernel_at(f"{folder}.kernels.encoding:encode_kernel", variant),
        kernel_at(f"{folder}.kernels.scanning:scan_kernel", variant, f"{folder}.screen:trial"),
    )


def trial(variant: str) -> bool:
    build, norm = functools.partial(IntegerScreen, variant=variant), 1 if "gaps" in variant else 2
    return all(finds_all(build, HOST, norm, width, 1200) for width in (5, 300))


def _numbered(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


class IntegerScreen:
    """With a guide, rows lie block by block, and a query skips the blocks that are too far."""

    def __init__(
        self,
        space: Space,
        references: Rows,
        members: Array | None,
        variant: str,
        guide: Guide | None = None,
    ) -> None:
        self.guide = guide
        self.space, self.tile = space, TILES[tile_name(variant)]
        self.encode, self.scan = integer_kernels(variant)
        self.steps = -(-space.width // self.tile.features)
        self.segments = -(-self.steps // self.tile.segment)
        self.frame, self.unit = space.frame, 1.0
        if space.norm == 1:
            self._fit_range(references.sample(RANGE_SAMPLE, members))
        # Rounding errors mostly cancel, so this share of their worst case nearly always suffices.
        self.caution = min(1.0, 0.12 + 2.5 / math.sqrt(space.width))

        lanes = self.tile.panel
        if guide is None:
            ids, order = scattered_panels(len(references), members, lanes)
        else:
            ids, edges = guide.panels(lanes)
            order, self.visits = np.arange(len(ids)), visits_to_leaves(edges, lanes)
        panels, blocks = len(ids), np.empty_like(order)
        blocks[order] = np.arange(panels)
        self.ids = ids.take(order, axis=0).ravel()
        self.codes = aligned((panels, self.steps, lanes, self.tile.group), np.uint8)
        self.stats = aligned((STATS, panels * lanes), np.float32)
        self.nbytes = self.codes.nbytes + self.stats.nbytes + self.ids.nbytes
        self.nbytes += 0 if guide is None else guide.points.nbytes + guide.ids.nbytes
        converted = space.lifts or not is_native(references)

        def encode(part: slice) -> None:
            rows, chosen = references, ids[part]
            if converted:
                rows = space.lift(rows[np.maximum(chosen, 0).ravel()], as_queries=False)
                chosen = np.where(chosen < 0, -1, _numbered(chosen.shape))
            self._encode(rows, chosen, blocks[part], False, self.codes, self.stats)

        HOST.map_blocks(encode, panels, lanes * references.width // (1 if converted else 2))

    def _fit_range(self, sample: Rows) -> None:
        """One step size for every column, and a window of 255 steps in each."""
        space = self.space
        points = space.coordinates(sample, as_queries=False)
        low, high = points.min(axis=0), points.max(axis=0)
        # Columns that together hardly move a distance, as PCA leaves them, have no say.
        few = np.sort(points[:32], axis=0)
        spreads = few[-1 - (len(few) > 8)] - few[int(len(few) > 8)]
        ranges = (high - low)[high - low > spreads.sum() / (100 * space.width)]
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
        self.frame = Frame(centre, space.factors / self.unit, 0.0, 255.0)

    def _encode(
        self, rows: Rows, ids: Array, blocks: Array, is_query: bool, codes: Array, stats: Array
    ) -> None:
        columns = np.zeros(self.steps * self.tile.features * LANES, np.float32)
        arguments = ids, blocks, self.segments, is_query, columns, Codes(codes, stats)
        self.encode(source_of(rows), self.frame, *arguments)

    def encode_queries(self, lifted: Rows) -> tuple[Array, Array]:
        """Each query's codes in a row of their own, and the queries' stats."""
        blocks, length = -(-len(lifted) // LANES), self.steps + self.segments
        group = self.tile.group
        ids = np.minimum(_numbered((blocks, LANES)), len(lifted) - 1)
        codes = np.empty((blocks, length, LANES, group), np.uint8)
        stats = np.empty((STATS, blocks * LANES), np.float32)
        self._encode(lifted, ids, np.arange(blocks), True, codes, stats)
        by_row = codes.view(f"u{group}").swapaxes(1, 2).copy()
        return by_row.view(np.uint8).reshape(-1, length, group), stats

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        count, tile, k = len(queries), self.tile, request.k
        lifted = self.space.lift(queries, as_queries=True)
        codes, stats = self.encode_queries(lifted)
        horizons, ranks = np.full(len(codes), EVERYTHING), np.full(count, k)
        horizons[count:] = -1.0
        if request.reach is not None:
            horizons[:count] = np.minimum(request.reach * (1 + 1e-9) / self.unit, EVERYTHING)
            ranks[np.isfinite(request.reach)] = 0
        hidden = self.space.hidden(lifted)

        room = request.room + SPARE
        cached = self.guide is None and self.codes.size <= CACHED_BYTES
        held = min(count, CACHED_QUERIES) if cached else count

        def scan(visits: Array, guide: Signposts = UNGUIDED) -> Candidates:
            shrunk, filled = horizons.copy(), 0
            results = empty_results(count, room, self.space.loose)
            buffers = Buffers(
                np.empty((2, held, room), np.float32),
                np.empty((held, room), np.int32),
                np.empty((held, TERMS), np.float32),
                aligned((tile.rows * VISIT_ROWS,), np.int32),
                np.empty((3, (GROUP + 1) * tile.score_lanes), np.float32),
                np.empty((3, held + tile.rows), np.int64),
            )
            for part in spans(count, held):
                rest = slice(part.start, None)
                own = keys_of(request.filter and request.filter.of(HOST, rest), count)
                filled = self.scan(
                    Codes(self.codes, self.stats), self.ids, Codes(codes[rest], stats[:, rest]),
                    Aims(ranks[part], shrunk[rest], hidden[rest], self.caution, own), visits, guide,
                    buffers, Results(results.spans[rest], *results[1:]), filled,
                )  # fmt: skip
            ids, floors = as_rectangles(results)
            return Candidates(ids, shrunk[:count], floors * self.unit if floors.size else None)

        if self.guide is None:
            slicing = (request.slices, count) if request.slices > 1 else (1, 1)
            visits = visits_to_all(self.codes.shape, *slicing, k, request.reach is None)
            found = split_and_merge(scan, visits, united, parallel_map)
        else:
            unit = self.unit / self.space.magnification
            found = scan(self.visits, self.guide.signposts(queries, k, unit))
        horizon = found.horizon * (self.unit * (1 - 1e-12))
        horizon[found.horizon == EVERYTHING] = np.inf
        return found._replace(horizon=horizon)
