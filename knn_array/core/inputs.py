"""Turn what users pass into arrays, or say what is wrong with it and what to do."""

import math
import numbers
import statistics
from decimal import Decimal
from typing import Any

import numpy as np

from ..devices.device import (
    HOST,
    Array,
    Device,
    device_of,
    is_array,
    is_from,
    is_ml_dtype,
    is_sparse,
    size_of,
)
from ..devices.origins import FROM_HOST, Origin, computed, unwrap
from .containers import (
    VECTORS_AMONG_OTHERS,
    canonical,
    column_names,
    frame_values,
    from_sparse_columns,
    has_sparse_columns,
    is_frame,
    is_vector,
    not_numbers,
)
from .validation import NAN_IN_ROWS, check_values, has_kind

# Above this, float64 does not hold every integer.
EXACT_INTEGERS = 2**53
# These metrics skip the features that a row lacks.
SKIP_NAN = "nan_euclidean", "gower"
# NumPy arrays with these type codes need no conversion.
PLAIN_TYPES = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]


def as_numbers(value: Any, name: str, keep_bfloat16: bool = False) -> tuple[Array, Origin]:
    """Return a user's value as a real array of any shape.

    An array is viewed, and keeps its dtype.
    """
    if type(value) is np.ndarray and value.dtype.char in PLAIN_TYPES:
        return value, FROM_HOST
    array, origin = unwrap(computed(value), keep_bfloat16)
    if is_array(array) and not isinstance(array, np.ndarray | np.generic):
        if has_kind(array, "complex floating"):
            raise ValueError(_complex(name))
        return array, origin
    if type(array) is not np.ndarray:
        array = _from_container(array, name)
    if array.dtype.kind == "O" and array.ndim == 1 and any(map(is_vector, array)):
        array = _stacked(array, name)
    kind = array.dtype.kind
    if kind == "c":
        raise ValueError(_complex(name))
    if kind in "biuf" or is_ml_dtype(array.dtype):
        return array, origin
    columns = column_names(value)
    if columns is None or array.ndim != 2:
        return _from_objects(array, name), origin
    parts = (_from_objects(array[:, j], f"Column {c!r} of {name}") for j, c in enumerate(columns))
    return np.stack(list(parts), axis=1) if columns else np.empty(array.shape), origin


def _complex(name: str) -> str:
    return f"Complex data not supported in {name}; pass real and imaginary parts as columns."


def _from_container(value: Any, name: str) -> Array:
    if is_sparse(value):
        raise TypeError(f"{name} is sparse, which it may not be here; call .toarray().")
    if hasattr(value, "kneighbors") or hasattr(value, "query_radius"):
        raise TypeError(f"{name} is a {type(value).__name__}; pass the rows that it was built on.")
    if is_from(value, "polars", "LazyFrame"):
        raise TypeError(f"{name} is a LazyFrame; call .collect().")
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values; fill them or drop those rows.")
    if is_frame(value):
        return frame_values(value, name)
    if isinstance(value, list | tuple) and value and is_array(unwrap(value[0])[0]):
        value = [HOST.put(as_numbers(row, name)[0]) if row is not None else row for row in value]
    try:
        return unwrap(np.asarray(value))[0]
    except ValueError:
        return _stacked(value, name)


def _stacked(rows: Any, name: str) -> Array:
    """Return a sequence of vectors as a matrix, or name the first whose length differs."""
    lengths = [
        len(row) if hasattr(row, "__len__") and not isinstance(row, str) else -1 for row in rows
    ]
    usual = statistics.mode(it for it in lengths if it >= 0)
    if lengths.count(usual) < len(lengths):
        row = next(i for i, length in enumerate(lengths) if length != usual)
        found = f"has {lengths[row]} values" if lengths[row] >= 0 else "is missing, or no vector"
        raise ValueError(
            f"The rows of {name} differ in length: row {row} {found}, and most have {usual}; make "
            "them equal, or drop those rows."
        )
    if is_array(unwrap(rows[0])[0]) and type(rows[0]) is not np.ndarray:
        rows = [HOST.put(as_numbers(row, name)[0]) for row in rows]
    try:
        return unwrap(np.array(list(rows)))[0]
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in shape; make them flat.") from error


def is_missing(item: object) -> bool:
    """Return whether a Python object is None, NaN, NaT, or a missing value of pandas."""
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return True
    can_be_nan = isinstance(item, float | np.floating | np.datetime64 | np.timedelta64 | Decimal)
    return can_be_nan and bool(item != item)


def _from_objects(array: Array, name: str) -> Array:
    if array.dtype.kind != "O":
        found = "text" if array.dtype.kind in "UST" else f"{array.dtype} values"
        raise ValueError(not_numbers(name, found))
    kinds = set(map(type, array.flat))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        raise ValueError(not_numbers(name, "text"))
    if any(issubclass(kind, complex | np.complexfloating) for kind in kinds):
        raise ValueError(_complex(name))
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
        raise ValueError(f"{name} {VECTORS_AMONG_OTHERS}")
    if not all(issubclass(kind, numbers.Real) for kind in kinds):
        array = np.where(np.vectorize(is_missing, otypes=[bool])(array), np.nan, array)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{not_numbers(name, 'other objects')} ({error})") from error


def as_matrix(
    value: Any,
    name: str,
    metric: Any = "nan_euclidean",
    *,
    packed: bool = False,
    may_be_empty: bool = False,
) -> tuple[Array, Origin]:
    """Like `as_rows`, and refuse anything that is not a matrix."""
    array, origin = as_rows(value, name, metric, packed)
    check_shape(array.shape, name, may_be_empty=may_be_empty)
    return array, origin


def as_rows(value: Any, name: str, metric: Any, packed: bool = False) -> tuple[Array, Origin]:
    """Like `as_numbers`, with the checks that need the container which the rows came in.

    The integers of `packed` rows are bits, and never become floats.
    """
    if type(value) is not np.ndarray:
        value = computed(value)
        if is_sparse(value) or has_sparse_columns(value):
            return _as_sparse_rows(value, name, metric, packed)
    array, origin = as_numbers(value, name, keep_bfloat16=True)
    if metric in ("hamming", "matching") and not packed:
        _refuse_rounded_codes(value, array, name)
    if type(value) is not np.ndarray and (columns := column_names(value)) and array.size:
        allows_nan = metric in SKIP_NAN or callable(metric)
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~np.isfinite(array.sum(axis=0)))
        for j in suspects:
            check_values(
                array[:, j],
                f"Column {columns[j]!r} of {name}",
                math.inf,
                allows_nan,
                nan_remedy=NAN_IN_ROWS,
            )
    return array, origin


def _as_sparse_rows(value: Any, name: str, metric: Any, packed: bool) -> tuple[Any, Origin]:
    if not is_sparse(value):
        value = from_sparse_columns(
            value,
            lambda column: np.asarray(
                as_rows(
                    column.astype(object) if has_sparse_columns(column) else column, name, metric
                )[0]
            ),
        )
    if value.ndim != 1:
        check_shape(value.shape, name, may_be_empty=True)
    matrix, origin = canonical(value)
    as_rows(matrix.data, name, metric, packed)
    return matrix, origin


def _refuse_rounded_codes(value: Any, array: Array, name: str) -> None:
    """Refuse integers that float64 would round, which would make unequal codes equal."""
    device = device_of(array)
    given = unwrap(value, keep_bfloat16=True)[0]
    floats = is_array(given) and given.dtype in (device.xp.float32, device.xp.float64)
    if floats or not size_of(array) or getattr(array.dtype, "itemsize", 8) < 8:
        return
    with device.active():
        if device.xp.isdtype(array.dtype, "bool"):
            return
        peak = max(abs(float(device.xp.min(array))), abs(float(device.xp.max(array))))
    if EXACT_INTEGERS <= peak < math.inf:
        raise ValueError(
            f"{name} holds codes of 2**53 or more, which float64 cannot tell apart; number them "
            "with np.unique(..., return_inverse=True). To compare their bits, pass "
            'metric_params={"packed": True}.'
        )


def check_shape(shape: tuple[int, ...], name: str, *, may_be_empty: bool = False) -> None:
    """Refuse a shape that is not (rows, features), with at least one of each."""
    if len(shape) != 2:
        raise ValueError(
            f"{name} must be 2-D, rows by features, but has shape {shape}. Reshape your data: "
            "reshape(-1, 1) for one feature, reshape(1, -1) for one row, "
            "reshape(len(data), -1) for images, or iloc[[i]] for one row of a DataFrame."
        )
    if shape[1] == 0 or (shape[0] == 0 and not may_be_empty):
        what = "feature(s)" if shape[1] == 0 else "sample(s)"
        raise ValueError(f"{name} has 0 {what} (shape={shape}) while a minimum of 1 is required.")


def as_weights(value: Any, name: str, device: Device = HOST) -> Array:
    """Return a user's weights as float64 on `device`. They must be finite and not negative."""
    weights = device.widen(device.put(as_numbers(value, name)[0]))
    check_values(weights, name, 1e290)
    if device.xp.any(weights < 0):
        raise ValueError(f"{name} has negative values; weights must be 0 or more.")
    return weights
