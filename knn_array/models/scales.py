"""What a metric learns from the references: their ranges, variances or covariance."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core.distances import left_to_right
from ..core.metrics import resolve_metric, whitening
from ..core.tables import TableCoding
from ..core.validation import NAN_IN_ROWS, check_values, require_memory
from ..devices.device import HOST, Array, is_sparse
from ..devices.origins import computed
from ..devices.threads import split
from ..search.pairwise import all_distances

# Sums are taken over this many rows at a time, so their order is fixed.
ROWS = 2048


def learns_scales(metric: Any, given: Any) -> bool:
    """Return whether a metric with these unchecked metric_params learns from the rows."""
    if metric == "gower":
        ranges: Any = given.get("ranges") if isinstance(given, Mapping) else None
        return hasattr(ranges, "items") or any(it is None for it in np.ravel(ranges))
    return metric in ("seuclidean", "mahalanobis") and not given


def with_learnt_scales(
    metric: Any, given: Mapping[str, Any] | None, rows: Any, coding: TableCoding | None = None
) -> Any:
    """Return the metric_params `given`, with whatever the metric learns from the rows.

    The result has the same bits on every machine. Under seuclidean and mahalanobis, a constant
    column gets no weight.
    """
    if metric == "gower" and isinstance(given or {}, Mapping):
        ranges: Any = (given or {}).get("ranges")
        if learns_scales(metric, given) and np.shape(ranges) in ((), rows.shape[1:]):
            ranges = np.where(np.equal(ranges, np.array(None)), _ranges(rows), ranges).tolist()
        if coding is not None and np.shape(ranges) == coding.is_categorical.shape:
            ranges = np.where(coding.is_categorical, 0.0, ranges)
        return {**(given or {}), "ranges": np.asarray(ranges)}
    if not learns_scales(metric, given):
        return given
    if not rows.shape[0]:
        raise ValueError(
            f"{metric} learns its scales from the first rows, and X has none; start from some "
            'rows, or pass metric_params={"V": ...}.'
        )
    if metric == "mahalanobis":
        require_memory(HOST, 32 * rows.shape[1] ** 2, "The covariance of X", "use fewer columns")
    count, first = rows.shape[0], next(_blocks(rows, 0.0))[:, :1].copy()
    # Measured from the first row, a constant column is exactly 0.
    mean = sum(left_to_right(HOST, block)[:, None] for block in _blocks(rows, first)) / count
    centred = (block - mean for block in _blocks(rows, first))
    if metric == "seuclidean":
        variances = sum(left_to_right(HOST, block * block) for block in centred) / max(1, count - 1)
        learnt = {"V": np.where(variances > 0, variances, np.inf)}
    else:
        covariance = sum(map(_products, centred)) / max(1, count - 1)
        variances, factor = np.diagonal(covariance), whitening(covariance, "The covariance of X")
        learnt = {"VI": _products(factor.T.copy())} if len(factor) else {}
    if not np.any(variances > 0):
        raise ValueError(
            f"{metric} learns its scales from X, whose rows are all equal (n_samples = {count}); "
            'fit on more rows, or pass metric_params={"V": ...}.'
        )
    return learnt


def _ranges(rows: Any) -> Array:
    """Return each column's largest value less its smallest. A column of gaps has a range of 0."""
    lowest = highest = np.full(rows.shape[1], np.nan)
    for part in split(rows.shape[0], HOST.block_elements() // rows.shape[1]):
        block = HOST.put(computed(rows[part, :]))
        block = HOST.widen(block.toarray() if is_sparse(block) else block)
        columns = np.ascontiguousarray(block.T)  # NumPy is slow to reduce across short rows.
        lowest = np.fmin(lowest, np.fmin.reduce(columns, axis=1))
        highest = np.fmax(highest, np.fmax.reduce(columns, axis=1))
    check_values(np.r_[lowest, highest], "X", 1e280, allow_nan=True)
    return np.nan_to_num(highest - lowest)


def _blocks(rows: Any, origin: Array | float) -> Iterator[Array]:
    """Yield blocks of the rows less `origin`, as host float64 with shape (features, rows)."""
    for part in split(rows.shape[0], 32 * ROWS):
        loaded = rows[part, :]
        loaded = HOST.put(computed(loaded))
        for block in split(loaded.shape[0], ROWS):
            require_memory(
                HOST,
                32 * (block.stop - block.start) * rows.shape[1],
                "Learning the scales",
                "pass V, or fewer columns",
            )
            dense = loaded[block].toarray() if is_sparse(loaded) else loaded[block]
            check_values(dense, "X", 1e70, nan_remedy=NAN_IN_ROWS)
            yield np.array(dense.T, np.float64, order="C") - origin


def _products(vectors: Array) -> Array:
    """Return every dot product between the rows of `vectors`, each added from left to right."""
    metric = resolve_metric("inner_product", 2, None, vectors.shape[1])
    return -all_distances(vectors, vectors, metric, HOST)
