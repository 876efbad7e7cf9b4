"""Weights, votes and averages, each added in neighbour order."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..devices.places import Array, Place
from .distances import left_to_right
from .validation import as_weights, check_number, check_option

WEIGHTS = ("uniform", "distance", "softmax", None)
TIE_BREAKS = ("smallest", "nearest")
# Below this, 1/d or a sum of such weights could overflow, so a row's distances are enlarged.
NEAR = 2.0**-500
# Up to this many classes, a column for each is cheaper than sorting a row's own classes.
FEW_CLASSES = 32


def check_weighting(weights: Any, temperature: Any, metric: str = "") -> None:
    if not callable(weights):
        check_option(weights, "weights", WEIGHTS)
    check_number(temperature, "temperature")
    if weights == "distance" and metric == "inner_product":
        raise ValueError(
            'weights="distance" needs distances of 0 or more, and inner_product has others; '
            'use weights="softmax" or "uniform".'
        )


def ignores_order(weights: Any, tie_break: str) -> bool:
    """Whether a vote only counts labels, so that it needs no order and no distances."""
    return (weights is None or weights == "uniform") and tie_break == "smallest"


def neighbour_weights(
    place: Place, distances: Array, weights: Any, temperature: float, counted: Array | None = None
) -> Array | None:
    """Each neighbour's weight, or None where all are equal.

    `counted` multiplies them. A neighbour that it sets to 0 has no say, even as an exact match.
    """
    xp = place.xp
    if weights is None or weights == "uniform":
        return counted
    if callable(weights):
        result = as_weights(weights(distances), "The result of weights()", place)
        if result.shape != distances.shape:
            raise ValueError(
                f"weights() returned shape {result.shape}; return one weight for each distance, "
                f"{distances.shape}."
            )
    else:
        if counted is not None:
            distances = xp.where(counted > 0.0, distances, xp.inf)
        nearest = xp.min(distances, axis=1, keepdims=True)
        if weights == "softmax":
            with np.errstate(over="ignore"):
                gaps = xp.where(xp.isinf(nearest), 0.0, nearest) - distances
                result = xp.exp(gaps / temperature)
        elif place.is_host and nearest.min(initial=1.0) >= NEAR:
            result = 1.0 / distances
        else:
            exact = distances == 0.0
            with np.errstate(over="ignore"):
                enlarged = xp.where(nearest < NEAR, distances / NEAR, distances)
            inverse = 1.0 / xp.where(exact, 1.0, enlarged)
            result = xp.where(nearest == 0.0, xp.astype(exact, xp.float64), inverse)
    return result if counted is None else result * counted


def _total(place: Place, weights: Array) -> Array:
    total = left_to_right(place, weights)
    if not place.xp.all((total > 0.0) & (total < place.xp.inf)):
        raise ValueError(
            "The weights of a query's neighbours are all zero, or overflow; "
            "ask for more neighbours, or change the weighting, or the sample or class weights."
        )
    return total[:, None]


def shares(place: Place, codes: Array, weights: Array | None, count: int) -> Array:
    """(queries, count): the share of each query's weight that goes to each code."""
    total = float(codes.shape[1]) if weights is None else _total(place, weights)
    return _add_by_code(place, codes, weights, count) / total


def _add_by_code(place: Place, codes: Array, weights: Array | None, count: int) -> Array:
    queries, k = codes.shape
    if place.is_host:  # bincount adds in the order given
        cells = codes + np.arange(0, queries * count, count)[:, None] if queries > 1 else codes
        flat = None if weights is None else weights.reshape(-1)
        return np.bincount(cells.reshape(-1), flat, queries * count).reshape(queries, count)
    xp, columns = place.xp, place.arange(0, count)
    totals = place.full((queries, count), 0.0)
    for j in range(k):
        match = xp.astype(codes[:, j : j + 1] == columns, xp.float64)
        totals += match if weights is None else match * weights[:, j : j + 1]
    return totals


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
    return left_to_right(place, values * weights) / _total(place, weights)[:, 0]
