"""Bring a whole matrix to the device that works on it, checking it on the way."""

from collections.abc import Callable

import numpy as np

from ..core.maps import is_read_only_map
from ..devices.places import HOST, Array, Place, is_sparse, place_of

type Check = Callable[[Array], None]


def taken(place: Place, values: Array, check: Check, *, copy: bool) -> Array:
    """Check a whole matrix for work on `place`, and if asked make it our own in the same pass.

    NumPy arrays stay on the host, and others move to `place`. A read-only map is never copied.
    """
    if is_sparse(values):
        check(values)
        return values.copy() if copy else values
    if not isinstance(values, np.ndarray):
        moved = place.put(values)
        shares_memory = moved is values or not (place.is_cuda or place_of(values).is_cuda)
        place.map_blocks(lambda block: check(moved[block, :]), *values.shape)
        return place.xp.asarray(moved, copy=True) if copy and shares_memory else moved
    copy = copy and not is_read_only_map(values)
    kept = np.empty(values.shape, values.dtype.newbyteorder("=")) if copy else values

    def take(block: slice) -> None:
        if copy:
            kept[block] = values[block]
        check(kept[block])

    HOST.map_blocks(take, len(values), values.shape[1] if copy else 1 + values.shape[1] // 4)
    return kept
