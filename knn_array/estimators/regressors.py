"""Regression by a weighted mean of the neighbours."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

from sklearn.metrics import r2_score

from ..devices.context import call_context
from ..devices.device import Array, Device, device_of, is_dask
from ..devices.origins import unwrap
from ..docstrings import FITTED, documented
from ..models.model import Model, Queries
from ..models.targets import Targets
from ..models.voting import Prediction
from .bases import RegressorMixin
from .searches import KSearch, RadiusSearch, to_host
from .supervised import Supervised, read_numbers, read_score_weights


@dataclass(repr=False, eq=False)
class Regressor(RegressorMixin, Supervised):
    """The methods that the two regressors share."""

    def _read_targets(
        self, y: Any, sample_weight: Any, count: int, device: Device, is_partial: bool
    ) -> Targets:
        return read_numbers(y, sample_weight, count, device)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows. The answers equal those of one fit on all the rows.

        Scales that were learnt for seuclidean or mahalanobis stay those of the first call.
        """
        return self._fit(X, y, sample_weight, is_partial=True)

    def predict(self, X: Any, *, where: Any = None) -> Array:
        """Return each query's float64 estimate.

        With X=None, each fitted row is a query, left out.
        """
        return self._predict(X, "predict", where)

    def _prediction(self, model: Model, queries: Queries, method: str, where: Any) -> Prediction:
        assert model.targets is not None
        params, voting = self._voting(model, queries, where)
        return Prediction(params, voting.averages, 8 * model.targets.outputs)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, where: Any = None) -> float:
        """Return the coefficient of determination, R squared."""
        truth, predicted = (to_host(values)[0] for values in (y, self.predict(X, where=where)))
        weights = read_score_weights(sample_weight, len(predicted))
        return float(r2_score(truth, predicted, sample_weight=weights))


@documented(*FITTED)
@dataclass(repr=False, eq=False)
class KNeighborsRegressor(KSearch, Regressor):
    """Estimates each query's target from its `n_neighbors` nearest rows.

    >>> ka.KNeighborsRegressor(2).fit([[0], [1], [5]], [1, 2, 9]).predict([[0]])
    array([1.5])
    """


@documented(*FITTED)
@dataclass(repr=False, eq=False)
class RadiusNeighborsRegressor(RadiusSearch, Regressor):
    """Estimates each query's target from the rows within `radius`.

    >>> ka.RadiusNeighborsRegressor(2).fit([[0], [1], [5]], [1, 2, 9]).predict([[0]])
    array([1.5])
    """

    def predict(self, X: Any, *, where: Any = None) -> Array:
        """Return each query's estimate.

        As in scikit-learn, no neighbour gives NaN and a warning.
        """
        predicted = super().predict(X, where=where)
        if not is_dask(predicted) and _has_nan(unwrap(predicted)[0]):
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN. "
                "Raise radius to avoid it.",
                stacklevel=2,
            )
        return predicted


def _has_nan(values: Array) -> bool:
    """Return whether an array on any device holds a NaN."""
    device = device_of(values)
    with call_context(device):
        return bool(device.xp.any(device.xp.isnan(values)))
