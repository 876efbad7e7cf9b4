"""The whole matrix of distances, filled tile by tile."""

import functools
import itertools
from copy import replace
from typing import Any

from ..core.measure import Measure
from ..core.metrics import Metric
from ..core.underflow import CHEAP_VALUES
from ..core.validation import require_memory
from ..devices.device import Array, Device, is_sparse
from ..devices.threads import CALL, parallel_map, split, thread_limit
from ..engines import engine_of
from ..planning.planner import WORTH_THREADS
from ..screens import costs
from ..screens.options import Problem
from .layouts import choose_layout, stored_width, to_layout

# A tile on the host has this many pairs times features, a few hundredths of a second on one core.
HOST_TILE = 1 << 27
# A tile has this many rows, where there are that many, which share each read of the other side.
TILE_ROWS = 256
# One value of a sparse row that is made dense takes this many bytes, with its temporaries.
EXPANDED_VALUE_BYTES = 64


def all_distances(a: Any, b: Any, metric: Metric, device: Device) -> Array:
    """Return the float64 distances between checked rows, with shape (rows of a, rows of b)."""
    count, total = a.shape[0], b.shape[0]
    what = f"{count:,} x {total:,} distances"
    require_memory(device, 8 * count * total, what, "pass fewer rows at a time, or use kneighbors")
    on_bits = choose_layout(b, metric, device)[0]
    if on_bits.layout == "bits":
        packed = to_layout(a, on_bits), to_layout(b, on_bits)
        if all(side is not None for side in packed):
            a, b = packed
            metric = replace(on_bits, packed=True, word_bytes=1)
    metric, device = choose_layout(b, metric, device, may_pack=False)
    out = device.empty((count, total))

    def blocks(values: Any) -> list[slice]:
        if is_sparse(values) and metric.layout != "sparse":  # They are made dense in blocks.
            return split(values.shape[0], CALL.memory // (EXPANDED_VALUE_BYTES * values.shape[1]))
        return split(values.shape[0], values.shape[0])

    for columns in blocks(b):
        right = device.put(to_layout(b[columns, :], metric))
        for rows in blocks(a):
            is_same = a is b and rows == columns
            left = right if is_same else device.put(to_layout(a[rows, :], metric))
            corner = rows.start, columns.start
            fill = functools.partial(_fill_block, left, right, metric, device, out, corner)
            engine_of(device).retrying(fill)
    return out


def _fill_block(
    a: Any, b: Any, metric: Metric, device: Device, out: Array, corner: tuple[int, int]
) -> None:
    """Write the distances between `a` and `b` into `out`, from the cell `corner` on."""
    count, total = a.shape[0], b.shape[0]
    width = stored_width(b)
    engine = engine_of(device)
    engine.poll()
    problem = Problem(metric, total, width, count, 0, engine.machine())
    portable_seconds = count * costs.direct(problem, with_kernels=False).query
    compiled_seconds = count * costs.direct(problem, with_kernels=True).query
    threads = problem.machine.threads
    kernels = engine.exact_kernels(metric.folds, metric.layout)
    engine.prefer(kernels, (portable_seconds - compiled_seconds) / threads)
    measure = Measure(metric, device, engine.backend(metric.layout))
    references = measure.mark_if_clear(measure.prepare(b), CHEAP_VALUES)
    queries = references if a is b else measure.mark_if_clear(measure.prepare(a), CHEAP_VALUES)

    if metric.function is not None or compiled_seconds <= 4 * WORTH_THREADS:
        threads = 1
    pairs = device.block_elements(HOST_TILE // max(width, 128))
    if metric.layout != "dense":
        pairs = min(pairs, device.block_elements())
    pairs = max(1, min(pairs, -(-count * total // threads)))
    height = min(count, max(pairs // total, min(TILE_ROWS, pairs // 64), 1))

    def fill(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        cells = (
            slice(corner[0] + rows.start, corner[0] + rows.stop),
            slice(corner[1] + columns.start, corner[1] + columns.stop),
        )
        view = out[cells] if device.is_host else None
        distances = measure.dense(queries[rows], references[columns], view)
        if distances is not view:
            out[cells] = distances

    tiles = itertools.product(split(count, height), split(total, -(-pairs // height)))
    with thread_limit(threads):
        parallel_map(fill, list(tiles))
