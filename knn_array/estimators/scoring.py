"""Score every candidate on one fold, from one search."""

import copy
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from copy import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing

from ..core.conditions import different
from ..core.selection import Neighbors
from ..devices.boundary import Boundary
from ..devices.origins import unwrap
from ..devices.places import Array
from ..devices.threads import CALL, MIB, spans
from .classifiers import correct
from .fitted import Call
from .searches import to_host
from .supervised import vote_bytes
from .targets import Targets

type Candidate = dict[str, Any]


def rows_of(data: Any, rows: Array) -> Any:
    array, origin = unwrap(data)
    if origin.place.is_host and origin.wrap is None:
        return None if data is None else _safe_indexing(data, rows)
    with Boundary(origin.place):
        return origin.place.gather(array, origin.place.put(rows))


class Predictions:
    """Every candidate's predictions for one set of queries.

    One search, at the largest k, serves as many candidates as the working memory holds.
    """

    def __init__(self, model: Any, candidates: Sequence[Candidate], call: Call) -> None:
        self.call, self.twins = call, [copy.copy(model) for _ in candidates]
        for twin, candidate in zip(self.twins, candidates, strict=True):
            vars(twin).update(candidate)
        self.known: dict[str, dict[int, Any]] = {}

    def get(self, method: str, position: int) -> Any:
        if position not in self.known.get(method, {}):
            self.known[method] = {}  # freed before the next are made
            self.known[method] = dict(enumerate(self._from(method, position), position))
        return self.known[method][position]

    def _from(self, method: str, position: int) -> list[Any]:
        call, first = self.call, self.twins[position]._prediction(self.call, method)
        with call.boundary():
            half = CALL.memory // 2
        twins = self.twins[
            position : position + max(1, half // max(1, call.size * first.result_bytes))
        ]
        steps = [twin._prediction(call, method) for twin in twins]

        def reduce(targets: Targets, found: Neighbors) -> tuple[Array, ...]:
            nearest = (Neighbors(*(array[:, : step.want.k] for array in found)) for step in steps)
            return tuple(
                a for s, n in zip(steps, nearest, strict=True) for a in s.reduce(targets, n)
            )

        want = first.want._replace(k=max(step.want.k for step in steps))
        row_bytes = vote_bytes(want, first.result_bytes) + len(steps) * first.result_bytes
        halved = call._replace(settings=replace(call.settings, working_memory=half / MIB))
        results = to_host(*halved.answer(want, reduce, row_bytes))
        each = len(results) // len(steps)
        return [results[s] if first.is_list else results[s][0] for s in spans(len(results), each)]

    def estimator(self, position: int, queries: Any, rows: slice | Array = slice(None)) -> Any:
        """A candidate for a scorer, which answers for `queries` from those rows' predictions."""
        twin, replaying = self.twins[position], copy.copy(self.twins[position])

        def replay(method: str) -> Callable[[Any], Any]:
            @functools.wraps(getattr(twin, method))
            def answer(X: Any, where: Any = None) -> Any:
                if X is not queries or where is not None:
                    return getattr(twin, method)(X, where=where)
                known = self.get(method, position)
                return [part[rows] for part in known] if isinstance(known, list) else known[rows]

            return answer

        methods = (name for name in ("predict", "predict_proba") if hasattr(twin, name))
        vars(replaying).update({method: replay(method) for method in methods})
        return replaying


def top_accuracy(
    count: int, model: Any, X: Any, y: Array, sample_weight: Array | None = None
) -> float:
    """The share of rows whose label has a vote, and is among the `count` with the most."""
    shares, own = to_host(model.predict_proba(X))[0], np.asarray(y)[:, None] == model.classes_
    ranks = np.argsort(np.argsort(-shares, axis=1, stable=True), axis=1)
    return float(
        np.average((own & (ranks < count) & (shares > 0)).any(axis=1), weights=sample_weight)
    )


def _scorer(model: Any, scoring: Any) -> Any:
    if scoring is None or (scoring == "accuracy" and is_classifier(model)):
        return lambda twin, X, y, sample_weight=None: twin.score(X, y, sample_weight=sample_weight)
    top = isinstance(scoring, str) and re.fullmatch(r"top_([1-9]\d*)_accuracy", scoring)
    return functools.partial(top_accuracy, int(top[1])) if top else check_scoring(model, scoring)


def _takes(scorer: Any, argument: str) -> bool:
    """scikit-learn's scorers accept any argument, and their routing says what the metric takes."""
    if hasattr(scorer, "set_score_request"):
        return scorer.get_metadata_routing().score.requests.get(argument, False) is not False
    return argument in inspect.signature(scorer).parameters


def takes_weights(model: Any, scoring: Any) -> bool:
    return _takes(_scorer(model, scoring), "sample_weight")


def _knowing_classes(scorer: Any, model: Any) -> Any:
    """Tell a scorer of probabilities which class each column is for, as a fold may lack some."""
    has_one_output = isinstance(getattr(model, "classes_", None), np.ndarray)
    if not (has_one_output and "predict_proba" in getattr(scorer, "_response_method", "")):
        return scorer
    if "labels" not in inspect.signature(scorer._score_func).parameters:
        return scorer
    informed = copy.copy(scorer)
    informed._kwargs = {"labels": model.classes_} | scorer._kwargs
    return informed


def scorer_for(model: Any, scoring: Any) -> Callable[..., float]:
    """Return scorer(model, X, y, weights). A metric that takes no weights is not given them."""
    scorer = _knowing_classes(_scorer(model, scoring), model)
    is_weighted = _takes(scorer, "sample_weight")

    def score(twin: Any, X: Any, y: Array, weights: Array | None) -> float:
        weighted = {"sample_weight": weights} if is_weighted and weights is not None else {}
        return float(scorer(twin, X, y, **weighted))

    return score


def fold_scores(
    model: Any,
    candidates: Sequence[Candidate],
    scorings: Sequence[Any],
    X: Any,
    y: Array,
    weights: Array | None,
    where: Any = None,
) -> Array:
    """(scorings, candidates), on held-out rows."""
    predictions, scores = (
        Predictions(model, candidates, model._call(X, where)),
        np.empty((len(scorings), len(candidates))),
    )
    X = X if scorings == [None] else to_host(X)[0]  # scorers take NumPy
    for row, scoring in zip(scores, scorings, strict=True):
        score = scorer_for(model, scoring)
        row[:] = [score(predictions.estimator(i, X), X, y, weights) for i in range(len(candidates))]
    return scores


class _Groups:
    """Scores of every group of rows at once."""

    def __init__(self, codes: Array, y: Array, weights: Array | None) -> None:
        self.codes, self.y, self.weights = codes, y, 1.0 if weights is None else weights
        self.totals = np.bincount(codes, weights)

    def means(self, values: Array) -> Array:
        """(outputs, groups)."""
        columns = values.reshape(len(self.codes), -1).T
        with np.errstate(invalid="ignore"):
            return (
                np.array([np.bincount(self.codes, c * self.weights) for c in columns]) / self.totals
            )

    def accuracy(self, predicted: Array) -> Array:
        return self.means(correct(predicted, self.y, self.y[:0].astype(object)))[0]

    def neg_mean_squared_error(self, predicted: Array) -> Array:
        return -self.means((predicted - self.y) ** 2).mean(axis=0)

    def neg_mean_absolute_error(self, predicted: Array) -> Array:
        return -self.means(np.abs(predicted - self.y)).mean(axis=0)

    def r2(self, predicted: Array) -> Array:
        errors, centres = self.means((predicted - self.y) ** 2), self.means(self.y).T[self.codes]
        spreads = self.means((self.y - centres.reshape(self.y.shape)) ** 2)
        scores = np.where(spreads > 0, 1 - errors / np.where(spreads > 0, spreads, 1), errors == 0)
        return np.where(np.bincount(self.codes) < 2, np.nan, scores.mean(axis=0))


def left_out_scores(
    model: Any,
    candidates: Sequence[Candidate],
    scorings: Sequence[Any],
    X: Any,
    y: Array,
    weights: Array | None,
    groups: Array | None,
) -> Array:
    """(scorings, candidates, groups), from one search of the fitted rows for those in other groups.

    `groups` are codes. Without them, each row is a group.
    """
    call = model._call(None, None if groups is None else different(groups))
    codes, X = np.arange(len(y)) if groups is None else groups, to_host(X)[0]
    predictions, grouped = (
        Predictions(model, candidates, call),
        _Groups(codes, y, None if groups is None else weights),
    )
    scores = np.empty((len(scorings), len(candidates), len(grouped.totals)))
    for rows, scoring in zip(scores, scorings, strict=True):
        name = ("accuracy" if is_classifier(model) else "r2") if scoring is None else scoring
        if name in ("accuracy", "r2", "neg_mean_squared_error", "neg_mean_absolute_error"):
            rows[:] = [
                getattr(grouped, name)(predictions.get("predict", i)) for i in range(len(rows))
            ]
            continue
        score, members = (
            scorer_for(model, scoring),
            np.split(np.argsort(codes, stable=True), np.cumsum(np.bincount(codes))[:-1]),
        )
        for i, (group, own) in itertools.product(range(len(rows)), enumerate(members)):
            held, own_weights = (
                _safe_indexing(X, own),
                None if groups is None else rows_of(weights, own),
            )
            rows[i, group] = score(predictions.estimator(i, held, own), held, y[own], own_weights)
    return scores
