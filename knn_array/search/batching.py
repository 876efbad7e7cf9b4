"""How many queries go in a batch, and how many batches run side by side."""

from collections.abc import Sequence

from ..devices.threads import thread_count
from ..planning.planner import WORTH_THREADS, Plan
from .direct import CACHED_TILE
from .index import Index
from .request import ENTRY_BYTES, VOTED_ENTRY_BYTES, Want

# A batch should take this long: far above its overhead, and short enough to balance threads.
BATCH_SECONDS = 0.04
# It grows to the size that its screen likes, unless it would take this long, and delay Ctrl-C.
LONGEST_BATCH_SECONDS = 0.4
FEWEST_QUERIES = 24
# References this small stay in the cache, so it pays to keep a batch's queries there too.
CACHED_ELEMENTS, FEWEST_CACHED_QUERIES = 1 << 21, 128
# A batch on a device may always have this many queries, however long they take.
DEVICE_BATCH = 1 << 14
QUERY_VALUE_BYTES = 32


def batching(
    indexes: Sequence[Index],
    plans: Sequence[Plan],
    want: Want,
    count: int,
    memory: int,
    row_bytes: int,
) -> tuple[int, int]:
    """The queries in a batch, and the threads. Each query's result takes `row_bytes`."""
    if count == 1:
        return 1, 1
    first, seconds = indexes[0], sum(plan.offer.cost.query for plan in plans)
    threaded = seconds * count > 2 * WORTH_THREADS and all(plan.slices == 1 for plan in plans)
    threads = (
        thread_count() if threaded and first.place.is_host and first.metric.function is None else 1
    )
    entries = max(plan.entries for plan in plans) + (want.k or 0) * len(plans)
    size = (
        memory
        // threads
        // (
            row_bytes
            + QUERY_VALUE_BYTES * first.stored_width
            + (ENTRY_BYTES if want.k else VOTED_ENTRY_BYTES) * entries
        )
    )
    if first.place.is_host:
        efficient = min(plans[0].offer.batch, max(FEWEST_QUERIES, LONGEST_BATCH_SECONDS / seconds))
        if (
            first.metric.form == "dense"
            and sum(index.count for index in indexes) * first.stored_width < CACHED_ELEMENTS
        ):
            efficient = FEWEST_QUERIES
            size = min(size, max(FEWEST_CACHED_QUERIES, CACHED_ELEMENTS // 4 // first.stored_width))
        if want.k is None and plans[0].offer.build is None:  # its neighbours should stay cached
            size = min(size, max(FEWEST_QUERIES, CACHED_TILE // entries))
        size = min(size, int(max(BATCH_SECONDS / seconds, efficient)))
    else:
        size = min(size, max(DEVICE_BATCH, int(BATCH_SECONDS / seconds)))
    batches = -(-count // max(1, size))
    batches += -batches % threads
    return -(-count // batches), threads
