"""The arguments that many kernels share, and how they are made from arrays."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from ...core.filters import Filter
from ...core.rows import Rows
from ...devices.device import Array
from .kernel import kernel_at

# This many rows are read side by side, and this many entries of a run are written at once.
LANES = 8
COUNTED = 32  # Ranking reads a run of up to this many entries whole.
# A tile of float32 products has this many rows.
ROWS = 4
# It multiplies them by this many vectors.
VECTORS = 3
# Its coordinates are padded with zeros to a multiple of this, and a row has at least as many.
PADDING = 16


class Source(NamedTuple):
    """Float32, float64 or uint8 rows, read in place."""

    values: Any  # These are the rows' bytes.
    itemsize: Any
    scaling: Any  # This is Rows.scaling, with no rows if there is none.


class Frame(NamedTuple):
    """A coordinate is (value - centre) * factor, clipped."""

    centre: Any
    factors: Any
    lowest: Any
    highest: Any


class Results(NamedTuple):
    """Candidates end to end, since a kernel cannot know the longest row."""

    spans: Any  # Each query has a start and a count here.
    ids: Any
    floors: Any  # These are empty where they are not wanted.


class Sparse(NamedTuple):
    """Row i is columns[starts[i]:stops[i]], and their data."""

    starts: Any
    stops: Any
    columns: Any
    data: Any


class FilterKeys(NamedTuple):
    """A Filter, with a row of intervals for every query. With no conditions, every row passes."""

    rows: Any  # These are the rows' keys.
    intervals: Any


RECTANGLE = kernel_at("engines.host.kernels.candidates:rectangle_kernel")
_NATIVE = {np.dtype(name) for name in ("float32", "float64", "uint8", "bool")}
_UNSCALED = np.empty((0, 2))


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an empty array that starts on a cache line, so that no vector load straddles two."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64
    return np.ndarray(shape, dtype, raw, start)


def is_native(rows: Rows) -> bool:
    """Return whether a kernel can read these rows in place."""
    values = rows.values
    return values.dtype in _NATIVE and values.strides[1] == values.itemsize


def source_of(rows: Rows) -> Source:
    """Return rows as a kernel takes them. Any that are not native are copied, so pass a block."""
    values = rows.values
    if not is_native(rows):
        values = np.array(values, np.float32 if values.itemsize < 4 else np.float64, order="C")
    scaling = _UNSCALED if rows.scaling is None else np.ascontiguousarray(rows.scaling)
    return Source(values.view(np.uint8), values.itemsize, scaling)


def empty_results(count: int, capacity: int, with_floors: bool = False) -> Results:
    """Allocate the results of `count` queries, each with at most `capacity` candidates."""
    floors = np.empty(count * capacity if with_floors else 0, np.float32)
    return Results(np.empty((count, 2), np.int64), np.empty(count * capacity, np.int32), floors)


def as_rectangles(results: Results) -> tuple[Array, Array]:
    """Return the candidates' ids and floors, padded, with a row for each query."""
    ids = np.empty((len(results.spans), max(1, results.spans[:, 1].max())), np.int64)
    out = np.empty((len(ids), ids.shape[1] if results.floors.size else 0), np.float32)
    RECTANGLE(results, ids, out)
    return ids, out


UNFILTERED = FilterKeys(np.empty((0, 0), np.int32), np.empty((0, 0, 2), np.int32))


def keys_of(filter: Filter | None, count: int, members: Array | None = None) -> FilterKeys:
    """Return a filter of `count` queries for a kernel that numbers the rows within `members`."""
    if filter is None:
        return UNFILTERED
    rows, intervals = filter
    if len(intervals) < count:
        intervals = intervals.repeat(count, axis=0)
    rows = rows if members is None else rows.take(members, axis=1)
    return FilterKeys(np.ascontiguousarray(rows), np.ascontiguousarray(intervals))
