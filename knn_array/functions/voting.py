"""Votes among neighbours that the user has found."""

from typing import Any, NamedTuple

import numpy as np

from ..core import votes
from ..core.inputs import (
    as_numbers,
)
from ..core.labels import Classes, as_labels, encode
from ..core.validation import check_option
from ..devices.boundary import Boundary
from ..devices.origins import unwrap
from ..devices.places import Array
from ..engines import engine_of
from ..manual import documented
from .arguments import Queries


class Probabilities(NamedTuple):
    classes: Array
    probabilities: Array


def _ballots(
    labels: Any, distances: Any, weights: Any, temperature: float
) -> tuple[Queries, Classes, Array | None]:
    """The labels as codes, their classes, and their weights."""
    votes.check_weighting(weights, temperature)
    origin = unwrap(labels)[1]
    array = as_labels(labels, "labels", origin.place)
    if array.ndim not in (1, 2) or not array.shape[-1]:
        raise ValueError(
            f"labels has shape {array.shape}; pass (queries, k), or (k,) for one query."
        )
    place, xp = engine_of(origin.place).place, origin.place.xp
    classes, codes = encode(array, place)
    ballots = Queries(xp.reshape(codes, (-1, array.shape[-1])), origin, array.ndim == 1)
    if distances is None:
        if weights not in ("uniform", None):
            raise ValueError(f"weights={weights!r} needs the neighbours' distances; pass them too.")
        return ballots, classes, None
    distances = place.widen(place.put(as_numbers(distances, "distances")[0]))
    if distances.shape != array.shape:
        raise ValueError(
            f"distances has shape {distances.shape}; pass one for each label, {array.shape}."
        )
    if xp.any(xp.isnan(distances)) or (weights == "distance" and xp.any(distances < 0)):
        raise ValueError("distances contains NaN or negative values; pass real distances.")
    distances = xp.reshape(distances, ballots.values.shape)
    return ballots, classes, votes.neighbour_weights(place, distances, weights, temperature)


@documented()
def vote(
    labels: Any,
    distances: Any = None,
    *,
    weights: Any = "uniform",
    temperature: float = 1.0,
    tie_break: str = "smallest",
) -> Array:
    """Each query's winner among its neighbours' labels: shape (queries, k), nearest first.

    >>> ka.vote([[3, 8, 8]], [[0.1, 1, 1]], weights="distance")
    array([3])
    """
    check_option(tie_break, "tie_break", votes.TIE_BREAKS)
    with Boundary(unwrap(labels)[1].place):
        ballots, classes, weighed = _ballots(labels, distances, weights, temperature)
        winners = votes.winners(
            classes.place, ballots.values, weighed, max(1, len(classes)), tie_break
        )
        return ballots.give(classes.decode(winners))


@documented()
def vote_proba(
    labels: Any,
    distances: Any = None,
    *,
    weights: Any = "uniform",
    temperature: float = 1.0,
    classes: Any = None,
) -> Probabilities:
    """The classes, and each query's share of the votes for each.

    They are those in `labels`, sorted, unless `classes` lists them, so that batches can be stacked.

    >>> ka.vote_proba([[3, 8]], classes=[3, 5, 8])[1]
    array([[0.5, 0. , 0.5]])
    """
    with Boundary(unwrap(labels)[1].place):
        ballots, found, weighed = _ballots(labels, distances, weights, temperature)
        place, codes, listed = found.place, ballots.values, found.values
        if classes is not None:
            listed = as_labels(classes, "classes")
            columns = {label: column for column, label in enumerate(listed.ravel().tolist())}
            lacking = [label for label in found.values.tolist() if label not in columns]
            if lacking or listed.shape != (len(columns),):
                also = f", and lacks {lacking[:5]}" if lacking else ""
                raise ValueError(f"classes must list each label once{also}.")
            table = np.array([columns[label] for label in found.values.tolist()], np.int64)
            codes = place.gather(place.put(table), codes)
        shares = votes.shares(place, codes, weighed, len(listed))
        return Probabilities(ballots.origin.give(listed), ballots.give(shares))
