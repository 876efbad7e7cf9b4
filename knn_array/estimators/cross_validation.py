"""Estimators that choose k, and the weighting, by cross-validation."""

from __future__ import annotations

import time
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    MultiOutputMixin,
    RegressorMixin,
    clone,
    is_classifier,
)
from sklearn.metrics import check_scoring
from sklearn.model_selection import LeaveOneOut, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ..core import votes
from ..core.inputs import as_numbers, column_names
from ..core.labels import as_labels, encode
from ..core.validation import check_k, check_option
from ..devices.origins import unwrap
from ..devices.places import HOST, Array, is_array, is_sparse, place_of
from . import storage
from .classifiers import KNeighborsClassifier
from .fitted import is_dask
from .regressors import KNeighborsRegressor
from .scoring import Candidate, fold_scores, leave_one_out_scores, rows_of
from .searches import to_host
from .target_input import row_weights

DEFAULT_LARGEST_K = 30
SETTINGS = "device", "algorithm", "n_jobs", "working_memory", "progress"
# Mean scores this close, relatively, differ only by the order of their sums.
SAME_SCORE = 1e-13


def _listed(value: Any) -> list[Any]:
    single = isinstance(value, str) or callable(value) or not np.iterable(value)
    return [value] if single else list(value)


@dataclass(repr=False, eq=False)
class _NeighborsCV(MultiOutputMixin, BaseEstimator):
    _plain: ClassVar[type[Any]]
    _pointwise: ClassVar[str]  # the score of one left-out row

    n_neighbors: Any = None
    _: KW_ONLY
    weights: Any = "uniform"
    cv: Any = 5
    scoring: Any = None
    one_standard_error: bool = False
    preprocessor: Any = None
    temperature: float = 1.0
    algorithm: str = "auto"
    metric: Any = "minkowski"
    p: float = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    device: Any = None
    working_memory: float | None = None
    progress: bool = True

    def _estimator(self, **chosen: Any) -> Any:
        shared = set(self._plain._get_param_names()) - {"n_neighbors", "weights"}
        return self._plain(**{k: v for k, v in vars(self).items() if k in shared}, **chosen)

    def _candidates(self, fewest: int) -> list[Candidate]:
        ks = (
            range(1, min(DEFAULT_LARGEST_K, fewest) + 1)
            if self.n_neighbors is None
            else self.n_neighbors
        )
        what = "rows of the smallest training fold"
        ks = [check_k(k, fewest, "n_neighbors", what) for k in _listed(ks)]
        for weights in _listed(self.weights):
            votes.check_weighting(weights, self.temperature, self.metric)
        candidates = [{"n_neighbors": k, "weights": w} for k in ks for w in _listed(self.weights)]
        if not candidates:
            raise ValueError(
                "n_neighbors or weights is empty; pass at least one candidate for each."
            )
        return candidates

    def _fit_all(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any]:
        """The preprocessor, if there is one, and an estimator, fitted on these rows."""
        preprocessor = None if self.preprocessor is None else clone(self.preprocessor)
        if preprocessor is not None:
            X = preprocessor.fit_transform(X, y)
        return preprocessor, self._estimator().fit(X, y, sample_weight)

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Score every candidate with one search a fold, then fit the winner on all the rows."""
        check_option(self.one_standard_error, "one_standard_error", (True, False))
        if is_dask(X):
            raise TypeError("Cross-validation takes no Dask arrays; pass X.compute(), or a sample.")
        if isinstance(self.scoring, list | tuple | set | dict):
            raise ValueError("scoring names several scores; pass one name or one scorer.")
        if not (is_array(unwrap(X)[0]) or is_sparse(X) or column_names(X) or isinstance(X, list)):
            X = np.asarray(X)
        elif is_sparse(X):
            X = X.tocsr() if place_of(X).is_host else X.get().tocsr()
        preprocessor, model = self._fit_all(X, y, sample_weight)
        count = model.n_samples_fit_
        y, sample_weight = to_host(y)[0], row_weights(to_host(sample_weight)[0], count, HOST)
        y = as_labels(y, "y") if is_classifier(self) else as_numbers(y, "y")[0]
        y = y.reshape(count) if is_classifier(self) and not model.outputs_2d_ else y
        strata = (
            y
            if y.dtype.kind != "O" or y.ndim > 1 or not is_classifier(self)
            else encode(y, HOST)[1]
        )
        splitter = check_cv(self.cv, strata, classifier=is_classifier(self))
        single = isinstance(splitter, LeaveOneOut)
        scoring = self._pointwise if single and self.scoring is None else self.scoring
        check_scoring(model, scoring)

        learns = self.metric in ("seuclidean", "mahalanobis") and not self.metric_params
        balances = getattr(self, "class_weight", None) == "balanced"
        if single and preprocessor is None and not learns and not balances:
            candidates, started = self._candidates(count - 1), time.perf_counter()
            scores = leave_one_out_scores(model, candidates, scoring, X, y)
            times = np.array([[0.0, (time.perf_counter() - started) / count]])
        else:
            rows = X if isinstance(X, np.ndarray) or column_names(X) else np.empty((count, 0))
            folds = list(splitter.split(rows, strata, to_host(groups)[0]))
            if not folds:
                raise ValueError("cv gave no folds; a generator of splits can be used only once.")
            candidates = self._candidates(min(np.arange(count)[train].size for train, _ in folds))
            results = [
                self._fold(candidates, scoring, X, y, sample_weight, *fold) for fold in folds
            ]
            scores, times = (
                np.stack([r[0] for r in results], axis=1),
                np.array([r[1] for r in results]),
            )
        if np.isnan(scores).any():
            raise ValueError(
                "The scorer returned NaN for a fold; use larger folds, or another scoring."
            )

        self.cv_results_ = _results(candidates, scores, times)
        self.standard_errors_ = scores.std(axis=1) / np.sqrt(max(1, scores.shape[1] - 1))
        self.best_index_ = self._choose(candidates, scores)
        self.best_params_ = dict(candidates[self.best_index_])
        self.best_score_ = float(self.cv_results_["mean_test_score"][self.best_index_])
        self.n_splits_, self.scoring_ = scores.shape[1], scoring
        model.set_params(**self.best_params_)
        steps = [("preprocessor", preprocessor), ("neighbors", model)]
        self.best_estimator_ = model if preprocessor is None else Pipeline(steps)
        return self

    def _fold(
        self, candidates: list[Candidate], scoring: Any, X: Any, y: Array, weights: Array | None,
        train: Array, test: Array,
    ) -> tuple[Array, tuple[float, float]]:  # fmt: skip
        started = time.perf_counter()
        train, test = (np.arange(len(y))[rows] for rows in (train, test))
        known, held = rows_of(X, train), rows_of(X, test)
        if self.metric == "precomputed":
            known, held = (rows_of(part.T, train).T for part in (known, held))
        preprocessor, model = self._fit_all(known, y[train], rows_of(weights, train))
        fitted = time.perf_counter()
        held = held if preprocessor is None else preprocessor.transform(held)
        scores = fold_scores(model, candidates, scoring, held, y[test], rows_of(weights, test))
        return scores, (fitted - started, time.perf_counter() - fitted)

    def _choose(self, candidates: list[Candidate], scores: Array) -> int:
        means = scores.mean(axis=1)
        tied = np.flatnonzero(np.isclose(means, means.max(), rtol=SAME_SCORE, atol=0))
        best = int(min(tied, key=lambda i: candidates[i]["n_neighbors"]))
        if not self.one_standard_error or scores.shape[1] < 2:
            return best
        close = np.flatnonzero(means >= means[best] - self.standard_errors_[best])
        smoothness = [
            (candidates[i]["n_neighbors"], candidates[i]["weights"] == "uniform") for i in close
        ]
        return int(close[smoothness.index(max(smoothness))])

    @property
    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    @property
    def n_features_in_(self) -> int:
        return int(self._best.n_features_in_)

    @property
    def feature_names_in_(self) -> Array:
        return self._best.feature_names_in_

    def predict(self, X: Any) -> Array:
        return self._best.predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The winner's score, by `scoring` where that is given."""
        best, weights = self._best, to_host(sample_weight)[0]
        options = {} if weights is None else {"sample_weight": weights}
        if self.scoring is None:
            return float(best.score(X, y, **options))
        return float(
            check_scoring(best, self.scoring)(best, to_host(X)[0], to_host(y)[0], **options)
        )

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. Those that never change an answer also apply to a fitted winner."""
        settings = {name: value for name, value in params.items() if name in SETTINGS}
        if settings and (best := vars(self).get("best_estimator_")) is not None:
            (best[-1] if isinstance(best, Pipeline) else best).set_params(**settings)
        super().set_params(**params)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"format": storage.FORMAT, "attributes": storage.portable(vars(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        storage.check_format(state)
        self.__dict__.update(state["attributes"])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = self._estimator().__sklearn_tags__().input_tags
        return tags


def _results(candidates: list[Candidate], scores: Array, times: Array) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name, column in zip(("fit", "score"), times.T / len(candidates), strict=True):
        results[f"mean_{name}_time"] = np.full(len(candidates), column.mean())
        results[f"std_{name}_time"] = np.full(len(candidates), column.std())
    for name, dtype in (("n_neighbors", np.int64), ("weights", object)):
        results[f"param_{name}"] = np.ma.array(
            [c[name] for c in candidates], dtype=dtype, mask=False
        )
    results["params"] = candidates
    results |= {f"split{fold}_test_score": column for fold, column in enumerate(scores.T)}
    means = scores.mean(axis=1)
    ranks = rankdata(-means, method="min").astype(np.int32)
    return results | {
        "mean_test_score": means,
        "std_test_score": scores.std(axis=1),
        "rank_test_score": ranks,
    }


@dataclass(repr=False, eq=False)
class KNeighborsClassifierCV(ClassifierMixin, _NeighborsCV):
    """A KNeighborsClassifier whose `n_neighbors` and `weights` are chosen from candidates."""

    _plain = KNeighborsClassifier
    _pointwise = "accuracy"
    _: KW_ONLY
    class_weight: Any = None
    tie_break: str = "smallest"

    score = _NeighborsCV.score

    @property
    def classes_(self) -> Any:
        return self._best.classes_

    def predict_proba(self, X: Any) -> Any:
        return self._best.predict_proba(X)


@dataclass(repr=False, eq=False)
class KNeighborsRegressorCV(RegressorMixin, _NeighborsCV):
    """A KNeighborsRegressor whose `n_neighbors` and `weights` are chosen from candidates."""

    _plain = KNeighborsRegressor
    _pointwise = "neg_mean_squared_error"

    score = _NeighborsCV.score
