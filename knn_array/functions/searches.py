"""Search, or classify, in one call."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..core import votes
from ..core.conditions import resolved
from ..core.inputs import (
    as_matrix,
)
from ..core.labels import as_labels, encode
from ..core.metrics import asks_for_packed
from ..core.selection import ABSENT, Neighbors, with_public_padding
from ..core.validation import Count, check_k, check_lengths, check_option
from ..devices.places import Array, work_place
from ..manual import documented
from ..search.ragged import by_query, count_within
from ..search.references import References
from ..search.request import Settings, Want, as_radius
from .arguments import Queries, as_queries, metric_for


@contextlib.contextmanager
def _searching(
    references: Any,
    queries: Any,
    size: Any,
    metric: Any,
    p: float,
    params: Mapping[str, Any] | None,
    device: Any,
    settings: Settings,
    where: Any,
    is_radius: bool = False,
) -> Iterator[tuple[References, Queries, Want]]:
    packed = asks_for_packed(params)
    values, home = as_matrix(references, "references", metric, packed=packed)
    count, width = values.shape
    own = queries is None
    asked = (
        Queries(None, home, False)
        if own
        else as_queries(queries, "queries", references, width, metric, packed)
    )
    asking = count if own else asked.values.shape[0]
    if is_radius:
        want = Want(None, as_radius(size, metric, asking))
    else:
        want = Want(check_k(size, count - own, what=f"{'other ' * own}reference rows"))
    if where is not None:

        def by_position(values: Array, name: str) -> Array:
            check_lengths(count, len(values), name)
            return values

        among, filter = resolved(where, asking, by_position)
        want = want._replace(among=among, filter=filter)
    bound, place = metric_for(metric, p, params, values), work_place(device, home.place)
    with settings.boundary(place, asked.origin.place):
        fitted = References.fit(values, bound, place, settings, "references", copy=False)
        yield fitted, asked, want


@documented()
def kneighbors(
    references: Any,
    queries: Any,
    k: Count,
    *,
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: Mapping[str, Any] | None = None,
    where: Any = None,
    algorithm: str = "auto",
    device: Any = None,
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = True,
) -> Neighbors:
    """Each query's k nearest references, as (distances, indices), ordered by both.

    A 1-D query is one query. With `queries=None`, each reference is a query, and is left out of
    its own neighbours. Where fewer than k rows pass `where`, the rest of a result is an infinite
    distance and the index `NO_ROW`.

    >>> ka.kneighbors([[0], [1], [5]], [[4]], 2).indices
    array([[2, 1]])
    """
    settings = Settings(algorithm, n_jobs, working_memory, progress)
    job = references, queries, k, metric, p, metric_params, device, settings, where
    with _searching(*job) as (fitted, asked, want):

        def numbered(found: Neighbors) -> Neighbors:
            return (
                found
                if where is None
                else found._replace(indices=with_public_padding(found.indices))
            )

        results = fitted.collect(asked.values, want, settings, numbered, asked.origin.place)
        return Neighbors(*map(asked.give, results))


@documented()
def radius_neighbors(
    references: Any,
    queries: Any,
    radius: Any,
    *,
    count_only: bool = False,
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: Mapping[str, Any] | None = None,
    where: Any = None,
    algorithm: str = "auto",
    device: Any = None,
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = True,
) -> Any:
    """Each query's references within a radius, edge included, as (distances, indices).

    Both are object arrays, with an ordered array for each query. `radius` may have a value for
    each query. With `count_only`, only the counts are kept and returned.

    >>> ka.radius_neighbors([[0], [1], [5]], [[0], [9]], 1, count_only=True)
    array([2, 0])
    """
    settings = Settings(algorithm, n_jobs, working_memory, progress)
    job = references, queries, radius, metric, p, metric_params, device, settings, where
    with _searching(*job, is_radius=True) as (fitted, asked, want):
        origin = asked.origin
        if count_only:
            return asked.give(
                fitted.collect(asked.values, want, settings, count_within, origin.place)[0]
            )
        pieces = fitted.collect_ragged(asked.values, want, settings, origin.place)
        found = by_query([piece.given(origin) for piece in pieces])
        return Neighbors(*(array[0] for array in found)) if asked.single else found


@documented()
def knn_classify(
    references: Any,
    labels: Any,
    queries: Any,
    k: Count,
    *,
    weights: Any = "uniform",
    temperature: float = 1.0,
    tie_break: str = "smallest",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: Mapping[str, Any] | None = None,
    where: Any = None,
    algorithm: str = "auto",
    device: Any = None,
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = True,
) -> Array:
    """Each query's label, by a vote of its k nearest references. A 1-D query is one query.

    >>> ka.knn_classify([[0], [1], [5]], [7, 7, 8], [[4]], 1)
    array([8])
    """
    settings = Settings(algorithm, n_jobs, working_memory, progress)
    check_option(tie_break, "tie_break", votes.TIE_BREAKS)
    votes.check_weighting(weights, temperature, metric)
    job = references, queries, k, metric, p, metric_params, device, settings, where
    with _searching(*job) as (fitted, asked, want):
        place, labels = fitted.place, as_labels(labels, "labels", fitted.place)
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        if labels.ndim != 1:
            raise ValueError(f"labels has shape {labels.shape}; pass one label for each reference.")
        check_lengths(fitted.count, labels.shape[0], "labels")
        classes, codes = encode(labels, place)

        def classify(found: Neighbors) -> tuple[Array]:
            ids, present = found.indices, None
            if where is not None:
                present = ids != ABSENT
                votes.require_all(place, present[:, 0], votes.NONE_ALLOWED)
                ids = place.xp.where(present, ids, 0)
            counted = None if present is None else place.widen(present)
            if fitted.metric.may_be_infinite:
                counted = votes.without_infinitely_far(place, found.distances, counted)
            weighed = votes.neighbour_weights(
                place, found.distances, weights, temperature, counted, present
            )
            if present is not None:
                votes.require_weight(place, weighed)
            ballots = place.gather(codes, ids)
            return (
                classes.decode(votes.winners(place, ballots, weighed, len(classes), tie_break)),
            )

        (results,) = fitted.collect(asked.values, want, settings, classify, asked.origin.place)
        return asked.give(results)
