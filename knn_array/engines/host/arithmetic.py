"""The contract's distance, by a compiled kernel."""

import itertools

import numpy as np

from ...core.distances import PortableArithmetic
from ...core.folds import Fold, fold_named
from ...core.rows import Rows
from ...core.selection import ABSENT
from ...core.sparse import Entries, SparseRows
from ...devices.places import BLOCK_ELEMENTS, HOST, Array, Place
from ...devices.threads import checkpoint, spans
from ..trust import measures_right
from .buffers import is_native, source_of
from .kernel import Kernel, kernel_at
from .kernels.layout import LANES, Sparse

PANEL_ELEMENTS = 1 << 14  # references turned on their side at once: they stay in the L2 cache
WIDENED_ELEMENTS = 1 << 16  # of the queries, at once: they stay in the L2 cache
CALL_ELEMENTS = 1 << 29  # work between two chances to be interrupted
_NO_WEIGHTS = np.empty(0)
_NO_IDS, _NO_PANELS = np.empty((0, 0), np.int64), np.empty(0)


def exact_kernel(fold: str) -> Kernel:
    return kernel_at(
        "engines.host.kernels.exact:exact_kernel", fold, "engines.host.arithmetic:trial"
    )


def trial(fold: str) -> bool:
    layouts = itertools.product(("float32", "float64", "uint8"), (False, True))
    return all(measures_right(CompiledArithmetic, HOST, fold_named(fold), *it) for it in layouts)


class CompiledArithmetic:
    def __init__(self, place: Place, fold: Fold, weights: Array | None) -> None:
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
        for rows in spans(count, max(64, BLOCK_ELEMENTS // width)):
            points = np.ascontiguousarray(queries[rows].read())
            for columns in spans(total, max(LANES, step // width)):
                checkpoint()
                source = source_of(references[columns])
                self.kernel(source, self.weights, points, _NO_IDS, panels, out[rows, columns])
        return out

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        out = np.empty(ids.shape)
        native, row_elements = is_native(references), ids.shape[1] * references.width
        step = (CALL_ELEMENTS // 4 if native else BLOCK_ELEMENTS) // row_elements
        for rows in spans(len(ids), min(step, WIDENED_ELEMENTS // references.width)):
            checkpoint()
            chosen, table = (
                np.array(ids[rows], order="C", copy=None if native else True),
                references,
            )
            if not native:
                present = chosen != ABSENT
                table = references[np.append(chosen[present], 0)]
                chosen[present] = np.arange(len(table) - 1)
            points = np.ascontiguousarray(queries[rows].read())
            self.kernel(source_of(table), self.weights, points, chosen, _NO_PANELS, out[rows])
        return out


def merge_kernel(fold: str) -> Kernel:
    return kernel_at(
        "engines.host.kernels.merging:merge_kernel", fold, "engines.host.arithmetic:merge_trial"
    )


def merge_trial(name: str) -> bool:
    rng, fold = np.random.default_rng(0), fold_named(name)
    values, weights = (
        rng.uniform(0, 9, (33, 19)) * (rng.random((33, 19)) < rng.random((33, 1))),
        rng.random(19),
    )
    ends, columns = np.cumsum([0, *np.count_nonzero(values, axis=1)]), np.nonzero(values)[1].copy()
    sparse = SparseRows(HOST, Entries(ends[:-1], ends[1:], columns, values[values != 0], 19))
    expected = PortableArithmetic(HOST, fold, weights).dense(Rows(HOST, values), Rows(HOST, values))
    return np.array_equal(CompiledMerge(HOST, fold, weights).dense(sparse, sparse), expected)


def as_sparse(entries: Entries) -> Sparse:
    """A kernel may read one entry where a row has none."""
    stored = (
        (entries.columns, entries.data)
        if len(entries.data)
        else (np.zeros(1, np.int64), np.zeros(1))
    )
    return Sparse(
        np.ascontiguousarray(entries.starts), np.ascontiguousarray(entries.stops), *stored
    )


class CompiledMerge:
    def __init__(self, place: Place, fold: Fold, weights: Array | None) -> None:
        self.kernel, self.weights = (
            merge_kernel(fold.name),
            _NO_WEIGHTS if weights is None else weights,
        )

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
