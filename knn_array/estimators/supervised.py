"""What classifiers and regressors share."""

import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ..core import votes
from ..core.votes import NONE_ALLOWED
from ..devices.places import Place
from ..search.request import Want
from .base import NeighborsBase
from .bases import MultiOutputMixin
from .fitted import Call, Reducer
from .targets import Targets
from .voting import NONE_WITHIN, Voting


class Prediction(NamedTuple):
    want: Want
    reduce: Reducer
    result_bytes: int  # for each query
    is_list: bool = False  # of an array for each output


def vote_bytes(want: Want, result_bytes: int) -> int:
    """The working memory of one query's vote."""
    return 4 * result_bytes + 80 * (want.k or 0) + 1024


@dataclass(repr=False, eq=False)
class Supervised(MultiOutputMixin, NeighborsBase):
    _: KW_ONLY
    weights: Any = "uniform"
    temperature: float = 1.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        votes.check_weighting(self.weights, self.temperature, self.metric)

    def _targets_from(
        self, y: Any, sample_weight: Any, count: int, place: Place, adding: bool
    ) -> Targets:
        raise NotImplementedError

    def _make_targets(
        self, y: Any, sample_weight: Any, count: int, place: Place, adding: bool
    ) -> Targets:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        targets = self._targets_from(y, sample_weight, count, place, adding)
        weights = targets.chunks[0].weights
        if weights is not None and not adding and not place.xp.any(weights > 0):
            raise ValueError("sample_weight is all zero; give some row a weight above zero.")
        return targets

    def _prediction(self, call: Call, method: str) -> Prediction:
        """How `predict` or `predict_proba` is answered."""
        raise NotImplementedError

    def _voting(self, call: Call) -> tuple[Want, Voting]:
        """A row of weight 0 takes none of the k places."""
        self._check_parameters()
        if not call.model.roster.count:
            raise ValueError("Every row has been removed; add some with partial_fit.")
        if call.model.metric[0] is not self.metric:
            votes.check_weighting(self.weights, self.temperature, call.model.metric[0])
        want, voters = self._want(call), call.targets.voters
        may_be_infinite = call.model.searcher.metric.may_be_infinite
        if want.k is None:
            return want, Voting(self.weights, self.temperature, True, NONE_WITHIN, may_be_infinite)
        left = call.model.roster.count - (
            0 if voters is None else len(voters) - int(np.count_nonzero(voters))
        )
        ragged = call.where is not None or (voters is not None and left <= want.k)
        return want.restricted(voters), Voting(
            self.weights, self.temperature, ragged, NONE_ALLOWED, may_be_infinite
        )

    def _wants(self) -> dict[str, Callable[[Call], Want]]:
        return super()._wants() | {"predict": lambda call: self._prediction(call, "predict").want}

    def _recalled(self, call: Call, method: str) -> Prediction:
        """Checking the parameters again would be much of the time of a call with one query."""
        known, key = call.model.predictions, (method, call.queries is None, call.where is None)
        parameters = [value for name, value in vars(self).items() if name != "_fitted"]
        before, prediction = known.get(key, ((), None))
        if prediction is None or not all(map(operator.is_, before, parameters)):
            known[key] = parameters, (prediction := self._prediction(call, method))
        return prediction

    def _predict(self, X: Any, method: str, where: Any) -> Any:
        call = self._call(X, where)
        want, reduce, result_bytes, is_list = self._recalled(call, method)
        results = call.answer(want, reduce, vote_bytes(want, result_bytes))
        return results if is_list else results[0]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Keep the rows and their targets. `sample_weight` scales each row's vote."""
        return self._fit(X, y, sample_weight)
