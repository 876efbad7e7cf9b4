"""Call the kernels that compute distances and products, and test them."""

import itertools
from copy import replace

import numpy as np

from ...core.distances import PortableArithmetic
from ...core.folds import Fold, fold_named
from ...core.rows import Rows
from ...core.selection import ABSENT
from ...core.sparse import Entries, SparseRows
from ...devices.device import BLOCK_ELEMENTS, HOST, Array, Device
from ...devices.threads import split, split_evenly, stop_if_cancelled
from ..engine import distances_match
from .arguments import LANES, PADDING, ROWS, Frame, Sparse, aligned, is_native, source_of
from .kernel import Kernel, kernel_at

# This many values of the references are transposed at once, so that they stay in the L2 cache.
PANEL_ELEMENTS = 1 << 14
# This many values of the queries are converted to float64 at once, for the same reason.
WIDENED_ELEMENTS = 1 << 16
CALL_ELEMENTS = 1 << 29  # A kernel does this much work between two chances to be interrupted.
_NO_WEIGHTS = np.empty((0, 0))
_NO_IDS = np.empty((0, 0), np.int64)
_NO_PANELS = np.empty(0)


def exact_kernel(fold: str) -> Kernel:
    """Return the kernel that measures dense rows by the named fold."""
    return kernel_at(
        "engines.host.kernels.distances:exact_kernel",
        fold,
        "engines.host.arithmetic:exact_self_test",
    )


def exact_self_test(fold: str) -> bool:
    """Return whether that kernel gives the standard distances for each dtype."""
    layouts = itertools.product(("float32", "float64", "uint8"), (False, True))
    return all(distances_match(CompiledArithmetic, HOST, fold_named(fold), *it) for it in layouts)


class CompiledArithmetic:
    """The arithmetic of dense rows, by a compiled kernel."""

    def __init__(self, device: Device, fold: Fold, weights: Array | None) -> None:
        self.kernel: Kernel = exact_kernel(fold.name)
        self.weights = _NO_WEIGHTS if weights is None else weights

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        count, total, width = len(queries), len(references), references.width
        if out is None:
            out = np.empty((count, total))
        panels = _NO_PANELS
        if count > 1:
            # With few queries, short runs let the next rows arrive while these are measured.
            held = PANEL_ELEMENTS * min(count, 64) // 64 // width
            panels = np.empty(min(total + LANES, max(LANES, held)) // LANES * LANES * width)
        step = CALL_ELEMENTS // max(count, 1) if is_native(references) else BLOCK_ELEMENTS
        for rows in split(count, max(64, BLOCK_ELEMENTS // width)):
            points = np.ascontiguousarray(queries[rows].read())
            for columns in split(total, max(LANES, step // width)):
                stop_if_cancelled()
                source = source_of(references[columns])
                self.kernel(source, self.weights, points, _NO_IDS, panels, out[rows, columns])
        return out

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        out = np.empty(ids.shape)
        native = is_native(references)
        row_elements = ids.shape[1] * references.width
        step = (CALL_ELEMENTS // 4 if native else BLOCK_ELEMENTS) // row_elements
        step = min(step, WIDENED_ELEMENTS // references.width)
        if native and len(ids) <= step:  # Most calls are one piece, and small ones feel the loop.
            points, chosen = np.ascontiguousarray(queries.read()), np.ascontiguousarray(ids)
            self.kernel(source_of(references), self.weights, points, chosen, _NO_PANELS, out)
            return out
        for rows in split(len(ids), step):
            stop_if_cancelled()
            chosen = np.array(ids[rows], order="C", copy=None if native else True)
            table = references
            if not native:
                present = chosen != ABSENT
                table = references[np.append(chosen[present], 0)]
                chosen[present] = np.arange(len(table) - 1)
            points = np.ascontiguousarray(queries[rows].read())
            self.kernel(source_of(table), self.weights, points, chosen, _NO_PANELS, out[rows])
        return out


def merge_kernel(fold: str) -> Kernel:
    """Return the kernel that measures sparse rows by the named fold."""
    return kernel_at(
        "engines.host.kernels.distances:merge_kernel",
        fold,
        "engines.host.arithmetic:merge_self_test",
    )


def merge_self_test(name: str) -> bool:
    """Return whether that kernel gives the standard distances of the same rows made dense."""
    rng = np.random.default_rng(0)
    fold = fold_named(name)
    values = rng.uniform(0, 9, (33, 19)) * (rng.random((33, 19)) < rng.random((33, 1)))
    weights = rng.random((1, 19))
    ends = np.cumsum([0, *np.count_nonzero(values, axis=1)])
    columns = np.nonzero(values)[1].copy()
    sparse = SparseRows(HOST, Entries(ends[:-1], ends[1:], columns, values[values != 0], 19))
    expected = PortableArithmetic(HOST, fold, weights).dense(Rows(HOST, values), Rows(HOST, values))
    return np.array_equal(CompiledMerge(HOST, fold, weights).dense(sparse, sparse), expected)


def as_sparse(entries: Entries) -> Sparse:
    """Return entries as a kernel takes them."""
    starts, stops = map(np.ascontiguousarray, (entries.starts, entries.stops))
    return Sparse(starts, stops, entries.columns, entries.data)


class CompiledMerge:
    """The arithmetic of sparse rows, by a compiled kernel."""

    def __init__(self, device: Device, fold: Fold, weights: Array | None) -> None:
        self.kernel = merge_kernel(fold.name)
        self.weights = _NO_WEIGHTS if weights is None else weights

    def _run(self, queries: Rows, references: Rows, ids: Array, columns: int) -> Array:
        out = np.empty((len(queries), columns))
        self.kernel(
            as_sparse(queries.values),
            as_sparse(references.values),
            self.weights,
            queries.width,
            ids,
            out,
        )
        return out

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        return self._run(queries, references, _NO_IDS, len(references))

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        return self._run(queries, references, np.ascontiguousarray(ids), ids.shape[1])


PRODUCTS = kernel_at(
    "engines.host.kernels.products:products_kernel",
    "",
    "engines.host.arithmetic:products_self_test",
)


def products_self_test(_: str) -> bool:
    """Test the products on small whole numbers, whose sums are exact in any order."""
    values, vectors = (np.random.default_rng(0).integers(0, 9, (n, 77)) * 1.0 for n in (11, 5))
    products = Products(Frame(np.full(77, 3.0), np.full(77, 2.0), -8, 8), vectors, 40)
    points = np.minimum(2 * values - 6, 8)
    for dtype in ("float32", "float64", "uint8"):
        found, squares = products.of(Rows(HOST, values.astype(dtype)))
        if np.any(found != points @ vectors.T) or np.any(squares != np.vecdot(points, points)):
            return False
    return True


class Products:
    """Multiplies rows' coordinates in `frame` by a few vectors, in pieces of `longest` features.

    Eight or more sums run side by side, so a piece of p features rounds as p / 8 + 6 terms would.
    """

    def __init__(self, frame: Frame, vectors: Array, longest: int) -> None:
        self.count = len(vectors)
        self.pieces = []
        for piece in split_evenly(vectors.shape[1], longest):
            width = piece.stop - piece.start
            padded = aligned((self.count, width + -width % PADDING), np.float32)
            padded[:, :width] = vectors[:, piece]
            padded[:, width:] = 0
            self.pieces.append(
                (piece, Frame(frame.centre[piece], frame.factors[piece], *frame[2:]), padded)
            )

    def of(self, rows: Rows) -> tuple[Array, Array]:
        """Return the products, of shape (rows, vectors), and the rows' squared lengths."""
        count = len(rows)
        out = np.zeros((self.count, count + -count % ROWS), np.float32)
        squares = np.zeros(out.shape[1], np.float32)
        for piece, frame, vectors in self.pieces:
            source = source_of(replace(rows, values=rows.values[:, piece]))
            points = aligned((ROWS, vectors.shape[1]), np.float32)
            points[:, -PADDING:] = 0
            PRODUCTS(source, frame, vectors, points, out, squares)
        return np.ascontiguousarray(out[:, :count].T), squares[:count]
