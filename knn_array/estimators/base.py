"""What every estimator shares: fitting rows, checking queries, removing, moving and storing."""

import warnings
import weakref
from collections.abc import Callable
from copy import deepcopy, replace
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from ..core.containers import batch_as_table, check_same_columns, column_names, is_frame
from ..core.inputs import SKIP_NAN, as_matrix, check_shape
from ..core.keys import Keys
from ..core.metrics import (
    METRIC_NAMES,
    asks_for_packed,
    resolve_metric,
    unused_p,
    with_named_features,
)
from ..core.tables import Column, TableCoding, encode_table
from ..core.validation import check_k, check_option
from ..devices.choosing import nearest_devices, stored_name, working_devices
from ..devices.context import Settings, call_context
from ..devices.device import HOST, Array, Device, Devices, is_dask, is_sparse
from ..devices.origins import FROM_HOST, Origin, computed
from ..devices.threads import Lock
from ..models import stored_keys
from ..models.model import AnyIndex, Model, Queries
from ..models.row_ids import RowIds
from ..models.scales import with_learnt_scales
from ..models.targets import Targets
from ..search.index import Index
from ..search.params import SearchParams, checked_settings
from ..search.precomputed import Precomputed
from ..search.segments import Segments
from . import storage
from .bases import LikeScikitLearn, RequestsMetadata
lazy from ..search.shards import Shards

# Removed rows are only hidden, until they are this share of the stored rows.
MOST_REMOVED = 1 / 4
# By default, `explain` describes the first of these methods that an estimator has.
EXPLAINED_METHODS = "predict", "kneighbors", "radius_neighbors"
_WRITE_LOCKS: weakref.WeakKeyDictionary[Any, Lock] = weakref.WeakKeyDictionary()

# This function returns what one of an estimator's methods would search for. Its last argument says
# whether the result may be padded.
type ParamsFor = Callable[[Model, Queries, bool], SearchParams]


@dataclass(repr=False, eq=False)
class NeighborsBase(LikeScikitLearn, RequestsMetadata):
    """The parameters and the fitted Model that all the neighbour estimators have."""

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
        """Refuse invalid parameters, except the metric's arguments, which need the rows' width."""
        if isinstance(self.metric, str):
            check_option(self.metric, "metric", METRIC_NAMES)
        check_k(self.leaf_size, name="leaf_size")

    def _search_params(self, model: Model, queries: Queries, may_pad: bool) -> SearchParams:
        """Return what the estimator's own n_neighbors or radius asks a search for."""
        raise NotImplementedError

    def _searches(self) -> dict[str, ParamsFor]:
        """Return, by name, the methods that `explain` can describe."""
        return {}

    def _make_targets(
        self, y: Any, sample_weight: Any, count: int, device: Device, is_partial: bool
    ) -> Targets | None:
        """Check the targets of `count` rows, and put them on `device`, if the estimator has any."""
        return None

    def _read_matrix(
        self, X: Any, metric: Any, metric_params: Any, *, may_be_empty: bool = False
    ) -> tuple[Any, Origin]:
        """Like `as_matrix`, but a Dask array stays lazy and a graph keeps its explicit zeros."""
        is_graph = metric == "precomputed" and is_sparse(X)
        if type(X) is np.ndarray or not (is_graph or is_dask(X)):
            packed = metric_params is not None and asks_for_packed(metric_params)
            return as_matrix(X, "X", metric, packed=packed, may_be_empty=may_be_empty)
        if is_dask(X) and np.isnan(X.shape).any():  # A Dask array's length may be unknown.
            X = X.copy().compute_chunk_sizes()
        check_shape(X.shape, "X", may_be_empty=may_be_empty)
        return (X.tocsr() if is_graph else X), FROM_HOST

    def _make_index(
        self, values: Any, metric_options: tuple[Any, Any, Any], devices: Devices, *, copy: bool
    ) -> AnyIndex:
        metric = resolve_metric(*metric_options, values.shape[1]).for_references(values)
        if is_dask(values):
            return Shards(values, metric, self.device, self._settings())
        if metric.name == "precomputed":
            return Precomputed(values, metric, devices[0], copy=copy)
        return Segments.fit(values, metric, devices, "X", copy=copy)

    def _fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        keys: Any = None,
        *,
        is_partial: bool = False,
    ) -> Self:
        """Do the work of `fit` or, with `is_partial`, of `partial_fit`."""
        self._check_parameters()
        if X is None:
            raise ValueError("X is None; pass the rows to fit.")
        coding = None
        if isinstance(X, NeighborsBase):  # As in scikit-learn, an estimator stands for its rows.
            coding = X._model.coding
            X = X.fitted_rows()[0] if coding else X._model.rows()
        if reason := unused_p(self.metric, self.p, self.metric_params):
            warnings.warn(reason, stacklevel=3)
        with self._write_lock():
            old = self._model if is_partial and self.__sklearn_is_fitted__() else None
            if old is not None and old.row_ids.end:
                return self._add_rows(X, y, sample_weight, keys)
            # The first rows to come decide the dtype and the layout, so they are fitted anew.
            if old is not None and not self._read_queries(X)[1].values.shape[0]:
                return self
            columns = column_names(X)
            rows, coding = encode_table(X, "X", coding) if self.metric == "gower" else (X, None)
            values, origin = self._read_matrix(
                rows, self.metric, self.metric_params, may_be_empty=is_partial
            )
            named = stored_keys.read_named_keys(keys, values.shape[0])
            params = with_named_features(self.metric_params, columns)
            params = deepcopy(storage.with_host_arrays(params))
            devices = (HOST,) if is_dask(values) else working_devices(self.device, origin.device)
            with call_context(devices[0], origin.device, self._settings()):
                options = (
                    self.metric,
                    self.p,
                    with_learnt_scales(self.metric, params, values, coding),
                )
                index = self._make_index(values, options, devices, copy=self.copy)
                targets = self._make_targets(
                    y, sample_weight, index.count, index.device, is_partial
                )
                if old is not None and old.targets is not None and targets is not None:
                    targets = old.targets.extended(targets)
            device_name = stored_name(self.device, devices)
            model = Model(
                index, RowIds(index.count), targets, origin, options, columns, coding, device_name
            )
            if old is not None and old.keys:
                return self._publish(replace(model, keys=stored_keys.extended(old.keys, named)), X)
            return self._publish(replace(model, keys=stored_keys.stored(named)), X)

    def _write_lock(self) -> Lock:
        """Return the lock that is held while the model is replaced. Readers never wait for it."""
        return _WRITE_LOCKS.setdefault(self, Lock())

    def _add_rows(self, X: Any, y: Any, sample_weight: Any, keys: Any) -> Self:
        old, added = self._read_queries(X)
        if not isinstance(old.index, Segments) or is_dask(added.values):
            raise TypeError(
                "partial_fit takes neither Dask arrays nor precomputed distances; use fit."
            )
        if (self.metric, self.p) != old.metric_options[:2]:
            raise ValueError("metric or p has changed since the model was fitted; call fit.")
        count = added.values.shape[0]
        if not count:
            return self
        coding = old.coding
        if coding is not None:  # New categories need codes of their own.
            values, coding = encode_table(X, "X", coding)
            added = added._replace(values=values)
        all_keys = stored_keys.extended(old.keys, stored_keys.read_named_keys(keys, count))
        with old.context(added, self._settings()):
            index = old.index.extended(added.values, copy=self.copy)
            targets = self._make_targets(y, sample_weight, count, index.device, is_partial=True)
            if old.targets is not None and targets is not None:
                targets = old.targets.extended(targets)
        row_ids = old.row_ids.extended(count)
        model = replace(
            old, index=index, targets=targets, row_ids=row_ids, keys=all_keys, coding=coding
        )
        return self._publish(model)

    def remove(self, row_numbers: Any) -> Self:
        """Remove rows for good. The others keep their numbers, and later rows get new ones.

        A number that the model does not have is an error, and then nothing is removed.
        """
        with self._write_lock():
            old = self._model
            if not isinstance(old.index, Segments):
                raise TypeError(
                    "remove takes neither Dask arrays nor precomputed distances; use where=."
                )
            row_ids = old.row_ids.without(row_numbers)
            targets = None if old.targets is None else old.targets.without(row_ids.removed)
            model = replace(old, row_ids=row_ids, targets=targets)
            has_many_hidden = len(row_ids.removed) > MOST_REMOVED * row_ids.stored
            if not row_ids.count or (has_many_hidden and not old.index.has_mapped_file):
                model = model.without_removed()
            return self._publish(model)

    @property
    def row_numbers_(self) -> Array:
        """The numbers of the rows that the model has, in rising order."""
        return self._model.row_ids.numbers

    def fitted_rows(self) -> tuple[Any, Array]:
        """Return a copy of the model's rows on the host, and their numbers.

        Dask rows stay lazy. Under the Gower distance, a table comes back as an array of objects.
        """
        model = self._model
        rows = model.rows()
        if model.coding is not None:
            return model.coding.decoded(HOST.put(rows)), model.row_ids.numbers
        return rows if is_dask(rows) else HOST.put(rows).copy(), model.row_ids.numbers

    def fitted_keys(self, row_numbers: Any = None) -> dict[str, Array]:
        """Return by name the stored keys of the rows with these numbers, or of all that are left.

        Each is a NumPy array with the shape of `row_numbers`. Times that had a zone are in UTC.
        """
        model = self._model
        numbers = model.row_ids.numbers if row_numbers is None else row_numbers
        positions = model.row_ids.positions_of(numbers, "fitted_keys")
        return {name: column.at(positions).values[()] for name, column in model.keys.items()}

    def _publish(self, model: Model, X: Any = None) -> Self:
        """Make this the fitted model. A new fit passes its `X`, for the names of its columns."""
        with call_context(model.index.device):
            model = replace(model, attributes=self._public_attributes(model))
        if X is not None and (model.columns is not None or hasattr(self, "feature_names_in_")):
            named = batch_as_table(X) if model.columns else np.empty((0, 1))
            validate_data(self, named, skip_check_array=True)
        self.__dict__.update(model.attributes, _fitted=model)
        return self

    def _public_attributes(self, model: Model) -> dict[str, Any]:
        """Return the attributes that the estimator has once `model` is its fitted model."""
        name, p, params = model.metric_options
        params = dict(params or {})
        if isinstance(name, str) and name in ("minkowski", "p"):
            name = model.index.metric.name
            p = params.pop("p", p)
            params = {"p": p, "w": None, **params} if name == "minkowski" else {}
        return {
            "n_features_in_": model.index.width,
            "n_samples_fit_": model.row_ids.count,
            "effective_metric_": name,
            "effective_metric_params_": params,
        }

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    @property
    def _model(self) -> Model:
        model: Model | None = vars(self).get("_fitted")
        if model is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first.")
        return model

    def _read_queries(self, X: Any, keep: bool = True) -> tuple[Model, Queries]:
        """Return the fitted model, which a call reads only once, and the checked queries `X`.

        With X=None the queries are the fitted rows. `keep` is then as for `Model.without_removed`.
        """
        model = self._model
        if X is None:
            return model.without_removed(keep), Queries(None, model.origin)
        if isinstance(X, Queries):
            return model, X
        width = model.index.width
        names = column_names(X)
        if type(X) is not np.ndarray and model.columns is None and _is_empty_column(X, names):
            X, names = np.empty((0, width)), None
        if model.columns is not None or names is not None:
            table = np.empty((0, 1)) if names is None else batch_as_table(X)
            validate_data(self, table, reset=False, skip_check_array=True, ensure_2d=False)
            check_same_columns(model.columns, X)
        if isinstance(X, list) and not X:
            X = np.empty((0, width))
        metric, _, metric_params = model.metric_options
        if metric == "gower":
            X = encode_table(X, "X", model.coding, learns=False)[0]
        values, origin = self._read_matrix(X, metric, metric_params, may_be_empty=True)
        if values.shape[1] != width:
            raise ValueError(
                f"X has {values.shape[1]} features, but {type(self).__name__} is expecting "
                f"{width} features as input; pass the columns that it was fitted on."
            )
        return model, Queries(values, origin)

    def explain(self, X: Any = None, method: str | None = None, *, where: Any = None) -> str:
        """Describe the route that a call with these queries would take now. It changes nothing.

        `method` is "predict", "kneighbors" or "radius_neighbors". The default is the first of
        those that this estimator has.
        """
        model, queries = self._read_queries(X, keep=False)
        searches = self._searches()
        if method is None:
            method = next(name for name in EXPLAINED_METHODS if name in searches)
        check_option(method, "method", searches)
        return model.explain(queries, searches[method](model, queries, where is not None), where)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A new `device` or `working_memory` also applies to a fitted model."""
        with self._write_lock():
            is_fitted = self.__sklearn_is_fitted__()
            is_moving = is_fitted and params.get("device") is not None
            devices = working_devices(params["device"], HOST) if is_moving else None
            super().set_params(**params)
            if devices is not None:
                moved = self._moved(self._model, devices)
                self._fitted = replace(moved, device_name=stored_name(self.device, devices))
            elif is_fitted and "working_memory" in params:
                self._fitted = self._moved(self._model, self._model.index.devices)
        return self

    def _moved(self, old: Model, devices: Devices) -> Model:
        """Return the model on `devices`, stored to suit the estimator's working memory."""
        targets = None
        if old.targets is not None:
            with call_context(old.index.device):
                targets = Targets.from_state(old.targets.state()).without(old.row_ids.removed)
        with call_context(devices[0], old.index.device, self._settings()):
            if isinstance(old.index, Index):
                index: AnyIndex = old.index.moved(devices)
            else:
                index = self._make_index(old.index.rows(), old.metric_options, devices, copy=False)
        return replace(old, index=index, targets=targets)

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(vars(self))
        model = attributes.pop("_fitted", None)
        state = {"format": storage.FORMAT, "attributes": storage.with_host_arrays(attributes)}
        if model is None:
            return state
        model = model.without_removed()
        with call_context(model.index.device):
            coding, rows = None, HOST.put(computed(model.index.rows()))
            if model.coding is not None:  # The categories of removed rows are not stored.
                coding, rows = model.coding.stored(rows)
            return state | {
                "references": rows,
                "coding": coding,
                "targets": None if model.targets is None else model.targets.state(),
                "metric": model.metric_options,
                "columns": model.columns,
                "device": model.device_name,
                "numbers": model.row_ids.table,
                "gone": model.row_ids.gone,
                "keys": {name: column.whole()._asdict() for name, column in model.keys.items()},
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = storage.migrated(state)
        self.__dict__.update(state["attributes"])
        if "references" not in state:
            return
        devices = nearest_devices(state["device"])
        with call_context(devices[0], HOST, self._settings()):
            index = self._make_index(state["references"], state["metric"], devices, copy=False)
        self._fitted = Model(
            index,
            RowIds(index.count, state["numbers"], state["gone"]),
            targets=None if state["targets"] is None else Targets.from_state(state["targets"]),
            metric_options=state["metric"],
            columns=state["columns"],
            coding=state["coding"] and TableCoding([Column.of(*it) for it in state["coding"]]),
            device_name=state["device"],
            attributes={name: it for name, it in state["attributes"].items() if name.endswith("_")},
            keys=stored_keys.stored({name: Keys(**it) for name, it in state["keys"].items()}),
        )

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.metric in SKIP_NAN
        tags.input_tags.string = tags.input_tags.categorical = self.metric == "gower"
        return tags


def _is_empty_column(X: Any, names: list[Any] | None) -> bool:
    """Return whether X is one column with no rows, which may be a column of vectors."""
    is_column = hasattr(X, "to_numpy") or is_frame(X)
    return is_column and len(names or ()) < 2 and not len(X)
