"""The integer screens: 8- or 16-bit products for the 2-norm, and sums of gaps for the 1-norm."""

import functools
import itertools
import math

import numpy as np

from ...core.rows import Rows, scattered
from ...devices.device import HOST, Array
from ...devices.threads import parallel_map, split
from ...engines.host.arguments import (
    LANES,
    FilterKeys,
    Frame,
    Results,
    aligned,
    as_rectangles,
    empty_results,
    is_native,
    keys_of,
    source_of,
)
from ...engines.host.kernel import Kernel, kernel_at
from ..screen import Candidates, ScreenRequest, join_candidates, passes_self_test
from ..spaces import Space
from .layout import (
    EVERYTHING,
    GROUP,
    SPARE,
    STATS,
    TERMS,
    TILES,
    Buffers,
    Codes,
    Pruning,
    QueryParams,
    tile_name,
)
from .pruning import NO_PRUNING, BlockPruner

# Codes up to this many bytes are quick to read again.
CACHED_BYTES = 1 << 20
# They are scanned for this many queries at a time, whose buffers stay in the cache too.
CACHED_QUERIES = 384
# The range of the uint8 codes is chosen from this many rows.
RANGE_SAMPLE = 512


def integer_kernels(variant: str) -> tuple[Kernel, Kernel]:
    """Return the kernels that encode and that scan with one tile."""
    folder = "screens.integer"
    return (
        kernel_at(f"{folder}.encoding:encode_kernel", variant),
        kernel_at(f"{folder}.scanning:scan_kernel", variant, f"{folder}.screen:self_test"),
    )


def self_test(variant: str) -> bool:
    """Return whether the tile's kernels miss no neighbour, on narrow rows and on wide ones."""
    build = functools.partial(IntegerScreen, variant=variant)
    norm = 1 if "gaps" in variant else 2
    return all(passes_self_test(build, norm, width, 1200) for width in (5, 300))


def _numbered(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


class IntegerScreen:
    """The references as integer codes.

    With a `pruner`, a query skips the blocks that are too far.
    """

    def __init__(
        self,
        space: Space,
        references: Rows,
        members: Array | None,
        variant: str,
        pruner: BlockPruner | None = None,
    ) -> None:
        self.pruner = pruner
        self.space = space
        self.tile = TILES[tile_name(variant)]
        self.encode, self.scan = integer_kernels(variant)
        self.steps = -(-space.width // self.tile.features)
        self.segments = -(-self.steps // self.tile.segment)
        self.frame = space.frame
        self.unit = 1.0
        if space.norm == 1:
            self._fit_range(references.sample(RANGE_SAMPLE, members))
        # Rounding errors mostly cancel, so this share of their worst case nearly always suffices.
        self.caution = min(1.0, 0.12 + 2.5 / math.sqrt(space.width))

        lanes = self.tile.panel
        if pruner is None:
            ids, order = scattered_panels(len(references), members, lanes)
        else:
            ids, edges = pruner.panels(lanes)
            order = np.arange(len(ids))
            self.visits = visits_to_leaves(edges, lanes)
        panels = len(ids)
        blocks = np.empty_like(order)
        blocks[order] = np.arange(panels)
        self.ids = ids.take(order, axis=0).ravel()
        self.codes = aligned((panels, self.steps, lanes, self.tile.group), np.uint8)
        self.stats = aligned((STATS, panels * lanes), np.float32)
        self.nbytes = self.codes.nbytes + self.stats.nbytes + self.ids.nbytes
        self.nbytes += 0 if pruner is None else pruner.points.nbytes + pruner.ids.nbytes
        converted = space.lifts or not is_native(references)

        def encode(part: slice) -> None:
            rows = references
            chosen = ids[part]
            if converted:
                rows = space.lift(rows[np.maximum(chosen, 0).ravel()], as_queries=False)
                chosen = np.where(chosen < 0, -1, _numbered(chosen.shape))
            self._encode(rows, chosen, blocks[part], False, self.codes, self.stats)

        HOST.map_blocks(encode, panels, lanes * references.width // (1 if converted else 2))

    def _fit_range(self, sample: Rows) -> None:
        """Choose one step size for every column, and a window of 255 steps in each."""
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
            # Whole numbers then fit exactly.
            span = 255 * space.scale if span <= 255 * space.scale else span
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
        """Return each query's codes in a row of their own, and the queries' stats."""
        blocks = -(-len(lifted) // LANES)
        length = self.steps + self.segments
        group = self.tile.group
        ids = np.minimum(_numbered((blocks, LANES)), len(lifted) - 1)
        codes = np.empty((blocks, length, LANES, group), np.uint8)
        stats = np.empty((STATS, blocks * LANES), np.float32)
        self._encode(lifted, ids, np.arange(blocks), True, codes, stats)
        by_row = codes.view(f"u{group}").swapaxes(1, 2).copy()
        return by_row.view(np.uint8).reshape(-1, length, group), stats

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates:
        count = len(queries)
        tile = self.tile
        k = request.k
        lifted = self.space.lift(queries, as_queries=True)
        codes, stats = self.encode_queries(lifted)
        horizons = np.full(len(codes), EVERYTHING)
        ranks = np.full(count, k)
        horizons[count:] = -1.0
        if request.reach is not None or request.farthest is not None:
            reach = request.first_horizons(HOST, count)
            horizons[:count] = np.minimum(reach * (1 + 1e-9) / self.unit, EVERYTHING)
        if request.reach is not None:
            ranks[np.isfinite(request.reach)] = 0
        keys = keys_of(request.filter, count)
        hidden = self.space.hidden(lifted)

        capacity = request.capacity + SPARE
        cached = self.pruner is None and self.codes.size <= CACHED_BYTES
        held = min(count, CACHED_QUERIES) if cached else count

        def scan(visits: Array, pruner: Pruning = NO_PRUNING) -> Candidates:
            shrunk = horizons.copy()
            filled = 0
            results = empty_results(count, capacity, self.space.loose)
            buffers = Buffers(
                np.empty((2, held, capacity), np.float32),
                np.empty((held, capacity), np.int32),
                np.empty((held, TERMS), np.float32),
                aligned((tile.rows * VISIT_ROWS,), np.int32),
                np.empty((3, (GROUP + 1) * tile.score_lanes), np.float32),
                np.empty((3, held + tile.rows), np.int64),
                np.empty((len(keys.rows), VISIT_ROWS), np.int32),
            )
            for part in split(count, held):
                rest = slice(part.start, None)
                own = FilterKeys(keys.rows, keys.intervals[rest])
                filled = self.scan(
                    Codes(self.codes, self.stats),
                    self.ids,
                    Codes(codes[rest], stats[:, rest]),
                    QueryParams(ranks[part], shrunk[rest], hidden[rest], self.caution, own),
                    visits,
                    pruner,
                    buffers,
                    Results(results.spans[rest], *results[1:]),
                    filled,
                )
            ids, floors = as_rectangles(results)
            return Candidates(ids, shrunk[:count], floors * self.unit if floors.size else None)

        if self.pruner is None:
            slicing = (request.slices, count) if request.slices > 1 else (1, 1)
            visits = visits_to_all(self.codes.shape, *slicing, k, request.reach is None)
            found = (
                scan(visits[0]) if len(visits) == 1 else join_candidates(parallel_map(scan, visits))
            )
        else:
            unit = self.unit / self.space.magnification
            found = scan(self.visits, self.pruner.pruning(queries, k, unit))
        horizon = found.horizon * (self.unit * (1 - 1e-12))
        horizon[found.horizon == EVERYTHING] = np.inf
        return found._replace(horizon=horizon)


# A visit is (first panel, stop, the rank to tighten to afterwards or 0, the pruner's leaf). All the
# queries scan one before moving on, so its codes and totals must stay in the L2 cache.
VISIT_BYTES = 128 << 10
# A visit also has at most this many rows.
VISIT_ROWS = 1024
# The calling thread can scan this much while it wakes the others and they report back.
HEAD_START_BYTES = 3 << 20
# As a visit's rank, this stands for each query's own k.
EVERY_RANK = 1 << 62


def scattered_panels(count: int, members: Array | None, lanes: int) -> tuple[Array, Array]:
    """Return panels of rows that lie far apart, and an order whose prefixes are fair samples."""
    count = count if members is None else len(members)
    panels = -(-count // lanes)
    ids = np.arange(panels, dtype=np.int32)[:, None] + np.arange(lanes, dtype=np.int32) * panels
    if members is not None:
        ids = members.take(ids, mode="clip").astype(np.int32)
    ids.T.flat[count:] = -1
    return ids, scattered(HOST, panels, panels)


def likely_rank(k: int, share: float) -> int:
    """Return how many of the k nearest a `share` of the rows will hold, except rarely."""
    expected = k * share
    return min(k, int(expected + 3.4 * math.sqrt(expected) + 2.6))


def in_turn(shape: tuple[int, ...], first: int, stop: int, k: int, guessing: bool) -> Array:
    """List the visits to panels `first` to `stop`.

    Horizons tighten whenever their length doubles.
    """
    _, steps, lanes, group = shape
    rows = min(VISIT_BYTES // (steps * group), VISIT_ROWS)
    longest = max(1, (rows if rows < GROUP else rows // GROUP * GROUP) // lanes)
    visits = []
    tighten_at = longest
    total = stop - first
    for start in range(0, total, longest):
        end = min(start + longest, total)
        rank = 0
        if end in (tighten_at, total):
            rank = likely_rank(k, end / total) if guessing else k
            tighten_at = 2 * tighten_at
        visits.append((first + start, first + end, rank, 0))
    return np.array(visits, np.int64).reshape(-1, 4)


@functools.lru_cache(maxsize=128)
def visits_to_all(
    shape: tuple[int, ...], slices: int, queries: int, k: int, guessing: bool
) -> list[Array]:
    """List the visits of each thread's slice of scattered panels."""
    panels = shape[0]
    lead = min(panels // 4, HEAD_START_BYTES // (queries * math.prod(shape[1:])))
    ends = [lead + (panels - lead) * i // slices for i in range(1, slices + 1)]
    return [in_turn(shape, *span, k, guessing) for span in itertools.pairwise([0, *ends])]


def visits_to_leaves(edges: Array, lanes: int) -> Array:
    """List the visits to a pruner's blocks, which start at the panels `edges`."""
    longest = VISIT_ROWS // lanes
    pieces = -(-np.diff(edges) // longest)
    leaves = np.repeat(np.arange(len(pieces)), pieces)
    starts = edges[leaves] + longest * (np.arange(len(leaves)) - np.searchsorted(leaves, leaves))
    stops = np.minimum(starts + longest, edges[leaves + 1])
    return np.column_stack([starts, stops, np.full(len(leaves), EVERY_RANK), leaves])
