"""Copies of a segment's rows by ranges of one key, so that a query searches only its own."""

from collections.abc import Hashable

import numpy as np

from ..core.filters import Filter, RowsByKey
from ..core.selection import Neighbors
from ..devices.device import HOST, Array
from ..planning.filters import bucket_edges
from ..planning.planner import Plan
from .params import SearchParams
from .segment import Segment, search_in_parts


class Buckets:
    """The buckets of about `size` rows each. One is copied when it is first searched."""

    def __init__(self, rows: RowsByKey, size: int) -> None:
        self.rows = rows
        self.size = size
        self.edges = bucket_edges(rows, size)
        self.count = len(self.edges) - 1
        self.kept: dict[int, Segment] = {}
        self.plans: dict[Hashable, Plan] = {}

    def segment(self, whole: Segment, number: int, keep: bool) -> Segment:
        """Return one bucket of the rows of `whole`. With `keep`, it is copied only once."""
        bucket = self.kept.get(number)
        if bucket is None:
            places = slice(*self.edges[number : number + 2].tolist())
            positions = np.sort(HOST.put(self.rows.order[places]))
            bucket = Segment(whole.cache.values, whole.metric, whole.device, 0, positions)
            bucket.shared_plans = self.plans
            if keep:
                whole.device.wait()  # Another thread may use it at once, on another stream.
                bucket = self.kept.setdefault(number, bucket)
        return bucket

    def search(
        self,
        whole: Segment,
        number: int,
        queries: Array,
        params: SearchParams,
        condition: int,
        keep: bool,
    ) -> Neighbors:
        """Search one bucket of `whole`, whose keys are those of that `condition` of the filter."""
        assert whole.keys is not None
        assert params.filter is not None
        bucket = self.segment(whole, number, keep)
        table = whole.keys.table
        intervals = params.filter.intervals
        starts, lengths = self.rows.runs(*intervals[:, condition].T)
        first, stop = self.edges[number : number + 2]
        is_covered = bool(np.all((starts <= first) & (starts + lengths >= stop)))
        tested = [it for it in range(len(table)) if it != condition or not is_covered]
        filter = None
        if tested:
            positions = bucket.positions
            keys = bucket.keys_from(
                (table, is_covered), lambda: table.take(positions, axis=1)[tested], keep=True
            )
            share = whole.passing_share * whole.count / max(bucket.count, lengths.mean())
            bucket = bucket.with_keys(keys, min(1.0, share))
            intervals = np.delete(intervals, condition, axis=1) if is_covered else intervals
            filter = Filter(keys.table, intervals) if intervals.shape[1] else None
        return search_in_parts(bucket, queries, params._replace(filter=filter))
