"""Dask: lazy queries, and references that stay on the workers.

Everything on a worker has a recipe in the task graph, so Dask can rebuild it if the worker dies.
"""

from __future__ import annotations

import functools
import uuid
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import dask
import dask.array
import numpy as np

from ..core.metrics import Metric
from ..core.selection import Neighbors, merged, renumbered, stacked, without_self
from ..core.validation import as_matrix, check_shape
from ..devices.boundary import Boundary
from ..devices.origins import Origin
from ..devices.places import HOST, Array, place_of, work_place
from .batches import Ragged, Schedule, Searcher, flattened
from .references import References
from .request import Settings, Want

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
        return self.count * self.width * 8


def _fit_shard(block: Array, metric: Metric, device: Any, settings: Settings) -> References:
    values, home = as_matrix(block, "X")
    place = work_place(device, home.place)
    with settings.boundary(place, home.place):
        return _Shard.fit(values, metric, place, settings, "X", copy=True)


class Shards(Searcher):
    """One References for each chunk of a Dask array. Searching them goes through the task graph."""

    is_sharded = True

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

    def schedule(self, queries: Any, want: Want, settings: Settings, row_bytes: int) -> Schedule:
        raise TypeError("Sharded references are searched through answer_lazily.")

    def check(self, block: Any) -> None:
        """Each worker checks the queries that it is given."""


def _values_like(shard: References, meta: Array) -> Array:
    with Boundary(shard.place, place_of(meta)):
        return place_of(meta).put(shard.values)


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
    queries, origin = as_matrix(block, "X", may_be_empty=True)
    asked = want if want.k is None else Want(min(want.k, shard.count))
    batches: dict[int, Neighbors] = {}
    with settings.boundary(shard.place, origin.place):
        shard.run(queries, asked, settings, lambda rows, found: batches.update({rows.start: found}))
        distances, ids = stacked(shard.place, [batches[start] for start in sorted(batches)])
        return Neighbors(
            origin.place.put(distances), origin.place.put(renumbered(shard.place, ids, offset))
        )


def _merge(*parts: Neighbors, want: Want, own: int | None) -> Neighbors:
    """`own` is the row number of the first query, where the queries are the references."""
    place = place_of(parts[0][0])
    with Boundary(place):
        k = want.k if want.k is None or own is None else want.k + 1
        found = merged(place, [Neighbors(*map(place.put, part)) for part in parts], k)
        if own is None:
            return found
        return without_self(place, found, place.arange(own, own + found.indices.shape[0]), want.k)


def _answer_whole(
    searcher: Searcher,
    targets: Any,
    block: Array,
    want: Want,
    settings: Settings,
    reduce: Callable[..., Any],
) -> list[Array]:
    queries, origin = as_matrix(block, "X", may_be_empty=True)
    with settings.boundary(searcher.place, origin.place):
        reducer = functools.partial(reduce, targets)
        return list(
            map(origin.give, searcher.collect(queries, want, settings, reducer, origin.place))
        )


def _reduced(reduce: Callable[..., Any], targets: Any, found: Neighbors) -> Any:
    with Boundary(place_of(found[0])):
        return reduce(targets, found)


def _blocks(searcher: Searcher, queries: Any) -> tuple[list[Any], list[int], Array]:
    array = searcher.values if queries is None else queries
    if not isinstance(array, dask.array.Array):
        array = dask.array.from_array(array, chunks=(TASK_QUERIES, -1), name=False, asarray=False)
    return (*_row_blocks(array), array._meta)


def _neighbours(
    searcher: Searcher,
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
    asked = Want(want.k + 1) if own and want.k is not None else want
    search = dask.delayed(functools.partial(_search_shard, want=asked, settings=settings))
    merge = dask.delayed(functools.partial(_merge, want=want))
    return [
        merge(
            # Not as a list: Dask would drop the futures in it, which keep the shards alive.
            *(search(shard, block, offset) for shard, offset in zip(shards, offsets, strict=True)),
            own=start if own else None,
        )
        for block, start in zip(blocks, np.cumsum([0, *sizes[:-1]]).tolist(), strict=True)
    ]


def answer_lazily(
    searcher: Searcher, targets: Any, queries: Any, origin: Origin, want: Want, settings: Settings,
    reduce: Callable[..., Any],
) -> list[Any]:  # fmt: skip
    """Like Searcher.collect. The results are Dask arrays, unless the queries are ordinary ones."""
    blocks, sizes, meta = _blocks(searcher, queries)
    origin.place.wait()  # Dask's threads have streams of their own
    if searcher.is_sharded:
        found = _neighbours(searcher, blocks, sizes, queries is None, want, settings)
        handle, task = _on_workers(targets), dask.delayed(functools.partial(_reduced, reduce))
        answers = [task(handle, neighbours) for neighbours in found]
    else:
        task = dask.delayed(
            functools.partial(_answer_whole, want=want, settings=settings, reduce=reduce)
        )
        handles = _on_workers(searcher), _on_workers(targets)
        answers = [task(*handles, block) for block in blocks]

    place, shape = place_of(meta), (0, want.k or 1)
    with Boundary(place):
        empties = reduce(targets, Neighbors(place.empty(shape), place.empty(shape, place.xp.int64)))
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
    return flattened(HOST, Neighbors(*map(HOST.put, found)), HOST)


def gather_within(searcher: Searcher, queries: Any, want: Want, settings: Settings) -> Ragged:
    """Neighbours within a radius, computed now: their number, and so their shape, is unknown."""
    blocks, sizes, _ = _blocks(searcher, queries)
    found = _neighbours(searcher, blocks, sizes, queries is None, want, settings)
    pieces = dask.compute(*map(dask.delayed(_flat_on_host), found))
    return Ragged(*map(np.concatenate, zip(*pieces, strict=True)))
