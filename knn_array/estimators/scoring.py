"""Score every candidate on one fold, from one search."""

from __future__ import annotations

import copy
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
from ..devices.origins import Origin, unwrap
from ..devices.places import Array
from ..search.batches import Schedule, Searcher, Sink
from ..search.request import Settings, Want
from .classifiers import correct
from .fitted import Call
from .searches import to_host

Candidate = dict[str, Any]


def rows_of(data: Any, rows: Array) -> Any:
    array, origin = unwrap(data)
    if origin.place.is_host and origin.wrap is None:
        return None if data is None else _safe_indexing(data, rows)
    with Boundary(origin.place):
        return origin.place.gather(array, origin.place.put(rows))


class Replay(Searcher):
    """Answers for `queries` from neighbours already found, and for anything else as usual."""

    def __init__(self, searcher: Searcher, queries: Any, found: Neighbors) -> None:
        self.searcher, self.queries, self.found = searcher, queries, found
        self.place, self.metric = searcher.place, searcher.metric
        self.count, self.width = searcher.count, searcher.width

    @property
    def values(self) -> Any:
        return self.searcher.values

    def schedule(self, queries: Any, want: Want, settings: Settings, row_bytes: int) -> Schedule:
        return self.searcher.schedule(queries, want, settings, row_bytes)

    def check(self, block: Any) -> None:
        self.searcher.check(block)

    def run(
        self, queries: Any, want: Want, settings: Settings, sink: Sink, row_bytes: int = 0
    ) -> None:
        count, k = self.found.indices.shape
        if queries is not self.queries or want.k is None or want.k > k:
            return self.searcher.run(queries, want, settings, sink, row_bytes)
        return sink(slice(0, count), Neighbors(*(array[:, : want.k] for array in self.found)))


def _replaying(model: Any, queries: Any, found: Neighbors) -> Any:
    """A twin of the fitted model that does not search again for `queries`."""
    twin = copy.copy(model)
    vars(twin).pop("feature_names_in_", None)
    twin._fitted = replace(
        model._fitted, searcher=Replay(model._fitted.searcher, queries, found), columns=None
    )
    return twin


def _search(model: Any, queries: Any) -> Neighbors:
    fitted = model._fitted
    call = Call(fitted, queries, Origin(fitted.searcher.place), model._settings())
    return Neighbors(*call.answer(model._want(call), lambda _, found: found))


def _scorer(model: Any, scoring: Any, weights: Array | None) -> Callable[[Any, Any, Any], float]:
    if scoring is None or (scoring == "accuracy" and is_classifier(model)):
        return lambda twin, X, y: float(twin.score(X, y, weights))
    scorer = check_scoring(model, scoring)
    weighted = weights is not None and "sample_weight" in inspect.signature(scorer).parameters
    options = {"sample_weight": weights} if weighted else {}
    return lambda twin, X, y: float(scorer(twin, X, y, **options))


def _each(twin: Any, candidates: Sequence[Candidate], function: Callable[[], Any]) -> Array:
    results = []
    for candidate in candidates:
        twin.__dict__.update(candidate)
        results.append(function())
    return np.array(results)


def fold_scores(
    model: Any, candidates: Sequence[Candidate], scoring: Any, X: Any, y: Array,
    weights: Array | None, found: Neighbors | None = None,
) -> Array:  # fmt: skip
    """Each candidate's score on held-out rows. `model` is fitted, with the largest k."""
    queries = model._call(X).queries
    if scoring is not None and not model._fitted.searcher.place.is_host:
        queries = to_host(queries)[0]  # scorers take NumPy, and results follow the queries
    twin = _replaying(model, queries, found or _search(model, queries))
    score = _scorer(model, scoring, weights)
    return _each(twin, candidates, lambda: score(twin, queries, y))


def _errors(predicted: Array, y: Array) -> Array:
    return (predicted - y).reshape(len(y), -1)


# Scores of one held-out row, for all rows at once.
_POINTWISE = {
    "accuracy": correct,
    "neg_mean_squared_error": lambda predicted, y: -(_errors(predicted, y) ** 2).mean(axis=1),
    "neg_mean_absolute_error": lambda predicted, y: -np.abs(_errors(predicted, y)).mean(axis=1),
}


def leave_one_out_scores(
    model: Any, candidates: Sequence[Candidate], scoring: Any, y: Array
) -> Array:
    """(candidates, rows), from one search of the fitted rows for themselves."""
    found = _search(model, None)
    if isinstance(scoring, str) and scoring in _POINTWISE:
        twin, score = _replaying(model, None, found), _POINTWISE[scoring]
        return _each(twin, candidates, lambda: score(to_host(twin.predict(None))[0], y)).astype(
            np.float64
        )
    values, plain = model._fitted.searcher.values, _replaying(model, None, found)
    columns = [
        fold_scores(
            plain,
            candidates,
            scoring,
            values[one, :],
            y[one],
            None,
            Neighbors(*(a[one, :] for a in found)),
        )
        for one in map(slice, range(len(y)), range(1, len(y) + 1))
    ]
    return np.stack(columns, axis=1)
