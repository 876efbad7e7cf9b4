"""Gather the results of a call's batches, and refuse early any that cannot fit in memory."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.rows import scattered
from ..core.selection import ABSENT, Neighbors, count_neighbors, stack_queries
from ..core.validation import require_memory
from ..devices.device import HOST, Array, Device, device_of, is_sparse, size_of
from ..devices.threads import HOST_MEMORY
from .index import Index, search_in_batches
from .layouts import concatenate_rows, gather_rows
from .params import SearchParams

# A neighbour within a radius takes this many bytes: a distance and an index, in its batch and
# again when the batches are joined.
NEIGHBOUR_BYTES = 32
# The neighbours of this many queries show whether those of all of them will fit.
SAMPLED_QUERIES = 128


class ResultArrays:
    """A consumer of batches that fills arrays with a row for each of `count` queries.

    `reduce` turns a batch's neighbours into its rows of each array. The arrays are on `device`,
    except for labels that are not numbers, which stay in NumPy, and sparse matrices.
    """

    def __init__(
        self, reduce: Callable[[Neighbors], Sequence[Array]], count: int, device: Device
    ) -> None:
        self.reduce = reduce
        self.count = count
        self.device = device
        self.arrays: list[Array] = []
        self.sparse_pieces: dict[int, list[Any]] = {}  # These are by each batch's first query.
        self.lock = threading.Lock()

    def __call__(self, rows: slice, found: Neighbors) -> None:
        """Reduce the neighbours of the queries `rows`, and store the results."""
        results = self.reduce(found)
        if any(map(is_sparse, results)):
            self.sparse_pieces[rows.start] = [
                it if is_sparse(it) else self._home(it).put(it) for it in results
            ]
            return
        if rows.stop - rows.start == self.count:
            homes = map(self._home, results)
            self.arrays = [
                it.compact(it.put(result)) for it, result in zip(homes, results, strict=True)
            ]
            return
        with self.lock:
            if not self.arrays:
                self._allocate(results, rows.stop - rows.start)
        for array, result in zip(self.arrays, results, strict=True):
            if isinstance(array, np.ndarray):
                device_of(result).download_into(result, array[rows])
            else:
                array[rows, ...] = self.device.put(result)

    def finished(self) -> list[Array]:
        """Return the arrays, once every batch has been stored."""
        pieces = [self.sparse_pieces[start] for start in sorted(self.sparse_pieces)]
        return self.arrays or [concatenate_rows(parts) for parts in zip(*pieces, strict=True)]

    def _home(self, result: Array) -> Device:
        """Return the device of the array that is to hold this result."""
        is_not_numbers = isinstance(result, np.ndarray) and result.dtype.kind not in "biuf"
        return HOST if is_not_numbers else self.device

    def _allocate(self, results: Sequence[Array], batch_size: int) -> None:
        batch_bytes = sum(getattr(result, "nbytes", 8 * size_of(result)) for result in results)
        require_memory(
            self.device,
            batch_bytes * self.count / batch_size,
            f"The results for {self.count:,} queries",
            "pass fewer queries at a time, or ask for less for each",
        )
        # An empty part of each result shows its dtype in the library of its array.
        parts = [self._home(result).put(result[:0, ...]) for result in results]
        self.arrays = [device_of(it).empty((self.count, *it.shape[1:]), it.dtype) for it in parts]


def all_neighbors(index: Index, queries: Any, params: SearchParams) -> Neighbors:
    """Search all the queries, and return their neighbours in one padded rectangle."""
    batches: dict[int, Neighbors] = {}
    search_in_batches(index, queries, params, lambda rows, it: batches.update({rows.start: it}))
    return stack_queries(index.device, [batches[start] for start in sorted(batches)])


class Ragged(NamedTuple):
    """Neighbours end to end: the first counts[0] belong to query 0, and so on."""

    counts: Array
    distances: Array
    indices: Array


def to_ragged(found: Neighbors, device: Device) -> Ragged:
    """Drop the padding from ordered neighbours, and put them end to end on `device`."""
    distances, ids = found
    if isinstance(ids, np.ndarray) and np.all(ids[:, -1] != ABSENT):
        arrays = np.full(len(ids), ids.shape[1]), distances.ravel(), ids.ravel()
    else:
        present = ids != ABSENT
        arrays = count_neighbors(found), distances[present], ids[present]
    return Ragged(*map(device.put, arrays))


def concatenate_ragged(pieces: Sequence[Ragged]) -> Ragged:
    """Join the NumPy neighbours of successive queries."""
    return Ragged(*map(np.concatenate, zip(*pieces, strict=True)))


def split_by_query(pieces: Sequence[Ragged]) -> Neighbors:
    """Return object arrays with a view of each query's neighbours. The counts must be in NumPy."""

    def views(field: int) -> Iterator[Array]:
        for piece in pieces:
            ends = itertools.accumulate(piece.counts.tolist(), initial=0)
            yield from (piece[field][start:stop] for start, stop in itertools.pairwise(ends))

    count = sum(len(piece.counts) for piece in pieces)
    return Neighbors(*(np.fromiter(views(field), object, count) for field in (1, 2)))


class MemoryGuard:
    """Raises MemoryError long before the neighbours within a radius would fill `device`.

    `count_at(positions)` searches the queries at those positions, and returns their total number
    of neighbours.
    """

    def __init__(
        self, device: Device, count: int, params: SearchParams, count_at: Callable[[Array], int]
    ) -> None:
        self.device = device
        self.count = count
        self.params = params
        self.count_at = count_at
        self.queries_done = 0
        self.bytes_held = 0
        self.bytes_checked = 0  # This much was held when the free memory was last read.
        self.has_sampled = False

    def record(self, queries: int, neighbours: int) -> None:
        """Record one batch's result, and raise if the whole call's cannot fit."""
        self.queries_done += queries
        self.bytes_held += NEIGHBOUR_BYTES * neighbours
        held = self.bytes_held
        projected = held * self.count / max(1, self.queries_done)
        if projected > HOST_MEMORY and not self.has_sampled and held > 2 * self.bytes_checked:
            self.bytes_checked = held
            if projected > self.device.available_bytes():  # The first queries may not be typical.
                self.has_sampled = True
                self.check_sample()
        if held > max(HOST_MEMORY, 1.25 * self.bytes_checked):
            self.bytes_checked = held
            self._require(held / 2)

    def check_sample(self) -> None:
        """Search a sample of the queries, and raise if it shows that the result cannot fit."""
        positions = scattered(HOST, min(SAMPLED_QUERIES, self.count), self.count)
        self._require(NEIGHBOUR_BYTES * self.count_at(positions) * self.count / len(positions))

    def _require(self, size: float) -> None:
        require_memory(
            self.device,
            size,
            f"The neighbours within radius {np.max(self.params.edge):g} of {self.count:,} queries",
            "lower the radius, or pass fewer queries at a time",
        )


def ragged_neighbors(
    index: Index, queries: Any, params: SearchParams, device: Device
) -> list[Ragged]:
    """Run a radius search, and return each batch's neighbours on `device`, in order."""

    def count_at(positions: Array) -> int:
        sample = gather_rows(index.rows() if queries is None else queries, positions)
        counts: list[int] = []

        def count(_: slice, found: Neighbors) -> None:
            counts.append(int(HOST.put(count_neighbors(found)).sum()))

        search_in_batches(index, sample, params.for_queries(HOST, positions), count)
        return sum(counts)

    total = index.count if queries is None else queries.shape[0]
    guard = MemoryGuard(device, total, params, count_at)
    pieces: dict[int, Ragged] = {}

    def keep(rows: slice, found: Neighbors) -> None:
        pieces[rows.start] = piece = to_ragged(found, device)
        guard.record(rows.stop - rows.start, piece.indices.shape[0])

    search_in_batches(index, queries, params, keep)
    return [pieces[start] for start in sorted(pieces)]
