"""Centre, scale, clip, multiply and square rows in one pass, for screens, never for an answer."""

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
    for dtype in ("float32", "float64", "uint8"):
        found, squares = products.of(Rows(HOST, values.astype(dtype)))
        if np.any(found != points @ vectors.T) or np.any(squares != np.vecdot(points, points)):
            return False
    return True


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

    def of(self, rows: Rows) -> tuple[Array, Array]:
        """Return the products, of shape (rows, vectors), and the rows' squared lengths."""
        count = len(rows)
        out = np.zeros((self.count, count + -count % ROWS), np.float32)
        squares = np.zeros(out.shape[1], np.float32)
        for piece, frame, vectors in self.pieces:
            source, points = (
                source_of(replace(rows, values=rows.values[:, piece])),
                aligned((ROWS, vectors.shape[1]), np.float32),
            )
            points[:, -PADDING:] = 0
            PRODUCTS(source, frame, vectors, points, out, squares)
        return np.ascontiguousarray(out[:, :count].T), squares[:count]
