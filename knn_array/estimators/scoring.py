"""Score every candidate on one fold, from one search."""

import copy
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing

from ..core.conditions import different
from ..core.selection import Neighbors
from ..devices.context import call_context
from ..devices.device import Array
from ..devices.origins import unwrap
from ..devices.threads import CALL, MIB, split
from ..models.targets import Targets
from .classifiers import are_correct
from .searches import to_host

type Candidate = dict[str, Any]


def rows_of(data: Any, rows: Array) -> Any:
    """Return some rows of an array, a frame or a list, on its own device. None stays None."""
    array, origin = unwrap(data)
    if origin.device.is_host and origin.wrap is None:
        return None if data is None else _safe_indexing(data, rows)
    with call_context(origin.device):
        return origin.device.gather(array, origin.device.put(rows))


class Predictions:
    """Every candidate's predictions for the queries X, under the filter `where`.

    One search, at the largest k, serves as many candidates as the working memory holds.
    """

    def __init__(self, fitted: Any, candidates: Sequence[Candidate], X: Any, where: Any) -> None:
        self.model, self.queries = fitted._read_queries(X)
        self.where = where
        self.estimators = [copy.copy(fitted) for _ in candidates]
        for estimator, candidate in zip(self.estimators, candidates, strict=True):
            vars(estimator).update(candidate)
        self.known: dict[str, dict[int, Any]] = {}

    def get(self, method: str, position: int) -> Any:
        """Return in NumPy what `method` gives for the candidate at that position."""
        if position not in self.known.get(method, {}):
            self.known[method] = {}  # The last results are freed before the next are made.
            self.known[method] = dict(enumerate(self._search_from(method, position), position))
        return self.known[method][position]

    def _search_from(self, method: str, position: int) -> list[Any]:
        """Return the results of as many candidates from `position` on as one search can serve."""
        call = self.model, self.queries, method, self.where is not None
        first = self.estimators[position]._prediction(*call)
        settings = first.params.settings
        with self.model.context(self.queries, settings):
            half_memory = CALL.memory // 2
        result_bytes = self.model.count_queries(self.queries) * first.result_bytes
        served = self.estimators[position : position + max(1, half_memory // max(1, result_bytes))]
        predictions = [estimator._prediction(*call) for estimator in served]

        def reduce(targets: Targets, found: Neighbors) -> list[Array]:
            results = []
            for prediction in predictions:
                nearest = Neighbors(*(array[:, : prediction.params.k] for array in found))
                results += prediction.reduce(targets, nearest)
            return results

        params = first.params._replace(
            k=max(prediction.params.k for prediction in predictions),
            settings=settings._replace(working_memory=half_memory / MIB),
        )
        query_bytes = first._replace(params=params).query_bytes + len(served) * first.result_bytes
        results = to_host(*self.model.answer(self.queries, params, reduce, self.where, query_bytes))
        parts = split(len(results), len(results) // len(served))
        return [results[part] if first.is_list else results[part][0] for part in parts]

    def replaying(self, position: int, queries: Any, rows: slice | Array = slice(None)) -> Any:
        """Return a copy of one candidate, for a scorer to call.

        Given the very object `queries`, its methods return those `rows` of the stored predictions.
        """
        twin = self.estimators[position]
        replaying = copy.copy(self.estimators[position])

        def replay(method: str) -> Callable[[Any], Any]:
            @functools.wraps(getattr(twin, method))
            def answer(X: Any, **options: Any) -> Any:
                if X is not queries or any(it is not None for it in options.values()):
                    return getattr(twin, method)(X, **options)
                known = self.get(method, position)
                return [part[rows] for part in known] if isinstance(known, list) else known[rows]

            return answer

        methods = (name for name in ("predict", "predict_proba") if hasattr(twin, name))
        vars(replaying).update({method: replay(method) for method in methods})
        return replaying


def top_accuracy(
    count: int, model: Any, X: Any, y: Array, sample_weight: Array | None = None
) -> float:
    """Return the share of rows whose label has a vote and is among the `count` with the most."""
    shares = to_host(model.predict_proba(X))[0]
    if not isinstance(shares, np.ndarray):
        raise ValueError(
            f"top_{count}_accuracy needs one label for each row; use f1_micro or its like."
        )
    own = np.asarray(y)[:, None] == model.classes_
    ranks = np.argsort(np.argsort(-shares, axis=1, stable=True), axis=1)
    return float(
        np.average((own & (ranks < count) & (shares > 0)).any(axis=1), weights=sample_weight)
    )


def _scorer(model: Any, scoring: Any) -> Any:
    """Return the scorer for a user's `scoring`, as scorer(estimator, X, y, **options)."""
    if scoring is None or (scoring == "accuracy" and is_classifier(model)):
        return lambda twin, X, y, sample_weight=None: twin.score(X, y, sample_weight=sample_weight)
    top = isinstance(scoring, str) and re.fullmatch(r"top_([1-9]\d*)_accuracy", scoring)
    return functools.partial(top_accuracy, int(top[1])) if top else check_scoring(model, scoring)


def _takes(scorer: Any, argument: str) -> bool:
    """Return whether a scorer, or the metric inside a scikit-learn scorer, takes that argument."""
    if hasattr(scorer, "set_score_request"):
        return scorer.get_metadata_routing().score.requests.get(argument, False) is not False
    return argument in inspect.signature(scorer).parameters


def takes_weights(model: Any, scoring: Any) -> bool:
    """Return whether the scorer for a user's `scoring` takes sample weights."""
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
    """Score each candidate on held-out rows. The result has shape (scorings, candidates)."""
    predictions = Predictions(model, candidates, X, where)
    scores = np.empty((len(scorings), len(candidates)))
    X = X if scorings == [None] else to_host(X)[0]  # Scorers take NumPy.
    for row, scoring in zip(scores, scorings, strict=True):
        score = scorer_for(model, scoring)
        row[:] = [score(predictions.replaying(i, X), X, y, weights) for i in range(len(candidates))]
    return scores


class _Groups:
    """Scores every group of rows at once. Each scoring is a method with scikit-learn's name."""

    def __init__(self, codes: Array, y: Array, weights: Array | None) -> None:
        self.codes = codes
        self.y = y
        self.weights = 1.0 if weights is None else weights
        self.totals = np.bincount(codes, weights)

    def means(self, values: Array) -> Array:
        """Return each group's weighted mean, with shape (outputs, groups)."""
        columns = values.reshape(len(self.codes), -1).T
        with np.errstate(invalid="ignore"):
            return (
                np.array([np.bincount(self.codes, c * self.weights) for c in columns]) / self.totals
            )

    def _errors(self, predicted: Array) -> Array:
        """Subtract in float64, since the difference of small integer labels would wrap."""
        return predicted.astype(np.float64) - self.y

    def accuracy(self, predicted: Array) -> Array:
        return self.means(are_correct(predicted, self.y))[0]

    def neg_mean_squared_error(self, predicted: Array) -> Array:
        return -self.means(self._errors(predicted) ** 2).mean(axis=0)

    def neg_mean_absolute_error(self, predicted: Array) -> Array:
        return -self.means(np.abs(self._errors(predicted))).mean(axis=0)

    def r2(self, predicted: Array) -> Array:
        errors = self.means(self._errors(predicted) ** 2)
        centres = self.means(self.y).T[self.codes]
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
    """Score each candidate on each left-out group, with one search of the fitted rows.

    The result has shape (scorings, candidates, groups). `groups` are codes. Without them, each row
    is a group.
    """
    where = None if groups is None else different(groups)
    codes = np.arange(y.shape[0]) if groups is None else groups
    X = to_host(X)[0]
    predictions = Predictions(model, candidates, None, where)
    grouped = _Groups(codes, y, None if groups is None else weights)
    scores = np.empty((len(scorings), len(candidates), len(grouped.totals)))
    for rows, scoring in zip(scores, scorings, strict=True):
        name = ("accuracy" if is_classifier(model) else "r2") if scoring is None else scoring
        if name in ("accuracy", "r2", "neg_mean_squared_error", "neg_mean_absolute_error"):
            rows[:] = [
                getattr(grouped, name)(predictions.get("predict", i)) for i in range(len(rows))
            ]
            continue
        score = scorer_for(model, scoring)
        members = np.split(np.argsort(codes, stable=True), np.cumsum(np.bincount(codes))[:-1])
        for i, (group, own) in itertools.product(range(len(rows)), enumerate(members)):
            held = _safe_indexing(X, own)
            own_weights = None if groups is None else rows_of(weights, own)
            rows[i, group] = score(predictions.replaying(i, held, own), held, y[own], own_weights)
    return scores
