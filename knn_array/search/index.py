"""The interface of fitted references, and the loop that searches them batch by batch."""

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from tqdm import tqdm

from ..core.metrics import Metric
from ..core.selection import Neighbors, all_padding, count_neighbors, cut_at, pad_to, without_self
from ..core.votes import QueryError
from ..devices.context import (
    DeferredCheckFailed,
    FlagCheck,
    all_true,
    assume_all_true,
    deferred_checks,
    is_watched,
)
from ..devices.device import Array, Device, Devices, is_sparse
from ..devices.threads import parallel_map, prefetched, split
from .exclusion import search_excluding, with_spare_neighbours
from .layouts import sample_of_rows, stored_width
from .params import BatchTooLargeError, SearchParams

# A call shows a progress bar once it has lasted this many seconds.
PROGRESS_DELAY = 1.5
# Converting one value of a query to another layout takes this many bytes.
CONVERSION_BYTES = 16

# This function returns up to so many of a call's queries, ready to be searched.
type DrawQueries = Callable[[int], Array]
# This function is given each batch's slice of the queries, and their neighbours or counts.
type Consumer = Callable[[slice, Any], None]


class Batching(NamedTuple):
    """How a call's queries are split."""

    size: int  # A batch has at most this many queries.
    threads: int  # This many batches are searched side by side.


class Index(ABC):
    """Fitted references in one process. A call takes three steps: restrict, prepare and search."""

    device: Device  # Batches of queries, and their neighbours, are here.
    devices: Devices  # The rows are on these, of which `device` is the first.
    metric: Metric
    count: int  # This is the number of rows.
    width: int  # The user's rows have this many columns.

    @abstractmethod
    def restrict(self, queries: Any, params: SearchParams, keep: bool = True) -> Index:
        """Return an index for one call, with the mask and the row keys of `params` applied.

        It may copy the rows that pass. With `keep`, later calls with that mask use the same copy.
        """

    @abstractmethod
    def prepare(self, draw: DrawQueries, params: SearchParams, query_bytes: int) -> Batching:
        """Plan a call and size its batches. The caller needs `query_bytes` for each query."""

    @abstractmethod
    def search(self, queries: Array, params: SearchParams) -> Neighbors:
        """Return the neighbours of one loaded batch of queries, ordered by (distance, index).

        They have shape (queries, any width), and are padded with ABSENT at infinity. A search for k
        may return rows beyond the radius, and any search may return excluded rows.
        """

    def count_within(self, queries: Array, params: SearchParams) -> Array:
        """Return how many rows are within the radius of each query of one loaded batch."""
        return count_neighbors(self.search(queries, params))

    @abstractmethod
    def explain(self, draw: DrawQueries, params: SearchParams) -> str:
        """Describe the route that a call would take, and change nothing."""

    @abstractmethod
    def check_queries(self, queries: Any, check_flags: FlagCheck = all_true) -> None:
        """Refuse a block of the user's queries if its values cannot be searched."""

    @abstractmethod
    def convert_queries(self, queries: Any, are_stored_rows: bool) -> Any:
        """Return a block of the user's queries, or of the stored rows, in the searched layout."""

    @abstractmethod
    def stored_arrays(self) -> list[Any]:
        """Return the rows as they are stored, in one array or in several successive ones."""

    @abstractmethod
    def rows(self) -> Any:
        """Return all the rows in one array, unpacked. Sparse input may come back dense."""

    @abstractmethod
    def moved(self, devices: Devices) -> Index:
        """Return the same references on `devices`, stored to suit the current working memory."""

    def load_queries(self, queries: Any, are_stored_rows: bool, prefetch: bool = False) -> Any:
        """Check a block of queries, convert it, and bring it to the index's device.

        With `prefetch`, the copy may overlap other work on the device.
        """
        is_on_host = isinstance(queries, np.ndarray) or is_sparse(queries)
        if not is_on_host:
            queries = self.device.put(queries)
        if not are_stored_rows:
            self.check_queries(queries, all_true if is_on_host else assume_all_true)
        queries = self.convert_queries(queries, are_stored_rows)
        if not isinstance(queries, np.ndarray) or self.device.is_host:
            return queries
        return self.device.upload(queries) if prefetch else self.device.put(queries)


class Batch(NamedTuple):
    """Some successive queries of a call."""

    array: Any  # This array holds them, among others.
    first: int  # The array's first row is this query of the call.
    rows: slice  # They are these queries of the call.

    def values(self) -> Any:
        """Return the batch's queries, which may be a view."""
        if self.rows.stop - self.rows.start == self.array.shape[0]:
            return self.array
        return self.array[self.rows.start - self.first : self.rows.stop - self.first, :]


class Progress:
    """A bar on a terminal or in a notebook, which appears once a call has proved to be long."""

    def __init__(self, total: int, enabled: bool) -> None:
        self.enabled = enabled and is_watched()
        self.total = total
        self.done = 0
        self.started = time.monotonic()
        self.lock = threading.Lock()
        self.bar: Any = None

    def advance(self, count: int) -> None:
        """Record that `count` more queries are answered."""
        if not self.enabled:
            return
        with self.lock:
            self.done += count
            if self.bar is not None:
                self.bar.update(count)
            elif time.monotonic() - self.started >= PROGRESS_DELAY and self.done < self.total:
                self.bar = tqdm(
                    total=self.total, initial=self.done, unit=" queries", unit_scale=True
                )

    def close(self) -> None:
        """Finish the bar, if one was shown."""
        with self.lock:
            self.enabled = False
            if self.bar is not None:
                self.bar.close()


def _start_call(
    index: Index, queries: Any, params: SearchParams, keep: bool = True
) -> tuple[Index, SearchParams, list[Any], DrawQueries]:
    """Return a call's restricted index, full parameters, arrays of queries, and their sampler."""
    are_stored_rows = queries is None
    arrays = index.stored_arrays() if are_stored_rows else [queries]
    count = index.count if are_stored_rows else queries.shape[0]
    if params.total_queries != count:
        params = params._replace(total_queries=count)
    if are_stored_rows:
        params = params.with_one_more()
    if params.excluded is not None:
        params = with_spare_neighbours(params)
    restricted = index.restrict(queries, params, keep)

    def draw(most: int) -> Array:
        return restricted.load_queries(sample_of_rows(arrays[0], most), are_stored_rows)

    return restricted, params, arrays, draw


def explain_search(index: Index, queries: Any, params: SearchParams) -> str:
    """Describe the route that `search_in_batches` would take with these arguments."""
    index, params, _, draw = _start_call(index, queries, params, keep=False)
    return index.explain(draw, params)


def search_in_batches(
    index: Index, queries: Any, params: SearchParams, consume: Consumer, query_bytes: int = 0
) -> None:
    """Search any number of queries in bounded memory, and pass each batch's result to `consume`.

    With `queries=None`, each row of the index is a query, and is left out of its own neighbours.
    `consume` may use `query_bytes` for each query, and may be called from several threads.
    """
    device = index.device
    k = params.k
    are_stored_rows = queries is None
    if not (index.count if are_stored_rows else queries.shape[0]):
        nothing = all_padding(device, 0, k or 1)
        consume(slice(0, 0), count_neighbors(nothing) if params.only_counts else nothing)
        return
    index, params, arrays, draw = _start_call(index, queries, params)
    if index.metric.layout != "dense" or is_sparse(arrays[0]):
        query_bytes += CONVERSION_BYTES * stored_width(arrays[0])
    size, threads = index.prepare(draw, params, query_bytes)
    progress = None

    def search(batch: Batch, loaded: Any = None) -> None:
        waiting = [batch]  # A batch whose neighbours do not fit is replaced by its halves.
        while waiting:
            rows = (batch := waiting.pop()).rows
            if loaded is None:
                loaded = index.load_queries(batch.values(), are_stored_rows)
            try:
                found = _search_batch(index, loaded, params.for_queries(device, rows))
            except BatchTooLargeError:
                middle = (rows.start + rows.stop + 1) // 2
                halves = slice(middle, rows.stop), slice(rows.start, middle)
                waiting += [batch._replace(rows=half) for half in halves]
                continue
            finally:
                loaded = None
            if are_stored_rows and params.only_counts:
                found = found - 1
            elif are_stored_rows:
                found = without_self(device, found, device.arange(rows.start, rows.stop), k)
            try:
                consume(rows, found)
            except QueryError as error:
                error.row += rows.start
                raise
            found = None
            if progress is not None:
                progress.advance(rows.stop - rows.start)

    run = _deferring_checks(search) if device.is_cuda and k is not None else search
    if len(arrays) == 1 and params.total_queries <= size:
        run(Batch(arrays[0], 0, slice(0, params.total_queries)), None)
        return
    batches = _split_into_batches(arrays, size)
    progress = Progress(params.total_queries, params.settings.progress)
    try:
        if threads > 1:
            parallel_map(search, batches)
        elif device.is_host or not isinstance(arrays[0], np.ndarray):
            for batch in batches:
                run(batch, None)
        else:  # The next batch is copied from the host while the device works on this one.
            for batch, loaded in prefetched(
                lambda batch: index.load_queries(batch.values(), are_stored_rows, prefetch=True),
                batches,
            ):
                run(batch, loaded)
                device.wait()
    finally:
        progress.close()


def _search_batch(index: Index, queries: Array, params: SearchParams) -> Any:
    """Return one loaded batch's counts or neighbours. A search for k gives k columns."""
    if params.only_counts:
        return index.count_within(queries, params)
    if params.excluded is None:
        found = index.search(queries, params)
    else:
        found = search_excluding(index.device, index.search, queries, params)
    if params.k is None:
        return found
    found = pad_to(index.device, found, params.k - params.spare)
    return cut_at(index.device, found, params.edge) if params.has_radius else found


def _deferring_checks(search: Callable[[Batch, Any], None]) -> Callable[[Batch, Any], None]:
    """Wrap the search of a batch in `deferred_checks`, until a deferred check has once failed."""
    has_failed = False

    def run(batch: Batch, loaded: Any) -> None:
        nonlocal has_failed
        if not has_failed:
            try:
                with deferred_checks():
                    search(batch, loaded)
            except DeferredCheckFailed:
                has_failed = True
        if has_failed:
            search(batch, loaded)

    return run


def _split_into_batches(arrays: list[Any], size: int) -> list[Batch]:
    """Split the arrays into batches of `size`, or fewer where sparse rows are unusually long."""
    batches = []
    first = 0
    for array in arrays:
        count = array.shape[0]
        edges = {*range(0, count, size), count}
        if is_sparse(array):
            most_entries = 2 * size * stored_width(array)
            for rows in split(count, size):
                cuts = np.arange(array.indptr[rows.start], array.indptr[rows.stop], most_entries)
                edges.update(np.searchsorted(array.indptr, cuts[1:]).tolist())
        for start, stop in itertools.pairwise(sorted(edges)):
            batches.append(Batch(array, first, slice(first + start, first + stop)))
        first += count
    return batches
