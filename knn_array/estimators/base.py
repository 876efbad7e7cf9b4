"""What every estimator shares: fitting references, checking queries, moving and storing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from ..core.devices import FROM_HOST, HOST, Array, Origin, Place, is_from, nearest_place, work_place
from ..core.metrics import resolve_metric
from ..core.selection import Neighbors
from ..core.validation import (
    as_matrix,
    check_k,
    check_same_columns,
    check_shape,
    column_names,
    is_sparse,
)
from ..search.batches import Searcher
from ..search.precomputed import Precomputed
from ..search.references import References
from ..search.request import Settings, Want
from . import storage
from .targets import Targets

Reducer: TypeAlias = Callable[[Any, Neighbors], tuple[Array, ...]]


def is_dask(value: object) -> bool:
    return is_from(value, "dask.array", "Array")


@dataclass(frozen=True)
class Fitted:
    """Replaced whole, so that a failed call, or another thread, never sees half a model."""

    searcher: Searcher
    targets: Targets | None
    metric: tuple[Any, Any, Any]  # metric, p and metric_params, as they were at fit
    columns: list[Any] | None
    device: str  # where the model belongs, though it may be loaded where that is missing
    origin: Origin = FROM_HOST  # of the fitted rows, whose kind results have when X is None


@dataclass(repr=False, eq=False)
class NeighborsBase(BaseEstimator):
    _: KW_ONLY
    algorithm: str = "auto"
    leaf_size: int = 30
    metric: Any = "minkowski"
    p: float = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    device: Any = None
    copy: bool = True
    working_memory: float | None = None
    progress: bool = True

    def _settings(self) -> Settings:
        return Settings(self.algorithm, self.n_jobs, self.working_memory, self.progress)

    def _check_parameters(self) -> None:
        """Subclasses add their own. The metric is checked once the data's width is known."""
        check_k(self.leaf_size, name="leaf_size")

    def _want(self, own: bool, size: Any = None) -> Want:
        """What to search for: `size` is a k or a radius, and `own` means the fitted rows ask."""
        raise NotImplementedError

    def _make_targets(
        self, y: Any, sample_weight: Any, searcher: Searcher, adding: bool
    ) -> Targets | None:
        return None

    def _matrix(self, X: Any, metric: Any, *, may_be_empty: bool = False) -> tuple[Any, Origin]:
        graph = metric == "precomputed" and is_sparse(X)
        if not graph and not is_dask(X):
            return as_matrix(X, "X", may_be_empty=may_be_empty)
        check_shape(X.shape, "X", may_be_empty=may_be_empty)
        return (X.tocsr() if graph else X), FROM_HOST

    def _searcher(
        self, values: Any, spec: tuple[Any, Any, Any], place: Place, *, copy: bool
    ) -> Searcher:
        metric = resolve_metric(*spec, values.shape[1])
        if is_dask(values):
            from ..search.shards import Shards

            return Shards(values, metric, self.device, self._settings())
        if metric.name == "precomputed":
            return Precomputed(values, metric, place, copy=copy)
        return References.fit(values, metric, place, self._settings(), "X", copy=copy)

    def _fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, adding: bool = False
    ) -> Self:
        self._check_parameters()
        self._settings()
        if adding and self.__sklearn_is_fitted__():
            return self._add(X, y, sample_weight)
        values, home = self._matrix(X, self.metric)
        spec = self.metric, self.p, deepcopy(storage.on_host(self.metric_params))
        place = HOST if is_dask(values) else work_place(self.device, home.place)
        with place.active():
            searcher = self._searcher(values, spec, place, copy=self.copy)
            targets = self._make_targets(y, sample_weight, searcher, adding)
        columns = column_names(X)
        fitted = Fitted(searcher, targets, spec, columns, storage.device_name(place), home)
        attributes = self._attributes(fitted)
        if columns is not None or hasattr(self, "feature_names_in_"):
            validate_data(self, X if columns else np.empty((0, 1)), skip_check_array=True)
        self.__dict__.update(attributes, _fitted=fitted)
        return self

    def _add(self, X: Any, y: Any, sample_weight: Any) -> Self:
        old = self._fitted
        values, _ = self._queries(X)
        if not isinstance(old.searcher, References) or is_dask(values):
            raise TypeError(
                "partial_fit takes neither Dask arrays nor precomputed distances; use fit."
            )
        if not values.shape[0]:
            return self
        place, settings = old.searcher.place, self._settings()
        with place.active():
            more = References.fit(values, old.searcher.metric, place, settings, "X", copy=self.copy)
            targets = self._make_targets(y, sample_weight, more, adding=True)
            if old.targets is not None and targets is not None:
                targets = old.targets.extended(targets)
            searcher = old.searcher.extended(more, settings)
        fitted = replace(old, searcher=searcher, targets=targets)
        self.__dict__.update(self._attributes(fitted), _fitted=fitted)
        return self

    def _attributes(self, fitted: Fitted) -> dict[str, Any]:
        """The public attributes of a fitted estimator."""
        name, p, params = fitted.metric
        params = dict(params or {})
        if isinstance(name, str) and name in ("minkowski", "p"):
            name, p = fitted.searcher.metric.name, params.pop("p", p)
            params = {"p": p, "w": None, **params} if name == "minkowski" else {}
        return {
            "n_features_in_": fitted.searcher.width,
            "n_samples_fit_": fitted.searcher.count,
            "effective_metric_": name,
            "effective_metric_params_": params,
        }

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    @property
    def _model(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first.")
        fitted: Fitted = self._fitted
        return fitted

    def _queries(self, X: Any) -> tuple[Any, Origin]:
        model = self._model
        if X is None:
            return None, model.origin
        if model.columns is not None or (type(X) is not np.ndarray and hasattr(X, "columns")):
            validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=False)
            check_same_columns(model.columns, X)
        if isinstance(X, list) and not X:
            X = np.empty((0, model.searcher.width))
        values, origin = self._matrix(X, model.metric[0], may_be_empty=True)
        if values.shape[1] != model.searcher.width:
            raise ValueError(
                f"X has {values.shape[1]} features, but {type(self).__name__} is expecting "
                f"{model.searcher.width} features as input; pass the columns that it was fitted on."
            )
        return values, origin

    def _answer(self, X: Any, want: Want, reduce: Reducer, row_bytes: int = 0) -> list[Array]:
        """Search, reduce each batch of neighbours, and return arrays of X's kind."""
        model, (queries, origin), settings = self._model, self._queries(X), self._settings()
        if is_dask(queries) or model.searcher.is_sharded:
            from ..search.shards import answer_lazily

            want = want._replace(as_set=False)  # shards are merged by distance
            return answer_lazily(
                model.searcher, model.targets, queries, origin, want, settings, reduce
            )
        reducer = functools.partial(reduce, model.targets)
        results = model.searcher.collect(queries, want, settings, reducer, origin.place, row_bytes)
        return results if origin.wrap is None else [origin.give(result) for result in results]

    def explain(self, X: Any = None) -> str:
        """The route that a search for these queries would take now, and why."""
        searcher, queries = self._model.searcher, self._queries(X)[0]
        if not isinstance(searcher, References) or is_dask(queries):
            return (
                "precomputed distances"
                if isinstance(searcher, Precomputed)
                else "planned on each Dask worker"
            )
        return searcher.explain(
            searcher.values if X is None else queries, self._want(X is None), self._settings()
        )

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A new `device` or `working_memory` also applies to a fitted model."""
        moving = params.get("device") is not None and self.__sklearn_is_fitted__()
        place = work_place(params["device"], HOST) if moving else None
        super().set_params(**params)
        if self.__sklearn_is_fitted__() and (moving or "working_memory" in params):
            old = self._model
            place = place or old.searcher.place
            searcher = self._searcher(old.searcher.values, old.metric, place, copy=False)
            self._fitted = replace(old, searcher=searcher, device=storage.device_name(place))
        return self

    def __getstate__(self) -> dict[str, Any]:
        attributes = storage.on_host({k: v for k, v in vars(self).items() if k != "_fitted"})
        state = {"format": storage.FORMAT, "attributes": attributes}
        if self.__sklearn_is_fitted__():
            model, values = self._fitted, self._fitted.searcher.values
            state |= {
                "references": storage.on_host(values.compute() if is_dask(values) else values),
                "targets": None if model.targets is None else model.targets.stored(),
                "metric": model.metric,
                "columns": model.columns,
                "device": model.device,
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        storage.check_format(state)
        self.__dict__.update(state["attributes"])
        if "references" in state:
            place = nearest_place(state["device"])
            searcher = self._searcher(state["references"], state["metric"], place, copy=False)
            targets = None if state["targets"] is None else Targets.restored(state["targets"])
            self._fitted = Fitted(
                searcher, targets, state["metric"], state["columns"], state["device"]
            )

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        precomputed = self.metric == "precomputed"
        tags.input_tags.pairwise = tags.input_tags.positive_only = tags.input_tags.sparse = (
            precomputed
        )
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags
