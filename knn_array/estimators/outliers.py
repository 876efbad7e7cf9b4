"""The local outlier factor (Breunig, Kriegel, Ng and Sander, 2000)."""

import copy
import functools
import numbers
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from ..core.conditions import Condition, resolved
from ..core.selection import Neighbors
from ..core.validation import Count, check_k, check_option
from ..devices.boundary import Boundary
from ..devices.origins import FROM_HOST
from ..devices.places import HOST, Array
from ..manual import FITTED, documented
from ..search.forms import gathered
from ..search.request import Want
from .bases import OutlierMixin
from .fitted import Call, Fitted
from .searches import KSearch, to_host

# Added to a mean distance, so that a density is always finite. It is scikit-learn's value.
LEAST_DISTANCE = 1e-10
USUAL_OFFSET = -1.5


def _kth_distances(call: Call, found: Neighbors) -> Array:
    """Return each fitted row's k-th distance, given its k neighbours among the others.

    A row with k copies would have an infinite density. As the paper advises, it gets the distance
    to its k-th distinct neighbour instead, or to the farthest if there are fewer.
    """
    kth = found.distances[:, -1].copy()
    crowded = kth == 0
    if not crowded.any():
        return kth
    # Ties are ordered by index, so a row's first neighbour is the first of its other copies.
    rows = np.arange(len(kth))
    first_copies = np.where(found.distances[:, 0] == 0, np.minimum(found.indices[:, 0], rows), rows)
    distinct = first_copies == rows
    asking, owners = np.unique_inverse(first_copies[crowded])
    with call.boundary():
        queries = gathered(call.model.rows(), asking)
    # Each query also finds itself, at 0.
    want = Want(min(found.indices.shape[1] + 1, int(distinct.sum())), among=distinct)
    try:
        distances = to_host(*call._replace(queries=queries).answer(want, _both))[0]
    except ValueError as error:  # A precomputed graph may hold too few neighbours.
        raise ValueError(
            "Some rows have n_neighbors or more copies, so their densities need that many distinct "
            f"neighbours; remove the copies, or supply those neighbours. {error}"
        ) from error
    kth[crowded] = np.where(np.isfinite(distances), distances, 0.0).max(axis=1)[owners]
    return kth


def _densities(kth: Array, found: Neighbors) -> Array:
    return 1.0 / (np.maximum(found.distances, kth[found.indices]).mean(axis=1) + LEAST_DISTANCE)


def _scores(kth: Array, densities: Array, _: None, found: Neighbors) -> tuple[Array]:
    found = Neighbors(*map(HOST.put, found))
    return (-(densities[found.indices] / _densities(kth, found)[:, None]).mean(axis=1),)


def _with_novelty(wanted: bool) -> Any:
    def check(model: LocalOutlierFactor) -> bool:
        if model.novelty != wanted:
            raise AttributeError(
                f"This method needs novelty={wanted}, for {'new' if wanted else 'the fitted'} rows."
            )
        return True

    return available_if(check)


@documented("negative_outlier_factor_", "offset_", *FITTED)
@dataclass(repr=False, eq=False)
class LocalOutlierFactor(OutlierMixin, KSearch):
    """Scores each row by how much sparser its surroundings are than those of its neighbours.

    >>> ka.LocalOutlierFactor(2).fit_predict([[0], [1], [2], [50]])
    array([ 1,  1,  1, -1])
    """

    n_neighbors: Count = 20
    _: KW_ONLY
    contamination: float | str = "auto"
    novelty: bool = False

    n_neighbors_: ClassVar[int]
    negative_outlier_factor_: ClassVar[Array]
    offset_: ClassVar[float]

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option(self.novelty, "novelty", (True, False))
        if self.metric == "inner_product":
            raise ValueError('Densities need distances of 0 or more; use metric="cosine".')
        share: Any = self.contamination
        if share != "auto" and not (isinstance(share, numbers.Real) and 0 < float(share) <= 0.5):
            raise ValueError(
                f'contamination={share!r} is out of range; pass "auto", or a share up to 0.5.'
            )

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the rows, and score each among the others. y is ignored."""
        return self._fit(X)

    def _attributes(self, fitted: Fitted) -> dict[str, Any]:
        """They follow from the rows that are left, so `remove` finds them again."""
        fitted, count = fitted.compacted, fitted.roster.count
        if self.n_neighbors > count:
            warnings.warn(
                f"n_neighbors ({self.n_neighbors}) is greater than the total number of samples "
                f"({count}).",
                stacklevel=5,
            )
        k = check_k(
            max(1, min(self.n_neighbors, count - 1)),
            count - 1,
            "n_neighbors",
            f"other rows (n_samples = {count})",
        )
        call = Call(fitted, None, FROM_HOST, self._settings())
        found = Neighbors(*to_host(*call.answer(Want(k), _both)))
        kth = _kth_distances(call, found)
        (scores,) = _scores(kth, densities := _densities(kth, found), None, found)
        if scores.min() < -1e7 and not self.novelty:
            warnings.warn(
                "Some rows are almost equal, which makes the scores near them huge; round the "
                "values so that they are equal, or raise n_neighbors.",
                stacklevel=5,
            )
        auto = self.contamination == "auto"
        return super()._attributes(fitted) | {
            "n_neighbors_": k,
            "negative_outlier_factor_": scores,
            "offset_": USUAL_OFFSET
            if auto
            else np.percentile(scores, 100 * float(self.contamination)),
            "_densities_": (kth, densities),
        }

    @_with_novelty(False)
    def fit_predict(self, X: Any, y: Any = None) -> Array:
        """-1 for each of the rows that is an outlier, and 1 for the others."""
        model = self.fit(X)._model
        outliers = model.attributes["negative_outlier_factor_"] < model.attributes["offset_"]
        with Boundary(model.origin.place):
            return model.origin.give(np.where(outliers, -1, 1))

    def _among(self, where: Any) -> Self:
        """A row's density depends on which others count, so a mask takes a model of its own."""
        if isinstance(where, Condition):
            raise TypeError("Outlier factors take only a mask as where; score each group in turn.")
        twin = copy.copy(self)
        roster = twin._model.roster
        mask: Array = resolved(where, 0, roster.by_position)[0]
        return twin.remove(roster.numbers[~np.delete(mask, roster.removed)])

    def _scored(self, X: Any, where: Any, finish: Callable[[float, Array], Array]) -> Array:
        call = (self if where is None else self._among(where))._call(X)
        call = call._replace(model=call.model.compacted)
        known = call.model.attributes
        reduce = functools.partial(_finished, finish, known["offset_"], known["_densities_"])
        return call.answer(Want(known["n_neighbors_"]), reduce, 64 * known["n_neighbors_"])[0]

    @_with_novelty(True)
    def score_samples(self, X: Any, *, where: Any = None) -> Array:
        """The negated outlier factor of new rows: about -1 for an inlier, lower for an outlier."""
        return self._scored(X, where, lambda offset, scores: scores)

    @_with_novelty(True)
    def decision_function(self, X: Any, *, where: Any = None) -> Array:
        """`score_samples`, shifted so that outliers are below 0."""
        return self._scored(X, where, lambda offset, scores: scores - offset)

    @_with_novelty(True)
    def predict(self, X: Any = None, *, where: Any = None) -> Array:
        """-1 for each new row that is an outlier, and 1 for the others."""
        return self._scored(X, where, lambda offset, scores: np.where(scores < offset, -1, 1))


def _both(_: None, found: Neighbors) -> Neighbors:
    return found


def _finished(
    finish: Any, offset: float, known: tuple[Array, Array], _: None, found: Neighbors
) -> tuple[Array]:
    return (finish(offset, _scores(*known, None, found)[0]),)
