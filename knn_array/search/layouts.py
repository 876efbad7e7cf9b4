"""The layouts in which rows are held: dense, sparse or as bits. No answer depends on the layout."""

import math
from collections.abc import Sequence
from copy import replace
from typing import Any

import numpy as np
lazy import scipy.sparse

from ..core.metrics import Metric
from ..core.rows import scattered
from ..devices.device import HOST, Array, Device, device_of, is_dask, is_sparse
from ..devices.threads import CALL
from .ingest import is_read_only_map

# Sparse rows are made dense if that takes at most this many values for each entry.
VALUES_PER_ENTRY = 4
# They may take this many more for each row.
VALUES_PER_ROW = 32
# Sparse rows are packed if that takes at most this many bits for each entry.
BITS_PER_ENTRY = 128
# They may take this many more for each row.
BITS_PER_ROW = 4096
# A GPU takes sparse rows up to this wide as dense blocks.
WIDEST_ON_DEVICE = 4096
# One value of a dense row, with its temporaries, takes this many bytes of working memory.
DENSE_VALUE_BYTES = 128


def choose_layout(
    values: Any, metric: Metric, device: Device, may_pack: bool = True
) -> tuple[Metric, Device]:
    """Return the metric with the layout that suits these references, and the device to search on.

    With `may_pack`, a binary metric gets bits on the host, unless the rows are mapped or very
    sparse. Only `to_layout` finds out whether they hold just zeros and ones.
    """
    count, width = values.shape
    if metric.packed:
        return metric, device
    if may_pack and device.is_host and metric.counts_bits and not is_read_only_map(values):
        most_bits = math.inf
        if is_sparse(values):
            most_bits = BITS_PER_ENTRY * values.nnz + BITS_PER_ROW * count
        if count * width <= most_bits:
            return metric.on_bits(width), device
    if not is_sparse(values) or is_nearly_dense(values):
        return metric, device
    if metric.needs_dense_rows:
        if width * DENSE_VALUE_BYTES > CALL.memory:
            raise ValueError(
                f"The {metric.name} metric needs dense rows, and {width:,} columns do not fit the "
                "working memory; use a metric such as cosine, or raise working_memory."
            )
        return metric, device
    if device.is_host or width > WIDEST_ON_DEVICE:
        return replace(metric, layout="sparse"), HOST
    return metric, device


def is_nearly_dense(matrix: Any) -> bool:
    """Return whether a sparse matrix would take little more memory as a dense array."""
    count, width = matrix.shape
    return bool(count * width <= VALUES_PER_ENTRY * matrix.nnz + VALUES_PER_ROW * count)


def to_layout(values: Any, metric: Metric) -> Any:
    """Return a user's rows in the metric's layout, or None if they cannot be packed as bits."""
    if metric.layout == "sparse":
        return values if is_sparse(values) else _to_sparse(HOST.put(values))
    if metric.layout == "bits" and not metric.packed:
        return _pack_bits(values if is_sparse(values) else HOST.put(values), metric.bits)
    if is_sparse(values):
        values = values.toarray()
    return _words_as_bytes(values, metric.word_bytes) if metric.packed else values


def from_layout(values: Any, metric: Metric) -> Any:
    """Return stored rows as a user would pass them, with any packing by `to_layout` undone."""
    if metric.layout == "bits" and not metric.packed:
        return np.unpackbits(values, axis=1, count=metric.bits)
    return values if metric.word_bytes == 1 else _viewed_as(values, f"u{metric.word_bytes}")


def _words_as_bytes(words: Array, word_bytes: int) -> Array:
    """Return integers of `word_bytes` bytes as uint8 rows, which are a view where they can be."""
    xp = device_of(words).xp
    unsigned = xp.astype(words, getattr(xp, f"uint{8 * word_bytes}"), copy=False)
    return unsigned if word_bytes == 1 else _viewed_as(unsigned, np.uint8)


def _viewed_as(values: Array, dtype: Any) -> Array:
    """View the bytes as another dtype. Only NumPy and CuPy can, so others come to the host."""
    values = values if isinstance(values.dtype, np.dtype) else HOST.put(values)
    return device_of(values).compact(values).view(dtype)


def _to_sparse(values: Array) -> Any:
    """Return NumPy rows as a CSR array, in their own dtype if SciPy has it."""
    is_supported = values.dtype.kind in "biu" or values.itemsize in (4, 8)
    dtype = values.dtype.newbyteorder("=") if is_supported else float
    return scipy.sparse.csr_array(values.astype(dtype, copy=False))


def _pack_bits(values: Any, width: int) -> Array | None:
    """Pack host rows eight values to a byte, or return None if any value is not 0 or 1."""
    packed = np.empty((values.shape[0], -(-width // 8)), np.uint8)

    def pack(rows: slice) -> bool:
        block = values[rows].toarray() if is_sparse(values) else values[rows]
        if block.itemsize == 1:
            packed[rows] = np.packbits(block, axis=1)
            return bool(block.dtype.kind == "b" or block.view(np.uint8).max() <= 1)
        ones = block == 1
        packed[rows] = np.packbits(ones, axis=1)
        return bool(np.count_nonzero(ones) == np.count_nonzero(block != 0))

    return packed if all(HOST.map_blocks(pack, values.shape[0], 1 + width // 4)) else None


def stored_width(values: Any) -> int:
    """Return the number of values that a typical row stores, dense or sparse."""
    return int(1 + values.nnz // max(1, values.shape[0]) if is_sparse(values) else values.shape[1])


def gather_rows(values: Any, positions: Array) -> Any:
    """Return the rows of an array of any layout at `positions`, which are in NumPy."""
    if is_sparse(values) or is_dask(values):
        return values[positions]
    device = device_of(values)
    with device.active():
        return device.gather(values, device.put(positions))


def sample_of_rows(values: Any, most: int) -> Any:
    """Return up to `most` evenly spread rows of an array of any layout."""
    total = values.shape[0]
    return gather_rows(values, scattered(HOST, most, total)) if total > most else values


def concatenate_rows(arrays: Sequence[Any]) -> Any:
    """Join arrays of rows. The result is sparse if any is, and on the host if any is there."""
    if len(arrays) == 1:
        return arrays[0]
    if any(map(is_sparse, arrays)):
        kind = type(arrays[0]) if is_sparse(arrays[0]) else scipy.sparse.csr_array
        return scipy.sparse.vstack([kind(HOST.put(it)) for it in arrays], "csr")
    devices = {device_of(array) for array in arrays}
    device = HOST if HOST in devices else devices.pop()
    arrays = [device.put(array) for array in arrays]
    if any(array.dtype != arrays[0].dtype for array in arrays):
        arrays = [device.widen(array) for array in arrays]
    return device.xp.concat(arrays)


def cast_if_exact(values: Any, like: Any) -> Any:
    """Return dense rows in the dtype of `like` if that changes no value, and else as they are."""
    if is_sparse(values) or is_sparse(like) or is_read_only_map(values):
        return values
    device = device_of(values)
    if device_of(like) is not device or values.dtype == like.dtype:
        return values
    with np.errstate(all="ignore"):
        cast = device.xp.astype(values, like.dtype)
    before, after = device.widen(values), device.widen(cast)
    are_both_nan = (before != before) & (after != after)
    return cast if device.xp.all((before == after) | are_both_nan) else values
