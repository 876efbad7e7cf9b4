"""The public functions. They need no scikit-learn, and keep nothing between calls."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .core import votes
from .core.conditions import resolved
from .core.inputs import (
    as_matrix,
    as_numbers,
    as_rows,
    check_same_columns,
    check_shape,
    column_names,
)
from .core.labels import Classes, as_labels, encode
from .core.metrics import resolve_metric, unused_p
from .core.selection import ABSENT, Neighbors, Voters, smallest
from .core.validation import check_k, check_lengths, check_option
from .devices.boundary import Boundary
from .devices.origins import Origin, unwrap
from .devices.places import HOST, Array, is_sparse, work_place
from .engines import engine_of
from .manual import documented
from .search.intake import taken
from .search.pairwise import all_distances
from .search.references import References
from .search.request import Settings, Want, as_radius
from .search.searcher import Ragged, by_query, count_within

# For more queries than this, checking the references is a small share of searching them.
FEW_QUERIES = 64


class TopK(NamedTuple):
    values: Array
    indices: Array


class Probabilities(NamedTuple):
    classes: Array
    probabilities: Array


class _Queries(NamedTuple):
    """Queries as a matrix, and how to hand their results back."""

    values: Array
    origin: Origin
    single: bool

    def give(self, result: Array) -> Array:
        if self.single and self.origin.wrap is None and hasattr(result, "item"):
            return self.origin.give(result)[0]
        return self.origin.give(result[0, ...] if self.single else result)


def _as_queries(given: Any, name: str, references: Any, width: int, metric: Any) -> _Queries:
    check_same_columns(column_names(references), given)
    values, origin = as_rows(given, name, metric)
    single = (values.ndim == 1 and values.shape[0] > 0) or (is_sparse(given) and given.ndim == 1)
    if values.ndim == 1:
        values = origin.place.xp.reshape(values, (1, -1) if single else (0, width))
    check_shape(values.shape, name, may_be_empty=True)
    if values.shape[1] != width:
        raise ValueError(
            f"{name} has {values.shape[1]} features, but the references have {width}; "
            "pass the same columns, with one row for each query."
        )
    return _Queries(values, origin, single)


def _metric(metric: Any, p: float, params: Mapping[str, Any] | None, width: int) -> Any:
    if isinstance(metric, str) and metric == "precomputed":
        raise ValueError('metric="precomputed" is for estimators; use top_k on your distances.')
    if reason := unused_p(metric, p, params):
        raise ValueError(reason)
    return resolve_metric(metric, p, params, width)


@documented()
def pairwise_distances(
    A: Any,
    B: Any = None,
    *,
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: Mapping[str, Any] | None = None,
    device: Any = None,
) -> Array:
    """Float64 distances of shape (len(A), len(B)). Without B, between the rows of A.

    The work happens on `device`, or else where B is. The result has A's array type and device.

    >>> ka.pairwise_distances([[0, 0]], [[3, 4], [0, 1]])
    array([[5., 1.]])
    """
    b, home = as_matrix(A if B is None else B, "A" if B is None else "B", metric, may_be_empty=True)
    a = _Queries(b, home, False) if B is None else _as_queries(A, "A", B, b.shape[1], metric)
    bound, place = _metric(metric, p, metric_params, b.shape[1]), work_place(device, home.place)

    def ready(values: Array, name: str) -> Array:
        return taken(place, values, functools.partial(bound.check, name=name), copy=False)

    with Boundary(place, a.origin.place):
        left = ready(a.values, "A")
        return a.give(all_distances(left, left if B is None else ready(b, "B"), bound, place))


@documented()
def top_k(values: Any, k: int, *, largest: bool = False) -> TopK:
    """The k smallest, or largest, values on the last axis, and their int64 indices, best first.

    The lower index wins a tie. Values keep their dtype.

    >>> ka.top_k([7, 2, 9, 2], 2).indices
    array([1, 3])
    """
    array, origin = as_numbers(values, "values")
    place, xp = engine_of(origin.place).place, origin.place.xp  # the engine brings its overrides
    if not array.ndim:
        raise ValueError("values is a single number; pass an array with at least one axis.")
    check_option(largest, "largest", (True, False))
    *leading, length = array.shape
    k = check_k(k, length, what="values on the last axis")
    floating = xp.isdtype(array.dtype, "real floating")

    def select(block: slice) -> Array:
        keys = rows[block, :]
        if floating and xp.any(xp.isnan(keys)):
            raise ValueError("values contains NaN, which has no rank; replace it, say by infinity.")
        if keys.dtype == xp.bool:
            keys = xp.astype(keys, xp.uint8)
        elif floating and place.is_cuda:
            keys = place.widen(keys) + 0.0  # its sort tells -0.0 from 0.0
        if largest:
            keys = -keys if floating else ~keys  # negation overflows integers
        return smallest(place, keys, k).indices

    with Boundary(place):
        rows = xp.reshape(array, (math.prod(leading), length))
        blocks = place.map_blocks(select, rows.shape[0], length)
        indices = xp.concat(blocks) if blocks else place.full((0, k), 0, xp.int64)
        results = place.pick(rows, indices), indices
        return TopK(*(origin.give(xp.reshape(result, (*leading, k))) for result in results))


def _ballots(
    labels: Any, distances: Any, weights: Any, temperature: float
) -> tuple[_Queries, Classes, Array | None]:
    """The labels as codes, their classes, and their weights."""
    votes.check_weighting(weights, temperature)
    origin = unwrap(labels)[1]
    array = as_labels(labels, "labels", origin.place)
    if array.ndim not in (1, 2) or not array.shape[-1]:
        raise ValueError(
            f"labels has shape {array.shape}; pass (queries, k), or (k,) for one query."
        )
    place, xp = engine_of(origin.place).place, origin.place.xp
    classes, codes = encode(array, place)
    ballots = _Queries(xp.reshape(codes, (-1, array.shape[-1])), origin, array.ndim == 1)
    if distances is None:
        if weights not in ("uniform", None):
            raise ValueError(f"weights={weights!r} needs the neighbours' distances; pass them too.")
        return ballots, classes, None
    distances = place.widen(place.put(as_numbers(distances, "distances")[0]))
    if distances.shape != array.shape:
        raise ValueError(
            f"distances has shape {distances.shape}; pass one for each label, {array.shape}."
        )
    if xp.any(xp.isnan(distances)) or (weights == "distance" and xp.any(distances < 0)):
        raise ValueError("distances contains NaN or negative values; pass real distances.")
    distances = xp.reshape(distances, ballots.values.shape)
    return ballots, classes, votes.neighbour_weights(place, distances, weights, temperature)


@documented()
def vote(
    labels: Any,
    distances: Any = None,
    *,
    weights: Any = "uniform",
    temperature: float = 1.0,
    tie_break: str = "smallest",
) -> Array:
    """Each query's winner among its neighbours' labels: shape (queries, k), nearest first.

    >>> ka.vote([[3, 8, 8]], [[0.1, 1, 1]], weights="distance")
    array([3])
    """
    check_option(tie_break, "tie_break", votes.TIE_BREAKS)
    with Boundary(unwrap(labels)[1].place):
        ballots, classes, weighed = _ballots(labels, distances, weights, temperature)
        winners = votes.winners(
            classes.place, ballots.values, weighed, max(1, len(classes)), tie_break
        )
        return ballots.give(classes.decode(winners))


@documented()
def vote_proba(
    labels: Any,
    distances: Any = None,
    *,
    weights: Any = "uniform",
    temperature: float = 1.0,
    classes: Any = None,
) -> Probabilities:
    """The classes, and each query's share of the votes for each.

    They are those in `labels`, sorted, unless `classes` lists them, so that batches can be stacked.

    >>> ka.vote_proba([[3, 8]], classes=[3, 5, 8])[1]
    array([[0.5, 0. , 0.5]])
    """
    with Boundary(unwrap(labels)[1].place):
        ballots, found, weighed = _ballots(labels, distances, weights, temperature)
        place, codes, listed = found.place, ballots.values, found.values
        if classes is not None:
            listed = as_labels(classes, "classes")
            columns = {label: column for column, label in enumerate(listed.ravel().tolist())}
            lacking = [label for label in found.values.tolist() if label not in columns]
            if lacking or listed.shape != (len(columns),):
                also = f", and lacks {lacking[:5]}" if lacking else ""
                raise ValueError(f"classes must list each label once{also}.")
            table = np.array([columns[label] for label in found.values.tolist()], np.int64)
            codes = place.gather(place.put(table), codes)
        shares = votes.shares(place, codes, weighed, len(listed))
        return Probabilities(ballots.origin.give(listed), ballots.give(shares))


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
) -> Iterator[tuple[References, _Queries, Want]]:
    values, home = as_matrix(references, "references", metric)
    count, width = values.shape
    own = queries is None
    asked = (
        _Queries(None, home, False)
        if own
        else _as_queries(queries, "queries", references, width, metric)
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
    bound, place = _metric(metric, p, params, width), work_place(device, home.place)
    with settings.boundary(place, asked.origin.place):
        glanced = where is None and not own and 0 < asking <= FEW_QUERIES
        fitted = References.fit(
            values, bound, place, settings, "references", copy=False, glanced=glanced
        )
        yield fitted, asked, want


@documented()
def kneighbors(
    references: Any,
    queries: Any,
    k: int,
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
    its own neighbours.

    >>> ka.kneighbors([[0], [1], [5]], [[4]], 2).indices
    array([[2, 1]])
    """
    settings = Settings(algorithm, n_jobs, working_memory, progress)
    job = references, queries, k, metric, p, metric_params, device, settings, where
    with _searching(*job) as (fitted, asked, want):

        def numbered(found: Neighbors) -> Neighbors:
            ids = found.indices
            return (
                found
                if where is None
                else Neighbors(found.distances, fitted.place.xp.minimum(ids, fitted.count))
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
        counts, *flat = fitted.collect_ragged(asked.values, want, settings, origin.place)
        found = by_query(Ragged(HOST.put(counts), *map(origin.give, flat)))
        return Neighbors(*(array[0] for array in found)) if asked.single else found


@documented()
def knn_classify(
    references: Any,
    labels: Any,
    queries: Any,
    k: int,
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
        want = want._replace(as_set=where is None and votes.ignores_order(weights, tie_break))

        def classify(found: Neighbors | Voters) -> tuple[Array]:
            ids, weighed = found.indices, None
            if where is not None and isinstance(found, Neighbors):
                present = ids != ABSENT
                votes.require_all(place, present[:, 0], votes.NONE_ALLOWED)
                ids, counted = place.xp.where(present, ids, 0), place.widen(present)
                weighed = votes.weights_of_some(place, found, weights, temperature, counted)
                votes.require_weight(place, weighed)
            else:
                weighed = votes.neighbour_weights(place, found.distances, weights, temperature)
            ballots = place.gather(codes, ids)
            return (
                classes.decode(votes.winners(place, ballots, weighed, len(classes), tie_break)),
            )

        (results,) = fitted.collect(asked.values, want, settings, classify, asked.origin.place)
        return asked.give(results)
