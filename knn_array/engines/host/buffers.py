"""Arrays as the kernels take them, and their results as rectangles."""

import ctypes
import math
from typing import Any

import numpy as np

from ...core.filters import Filter
from ...core.rows import Rows
from ...devices.places import HOST, Array
from .kernel import kernel_at
from .kernels.layout import Keys, Results, Source

RECTANGLE = kernel_at("engines.host.kernels.results:rectangle_kernel")
_NATIVE = {np.dtype(name) for name in ("float32", "float64", "uint8", "bool")}
_UNSCALED = np.empty((0, 2))


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty array that starts on a cache line, so that no vector load straddles two."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64
    return np.ndarray(shape, dtype, raw, start)


def is_native(rows: Rows) -> bool:
    values = rows.values
    return values.dtype in _NATIVE and values.strides[1] == values.itemsize


def source_of(rows: Rows) -> Source:
    """Rows of another dtype or layout are converted, so pass a block."""
    values = rows.values
    if not is_native(rows):
        values = np.array(values, np.float32 if values.itemsize < 4 else np.float64, order="C")
    scaling = _UNSCALED if rows.scaling is None else np.ascontiguousarray(rows.scaling)
    return Source(values.view(np.uint8), values.itemsize, scaling)


def empty_results(count: int, room: int, with_floors: bool = False) -> Results:
    """Allocate the results of `count` queries, each with at most `room` candidates."""
    floors = np.empty(count * room if with_floors else 0, np.float32)
    return Results(np.empty((count, 2), np.int64), np.empty(count * room, np.int32), floors)


def as_rectangles(results: Results) -> tuple[Array, Array]:
    """The ids, and each side of the bounds, with a row for each query."""
    ids = np.empty((len(results.spans), max(1, results.spans[:, 1].max())), np.int64)
    out = np.empty((len(ids), ids.shape[1] if results.floors.size else 0), np.float32)
    RECTANGLE(results, ids, out)
    return ids, out


_NO_KEYS = np.empty(0, np.int32)
UNFILTERED = Keys(_NO_KEYS, _NO_KEYS, _NO_KEYS, 0)


def keys_of(filter: Filter | None, count: int, members: Array | None = None) -> Keys:
    """For a kernel that numbers the rows among `members`, where None stands for all."""
    if filter is None:
        return UNFILTERED
    rows = filter.keys if members is None else filter.keys[members]
    keys, lows, highs = map(np.ascontiguousarray, (rows, *filter.intervals(HOST, count)))
    return Keys(keys, lows, highs, filter.outside)
