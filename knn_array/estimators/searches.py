"""The methods that return neighbours: the k nearest, those within a radius, and their graphs."""

from dataclasses import dataclass, field
from typing import Any, Literal, overload

import numpy as np
lazy import dask

from ..core.selection import NO_ROW, Neighbors
from ..core.validation import Count, check_k
from ..devices.device import Array, is_dask
from ..devices.origins import FROM_HOST, on_host
from ..models.model import Model, Queries
from ..search.params import SearchParams, check_radius
from ..search.results import Ragged, concatenate_ragged, split_by_query
from .base import NeighborsBase, ParamsFor
from .graphs import check_graph, to_graph


def to_host(*arrays: Any) -> list[Any]:
    """Return arrays of any library as NumPy arrays. Dask arrays are computed together."""
    if is_dask(arrays[0]):
        arrays = dask.compute(*arrays)
    return [on_host(array) for array in arrays]


@dataclass(repr=False, eq=False)
class KSearch(NeighborsBase):
    """The parameter and the methods of the estimators that find the k nearest rows."""

    n_neighbors: Count = 5

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_k(self.n_neighbors, name="n_neighbors")

    def _nearest_params(
        self, model: Model, queries: Queries, k: Any, may_pad: bool, max_distance: Any = None
    ) -> SearchParams:
        """Return the search for `k` neighbours. With None, the estimator's parameters apply.

        With `may_pad` or a largest distance, k may exceed the number of rows.
        """
        k = self.n_neighbors if k is None else k
        if max_distance is None:
            max_distance = getattr(self, "max_distance", None)
        k = model.checked_k(
            k, queries, may_pad or max_distance is not None, "n_neighbors", "fitted rows"
        )
        return model.within_distance(SearchParams(k, self._settings()), queries, max_distance)

    def _search_params(self, model: Model, queries: Queries, may_pad: bool) -> SearchParams:
        return self._nearest_params(model, queries, None, may_pad)

    def _searches(self) -> dict[str, ParamsFor]:
        return super()._searches() | {"kneighbors": self._search_params}

    @overload
    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: Count | None = None,
        return_distance: Literal[True] = True,
        *,
        where: Any = None,
        max_distance: Any = None,
    ) -> Neighbors: ...

    @overload
    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: Count | None = None,
        return_distance: bool = True,
        *,
        where: Any = None,
        max_distance: Any = None,
    ) -> Array: ...

    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: Count | None = None,
        return_distance: bool = True,
        *,
        where: Any = None,
        max_distance: Any = None,
    ) -> Any:
        """Find each query's nearest rows, ordered by distance and then by index.

        Returns (distances, indices), each with shape (queries, n_neighbors), or only the indices.
        Without X, each fitted row is a query, and is left out of its own neighbours. Where too few
        rows pass `where` and are within `max_distance`, the rest are infinitely far, with the index
        `NO_ROW`.
        """
        model, queries = self._read_queries(X)
        params = self._nearest_params(model, queries, n_neighbors, where is not None, max_distance)
        found = model.nearest(queries, params, where, with_distances=return_distance)
        return Neighbors(*found) if return_distance else found[0]

    def kneighbors_graph(
        self,
        X: Any = None,
        n_neighbors: Count | None = None,
        mode: str = "connectivity",
        *,
        where: Any = None,
        max_distance: Any = None,
        symmetric: str | None = None,
    ) -> Any:
        """Return the neighbours as a CSR matrix of ones or distances, with a row for each query.

        It has a column for every row number ever given out, even if that row was removed. Among the
        fitted rows, `symmetric` keeps the edges that are "mutual", or that "either" end has.
        """
        model, queries = self._read_queries(X)
        check_graph(mode, symmetric, model, queries)
        params = self._nearest_params(model, queries, n_neighbors, where is not None, max_distance)
        distances, indices = to_host(*model.nearest(queries, params, where))
        if where is None and not params.has_radius and indices.shape[1] < model.row_ids.count:
            counts = np.full(len(indices), indices.shape[1])
            found = Ragged(counts, distances.ravel(), indices.ravel())
        else:
            present = indices != NO_ROW
            found = Ragged(present.sum(axis=1), distances[present], indices[present])
        return to_graph(found, mode, symmetric, model)


@dataclass(repr=False, eq=False)
class BoundedKSearch(KSearch):
    """A search for the k nearest rows that can leave out those beyond a distance."""

    max_distance: float | None = field(default=None, kw_only=True)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.max_distance is not None:
            check_radius(self.max_distance, self.metric, "max_distance")


@dataclass(repr=False, eq=False)
class RadiusSearch(NeighborsBase):
    """The parameter and the methods of the estimators that find the rows within a radius."""

    radius: float = 1.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_radius(self.radius, self.metric)

    def _radius_params(self, model: Model, queries: Queries, radius: Any = None) -> SearchParams:
        """Return the search within `radius`, or by default within the estimator's own."""
        radius = self.radius if radius is None else radius
        return model.within_distance(SearchParams(None, self._settings()), queries, radius)

    def _search_params(self, model: Model, queries: Queries, may_pad: bool) -> SearchParams:
        return self._radius_params(model, queries)

    def _searches(self) -> dict[str, ParamsFor]:
        return super()._searches() | {
            "radius_neighbors": lambda model, queries, _: self._radius_params(model, queries)
        }

    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        where: Any = None,
        count_only: bool = False,
    ) -> Any:
        """Find the rows within a radius of each query, the edge included.

        Returns (distances, indices), or only the indices. Each is an object array with an array
        for each query, ordered by distance and then by index, whatever `sort_results` is. `radius`
        may have a value for each query. With `count_only`, only the counts are returned.
        """
        model, queries = self._read_queries(X)
        params = self._radius_params(model, queries, radius)
        if count_only:
            return model.count_within(queries, params, where)
        found = split_by_query(model.within(queries, params, where))
        return found if return_distance else found.indices

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
        *,
        where: Any = None,
        symmetric: str | None = None,
    ) -> Any:
        """Return the rows within the radius as a CSR matrix, with each row ordered by distance."""
        model, queries = self._read_queries(X)
        check_graph(mode, symmetric, model, queries)
        params = self._radius_params(model, queries, radius)
        pieces = model.within(queries._replace(origin=FROM_HOST), params, where)
        return to_graph(concatenate_ragged(pieces), mode, symmetric, model)
