"""What every estimator shares: fitting references, checking queries, moving and storing."""

import warnings
import weakref
from collections.abc import Callable
from copy import deepcopy, replace
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from ..core.frames import batch_as_table, check_same_columns, column_names
from ..core.inputs import as_matrix, check_shape
from ..core.metrics import asks_for_packed, resolve_metric, unused_p
from ..core.validation import check_k, check_option
from ..devices.boundary import Boundary
from ..devices.origins import FROM_HOST, Origin, computed
from ..devices.places import HOST, Array, Place, is_dask, is_sparse, nearest_place, work_place
from ..devices.threads import Lock
from ..search.learning import learnt_parameters
from ..search.precomputed import Precomputed
from ..search.references import References
from ..search.request import Settings, Want, checked_settings
from ..search.searcher import Searcher
from . import storage
from .fitted import Call, Fitted
from .roster import Roster
from .routing import RequestsMetadata
from .targets import Targets
lazy from ..search.shards import Shards

# Removed rows are only hidden, until they are this share of those stored.
MOST_REMOVED = 1 / 4
METHODS = "predict", "kneighbors", "radius_neighbors"
_WRITING: weakref.WeakKeyDictionary[Any, Lock] = weakref.WeakKeyDictionary()


@dataclass(repr=False, eq=False)
class NeighborsBase(RequestsMetadata):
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

    # Fitted attributes are marked ClassVar only so that they are not parameters.
    n_features_in_: ClassVar[int]
    feature_names_in_: ClassVar[Array]
    n_samples_fit_: ClassVar[int]
    effective_metric_: ClassVar[Any]
    effective_metric_params_: ClassVar[dict[str, Any]]

    def _settings(self) -> Settings:
        return checked_settings(self.algorithm, self.n_jobs, self.working_memory, self.progress)

    def _check_parameters(self) -> None:
        """Subclasses add their own. The metric is checked once the data's width is known."""
        check_k(self.leaf_size, name="leaf_size")

    def _want(self, call: Call, size: Any = None) -> Want:
        """What to search for: `size` is a k or a radius, in place of the estimator's own."""
        raise NotImplementedError

    def _make_targets(
        self, y: Any, sample_weight: Any, count: int, place: Place, adding: bool
    ) -> Targets | None:
        return None

    def _matrix(
        self, X: Any, metric: Any, packed: bool, *, may_be_empty: bool = False
    ) -> tuple[Any, Origin]:
        graph = metric == "precomputed" and is_sparse(X)
        if not graph and not is_dask(X):
            return as_matrix(X, "X", metric, packed=packed, may_be_empty=may_be_empty)
        check_shape(X.shape, "X", may_be_empty=may_be_empty)
        return (X.tocsr() if graph else X), FROM_HOST

    def _searcher(
        self, values: Any, spec: tuple[Any, Any, Any], place: Place, *, copy: bool
    ) -> Searcher | Shards:
        metric = resolve_metric(*spec, values.shape[1]).for_references(values)
        if is_dask(values):
            return Shards(values, metric, self.device, self._settings())
        if metric.name == "precomputed":
            return Precomputed(values, metric, place, copy=copy)
        return References.fit(values, metric, place, self._settings(), "X", copy=copy)

    def _fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, adding: bool = False
    ) -> Self:
        self._check_parameters()
        if X is None:
            raise ValueError("X is None; pass the rows to fit.")
        if isinstance(X, NeighborsBase):  # as in scikit-learn, it stands for its rows
            X = X._model.rows()
        if reason := unused_p(self.metric, self.p, self.metric_params):
            warnings.warn(reason, stacklevel=3)
        with self._writing():
            if adding and self.__sklearn_is_fitted__():
                return self._add(X, y, sample_weight)
            values, home = self._matrix(X, self.metric, asks_for_packed(self.metric_params))
            params = deepcopy(storage.portable(self.metric_params))
            place = HOST if is_dask(values) else work_place(self.device, home.place)
            with self._settings().boundary(place, home.place):
                spec = self.metric, self.p, learnt_parameters(self.metric, params, values)
                searcher = self._searcher(values, spec, place, copy=self.copy)
                targets = self._make_targets(
                    y, sample_weight, searcher.count, searcher.place, adding
                )
            return self._publish(
                Fitted(
                    searcher,
                    targets,
                    spec,
                    column_names(X),
                    place.name,
                    Roster(searcher.count),
                    home,
                ),
                X,
            )

    def _writing(self) -> Lock:
        """Held while the model is replaced. Readers never wait for it."""
        return _WRITING.setdefault(self, Lock())

    def _add(self, X: Any, y: Any, sample_weight: Any) -> Self:
        old, values = (call := self._call(X))[:2]
        if not isinstance(old.searcher, References) or is_dask(values):
            raise TypeError(
                "partial_fit takes neither Dask arrays nor precomputed distances; use fit."
            )
        if (self.metric, self.p) != old.metric[:2]:
            raise ValueError("metric or p has changed since the model was fitted; call fit.")
        if not values.shape[0]:
            return self
        with call.boundary():
            searcher = old.searcher.extended(values, copy=self.copy)
            targets = self._make_targets(y, sample_weight, call.size, searcher.place, adding=True)
            if old.targets is not None and targets is not None:
                targets = old.targets.extended(targets)
            fitted = replace(
                old, searcher=searcher, targets=targets, roster=old.roster.extended(call.size)
            )
        return self._publish(fitted)

    def remove(self, row_numbers: Any) -> Self:
        """Remove rows for good. The others keep their numbers, and later rows get new ones.

        A number that the model does not have is an error, and then nothing is removed.
        """
        with self._writing():
            old = self._model
            if not isinstance(old.searcher, References):
                raise TypeError(
                    "remove takes neither Dask arrays nor precomputed distances; use where=."
                )
            roster = old.roster.without(row_numbers)
            fitted = replace(
                old, roster=roster, targets=old.targets and old.targets.without(roster.removed)
            )
            mapped = any(part.file is not None for part in old.searcher.parts)
            worth = len(roster.removed) > MOST_REMOVED * roster.stored and not mapped
            return self._publish(fitted.compacted if worth or not roster.count else fitted)

    @property
    def row_numbers_(self) -> Array:
        """The numbers of the rows that the model has, in rising order."""
        return self._model.roster.numbers

    def fitted_rows(self) -> tuple[Any, Array]:
        """A copy of the model's rows, on the host, and their numbers. Dask rows stay lazy."""
        model = self._model
        rows = model.rows()
        return rows if is_dask(rows) else HOST.put(rows).copy(), model.roster.numbers

    def _publish(self, fitted: Fitted, X: Any = None) -> Self:
        """Make this the model. `X` is given by a new fit, whose column names replace the old."""
        with Boundary(fitted.searcher.place):
            fitted = replace(fitted, attributes=self._attributes(fitted))
        if X is not None and (fitted.columns is not None or hasattr(self, "feature_names_in_")):
            named = batch_as_table(X) if fitted.columns else np.empty((0, 1))
            validate_data(self, named, skip_check_array=True)
        self.__dict__.update(fitted.attributes, _fitted=fitted)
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
            "n_samples_fit_": fitted.roster.count,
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

    def _call(self, X: Any, where: Any = None) -> Call:
        model = self._model
        if X is None:
            return Call(model.compacted, None, model.origin, self._settings(), where)
        if model.columns is not None or (type(X) is not np.ndarray and hasattr(X, "columns")):
            validate_data(
                self, batch_as_table(X), reset=False, skip_check_array=True, ensure_2d=False
            )
            check_same_columns(model.columns, X)
        if isinstance(X, list) and not X:
            X = np.empty((0, model.searcher.width))
        values, origin = self._matrix(
            X, model.metric[0], asks_for_packed(model.metric[2]), may_be_empty=True
        )
        if values.shape[1] != model.searcher.width:
            raise ValueError(
                f"X has {values.shape[1]} features, but {type(self).__name__} is expecting "
                f"{model.searcher.width} features as input; pass the columns that it was fitted on."
            )
        return Call(model, values, origin, self._settings(), where)

    def _wants(self) -> dict[str, Callable[[Call], Want]]:
        """What each method searches for."""
        return {}

    def explain(self, X: Any = None, method: str | None = None, *, where: Any = None) -> str:
        """The route that a call with these queries would take now, and why. It changes nothing.

        `method` is "predict", "kneighbors" or "radius_neighbors"; by default, the first that
        this estimator has.
        """
        if X is None:
            model = self._model.without_removed()
            call = Call(model, None, model.origin, self._settings(), where)
        else:
            call = self._call(X, where)
        wants = self._wants()
        method = next(name for name in METHODS if name in wants) if method is None else method
        check_option(method, "method", wants)
        if (local := call.local) is None:
            return "on Dask's workers: each plans for its own chunks."
        if not call.size:
            return "no search: there are no queries."
        with call.boundary():
            want = call.narrowed(wants[method](call))
            if X is None:
                return local.explain(local.own_queries, want.with_self(), call.settings)
            return local.explain(call.queries, want, call.settings)

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A new `device` or `working_memory` also applies to a fitted model."""
        with self._writing():
            moving = params.get("device") is not None and self.__sklearn_is_fitted__()
            place = work_place(params["device"], HOST) if moving else None
            super().set_params(**params)
            if self.__sklearn_is_fitted__() and (moving or "working_memory" in params):
                self._fitted = self._moved(self._model, place or self._model.searcher.place)
        return self

    def _moved(self, old: Fitted, place: Place) -> Fitted:
        with Boundary(old.searcher.place):
            targets = (
                None
                if old.targets is None
                else Targets.restored(old.targets.stored()).without(old.roster.removed)
            )
        with self._settings().boundary(place, old.searcher.place):
            if isinstance(old.searcher, Searcher):
                searcher: Searcher | Shards = old.searcher.moved(place)
            else:
                searcher = self._searcher(old.searcher.values, old.metric, place, copy=False)
        return replace(old, searcher=searcher, targets=targets, device=place.name)

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(vars(self))
        model = attributes.pop("_fitted", None)
        state = {"format": storage.FORMAT, "attributes": storage.portable(attributes)}
        if model is None:
            return state
        model = model.without_removed()
        with Boundary(model.searcher.place):
            values = model.searcher.values
            return state | {
                "references": HOST.put(computed(values)),
                "targets": None if model.targets is None else model.targets.stored(),
                "metric": model.metric,
                "columns": model.columns,
                "device": model.device,
                "numbers": model.roster.table,
                "gone": model.roster.gone,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = storage.current(state)
        self.__dict__.update(state["attributes"])
        if "references" in state:
            place, spec = nearest_place(state["device"]), state["metric"]
            with self._settings().boundary(place, HOST):
                searcher = self._searcher(state["references"], spec, place, copy=False)
            targets = None if state["targets"] is None else Targets.restored(state["targets"])
            attributes = {k: v for k, v in state["attributes"].items() if k.endswith("_")}
            roster = Roster(searcher.count, state["numbers"], state["gone"])
            self._fitted = Fitted(
                searcher,
                targets,
                spec,
                state["columns"],
                state["device"],
                roster,
                attributes=attributes,
            )

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        precomputed = self.metric == "precomputed"
        tags.input_tags.pairwise = tags.input_tags.positive_only = precomputed
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags
