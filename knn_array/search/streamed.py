"""Rows that do not fit beside a screen, and the choice of which kind of segment holds some rows."""

import math
from typing import Any

import numpy as np

from ..core.metrics import Metric
from ..core.selection import Neighbors
from ..devices.context import warn_once
from ..devices.device import Array, Device, is_sparse
from ..devices.threads import CALL, memory_limit, split
from .filtered import FilteredSegment
from .index import DrawQueries
from .ingest import MappedFile, is_read_only_map
from .params import SearchParams
from .segment import (
    ROW_BYTES,
    BaseSegment,
    RowKeys,
    Segment,
    fits_on_device,
    merge_within_memory,
    resident_bytes,
    search_in_parts,
)

# A screen on the host takes at least this many bytes for each value.
HOST_SCREEN_BYTES = 1
# A block that is loaded, screened, searched and dropped takes this many bytes for each value.
BLOCK_VALUE_BYTES = 14


class StreamedSegment(BaseSegment):
    """Rows too large to keep with a screen. Each batch of queries loads them block by block."""

    def plan_call(self, draw: DrawQueries, params: SearchParams) -> None:
        return None

    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        return "in blocks: no index fits, so each block is planned as it is loaded."

    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        params = params._replace(total_queries=queries.shape[0])
        value_bytes = BLOCK_VALUE_BYTES + 8 * self.is_made_dense
        block_rows = CALL.memory // 2 // (value_bytes * self.values.shape[1] + ROW_BYTES)
        best = None
        for rows in split(self.count, block_rows):
            found = self._search_block(rows, queries, params)
            best = (
                found if best is None else merge_within_memory(self.device, [best, found], params)
            )
        assert best is not None
        return best

    def _search_block(self, rows: slice, queries: Array, params: SearchParams) -> Neighbors:
        device = self.device
        block: Any
        if self.positions is None:
            block = Segment(self.values[rows, :], self.metric, device, self.first + rows.start)
        else:
            block = Segment(self.values, self.metric, device, self.first, self.positions[rows])
        if self.keys is not None:
            keys = RowKeys(np.ascontiguousarray(self.keys.table[:, rows]), device)
            view = block.with_keys(keys, self.passing_share)
            block = view if params.filter is None else FilteredSegment(view, params, may_copy=False)
        # The block takes half of the working memory, and the queries and their results a quarter.
        with memory_limit(CALL.memory // 4):
            return search_in_parts(block, queries, params)


def make_segment(
    values: Any, metric: Metric, device: Device, first: int = 0, positions: Array | None = None
) -> BaseSegment:
    """Return a resident segment, or a streamed one if the rows and a screen do not fit.

    On the host, only memory maps and sparse rows that are made dense can be streamed. The arguments
    are those of BaseSegment.
    """
    max_screen_bytes = math.inf
    is_resident = True
    if not device.is_host:
        is_resident = fits_on_device(values, metric, device, positions)
        if not is_resident:
            warn_once(
                f"The references do not fit the free memory of {device.name}, so they are searched "
                "in blocks, which is much slower. Free some memory, store them in a narrower "
                'dtype, or add GPUs with device="cuda:all".'
            )
    elif (is_sparse(values) and metric.layout != "sparse") or is_read_only_map(values):
        max_screen_bytes = CALL.memory // 2
        size = resident_bytes(values, metric, device, positions, HOST_SCREEN_BYTES)
        is_resident = size <= max_screen_bytes

    segment: BaseSegment
    if is_resident:
        segment = Segment(values, metric, device, first, positions, max_screen_bytes)
    else:
        segment = StreamedSegment(values, metric, device, first, positions)
    if positions is None and is_read_only_map(segment.values):
        segment.file = MappedFile(segment.values)
    return segment
