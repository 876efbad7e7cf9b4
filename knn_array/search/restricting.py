"""Apply a call's mask and filter to a segment: by a copy of the rows that pass, or by keys."""

from typing import Any

import numpy as np

from ..core.filters import keys_with_mask
from ..devices.device import Array
from .filtered import FilteredSegment
from .params import SearchParams
from .segment import BaseSegment, Segment
from .streamed import make_segment

# The rows that a mask passes are always copied into a segment of their own below this share.
SMALL_SUBSET = 1 / 32
# Up to this share they are copied if that spares as much scanning as building a screen costs.
LARGEST_SUBSET = 3 / 4
# Building a screen costs as much as scanning its rows for this many queries.
QUERIES_PER_BUILD = 100
# Rows of up to this many features are copied at any share for the sake of counting.
WIDEST_COUNTED = 8


def restricted(params: SearchParams, keep: bool, segment: BaseSegment) -> BaseSegment | None:
    """Return a segment for one call, with its mask and filter applied, or None if no row is left.

    With `keep`, what is made for them is kept for later calls.
    """
    rows: Any = slice(segment.first, segment.first + segment.count)
    mask = None if params.mask is None else params.mask[rows]
    share = 1.0 if mask is None else np.count_nonzero(mask) / segment.count
    if not share:
        return None
    if share < 1 and _is_worth_copying(segment, share, params):
        segment = _subset_for(segment, mask, keep)
        rows = segment.first + segment.positions  # type: ignore[operator]
        share = 1.0
    if share == 1:
        mask = None
    keys = None if params.filter is None else params.filter.keys
    if keys is None and mask is None:
        return segment

    def make() -> Array:
        return keys_with_mask(None if keys is None else keys[:, rows], mask)

    sources = keys, None if mask is None else params.mask
    view = segment.with_keys(segment.keys_from(sources, make, keep), share)
    if keys is None or not isinstance(view, Segment):
        return view
    return FilteredSegment(view, params, may_copy=True, keep=keep)


def _is_worth_copying(segment: BaseSegment, share: float, params: SearchParams) -> bool:
    queries = params.total_queries
    if params.only_counts and segment.values.shape[1] <= WIDEST_COUNTED:
        return (
            queries >= QUERIES_PER_BUILD
        )  # A tree counts whole boxes only if all their rows pass.
    repays_build = share <= LARGEST_SUBSET and (1 - share) * queries >= QUERIES_PER_BUILD
    return repays_build or segment.metric.function is not None or share <= SMALL_SUBSET


def _subset_for(segment: BaseSegment, mask: Array, keep: bool) -> BaseSegment:
    subset = segment.subset
    if subset is None or not np.array_equal(subset[0], mask):
        positions = np.flatnonzero(mask)
        copied = make_segment(
            segment.values, segment.metric, segment.device, segment.first, positions
        )
        subset = mask.copy(), copied
        if keep:
            segment.device.wait()  # Another thread may use it at once, on another stream.
            segment.subset = subset
    return subset[1]
