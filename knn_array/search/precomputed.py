"""Search where the user has measured the distances: a dense matrix, or a sparse graph."""

from typing import Any

import numpy as np

from ..core.filters import masked
from ..core.maps import MappedFile
from ..core.metrics import Metric
from ..core.selection import ABSENT, Neighbors, kept, ordered, rectangle
from ..core.validation import check_values
from ..devices.hoping import Test, holds
from ..devices.places import HOST, Array, Place, is_sparse, place_of
from ..devices.threads import CALL, thread_count
from .direct import CACHED_TILE, hidden, select, shown
from .intake import taken
from .request import VOTED_ENTRY_BYTES, Settings, Want
from .searcher import Schedule, Searcher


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
        self.file = MappedFile(self.matrix)

    @property
    def values(self) -> Any:
        self.file.check()
        return self.matrix

    def check(self, block: Any, test: Test = holds) -> None:
        distances = block.data if is_sparse(block) else block
        place = place_of(distances)
        check_values(distances, "The distance matrix", np.inf)
        if place.xp.any(place.widen(distances) < 0):
            raise ValueError("Negative values in data passed as distances; they must be 0 or more.")

    def moved(self, place: Place) -> Precomputed:
        return Precomputed(self.values, self.metric, place, copy=False)

    def explain(self, queries: Any, want: Want, settings: Settings) -> str:
        return "precomputed distances: the nearest are selected from those given."

    def schedule(self, queries: Any, want: Want, settings: Settings, row_bytes: int) -> Schedule:
        self.file.check()
        place, sparse = self.place, is_sparse(queries)
        length = max(1, int(np.diff(queries.indptr).max())) if sparse else self.width
        threads = thread_count() if place.is_host else 1
        size = CALL.memory // threads // (row_bytes + VOTED_ENTRY_BYTES * length)
        size = max(1, min(size, place.block_elements(CACHED_TILE) // length))
        return Schedule(size, place.is_host, self._from_graph if sparse else self._from_matrix)

    def _from_matrix(self, block: Array, want: Want) -> Neighbors:
        filter = want.filter if want.among is None else masked(want.filter, want.among)
        if filter is None:
            return select(self.place, self.place.widen(block), want)
        filter = filter.on(self.place)
        return shown(
            self.place,
            select(
                self.place, hidden(self.place, self.place.widen(block), filter, filter.keys), want
            ),
        )

    def _from_graph(self, graph: Any, want: Want) -> Neighbors:
        found = rectangle(HOST, np.diff(graph.indptr), graph.data, graph.indices)
        if filter := want.filter if want.among is None else masked(want.filter, want.among):
            present = found.indices != ABSENT
            found = kept(
                HOST, *found, present & filter.passes(filter.keys[found.indices * present])
            )
        if want.k is None:
            within = (
                found.distances <= (want.radius if want.has_one_radius else HOST.put(want.radius))
            ) & (found.indices != ABSENT)
            found = ordered(HOST, *kept(HOST, *found, within), self.count)
        else:
            fewest = int(np.count_nonzero(found.indices != ABSENT, axis=1).min())
            if fewest < want.k:
                raise ValueError(
                    f"{want.k} neighbors per sample are required, but a row of the graph has "
                    f"{fewest} that may be found; build it with more neighbours, or lower "
                    "n_neighbors."
                )
            found = ordered(HOST, *found, want.k)
        return Neighbors(*map(self.place.put, found))
