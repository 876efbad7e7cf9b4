"""From a batch of neighbours to predictions. A Voting is small, so Dask sends it with each task."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..core import votes
from ..core.labels import Classes
from ..core.selection import ABSENT, Neighbors
from ..devices.places import HOST, Array, Place, place_of
from .targets import Targets


class _Ballot(NamedTuple):
    values: Array  # the neighbours' codes or numbers
    weights: Array | None
    lonely: Array | None  # queries with no neighbour in their radius, if there are any


class Voting(NamedTuple):
    weights: Any
    temperature: float
    ragged: bool
    tie_break: str = "smallest"
    outlier_labels: list[Any] | None = None

    def _ballots(self, place: Place, targets: Targets, found: Neighbors) -> list[_Ballot]:
        xp, placed, (distances, ids) = place.xp, targets.on(place), found
        if self.ragged:
            present = ids != ABSENT
            ids = xp.where(present, ids, 0)
        ballots = []
        for column, row_weights in zip(placed.columns, placed.weights, strict=True):
            counted = None if row_weights is None else place.gather(row_weights, ids)
            if self.ragged:
                counted = xp.astype(present, xp.float64) * (1.0 if counted is None else counted)
            if self.ragged and callable(self.weights):
                weights = self._row_by_row(place, distances, present) * counted
            else:
                weights = votes.neighbour_weights(
                    place, distances, self.weights, self.temperature, counted
                )
            lonely = ~xp.any(counted > 0.0, axis=1) if self.ragged and counted is not None else None
            if lonely is not None and xp.any(lonely):
                weights = xp.where(lonely[:, None], 1.0, weights)  # their result is overruled
            else:
                lonely = None
            ballots.append(_Ballot(place.gather(column, ids), weights, lonely))
        return ballots

    def _row_by_row(self, place: Place, distances: Array, present: Array) -> Array:
        """A user's function sees each query's own distances, and no padding."""
        weights = place.full(distances.shape, 0.0)
        for row, count in enumerate(HOST.put(place.xp.count_nonzero(present, axis=1)).tolist()):
            if count:
                cells = slice(row, row + 1), slice(0, count)
                weights[cells] = votes.neighbour_weights(place, distances[cells], self.weights, 1.0)
        return weights

    def _outlier_label(self, output: int) -> Any:
        if self.outlier_labels is None:
            raise ValueError(
                "No neighbors found within the radius of some queries; raise radius, or set "
                'outlier_label to a class or "most_frequent".'
            )
        return self.outlier_labels[output]

    def labels(self, targets: Targets, found: Neighbors) -> tuple[Array]:
        place, outputs = place_of(found.indices), []
        for output, (codes, weights, lonely) in enumerate(self._ballots(place, targets, found)):
            classes = targets.on(place).classes[output]
            winners = votes.winners(place, codes, weights, len(classes), self.tie_break)
            if lonely is not None or self.outlier_labels is not None:
                extra = np.array([self._outlier_label(output)])
                extra = extra if extra.dtype.kind == "U" else extra.astype(classes.values.dtype)
                if lonely is not None:
                    winners = place.xp.where(lonely, len(classes), winners)
                classes = Classes.of(np.concatenate([classes.values, extra]), place)
            outputs.append(classes.decode(winners))
        return (outputs[0] if targets.flat else place_of(outputs[0]).xp.stack(outputs, axis=1),)

    def probabilities(self, targets: Targets, found: Neighbors) -> tuple[Array, ...]:
        place, outputs = place_of(found.indices), []
        for output, (codes, weights, lonely) in enumerate(self._ballots(place, targets, found)):
            classes = targets.on(place).classes[output]
            shares = votes.shares(place, codes, weights, len(classes))
            if lonely is not None:
                fixed = (classes.values == self._outlier_label(output)).astype(np.float64)
                shares = place.xp.where(lonely[:, None], place.put(fixed), shares)
            outputs.append(shares)
        return tuple(outputs)

    def averages(self, targets: Targets, found: Neighbors) -> tuple[Array]:
        place, outputs = place_of(found.indices), []
        for values, weights, lonely in self._ballots(place, targets, found):
            means = votes.average(place, values, weights)
            outputs.append(means if lonely is None else place.xp.where(lonely, place.xp.nan, means))
        return (outputs[0] if targets.flat else place.xp.stack(outputs, axis=1),)
