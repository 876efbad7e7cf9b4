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

from ..core.selection import Neighbors
from ..core.validation import Count, check_k, check_option
from ..devices.context import Settings, call_context
from ..devices.device import HOST, Array
from ..devices.origins import FROM_HOST
from ..docstrings import FITTED, documented
from ..models.model import Model, Queries
from ..search.layouts import gather_rows
from ..search.params import SearchParams
from ..search.segments import Segments
from .bases import OutlierMixin
from .searches import KSearch, to_host

# This is added to a mean distance, as in scikit-learn, so that a density is always finite.
LEAST_DISTANCE = 1e-10
# With contamination="auto", a score below this marks an outlier.
USUAL_OFFSET = -1.5


def _kth_distances(model: Model, settings: Settings, found: Neighbors) -> Array:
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
    with call_context(model.index.device):
        queries = Queries(gather_rows(model.rows(), asking), FROM_HOST)
    # Each query also finds itself, at 0.
    k = min(found.indices.shape[1] + 1, int(distinct.sum()))
    params = SearchParams(k, settings, mask=distinct)
    try:
        distances = to_host(*model.answer(queries, params, _unchanged))[0]
    except ValueError as error:  # A precomputed graph may hold too few neighbours.
        raise ValueError(
            "Some rows have n_neighbors or more copies, so their densities need that many distinct "
            f"neighbours; remove the copies, or supply those neighbours. {error}"
        ) from error
    kth[crowded] = np.where(np.isfinite(distances), distances, 0.0).max(axis=1)[owners]
    return kth


def _densities(kth: Array, found: Neighbors) -> Array:
    """Return each query's local reachability density, from the fitted rows' k-th distances."""
    return 1.0 / (np.maximum(found.distances, kth[found.indices]).mean(axis=1) + LEAST_DISTANCE)


def _scores(kth: Array, densities: Array, found: Neighbors) -> Array:
    """Return each query's negated outlier factor, from the fitted k-th distances and densities."""
    found = Neighbors(*map(HOST.put, found))
    own = _densities(kth, found)
    # A row that is infinitely far from its neighbours has a density of 0, and the lowest score.
    ratios = densities[found.indices] / np.where(own > 0, own, 1.0)[:, None]
    return np.where(own > 0, -ratios.mean(axis=1), -np.inf)


def _with_novelty(wanted: bool) -> Any:
    """Return a decorator that offers a method only while `novelty` equals `wanted`."""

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

    def fit(self, X: Any, y: Any = None, *, keys: Any = None) -> Self:
        """Keep the rows and any `keys`, and score each row among the others. y is ignored."""
        return self._fit(X, keys=keys)

    def _public_attributes(self, model: Model) -> dict[str, Any]:
        """Score the rows that are left. `remove` calls this too, so the scores follow it."""
        fitted = model.without_removed(keep=True)
        count = fitted.row_ids.count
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
        params = SearchParams(k, self._settings())
        found = Neighbors(*to_host(*fitted.answer(Queries(None, FROM_HOST), params, _unchanged)))
        kth = _kth_distances(fitted, params.settings, found)
        densities = _densities(kth, found)
        scores = _scores(kth, densities, found)
        if scores[np.isfinite(scores)].min(initial=0) < -1e7 and not self.novelty:
            warnings.warn(
                "Some rows are almost equal, which makes the scores near them huge; round the "
                "values so that they are equal, or raise n_neighbors.",
                stacklevel=5,
            )
        auto = self.contamination == "auto"
        return super()._public_attributes(fitted) | {
            "n_neighbors_": k,
            "negative_outlier_factor_": scores,
            "offset_": USUAL_OFFSET
            if auto
            else np.percentile(scores, 100 * float(self.contamination)),
            "_densities_": (kth, densities),
        }

    @_with_novelty(False)
    def fit_predict(self, X: Any, y: Any = None) -> Array:
        """Fit, and return -1 for each row that is an outlier and 1 for the others."""
        model = self.fit(X)._model
        outliers = model.attributes["negative_outlier_factor_"] < model.attributes["offset_"]
        with call_context(model.origin.device):
            return model.origin.give(np.where(outliers, -1, 1))

    def _among(self, where: Any) -> Self:
        """Return a copy fitted on only the masked rows, since a density depends on which rows
        count.
        """
        if not isinstance(self._model.index, Segments):
            raise TypeError(
                "Outlier factors take no where with Dask arrays or precomputed distances; fit on "
                "the rows that pass."
            )
        twin = copy.copy(self)
        row_ids = twin._model.row_ids
        mask = twin._model.where_reader.shared_mask(where)
        return twin.remove(row_ids.numbers[~np.delete(mask, row_ids.removed)])

    def _scored(self, X: Any, where: Any, finish: Callable[[float, Array], Array]) -> Array:
        """Return finish(offset, scores) for new rows."""
        model, queries = (self if where is None else self._among(where))._read_queries(X)
        model = model.without_removed(keep=True)
        known = model.attributes
        k = known["n_neighbors_"]
        reduce = functools.partial(_finished_scores, finish, known["offset_"], known["_densities_"])
        return model.answer(queries, SearchParams(k, self._settings()), reduce, None, 64 * k)[0]

    @_with_novelty(True)
    def score_samples(self, X: Any, *, where: Any = None) -> Array:
        """Return new rows' negated outlier factors: about -1 for an inlier, and lower for an
        outlier.
        """
        return self._scored(X, where, lambda offset, scores: scores)

    @_with_novelty(True)
    def decision_function(self, X: Any, *, where: Any = None) -> Array:
        """Return `score_samples`, shifted so that outliers are below 0."""
        return self._scored(X, where, lambda offset, scores: scores - offset)

    @_with_novelty(True)
    def predict(self, X: Any = None, *, where: Any = None) -> Array:
        """Return -1 for each new row that is an outlier, and 1 for the others."""
        return self._scored(X, where, lambda offset, scores: np.where(scores < offset, -1, 1))


def _unchanged(targets: None, found: Neighbors) -> Neighbors:
    """Reduce neighbours to their own distances and positions."""
    return found


def _finished_scores(
    finish: Any, offset: float, fitted: tuple[Array, Array], targets: None, found: Neighbors
) -> tuple[Array]:
    """Reduce neighbours to finish(offset, scores). `fitted` is (k-th distances, densities)."""
    return (finish(offset, _scores(*fitted, found)),)
