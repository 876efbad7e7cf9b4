"""Votes among neighbours that the user has found."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..core import votes
from ..core.inputs import as_numbers
from ..core.labels import Classes, as_labels, encode
from ..core.validation import check_option
from ..devices.context import call_context
from ..devices.device import HOST, Array
from ..devices.origins import computed, unwrap
from ..docstrings import documented
from ..engines import engine_of
from ..models.model import Queries

ALL_INFINITE = (
    "No neighbour may vote for {query}: all its distances are infinite. Leave that query out, or "
    "let more rows pass its filter."
)


class Probabilities(NamedTuple):
    """The classes, and each query's share of the votes for each."""

    classes: Array
    probabilities: Array


class _Ballots(NamedTuple):
    """The votes of a call. Each array has shape (queries, k)."""

    codes: Queries  # The codes are the labels' positions among the classes.
    classes: Classes
    weights: Array | None = None  # None stands for equal weights.
    present: Array | None = None  # These entries are not padding. None stands for all.


def _ballots(labels: Any, distances: Any, weights: Any, temperature: float) -> _Ballots:
    votes.check_weighting(weights, temperature)
    origin = unwrap(labels)[1]
    array = as_labels(labels, "labels", origin.device)
    if array.ndim not in (1, 2) or not array.shape[-1]:
        raise ValueError(
            f"labels has shape {array.shape}; pass (queries, k), or (k,) for one query."
        )
    device = engine_of(origin.device).device
    xp = origin.device.xp
    classes, codes = encode(array, device)
    ballots = Queries(xp.reshape(codes, (-1, array.shape[-1])), origin, array.ndim == 1)
    if distances is None:
        if weights not in ("uniform", None):
            raise ValueError(f"weights={weights!r} needs the neighbours' distances; pass them too.")
        return _Ballots(ballots, classes)
    distances = device.widen(device.put(as_numbers(distances, "distances")[0]))
    if distances.shape != array.shape:
        raise ValueError(
            f"distances has shape {distances.shape}; pass one for each label, {array.shape}."
        )
    if xp.any(xp.isnan(distances)) or (weights == "distance" and xp.any(distances < 0)):
        raise ValueError("distances contains NaN or negative values; pass real distances.")
    distances = xp.reshape(distances, ballots.values.shape)
    present = xp.isfinite(distances)
    if xp.all(present):
        return _Ballots(
            ballots, classes, votes.neighbour_weights(device, distances, weights, temperature)
        )
    votes.require_all(device, xp.any(present, axis=1), ALL_INFINITE)
    weighed = votes.neighbour_weights(
        device, distances, weights, temperature, device.widen(present), present
    )
    return _Ballots(ballots, classes, votes.require_weight(device, weighed), present)


def _columns(ballots: _Ballots, listed: Array) -> Array:
    """Return each label's position among the `listed` classes. Padding may have any label."""
    device = ballots.classes.device
    labels = ballots.classes.values.tolist()
    codes = ballots.codes.values
    voted: Iterable[int] = range(len(labels))
    if ballots.present is not None:
        voted = np.unique(HOST.put(codes[ballots.present])).tolist()
    columns = {label: column for column, label in enumerate(listed.ravel().tolist())}
    lacking = [labels[code] for code in voted if labels[code] not in columns]
    if lacking or listed.shape != (len(columns),):
        also = f", and lacks {lacking[:5]}" if lacking else ""
        raise ValueError(f"classes must list each label once{also}.")
    table = np.array([columns.get(label, 0) for label in labels], np.int64)
    return device.gather(device.put(table), codes)


@documented()
def vote(
    labels: Any,
    distances: Any = None,
    *,
    weights: Any = "uniform",
    temperature: float = 1.0,
    tie_break: str = "smallest",
) -> Array:
    """Return each query's winning label. `labels` has shape (queries, k), nearest first.

    A neighbour at an infinite distance, such as the padding of a filtered search, does not vote.

    >>> ka.vote([[3, 8, 8]], [[0.1, 1, 1]], weights="distance")
    array([3])
    """
    check_option(tie_break, "tie_break", votes.TIE_BREAKS)
    labels = computed(labels)
    with call_context(unwrap(labels)[1].device):
        ballots, classes, weighed, _ = _ballots(labels, distances, weights, temperature)
        winners = votes.winners(
            classes.device, ballots.values, weighed, max(1, len(classes)), tie_break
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
    """Return the classes, and each query's share of the votes for each.

    They are those in `labels`, sorted, unless `classes` lists them, so that batches can be stacked.
    A neighbour at an infinite distance does not vote.

    >>> ka.vote_proba([[3, 8]], classes=[3, 5, 8])[1]
    array([[0.5, 0. , 0.5]])
    """
    labels = computed(labels)
    with call_context(unwrap(labels)[1].device):
        ballots = _ballots(labels, distances, weights, temperature)
        codes = ballots.codes.values
        listed = ballots.classes.values
        if classes is not None:
            listed = as_labels(classes, "classes")
            codes = _columns(ballots, listed)
        shares = votes.shares(ballots.classes.device, codes, ballots.weights, len(listed))
        return Probabilities(ballots.codes.origin.give(listed), ballots.codes.give(shares))
