"""NumPy's faster forms of the primitives of a vote."""

import numpy as np

from ...core import votes
from ...devices.places import Array, Place
from ...devices.primitives import Overrides, standard

OVERRIDES = Overrides()


@OVERRIDES.of(votes.inverse_distances)
def inverse_distances(place: Place, distances: Array) -> Array:
    if distances.size and distances.min() >= votes.NEAR and distances.max() < np.inf:
        return 1.0 / distances
    return standard(votes.inverse_distances)(place, distances)


@OVERRIDES.of(votes.add_by_code)
def add_by_code(place: Place, codes: Array, weights: Array | None, count: int) -> Array:
    """bincount adds in the order given. Counts stay integers."""
    queries = len(codes)
    cells = codes + np.arange(0, queries * count, count)[:, None] if queries > 1 else codes
    flat = None if weights is None else weights.reshape(-1)
    return np.bincount(cells.reshape(-1), flat, queries * count).reshape(queries, count)
