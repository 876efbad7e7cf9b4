"""Fill missing values from their donors, which are the nearest rows that have the feature."""

from typing import Any

import numpy as np

from ..core import votes
from ..core.selection import Neighbors, smallest
from ..devices.context import Settings
from ..devices.device import HOST, Array
from ..devices.origins import FROM_HOST
from ..devices.threads import CALL, parallel_map, split, split_evenly, thread_count
from ..search.batching import allows_threads
from ..search.pairwise import all_distances
from ..search.params import SearchParams
from .model import Model, Queries

# One search finds this many times the neighbours that a column is likely to need.
OVERSAMPLING = 1.5
# It also finds this many more.
SPARE = 6
# It is for the columns that at least this share of the rows have.
COMMON_SHARE = 0.25
# Each neighbour that it finds takes this many working bytes.
NEIGHBOUR_BYTES = 96
# This many queries show whether that search finds enough donors to be worth making.
PILOT_QUERIES = 64
# One distance of a matrix takes this many working bytes, with those that are selected from.
DISTANCE_BYTES = 32
# With fewer distances than this, threads would spend their time waiting for each other.
WORTH_THREADS = 1 << 18


class DonorSearch:
    """Imputes from a model's rows, by the mean of `k` donors. `means` serve where none is near.

    One search for the nearest rows serves the columns that many of them have. For the others, a
    query's distances to all the rows are measured once, and each column selects from its donors.
    """

    def __init__(
        self, model: Model, settings: Settings, k: int, weights: Any, means: Array, counts: Array
    ) -> None:
        self.model = model
        self.settings = settings
        self.k = k
        self.weights = weights
        self.means = means
        self.counts = counts  # So many rows have each column.
        self.fitted = HOST.put(model.rows())

    def fill(self, values: Array, wanted: Array) -> None:
        """Fill in the cells of `values` that are marked as `wanted`. The marks are used up."""
        receivers = np.flatnonzero(wanted.any(axis=1))
        if not len(receivers):
            return
        total = len(self.fitted)
        shares = np.where(wanted.any(axis=0), self.counts / total, 1.0)
        lowest = max(COMMON_SHARE, shares.min())
        k = min(total, int(OVERSAMPLING * self.k / lowest) + SPARE)
        size = CALL.memory // 2 // (NEIGHBOUR_BYTES * k + 16 * values.shape[1])

        def fill_rows(rows: Array, searches: bool) -> float:
            """Fill these rows, and return the share that needed every distance."""
            queries = values[rows]
            if searches:
                near = np.flatnonzero(~wanted[rows][:, shares < COMMON_SHARE].any(axis=1))
                self._from_nearest(values, wanted, rows[near], queries[near], k)
            left = np.flatnonzero(wanted[rows].any(axis=1))
            self._from_all(values, wanted, rows[left], queries[left])
            return len(left) / len(rows)

        pilots = len(receivers) if len(receivers) <= 8 * PILOT_QUERIES else PILOT_QUERIES
        is_pilot = np.arange(len(receivers)) % -(-len(receivers) // min(size + 1, pilots)) == 0
        searches = fill_rows(receivers[is_pilot], searches=True) < 1 / 2
        others = receivers[~is_pilot]
        for part in split(len(others), size):
            fill_rows(others[part], searches)

    def _from_nearest(
        self, values: Array, wanted: Array, rows: Array, queries: Array, k: int
    ) -> None:
        """Fill the cells of these rows that have enough donors among their k nearest."""
        params = SearchParams(k, self.settings)
        distances, ids = self.model.nearest(Queries(queries, FROM_HOST), params, None)
        for column in np.flatnonzero(wanted[rows].any(axis=0)).tolist():
            own = np.flatnonzero(wanted[rows, column])
            has = ~np.isnan(self.fitted[ids[own], column])
            is_enough = np.count_nonzero(has, axis=1) >= self.k
            own = own[is_enough]
            first = np.argsort(~has[is_enough], axis=1, stable=True)[:, : self.k]
            found = Neighbors(HOST.pick(distances[own], first), HOST.pick(ids[own], first))
            values[rows[own], column] = self._mean_of(found, column)
            wanted[rows[own], column] = False

    def _from_all(self, values: Array, wanted: Array, rows: Array, queries: Array) -> None:
        """Fill the cells of these rows from their distances to every fitted row."""
        index = self.model.index
        # Columns that the same rows have, and the same queries lack, share one selection.
        groups: dict[tuple[bytes, bytes], list[int]] = {}
        for column in np.flatnonzero(wanted[rows].any(axis=0)).tolist():
            marks = np.isnan(self.fitted[:, column]), wanted[rows, column]
            groups.setdefault(tuple(np.packbits(it).tobytes() for it in marks), []).append(column)  # type: ignore[arg-type]
        references = index.rows() if groups else None

        def fill_part(part: slice) -> None:
            matrix = HOST.put(all_distances(queries[part], references, index.metric, index.device))
            for columns in groups.values():
                own = np.flatnonzero(wanted[rows[part], columns[0]])
                if not len(own):
                    continue
                donors = np.flatnonzero(~np.isnan(self.fitted[:, columns[0]]))
                distances = matrix.take(donors, axis=1)[own]
                nearest = smallest(HOST, distances, min(self.k, len(donors)))
                found = Neighbors(nearest.distances, donors[nearest.indices])
                for column in columns:
                    values[rows[part][own], column] = self._mean_of(found, column)

        is_long = len(rows) * len(self.fitted) >= WORTH_THREADS
        threads = thread_count() if is_long and allows_threads(index.metric, index.device) else 1
        size = CALL.memory // 2 // threads // (DISTANCE_BYTES * len(self.fitted))
        parts = split_evenly(len(rows), max(1, min(size, -(-len(rows) // threads))))
        if threads > 1:
            parallel_map(fill_part, parts)
        else:
            for part in parts:
                fill_part(part)

    def _mean_of(self, donors: Neighbors, column: int) -> Array:
        """Return each query's value in a column: its donors' mean, or their vote."""
        counted = np.isfinite(donors.distances)
        means = np.full(len(counted), self.means[column])
        heard = counted.any(axis=1)  # A row with no feature in common has no vote.
        if heard.any():
            weights = votes.neighbour_weights(
                HOST, donors.distances[heard], self.weights, 1.0, counted[heard] * 1.0
            )
            known = self.fitted[donors.indices[heard], column].astype(np.float64)
            coding = self.model.coding
            if coding is not None and coding.columns[column].kind == "categories":
                codes = known.astype(np.int64)
                count = len(coding.columns[column].codes)
                means[heard] = votes.winners(HOST, codes, weights, count, "smallest")
            else:
                means[heard] = votes.average(HOST, known, weights)
        return means
