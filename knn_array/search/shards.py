"""Dask: lazy queries, and references that stay on the workers.

Everything on a worker has a recipe in the task graph, so Dask can rebuild it if the worker dies.
"""

import functools
import itertools
import uuid
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import dask
import dask.array
import numpy as np

from ..core.inputs import as_matrix, check_shape
from ..core.metrics import Metric
from ..core.selection import (
    Neighbors,
    merged,
    nobody,
    padded,
    renumbered,
    split_and_merge,
    stacked,
    without_self,
)
from ..core.votes import QueryError
from ..devices.boundary import Boundary
from ..devices.origins import Origin
from ..devices.places import HOST, Array, is_sparse, place_of, work_place
from ..devices.threads import spans
from .ragged import Ragged, end_to_end, flattened
from .references import References
from .request import Settings, Want
from .room import NEIGHBOUR_BYTES, RadiusWatch
from .searcher import Searcher

# Queries in a task, where they do not come in Dask chunks.
TASK_QUERIES = 8192
_sent: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def _row_blocks(array: Any) -> tuple[list[Any], list[int]]:
    """A delayed block for each chunk of whole rows, and the rows in each."""
    if np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    array = array.rechunk({1: -1})
    return list(array.to_delayed().ravel()), list(array.chunks[0])


class _Shard(References):
    def __sizeof__(self) -> int:
        """Tells Dask to bring tasks to a shard. A whole model says nothing, so it is copied."""
        return sum(
            int(a.nbytes)
            for p in self.parts
            for a in (
                (p.values.data, p.values.indices, p.values.indptr)
                if is_sparse(p.values)
                else [p.values]
            )
        )


def _fit_shard(block: Array, metric: Metric, device: Any, settings: Settings) -> References:
    values, home = as_matrix(block, "X", metric.name, packed=metric.packed)
    place = work_place(device, home.place)
    with settings.boundary(place, home.place):
        return _Shard.fit(values, metric, place, settings, "X", copy=True)


class Shards:
    """One References for each chunk of a Dask array. Searching them goes through the task graph."""

    def __init__(self, array: Any, metric: Metric, device: Any, settings: Settings) -> None:
        if metric.name == "precomputed":
            raise TypeError("Precomputed distances cannot be a Dask array; pass X.compute().")
        blocks, sizes = _row_blocks(array)
        self.metric, self.place, self.count, self.width = metric, HOST, sum(sizes), array.shape[1]
        check_shape((self.count, self.width), "X")
        self.sizes, self.meta = [size for size in sizes if size], array._meta
        fit = dask.delayed(
            functools.partial(_fit_shard, metric=metric, device=device, settings=settings)
        )
        self.shards = dask.persist(
            *(fit(block) for block, size in zip(blocks, sizes, strict=True) if size)
        )
        dask.compute(*(shard.count for shard in self.shards))  # bad values are refused now

    @property
    def values(self) -> Any:
        blocks = (
            dask.array.from_delayed(
                dask.delayed(_values_like)(shard, self.meta), (size, self.width), meta=self.meta
            )
            for shard, size in zip(self.shards, self.sizes, strict=True)
        )
        return dask.array.concatenate(list(blocks))


def _values_like(shard: References, meta: Array) -> Array:
    with Boundary(shard.place, place_of(meta)):
        values = shard.values
        if is_sparse(meta):
            return type(meta)(HOST.put(values))
        return place_of(meta).put(values.toarray() if is_sparse(values) else values)


def _on_workers(value: Any) -> Any:
    """A handle on `value`, which is sent to a cluster once and then to each worker once."""
    if value is None:
        return None
    scheduler = dask.base.get_scheduler()
    client = getattr(scheduler, "__self__", None)
    if client is None:
        return dask.delayed(value, name=f"model-{uuid.uuid4().hex}", traverse=False)
    if _sent.get(value, (None,))[0] != client.id:
        with warnings.catch_warnings():  # the advice is to scatter, which a dead worker would undo
            warnings.filterwarnings("ignore", "Sending large graph")
            _sent[value] = client.id, client.submit(_same, value, pure=False)
    return dask.delayed(_sent[value][1])


def _same(value: Any) -> Any:
    return value


def _search_shard(
    shard: Searcher, block: Array, offset: int, want: Want, settings: Settings
) -> Neighbors:
    queries, origin = as_matrix(
        block, "X", shard.metric.name, packed=shard.metric.packed, may_be_empty=True
    )
    asked = want.for_rows(slice(offset, offset + shard.count))
    batches: dict[int, Neighbors] = {}
    with settings.boundary(shard.place, origin.place):
        shard.run(
            queries,
            asked.at_most(shard.count),
            settings,
            lambda rows, found: batches.update({rows.start: found}),
        )
        distances, ids = stacked(shard.place, [batches[start] for start in sorted(batches)])
        return Neighbors(origin.give(distances), origin.give(renumbered(shard.place, ids, offset)))


def _merge(*parts: Neighbors, k: int | None) -> Neighbors:
    place = place_of(parts[0][0])
    with Boundary(place):
        return merged(place, [Neighbors(*map(place.put, part)) for part in parts], k)


def _left_out(found: Neighbors, first: int, k: int | None) -> Neighbors:
    """`first` is the row number of the first query, where the queries are the references."""
    place = place_of(found[0])
    with Boundary(place):
        return without_self(
            place, Neighbors(*found), place.arange(first, first + found[0].shape[0]), k
        )


def _answer_whole(
    searcher: Searcher,
    targets: Any,
    block: Array,
    want: Want,
    settings: Settings,
    reduce: Callable[..., Any],
) -> list[Array]:
    queries, origin = as_matrix(
        block, "X", searcher.metric.name, packed=searcher.metric.packed, may_be_empty=True
    )
    with settings.boundary(searcher.place, origin.place):
        reducer = functools.partial(reduce, targets)
        return list(
            map(origin.give, searcher.collect(queries, want, settings, reducer, origin.place))
        )


def _numbered(first: int, task: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """An error names its query among all, not within the chunk."""
    try:
        return task(*arguments, **options)
    except QueryError as error:
        error.row += first
        raise


def _reduced(reduce: Callable[..., Any], k: int | None, targets: Any, found: Neighbors) -> Any:
    with Boundary(place := place_of(found[0])):
        return reduce(targets, padded(place, Neighbors(*found), k or 1))


def _blocks(searcher: Searcher | Shards, queries: Any) -> tuple[list[Any], list[int], Array]:
    array = searcher.values if queries is None else queries
    if is_sparse(array):  # Dask's own slicing wants SciPy's matrices
        runs = spans(array.shape[0], TASK_QUERIES) or [slice(0, 0)]
        return (
            [dask.delayed(array[rows], traverse=False) for rows in runs],
            [r.stop - r.start for r in runs],
            np.empty((0, 0)),
        )
    if not isinstance(array, dask.array.Array):
        array = dask.array.from_array(array, chunks=(TASK_QUERIES, -1), name=False, asarray=False)
    return (*_row_blocks(array), array._meta)


def _neighbours(
    searcher: Searcher | Shards,
    blocks: list[Any],
    sizes: list[int],
    own: bool,
    want: Want,
    settings: Settings,
) -> list[Any]:
    """Delayed neighbours for each block of queries."""
    if isinstance(searcher, Shards):
        shards, offsets = searcher.shards, np.cumsum([0, *searcher.sizes[:-1]]).tolist()
    else:
        shards, offsets = [_on_workers(searcher)], [0]
    asked = want.with_self() if own else want
    merge = dask.delayed(functools.partial(_merge, k=asked.k))

    def answer(block: Any, rows: slice) -> Any:
        search = dask.delayed(
            functools.partial(_search_shard, want=asked.of(HOST, rows), settings=settings)
        )
        # Not as a list: Dask would drop the futures in it, which keep the shards alive.
        found = split_and_merge(
            lambda it: search(it[0], block, it[1]),
            list(zip(shards, offsets, strict=True)),
            lambda parts: merge(*parts),
            map,
        )
        return dask.delayed(_left_out)(found, rows.start, want.k) if own else found

    return list(map(answer, blocks, _runs(sizes)))


def _runs(sizes: list[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def answer_lazily(
    searcher: Searcher | Shards,
    targets: Any,
    queries: Any,
    origin: Origin,
    want: Want,
    settings: Settings,
    reduce: Callable[..., Any],
) -> list[Any]:
    """Like Searcher.collect. The results are Dask arrays, unless the queries are ordinary ones."""
    blocks, sizes, meta = _blocks(searcher, queries)
    origin.place.wait()  # Dask's threads have streams of their own
    if isinstance(searcher, Shards):
        found = _neighbours(searcher, blocks, sizes, queries is None, want, settings)
        handle, reducer = _on_workers(targets), functools.partial(_reduced, reduce, want.k)
        answers = [
            dask.delayed(functools.partial(_numbered, rows.start, reducer))(handle, neighbours)
            for neighbours, rows in zip(found, _runs(sizes), strict=True)
        ]
    else:
        handles = _on_workers(searcher), _on_workers(targets)
        whole = functools.partial(_answer_whole, settings=settings, reduce=reduce)
        answers = [
            dask.delayed(functools.partial(_numbered, rows.start, whole, want=want.of(HOST, rows)))(
                *handles, block
            )
            for block, rows in zip(blocks, _runs(sizes), strict=True)
        ]

    with Boundary(place := place_of(meta)):
        empties = reduce(targets, nobody(place, 0, want.k or 1))
    results = [
        dask.array.concatenate(
            [
                dask.array.from_delayed(answer[i], (size, *empty.shape[1:]), meta=empty)
                for answer, size in zip(answers, sizes, strict=True)
            ]
        )
        for i, empty in enumerate(empties)
    ]
    if queries is None or isinstance(queries, dask.array.Array):
        return results
    with Boundary(origin.place):
        return [origin.give(result) for result in dask.compute(*results)]


def _flat_on_host(found: Neighbors) -> Ragged:
    return flattened(Neighbors(*map(HOST.put, found)), HOST)


def gather_within(
    searcher: Searcher | Shards, queries: Any, want: Want, settings: Settings
) -> Ragged:
    """Neighbours within a radius, computed now: their number, and so their shape, is unknown."""

    def gather(queries: Any, want: Want) -> Ragged:
        blocks, sizes, _ = _blocks(searcher, queries)
        found = _neighbours(searcher, blocks, sizes, queries is None, want, settings)
        pieces = dask.compute(*map(dask.delayed(_flat_on_host), found))
        return end_to_end(pieces)

    asking = searcher.values if queries is None else queries
    if asking.shape[0] * searcher.count * NEIGHBOUR_BYTES > HOST.room():
        watch = RadiusWatch(
            HOST,
            asking.shape[0],
            want,
            lambda at: len(gather(asking[at], want.of(HOST, at)).indices),
        )
        watch.sample()
    return gather(queries, want)
