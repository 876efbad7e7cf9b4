"""DataFrames and Arrow tables: their column names, and their values as one NumPy array."""

from typing import Any

import numpy as np
lazy import narwhals as nw
lazy import pyarrow

from ..devices.origins import readable_column
from ..devices.places import Array, is_from


def is_arrow(value: Any) -> bool:
    return is_from(value, "pyarrow", "Table") or is_from(value, "pyarrow", "RecordBatch")


def is_frame(value: Any) -> bool:
    return (
        is_from(value, "pandas", "DataFrame")
        or is_from(value, "polars", "DataFrame")
        or is_arrow(value)
    )


def batch_as_table(value: Any) -> Any:
    """Return an Arrow batch as a table, which narwhals and scikit-learn know, and else `value`."""
    return pyarrow.table(value) if is_from(value, "pyarrow", "RecordBatch") else value


def as_narwhals(frame: Any) -> Any:
    return nw.from_native(batch_as_table(frame), eager_only=True)


def column_names(value: Any) -> list[Any] | None:
    """Return the names of a table's columns, or None for input that has none."""
    if type(value) is np.ndarray:
        return None
    names = value.column_names if is_arrow(value) else getattr(value, "columns", None)
    return None if names is None else list(names)


def not_numbers(name: str, found: str) -> str:
    """Return the message for an argument, or a column of it, that holds `found`."""
    return f"{name} holds {found}, but must be numeric; encode or drop those columns."


def frame_values(frame: Any, name: str) -> Array:
    """Return a frame as an array. Times and text are refused, where they would become numbers."""
    if is_from(frame, "pandas", "DataFrame"):  # narwhals refuses repeated column names.
        for column, dtype in frame.dtypes.items():
            if dtype.kind in "mM":
                raise ValueError(not_numbers(name, f"times in column {column!r}"))
        if frame.dtypes.nunique() > 1 and all(dtype.kind in "biuf" for dtype in frame.dtypes):
            return frame.to_numpy(dtype=np.float64, na_value=np.nan)
        return np.asarray(frame)
    if is_arrow(frame):
        frame = pyarrow.table(list(map(readable_column, frame.columns)), frame.column_names)
    table = as_narwhals(frame)
    for column, dtype in table.schema.items():
        if dtype.is_temporal():
            raise ValueError(not_numbers(name, f"times in column {column!r}"))
        if dtype in (nw.String, nw.Categorical, nw.Enum):
            raise ValueError(not_numbers(f"Column {column!r} of {name}", "text"))
        if dtype in (nw.Int128, nw.UInt128):
            table = table.with_columns(table[column].cast(nw.Float64))
    return np.asarray(table.to_native())


def check_same_columns(expected: list[Any] | None, queries: Any) -> None:
    given = column_names(queries)
    if given is None and is_from(queries, "pandas", "Series"):
        given = list(queries.index)
    if expected is None or given is None or expected == given:
        return
    if set(given) == set(expected) or all(isinstance(name, str) for name in (*given, *expected)):
        raise ValueError(
            f"The queries have columns {given}, but the references have {expected}; "
            "select the same columns in the same order."
        )
