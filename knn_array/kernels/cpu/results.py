"""Where a kernel leaves its candidates: end to end, since it cannot know the longest row."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from ...core.selection import ABSENT
from ...devices.places import Array
from .compiling import kernel, writes

# Each query's (start, count); the ids; and their floors and ceilings, where those have room.
RESULTS = writes(types.int64, 2), writes(types.int32, 1), writes(types.float32, 2)


def empty_results(count: int, room: int, sides: int) -> tuple[Array, Array, Array]:
    """With 0 `sides` for ids alone, 1 for floors too, and 2 for floors and ceilings."""
    ids, bounds = np.empty(count * room, np.int32), np.empty((sides, count * room), np.float32)
    return np.empty((count, 2), np.int64), ids, bounds


@kernel(*RESULTS, writes(types.int64, 2), writes(types.float32, 3))
def rectangle_kernel(_: str) -> Any:
    def rectangle(spans: Array, found: Array, bounds: Array, ids: Array, out: Array) -> None:
        width = np.uint64(ids.shape[1])
        for query in range(np.uint64(len(spans))):
            start, count = np.uint64(spans[query, 0]), np.uint64(spans[query, 1])
            for i in range(width):
                ids[query, i] = found[start + i] if i < count else ABSENT
            for side in range(np.uint64(len(out))):
                for i in range(width):
                    out[side, query, i] = bounds[side, start + i] if i < count else np.inf

    return rectangle


def as_rectangles(spans: Array, found: Array, bounds: Array) -> tuple[Array, Array]:
    """The ids, and each side of the bounds, with a row for each query."""
    ids = np.empty((len(spans), max(1, spans[:, 1].max())), np.int64)
    out = np.empty((len(bounds), *ids.shape), np.float32)
    rectangle_kernel("").run(spans, found, bounds, ids, out)
    return ids, out
