"""From a batch of neighbours to predictions. A Voting is small, so Dask sends it with each task."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core import votes
from ..core.labels import Classes
from ..core.selection import ABSENT, Neighbors
from ..devices.places import Array, Place, place_of
from .targets import Placed, Targets

NONE_WITHIN = (
    "No neighbors found within the radius of {query}; raise radius, or set outlier_label to a "
    'class or "most_frequent".'
)


class _Ballot(NamedTuple):
    codes: Array
    weights: Array | None
    unheard: Array | None  # marks the queries with no neighbour, if there are any


class Voting(NamedTuple):
    """With `ragged`, a query may have fewer neighbours than its row has room for."""

    weights: Any
    temperature: float
    ragged: bool
    if_unheard: str  # the error for a query with no neighbour
    may_be_infinite: bool  # whether a row, and not just padding, can be infinitely far
    tie_break: str = "smallest"
    outlier_labels: list[Any] | None = None

    def _counted(self, placed: Placed, ids: Array) -> tuple[Array, Array | None]:
        """Ids that can be read, and their rows' weights, which are 0 for padding."""
        if not self.ragged:
            return ids, placed.row_weights(ids)
        xp, present = placed.place.xp, ids != ABSENT
        ids = xp.where(present, ids, 0)
        weights = placed.row_weights(ids)
        return ids, xp.astype(present, xp.float64) * (1.0 if weights is None else weights)

    def _weigh(
        self, place: Place, found: Neighbors, counted: Array | None
    ) -> tuple[Array | None, Array | None]:
        xp = place.xp
        if self.may_be_infinite:
            counted = votes.without_infinitely_far(place, found.distances, counted)
        present = found.indices != ABSENT if self.ragged else None
        weights: Array = votes.neighbour_weights(
            place, found.distances, self.weights, self.temperature, counted, present
        )
        if (
            self.ragged
            and counted is not None
            and xp.any(unheard := ~xp.any(counted > 0.0, axis=1))
        ):
            weights = xp.where(unheard[:, None], 1.0, weights)  # their result is overruled
            return votes.require_weight(place, weights), unheard
        return weights if counted is None else votes.require_weight(place, weights), None

    def _ballots(self, placed: Placed, found: Neighbors) -> Iterator[_Ballot]:
        """One output at a time, so that memory does not grow with their number."""
        place, (ids, counted) = placed.place, self._counted(placed, found.indices)
        weighed = None if placed.class_weights else self._weigh(place, found, counted)
        for output in range(len(placed.classes)):
            codes = placed.values(output, ids)
            if placed.class_weights:
                by_class = place.gather(placed.class_weights[output], codes)
                weighed = self._weigh(
                    place, found, by_class if counted is None else by_class * counted
                )
            assert weighed is not None
            if weighed[1] is not None and self.outlier_labels is None:
                votes.require_all(place, ~weighed[1], self.if_unheard)
            yield _Ballot(codes, *weighed)

    def labels(self, targets: Targets, found: Neighbors) -> tuple[Array]:
        place, outputs = place_of(found.indices), []
        placed = targets.on(place)
        for output, (codes, weights, unheard) in enumerate(self._ballots(placed, found)):
            classes = placed.classes[output]
            winners = votes.winners(place, codes, weights, len(classes), self.tie_break)
            if self.outlier_labels is not None:
                extra = np.array([self.outlier_labels[output]])
                extra = extra if extra.dtype.kind == "U" else extra.astype(classes.values.dtype)
                if unheard is not None:
                    winners = place.xp.where(unheard, len(classes), winners)
                classes = Classes.of(np.concatenate([classes.values, extra]), place)
            outputs.append(classes.decode(winners))
        return (outputs[0] if targets.flat else place_of(outputs[0]).xp.stack(outputs, axis=1),)

    def probabilities(self, targets: Targets, found: Neighbors) -> tuple[Array, ...]:
        place, outputs = place_of(found.indices), []
        placed = targets.on(place)
        for output, (codes, weights, unheard) in enumerate(self._ballots(placed, found)):
            classes = placed.classes[output]
            shares = votes.shares(place, codes, weights, len(classes))
            if unheard is not None and self.outlier_labels is not None:
                fixed = (classes.values == self.outlier_labels[output]).astype(np.float64)
                shares = place.xp.where(unheard[:, None], place.put(fixed), shares)
            outputs.append(shares)
        return tuple(outputs)

    def averages(self, targets: Targets, found: Neighbors) -> tuple[Array]:
        place, k = place_of(found.indices), found.indices.shape[1]
        placed = targets.on(place)
        ids, counted = self._counted(placed, found.indices)
        weights, unheard = self._weigh(place, found, counted)
        if 8 * targets.outputs > max(k, 8):  # the same sums either way; one loop is the shorter
            means = place.empty((ids.shape[0], targets.outputs))

            def fill(rows: slice) -> None:
                own = None if weights is None else weights[rows, :]
                means[rows, :] = votes.average_rows(
                    place, lambda j: placed.rows(ids[rows, j]), k, own
                )

            place.map_blocks(fill, ids.shape[0], 4 * targets.outputs)
        else:
            columns = (placed.values(output, ids) for output in range(targets.outputs))
            means = place.xp.stack([votes.average(place, c, weights) for c in columns], axis=1)
        if unheard is not None:
            if self.if_unheard != NONE_WITHIN:
                votes.require_all(place, ~unheard, self.if_unheard)
            means = place.xp.where(unheard[:, None], place.xp.nan, means)
        return (means[:, 0] if targets.flat else means,)
