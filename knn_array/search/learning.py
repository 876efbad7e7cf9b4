"""The variances or the covariance of the references, with the same bits on every machine."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core.distances import left_to_right
from ..core.factors import whitening
from ..core.metrics import resolve_metric
from ..core.validation import NAN_IN_ROWS, check_values, require_room
from ..devices.origins import computed
from ..devices.places import HOST, Array, is_sparse
from ..devices.threads import spans
from .pairwise import all_distances

# Sums are taken over this many rows at a time, so their order is fixed.
ROWS = 2048


def learnt_parameters(metric: Any, given: Mapping[str, Any] | None, rows: Any) -> Any:
    """`given`, unless it lacks what seuclidean or mahalanobis needs. Constants get no say."""
    if metric not in ("seuclidean", "mahalanobis") or given:
        return given
    if metric == "mahalanobis":
        require_room(HOST, 32 * rows.shape[1] ** 2, "The covariance of X", "use fewer columns")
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


def _blocks(rows: Any, origin: Array | float) -> Iterator[Array]:
    """Float64 on the host, less `origin`, with a row for each feature."""
    for part in spans(rows.shape[0], 32 * ROWS):
        loaded = rows[part, :]
        loaded = HOST.put(computed(loaded))
        for block in spans(loaded.shape[0], ROWS):
            require_room(
                HOST,
                32 * (block.stop - block.start) * rows.shape[1],
                "Learning the scales",
                "pass V, or fewer columns",
            )
            dense = loaded[block].toarray() if is_sparse(loaded) else loaded[block]
            check_values(dense, "X", 1e70, nan_remedy=NAN_IN_ROWS)
            yield np.array(dense.T, np.float64, order="C") - origin


def _products(vectors: Array) -> Array:
    metric = resolve_metric("inner_product", 2, None, vectors.shape[1])
    return -all_distances(vectors, vectors, metric, HOST)
