"""The whole matrix of distances, filled tile by tile."""

from __future__ import annotations

from ..core.metrics import Metric
from ..devices.places import Array, Place
from ..devices.threads import parallel_map, spans, thread_count, using
from ..kernels.cuda.trust import kernels_on, with_fallback
from . import costs
from .gate import GATE, exact_needs
from .index import Index

# Pairs times features in a tile: a few hundredths of a second on one core.
HOST_TILE = 1 << 27
# Rows in a tile, where there are that many: they share each read of the other side.
TILE_ROWS = 256


def all_distances(a: Array, b: Array, metric: Metric, place: Place) -> Array:
    return with_fallback(place, False, lambda: _fill(a, b, metric, place))


def _fill(a: Array, b: Array, metric: Metric, place: Place) -> Array:
    count, (total, width) = a.shape[0], b.shape
    out = place.empty((count, total))
    if not count or not total:
        return out
    job = costs.Job(total, width, count, 0, costs.effort_of(metric))
    slow, fast = (count * costs.direct(job, tuned).query for tuned in (False, True))
    if place.is_host:
        needs = exact_needs(metric)
        tuned = bool(needs) and GATE.allows(needs, slow - fast)
        GATE.forgone += 0.0 if tuned or not needs else slow - fast
    else:
        tuned = not kernels_on(place).unusable
    index = Index(b, metric)
    measure, references = index.measure(tuned), index.prepare(tuned)
    queries = references if a is b else measure.prepare(a)

    shared = place.is_host and metric.function is None and fast > 4 * costs.WORTH_THREADS
    threads = thread_count() if shared else 1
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
