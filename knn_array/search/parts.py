"""Successive references, and whether they and their index can stay on the working device."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import scipy.sparse

from ..core.maps import MappedFile, is_read_only_map
from ..core.metrics import Metric
from ..devices.places import HOST, Array, Place, is_sparse, place_of
from ..devices.threads import CALL, spans
from .forms import converted, gathered, is_nearly_dense, restored
from .index import Index
from .intake import Check, taken

# For each value, the most that a screen on a device takes, and the least on the host; and what
# a metric that rewrites the rows adds. Then the bytes for each row.
DEVICE_INDEX_BYTES, HOST_INDEX_BYTES, REWRITTEN_BYTES, ROW_BYTES = 4, 1, 11, 64
# The share of a device's free memory that references and their screen may take.
RESIDENT_SHARE = 0.6
# For each value of a block that is loaded, indexed, searched and dropped.
BLOCK_BYTES = 14
# Marked rows get an index of their own if they are a small share, or if they are at most the
# larger share and that spares as much scanning as a build costs.
SMALL_SUBSET, LARGEST_SUBSET, QUERIES_PER_BUILD = 1 / 32, 3 / 4, 100


class Piece(NamedTuple):
    """References that are searched through one index."""

    load: Callable[[], Index]
    numbers: Array | int  # of its rows within their part: a table, or the first
    rows: slice | Array  # the same, for NumPy


class Part:
    """Without an `index`, they are too large to keep one. `chosen` are the rows that count."""

    def __init__(
        self,
        values: Array,
        metric: Metric,
        place: Place,
        chosen: Array | None = None,
    ):
        self.values, self.metric, self.place, self.chosen = values, metric, place, chosen
        self.count = values.shape[0] if chosen is None else len(chosen)
        self.file = MappedFile(values) if is_read_only_map(values) else None
        self.index: Index | None = None
        self.subset: tuple[Array, Part] | None = None
        free, allowance = place.free_bytes(), math.inf
        self.is_expanded = is_sparse(values) and metric.form != "sparse"  # into dense blocks
        if free is not None:
            fits = self._bytes(DEVICE_INDEX_BYTES) <= RESIDENT_SHARE * free
        elif place.is_host and (self.file is not None or self.is_expanded):
            fits = self._bytes(HOST_INDEX_BYTES) <= (allowance := CALL.memory // 2)
        else:
            fits = True
        if fits:
            piece = self._piece(slice(0, self.count), allowance)
            self.index, self.numbering = piece.load(), piece[1:]
            if chosen is None and not self.is_expanded and self.index.values is not values:
                self.values, self.file = self.index.values, None

    def _bytes(self, index_bytes: int) -> int:
        copied = (
            self.is_expanded or self.chosen is not None or place_of(self.values) is not self.place
        )
        rewritten = self.metric.transform is not None or self.metric.lift == "sphere"
        each = index_bytes + copied * self.values.dtype.itemsize + rewritten * REWRITTEN_BYTES
        return int(self.count * (self.values.shape[1] * each + ROW_BYTES))

    def _piece(self, rows: slice, allowance: float = math.inf) -> Piece:
        def index() -> Index:
            if self.chosen is not None:
                values = gathered(self.values, self.chosen[rows])
            else:
                values = (
                    self.values if rows.stop - rows.start == self.count else self.values[rows, :]
                )
            values = self.place.put(values.toarray() if self.is_expanded else values)
            return Index(
                self.place.compact(values) if self.place.is_cuda else values,
                self.metric,
                allowance,
            )

        if self.chosen is None:
            return Piece(index, rows.start, rows)
        return Piece(index, self.place.put(self.chosen[rows]), self.chosen[rows])

    def pieces(self) -> list[Piece]:
        if (index := self.index) is not None:
            return [Piece(lambda: index, *self.numbering)]
        rows = (
            CALL.memory
            // 2
            // ((BLOCK_BYTES + 8 * self.is_expanded) * self.values.shape[1] + ROW_BYTES)
        )
        return [self._piece(block) for block in spans(self.count, rows)]

    def among(self, mask: Array, queries: int, keep: bool) -> Part | None:
        """The marked rows as a part of their own, or this one if filtering it is the cheaper.

        With `keep`, that part and its index serve later calls with the same mask.
        """
        share = np.count_nonzero(mask) / self.count
        if not share:
            return None
        repays = share <= LARGEST_SUBSET and (1 - share) * queries >= QUERIES_PER_BUILD
        if not (repays or share <= SMALL_SUBSET or (self.metric.fold is None and share < 1)):
            return self
        subset = self.subset
        if subset is None or not np.array_equal(subset[0], mask):
            subset = mask.copy(), Part(self.values, self.metric, self.place, np.flatnonzero(mask))
            if keep:
                self.place.wait()  # another thread may use it at once, on another stream
                self.subset = subset
        return subset[1]


def part_of(values: Any, metric: Metric, place: Place, check: Check, copy: bool) -> Part | None:
    """In the metric's form, if the rows can take it."""
    keeps_sparse = metric.form == "dense" and is_sparse(values) and not is_nearly_dense(values)
    if (metric.form != "dense" or is_sparse(values)) and not keeps_sparse:
        values = taken(place, values, check, copy=False)
        if (held := converted(values, metric)) is None:
            return None
        may_be_view = held is values or metric.packed
        values, check, copy = held, lambda _: None, copy and may_be_view
    uploads = place.is_cuda and isinstance(values, np.ndarray)  # which makes a copy anyway
    part = Part(taken(place, values, check, copy=copy and not uploads), metric, place)
    if copy and uploads and part.index is None and part.file is None:
        part.values = values.copy()
    return part


def narrowed(part: Part, like: Array) -> Array | None:
    """Its values in the dtype of `like`, if that loses nothing."""
    place, values = place_of(part.values), part.values
    if (
        is_sparse(values)
        or is_sparse(like)
        or part.file is not None
        or values.dtype == like.dtype
        or place_of(like) is not place
    ):
        return None
    with np.errstate(all="ignore"):
        narrow = place.xp.astype(values, like.dtype)
    before, after = place.widen(values), place.widen(narrow)
    return (
        narrow
        if place.xp.all((before == after) | ((before != before) & (after != after)))
        else None
    )


def joined(arrays: Sequence[Array]) -> Array:
    """On the host, if any of them is there."""
    if len(arrays) == 1:
        return arrays[0]
    if any(map(is_sparse, arrays)):
        return scipy.sparse.vstack([scipy.sparse.csr_array(HOST.put(a)) for a in arrays], "csr")
    places = {place_of(array) for array in arrays}
    place = HOST if HOST in places else places.pop()
    arrays = [place.put(array) for array in arrays]
    if any(array.dtype != arrays[0].dtype for array in arrays):
        arrays = [place.widen(array) for array in arrays]
    return place.xp.concat(arrays)


class Stack:
    """Arrays end to end, of which runs of rows can be read without joining them all."""

    def __init__(self, arrays: Sequence[Array], metric: Metric) -> None:
        self.arrays, self.metric = arrays, metric
        self.starts = np.cumsum([0, *(array.shape[0] for array in arrays)]).tolist()
        self.shape = self.starts[-1], restored(arrays[0][:1, :], metric).shape[1]

    def __getitem__(self, where: tuple[slice, slice]) -> Array:
        (first, stop), ends = (where[0].start, where[0].stop), itertools.pairwise(self.starts)
        pairs = zip(self.arrays, ends, strict=True)
        runs = [
            a[max(first, i) - i : min(stop, j) - i, :]
            for a, (i, j) in pairs
            if first < j and i < stop
        ]
        return restored(joined(runs), self.metric)
