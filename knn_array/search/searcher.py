"""Run a search over any number of queries in bounded memory, and gather the results."""

import contextlib
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.metrics import Metric
from ..core.selection import ABSENT, Neighbors, nobody, padded, without_self
from ..core.validation import require_room
from ..core.votes import QueryError
from ..devices.hoping import MistakenError, Test, assumed, holds, hoping
from ..devices.places import HOST, Array, Place, is_sparse, place_of
from ..devices.threads import ahead, parallel_map, spans
from .forms import stored_width
from .parts import joined
from .progress import Progress
from .ragged import Ragged, flattened
from .request import Settings, TooWideError, Want
from .room import RadiusWatch

type Reduce = Callable[[Any], tuple[Array, ...]]
type Sink = Callable[[slice, Neighbors], None]
SMALLER = "pass fewer queries at a time, or ask for less for each"


class Schedule(NamedTuple):
    size: int  # queries in a batch
    threaded: bool  # whether batches run side by side
    search: Callable[[Array, Want], Any]


class Searcher(ABC):
    """Fitted references. Where `queries` is None, they are their own queries, less themselves."""

    place: Place
    metric: Metric
    count: int
    width: int

    @property
    @abstractmethod
    def values(self) -> Any:
        """The references as they were fitted."""

    @property
    def own_queries(self) -> Any:
        return self.values

    @abstractmethod
    def moved(self, place: Place) -> Searcher: ...

    @abstractmethod
    def explain(self, queries: Any, want: Want, settings: Settings) -> str: ...

    @abstractmethod
    def schedule(
        self, queries: Any, want: Want, settings: Settings, row_bytes: int
    ) -> Schedule: ...

    @abstractmethod
    def check(self, block: Any, test: Test = holds) -> None:
        """Refuse queries whose values cannot be searched."""

    def load(self, queries: Any, rows: slice) -> Any:
        """Check a block of queries, and bring it to the working device."""
        block = queries[rows, :]
        if is_sparse(block):
            self.check(block)
            return block
        if isinstance(block, np.ndarray):
            self.check(block)
            return self.place.put(block)
        block = self.place.put(block)
        self.check(block, assumed)
        return block

    def _streamed(self, queries: Array, batches: list[slice]) -> Iterator[tuple[slice, Array]]:
        """Batches from the host, of which the next is copied while the device works on this one."""

        def load(rows: slice) -> Array:
            self.check(queries[rows])
            return self.place.upload(queries[rows])

        for batch in ahead(load, batches):
            yield batch
            self.place.wait()

    def run(
        self, queries: Any, want: Want, settings: Settings, sink: Sink, row_bytes: int = 0
    ) -> None:
        """Pass each batch's neighbours to `sink`, which may use `row_bytes` for each query."""
        place, own = self.place, queries is None
        queries = self.own_queries if own else queries
        count, hopeful = queries.shape[0], place.is_cuda and want.k is not None
        asked = want.with_self() if own else want
        if not count:
            sink(slice(0, 0), nobody(place, 0, want.k or 1))
            return

        def answer(batch: slice, loaded: Any) -> None:
            waiting = [(batch, loaded)]
            while waiting:
                rows, block = waiting.pop()
                try:
                    found = schedule.search(block, asked.of(place, rows))
                except TooWideError:
                    for half in spans(block.shape[0], (block.shape[0] + 1) // 2)[::-1]:
                        waiting.append(
                            (slice(rows.start + half.start, rows.start + half.stop), block[half, :])
                        )
                    continue
                deliver(rows, found if asked.k is None else padded(place, found, asked.k))
                del found

        def deliver(rows: slice, found: Any) -> None:
            if own:
                found = without_self(place, found, place.arange(rows.start, rows.stop), want.k)
            try:
                sink(rows, found)
            except QueryError as error:
                error.row += rows.start
                raise

        def attempt(rows: slice, block: Any = None) -> None:
            nonlocal hopeful
            if hopeful:
                with contextlib.suppress(MistakenError):
                    with hoping():
                        answer(rows, self.load(queries, rows) if block is None else block)
                    return
                hopeful = False
            answer(rows, self.load(queries, rows) if block is None else block)

        def step(rows: slice, block: Any = None) -> None:
            attempt(rows, block)
            progress.advance(rows.stop - rows.start)

        schedule = self.schedule(queries, asked, settings, row_bytes)
        if count <= schedule.size:
            attempt(slice(0, count))
            return
        batches, progress = _batches(queries, schedule.size), Progress(count, settings.progress)
        try:
            if schedule.threaded:
                parallel_map(step, batches)
            elif place.is_host or not isinstance(queries, np.ndarray):
                for rows in batches:
                    step(rows)
            else:
                for rows, block in self._streamed(queries, batches):
                    step(rows, block)
        finally:
            progress.close()

    def collect(
        self,
        queries: Any,
        want: Want,
        settings: Settings,
        reduce: Reduce,
        source: Place,
        row_bytes: int = 0,
    ) -> list[Array]:
        """Arrays with a row for each query, as `reduce` makes them for a batch.

        They are on the host if the queries' `source` is, and otherwise on the working device.
        """
        target = HOST if source.is_host else self.place
        count = self.count if queries is None else queries.shape[0]
        outputs: list[Array] = []
        lock = threading.Lock()

        def sink(rows: slice, found: Neighbors) -> None:
            results = [_moved(result, target) for result in reduce(found)]
            if rows.stop - rows.start == count:
                outputs[:] = [place_of(result).compact(result) for result in results]
                return
            with lock:
                if not outputs:
                    size = (
                        sum(getattr(r, "nbytes", 8 * r.size) for r in results)
                        * count
                        / (rows.stop - rows.start)
                    )
                    require_room(target, size, f"The results for {count:,} queries", SMALLER)
                    outputs.extend([_empty_like(result, count) for result in results])
            for output, result in zip(outputs, results, strict=True):
                output[rows, ...] = result

        self.run(queries, want, settings, sink, row_bytes)
        return outputs

    def collect_ragged(
        self, queries: Any, want: Want, settings: Settings, source: Place
    ) -> list[Ragged]:
        """In the order of the queries, a piece for each batch."""
        target = HOST if source.is_host else self.place
        pieces: dict[int, Ragged] = {}
        asking = self.own_queries if queries is None else queries

        def found_for(positions: Array) -> int:
            block = joined([self.load(asking, slice(i, i + 1)) for i in positions.tolist()])
            sizes: list[int] = []
            self.run(
                block,
                want.of(HOST, positions),
                settings,
                lambda _, f: sizes.append(int(self.place.xp.count_nonzero(f.indices != ABSENT))),
            )
            return sum(sizes)

        watch = RadiusWatch(target, asking.shape[0], want, found_for)

        def sink(rows: slice, found: Neighbors) -> None:
            pieces[rows.start] = piece = flattened(found, target)
            watch.note(rows.stop - rows.start, piece.indices.shape[0])

        self.run(queries, want, settings, sink)
        return [pieces[start] for start in sorted(pieces)]


def _batches(queries: Any, size: int) -> list[slice]:
    """Split the queries into batches of `size`, or fewer where sparse rows are unusually long."""
    batches = spans(queries.shape[0], size)
    if not is_sparse(queries):
        return batches
    most_entries, ends = 2 * size * stored_width(queries), [queries.shape[0]]
    for batch in batches:
        entries = np.arange(queries.indptr[batch.start], queries.indptr[batch.stop], most_entries)
        ends += [batch.start, *np.searchsorted(queries.indptr, entries[1:]).tolist()]
    return list(itertools.starmap(slice, itertools.pairwise(sorted(set(ends)))))


def _moved(result: Array, target: Place) -> Array:
    if isinstance(result, np.ndarray) and (target is HOST or result.dtype.kind not in "biuf"):
        return result
    return target.put(result)


def _empty_like(result: Array, count: int) -> Array:
    return place_of(result).empty((count, *result.shape[1:]), result.dtype)
