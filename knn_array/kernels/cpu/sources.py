"""How kernels read rows: float32, float64 and uint8 in place, through one signature."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import types

from ...core.devices import Array
from ...core.rows import Rows
from .compiling import reads
from .vectors import F32, F64, I8, Memory, Value, Vectors, traced

# The rows as bytes, the size of one value, and Rows.scaling (with no rows, if there is none).
SOURCE = (reads(types.uint8, 2, "A"), types.int64, reads(types.float64, 2))
# A centre and factors for the columns, and the lowest and highest coordinate.
FRAME = (reads(types.float64, 1), reads(types.float64, 1), types.float64, types.float64)
_NATIVE = {np.dtype(name) for name in ("float32", "float64", "uint8", "bool")}
_UNSCALED = np.empty((0, 2))


def is_native(rows: Rows) -> bool:
    values = rows.values
    return values.dtype in _NATIVE and values.strides[1] == values.itemsize


def source_of(rows: Rows) -> tuple[Array, int, Array]:
    """The SOURCE arguments. Rows of another dtype or layout are converted, so pass a block."""
    values = rows.values
    if not is_native(rows):
        values = np.array(values, np.float32 if values.itemsize < 4 else np.float64, order="C")
    scaling = _UNSCALED if rows.scaling is None else np.ascontiguousarray(rows.scaling)
    return values.view(np.uint8), values.itemsize, scaling


def each_layout(v: Vectors, source: list[Any]) -> Iterator[tuple[Any, bool]]:
    """Emit the caller's code once for each (dtype, scaled), behind a test at run time."""
    _, itemsize, scaling = source
    for dtype, size in ((F32, 4), (F64, 8), (I8, 1)):
        for scaled in (False, True):
            with v.when((itemsize == size) & ((scaling.shape[0] > 0) == int(scaled))):
                yield dtype, scaled


def row_of(source: list[Any], row: Value, dtype: Any) -> Memory:
    values: Memory = source[0]
    return values.at(row * values.stride, dtype)


def scaler(
    v: Vectors, source: list[Any], rows: list[Value], scaled: bool
) -> Callable[[Value], Value]:
    """Applies Rows.scaling to a vector that has a lane for each row, or belongs to one row."""
    if not scaled:
        return lambda x: x
    shift, divisor = ([source[2].load(2 * row + i) for row in rows] for i in (0, 1))
    if len(rows) == 1:
        return lambda x: (x - shift[0]) / divisor[0]
    shifts, divisors = v.pack(shift), v.pack(divisor)
    return lambda x: (x - shifts) / divisors


@traced()
def read_point(
    v: Vectors, source: list[Any], row: Value, frame: list[Any], out: Memory, start: Value
) -> None:
    """Write one row's coordinates, as float32, from out[start] on."""
    centre, factors, lowest, highest = frame
    width = centre.shape[0]
    for dtype, scaled in each_layout(v, source):
        values, scale = row_of(source, row, dtype), scaler(v, source, [row], scaled)
        for first, stop, lanes in ((0, width & -8, 8), (width & -8, width, 0)):
            with v.loop(first, stop, lanes or 1) as j:
                point = scale(values.load(j, lanes).to(F64)) - centre.load(j, lanes)
                point = v.minimum(v.maximum(point * factors.load(j, lanes), lowest), highest)
                out.store(start + j, point.to(F32))


@traced()
def prefetch_row(v: Vectors, source: list[Any], row: Value, size: Value) -> None:
    """Start fetching a row's first `size` bytes."""
    values = row_of(source, row, I8)
    with v.loop(0, v.minimum(source[0].shape[1], size), 64) as offset:
        v.prefetch(values.at(offset))
