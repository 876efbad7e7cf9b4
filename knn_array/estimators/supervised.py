"""What classifiers and regressors share."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from sklearn.base import MultiOutputMixin

from ..core import votes
from ..search.batches import Searcher
from .base import NeighborsBase
from .fitted import is_dask
from .targets import Targets


@dataclass(repr=False, eq=False)
class Supervised(MultiOutputMixin, NeighborsBase):
    _: KW_ONLY
    weights: Any = "uniform"
    temperature: float = 1.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        votes.check_weighting(self.weights, self.temperature, self.metric)

    def _targets_from(
        self, y: Any, sample_weight: Any, searcher: Searcher, adding: bool
    ) -> Targets:
        raise NotImplementedError

    def _make_targets(
        self, y: Any, sample_weight: Any, searcher: Searcher, adding: bool
    ) -> Targets:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y, sample_weight = (
            given.compute() if is_dask(given) else given for given in (y, sample_weight)
        )
        targets = self._targets_from(y, sample_weight, searcher, adding)
        weights = targets.chunks[0].weights
        if weights is not None and not adding and not searcher.place.xp.any(weights > 0):
            raise ValueError("sample_weight is all zero; give some row a weight above zero.")
        return targets

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Keep the rows and their targets. `sample_weight` scales each row's vote."""
        return self._fit(X, y, sample_weight)
