"""Sparse input of any kind as a canonical CSR array on the host. The input is never changed."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import scipy.sparse

from ..devices.origins import Origin
from ..devices.places import HOST, Array, is_from, place_of


def has_sparse_columns(value: Any) -> bool:
    return is_from(value, "pandas", "DataFrame") and any(
        hasattr(d, "fill_value") for d in value.dtypes
    )


def from_sparse_columns(frame: Any, read: Callable[[Any], Array]) -> Any:
    """`read` turns a frame of one dense column into numbers."""
    rows, data = [], []
    for j, (_, series) in enumerate(frame.items()):
        if getattr(series.dtype, "fill_value", None) == 0 and series.dtype.kind in "biuf":
            rows.append(series.array.sp_index.to_int_index().indices)
            data.append(series.array.sp_values)
        else:
            dense = read(frame.iloc[:, [j]])[:, 0]
            rows.append(np.flatnonzero(dense))
            data.append(dense[rows[-1]])
    ends = np.cumsum([0, *map(len, rows)])
    return scipy.sparse.csc_array((np.concatenate(data), np.concatenate(rows), ends), frame.shape)


def canonical(value: Any) -> tuple[Any, Origin]:
    """Repeated entries are added and columns sorted, as SciPy does."""
    place = place_of(value)
    with place.active():
        value = (
            value
            if isinstance(value, scipy.sparse.sparray | scipy.sparse.spmatrix)
            else value.get()
        )
    value = value if value.ndim == 2 else value.reshape(1, -1)
    matrix = scipy.sparse.csr_array(value)
    if not matrix.has_canonical_format:
        matrix, ends = matrix.copy(), matrix.indptr

        def sort(rows: slice) -> None:
            block, cells = (
                scipy.sparse.csr_array((rows.stop - rows.start, matrix.shape[1])),
                slice(ends[rows.start], ends[rows.stop]),
            )
            block.indptr = ends[rows.start : rows.stop + 1] - cells.start
            block.indices, block.data, block.has_sorted_indices = (
                matrix.indices[cells],
                matrix.data[cells],
                False,
            )
            block.sort_indices()  # in place

        HOST.map_blocks(sort, matrix.shape[0], 1 + matrix.nnz // matrix.shape[0])
        matrix.has_sorted_indices = True
        matrix.sum_duplicates()
    return _summed_in_order(value) if matrix.nnz < value.nnz else matrix, Origin(place)


def _summed_in_order(value: Any) -> Any:
    """As `toarray` adds repeated entries. SciPy's sort is not stable, which moves the last bit."""
    entries = copy.copy(value).tocoo()  # it notes flags on the object
    order = np.lexsort((entries.col, entries.row))
    ends = np.cumulative_sum(
        np.bincount(entries.row, minlength=value.shape[0]), include_initial=True
    )
    matrix = scipy.sparse.csr_array((entries.data[order], entries.col[order], ends), value.shape)
    matrix.has_sorted_indices = True
    matrix.sum_duplicates()
    return matrix
