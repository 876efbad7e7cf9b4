"""Estimators that choose k, and the weighting, by cross-validation."""

import itertools
import time
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.base import clone, is_classifier
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ..core import votes
from ..core.containers import batch_as_table, is_frame
from ..core.inputs import as_numbers
from ..core.labels import as_labels, encode
from ..core.validation import Count, check_k, check_lengths, check_option
from ..devices.device import HOST, Array, device_of, is_array, is_dask, is_sparse
from ..devices.origins import unwrap
from ..docstrings import FEATURES, documented
from ..models.scales import learns_scales
from ..models.voting import Voters
from . import storage
from .bases import ClassifierMixin, MultiOutputMixin, RegressorMixin, RequestsMetadata
from .classifiers import KNeighborsClassifier, LabelsWithClasses
from .regressors import KNeighborsRegressor
from .scoring import Candidate, fold_scores, left_out_scores, rows_of, scorer_for, takes_weights
from .searches import to_host
from .supervised import read_indicators, read_sample_weight

# By default, every k up to this is a candidate.
DEFAULT_LARGEST_K = 30
SETTINGS = "device", "algorithm", "n_jobs", "working_memory", "progress"
# Mean scores this close, relatively, differ only by the order of their sums.
SAME_SCORE = 1e-13
RESULTS = "cv_results_", "standard_errors_", "best_params_", "best_score_", "best_estimator_"
CANDIDATES = "The candidates. None is 1 to 30, as far as the folds allow."


def _is_single(value: Any) -> bool:
    """Return whether a parameter is one candidate, and not a list of them."""
    return isinstance(value, str) or callable(value) or not np.iterable(value)


def _listed(value: Any) -> list[Any]:
    """Return a parameter's candidates as a list."""
    return [value] if _is_single(value) else list(value)


class _Data(NamedTuple):
    """What `fit` was given, ready to be split into folds."""

    X: Any
    y: Array
    weights: Array | None
    groups: Any
    scorings: list[Any]
    classes: Any  # These are the classes of all the rows, or None in regression.


@dataclass(repr=False, eq=False)
class _NeighborsCV(MultiOutputMixin, RequestsMetadata):
    """The search over candidates that the two cross-validated estimators share."""

    _plain: ClassVar[type[Any]]
    _pointwise: ClassVar[str]  # This is the default scoring of a single left-out row.

    n_neighbors: Any = None
    _: KW_ONLY
    weights: Any = "uniform"
    cv: Any = 5
    scoring: Any = None
    one_standard_error: bool = False
    preprocessor: Any = None
    refit: str | bool | None = None
    temperature: Any = 1.0
    algorithm: str = "auto"
    metric: Any = "minkowski"
    p: Any = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    device: Any = None
    working_memory: float | None = None
    progress: bool = True

    def _metrics(self) -> list[Candidate]:
        """List each metric and p that needs a search of its own. Only Minkowski takes each p."""
        choices = [
            {"metric": metric, "p": p if metric in ("minkowski", "p") or _is_single(self.p) else 2}
            for metric in _listed(self.metric)
            for p in _listed(self.p)
        ]
        return [choice for i, choice in enumerate(choices) if choice not in choices[:i]]

    def _estimator(self, **chosen: Any) -> Any:
        shared = set(self._plain._get_param_names()) - {"n_neighbors", "weights", "temperature"}
        first = {"metric": "minkowski", "p": 2, **next(iter(self._metrics()), {})}
        return self._plain(**{k: v for k, v in vars(self).items() if k in shared} | first | chosen)

    def _candidates(self, fewest: int) -> list[Candidate]:
        """List the candidates that one search serves, where a fold trains on `fewest` rows."""
        ks = (
            range(1, min(DEFAULT_LARGEST_K, fewest) + 1)
            if self.n_neighbors is None
            else self.n_neighbors
        )
        ks = [
            check_k(k, fewest, "n_neighbors", "rows of the smallest training fold")
            for k in _listed(ks)
        ]
        temperatures = _listed(self.temperature)
        for weights, temperature, metric in itertools.product(
            _listed(self.weights), temperatures, _listed(self.metric)
        ):
            votes.check_weighting(weights, temperature, metric)
        candidates = [
            {"n_neighbors": k, "weights": weights, "temperature": temperature}
            for k in ks
            for weights in _listed(self.weights)
            for temperature in (temperatures if weights == "softmax" else temperatures[:1])
        ]
        if not (candidates and self._metrics()):
            raise ValueError("A list of candidates is empty; pass at least one in each.")
        return candidates

    def _scorings(self, single: bool) -> tuple[dict[str, Any], str]:
        """Return each scoring by name, and the name of the one that chooses."""
        if self.refit is False:
            raise ValueError(
                "refit=False is not offered: the winner is always fitted. Leave it out."
            )
        given = self._pointwise if single and self.scoring is None else self.scoring
        if not isinstance(given, list | tuple | set | dict):
            check_option(self.refit, "refit", (None, True))
            return {"score": given}, "score"
        if not given or not all(isinstance(name, str) for name in given):
            raise ValueError("scoring must be a list of names, or a dict from names to scorers.")
        named = (
            dict(given)
            if isinstance(given, dict)
            else {name: name for name in (sorted(given) if isinstance(given, set) else given)}
        )
        if "score" in named:
            raise ValueError('"score" is the name of whichever scorer chooses; use another name.')
        check_option(self.refit, "refit", (None, True, *named))
        return named, self.refit if isinstance(self.refit, str) else next(iter(named))

    def _preprocessed(self, X: Any, y: Any) -> tuple[Any, Any]:
        if self.preprocessor is None:
            return None, X
        return (preprocessor := clone(self.preprocessor)), preprocessor.fit_transform(X, y)

    def fit(
        self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None, *, keys: Any = None
    ) -> Self:
        """Score every candidate with one search for each fold and metric, then fit the winner."""
        check_option(self.one_standard_error, "one_standard_error", (True, False))
        if is_dask(X):
            raise TypeError("Cross-validation takes no Dask arrays; pass X.compute(), or a sample.")
        X = list(X) if isinstance(X, tuple) else batch_as_table(X)
        if is_sparse(X):
            X = X.tocsr() if device_of(X).is_host else X.get().tocsr()
        elif isinstance(X, list) and "precomputed" in _listed(self.metric):
            X = as_numbers(X, "X")[0]  # Each fold takes some of its columns.
        elif not (is_array(unwrap(X)[0]) or is_frame(X) or isinstance(X, list)):
            X = np.asarray(X)
        preprocessor, rows = self._preprocessed(X, y)
        model = self._estimator().fit(rows, y, sample_weight, keys=keys)
        count = model.n_samples_fit_
        given = (y, sample_weight)
        y = to_host(y)[0]
        weights = read_sample_weight(to_host(sample_weight)[0], count, HOST)
        if is_sparse(y):
            y = read_indicators(y, count)
        else:
            y = as_labels(y, "y") if is_classifier(self) else as_numbers(y, "y")[0]
        y = y.reshape(count) if is_classifier(self) and not model.outputs_2d_ else y
        strata = encode(y, HOST)[1] if y.dtype.kind == "O" and y.ndim == 1 else y
        if isinstance(self.cv, type):
            raise TypeError(f"cv is a class; pass an instance, such as {self.cv.__name__}().")
        splitter = check_cv(self.cv, strata, classifier=is_classifier(self))
        named, choosing = self._scorings(isinstance(splitter, LeaveOneOut))
        for scoring in named.values():
            if not takes_weights(model, scoring) and weights is not None:
                warnings.warn(
                    f"The scoring {scoring!r} does not support sample_weight, so the weights "
                    "count in the votes but not in this score.",
                    stacklevel=2,
                )
        data = _Data(
            X,
            y,
            weights,
            to_host(groups)[0],
            list(named.values()),
            getattr(model, "classes_", None),
        )
        if self._takes_one_search(splitter, data):
            candidates, scores, times = self._left_out(
                model, data, isinstance(splitter, LeaveOneOut)
            )
        else:
            candidates, scores, times = self._by_folds(splitter, data, strata)
        if np.isnan(scores).any():
            raise ValueError(
                "The scorer returned NaN for a fold; use larger folds, or another scoring."
            )

        every = [{**candidate, **metric} for metric in self._metrics() for candidate in candidates]
        listed = [
            name for name in ("metric", "p", "temperature") if not _is_single(getattr(self, name))
        ]
        shown = [{name: it[name] for name in ("n_neighbors", "weights", *listed)} for it in every]
        deciding = scores[list(named).index(choosing)]
        self.cv_results_ = _results(
            shown, {**dict(zip(named, scores, strict=True)), "score": deciding}, times
        )
        self.standard_errors_ = deciding.std(axis=1) / np.sqrt(max(1, deciding.shape[1] - 1))
        self.best_index_ = self._choose(every, deciding)
        self.best_params_ = dict(shown[self.best_index_])
        self.best_score_ = float(self.cv_results_["mean_test_score"][self.best_index_])
        self.n_splits_ = deciding.shape[1]
        self.scoring_ = named[choosing]
        model.set_params(**every[self.best_index_])
        if self.best_index_ >= len(candidates):  # The model was fitted with the first metric.
            model.fit(rows, *given, keys=keys)
        steps = [("preprocessor", preprocessor), ("neighbors", model)]
        self.best_estimator_ = model if preprocessor is None else Pipeline(steps)
        return self

    def _takes_one_search(self, splitter: Any, data: _Data) -> bool:
        """Return whether each fold leaves out one group, and nothing is learnt for each."""
        learnt = any(learns_scales(metric, self.metric_params) for metric in _listed(self.metric))
        balances = getattr(self, "class_weight", None) == "balanced"
        if self.preprocessor is not None or balances or learnt:
            return False
        return isinstance(splitter, LeaveOneOut) or (
            type(splitter) is LeaveOneGroupOut and data.groups is not None
        )

    def _left_out(
        self, first: Any, data: _Data, single: bool
    ) -> tuple[list[Candidate], Array, Array]:
        (X, y, weights, groups, scorings, _) = data
        started = time.perf_counter()
        codes = None if single else encode(as_labels(groups, "groups").reshape(-1), HOST)[1]
        if codes is not None:
            check_lengths(y.shape[0], len(codes), "groups")
            if not codes.any():
                raise ValueError("groups has one value; LeaveOneGroupOut needs two or more.")
        candidates = self._candidates(
            y.shape[0] - (1 if codes is None else int(np.bincount(codes).max()))
        )
        others = (self._estimator(**metric).fit(X, y, weights) for metric in self._metrics()[1:])
        models = itertools.chain([first], others)
        scores = np.hstack(
            [left_out_scores(model, candidates, scorings, X, y, weights, codes) for model in models]
        )
        return (
            candidates,
            scores,
            np.array([[0.0, (time.perf_counter() - started) / scores.shape[2]]]),
        )

    def _by_folds(
        self, splitter: Any, data: _Data, strata: Array
    ) -> tuple[list[Candidate], Array, Array]:
        X = data.X
        positions = np.arange(data.y.shape[0])
        rows = X if isinstance(X, np.ndarray) or is_frame(X) else np.empty((len(positions), 0))
        folds = [(positions[a], positions[b]) for a, b in splitter.split(rows, strata, data.groups)]
        if not folds:
            raise ValueError("cv gave no folds; a generator of splits can be used only once.")
        candidates = self._candidates(min(len(train) for train, _ in folds))
        scores, times = zip(*(self._fold(candidates, data, *fold) for fold in folds), strict=True)
        return candidates, np.stack(scores, axis=2), np.array(times)

    def _fold(
        self, candidates: list[Candidate], data: _Data, train: Array, test: Array
    ) -> tuple[Array, tuple[float, float]]:
        (X, y, weights, _, scorings, classes) = data
        started = time.perf_counter()
        known = rows_of(X, train)
        held = rows_of(X, test)
        scoring = 0.0
        scores = []
        if "precomputed" in _listed(self.metric):
            known, held = (rows_of(part.T, train).T for part in (known, held))
        preprocessor, known = self._preprocessed(known, y[train])
        held = held if preprocessor is None else preprocessor.transform(held)
        for metric in self._metrics():
            targets = y[train] if classes is None else LabelsWithClasses(y[train], classes)
            model = self._estimator(**metric).fit(known, targets, rows_of(weights, train))
            fitted = time.perf_counter()
            scores.append(
                fold_scores(model, candidates, scorings, held, y[test], rows_of(weights, test))
            )
            scoring += time.perf_counter() - fitted
        return np.hstack(scores), (time.perf_counter() - started - scoring, scoring)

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

    def _winner_and_queries(self, X: Any) -> tuple[Any, Any]:
        """Return the winner, and X after any preprocessor. X=None stands for the fitted rows."""
        best = self._best
        if not isinstance(best, Pipeline):
            return best, X
        return best[-1], None if X is None else best[0].transform(X)

    @property
    def n_features_in_(self) -> int:
        return int(self._best.n_features_in_)

    @property
    def feature_names_in_(self) -> Array:
        return self._best.feature_names_in_

    def predict(self, X: Any, *, where: Any = None, max_distance: Any = None) -> Array:
        """Return the predictions of the best estimator."""
        winner, queries = self._winner_and_queries(X)
        return winner.predict(queries, where=where, max_distance=max_distance)

    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: Count | None = None,
        return_distance: bool = True,
        *,
        where: Any = None,
        max_distance: Any = None,
    ) -> Any:
        """Return the neighbours that the best estimator finds, after any preprocessor."""
        winner, queries = self._winner_and_queries(X)
        return winner.kneighbors(
            queries, n_neighbors, return_distance, where=where, max_distance=max_distance
        )

    def voters(self, X: Any = None, *, where: Any = None, max_distance: Any = None) -> Voters:
        """Return the rows that decide the best estimator's predictions."""
        winner, queries = self._winner_and_queries(X)
        return Voters(*winner.voters(queries, where=where, max_distance=max_distance))

    def fitted_keys(self, row_numbers: Any = None) -> dict[str, Array]:
        """Return the keys that the best estimator stores for these rows, or for all."""
        return dict(self._winner_and_queries(None)[0].fitted_keys(row_numbers))

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        where: Any = None,
        max_distance: Any = None,
    ) -> float:
        """Return the best estimator's score, by `scoring` where that is given."""
        weights = to_host(sample_weight)[0]
        if self.scoring is not None and where is None and max_distance is None:
            best = self._best
            return scorer_for(best, self.scoring_)(best, to_host(X)[0], to_host(y)[0], weights)
        winner, queries = self._winner_and_queries(X)
        if self.scoring is None:
            return float(winner.score(queries, y, weights, where=where, max_distance=max_distance))
        bounded = {} if max_distance is None else {"max_distance": max_distance}
        scores = fold_scores(
            winner, [bounded], [self.scoring_], queries, to_host(y)[0], weights, where
        )
        return float(scores[0, 0])

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Those that never change an answer also apply to the best estimator."""
        settings = {name: value for name, value in params.items() if name in SETTINGS}
        if settings and (best := vars(self).get("best_estimator_")) is not None:
            (best[-1] if isinstance(best, Pipeline) else best).set_params(**settings)
        super().set_params(**params)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"format": storage.FORMAT, "attributes": storage.with_host_arrays(vars(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"refit": None, **storage.migrated(state)["attributes"]})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = self._estimator().__sklearn_tags__().input_tags
        return tags


def _results(candidates: list[Candidate], named: dict[str, Array], times: Array) -> dict[str, Any]:
    """Build `cv_results_` from each scoring's (candidates, folds) scores, and (folds, 2) times."""
    results: dict[str, Any] = {}
    for name, column in zip(("fit", "score"), times.T / len(candidates), strict=True):
        results[f"mean_{name}_time"] = np.full(len(candidates), column.mean())
        results[f"std_{name}_time"] = np.full(len(candidates), column.std())
    for name in candidates[0]:
        dtype = np.int64 if name == "n_neighbors" else object
        results[f"param_{name}"] = np.ma.array(
            [c[name] for c in candidates], dtype=dtype, mask=False
        )
    results["params"] = candidates
    for name, scores in named.items():
        results |= {f"split{fold}_test_{name}": column for fold, column in enumerate(scores.T)}
        results[f"mean_test_{name}"] = scores.mean(axis=1)
        results[f"std_test_{name}"] = scores.std(axis=1)
        results[f"rank_test_{name}"] = rankdata(-scores.mean(axis=1), method="min").astype(np.int32)
    return results


@documented(*RESULTS, *FEATURES, n_neighbors=CANDIDATES)
@dataclass(repr=False, eq=False)
class KNeighborsClassifierCV(ClassifierMixin, _NeighborsCV):
    """A KNeighborsClassifier whose k is chosen by cross-validation.

    `weights`, `metric`, `p` and `temperature` may be lists of candidates too.

    >>> from sklearn.model_selection import LeaveOneOut
    >>> model = ka.KNeighborsClassifierCV([1, 3], cv=LeaveOneOut())
    >>> model.fit([[0], [1], [5], [6]], [7, 7, 8, 8]).best_params_["n_neighbors"]
    1
    """

    _plain = KNeighborsClassifier
    _pointwise = "accuracy"
    _: KW_ONLY
    class_weight: Any = None
    tie_break: str = "smallest"
    outlier_label: Any = None

    score = _NeighborsCV.score

    @property
    def classes_(self) -> Any:
        return self._best.classes_

    def predict_proba(self, X: Any, *, where: Any = None, max_distance: Any = None) -> Any:
        """Return the probabilities of the best estimator."""
        winner, queries = self._winner_and_queries(X)
        return winner.predict_proba(queries, where=where, max_distance=max_distance)


@documented(*RESULTS, *FEATURES, n_neighbors=CANDIDATES)
@dataclass(repr=False, eq=False)
class KNeighborsRegressorCV(RegressorMixin, _NeighborsCV):
    """A KNeighborsRegressor whose k is chosen by cross-validation.

    `weights`, `metric`, `p` and `temperature` may be lists of candidates too.

    >>> from sklearn.model_selection import LeaveOneOut
    >>> model = ka.KNeighborsRegressorCV([1, 3], cv=LeaveOneOut())
    >>> model.fit([[0], [1], [5], [6]], [1, 1, 9, 9]).best_params_["n_neighbors"]
    1
    """

    _plain = KNeighborsRegressor
    _pointwise = "neg_mean_squared_error"

    score = _NeighborsCV.score
