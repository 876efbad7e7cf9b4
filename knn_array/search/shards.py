"""Search on Dask: lazy queries, and references that stay on the workers.

Everything on a worker has a recipe in the task graph, so Dask can rebuild it if the worker dies.
"""

import functools
import itertools
import uuid
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array
import numpy as np
from dask.delayed import Delayed

from ..core.inputs import as_matrix, check_shape
from ..core.metrics import Metric
from ..core.selection import Neighbors, all_padding, merge_neighbors, pad_to, renumber, without_self
from ..core.votes import QueryError
from ..devices.choosing import working_devices
from ..devices.context import Settings, call_context
from ..devices.device import HOST, Array, device_of, is_sparse
from ..devices.origins import Origin
from ..devices.threads import split
from .index import Index, search_in_batches
from .layouts import concatenate_rows
from .params import SearchParams
from .results import (
    NEIGHBOUR_BYTES,
    MemoryGuard,
    Ragged,
    ResultArrays,
    all_neighbors,
    concatenate_ragged,
    to_ragged,
)
from .segments import Segments

# A task has this many queries, where they do not come in Dask chunks.
TASK_QUERIES = 8192
# Each object that has been sent to a cluster has its client's id and its future here.
_SENT: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()

# This function turns a model's targets and a batch's neighbours into arrays with a row per query.
type Reducer = Callable[[Any, Neighbors], Sequence[Array]]


class _Shard(Segments):
    """The index of one chunk, on a worker."""

    def __sizeof__(self) -> int:
        """Report the rows' size, so that Dask brings tasks to the shard and does not copy it."""
        return sum(
            int(
                it.data.nbytes + it.indices.nbytes + it.indptr.nbytes
                if is_sparse(it)
                else it.nbytes
            )
            for it in self.stored_arrays()
        )


class Shards:
    """One index for each chunk of a Dask array. `device` is the user's option, for the workers."""

    def __init__(self, array: Any, metric: Metric, device: Any, settings: Settings) -> None:
        if metric.name == "precomputed":
            raise TypeError("Precomputed distances cannot be a Dask array; pass X.compute().")
        blocks, sizes = _row_blocks(array)
        self.metric = metric
        self.device = HOST
        self.devices = (HOST,)
        self.count = sum(sizes)
        self.width = array.shape[1]
        check_shape((self.count, self.width), "X")
        self.sizes = [size for size in sizes if size]
        self.meta = array._meta
        fit = functools.partial(_fit_shard, metric=metric, device=device, settings=settings)
        filled = (block for block, size in zip(blocks, sizes, strict=True) if size)
        self.shards = dask.persist(*map(dask.delayed(fit), filled))
        dask.compute(*(shard.count for shard in self.shards))  # This refuses bad values now.

    def search(self, queries: Delayed, params: SearchParams) -> Delayed:
        """Return the delayed neighbours of one delayed block of queries, merged over the shards."""
        search = dask.delayed(functools.partial(_search_shard, params=params))
        found = [
            search(shard, queries, rows.start)
            for shard, rows in zip(self.shards, _slices_of(self.sizes), strict=True)
        ]
        # In a list, Dask would drop the futures that keep the shards alive.
        return dask.delayed(functools.partial(_merge_shards, k=params.k))(*found)

    def rows(self) -> Any:
        """Return all the rows as a lazy Dask array."""
        blocks = [
            dask.array.from_delayed(
                dask.delayed(_rows_like)(shard, self.meta), (size, self.width), meta=self.meta
            )
            for shard, size in zip(self.shards, self.sizes, strict=True)
        ]
        return dask.array.concatenate(blocks)


def reduce_lazily(
    index: Index | Shards,
    targets: Any,
    queries: Any,
    origin: Origin,
    params: SearchParams,
    reduce: Reducer,
) -> list[Any]:
    """Search on Dask, and return the arrays that `reduce` makes from `targets` and the neighbours.

    They are lazy Dask arrays, unless the queries are an ordinary array, from `origin`. With
    `queries=None`, each fitted row is a query and is left out of its own neighbours.
    """
    blocks, sizes, meta = _query_blocks(index, queries)
    origin.device.wait()  # Dask's threads have streams of their own.
    sent_targets = _send_once(targets)
    sent_index = None if isinstance(index, Shards) else _send_once(index)
    answers = []
    for block, rows in zip(blocks, _slices_of(sizes), strict=True):
        if isinstance(index, Shards):
            task = functools.partial(_reduce_neighbors, reduce, params.k)
            inputs = [_search_lazily(index, block, rows, params, queries is None)]
        else:
            task = functools.partial(_search_and_reduce, reduce, params.for_queries(HOST, rows))
            inputs = [sent_index, block]
        numbered = functools.partial(_with_query_numbers_from, rows.start, task)
        answers.append(dask.delayed(numbered)(sent_targets, *inputs))

    with call_context(device := device_of(meta)):
        empties = reduce(targets, all_padding(device, 0, params.k or 1))
    if any(map(is_sparse, empties)):  # Their size is unknown, so they are computed now.
        by_result = zip(*dask.compute(*answers), strict=True)
        with call_context(origin.device):
            return [origin.give(concatenate_rows(parts)) for parts in by_result]
    results = []
    for i, empty in enumerate(empties):
        chunks = [
            dask.array.from_delayed(answer[i], (size, *empty.shape[1:]), meta=empty)
            for answer, size in zip(answers, sizes, strict=True)
        ]
        results.append(dask.array.concatenate(chunks))
    if queries is None or isinstance(queries, dask.array.Array):
        return results
    with call_context(origin.device):
        return [origin.give(result) for result in dask.compute(*results)]


def compute_ragged(index: Index | Shards, queries: Any, params: SearchParams) -> Ragged:
    """Run a radius search on Dask now, since its size is unknown, and return it in NumPy."""

    def compute(queries: Any, params: SearchParams) -> Ragged:
        blocks, sizes, _ = _query_blocks(index, queries)
        found = [
            _search_lazily(index, block, rows, params, queries is None)
            for block, rows in zip(blocks, _slices_of(sizes), strict=True)
        ]
        return concatenate_ragged(dask.compute(*map(dask.delayed(_ragged_on_host), found)))

    asking = index.rows() if queries is None else queries

    def count_at(positions: Array) -> int:
        return len(compute(asking[positions], params.for_queries(HOST, positions)).indices)

    if asking.shape[0] * index.count * NEIGHBOUR_BYTES > HOST.available_bytes():
        MemoryGuard(HOST, asking.shape[0], params, count_at).check_sample()
    return compute(queries, params)


def _search_lazily(
    index: Index | Shards, block: Delayed, rows: slice, params: SearchParams, leaves_out_self: bool
) -> Delayed:
    """Return the delayed neighbours of a block, which holds the call's queries `rows`."""
    asked = (params.with_one_more() if leaves_out_self else params).for_queries(HOST, rows)
    if isinstance(index, Shards):
        found = index.search(block, asked)
    else:
        search = dask.delayed(functools.partial(_search_shard, params=asked))
        found = search(_send_once(index), block, 0)
    return dask.delayed(_leave_out_self)(found, rows.start, params.k) if leaves_out_self else found


def _row_blocks(array: Any) -> tuple[list[Delayed], list[int]]:
    """Return a Dask array as delayed blocks of whole rows, and the number of rows in each."""
    array = array.rechunk({1: -1})
    return list(array.to_delayed().ravel()), list(array.chunks[0])


def _query_blocks(index: Index | Shards, queries: Any) -> tuple[list[Delayed], list[int], Array]:
    """Return the queries as delayed blocks, their sizes, and an empty array of the blocks' kind."""
    array = index.rows() if queries is None else queries
    if is_sparse(array):  # Dask cannot slice SciPy's sparse arrays, only its matrices.
        parts = split(array.shape[0], TASK_QUERIES) or [slice(0, 0)]
        blocks = [dask.delayed(array[rows], traverse=False) for rows in parts]
        return blocks, [rows.stop - rows.start for rows in parts], np.empty((0, 0))
    if not isinstance(array, dask.array.Array):
        array = dask.array.from_array(array, chunks=(TASK_QUERIES, -1), name=False, asarray=False)
    return *_row_blocks(array), array._meta


def _slices_of(sizes: list[int]) -> list[slice]:
    """Return successive slices from 0 on, with these lengths."""
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def _send_once(value: Any) -> Any:
    """Return a delayed handle on `value`, which is sent once to a cluster and each worker."""
    if value is None:
        return None
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if client is None:
        return dask.delayed(value, name=f"model-{uuid.uuid4().hex}", traverse=False)
    if _SENT.get(value, (None,))[0] != client.id:
        with warnings.catch_warnings():  # Dask advises scattering, which a dead worker would undo.
            warnings.filterwarnings("ignore", "Sending large graph")
            _SENT[value] = client.id, client.submit(_identity, value, pure=False)
    return dask.delayed(_SENT[value][1])


# The functions below are tasks, which run on the workers.


def _identity(value: Any) -> Any:
    """Return the value, so that a task can hold it on a worker."""
    return value


def _fit_shard(block: Any, metric: Metric, device: Any, settings: Settings) -> Segments:
    """Check one chunk of the references, and make an index of a copy of it."""
    values, origin = as_matrix(block, "X", metric.name, packed=metric.packed)
    working = working_devices(device, origin.device)
    with call_context(working[0], origin.device, settings):
        return _Shard.fit(values, metric, working, "X", copy=True)


def _rows_like(shard: Segments, meta: Any) -> Any:
    """Return a shard's rows as the same kind of array as `meta`."""
    with call_context(shard.device, device_of(meta)):
        values = shard.rows()
        if is_sparse(meta):
            return type(meta)(HOST.put(values))
        return device_of(meta).put(values.toarray() if is_sparse(values) else values)


def _read_queries(index: Index, block: Any) -> tuple[Any, Origin]:
    """Return a chunk of the user's queries as a matrix, and the kind of array that it came as."""
    return as_matrix(block, "X", index.metric.name, packed=index.metric.packed, may_be_empty=True)


def _search_shard(shard: Index, block: Any, first_row: int, params: SearchParams) -> Neighbors:
    """Search a block of queries in one shard, whose rows are numbered from `first_row` on."""
    queries, origin = _read_queries(shard, block)
    params = params.for_rows(slice(first_row, first_row + shard.count)).at_most(shard.count)
    with call_context(shard.device, origin.device, params.settings):
        distances, ids = all_neighbors(shard, queries, params)
        ids = renumber(shard.device, ids, first_row)
        return Neighbors(origin.give(distances), origin.give(ids))


def _merge_shards(*parts: Neighbors, k: int | None) -> Neighbors:
    """Merge one block's neighbours in each shard by (distance, index)."""
    device = device_of(parts[0][0])
    with call_context(device):
        return merge_neighbors(device, [Neighbors(*map(device.put, part)) for part in parts], k)


def _leave_out_self(found: Neighbors, first_row: int, k: int | None) -> Neighbors:
    """Drop each query's own row, where the queries are the fitted rows from `first_row` on."""
    device = device_of(found[0])
    with call_context(device):
        own = device.arange(first_row, first_row + found[0].shape[0])
        return without_self(device, Neighbors(*found), own, k)


def _reduce_neighbors(reduce: Reducer, k: int | None, targets: Any, found: Neighbors) -> Any:
    """Pad one block's merged neighbours to k, and pass them to `reduce`."""
    with call_context(device := device_of(found[0])):
        return reduce(targets, pad_to(device, Neighbors(*found), k or 1))


def _search_and_reduce(
    reduce: Reducer, params: SearchParams, targets: Any, index: Index, block: Any
) -> list[Array]:
    """Search a block of queries in a whole index, and pass each batch's neighbours to `reduce`."""
    queries, origin = _read_queries(index, block)
    with call_context(index.device, origin.device, params.settings):
        device = HOST if origin.device.is_host else index.device
        results = ResultArrays(functools.partial(reduce, targets), queries.shape[0], device)
        search_in_batches(index, queries, params, results)
        return list(map(origin.give, results.finished()))


def _with_query_numbers_from(first: int, task: Callable[..., Any], *arguments: Any) -> Any:
    """Run a block's task. An error then numbers its query within the call, from `first` on."""
    try:
        return task(*arguments)
    except QueryError as error:
        error.row += first
        raise


def _ragged_on_host(found: Neighbors) -> Ragged:
    """Bring padded neighbours to the host, and drop their padding."""
    return to_ragged(Neighbors(*map(HOST.put, found)), HOST)
