"""The portable screen: one matrix product, in any Array API library."""

import math
from collections.abc import Iterator

from ...core.filters import Filter
from ...core.rows import Rows
from ...devices.places import Array
from ...devices.threads import even_spans
from ..bounds import (
    BEYOND,
    FLOAT32,
    FLOAT64,
    LONGEST_SUM,
    TF32,
    ProductBound,
    product_error,
    summed,
)
from ..protocol import Request
from ..spaces import Space
from .groups import Chunk, GroupScreen

# Scores held at once on the host: they are read again, so they should stay in the cache.
HOST_SCORES = 1 << 21
# Chunks are multiples of a power of two up to this, so that their groups divide them.
LARGEST_GROUP = 256


class PortableScreen(GroupScreen):
    """With `stored` off, it keeps nothing, and converts the references again for each batch."""

    def __init__(
        self,
        space: Space,
        references: Rows,
        members: Array | None,
        *,
        fine: bool = False,
        stored: bool = True,
    ) -> None:
        super().__init__(space, references, members)
        xp = self.place.xp
        self.dtype = xp.float64 if fine else xp.float32
        operands = 0.0 if fine or self.place.is_host else TF32
        self.pieces = even_spans(space.width, LONGEST_SUM)
        terms, rounding = self.pieces[0].stop + len(self.pieces) - 1, FLOAT64 if fine else FLOAT32
        # The squared length is a sum of its own, and then one more term of the product.
        self.error = product_error(2 * terms, rounding, operands)
        self.own_error = product_error(terms, rounding)
        self.converted = 0 if stored else space.width + 1  # values for each row of a chunk
        self.unit = min(1 << self.count.bit_length() // 2 >> 2 or 1, LARGEST_GROUP)
        self.padded = -(-self.count // self.unit) * self.unit
        self.table = self._table(slice(0, self.padded)) if stored else None
        self.longest = BEYOND
        if self.table is not None:
            self.nbytes = self.table.size * (8 if fine else 4)
            self.longest = math.sqrt(float(xp.max(self.table[: self.count, -1]))) * 1.001

    def _squares(self, points: Array) -> Array:
        return summed(self.place.squares(points[:, piece]) for piece in self.pieces)

    def _table(self, rows: slice) -> Array:
        """Each row's coordinates times -2, then its squared length."""
        place, width = self.place, self.space.width
        table = place.empty((rows.stop - rows.start, width + 1), self.dtype)
        filled = min(rows.stop, self.count) - rows.start

        def fill(block: slice) -> None:
            source = slice(rows.start + block.start, rows.start + block.stop)
            chosen = self.references.among(self.members, source)
            points = self.space.coordinates(chosen, False, dtype=self.dtype)
            table[block, width] = self._squares(points)
            points *= -2.0
            table[block, :width] = points

        place.map_blocks(fill, filled, 4 * self.references.width)
        if filled < table.shape[0]:
            table[filled:, :] = 0.0
        return table

    def scan(
        self, queries: Rows, request: Request, turn: int
    ) -> tuple[ProductBound, Iterator[Chunk]]:
        xp = self.place.xp
        points = self.space.framed(queries, dtype=self.dtype)
        squares = xp.astype(self._squares(points), xp.float64)
        bound = ProductBound(xp, squares, self.own_error, self.error, self.longest)
        return bound, self._chunks(points, request, turn)

    def _chunks(self, points: Array, request: Request, part: int) -> Iterator[Chunk]:
        place, (count, width), parts = self.place, points.shape, request.slices
        left = place.full((count, width + 1), 1.0, self.dtype)
        left[:, :-1] = points
        pieces = [*self.pieces[:-1], slice(self.pieces[-1].start, width + 1)]

        def score(rows: slice) -> Array:
            table = self._table(rows) if self.table is None else self.table[rows, :]
            return summed(place.product(left[:, piece], table[:, piece].T) for piece in pieces)

        units = self.padded // self.unit
        first, last = units * part // parts, units * (part + 1) // parts
        held = max(count, self.converted)
        scores = min(request.memory // 32, HOST_SCORES if self.place.is_host else 2**31)
        most = max(1, scores // held // self.unit, 8 * request.k // self.unit)
        for piece in even_spans(last - first, most):
            rows = slice((first + piece.start) * self.unit, (first + piece.stop) * self.unit)
            yield self._chunk(score(rows), rows, request.k or request.room // 8, request.filter)

    def _chunk(self, scores: Array, rows: slice, wanted: int, filter: Filter | None) -> Chunk:
        place, xp = self.place, self.place.xp
        count, length = scores.shape
        if rows.stop > self.count:
            scores[:, self.count - rows.start :] = xp.inf
        if filter is not None:
            own = slice(rows.start, min(rows.stop, self.count))
            keys = (
                filter.keys[own]
                if self.members is None
                else place.gather(filter.keys, self.members[own])
            )
            present = scores[:, : keys.shape[0]]
            scores[:, : keys.shape[0]] = xp.where(filter.passes(keys[None, :]), present, xp.inf)
        # Members of a group are far apart, so that sorted data spreads its best over many groups.
        real = min(length, self.count - rows.start)
        size = min(2 ** int(math.log2(max(1, real // (4 * max(1, wanted)))) / 2), self.unit)
        groups = length // size
        minima = xp.min(xp.reshape(scores, (count, size, groups)), axis=1)
        offsets = place.arange(0, length, groups)

        def open_groups(owners: Array, chosen: Array) -> tuple[Array, Array]:
            cells = (owners * length + chosen)[:, None] + offsets
            return place.gather(xp.reshape(scores, (-1,)), cells), chosen + rows.start

        return Chunk(minima, size, groups, open_groups)
