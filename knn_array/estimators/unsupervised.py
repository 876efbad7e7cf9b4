"""Neighbours without targets: searches, graphs and the graph transformer."""

import copy
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from ..core.validation import Count, check_k, check_option
from ..devices.origins import FROM_HOST
from ..docstrings import FITTED, documented
from ..models.model import Model, Queries
from ..search.params import SearchParams, check_radius
from .base import NeighborsBase
from .bases import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from .graphs import MODES, SYMMETRIES
from .searches import BoundedKSearch, RadiusSearch


@dataclass(repr=False, eq=False)
class Unsupervised(NeighborsBase):
    """The fitting methods of the estimators that have no targets."""

    def fit(self, X: Any, y: Any = None, *, keys: Any = None) -> Self:
        """Keep the rows. y is ignored.

        `keys` is a dict or a DataFrame of keys for each row, which conditions can then name.
        """
        return self._fit(X, keys=keys)

    def partial_fit(self, X: Any, y: Any = None, *, keys: Any = None) -> Self:
        """Add rows, numbered after those already there."""
        return self._fit(X, keys=keys, is_partial=True)


@documented(*FITTED)
@dataclass(repr=False, eq=False)
class NearestNeighbors(BoundedKSearch, RadiusSearch, Unsupervised):
    """Finds the k nearest rows, or those within a radius.

    >>> ka.NearestNeighbors(2).fit([[0], [1], [5]]).kneighbors([[4]]).indices
    array([[2, 1]])
    """

    n_neighbors: Count = 5
    radius: float = field(default=1.0, kw_only=True)

    def _check_parameters(self) -> None:
        """Allow either default to be None, for a user who gives one in every call."""
        if self.n_neighbors is not None:
            check_k(self.n_neighbors, name="n_neighbors")
        if self.radius is not None:
            check_radius(self.radius, self.metric)
        if self.max_distance is not None:
            check_radius(self.max_distance, self.metric, "max_distance")
        NeighborsBase._check_parameters(self)


@dataclass(repr=False, eq=False)
class GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Unsupervised):
    """The parameters and the tags that the two graph transformers share."""

    _: KW_ONLY
    mode: str = "distance"
    symmetric: str | None = None

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option(self.mode, "mode", MODES)
        check_option(self.symmetric, "symmetric", SYMMETRIES)

    @property
    def _n_features_out(self) -> int:
        return self._model.row_ids.end

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64"]
        return tags


@documented(*FITTED)
@dataclass(repr=False, eq=False)
class KNeighborsTransformer(GraphTransformer, BoundedKSearch):
    """Turns rows into a sparse graph of their neighbours, for estimators that take one.

    In "distance" mode each row has one more entry, since a fitted row is its own neighbour.

    >>> ka.KNeighborsTransformer(1).fit([[0], [1], [5]]).transform([[4]]).toarray()
    array([[0., 3., 1.]])
    """

    def _search_params(self, model: Model, queries: Queries, may_pad: bool) -> SearchParams:
        k = self.n_neighbors + (self.mode == "distance")
        return self._nearest_params(model, queries, k, may_pad)

    def transform(self, X: Any, *, where: Any = None) -> Any:
        """Return the sparse graph of each query's neighbours."""
        return self.kneighbors_graph(
            X,
            self.n_neighbors + (self.mode == "distance"),
            self.mode,
            where=where,
            symmetric=self.symmetric,
        )


@documented(*FITTED)
@dataclass(repr=False, eq=False)
class RadiusNeighborsTransformer(GraphTransformer, RadiusSearch):
    """Turns rows into a sparse graph of the rows within a radius, for estimators that take one.

    >>> ka.RadiusNeighborsTransformer(3).fit([[0], [1], [5]]).transform([[4]]).toarray()
    array([[0., 3., 1.]])
    """

    def transform(self, X: Any, *, where: Any = None) -> Any:
        """Return the sparse graph of each query's neighbours."""
        return self.radius_neighbors_graph(X, mode=self.mode, where=where, symmetric=self.symmetric)


def _fitted_with_queries(
    function: str, X: Any, mode: str, include_self: Any, options: dict[str, Any]
) -> tuple[Any, Any]:
    """Return a fitted estimator and its queries for a graph function. X is rows or an estimator.

    The queries are None where each row is to be left out of its own neighbours.
    """
    check_option(include_self, "include_self", (True, False, "auto"))
    included = mode == "connectivity" if include_self == "auto" else include_self
    if not isinstance(X, NeighborsBase):
        known = NearestNeighbors().get_params()
        if unknown := sorted(options.keys() - known.keys()):
            raise TypeError(
                f"{function}() got an unexpected keyword argument {unknown[0]!r}; its further "
                f"options are {', '.join(known)}."
            )
        return NearestNeighbors(**{"copy": False, **options}).fit(X), X if included else None
    model = copy.copy(X)  # A later fit of X then cannot change the rows.
    fitted = dict(zip(("metric", "p", "metric_params"), model._model.metric_options, strict=True))
    for name in options.keys() & fitted.keys():
        if repr(options[name]) != repr(fitted[name]):
            raise ValueError(
                f"Got {name}={options[name]!r}, but the estimator was fitted with "
                f"{fitted[name]!r}; leave {name} out, or pass the rows."
            )
    model.set_params(**{name: value for name, value in options.items() if name not in fitted})
    return model, Queries(model._model.rows(), FROM_HOST) if included else None


@documented()
def kneighbors_graph(
    X: Any,
    n_neighbors: Count,
    *,
    mode: str = "connectivity",
    include_self: Any = False,
    where: Any = None,
    max_distance: Any = None,
    symmetric: str | None = None,
    **options: Any,
) -> Any:
    """Return the graph of each row's nearest rows, as a SciPy CSR matrix.

    >>> ka.kneighbors_graph([[0], [1], [5]], 1).indices.tolist()
    [1, 0, 1]
    """
    model, queries = _fitted_with_queries("kneighbors_graph", X, mode, include_self, options)
    return model.kneighbors_graph(
        queries, n_neighbors, mode, where=where, max_distance=max_distance, symmetric=symmetric
    )


@documented()
def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    include_self: Any = False,
    where: Any = None,
    symmetric: str | None = None,
    **options: Any,
) -> Any:
    """Return the graph of the rows within a radius of each row, as a SciPy CSR matrix.

    >>> ka.radius_neighbors_graph([[0], [1], [5]], 1).indices.tolist()
    [1, 0]
    """
    model, queries = _fitted_with_queries("radius_neighbors_graph", X, mode, include_self, options)
    return model.radius_neighbors_graph(queries, radius, mode, where=where, symmetric=symmetric)
