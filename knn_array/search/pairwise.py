"""The whole matrix of distances, filled tile by tile."""

import functools
from copy import replace
from typing import Any

from ..core.measure import Measure
from ..core.metrics import Metric
from ..core.underflow import CHEAP_VALUES
from ..core.validation import require_room
from ..devices.places import Array, Place, is_sparse
from ..devices.threads import CALL, parallel_map, spans, using
from ..engines import engine_of
from ..planning.planner import WORTH_THREADS, effort_of, family_of
from ..screens import costs
from .forms import converted, form_for, stored_width

# Pairs times features in a tile: a few hundredths of a second on one core.
HOST_TILE = 1 << 27
# Rows in a tile, where there are that many: they share each read of the other side.
TILE_ROWS = 256


def all_distances(a: Any, b: Any, metric: Metric, place: Place) -> Array:
    count, total = a.shape[0], b.shape[0]
    what = f"{count:,} x {total:,} distances"
    require_room(place, 8 * count * total, what, "pass fewer rows at a time, or use kneighbors")
    held = form_for(b, metric, place)[0]
    if held.form == "bits":
        both = converted(a, held), converted(b, held)
        if all(packed is not None for packed in both):
            (a, b), metric = both, replace(held, packed=True, word_bytes=1)
    metric, place = form_for(b, metric, place, may_pack=False)
    out = place.empty((count, total))

    def blocks(values: Any) -> list[slice]:
        """Sparse rows are made dense a block at a time."""
        expands = is_sparse(values) and metric.form != "sparse"
        return spans(
            values.shape[0], CALL.memory // (64 * values.shape[1]) if expands else values.shape[0]
        )

    for columns in blocks(b):
        right = place.put(converted(b[columns, :], metric))
        for rows in blocks(a):
            left = right if a is b and rows == columns else place.put(converted(a[rows, :], metric))
            fill = functools.partial(
                _fill, left, right, metric, place, out, (rows.start, columns.start)
            )
            engine_of(place).guarded(fill)
    return out


def _fill(
    a: Any, b: Any, metric: Metric, place: Place, out: Array, corner: tuple[int, int]
) -> None:
    count, total, width, engine = a.shape[0], b.shape[0], stored_width(b), engine_of(place)
    engine.refresh()
    machine = engine.machine()
    job = costs.Job(total, width, count, 0, effort_of(metric), family_of(metric, machine))
    slow, fast = (count * costs.direct(job, tuned).query for tuned in (False, True))
    engine.prefer(engine.exact_needs(metric.folds, metric.form), (slow - fast) / machine.threads)
    measure = Measure(metric, place, engine.backend(metric.form))
    references = measure.cleared(measure.prepare(b), CHEAP_VALUES)
    queries = references if a is b else measure.cleared(measure.prepare(a), CHEAP_VALUES)

    threads = machine.threads if metric.function is None and fast > 4 * WORTH_THREADS else 1
    pairs = place.block_elements(HOST_TILE // max(width, 128))
    pairs = pairs if metric.form == "dense" else min(pairs, place.block_elements())
    pairs = max(1, min(pairs, -(-count * total // threads)))
    height = min(count, max(pairs // total, min(TILE_ROWS, pairs // 64), 1))

    def fill(tile: tuple[slice, slice]) -> None:
        cells = tuple(
            slice(first + it.start, first + it.stop) for first, it in zip(corner, tile, strict=True)
        )
        offered = out[cells] if place.is_host else None
        distances = measure.dense(queries[tile[0]], references[tile[1]], offered)
        if distances is not offered:
            out[cells] = distances

    with using(threads):
        parallel_map(
            fill, [(r, c) for r in spans(count, height) for c in spans(total, -(-pairs // height))]
        )
