"""Centre, scale, clip, multiply and square rows in one pass, for screens, never for an answer."""

import itertools
import math
from copy import replace

import numpy as np

from ...core.rows import Rows
from ...devices.places import HOST, Array
from ...devices.threads import even_spans
from .buffers import aligned, source_of
from .kernel import kernel_at
from .kernels.layout import PADDING, ROWS, Frame

PRODUCTS = kernel_at(
    "engines.host.kernels.products:products_kernel", "", "engines.host.products:trial"
)


def trial(_: str) -> bool:
    """On small whole numbers, whose sums are exact in any order."""
    values, vectors = (np.random.default_rng(0).integers(0, 9, (n, 77)) * 1.0 for n in (11, 5))
    products, points = (
        Products(Frame(np.full(77, 3.0), np.full(77, 2.0), -8, 8), vectors, 40),
        np.minimum(2 * values - 6, 8),
    )
    squares, right = np.vecdot(points, points), []
    for dtype, limit in itertools.product(("float32", "float64", "uint8"), (7.0, 8.0)):
        out, own = products.zeros(11), products.zeros(11)[0]
        suspect = products.add(Rows(HOST, values.astype(dtype)), out, own, 1.0, limit)
        right += [
            suspect == (limit < 8),
            *map(np.array_equal, (out[:, :11], own[:11]), (vectors @ points.T + squares, squares)),
        ]
    return all(right)


class Products:
    """Of rows' coordinates in `frame` with a few vectors, summed in pieces of at most `longest`.

    Eight or more sums run side by side, so a piece of p features rounds as p / 8 + 6 terms would.
    """

    def __init__(self, frame: Frame, vectors: Array, longest: int) -> None:
        self.count, self.pieces = len(vectors), []
        for piece in even_spans(vectors.shape[1], longest):
            width = piece.stop - piece.start
            padded = aligned((self.count, width + -width % PADDING), np.float32)
            padded[:, :width], padded[:, width:] = vectors[:, piece], 0
            self.pieces.append(
                (piece, Frame(frame.centre[piece], frame.factors[piece], *frame[2:]), padded)
            )

    def zeros(self, rows: int) -> Array:
        """With a row for each vector, and the columns that the kernel needs to spare."""
        return np.zeros((self.count, rows + -rows % ROWS), np.float32)

    def add(
        self, rows: Rows, out: Array, squares: Array, share: float = 0.0, limit: float = math.inf
    ) -> bool:
        """Add the squared lengths to `squares`, and the products and that `share` of them to `out`.

        Returns whether any value was NaN, or above the limit.
        """
        suspect = 0
        for piece, frame, vectors in self.pieces:
            source, points = (
                source_of(replace(rows, values=rows.values[:, piece])),
                aligned((ROWS, vectors.shape[1]), np.float32),
            )
            points[:, -PADDING:] = 0
            suspect |= PRODUCTS(source, frame, limit, vectors, share, points, out, squares)
        return bool(suspect)
