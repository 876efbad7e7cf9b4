"""How many queries go in a batch, and how many batches are searched side by side."""

from collections.abc import Sequence

from ..core.metrics import Metric
from ..devices.device import Device
from ..devices.threads import CALL, thread_count
from ..planning.planner import WORTH_THREADS, Plan
from .cache import SegmentCache
from .direct import CACHED_TILE
from .index import Batching
from .params import ENTRY_BYTES, RADIUS_ENTRY_BYTES, SearchParams

# A batch should take this many seconds: far above its overhead, yet short enough to share out.
BATCH_SECONDS = 0.04
# It should also take this many times the overhead that its plan has for each batch.
OVERHEADS_PER_BATCH = 20
# A batch grows to the size that its screen prefers, unless it would delay Ctrl-C this long.
LONGEST_BATCH_SECONDS = 0.4
# A batch is never cut below this many queries for the sake of time.
FEWEST_QUERIES = 24
# References with fewer values than this stay in the CPU's cache, so a batch is kept there too.
CACHED_REFERENCES = 1 << 21
# A batch is never cut below this many queries for the sake of the cache.
FEWEST_CACHED_QUERIES = 128
# A batch on a GPU may always have this many queries, however long they take.
DEVICE_BATCH = 1 << 14
# One value of a query, with its temporaries, takes this many bytes.
QUERY_VALUE_BYTES = 32


def allows_threads(metric: Metric, device: Device) -> bool:
    """Return whether several threads may measure at once. A user's function gets only one."""
    return device.is_host and metric.function is None


def choose_batching(
    caches: Sequence[SegmentCache], plans: Sequence[Plan], params: SearchParams, query_bytes: int
) -> Batching:
    """Size the batches of a call that searches each of these segments by its plan.

    The caller needs `query_bytes` of working memory for each query.
    """
    count = params.total_queries
    if count == 1:
        return Batching(1, 1)
    first = caches[0]
    query_seconds = 0.0
    most_entries = 0
    has_slices = False
    for plan in plans:
        query_seconds += plan.option.cost.query
        most_entries = max(most_entries, plan.entries)
        has_slices |= plan.slices > 1

    batch_seconds = max(BATCH_SECONDS, OVERHEADS_PER_BATCH * plans[0].option.cost.call)
    may_use_threads = allows_threads(first.metric, first.device) and not has_slices
    threads = thread_count() if may_use_threads and query_seconds * count > 2 * WORTH_THREADS else 1
    entries = max(1, most_entries + (params.k or 0) * len(plans))
    query_bytes += QUERY_VALUE_BYTES * first.width
    query_bytes += entries * (ENTRY_BYTES if params.k else RADIUS_ENTRY_BYTES)
    size = CALL.memory // threads // query_bytes

    if first.device.is_host:
        option = plans[0].option
        efficient = min(option.batch, max(FEWEST_QUERIES, LONGEST_BATCH_SECONDS / query_seconds))
        values = first.width * sum([cache.count for cache in caches])
        if first.metric.layout == "dense" and values < CACHED_REFERENCES and not has_slices:
            efficient = FEWEST_QUERIES
            size = min(size, max(FEWEST_CACHED_QUERIES, CACHED_REFERENCES // 4 // first.width))
        if params.k is None and option.build is None:  # The neighbours should stay in the cache.
            size = min(size, max(FEWEST_QUERIES, CACHED_TILE // entries))
        size = min(size, int(max(batch_seconds / query_seconds, efficient)))
    else:
        size = min(size, max(DEVICE_BATCH, int(batch_seconds / query_seconds)))

    batches = -(-count // max(1, size))
    batches += -batches % threads  # Every thread gets as many batches.
    return Batching(-(-count // batches), threads)
