"""What classifiers and regressors share: reading y and the weights, and predicting."""

import functools
import operator
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.exceptions import DataConversionWarning

from ..core import votes
from ..core.containers import canonical
from ..core.inputs import as_numbers, as_weights
from ..core.labels import as_labels, device_for_labels, encode
from ..core.validation import check_lengths, check_values
from ..devices.context import call_context
from ..devices.device import HOST, Array, Device, device_of, is_dask, is_sparse
from ..devices.origins import unwrap
from ..models.model import Model, Queries
from ..models.targets import TargetChunk, Targets
from ..models.voting import Prediction, Voters, Voting, voting_for
from ..search.params import SearchParams
from .base import NeighborsBase, ParamsFor
from .bases import MultiOutputMixin
from .searches import to_host


@dataclass(repr=False, eq=False)
class Supervised(MultiOutputMixin, NeighborsBase):
    """The parameters and methods of the estimators that have targets."""

    _: KW_ONLY
    weights: Any = "uniform"
    temperature: float = 1.0

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, keys: Any = None) -> Self:
        """Keep the rows and their targets. `sample_weight` scales each row's vote.

        `keys` is a dict or a DataFrame of keys for each row, which conditions can then name.
        """
        return self._fit(X, y, sample_weight, keys)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        votes.check_weighting(self.weights, self.temperature, self.metric)

    def _read_targets(
        self, y: Any, sample_weight: Any, count: int, device: Device, is_partial: bool
    ) -> Targets:
        """Read y as labels or as numbers."""
        raise NotImplementedError

    def _prediction(self, model: Model, queries: Queries, method: str, may_pad: bool) -> Prediction:
        """Return how `method`, which is "predict" or "predict_proba", is to be answered.

        With `may_pad`, the call has a filter or a largest distance of its own.
        """
        raise NotImplementedError

    def _make_targets(
        self, y: Any, sample_weight: Any, count: int, device: Device, is_partial: bool
    ) -> Targets:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        targets = self._read_targets(y, sample_weight, count, device, is_partial)
        weights = targets.chunks[0].weights
        if weights is not None and not is_partial and not device.xp.any(weights > 0):
            raise ValueError("sample_weight is all zero; give some row a weight above zero.")
        return targets

    def _voting(self, model: Model, queries: Queries, may_pad: bool) -> tuple[SearchParams, Voting]:
        """Check the parameters, and return the search for the voters and the rules of the vote."""
        self._check_parameters()
        votes.check_weighting(self.weights, self.temperature, model.metric_options[0])
        if not (model.row_ids.count or may_pad or getattr(self, "max_distance", None) is not None):
            raise ValueError("The model has no rows left, or none yet; add some with partial_fit.")
        params = self._search_params(model, queries, may_pad)
        params, voting = voting_for(model, params, self.weights, self.temperature, may_pad)
        return params, self._vote_rules(model, voting)

    def _searches(self) -> dict[str, ParamsFor]:
        return super()._searches() | {"predict": lambda *arguments: self._voting(*arguments)[0]}

    def _vote_rules(self, model: Model, voting: Voting) -> Voting:
        """Return the rules of the vote, with any that only this kind of estimator has."""
        return voting

    def voters(self, X: Any = None, *, where: Any = None, max_distance: Any = None) -> Voters:
        """Return the rows that decide each prediction: their numbers, distances, labels and shares.

        A class's shares add up to its probability, and a regressor's estimate is the sum of the
        labels times their shares. Without X, each fitted row is a query, and is left out. A query
        with fewer voters than others is padded as in `kneighbors`, with shares of 0.
        """
        model, queries = self._read_queries(X)
        assert model.targets is not None
        may_pad = where is not None or max_distance is not None
        params, voting = self._voting(model, queries, may_pad)
        if max_distance is not None:
            params = model.within_distance(params, queries, max_distance)
        if params.k is None:
            counts = to_host(model.count_within(queries, params, where))[0]
            params = params._replace(k=int(counts.max(initial=1)))
        reduce = functools.partial(voting.voters, model.row_ids)
        query_bytes = (params.k or 0) * (128 + 64 * model.targets.outputs)
        found = Voters(*model.answer(queries, params, reduce, where, query_bytes))
        if width := model.targets.sparse_labels:
            labels = scipy.sparse.coo_array(found.labels).reshape(*found.shares.shape, width)
            return found._replace(labels=labels)
        return found

    def _predict(self, X: Any, method: str, where: Any, max_distance: Any) -> Any:
        """Answer `method`. Its Prediction is cached while the parameters stay the same objects."""
        model, queries = self._read_queries(X)
        may_pad = where is not None or max_distance is not None
        key = method, X is None, may_pad
        parameters = [value for name, value in vars(self).items() if name != "_fitted"]
        earlier, prediction = model.predictions.get(key, ((), None))
        if prediction is None or not all(map(operator.is_, earlier, parameters)):
            prediction = self._prediction(model, queries, method, may_pad)
            model.predictions[key] = parameters, prediction
        params = prediction.params
        if max_distance is not None:
            params = model.within_distance(params, queries, max_distance)
        results = model.answer(queries, params, prediction.reduce, where, prediction.query_bytes)
        if prediction.may_be_nan and not is_dask(results[0]) and _has_nan(unwrap(results[0])[0]):
            cause = "within specified radius" if params.k is None else "that may vote"
            warnings.warn(
                f"One or more samples have no neighbors {cause}; predicting NaN. Let more rows "
                "be found to avoid it.",
                stacklevel=3,
            )
        return results if prediction.is_list else results[0]


def _has_nan(values: Array) -> bool:
    """Return whether an array on any device holds a NaN."""
    device = device_of(values)
    with call_context(device):
        return bool(device.xp.any(device.xp.isnan(values)))


def read_sample_weight(sample_weight: Any, count: int, device: Device) -> Array | None:
    """Check the weights of `count` rows, and return a float64 copy on `device`, or None."""
    if sample_weight is None:
        return None
    weights = as_weights(sample_weight, "sample_weight", device)
    if weights.ndim == 0:
        return device.full(count, float(weights))
    if weights.ndim != 1:
        raise ValueError(f"sample_weight has shape {weights.shape}; pass one weight for each row.")
    check_lengths(count, weights.shape[0], "sample_weight")
    return device.xp.asarray(weights, copy=True)


def read_score_weights(sample_weight: Any, count: int) -> Array | None:
    """Check the `sample_weight` of a call to `score`, and return it in NumPy."""
    weights = read_sample_weight(to_host(sample_weight)[0], count, HOST)
    if weights is not None and not weights.any():
        raise ValueError("sample_weight is all zero; give some row a weight above zero.")
    return weights


def _by_output(y: Array, count: int) -> Array:
    """Check that y has `count` rows, and return a view of it with shape (outputs, rows)."""
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(
            f"y has shape {y.shape}; pass one value, or one row of values, for each row."
        )
    check_lengths(count, y.shape[0], "y")
    return y[None, :] if y.ndim == 1 else y.T


def read_labels(y: Any, sample_weight: Any, count: int, device: Device) -> Targets:
    """Check a classifier's y for `count` rows, and encode each output's labels on `device`."""
    if is_sparse(y):
        no_columns = device.empty((0, count), device.xp.int64)
        weights = read_sample_weight(sample_weight, count, device)
        return Targets([TargetChunk(no_columns, None, weights, read_indicators(y, count))], False)
    labels = as_labels(y, "y", device_for_labels(count, device))
    outputs = _by_output(labels, count)
    codes = []
    classes = []
    for output in range(outputs.shape[0]):
        found, coded = encode(outputs[output, :], device)
        kind = found.values.dtype.kind
        if kind == "c" or (kind == "f" and np.any(found.values != np.rint(found.values))):
            raise ValueError(
                "Unknown label type: continuous. y has fractional values; use a regressor, "
                "or pass the labels as text."
            )
        codes.append(coded)
        classes.append(found.values)
    is_flat = len(codes) == 1
    if is_flat and labels.ndim == 2:
        message = "A column-vector y was passed when a 1d array was expected; use y.ravel()."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
    columns = codes[0][None, :] if is_flat else device.xp.stack(codes)
    weights = read_sample_weight(sample_weight, count, device)
    return Targets([TargetChunk(columns, classes, weights)], is_flat)


def read_indicators(y: Any, count: int) -> Any:
    """Check a sparse multilabel y for `count` rows, and return a CSR copy with only its ones."""
    if y.ndim != 2 or not y.shape[1]:
        raise ValueError(f"y is sparse, with shape {y.shape}; pass a column for each label.")
    check_lengths(count, y.shape[0], "y")
    kind = (
        scipy.sparse.csr_array if isinstance(y, scipy.sparse.sparray) else scipy.sparse.csr_matrix
    )
    indicators = kind(canonical(y)[0], copy=True)
    indicators.eliminate_zeros()
    if np.any(indicators.data != 1):
        raise ValueError(
            "A sparse y must hold only 0 and 1, as multilabel targets do; or call .toarray()."
        )
    return indicators


def read_numbers(y: Any, sample_weight: Any, count: int, device: Device) -> Targets:
    """Check a regressor's y for `count` rows, and copy it to `device` as float64."""
    numbers = device.widen(device.put(as_numbers(y, "y")[0]))
    check_values(numbers, "y", 1e130)
    columns = _by_output(device.compact(device.xp.asarray(numbers, copy=True)), count)
    weights = read_sample_weight(sample_weight, count, device)
    return Targets([TargetChunk(columns, None, weights)], is_flat=numbers.ndim == 1)


def read_class_weight(class_weight: Any, classes: list[Array], is_complete: bool) -> Any:
    """Check `class_weight`, and return None, "balanced", or a new dict for each output.

    If `classes` is complete, a label that seems misspelt is refused.
    """
    if class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced"):
        return class_weight
    rules = class_weight if isinstance(class_weight, list) else [class_weight]
    if len(rules) != len(classes) or not all(isinstance(rule, Mapping) for rule in rules):
        raise ValueError(
            f'class_weight={class_weight!r} is not valid; pass "balanced", a dict from label to '
            "weight, or a list with a dict for each output."
        )
    for rule, labels in zip(rules, classes, strict=True):
        as_weights(list(rule.values()), "class_weight")
        known = set(labels.tolist())
        if is_complete and set(rule) - known and known - set(rule):
            raise ValueError(
                f"class_weight names {sorted(set(rule) - known, key=repr)}, which y does not hold; "
                "use the labels of y."
            )
    return [dict(rule) for rule in rules]
