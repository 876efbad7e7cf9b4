"""Neighbours as SciPy graphs, which may be made symmetric."""

from typing import Any

import numpy as np
import scipy.sparse
import sklearn

from ..core.validation import check_option
from ..devices.device import HOST, Array, is_sparse
from ..devices.origins import computed, on_host
from ..models.model import Model, Queries
from ..search.results import Ragged

MODES = "connectivity", "distance"
SYMMETRIES = None, "mutual", "either"


def check_graph(mode: Any, symmetric: Any, model: Model, queries: Queries) -> None:
    """Refuse a `mode` or a `symmetric` that is not valid for these queries."""
    check_option(mode, "mode", MODES)
    check_option(symmetric, "symmetric", SYMMETRIES)
    if symmetric and queries.values is not None and not _are_equal(queries.values, model.rows()):
        raise ValueError(
            f"symmetric={symmetric!r} joins the fitted rows to each other, and these queries are "
            "other rows; pass the fitted rows or no X, or leave symmetric out."
        )


def _are_equal(first: Any, second: Any) -> bool:
    """Return whether two matrices of any kind hold the same values, with NaN equal to NaN."""
    if first is second or first.shape != second.shape:
        return first is second
    both = [HOST.put(on_host(computed(it))) for it in (first, second)]
    if any(map(is_sparse, both)):
        both = [scipy.sparse.csr_array(it, dtype=np.float64) for it in both]
        return bool((both[0] != both[1]).nnz == np.count_nonzero(np.isnan(both[0].data)))
    return np.array_equal(both[0], both[1], equal_nan=True)


def to_graph(found: Ragged, mode: str, symmetric: str | None, model: Model) -> Any:
    """Return NumPy neighbours as a CSR graph. A neighbour at distance 0 is an explicit zero."""
    row_ids = model.row_ids
    if symmetric:
        found = _symmetrised(found, symmetric, row_ids.numbers)
    data = found.distances if mode == "distance" else np.ones(len(found.indices))
    wants_arrays = sklearn.get_config().get("sparse_interface") == "sparray"
    kind = scipy.sparse.csr_array if wants_arrays else scipy.sparse.csr_matrix
    pointers = np.cumulative_sum(found.counts, include_initial=True)
    return kind((data, found.indices, pointers), shape=(len(found.counts), row_ids.end))


def _symmetrised(found: Ragged, symmetric: str, numbers: Array) -> Ragged:
    """Return the edges that both ends have, or that either has, of the rows with these numbers.

    Each row's edges stay in order of distance, and then of index. Where the two directions have
    different distances, as precomputed ones may, both get the larger.
    """
    count = len(numbers)
    columns = found.indices
    if count and numbers[-1] >= count:
        columns = numbers.searchsorted(columns)
    # SciPy would drop a distance of 0, so an edge holds its distance's rank, counted from 1.
    lengths, ranks = np.unique_inverse(found.distances)
    pointers = np.cumulative_sum(found.counts, include_initial=True)
    forward = scipy.sparse.csr_array((ranks + 1, columns, pointers), (count, count))
    edges = forward.maximum(forward.T)
    if symmetric == "mutual":
        edges = edges.multiply(forward.minimum(forward.T) > 0)
    counts = np.diff(edges.indptr)
    # Sorting the entries of each row by one key orders them by rank, and then by column.
    keys = (edges.data - 1) * count + edges.indices
    ordered = scipy.sparse.csr_array((edges.data, keys, edges.indptr), (count, 2**62))
    ordered.sort_indices()
    return Ragged(counts, lengths[ordered.data - 1], numbers[ordered.indices % max(1, count)])
