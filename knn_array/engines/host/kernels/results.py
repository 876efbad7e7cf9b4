"""Lay out a kernel's candidates with a row for each query."""

from typing import Any

import numpy as np
from numba import types

from ....core.selection import ABSENT
from ....devices.places import Array
from .layout import Results
from .signatures import kernel, record, writes

RESULTS = record(Results(writes(types.int64, 2), writes(types.int32, 1), writes(types.float32, 1)))


@kernel(RESULTS, writes(types.int64, 2), writes(types.float32, 2))
def rectangle_kernel(_: str) -> Any:
    def rectangle(results: Results, ids: Array, out: Array) -> None:
        spans, found, floors = results
        width = np.uint64(ids.shape[1])
        for query in range(np.uint64(len(spans))):
            start, count = np.uint64(spans[query, 0]), np.uint64(spans[query, 1])
            for i in range(width):
                ids[query, i] = found[start + i] if i < count else ABSENT
            for i in range(np.uint64(out.shape[1])):
                out[query, i] = floors[start + i] if i < count else np.inf

    return rectangle
