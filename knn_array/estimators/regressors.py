"""Regression by a weighted mean of the neighbours."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn.metrics import r2_score

from ..devices.device import Array, Device
from ..docstrings import FITTED, documented
from ..models.model import Model, Queries
from ..models.targets import Targets
from ..models.voting import Prediction
from .bases import RegressorMixin
from .searches import BoundedKSearch, RadiusSearch, to_host
from .supervised import Supervised, read_numbers, read_score_weights


@dataclass(repr=False, eq=False)
class Regressor(RegressorMixin, Supervised):
    """The methods that the two regressors share."""

    def _read_targets(
        self, y: Any, sample_weight: Any, count: int, device: Device, is_partial: bool
    ) -> Targets:
        return read_numbers(y, sample_weight, count, device)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, *, keys: Any = None) -> Self:
        """Add rows. The answers equal those of one fit on all the rows.

        The exception is gower, seuclidean and mahalanobis, whose scales stay those of the first
        call.
        """
        return self._fit(X, y, sample_weight, keys, is_partial=True)

    def predict(self, X: Any, *, where: Any = None, max_distance: Any = None) -> Array:
        """Return each query's float64 estimate. One with no voter gets NaN, with a warning.

        With X=None, each fitted row is a query, and is left out.
        """
        return self._predict(X, "predict", where, max_distance)

    def _prediction(self, model: Model, queries: Queries, method: str, may_pad: bool) -> Prediction:
        assert model.targets is not None
        params, voting = self._voting(model, queries, may_pad)
        result_bytes = 8 * model.targets.outputs
        return Prediction(params, voting.averages, result_bytes, may_be_nan=voting.may_be_padded)

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        where: Any = None,
        max_distance: Any = None,
    ) -> float:
        """Return the coefficient of determination, R squared."""
        predicted = self.predict(X, where=where, max_distance=max_distance)
        truth, predicted = (to_host(values)[0] for values in (y, predicted))
        weights = read_score_weights(sample_weight, len(predicted))
        return float(r2_score(truth, predicted, sample_weight=weights))


@documented(*FITTED)
@dataclass(repr=False, eq=False)
class KNeighborsRegressor(BoundedKSearch, Regressor):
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
