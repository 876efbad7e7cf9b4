"""The portable screen: one matrix product, in any Array API library, and what it costs.

Selection looks only at the minimum of each group of scores. The few groups that pass are opened.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..core.filters import Filter
from ..core.rows import Rows
from ..core.selection import partition_smallest, renumber, to_rectangle
from ..devices.device import Array, Device, size_of
from ..devices.threads import parallel_map, split, split_evenly, stop_if_cancelled
from . import costs
from .bounds import BEYOND, FLOAT32, FLOAT64, LONGEST_SUM, TF32, ProductBound, product_error, summed
from .options import Cost, Fallback, PlanOption, Problem, ScreenInput
from .screen import Candidates, ScreenRequest, join_candidates
from .spaces import Space

# This many minima are sorted for each neighbour. Their k-th best is nearly that of all the rows.
POOL_PER_NEIGHBOUR = 16
OPENED_BYTES = 256  # Each score of an opened group takes this many bytes of working memory.
# The host holds this many scores at once. They are read again, so they should stay in the cache.
HOST_SCORES = 1 << 21
# Chunks are multiples of a power of two up to this, so that their groups divide them.
LARGEST_GROUP = 256


class Chunk(NamedTuple):
    """The scores of a run of rows. `open(queries, groups)` gives groups' scores and first rows."""

    minima: Array  # The shape is (queries, groups).
    size: int  # A group has at most this many rows.
    stride: int  # The rows of a group are this far apart.
    open: Callable[[Array, Array], tuple[Array, Array]]


class Hits:
    """Flat (query, score, id) triples. A query that gathers more than its capacity is given up."""

    def __init__(self, device: Device, count: int, request: ScreenRequest) -> None:
        self.device = device
        self.count = count
        self.capacity = request.capacity
        self.scores_at_once = request.memory // OPENED_BYTES
        self.alive = device.full(count, True, device.xp.bool)
        self.parts: list[tuple[Array, Array, Array]] = []
        self.size = 0
        self.settle_at = count * request.capacity // 2

    def add(self, chunk: Chunk, threshold: Array) -> None:
        xp = self.device.xp
        gather = self.device.gather
        groups = chunk.minima.shape[1]
        passing = chunk.minima <= xp.where(self.alive, threshold, -xp.inf)[:, None]
        cells = xp.nonzero(xp.reshape(passing, (-1,)))[0]
        if cells.shape[0] > self.capacity:
            ends = xp.searchsorted(cells, self.device.arange(0, (self.count + 1) * groups, groups))
            self.alive = self.alive & (ends[1:] - ends[:-1] <= self.capacity)
            cells = cells[gather(self.alive, cells // groups)]
        for part in split(max(1, cells.shape[0]), self.scores_at_once // chunk.size):
            self._open(chunk, cells[part] if cells.shape[0] else cells, threshold)

    def _open(self, chunk: Chunk, cells: Array, threshold: Array) -> None:
        xp = self.device.xp
        gather = self.device.gather
        groups = chunk.minima.shape[1]
        owners = cells // groups
        scores, starts = chunk.open(owners, cells % groups)
        size = scores.shape[1]
        flat = (size_of(scores),)
        passed = xp.nonzero(xp.reshape(scores <= gather(threshold, owners)[:, None], flat))[0]
        ids = gather(starts, passed // size) + passed % size * chunk.stride
        self.parts.append(
            (gather(owners, passed // size), gather(xp.reshape(scores, flat), passed), ids)
        )
        self.size += passed.shape[0]
        if self.size > self.settle_at:
            self.settle(threshold)

    def settle(self, threshold: Array) -> Array:
        """Leave one part, sorted by query, of what still passes, and return each query's count."""
        xp = self.device.xp
        gather = self.device.gather
        owners, scores, ids = (xp.concat(list(part)) for part in zip(*self.parts, strict=True))
        order = xp.nonzero(scores <= gather(threshold, owners))[0]
        if len(self.parts) > 1:
            order = gather(order, xp.argsort(gather(owners, order), stable=True))
        owners = gather(owners, order)
        ends = xp.searchsorted(owners, self.device.arange(0, self.count + 1))
        counts = ends[1:] - ends[:-1]
        self.alive = self.alive & (counts <= self.capacity)
        keep = gather(self.alive, owners)
        order = order[keep]
        self.parts = [(owners[keep], gather(scores, order), gather(ids, order))]
        self.size = order.shape[0]
        self.settle_at = max(self.settle_at, 5 * self.size // 4)
        return xp.where(self.alive, counts, 0)


def _coarser(device: Device, minima: Array, wanted: int) -> Array:
    """Return the minima of larger groups, but no fewer than `wanted` of them."""
    count = minima.shape[0]
    factor = minima.shape[1] // max(wanted, 128)
    if factor < 2:
        return minima
    width = minima.shape[1] // factor
    return device.xp.min(
        device.xp.reshape(minima[:, : factor * width], (count, factor, width)), axis=1
    )


class PortableScreen:
    """Scores rows by a float32 product, or with `fine` by a float64 one.

    Unless it is `stored`, it keeps nothing, and converts the references again for each batch.
    """

    def __init__(
        self,
        space: Space,
        references: Rows,
        members: Array | None,
        *,
        fine: bool = False,
        stored: bool = True,
    ) -> None:
        self.space = space
        self.references = references
        self.members = members
        self.device = references.device
        self.count = len(references) if members is None else members.shape[0]
        self.nbytes = 0
        xp = self.device.xp
        self.dtype = xp.float64 if fine else xp.float32
        operands = 0.0 if fine or self.device.is_host else TF32
        self.pieces = split_evenly(space.width, LONGEST_SUM)
        terms = self.pieces[0].stop + len(self.pieces) - 1
        rounding = FLOAT64 if fine else FLOAT32
        # The squared length is a sum of its own, and then one more term of the product.
        self.error = product_error(2 * terms, rounding, operands)
        self.own_error = product_error(terms, rounding)
        # Each row of a chunk has this many values converted.
        self.converted = 0 if stored else space.width + 1
        self.unit = min(1 << self.count.bit_length() // 2 >> 2 or 1, LARGEST_GROUP)
        self.padded = -(-self.count // self.unit) * self.unit
        self.table = self._table(slice(0, self.padded)) if stored else None
        self.longest = BEYOND
        if self.table is not None:
            self.nbytes = size_of(self.table) * (8 if fine else 4)
            self.longest = math.sqrt(float(xp.max(self.table[: self.count, -1]))) * 1.001

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates:
        lifted = self.space.lift(queries, as_queries=True)
        request = request._replace(slices=min(request.slices, -(-self.count // 1024)))
        search = functools.partial(self._in_slice, lifted, request)
        return join_candidates(parallel_map(search, range(request.slices)))

    def _in_slice(self, lifted: Rows, request: ScreenRequest, turn: int) -> Candidates:
        device = self.device
        xp = self.device.xp
        count = len(lifted)
        k = request.k
        bound, chunks = self.scan(lifted, request, turn)
        hits = Hits(device, count, request)
        horizon = request.first_horizons(device, count)
        guessing = xp.isinf(horizon) | (request.reach is None)
        best = None
        for chunk in chunks:
            stop_if_cancelled()
            if k:
                pool = _coarser(device, chunk.minima, POOL_PER_NEIGHBOUR * k)
                pool = pool if best is None else xp.concat([best, pool], axis=1)
                best = partition_smallest(device, pool, k)
                if best.shape[1] == k:
                    guess = bound.horizon(xp.astype(best[:, -1], xp.float64))
                    if self.space.loose:
                        guess = xp.sqrt(guess * guess + self.space.hidden(lifted))
                    horizon = xp.where(guessing, xp.minimum(horizon, guess), horizon)
            ceiling = float(xp.finfo(chunk.minima.dtype).max)
            threshold = xp.astype(xp.minimum(bound.threshold(horizon), ceiling), chunk.minima.dtype)
            hits.add(chunk, threshold)
        counts = hits.settle(threshold)
        scores, ids = to_rectangle(device, counts, *hits.parts[0][1:])
        if self.members is not None:
            ids = renumber(device, ids, self.members)
        floors = bound.floors(scores, horizon) if self.space.loose else None
        return Candidates(ids, xp.where(hits.alive, horizon, -xp.inf), floors)

    def _squares(self, points: Array) -> Array:
        return summed(self.device.squares(points[:, piece]) for piece in self.pieces)

    def _table(self, rows: slice) -> Array:
        """Return each row's coordinates times -2, and then its squared length."""
        device = self.device
        width = self.space.width
        table = device.empty((rows.stop - rows.start, width + 1), self.dtype)
        filled = min(rows.stop, self.count) - rows.start

        def fill(block: slice) -> None:
            source = slice(rows.start + block.start, rows.start + block.stop)
            chosen = self.references.among(self.members, source)
            points = self.space.coordinates(chosen, False, dtype=self.dtype)
            table[block, width] = self._squares(points)
            points *= -2.0
            table[block, :width] = points

        device.map_blocks(fill, filled, 4 * self.references.width)
        if filled < table.shape[0]:
            table[filled:, :] = 0.0
        return table

    def scan(
        self, queries: Rows, request: ScreenRequest, turn: int
    ) -> tuple[ProductBound, Iterator[Chunk]]:
        xp = self.device.xp
        points = self.space.framed(queries, dtype=self.dtype)
        squares = xp.astype(self._squares(points), xp.float64)
        bound = ProductBound(xp, squares, self.own_error, self.error, self.longest)
        return bound, self._chunks(points, request, turn)

    def _chunks(self, points: Array, request: ScreenRequest, part: int) -> Iterator[Chunk]:
        device = self.device
        (count, width) = points.shape
        parts = request.slices
        left = device.full((count, width + 1), 1.0, self.dtype)
        left[:, :-1] = points
        pieces = [*self.pieces[:-1], slice(self.pieces[-1].start, width + 1)]

        def score(rows: slice) -> Array:
            table = self._table(rows) if self.table is None else self.table[rows, :]
            return summed(device.product(left[:, piece], table[:, piece].T) for piece in pieces)

        units = self.padded // self.unit
        first, last = units * part // parts, units * (part + 1) // parts
        held = max(count, self.converted)
        scores = min(request.memory // 32, HOST_SCORES if self.device.is_host else 2**31)
        most = max(1, scores // held // self.unit, 8 * request.k // self.unit)
        for piece in split_evenly(last - first, most):
            rows = slice((first + piece.start) * self.unit, (first + piece.stop) * self.unit)
            yield self._chunk(score(rows), rows, request.k or request.capacity // 8, request.filter)

    def _chunk(self, scores: Array, rows: slice, wanted: int, filter: Filter | None) -> Chunk:
        device = self.device
        xp = self.device.xp
        count, length = scores.shape
        if rows.stop > self.count:
            scores[:, self.count - rows.start :] = xp.inf
        if filter is not None:
            own = slice(rows.start, min(rows.stop, self.count))
            passes = filter.passes(own if self.members is None else self.members[own])
            present = scores[:, : passes.shape[1]]
            scores[:, : passes.shape[1]] = xp.where(passes, present, xp.inf)
        # Members of a group are far apart, so that sorted data spreads its best over many groups.
        real = min(length, self.count - rows.start)
        size = min(2 ** int(math.log2(max(1, real // (4 * max(1, wanted)))) / 2), self.unit)
        groups = length // size
        minima = xp.min(xp.reshape(scores, (count, size, groups)), axis=1)
        offsets = device.arange(0, length, groups)

        def open_groups(owners: Array, chosen: Array) -> tuple[Array, Array]:
            cells = (owners * length + chosen)[:, None] + offsets
            return device.gather(xp.reshape(scores, (-1,)), cells), chosen + rows.start

        return Chunk(minima, size, groups, open_groups)


class PortableRates(NamedTuple):
    """The rates of the portable screen, in nanoseconds."""

    build: float = 150e3
    build_row: float = 40
    build_value: float = 2.0
    call: float = 300e3
    product: float = 0.024  # This multiplies one pair of values.
    read: float = 0.2  # This reads one value of the table, for a tile of queries.
    score: float = 0.6
    query: float = 900
    query_value: float = 3
    first_score: float = 2  # Each of the first rows takes this much more, in its small group.
    candidate: float = 150
    # Groups shrink as k grows, so each neighbour adds this for each row.
    neighbour_row: float = 0.025


# The "cuda" rates come from data sheets.
PORTABLE_RATES = {
    "default": PortableRates(),
    "avx512": PortableRates(22e3, 15, 0.98, 170e3, 0.023, 0.3, 0.6, 120, 4.2, 1.3, 18, 0.0063),
    "cuda": PortableRates(0, 0, 0.05, 5e6, 5e-5, 0, 3e-3, 0, 0, 0, 10, 0),
}
# This many rows come first, in small groups.
SMALL_GROUP_ROWS = 1000
# Beyond this many rows, groups no longer shrink as k grows.
MOST_GROUPED_ROWS = 200_000
# NumPy's refine is so dear that extra candidates are priced this many times over, to be safe.
REFINE_CAUTION = 6
# Off a CPU, a screen pays only with this many references for each neighbour.
ROWS_PER_NEIGHBOUR = 8


def _build(source: ScreenInput, queries: Rows | None = None) -> PortableScreen:
    table_bytes = 4 * len(source.rows) * (source.space.width + 1)
    fits = table_bytes <= source.max_bytes
    return PortableScreen(source.space, source.rows, source.members, stored=fits)


def _build_in_float64(source: ScreenInput, queries: Rows) -> PortableScreen:
    near = source.space.centred_on(queries)
    return PortableScreen(near, source.rows, source.members, fine=True, stored=False)


IN_FLOAT32 = Fallback("portable", _build)
IN_FLOAT64 = Fallback(None, _build_in_float64)


def _option(problem: Problem, with_kernels: bool) -> PlanOption:
    """Price the screen, with or without kernels for its refine."""
    rates = problem.rates(PORTABLE_RATES)
    width = problem.scan_width
    count = problem.references
    if problem.projection is None:
        per_neighbour = max(1.0, problem.resolution.float_ties * count / problem.k)
    else:
        per_neighbour = problem.projection.candidates_per_neighbour

    value = rates.product + rates.read / min(problem.queries, costs.SHARING_QUERIES)
    scoring = count * (width * value + rates.score)
    neighbour = rates.candidate * per_neighbour + rates.neighbour_row * min(
        count, MOST_GROUPED_ROWS
    )
    selecting = rates.query + rates.query_value * width + problem.k * neighbour
    selecting += rates.first_score * min(count, SMALL_GROUP_ROWS)
    priced = per_neighbour if with_kernels else 1 + REFINE_CAUTION * (per_neighbour - 1)
    refine = costs.refine(problem, with_kernels, problem.k * priced + 1)
    build = rates.build + count * (rates.build_row + width * rates.build_value)
    return PlanOption(
        "portable screen",
        Cost.of(build, rates.call, scoring + selecting + refine),
        kernels=problem.exact_kernels if with_kernels else (),
        build=_build,
        key=IN_FLOAT32.key,
        candidates_per_neighbour=per_neighbour,
        needs_resolution=True,
    )


def options(problem: Problem) -> Iterator[PlanOption]:
    """Yield the screen for the 2-norm, on a CPU or on a device that lacks kernels."""
    has_enough_rows = ROWS_PER_NEIGHBOUR * problem.k <= problem.references
    suits_device = has_enough_rows and (problem.machine.withdrawn or not problem.may_use_kernels)
    if problem.norm == 2 and (problem.machine.is_cpu or suits_device):
        yield _option(problem, with_kernels=False)
        if problem.exact_kernels:
            yield _option(problem, with_kernels=True)
