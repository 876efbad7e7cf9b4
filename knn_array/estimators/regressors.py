"""Regression by a weighted mean of the neighbours."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

from sklearn.metrics import r2_score

from ..devices.boundary import Boundary
from ..devices.origins import unwrap
from ..devices.places import Array, Place, is_dask, place_of
from ..manual import FITTED, documented
from .bases import RegressorMixin
from .fitted import Call
from .searches import KSearch, RadiusSearch, to_host
from .supervised import Prediction, Supervised
from .target_input import number_targets, score_weights
from .targets import Targets


@dataclass(repr=False, eq=False)
class Regressor(RegressorMixin, Supervised):
    def _targets_from(
        self, y: Any, sample_weight: Any, count: int, place: Place, adding: bool
    ) -> Targets:
        return number_targets(y, sample_weight, count, place)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows. The answers equal those of one fit on all of them."""
        return self._fit(X, y, sample_weight, adding=True)

    def predict(self, X: Any, *, where: Any = None) -> Array:
        """Each query's float64 estimate. With X=None, each fitted row's, with that row left out."""
        return self._predict(X, "predict", where)

    def _prediction(self, call: Call, method: str) -> Prediction:
        want, voting = self._voting(call)
        return Prediction(want, voting.averages, 8 * call.targets.outputs)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, where: Any = None) -> float:
        """The coefficient of determination, R squared."""
        truth, predicted = (to_host(values)[0] for values in (y, self.predict(X, where=where)))
        weights = score_weights(sample_weight, len(predicted))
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
        """As in scikit-learn, a query with no neighbour gets NaN, with a warning."""
        predicted = super().predict(X, where=where)
        if not is_dask(predicted) and _has_nan(unwrap(predicted)[0]):
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN. "
                "Raise radius to avoid it.",
                stacklevel=2,
            )
        return predicted


def _has_nan(values: Array) -> bool:
    place = place_of(values)
    with Boundary(place):
        return bool(place.xp.any(place.xp.isnan(values)))
