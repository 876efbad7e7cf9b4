"""Fill each missing value from the nearest rows that have it."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import impute
from sklearn.utils.validation import check_is_fitted, validate_data
lazy import narwhals as nw

from ..core.containers import as_narwhals, batch_as_table, column_names, is_frame
from ..core.inputs import SKIP_NAN, as_matrix, is_missing
from ..core.metrics import with_named_features
from ..core.tables import TableCoding, encode_table, with_gaps_filled
from ..core.validation import Count, check_k, check_option, check_values
from ..devices.context import call_context
from ..devices.device import HOST, Array, is_sparse
from ..devices.origins import Origin, on_host
from ..docstrings import FEATURES, documented
from ..models.donors import DonorSearch
from .bases import OneToOneFeatureMixin
from .unsupervised import NearestNeighbors

MYPY = False  # Mypy alone takes this name to be true.
if MYPY:
    from knn_array.estimators.typed_bases import KNNImputer as ScikitLearnImputer
else:
    ScikitLearnImputer = impute.KNNImputer


@documented(
    *FEATURES,
    weights='"uniform", "distance", or a function of the distances.',
    metric='"nan_euclidean", "gower" for a table of mixed columns, or a '
    "function of two rows and `missing_values`.",
    metric_params="Weights in w, and for gower any ranges.",
    copy="False fills X in place, where it can.",
)
@dataclass(repr=False, eq=False, kw_only=True)
class KNNImputer(OneToOneFeatureMixin, ScikitLearnImputer):
    """Fills each missing value with the mean of the nearest rows that have that feature.

    With metric="gower", a category is filled by their vote.

    >>> ka.KNNImputer(n_neighbors=1).fit([[0, 3], [5, 9]]).transform([[4, float("nan")]])
    array([[4., 9.]])
    """

    missing_values: Any = np.nan
    n_neighbors: Count = 5
    weights: Any = "uniform"
    metric: Any = "nan_euclidean"
    metric_params: dict[str, Any] | None = None
    copy: bool = True
    add_indicator: bool = False
    keep_empty_features: bool = False
    algorithm: str = "auto"
    n_jobs: int | None = None
    device: Any = None
    working_memory: float | None = None

    def _read(self, X: Any, reset: bool) -> tuple[Array, Origin, TableCoding | None]:
        """Return X as host floats with NaN for each missing value, its origin, and any coding."""
        if is_sparse(X):
            raise TypeError("KNNImputer takes no sparse input; call .toarray().")
        marks_nan = is_missing(self.missing_values)
        rows, coding = X, None
        if self.metric == "gower":
            if not marks_nan:
                raise ValueError(
                    'metric="gower" takes no missing_values; write them as None or NaN.'
                )
            if column_names(X) and not reset:
                validate_data(self, batch_as_table(X), reset=False, skip_check_array=True)
            known = None if reset else self.neighbors_._model.coding
            rows, coding = encode_table(X, "X", known, learns=reset or known is not None)
        given, origin = as_matrix(rows, "X")
        given = given.toarray() if is_sparse(given) else on_host(given)
        remedy = (
            f"write them as missing_values={self.missing_values!r}, or pass missing_values=np.nan"
        )
        check_values(given, "X", math.inf, marks_nan, nan_remedy=remedy)
        named = batch_as_table(X) if column_names(X) else given
        validate_data(self, named, reset=reset, skip_check_array=True)
        keeps = given.dtype in (np.float16, np.float32, np.float64)
        in_place = keeps and not (reset or self.copy) and given.flags.writeable
        values = given if in_place else given.astype(given.dtype if keeps else np.float64)
        if not marks_nan:
            values[values == self.missing_values] = np.nan
        return values, origin, coding

    def _check_parameters(self) -> None:
        check_k(self.n_neighbors, name="n_neighbors")
        if not callable(self.weights):
            check_option(self.weights, "weights", ("uniform", "distance", None))
        if not callable(self.metric):
            check_option(self.metric, "metric", SKIP_NAN)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the rows. y is ignored."""
        self._check_parameters()
        values, origin, coding = self._read(X, reset=True)
        device = origin.device.name if self.device is None else self.device
        metric = (
            functools.partial(_called, self.metric, self.missing_values)
            if callable(self.metric)
            else self.metric
        )
        settings = {name: getattr(self, name) for name in ("algorithm", "n_jobs", "working_memory")}
        params = with_named_features(self.metric_params, column_names(X))
        self.neighbors_ = NearestNeighbors(
            metric=metric,
            metric_params=params,
            device=device,
            copy=False,
            progress=False,
            **settings,
        ).fit(values if coding is None else X)
        self.n_present_ = len(values) - np.count_nonzero(np.isnan(values), axis=0)
        self.means_ = np.nansum(values, axis=0, dtype=np.float64) / np.maximum(self.n_present_, 1)
        for column in np.flatnonzero(coding.is_categorical) if coding else ():
            codes = values[:, column]
            self.means_[column] = np.bincount(codes[~np.isnan(codes)].astype(np.int64)).argmax()
        return self

    def _kept(self) -> Array:
        return (self.n_present_ > 0) | self.keep_empty_features

    def _indicated(self) -> Array:
        return (self.n_present_ < self.neighbors_.n_samples_fit_) & self.add_indicator

    @property
    def indicator_(self) -> Any:
        """With `add_indicator`, a MissingIndicator whose `features_` are the flagged columns."""
        flagged = self._indicated()
        if not self.add_indicator:
            return None
        marker = np.nan if is_missing(self.missing_values) else self.missing_values
        row = np.where(flagged, marker, float(marker == 0))
        return impute.MissingIndicator(missing_values=marker, error_on_new=False).fit(row[None])

    def transform(self, X: Any) -> Any:
        """Return X with its missing values filled in."""
        check_is_fitted(self, "neighbors_")
        self._check_parameters()
        values, origin, coding = self._read(X, reset=False)
        missing = np.isnan(values)
        model = self.neighbors_._model
        settings = self.neighbors_._settings()
        with call_context(model.index.device, HOST, settings):
            k = int(self.n_neighbors)
            donors = DonorSearch(model, settings, k, self.weights, self.means_, self.n_present_)
            donors.fill(values, missing & (self.n_present_ > 0))
        is_empty = self.n_present_ == 0
        if coding is not None and any(it.kind not in ("numbers", None) for it in coding.columns):
            values = with_gaps_filled(X, coding, values, missing & ~is_empty)
            if is_frame(values):
                return self._finished_frame(as_narwhals(values), missing)
        values[:, is_empty] = 0
        if not self._kept().all() or self.add_indicator:
            values = np.hstack([values[:, self._kept()], missing[:, self._indicated()]])
        with call_context(origin.device):
            return origin.give(values)

    def _finished_frame(self, frame: Any, missing: Array) -> Any:
        """Drop or zero a narwhals frame's columns that had no value at fit, and add any flags."""
        names = np.array(frame.columns, object)
        zeros = {name: np.zeros(len(frame)) for name in names[self.n_present_ == 0]}
        flagged = np.flatnonzero(self._indicated())
        flags = {f"missingindicator_{names[j]}": missing[:, j] for j in flagged}
        added = (nw.new_series(*it, backend=frame.implementation) for it in (zeros | flags).items())
        return frame.with_columns(*added).drop(list(names[~self._kept()])).to_native()

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the columns that are kept, and then those of any indicators."""
        names = super().get_feature_names_out(input_features)
        indicators = [f"missingindicator_{name}" for name in names[self._indicated()]]
        return np.array([*names[self._kept()], *indicators], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = is_missing(self.missing_values)
        tags.input_tags.string = tags.input_tags.categorical = self.metric == "gower"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _called(metric: Any, marker: Any, a: Array, b: Array, **params: Any) -> float:
    """Call a user's metric with missing values as `marker`. A NaN distance becomes infinite."""
    a, b = (row if is_missing(marker) else np.where(np.isnan(row), marker, row) for row in (a, b))
    distance = float(metric(a, b, missing_values=marker, **params))
    return math.inf if math.isnan(distance) else distance
