"""Search where the user has measured the distances: a dense matrix, or a sparse graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.metrics import Metric
from ..core.selection import ABSENT, Neighbors, kept, ordered, rectangle
from ..core.validation import check_values, is_sparse, taken
from ..devices.places import HOST, Place, place_of
from ..devices.threads import CALL
from .batches import Schedule, Searcher
from .direct import HOST_TILE, select
from .request import ENTRY_BYTES, Settings, Want


class Precomputed(Searcher):
    def __init__(self, matrix: Any, metric: Metric, place: Place, *, copy: bool) -> None:
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(
                f"A precomputed matrix must be square, but has shape {matrix.shape}; "
                "pass the distances between the training rows."
            )
        self.metric, self.place, (self.count, self.width) = metric, place, matrix.shape
        if is_sparse(matrix):
            self.check(matrix)
            self.matrix = matrix.copy() if copy else matrix
        else:
            self.matrix = taken(place, matrix, self.check, copy=copy)

    @property
    def values(self) -> Any:
        return self.matrix

    def check(self, block: Any) -> None:
        distances = block.data if is_sparse(block) else block
        place = place_of(distances)
        check_values(distances, "The distance matrix", np.inf)
        if place.xp.any(place.widen(distances) < 0):
            raise ValueError("Negative values in data passed as distances; they must be 0 or more.")

    def load(self, queries: Any, rows: slice) -> Any:
        if not is_sparse(queries):
            return super().load(queries, rows)
        self.check(queries[rows])
        return queries[rows]

    def schedule(self, queries: Any, want: Want, settings: Settings, row_bytes: int) -> Schedule:
        place, sparse = self.place, is_sparse(queries)
        length = max(1, int(np.diff(queries.indptr).max())) if sparse else self.width
        size = CALL.memory // (row_bytes + ENTRY_BYTES * length)
        size = max(1, min(size, HOST_TILE // length) if place.is_host else size)
        if sparse:
            return Schedule(size, place.is_host, lambda graph: self._from_graph(graph, want))
        return Schedule(size, place.is_host, lambda block: select(place, place.widen(block), want))

    def _from_graph(self, graph: Any, want: Want) -> Neighbors:
        found = rectangle(HOST, np.diff(graph.indptr), graph.data, graph.indices)
        if want.k is None:
            within = (found.distances <= want.radius) & (found.indices != ABSENT)
            found = ordered(HOST, *kept(HOST, *found, within), self.count)
        else:
            fewest = int(np.diff(graph.indptr).min())
            if fewest < want.k:
                raise ValueError(
                    f"{want.k} neighbors per sample are required, but a row of the graph has "
                    f"{fewest}; build it with more neighbours, or lower n_neighbors."
                )
            found = ordered(HOST, *found, want.k)
        return Neighbors(*map(self.place.put, found))
