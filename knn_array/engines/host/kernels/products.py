"""Float32 products of rows that are read in place. Each lane of a vector is another feature."""

import itertools
import operator
from typing import Any

from numba import types

from ....devices.device import Array
from ..arguments import PADDING, ROWS, VECTORS, Frame, Source
from ..cpu import family
from .inputs import (
    CACHE_LINE,
    FRAME,
    SIZES,
    SOURCE,
    each_layout,
    framed,
    kernel,
    reads,
    row_of,
    scaler,
    writes,
)
from .vectors import F32, F64, Memory, Value, Variable, Vectors, traced


def _lanes() -> int:
    return PADDING if family() == "avx512" else PADDING // 2


@traced()
def _convert(v: Vectors, source: list[Any], frame: list[Any], first: Value, points: Memory) -> None:
    """Write the coordinates of ROWS rows."""
    lanes = _lanes()
    last = source[0].shape[0] - 1
    width = frame[0].shape[0]
    rows = [v.minimum(first + i, last) for i in range(2 * ROWS)]
    for dtype, scaled in each_layout(v, source):
        starts = [row_of(source, row, dtype) for row in rows]
        scales = [scaler(v, source, [row] * lanes, scaled) for row in rows[:ROWS]]
        with v.loop(0, width, lanes) as step:
            j = v.minimum(step, width - lanes)  # The last vector overlaps the one before.
            for i, scale in enumerate(scales):
                for line in range(0, lanes, CACHE_LINE // SIZES[dtype]):
                    v.prefetch(starts[ROWS + i].at(j + line))
                values = starts[i].load(j, lanes).to(F64)
                points.store(i * points.shape[1] + j, framed(v, frame, j, scale(values), lanes))


def _products(v: Vectors, pairs: list[tuple[Memory, Memory]], width: Value) -> list[Value]:
    """Return a vector of dot products for each ROWS pairs."""
    lanes = _lanes()
    totals = [Variable(v.constant(0.0, F32, lanes)) for _ in pairs]
    with v.loop(0, width, lanes) as j:
        for total, (a, b) in zip(totals, pairs, strict=True):
            total.set(v.fma(a.load(j, lanes), b.load(j, lanes), total.get()))

    def halved(a: Value, b: Value) -> Value:
        """Return within each four lanes the sums of pairs of a's, and then of b's."""
        even = [first + i for first in range(0, lanes, 4) for i in (0, 2, lanes, lanes + 2)]
        return a.shuffle(even, b) + a.shuffle([i + 1 for i in even], b)

    fours = ([total.get() for total in totals[i : i + ROWS]] for i in range(0, len(pairs), ROWS))
    return [halved(halved(a, b), halved(c, d)).reduce(operator.add, ROWS) for a, b, c, d in fours]


@traced()
def _add_products(
    v: Vectors,
    points: Memory,
    vectors: Memory,
    first: Value,
    out: Memory,
    squares: Memory,
) -> None:
    count, width = vectors.shape
    rows = [points.at(i * width) for i in range(ROWS)]
    (own,) = _products(v, [(row, row) for row in rows], width)
    squares.store(first, squares.load(first, ROWS) + own)
    with v.loop(0, count, VECTORS) as vector:
        tile = [vectors.at(v.minimum(vector + i, count - 1) * width) for i in range(VECTORS)]
        for i, products in enumerate(_products(v, list(itertools.product(tile, rows)), width)):
            with v.when(vector + i < count):
                cell = (vector + i) * (out.stride // 4) + first
                out.store(cell, out.load(cell, ROWS) + products)


@kernel(
    SOURCE,
    FRAME,
    reads(types.float32, 2),
    writes(types.float32, 2),
    writes(types.float32, 2, "A"),
    writes(types.float32, 1),
)
def products_kernel(_: str) -> Any:
    """Make the kernel that multiplies rows' coordinates by a few vectors, and squares them."""

    def products(
        source: Source,
        frame: Frame,
        vectors: Array,
        points: Array,
        out: Array,
        squares: Array,
    ) -> None:
        """Add to `out` and `squares`, which have columns to spare. `points` starts as zeros."""
        for first in range(0, len(source.values), ROWS):
            _convert(source, frame, first, points)
            _add_products(points, vectors, first, out, squares)

    return products
