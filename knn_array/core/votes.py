"""Weights, votes and averages, each added in neighbour order."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..devices.hoping import assumed
from ..devices.places import HOST, Array, Place
from ..devices.primitives import primitive
from .distances import left_to_right
from .inputs import as_numbers
from .validation import check_number, check_option

WEIGHTS = ("uniform", "distance", "softmax", None)
TIE_BREAKS = ("smallest", "nearest")
# Below this, 1/d or a sum of such weights could overflow, so a row's distances are enlarged.
NEAR = 2.0**-500
# Up to this many classes, a column for each is cheaper than sorting a row's own classes.
FEW_CLASSES = 32
NONE_ALLOWED = (
    "No row may vote for {query}: each has a weight of zero, or is excluded by `where`. Leave "
    "that query out, or let more rows vote."
)


def check_weighting(weights: Any, temperature: Any, metric: str = "") -> None:
    if not callable(weights):
        check_option(weights, "weights", WEIGHTS)
    check_number(temperature, "temperature")
    if weights == "distance" and metric == "inner_product":
        raise ValueError(
            'weights="distance" needs distances of 0 or more, and inner_product has others; '
            'use weights="softmax" or "uniform".'
        )


def without_infinitely_far(place: Place, distances: Array, counted: Array | None) -> Array:
    """Return `counted`, or ones, with 0 for each neighbour at an infinite distance.

    A query with no other voter keeps those, since no row of the model is nearer.
    """
    xp = place.xp
    counted = place.full(distances.shape, 1.0) if counted is None else counted
    is_finite = distances < math.inf
    has_voter = xp.any(is_finite & (counted > 0.0), axis=1, keepdims=True)
    return xp.where(has_voter & ~is_finite, 0.0, counted)


def neighbour_weights(
    place: Place,
    distances: Array,
    weights: Any,
    temperature: float,
    counted: Array | None = None,
    present: Array | None = None,
) -> Array | None:
    """Each neighbour's weight, or None where all are equal.

    `counted` multiplies them. A neighbour that it sets to 0 has no say, even as an exact match.
    `present` marks the entries that are not padding, which alone a user's function sees.
    """
    xp = place.xp
    if weights is None or weights == "uniform":
        return counted
    if callable(weights) and present is not None:
        return shared_out(place, _called_by_query(place, distances, weights, present), counted)
    if callable(weights):
        return require_weight(
            place, shared_out(place, called_weights(place, distances, weights), counted)
        )
    if counted is not None:
        distances = xp.where(counted > 0.0, distances, xp.inf)
    if weights == "distance":
        result = inverse_distances(place, distances)
    else:
        nearest = xp.min(distances, axis=1, keepdims=True)
        with np.errstate(over="ignore", invalid="ignore"):
            exponents = functools.partial(_exponents, float(temperature))
            result = xp.exp(place.elementwise(exponents, distances, nearest))
    return result if counted is None else result * counted


def _called_by_query(
    place: Place, distances: Array, function: Callable[[Array], Any], present: Array
) -> Array:
    """Call a user's function on each query's own distances. Padding gets a weight of 0."""
    xp, flat = place.xp, distances[present]
    ends = np.cumulative_sum(HOST.put(xp.count_nonzero(present, axis=1)), include_initial=True)
    by_query = [
        called_weights(place, flat[None, start:stop], function)[0, :]
        for start, stop in itertools.pairwise(ends.tolist())
        if start < stop
    ]
    result = place.full(distances.shape, 0.0)
    if by_query:
        result[present] = xp.concat(by_query)
    return result


@primitive
def inverse_distances(place: Place, distances: Array) -> Array:
    """1 / d. Exact matches share a query's vote, and so do neighbours all infinitely far."""
    with np.errstate(over="ignore"):
        return place.elementwise(
            _inverses, distances, place.xp.min(distances, axis=1, keepdims=True)
        )


def _inverses(xp: Any, distances: Array, nearest: Array) -> Array:
    enlarged = xp.where(nearest < NEAR, distances / NEAR, distances)
    inverse = 1.0 / xp.where(distances == 0.0, 1.0, enlarged)
    tied = xp.astype(distances == nearest, xp.float64)
    return xp.where((nearest == 0.0) | (nearest == math.inf), tied, inverse)


def _exponents(temperature: float, xp: Any, distances: Array, nearest: Array) -> Array:
    return xp.where(distances == nearest, 0.0, nearest - distances) / temperature


def called_weights(place: Place, distances: Array, function: Callable[[Array], Any]) -> Array:
    name, xp = "The result of weights()", place.xp
    with np.errstate(divide="ignore", over="ignore"):
        result = place.widen(place.put(as_numbers(function(distances), name)[0]))
    if result.shape != distances.shape:
        raise ValueError(
            f"weights() returned shape {result.shape}; return one weight for each distance, "
            f"{distances.shape}."
        )
    if not xp.all(result >= 0.0):
        raise ValueError(f"{name} has NaN or negative values; weights must be 0 or more.")
    return result


def shared_out(place: Place, weights: Array, counted: Array | None) -> Array:
    """Infinite weights share a query's vote, as exact matches do, and huge ones are scaled."""
    xp = place.xp
    if counted is not None:
        weights = xp.where(counted > 0.0, weights, 0.0)
    largest = xp.max(weights, axis=1, keepdims=True)
    finite = weights * xp.where(largest > 1 / NEAR, NEAR, place.full(largest.shape, 1.0))
    weights = xp.where(largest == xp.inf, xp.astype(weights == xp.inf, xp.float64), finite)
    return weights if counted is None else weights * counted


class QueryError(ValueError):
    """About one query. The search adds its batch's offset to `row`."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message, row)
        self.message, self.row = message, row

    def __str__(self) -> str:
        return self.message.format(query=f"query {self.row}")

    def __reduce__(self) -> tuple[Any, ...]:
        return QueryError, (self.message, self.row)


def require_all(place: Place, fine: Array, message: str) -> None:
    if not assumed(fine):
        raise QueryError(message, int(place.xp.nonzero(~fine)[0][0]))


def require_weight(place: Place, weights: Array) -> Array:
    """The built-in weightings always pass, unless rows or classes have weights too."""
    require_all(
        place,
        place.elementwise(
            lambda xp, total: (total > 0.0) & (total < math.inf), left_to_right(place, weights)
        ),
        "The weights of the neighbours of {query} are all zero, or overflow; "
        "ask for more neighbours, or change the weighting, or the sample or class weights.",
    )
    return weights


def total_weight(place: Place, weights: Array) -> Array:
    return left_to_right(place, weights)[:, None]


def shares(place: Place, codes: Array, weights: Array | None, count: int) -> Array:
    """(queries, count): the share of each query's weight that goes to each code."""
    total = float(codes.shape[1]) if weights is None else total_weight(place, weights)
    return add_by_code(place, codes, weights, count) / total


@primitive
def add_by_code(place: Place, codes: Array, weights: Array | None, count: int) -> Array:
    """(queries, count): each code's weights, or ones, added in neighbour order."""
    queries, k = codes.shape
    xp, columns = place.xp, place.arange(0, count)
    totals = place.full((queries, count), 0.0)
    for j in range(k):
        match = xp.astype(codes[:, j : j + 1] == columns, xp.float64)
        totals += match if weights is None else match * weights[:, j : j + 1]
    return totals


@primitive
def winners(place: Place, codes: Array, weights: Array | None, count: int, tie_break: str) -> Array:
    """The code with the largest share, in memory that does not grow with the classes."""
    xp = place.xp
    k = codes.shape[1]
    if count <= max(k, FEW_CLASSES):
        totals = shares(place, codes, weights, count)
        if tie_break == "smallest":
            return xp.astype(xp.argmax(totals, axis=1), xp.int64, copy=False)
        slots = codes
    else:
        # Number each row's own classes 0, 1, ... in rising order.
        order = xp.argsort(codes, axis=1, stable=True)
        rising = place.pick(codes, order)
        before = xp.concat([rising[:, :1], rising[:, :-1]], axis=1)
        ranks = xp.cumulative_sum(xp.astype(rising != before, xp.int64), axis=1)
        slots = place.pick(ranks, xp.argsort(order, axis=1, stable=False))
        totals = shares(place, slots, weights, k)
    if tie_break == "smallest":
        best = xp.astype(slots == xp.argmax(totals, axis=1, keepdims=True), xp.int8)
    else:
        best = place.pick(totals, slots)
        best = best if weights is None else xp.where(weights > 0.0, best, 0.0)
    return place.pick(codes, xp.argmax(best, axis=1, keepdims=True))[:, 0]


def average(place: Place, values: Array, weights: Array | None) -> Array:
    if weights is None:
        return left_to_right(place, values) / float(values.shape[1])
    return left_to_right(place, values * weights) / total_weight(place, weights)[:, 0]


def average_rows(
    place: Place, row_of: Callable[[int], Array], k: int, weights: Array | None
) -> Array:
    """Like `average`, for many outputs at once. row_of(j) gives the j-th neighbours' values."""
    terms = (row_of(j) if weights is None else row_of(j) * weights[:, j : j + 1] for j in range(k))
    total = functools.reduce(operator.iadd, terms)
    return total / (float(k) if weights is None else total_weight(place, weights))
