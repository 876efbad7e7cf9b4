"""NumPy's faster forms of the primitives of a Place."""

from __future__ import annotations

import numpy as np

from ...devices.blas import matmul
from ...devices.places import Array, Place
from ...devices.primitives import override, standard


@override("numpy", Place.gather)
def gather(place: Place, values: Array, ids: Array) -> Array:
    """`take` is the faster, but it first copies an array that is not contiguous."""
    return values.take(ids, axis=0) if values.flags.c_contiguous else values[ids]


@override("numpy", Place.pick)
def pick(place: Place, values: Array, columns: Array) -> Array:
    if values.flags.c_contiguous:
        return standard(Place.pick)(place, values, columns)
    return values[np.arange(len(values))[:, None], columns]


@override("numpy", Place.clip)
def clip(place: Place, values: Array, low: float, high: float) -> Array:
    return values.clip(low, high, out=values)


@override("numpy", Place.squares)
def squares(place: Place, points: Array) -> Array:
    return np.vecdot(points, points)


@override("numpy", Place.product)
def product(place: Place, left: Array, right: Array) -> Array:
    return matmul(left, right)
