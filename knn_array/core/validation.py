"""Turn what users pass into arrays, or say what is wrong with it and what to do."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..devices.origins import Origin, unwrap
from ..devices.places import HOST, Array, Place, is_array, is_from, place_of

# With fewer values, or shorter rows, calling BLAS costs more than the pass that it saves.
BLAS_VALUES, BLAS_WIDTH = 1 << 14, 48


def as_numbers(value: Any, name: str) -> tuple[Array, Origin]:
    """A real array of any shape. Arrays are viewed, not copied, and keep their dtype."""
    array, origin = unwrap(value)
    if not origin.place.is_host:
        if origin.place.xp.isdtype(array.dtype, "complex floating"):
            raise ValueError(_complex(name))
        return array, origin
    if type(array) is not np.ndarray:
        array = _from_container(array, name)
    kind = array.dtype.kind
    if kind == "c":
        raise ValueError(_complex(name))
    if kind == "O":
        array = _from_objects(array, name)
    elif kind not in "biuf":
        raise ValueError(_not_numbers(name, "text" if kind in "UST" else f"{array.dtype} values"))
    return array, origin


def _complex(name: str) -> str:
    return f"Complex data not supported in {name}; pass real and imaginary parts as columns."


def _not_numbers(name: str, found: str) -> str:
    return f"{name} holds {found}, but must be numeric; encode or drop those columns."


def is_sparse(value: object) -> bool:
    return hasattr(value, "tocsr") and hasattr(value, "nnz")


def _from_container(value: Any, name: str) -> Array:
    if is_sparse(value):
        raise TypeError(f"{name} is sparse, and sparse input is not supported; call .toarray().")
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values; fill them or drop those rows.")
    if is_from(value, "pandas", "DataFrame"):
        for column, dtype in value.dtypes.items():
            if dtype.kind in "mM":
                raise ValueError(_not_numbers(name, f"times in column {column!r}"))
        if value.dtypes.nunique() > 1 and all(dtype.kind in "biuf" for dtype in value.dtypes):
            return value.to_numpy(dtype=np.float64, na_value=np.nan)
    if is_from(value, "polars", "DataFrame"):
        for column, dtype in value.schema.items():
            if dtype.is_temporal():
                raise ValueError(_not_numbers(name, f"times in column {column!r}"))
    if isinstance(value, list | tuple) and value and is_array(unwrap(value[0])[0]):
        value = [HOST.put(as_numbers(row, name)[0]) for row in value]
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length; make them equal.") from error


def is_missing(item: object) -> bool:
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(item, float | np.floating) and math.isnan(item)


def _from_objects(array: Array, name: str) -> Array:
    kinds = set(map(type, array.flat))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        raise ValueError(_not_numbers(name, "text"))
    if any(issubclass(kind, complex | np.complexfloating) for kind in kinds):
        raise ValueError(_complex(name))
    if not all(issubclass(kind, numbers.Real) for kind in kinds):
        array = np.where(np.vectorize(is_missing, otypes=[bool])(array), np.nan, array)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{_not_numbers(name, 'other objects')} ({error})") from error


def as_matrix(value: Any, name: str, *, may_be_empty: bool = False) -> tuple[Array, Origin]:
    array, origin = as_numbers(value, name)
    check_shape(array.shape, name, may_be_empty=may_be_empty)
    return array, origin


def check_shape(shape: tuple[int, ...], name: str, *, may_be_empty: bool = False) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"{name} must be 2-D, rows by features, but has shape {shape}. Reshape your data: "
            "reshape(-1, 1) for one feature, reshape(1, -1) for one row, "
            "reshape(len(data), -1) for images."
        )
    if shape[1] == 0 or (shape[0] == 0 and not may_be_empty):
        what = "feature(s)" if shape[1] == 0 else "sample(s)"
        raise ValueError(f"{name} has 0 {what} (shape={shape}) while a minimum of 1 is required.")


def check_values(values: Array, name: str, limit: float, allow_nan: bool = False) -> None:
    """Refuse NaN, infinity, and magnitudes above `limit`, in one block of rows."""
    place = place_of(values)
    xp = place.xp
    if not values.size:
        return
    if place.is_host:
        if values.dtype.kind != "f" and limit > 2.0**64:
            return
        if values.dtype.itemsize == 2:  # NumPy compares float16 one value at a time
            values = values.astype(np.float32)
        if values.size >= BLAS_VALUES and _is_short(values, limit):
            return
        if allow_nan:
            values = np.where(np.isnan(values), 0, values)
        peak = max(float(values.max()), -float(values.min()))
    else:
        if not xp.isdtype(values.dtype, "real floating"):
            values = place.widen(values)
        if allow_nan:
            values = xp.where(xp.isnan(values), 0.0, values)
        peak = float(xp.max(xp.abs(values)))
    if math.isnan(peak):
        raise ValueError(f"{name} contains NaN or missing values; impute them or drop those rows.")
    if math.isinf(peak):
        raise ValueError(f"{name} contains infinity; replace it or drop those rows.")
    if peak > limit:
        raise ValueError(
            f"{name} holds a value of magnitude {peak:.3g}, and above {limit:.3g} distances "
            "would overflow float64; rescale the data."
        )


def _is_short(rows: Array, limit: float) -> bool:
    """One pass of BLAS, which is quicker than finding both extremes, clears ordinary rows."""
    native = rows.dtype in (np.float32, np.float64) and rows.strides[-1] == rows.itemsize
    if not native or rows.shape[-1] < BLAS_WIDTH:
        return False
    with np.errstate(all="ignore"):
        return math.sqrt(np.vecdot(rows, rows).max()) < limit / 2


def taken(place: Place, values: Array, check: Callable[[Array], None], *, copy: bool) -> Array:
    """Check a whole matrix for work on `place`, and if asked make it our own in the same pass.

    NumPy arrays stay on the host, and others move to `place`. A read-only map is never copied.
    """
    if not isinstance(values, np.ndarray):
        moved = place.put(values)
        shares_memory = moved is values or not (place.is_cuda or place_of(values).is_cuda)
        place.map_blocks(lambda block: check(moved[block, :]), *values.shape)
        return place.xp.asarray(moved, copy=True) if copy and shares_memory else moved
    copy = copy and not is_read_only_map(values)
    kept = np.empty(values.shape, values.dtype.newbyteorder("=")) if copy else values

    def take(block: slice) -> None:
        if copy:
            kept[block] = values[block]
        check(kept[block])

    HOST.map_blocks(take, *values.shape)
    return kept


def is_read_only_map(array: Array) -> bool:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.mode == "r":
            return True
        array = array.base
    return False


def check_k(k: Any, available: float = math.inf, name: str = "k", what: str = "fitted rows") -> int:
    if type(k) is not int and (isinstance(k, bool) or not isinstance(k, numbers.Integral)):
        raise TypeError(f"{name}={k!r} is not an integer; pass a whole number of neighbours.")
    k = int(k)
    if k < 1:
        raise ValueError(f"{name}={k} is below 1; ask for at least one neighbour.")
    if k > available:
        raise ValueError(f"{name}={k} exceeds the {available} {what}; lower {name}.")
    return int(k)


def check_number(value: Any, name: str, *, may_be_zero: bool = False) -> float:
    valid = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (valid and (value > 0 or (may_be_zero and value == 0))):
        least = "0 or more" if may_be_zero else "above 0"
        raise ValueError(f"{name}={value!r} is out of range; pass a number {least}.")
    return float(value)


def check_option(value: Any, name: str, options: Collection[Any]) -> None:
    if not (value is None or isinstance(value, str | bool | np.bool_)) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name}={value!r} is unknown; choose from {listed}.")


def check_lengths(rows: int, given: int, name: str) -> None:
    if rows != given:
        raise ValueError(
            f"Found inconsistent numbers of samples: {rows} rows, but {given} in {name}; "
            "pass one for each row."
        )


def as_weights(value: Any, name: str, place: Place = HOST) -> Array:
    """Finite, non-negative float64 weights, on `place`."""
    weights = place.widen(place.put(as_numbers(value, name)[0]))
    check_values(weights, name, 1e290)
    if place.xp.any(weights < 0):
        raise ValueError(f"{name} has negative values; weights must be 0 or more.")
    return weights


def column_names(value: Any) -> list[Any] | None:
    columns = None if type(value) is np.ndarray else getattr(value, "columns", None)
    return None if columns is None else list(columns)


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
