"""The methods that return neighbours: the k nearest, those within a radius, and their graphs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np
import scipy.sparse
import sklearn
lazy import dask

from ..core.selection import NO_ROW, Neighbors
from ..core.validation import Count, check_k, check_option
from ..devices.origins import FROM_HOST, on_host
from ..devices.places import Array, is_dask
from ..search.ragged import Ragged, by_query, count_within, end_to_end
from ..search.request import Want, as_radius, check_radius
from .base import NeighborsBase
from .fitted import Call
from .roster import Roster

MODES = ("connectivity", "distance")


def _numbered(
    roster: Roster | None, with_distances: bool, _: None, found: Neighbors
) -> tuple[Array, ...]:
    ids = found.indices if roster is None else roster.numbered(found.indices)
    return (found.distances, ids) if with_distances else (ids,)


def _nearest(call: Call, want: Want, with_distances: bool = True) -> list[Array]:
    roster = call.model.roster
    plain = call.where is None and not roster.gone
    return call.answer(
        want, functools.partial(_numbered, None if plain else roster, with_distances)
    )


def _counts(_: None, found: Neighbors) -> tuple[Array]:
    return count_within(found)


def _graph(found: Ragged, mode: str, columns: int) -> Any:
    """Explicit zeros are kept: they are neighbours at distance 0."""
    data = found.distances if mode == "distance" else np.ones(len(found.indices))
    arrays = sklearn.get_config().get("sparse_interface") == "sparray"
    kind = scipy.sparse.csr_array if arrays else scipy.sparse.csr_matrix
    pointers = np.cumulative_sum(found.counts, include_initial=True)
    return kind((data, found.indices, pointers), shape=(len(found.counts), columns))


@dataclass(repr=False, eq=False)
class KSearch(NeighborsBase):
    n_neighbors: Count = 5

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_k(self.n_neighbors, name="n_neighbors")

    def _want(self, call: Call, size: Any = None) -> Want:
        own = call.queries is None
        k, available = self.n_neighbors if size is None else size, call.model.roster.count - own
        if type(k) is int and 0 < k <= available:
            return Want(k)
        what = f"{'other ' * own}fitted rows (n_samples = {available + own})"
        return Want(check_k(k, max(0, available), "n_neighbors", what))

    def _wants(self) -> dict[str, Callable[[Call], Want]]:
        return super()._wants() | {"kneighbors": self._want}

    @overload
    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: Count | None = None,
        return_distance: Literal[True] = True,
        *,
        where: Any = None,
    ) -> Neighbors: ...

    @overload
    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: Count | None = None,
        return_distance: bool = True,
        *,
        where: Any = None,
    ) -> Array: ...

    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: Count | None = None,
        return_distance: bool = True,
        *,
        where: Any = None,
    ) -> Any:
        """(distances, indices) of each query's nearest rows, ordered by both.

        Without X, each fitted row is a query, and is left out of its own neighbours.
        Where fewer rows pass `where` than are asked for, the rest are at an infinite distance,
        with the index `NO_ROW`.
        """
        call = self._call(X, where)
        want = KSearch._want(self, call, n_neighbors)
        if return_distance:
            return Neighbors(*_nearest(call, want))
        return _nearest(call, want, with_distances=False)[0]

    def kneighbors_graph(
        self,
        X: Any = None,
        n_neighbors: Count | None = None,
        mode: str = "connectivity",
        *,
        where: Any = None,
    ) -> Any:
        """The neighbours as a SciPy CSR matrix, (queries, fitted rows), of ones or of distances."""
        check_option(mode, "mode", MODES)
        call = self._call(X, where)
        distances, indices = to_host(*_nearest(call, KSearch._want(self, call, n_neighbors)))
        end, counts = call.model.roster.end, np.full(len(indices), indices.shape[1])
        if where is None:
            return _graph(Ragged(counts, distances.ravel(), indices.ravel()), mode, end)
        present = indices != NO_ROW
        return _graph(Ragged(present.sum(axis=1), distances[present], indices[present]), mode, end)


def to_host(*arrays: Any) -> list[Any]:
    """Results of any kind, lazy ones included, as NumPy."""
    if is_dask(arrays[0]):
        arrays = dask.compute(*arrays)
    return [on_host(array) for array in arrays]


@dataclass(repr=False, eq=False)
class RadiusSearch(NeighborsBase):
    radius: float = 1.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_radius(self.radius, self.metric)

    def _want(self, call: Call, size: Any = None) -> Want:
        radius, metric = self.radius if size is None else size, call.model.metric[0]
        return Want(None, as_radius(radius, metric, call.size))

    def _wants(self) -> dict[str, Callable[[Call], Want]]:
        return super()._wants() | {"radius_neighbors": functools.partial(RadiusSearch._want, self)}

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
        """(distances, indices) within the radius, edge included: an object array of arrays each.

        `radius` may have a value for each query. They are always ordered by (distance, index),
        whatever `sort_results` is. With `count_only`, only each query's count is kept.
        """
        call = self._call(X, where)
        want = RadiusSearch._want(self, call, radius)
        if count_only:
            return call.answer(want, _counts)[0]
        found = by_query(call.within(want, call.origin))
        return found if return_distance else found.indices

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
        *,
        where: Any = None,
    ) -> Any:
        """The rows within the radius as a SciPy CSR matrix, each row ordered by distance."""
        check_option(mode, "mode", MODES)
        call = self._call(X, where)
        found = call.within(RadiusSearch._want(self, call, radius), FROM_HOST)
        return _graph(end_to_end(found), mode, call.model.roster.end)
