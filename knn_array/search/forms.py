"""The form in which rows are held: dense, sparse or as bits. No answer depends on it."""

from copy import replace
from typing import Any

import numpy as np
lazy import scipy.sparse

from ..core.maps import is_read_only_map
from ..core.metrics import BIT_METRICS, Metric
from ..devices.places import HOST, Array, Place, is_dask, is_sparse, place_of
from ..devices.threads import CALL

# Sparse rows are made dense if that takes at most so many values for each entry and each row.
VALUES_PER_ENTRY, VALUES_PER_ROW = 4, 32
# The same for bits. A GPU takes rows up to this wide by dense blocks.
BITS_PER_ENTRY, BITS_PER_ROW, WIDEST_ON_DEVICE = 128, 4096, 4096
# A few rows, with their temporaries, must fit the working memory.
DENSE_VALUE_BYTES = 128


def form_for(
    values: Any, metric: Metric, place: Place, may_pack: bool = True
) -> tuple[Metric, Place]:
    """The metric, with the form that suits these references, and where they can be searched."""
    (count, width), sparse = values.shape, is_sparse(values)
    if metric.packed:
        return metric, place
    compact = not sparse or count * width <= BITS_PER_ENTRY * values.nnz + BITS_PER_ROW * count
    if (
        may_pack
        and place.is_host
        and metric.name in BIT_METRICS
        and compact
        and not is_read_only_map(values)
    ):
        return metric.on_bits(width), place
    if not sparse or is_nearly_dense(values):
        return metric, place
    if metric.needs_dense_rows:
        if width * DENSE_VALUE_BYTES > CALL.memory:
            raise ValueError(
                f"The {metric.name} metric needs dense rows, and {width:,} columns do not fit the "
                "working memory; use a metric such as cosine, or raise working_memory."
            )
        return metric, place
    if place.is_host or width > WIDEST_ON_DEVICE:
        return replace(metric, form="sparse"), HOST
    return metric, place


def is_nearly_dense(matrix: Any) -> bool:
    count, width = matrix.shape
    return bool(count * width <= VALUES_PER_ENTRY * matrix.nnz + VALUES_PER_ROW * count)


def converted(values: Any, metric: Metric) -> Any:
    """Rows in the metric's form, or None if that is bits and they are not all zeros and ones."""
    if metric.form == "sparse":
        return values if is_sparse(values) else _sparse(HOST.put(values))
    if metric.form == "bits" and not metric.packed:
        return _packed(values if is_sparse(values) else HOST.put(values), metric)
    values = values.toarray() if is_sparse(values) else values
    return _words_as_bytes(values, metric.word_bytes) if metric.packed else values


def _words_as_bytes(words: Array, word_bytes: int) -> Array:
    """Return integers of `word_bytes` bytes as uint8 rows, which are a view where they can be."""
    place = place_of(words)
    unsigned = place.xp.astype(words, getattr(place.xp, f"uint{8 * word_bytes}"), copy=False)
    return unsigned if word_bytes == 1 else _viewed_as(unsigned, np.uint8)


def _viewed_as(values: Array, dtype: Any) -> Array:
    """The standard has no views, so arrays other than NumPy's and CuPy's come to the host."""
    values = values if hasattr(values, "view") else HOST.put(values)
    return place_of(values).compact(values).view(dtype)


def restored(values: Any, metric: Metric) -> Any:
    """Held rows as a user would pass them."""
    if metric.form == "bits" and not metric.packed:
        return np.unpackbits(values, axis=1, count=metric.bits)
    return values if metric.word_bytes == 1 else _viewed_as(values, f"u{metric.word_bytes}")


def _sparse(values: Array) -> Any:
    held = values.dtype.kind in "biu" or values.itemsize in (4, 8)
    return scipy.sparse.csr_array(
        values.astype(values.dtype.newbyteorder("=") if held else float, copy=False)
    )


def _packed(values: Any, metric: Metric) -> Array | None:
    packed = np.empty((values.shape[0], -(-metric.bits // 8)), np.uint8)

    def pack(rows: slice) -> bool:
        block = values[rows].toarray() if is_sparse(values) else values[rows]
        if block.itemsize == 1:
            packed[rows] = np.packbits(block, axis=1)
            return bool(block.dtype.kind == "b" or block.view(np.uint8).max() <= 1)
        ones = block == 1
        packed[rows] = np.packbits(ones, axis=1)
        return bool(np.count_nonzero(ones) == np.count_nonzero(block != 0))

    return packed if all(HOST.map_blocks(pack, values.shape[0], 1 + metric.bits // 4)) else None


def gathered(values: Any, positions: Array) -> Any:
    """Those rows, for positions in NumPy."""
    if is_sparse(values) or is_dask(values):
        return values[positions]
    with (place := place_of(values)).active():
        return place.gather(values, place.put(positions))


def stored_width(values: Any) -> int:
    return int(1 + values.nnz // max(1, values.shape[0]) if is_sparse(values) else values.shape[1])
