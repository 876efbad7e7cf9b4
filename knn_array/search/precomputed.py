"""Search where the user has measured the distances, as a dense matrix or a sparse graph."""

import copy
from typing import Any

import numpy as np

from ..core.filters import Filter, filter_with_keys, keys_with_mask
from ..core.metrics import Metric
from ..core.selection import ABSENT, Neighbors, keep_marked, sort_neighbors, to_rectangle
from ..core.validation import check_values
from ..devices.context import FlagCheck, all_true
from ..devices.device import HOST, Array, Device, Devices, device_of, is_sparse
from ..devices.threads import CALL, thread_count
from .direct import CACHED_TILE, hide_refused, pad_hidden, select_neighbors
from .exclusion import without_excluded
from .index import Batching, DrawQueries, Index
from .ingest import MappedFile, ingest
from .params import RADIUS_ENTRY_BYTES, SearchParams


class Precomputed(Index):
    """The distances between the fitted rows. A query is a row of distances to each of them."""

    def __init__(self, matrix: Any, metric: Metric, device: Device, *, copy: bool) -> None:
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(
                f"A precomputed matrix must be square, but has shape {matrix.shape}; "
                "pass the distances between the training rows."
            )
        self.metric = metric
        self.device = device
        self.devices = (device,)
        self.count, self.width = matrix.shape
        self.matrix = ingest(device, matrix, self.check_queries, copy=copy)
        self.file = MappedFile(self.matrix)
        # During one call, these are the rows' filter keys, and the most distances in a query.
        self.keys: Array | None = None
        self.longest_query = self.width

    def restrict(self, queries: Any, params: SearchParams, keep: bool = True) -> Precomputed:
        self.file.check()
        view = copy.copy(self)
        if params.filter is not None or params.mask is not None:
            view.keys = keys_with_mask(params.filter and params.filter.keys, params.mask)
        queries = self.matrix if queries is None else queries
        if is_sparse(queries):
            view.longest_query = max(1, int(np.diff(queries.indptr).max()))
        return view

    def prepare(self, draw: DrawQueries, params: SearchParams, query_bytes: int) -> Batching:
        threads = thread_count() if self.device.is_host else 1
        size = CALL.memory // threads // (query_bytes + RADIUS_ENTRY_BYTES * self.longest_query)
        cached = self.device.block_elements(CACHED_TILE) // self.longest_query
        return Batching(max(1, min(size, cached)), threads)

    def search(self, queries: Any, params: SearchParams) -> Neighbors:
        device = self.device
        filter = None if self.keys is None else filter_with_keys(params.filter, self.keys)
        if is_sparse(queries):
            return Neighbors(*map(device.put, self._search_graph(queries, params, filter)))
        distances = device.widen(queries)
        if filter is None:
            return select_neighbors(device, distances, params)
        distances = hide_refused(device, distances, filter.on(device).passes(slice(None)))
        return pad_hidden(device, select_neighbors(device, distances, params))

    def _search_graph(self, graph: Any, params: SearchParams, filter: Filter | None) -> Neighbors:
        found = to_rectangle(HOST, np.diff(graph.indptr), graph.data, graph.indices)
        if filter is not None:
            present = found.indices != ABSENT
            passes = filter.passes(found.indices * present)
            found = keep_marked(HOST, *found, present & passes)
        if params.excluded is not None:
            found = without_excluded(HOST, found, params.excluded)
        present = found.indices != ABSENT
        edge = params.radius if params.radii is None else HOST.put(params.radii)
        if params.k is None:
            within = keep_marked(HOST, *found, present & (found.distances <= edge))
            return sort_neighbors(HOST, *within, self.count)
        # With a radius, a row of the graph is taken to hold every neighbour within it.
        fewest = int(np.count_nonzero(present, axis=1).min())
        if fewest < (k := params.k - params.spare) and not params.has_radius:
            raise ValueError(
                f"{k} neighbors per sample are required, but a row of the graph has "
                f"{fewest} that may be found; build it with more neighbours, or lower n_neighbors."
            )
        return sort_neighbors(HOST, *found, params.k)

    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        return "precomputed distances: the nearest are selected from those given."

    def check_queries(self, queries: Any, check_flags: FlagCheck = all_true) -> None:
        distances = queries.data if is_sparse(queries) else queries
        device = device_of(distances)
        check_values(distances, "The distance matrix", np.inf)
        if device.xp.any(device.widen(distances) < 0):
            raise ValueError("Negative values in data passed as distances; they must be 0 or more.")

    def convert_queries(self, queries: Any, are_stored_rows: bool) -> Any:
        return queries

    def stored_arrays(self) -> list[Any]:
        return [self.matrix]

    def rows(self) -> Any:
        self.file.check()
        return self.matrix

    def moved(self, devices: Devices) -> Precomputed:
        return Precomputed(self.rows(), self.metric, devices[0], copy=False)
