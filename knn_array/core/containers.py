"""Read the containers that are not arrays: DataFrames, Arrow tables and sparse matrices."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import narwhals as nw
lazy import pyarrow
lazy import scipy.sparse

from ..devices.device import HOST, Array, device_of, is_from
from ..devices.origins import Origin, readable_column

VECTORS_AMONG_OTHERS = "holds vectors; pass that column alone, or expand it into columns."


def is_frame(value: Any) -> bool:
    """Return whether the value is a table of any library that narwhals knows, and is not lazy."""
    # Most values fail the first test, which spares them the import of narwhals.
    return hasattr(type(value), "columns") and nw.dependencies.is_into_dataframe(
        batch_as_table(value)
    )


def batch_as_table(value: Any) -> Any:
    """Return an Arrow batch as a table, which narwhals and scikit-learn know, and else `value`."""
    return pyarrow.table(value) if is_from(value, "pyarrow", "RecordBatch") else value


def as_narwhals(frame: Any) -> Any:
    """Wrap a frame of any library in narwhals' common interface."""
    return nw.from_native(batch_as_table(frame), eager_only=True)


def column_names(value: Any) -> list[Any] | None:
    """Return the names of a table's features, or None for input that has none."""
    if type(value) is np.ndarray or not is_frame(value):
        return None
    # Narwhals would refuse the repeated names that pandas allows.
    names = list(
        (getattr(type(value), "column_names", None) and value.column_names) or value.columns
    )
    return None if len(names) == 1 and holds_vectors(value) else names


def holds_vectors(value: Any) -> bool:
    """Return whether the value is one column, alone or in a frame, with a vector in each cell."""
    if is_frame(value):
        if value.shape[1] != 1:
            return False
        column = as_narwhals(value)[:, 0]
    elif hasattr(value, "to_numpy"):
        column = nw.from_native(value, series_only=True, pass_through=True)
    else:
        return False
    if not isinstance(column, nw.Series):
        return False
    if column.dtype in (nw.Object, nw.Unknown):
        return any(map(is_vector, column.filter(~column.is_null()).head(1).to_list()))
    return column.dtype in (nw.List, nw.Array)


def is_vector(cell: Any) -> bool:
    """Return whether one cell of a table is a list or an array."""
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def not_numbers(name: str, found: str) -> str:
    """Return the message for an argument, or a column of it, that holds `found`."""
    return (
        f"{name} holds {found}, but must be numeric; "
        'parse, encode or drop it. A table of mixed features can use metric="gower".'
    )


def frame_values(frame: Any, name: str) -> Array:
    """Return a frame as an array. Times and text are refused, where they would become numbers."""
    if holds_vectors(frame):
        return np.asarray(as_narwhals(frame)[:, 0].to_native())
    if is_from(frame, "pandas", "DataFrame"):  # Narwhals would refuse repeated column names.
        for column, dtype in frame.dtypes.items():
            if dtype.kind in "mM":
                raise ValueError(not_numbers(name, f"times in column {column!r}"))
        if frame.dtypes.nunique() > 1 and all(dtype.kind in "biuf" for dtype in frame.dtypes):
            return frame.to_numpy(dtype=np.float64, na_value=np.nan)
        return np.asarray(frame)
    if is_from(frame := batch_as_table(frame), "pyarrow", "Table"):
        frame = pyarrow.table(list(map(readable_column, frame.columns)), frame.column_names)
    table = as_narwhals(frame)
    for column, dtype in table.schema.items():
        if dtype.is_temporal():
            raise ValueError(not_numbers(name, f"times in column {column!r}"))
        if dtype in (nw.String, nw.Categorical, nw.Enum):
            raise ValueError(not_numbers(f"Column {column!r} of {name}", "text"))
        if dtype in (nw.List, nw.Array):
            raise ValueError(f"Column {column!r} of {name} {VECTORS_AMONG_OTHERS}")
        if dtype in (nw.Int128, nw.UInt128):
            table = table.with_columns(table[column].cast(nw.Float64))
    return np.asarray(table.to_native())


def check_same_columns(expected: list[Any] | None, queries: Any) -> None:
    """Refuse queries whose named columns differ from the `expected` ones."""
    given = column_names(queries)
    if given is None and is_from(queries, "pandas", "Series") and not holds_vectors(queries):
        given = list(queries.index)
    if expected is None or given is None or expected == given:
        return
    if set(given) == set(expected) or all(isinstance(name, str) for name in (*given, *expected)):
        raise ValueError(
            f"The queries have columns {given}, but the references have {expected}; "
            "select the same columns in the same order."
        )


def has_sparse_columns(value: Any) -> bool:
    """Return whether the value is a pandas DataFrame with a sparse column."""
    return is_from(value, "pandas", "DataFrame") and any(
        hasattr(d, "fill_value") for d in value.dtypes
    )


def from_sparse_columns(frame: Any, read: Callable[[Any], Array]) -> Any:
    """Return a pandas frame as a CSC array. `read` turns one dense column into numbers."""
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
    """Return sparse input as a host CSR array with sorted, distinct columns.

    It is never changed.
    """
    device = device_of(value)
    with device.active():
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
            block = scipy.sparse.csr_array((rows.stop - rows.start, matrix.shape[1]))
            cells = slice(ends[rows.start], ends[rows.stop])
            block.indptr = ends[rows.start : rows.stop + 1] - cells.start
            block.indices = matrix.indices[cells]
            block.data = matrix.data[cells]
            block.has_sorted_indices = False
            block.sort_indices()  # This sorts the matrix's own arrays.

        HOST.map_blocks(sort, matrix.shape[0], 1 + matrix.nnz // matrix.shape[0])
        matrix.has_sorted_indices = True
        matrix.sum_duplicates()
    return _summed_in_order(value) if matrix.nnz < value.nnz else matrix, Origin(device)


def _summed_in_order(value: Any) -> Any:
    """Add up repeated entries in the order of `toarray`.

    SciPy's unstable sort moves the last bit.
    """
    entries = copy.copy(value).tocoo()  # The conversion would set flags on the user's object.
    order = np.lexsort((entries.col, entries.row))
    ends = np.cumulative_sum(
        np.bincount(entries.row, minlength=value.shape[0]), include_initial=True
    )
    matrix = scipy.sparse.csr_array((entries.data[order], entries.col[order], ends), value.shape)
    matrix.has_sorted_indices = True
    matrix.sum_duplicates()
    return matrix
