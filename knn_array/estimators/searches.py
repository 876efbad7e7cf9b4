"""The methods that return neighbours: the k nearest, those within a radius, and their graphs."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import sklearn

from ..core.inputs import as_numbers
from ..core.selection import Neighbors
from ..core.validation import check_k, check_lengths, check_number, check_option
from ..devices.origins import FROM_HOST, on_host
from ..devices.places import Array
from ..search.request import Want
from ..search.searcher import Ragged
from .base import NeighborsBase
from .fitted import Call, is_dask

MODES = ("connectivity", "distance")


def _both(targets: None, found: Neighbors) -> tuple[Array, Array]:
    return found


def _indices(targets: None, found: Neighbors) -> tuple[Array]:
    return (found.indices,)


def _graph(found: Ragged, mode: str, columns: int) -> Any:
    """Explicit zeros are kept: they are neighbours at distance 0."""
    data = found.distances if mode == "distance" else np.ones(len(found.indices))
    arrays = sklearn.get_config().get("sparse_interface") == "sparray"
    kind = scipy.sparse.csr_array if arrays else scipy.sparse.csr_matrix
    pointers = np.cumulative_sum(found.counts, include_initial=True)
    return kind((data, found.indices, pointers), shape=(len(found.counts), columns))


@dataclass(repr=False, eq=False)
class KSearch(NeighborsBase):
    n_neighbors: int = 5

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_k(self.n_neighbors, name="n_neighbors")

    def _want(self, call: Call, size: Any = None) -> Want:
        own = call.queries is None
        k, available = self.n_neighbors if size is None else size, call.model.searcher.count - own
        if type(k) is int and 0 < k <= available:
            return Want(k)
        what = f"{'other ' * own}fitted rows (n_samples = {available + own})"
        return Want(check_k(k, available, "n_neighbors", what))

    def _wants(self) -> dict[str, Callable[[Call], Want]]:
        return super()._wants() | {"kneighbors": self._want}

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """(distances, indices) of each query's nearest rows, ordered by both.

        Without X, each fitted row is a query, and is left out of its own neighbours.
        """
        call = self._call(X)
        want = KSearch._want(self, call, n_neighbors)
        if return_distance:
            return Neighbors(*call.answer(want, _both))
        return call.answer(want, _indices)[0]

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """The neighbours as a SciPy CSR matrix, (queries, fitted rows), of ones or of distances."""
        check_option(mode, "mode", MODES)
        call = self._call(X)
        distances, indices = to_host(*call.answer(KSearch._want(self, call, n_neighbors), _both))
        found = Ragged(np.full(len(indices), indices.shape[1]), distances.ravel(), indices.ravel())
        return _graph(found, mode, call.model.searcher.count)


def to_host(*arrays: Any) -> list[Any]:
    """Results of any kind, lazy ones included, as NumPy."""
    if is_dask(arrays[0]):
        import dask

        arrays = dask.compute(*arrays)
    return [on_host(array) for array in arrays]


@dataclass(repr=False, eq=False)
class RadiusSearch(NeighborsBase):
    radius: float = 1.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._radius(self.radius, self.metric)

    @staticmethod
    def _radius(radius: Any, metric: Any) -> float:
        if metric == "inner_product" and isinstance(radius, numbers.Real) and radius < 0:
            return float(radius)  # its distances are negated products
        return check_number(radius, "radius", may_be_zero=True)

    def _want(self, call: Call, size: Any = None) -> Want:
        radius, metric = self.radius if size is None else size, call.model.metric[0]
        if (
            size is None
            or isinstance(radius, numbers.Real)
            or np.ndim(radius := on_host(radius)) == 0
        ):
            return Want(
                None, self._radius(radius[()] if isinstance(radius, np.ndarray) else radius, metric)
            )
        radii = as_numbers(radius, "radius")[0].astype(np.float64).reshape(-1, 1)
        check_lengths(call.size, len(radii), "radius")
        self._radius(float(radii.min(initial=0.0)), metric)
        return Want(None, radii)

    def _wants(self) -> dict[str, Callable[[Call], Want]]:
        return super()._wants() | {"radius_neighbors": functools.partial(RadiusSearch._want, self)}

    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """(distances, indices) within the radius, edge included: an object array of arrays each.

        `radius` may have a value for each query. They are always ordered by (distance, index),
        whatever `sort_results` is.
        """
        call = self._call(X)
        found = call.within(RadiusSearch._want(self, call, radius), call.origin)
        ends = np.cumulative_sum(found.counts, include_initial=True).tolist()

        def split(flat: Array) -> Array:
            return np.fromiter(
                (flat[a:b] for a, b in itertools.pairwise(ends)), object, len(ends) - 1
            )

        if return_distance:
            return Neighbors(split(found.distances), split(found.indices))
        return split(found.indices)

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """The rows within the radius as a SciPy CSR matrix, each row ordered by distance."""
        check_option(mode, "mode", MODES)
        call = self._call(X)
        found = call.within(RadiusSearch._want(self, call, radius), FROM_HOST)
        return _graph(found, mode, call.model.searcher.count)
