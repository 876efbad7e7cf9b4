"""Weights, votes and averages, each added in neighbour order."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..devices.context import assume_all_true
from ..devices.device import HOST, Array, Device, primitive
from .distances import left_to_right
from .inputs import as_numbers
from .validation import check_number, check_option

WEIGHTS = ("uniform", "distance", "softmax", None)
TIE_BREAKS = ("smallest", "nearest")
# Below this, 1/d or a sum of such weights could overflow, so a row's distances are enlarged.
NEAR = 2.0**-500
# Up to this many classes, a column for each is cheaper than sorting a row's own classes.
FEW_CLASSES = 32
# Up to this many neighbours, a pass over the classes for each is cheaper than sorting their codes.
FEW_NEIGHBOURS = 32


def check_weighting(weights: Any, temperature: Any, metric: str = "") -> None:
    """Refuse `weights` or a `temperature` that is not valid for the named metric."""
    if not callable(weights):
        check_option(weights, "weights", WEIGHTS)
    check_number(temperature, "temperature")
    if weights == "distance" and metric == "inner_product":
        raise ValueError(
            'weights="distance" needs distances of 0 or more, and inner_product has others; '
            'use weights="softmax" or "uniform".'
        )


def without_infinitely_far(device: Device, distances: Array, counted: Array | None) -> Array:
    """Return `counted`, or ones, with 0 for each neighbour at an infinite distance.

    A query with no other voter keeps those, since no row of the model is nearer.
    """
    xp = device.xp
    counted = device.full(distances.shape, 1.0) if counted is None else counted
    is_finite = distances < math.inf
    has_voter = xp.any(is_finite & (counted > 0.0), axis=1, keepdims=True)
    return xp.where(has_voter & ~is_finite, 0.0, counted)


def neighbour_weights(
    device: Device,
    distances: Array,
    weights: Any,
    temperature: float,
    counted: Array | None = None,
    present: Array | None = None,
) -> Array | None:
    """Return each neighbour's weight, or None where all are equal.

    `counted` multiplies them. A neighbour that it sets to 0 has no say, even as an exact match.
    `present` marks the entries that are not padding, which alone a user's function sees.
    """
    xp = device.xp
    if weights is None or weights == "uniform":
        return counted
    if callable(weights) and present is not None:
        return shared_out(device, _called_by_query(device, distances, weights, present), counted)
    if callable(weights):
        return require_weight(
            device, shared_out(device, called_weights(device, distances, weights), counted)
        )
    if counted is not None:
        distances = xp.where(counted > 0.0, distances, xp.inf)
    if weights == "distance":
        result = inverse_distances(device, distances)
    else:
        nearest = xp.min(distances, axis=1, keepdims=True)
        with np.errstate(over="ignore", invalid="ignore"):
            exponents = functools.partial(_exponents, float(temperature))
            result = xp.exp(device.elementwise(exponents, distances, nearest))
    return result if counted is None else result * counted


def _called_by_query(
    device: Device, distances: Array, function: Callable[[Array], Any], present: Array
) -> Array:
    """Call a user's function on each query's own distances. Padding gets a weight of 0."""
    xp = device.xp
    flat = distances[present]
    ends = np.cumulative_sum(HOST.put(xp.count_nonzero(present, axis=1)), include_initial=True)
    by_query = [
        called_weights(device, flat[None, start:stop], function)[0, :]
        for start, stop in itertools.pairwise(ends.tolist())
        if start < stop
    ]
    result = device.full(distances.shape, 0.0)
    if by_query:
        result[present] = xp.concat(by_query)
    return result


@primitive
def inverse_distances(device: Device, distances: Array) -> Array:
    """Return 1 / d. Exact matches share a query's vote, as do neighbours all infinitely far."""
    with np.errstate(over="ignore"):
        return device.elementwise(
            _inverses, distances, device.xp.min(distances, axis=1, keepdims=True)
        )


def _inverses(xp: Any, distances: Array, nearest: Array) -> Array:
    enlarged = xp.where(nearest < NEAR, distances / NEAR, distances)
    inverse = 1.0 / xp.where(distances == 0.0, 1.0, enlarged)
    tied = xp.astype(distances == nearest, xp.float64)
    return xp.where((nearest == 0.0) | (nearest == math.inf), tied, inverse)


def _exponents(temperature: float, xp: Any, distances: Array, nearest: Array) -> Array:
    return xp.where(distances == nearest, 0.0, nearest - distances) / temperature


def called_weights(device: Device, distances: Array, function: Callable[[Array], Any]) -> Array:
    """Call a user's weighting function on the distances, and check its result."""
    name = "The result of weights()"
    xp = device.xp
    with np.errstate(divide="ignore", over="ignore"):
        result = device.widen(device.put(as_numbers(function(distances), name)[0]))
    if result.shape != distances.shape:
        raise ValueError(
            f"weights() returned shape {result.shape}; return one weight for each distance, "
            f"{distances.shape}."
        )
    if not xp.all(result >= 0.0):
        raise ValueError(f"{name} has NaN or negative values; weights must be 0 or more.")
    return result


def shared_out(device: Device, weights: Array, counted: Array | None) -> Array:
    """Multiply weights by `counted`. Infinite weights share the vote, and huge ones are scaled."""
    xp = device.xp
    if counted is not None:
        weights = xp.where(counted > 0.0, weights, 0.0)
    largest = xp.max(weights, axis=1, keepdims=True)
    finite = weights * xp.where(largest > 1 / NEAR, NEAR, device.full(largest.shape, 1.0))
    weights = xp.where(largest == xp.inf, xp.astype(weights == xp.inf, xp.float64), finite)
    return weights if counted is None else weights * counted


class QueryError(ValueError):
    """An error about one query. The search adds its batch's first query to `row`."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message, row)
        self.message = message
        self.row = row

    def __str__(self) -> str:
        return self.message.format(query=f"query {self.row}")

    def __reduce__(self) -> tuple[Any, ...]:
        return QueryError, (self.message, self.row)


def require_all(device: Device, fine: Array, message: str) -> None:
    """Raise a QueryError with this message for the first query that is not marked `fine`."""
    if not assume_all_true(fine):
        raise QueryError(message, int(device.xp.nonzero(~fine)[0][0]))


def require_weight(device: Device, weights: Array) -> Array:
    """Return the weights, or refuse a query whose weights add up to 0 or to infinity."""
    require_all(
        device,
        device.elementwise(
            lambda xp, total: (total > 0.0) & (total < math.inf), left_to_right(device, weights)
        ),
        "The weights of the neighbours of {query} are all zero, or overflow; "
        "ask for more neighbours, or change the weighting, or the sample or class weights.",
    )
    return weights


def total_weight(device: Device, weights: Array) -> Array:
    """Return each query's total weight, with shape (queries, 1)."""
    return left_to_right(device, weights)[:, None]


def shares(device: Device, codes: Array, weights: Array | None, count: int) -> Array:
    """Return the share of each query's weight that goes to each code, as (queries, count)."""
    total = float(codes.shape[1]) if weights is None else total_weight(device, weights)
    return add_by_code(device, codes, weights, count) / total


@primitive
def add_by_code(device: Device, codes: Array, weights: Array | None, count: int) -> Array:
    """Add up each code's weights, or ones, in neighbour order. The result is (queries, count)."""
    queries, k = codes.shape
    xp = device.xp
    columns = device.arange(0, count)
    if k > FEW_NEIGHBOURS and queries:
        return _add_sorted(device, codes, weights, count)
    totals = device.full((queries, count), 0.0)
    for j in range(k):
        match = xp.astype(codes[:, j : j + 1] == columns, xp.float64)
        totals += match if weights is None else match * weights[:, j : j + 1]
    return totals


def _add_sorted(device: Device, codes: Array, weights: Array | None, count: int) -> Array:
    """Like `add_by_code`. A stable sort brings each code's weights together, still in order."""
    xp = device.xp
    queries = codes.shape[0]
    order = xp.argsort(codes, axis=1, stable=True)
    cells = device.pick(codes, order) + device.arange(0, queries * count, count)[:, None]
    ends = xp.searchsorted(xp.reshape(cells, (-1,)), device.arange(0, queries * count + 1))
    starts, stops = ends[:-1], ends[1:]
    if weights is None:
        return xp.reshape(xp.astype(stops - starts, xp.float64), (queries, count))
    terms = xp.reshape(device.pick(weights, order), (-1,))
    totals = device.full(queries * count, 0.0)
    for step in range(int(xp.max(stops - starts))):
        is_left = starts + step < stops
        totals += xp.where(is_left, device.gather(terms, xp.where(is_left, starts + step, 0)), 0.0)
    return xp.reshape(totals, (queries, count))


@primitive
def winners(
    device: Device, codes: Array, weights: Array | None, count: int, tie_break: str
) -> Array:
    """Return each query's winning code, in memory that does not grow with the classes."""
    xp = device.xp
    k = codes.shape[1]
    if count <= max(k, FEW_CLASSES):
        totals = shares(device, codes, weights, count)
        if tie_break == "smallest":
            return xp.astype(xp.argmax(totals, axis=1), xp.int64, copy=False)
        slots = codes
    else:
        # Number each row's own classes 0, 1, ... in rising order.
        order = xp.argsort(codes, axis=1, stable=True)
        rising = device.pick(codes, order)
        before = xp.concat([rising[:, :1], rising[:, :-1]], axis=1)
        ranks = xp.cumulative_sum(xp.astype(rising != before, xp.int64), axis=1)
        slots = device.pick(ranks, xp.argsort(order, axis=1, stable=False))
        totals = shares(device, slots, weights, k)
    if tie_break == "smallest":
        best = xp.astype(slots == xp.argmax(totals, axis=1, keepdims=True), xp.int8)
    else:
        best = device.pick(totals, slots)
        best = best if weights is None else xp.where(weights > 0.0, best, 0.0)
    return device.pick(codes, xp.argmax(best, axis=1, keepdims=True))[:, 0]


def average(device: Device, values: Array, weights: Array | None) -> Array:
    """Return the weighted mean of each query's (queries, k) values."""
    if weights is None:
        return left_to_right(device, values) / float(values.shape[1])
    return left_to_right(device, values * weights) / total_weight(device, weights)[:, 0]


def average_rows(
    device: Device, row_of: Callable[[int], Array], k: int, weights: Array | None
) -> Array:
    """Like `average`, for many outputs at once. row_of(j) gives the j-th neighbours' values."""
    terms = (row_of(j) if weights is None else row_of(j) * weights[:, j : j + 1] for j in range(k))
    total = functools.reduce(operator.iadd, terms)
    return total / (float(k) if weights is None else total_weight(device, weights))
