"""Score every candidate on one fold, from one search."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing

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

Candidate = dict[str, Any]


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

        want = first.want._replace(k=max(step.want.k for step in steps), as_set=False)
        row_bytes = vote_bytes(want, first.result_bytes) + len(steps) * first.result_bytes
        halved = call._replace(settings=replace(call.settings, working_memory=half / MIB))
        results = to_host(*halved.answer(want, reduce, row_bytes))
        each = len(results) // len(steps)
        return [results[s] if first.is_list else results[s][0] for s in spans(len(results), each)]

    def estimator(self, position: int, queries: Any, rows: slice = slice(None)) -> Any:
        """A candidate for a scorer, which answers for `queries` from those rows' predictions."""
        twin, replaying = self.twins[position], copy.copy(self.twins[position])

        def replay(method: str) -> Callable[[Any], Any]:
            @functools.wraps(getattr(twin, method))
            def answer(X: Any) -> Any:
                if X is not queries:
                    return getattr(twin, method)(X)
                known = self.get(method, position)
                return [part[rows] for part in known] if isinstance(known, list) else known[rows]

            return answer

        methods = (name for name in ("predict", "predict_proba") if hasattr(twin, name))
        vars(replaying).update({method: replay(method) for method in methods})
        return replaying


def _scorer(model: Any, scoring: Any, weights: Array | None) -> Callable[[Any, Any, Any], float]:
    if scoring is None or (scoring == "accuracy" and is_classifier(model)):
        return lambda twin, X, y: float(twin.score(X, y, weights))
    scorer = check_scoring(model, scoring)
    weighted = weights is not None and "sample_weight" in inspect.signature(scorer).parameters
    options = {"sample_weight": weights} if weighted else {}
    return lambda twin, X, y: float(scorer(twin, X, y, **options))


def fold_scores(
    model: Any, candidates: Sequence[Candidate], scoring: Any, X: Any, y: Array,
    weights: Array | None,
) -> Array:  # fmt: skip
    """Each candidate's score on held-out rows."""
    predictions, score = (
        Predictions(model, candidates, model._call(X)),
        _scorer(model, scoring, weights),
    )
    X = X if scoring is None else to_host(X)[0]  # scorers take NumPy
    return np.array([score(predictions.estimator(i, X), X, y) for i in range(len(candidates))])


def _errors(predicted: Array, y: Array) -> Array:
    return (predicted - y).reshape(len(y), -1)


# Scores of one held-out row, for all rows at once.
_POINTWISE = {
    "accuracy": lambda predicted, y: correct(predicted, y, y[:0].astype(object)),
    "neg_mean_squared_error": lambda predicted, y: -(_errors(predicted, y) ** 2).mean(axis=1),
    "neg_mean_absolute_error": lambda predicted, y: -np.abs(_errors(predicted, y)).mean(axis=1),
}


def leave_one_out_scores(
    model: Any, candidates: Sequence[Candidate], scoring: Any, X: Any, y: Array
) -> Array:
    """(candidates, rows), from a search of the fitted rows for themselves."""
    predictions, score = (
        Predictions(model, candidates, model._call(None)),
        _scorer(model, scoring, None),
    )
    scores, X = np.empty((len(candidates), len(y))), to_host(X)[0]
    for i, row in enumerate(scores):
        if isinstance(scoring, str) and scoring in _POINTWISE:
            row[:] = _POINTWISE[scoring](predictions.get("predict", i), y)
            continue
        for one in spans(len(y), 1):
            held = _safe_indexing(X, one)
            row[one] = score(predictions.estimator(i, held, one), held, y[one])
    return scores
