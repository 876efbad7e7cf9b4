"""The whole matrix of distances, filled tile by tile."""

from __future__ import annotations

from ..core.measure import Measure
from ..core.metrics import Metric
from ..core.underflow import CHEAP_VALUES
from ..core.validation import require_room
from ..devices.places import Array, Place
from ..devices.threads import parallel_map, spans, using
from ..engines import engine_of
from ..planning.planner import WORTH_THREADS, effort_of
from ..screens import costs

# Pairs times features in a tile: a few hundredths of a second on one core.
HOST_TILE = 1 << 27
# Rows in a tile, where there are that many: they share each read of the other side.
TILE_ROWS = 256


def all_distances(a: Array, b: Array, metric: Metric, place: Place) -> Array:
    return engine_of(place).guarded(lambda: _fill(a, b, metric, place))


def _fill(a: Array, b: Array, metric: Metric, place: Place) -> Array:
    count, (total, width), engine = a.shape[0], b.shape, engine_of(place)
    what = f"{count:,} x {total:,} distances"
    require_room(place, 8 * count * total, what, "pass fewer rows at a time, or use kneighbors")
    out = place.empty((count, total))
    if not count or not total:
        return out
    engine.refresh()
    machine = engine.machine()
    job = costs.Job(total, width, count, 0, effort_of(metric), machine.family)
    slow, fast = (count * costs.direct(job, tuned).query for tuned in (False, True))
    engine.prefer(engine.exact_needs(metric.folds), (slow - fast) / machine.threads)
    measure = Measure(metric, place, engine.arithmetic)
    references = measure.cleared(measure.prepare(b), CHEAP_VALUES)
    queries = references if a is b else measure.cleared(measure.prepare(a), CHEAP_VALUES)

    threads = machine.threads if metric.function is None and fast > 4 * WORTH_THREADS else 1
    pairs = place.block_elements(HOST_TILE // max(width, 128))
    pairs = max(1, min(pairs, -(-count * total // threads)))
    height = min(count, max(pairs // total, min(TILE_ROWS, pairs // 64), 1))

    def fill(tile: tuple[slice, slice]) -> None:
        offered = out[tile] if place.is_host else None
        distances = measure.dense(queries[tile[0]], references[tile[1]], offered)
        if distances is not offered:
            out[tile] = distances

    with using(threads):
        parallel_map(
            fill, [(r, c) for r in spans(count, height) for c in spans(total, -(-pairs // height))]
        )
    return out
