"""Search, or classify, in one call. Each function fits a Model that borrows the references."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..core import votes
from ..core.containers import check_same_columns, column_names
from ..core.inputs import as_matrix, as_rows, check_shape
from ..core.labels import as_labels, device_for_labels, encode
from ..core.metrics import (
    METRIC_NAMES,
    Metric,
    asks_for_packed,
    resolve_metric,
    unused_p,
    with_named_features,
)
from ..core.selection import Neighbors
from ..core.tables import TableCoding, encode_table
from ..core.validation import Count, check_lengths, check_option
from ..devices.choosing import working_devices
from ..devices.context import Settings, call_context
from ..devices.device import Array, is_sparse
from ..devices.origins import Origin
from ..docstrings import documented
from ..models.model import Model, Queries
from ..models.row_ids import RowIds
from ..models.scales import with_learnt_scales
from ..models.targets import TargetChunk, Targets
from ..models.voting import outlier_labels, predicting_labels, voting_for
from ..search.index import Index
from ..search.params import SearchParams, checked_settings
from ..search.results import split_by_query
from ..search.segments import Segments


class References(NamedTuple):
    """A function's references and its metric, checked."""

    values: Any
    origin: Origin
    metric: Metric
    columns: list[Any] | None
    coding: TableCoding | None


def read_references(
    given: Any, name: str, metric: Any, p: float, params: Any, may_be_empty: bool = False
) -> References:
    """Check the argument `name` and the metric's arguments. Gower takes these rows' ranges."""
    if isinstance(metric, str) and metric == "precomputed":
        raise ValueError('metric="precomputed" is for estimators; use top_k on your distances.')
    if reason := unused_p(metric, p, params):
        raise ValueError(reason)
    if isinstance(metric, str):
        check_option(metric, "metric", METRIC_NAMES)
    columns = column_names(given)
    params = with_named_features(params, columns)
    rows, coding = encode_table(given, name) if metric == "gower" else (given, None)
    packed = asks_for_packed(params)
    values, origin = as_matrix(rows, name, metric, packed=packed, may_be_empty=may_be_empty)
    if metric == "gower":
        with call_context(origin.device):
            params = with_learnt_scales(metric, params, values, coding)
    resolved = resolve_metric(metric, p, params, values.shape[1]).for_references(values)
    return References(values, origin, resolved, columns, coding)


def read_queries(given: Any, name: str, references: References) -> Queries:
    """Check the argument `name` against the references."""
    metric = references.metric
    width = references.values.shape[1]
    check_same_columns(references.columns, given)
    if metric.name == "gower" and not (isinstance(given, list) and not given):
        given = encode_table(given, name, references.coding, learns=False)[0]
    values, origin = as_rows(given, name, metric.function or metric.name, metric.packed)
    is_single = (values.ndim == 1 and values.shape[0] > 0) or (is_sparse(given) and given.ndim == 1)
    if values.ndim == 1:
        values = origin.device.xp.reshape(values, (1, -1) if is_single else (0, width))
    check_shape(values.shape, name, may_be_empty=True)
    if values.shape[1] != width:
        raise ValueError(
            f"{name} has {values.shape[1]} features, but the references have {width}; "
            "pass the same columns, with one row for each query."
        )
    return Queries(values, origin, is_single)


def _fit(
    references: Any,
    queries: Any,
    metric: Any,
    p: float,
    metric_params: Mapping[str, Any] | None,
    device: Any,
    settings: Settings,
    read_targets: Callable[[Index], Targets] | None = None,
) -> tuple[Model, Queries]:
    """Check the arguments that the three functions share, and fit a model with any targets."""
    known = read_references(references, "references", metric, p, metric_params)
    origin = known.origin
    asked = Queries(None, origin) if queries is None else read_queries(queries, "queries", known)
    working = working_devices(device, origin.device)
    with call_context(working[0], origin.device, settings):
        index = Segments.fit(known.values, known.metric, working, "references", copy=False)
        targets = None if read_targets is None else read_targets(index)
    return Model(index, RowIds(index.count), targets), asked


def _nearest_params(
    k: Count, model: Model, queries: Queries, settings: Settings, where: Any, max_distance: Any
) -> SearchParams:
    """Check k and any `max_distance`. With that or a filter, k may exceed the number of rows."""
    may_pad = where is not None or max_distance is not None
    k = model.checked_k(k, queries, may_pad, "k", "reference rows")
    params = SearchParams(k, settings, total_queries=model.count_queries(queries))
    return model.within_distance(params, queries, max_distance)


@documented()
def kneighbors(
    references: Any,
    queries: Any,
    k: Count,
    *,
    max_distance: Any = None,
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
    """Find each query's k nearest references, ordered by distance and then by index.

    Returns (distances, indices), each with shape (queries, k). A 1-D query is one query. With
    `queries=None`, each reference is a query, and is left out of its own neighbours. Where fewer
    than k rows pass `where` and are within `max_distance`, the rest of a result is an infinite
    distance and the index `NO_ROW`.

    >>> ka.kneighbors([[0], [1], [5]], [[4]], 2).indices
    array([[2, 1]])
    """
    settings = checked_settings(algorithm, n_jobs, working_memory, progress)
    model, asked = _fit(references, queries, metric, p, metric_params, device, settings)
    params = _nearest_params(k, model, asked, settings, where, max_distance)
    return Neighbors(*model.nearest(asked, params, where))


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
    """Find the references within a radius of each query, the edge included.

    Returns (distances, indices). Both are object arrays, with an ordered array for each query.
    `radius` may have a value for each query. With `count_only`, only the counts are returned.

    >>> ka.radius_neighbors([[0], [1], [5]], [[0], [9]], 1, count_only=True)
    array([2, 0])
    """
    settings = checked_settings(algorithm, n_jobs, working_memory, progress)
    model, asked = _fit(references, queries, metric, p, metric_params, device, settings)
    params = model.within_distance(SearchParams(None, settings), asked, radius)
    if count_only:
        return model.count_within(asked, params, where)
    found = split_by_query(model.within(asked, params, where))
    return Neighbors(found.distances[0], found.indices[0]) if asked.is_single else found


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
    outlier_label: Any = None,
    max_distance: Any = None,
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
    """Return each query's label, by a vote of its k nearest references. A 1-D query is one query.

    >>> ka.knn_classify([[0], [1], [5]], [7, 7, 8], [[4]], 1)
    array([8])
    """
    settings = checked_settings(algorithm, n_jobs, working_memory, progress)
    check_option(tie_break, "tie_break", votes.TIE_BREAKS)
    votes.check_weighting(weights, temperature, metric)
    read_labels = functools.partial(_read_labels, labels)
    model, asked = _fit(
        references, queries, metric, p, metric_params, device, settings, read_labels
    )
    params = _nearest_params(k, model, asked, settings, where, max_distance)
    params, voting = voting_for(model, params, weights, temperature, where is not None)
    assert model.targets is not None
    for_outliers = outlier_labels(outlier_label, model.targets)
    voting = voting._replace(tie_break=tie_break, outlier_labels=for_outliers)
    prediction = predicting_labels(model, params, voting)
    return model.answer(asked, params, prediction.reduce, where, prediction.query_bytes)[0]


def _read_labels(given: Any, index: Index) -> Targets:
    """Check that there is one label for each row of the index, and encode them."""
    labels = as_labels(given, "labels", device_for_labels(index.count, index.device))
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"labels has shape {labels.shape}; pass one label for each reference.")
    check_lengths(index.count, labels.shape[0], "labels")
    classes, codes = encode(labels, index.device)
    return Targets([TargetChunk(codes[None, :], [classes.values], None)], is_flat=True)
