"""Fitted references: one or more parts, searched one by one and merged by (distance, index)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.filters import Filter, masked
from ..core.growing import appended
from ..core.metrics import Metric
from ..core.rows import scattered
from ..core.selection import Neighbors, merged, nobody, renumbered, split_and_merge, stacked
from ..devices.boundary import Boundary
from ..devices.hoping import Test, holds
from ..devices.places import HOST, Array, Place, is_sparse, nearest_place
from ..devices.threads import CALL, parallel_map, spans
from ..engines import engine_of
from ..planning.explanation import explained
from ..planning.planner import ASSUMED_WITHIN
from .batching import batching
from .forms import converted, form_for, gathered, restored, stored_width
from .index import Index
from .parts import Part, Stack, joined, narrowed, part_of
from .request import ENTRY_BYTES, Settings, Want
from .route import Route, task_of
from .searcher import Schedule, Searcher


class _Piece(NamedTuple):
    kept: Index | None
    load: Callable[[], Index]
    numbers: Array | int
    start: int  # of its part
    filter: Filter | None


class References(Searcher):
    """`given` is the user's metric, and `metric` the same with the form that the parts are in."""

    def __init__(self, parts: Sequence[Part], given: Metric) -> None:
        self.parts, self.given, self.metric, self.place = (
            tuple(parts),
            given,
            parts[0].metric,
            parts[0].place,
        )
        self.count, self.engine = sum(part.count for part in parts), engine_of(self.place)
        self.is_packed = self.metric.form == "bits" and not given.packed  # by us
        self.width = (
            self.metric.bits if self.is_packed else parts[0].values.shape[1] // given.word_bytes
        )

    @classmethod
    def fit(
        cls,
        values: Array,
        metric: Metric,
        place: Place,
        settings: Settings,
        name: str,
        *,
        copy: bool,
    ) -> References:
        if settings.algorithm == "tuned":
            engine_of(place).require_tuned(metric)
        held, place = form_for(values, metric, place)
        check = functools.partial(metric.check, name=name)
        part = part_of(values, held, place, check, copy)
        if part is None:  # not zeros and ones after all
            held, place = form_for(values, metric, place, may_pack=False)
            part = part_of(values, held, place, check, copy)
        assert part is not None
        return cls([part], metric)

    def _refitted(self, place: Place, may_pack: bool) -> References:
        values = self.values
        held, place = form_for(values, self.given, place, may_pack)
        part = part_of(values, held, place, lambda _: None, copy=False)
        return self._refitted(place, False) if part is None else References([part], self.given)

    @functools.cached_property
    def unpacked(self) -> References:
        """For rows that are not all zeros and ones."""
        return self._refitted(self.place, may_pack=False)

    def extended(self, values: Array, *, copy: bool) -> References:
        """These references and then those, in the same form, and dtype if that loses nothing."""

        def join(first: Part, second: Part) -> Part | None:
            if any(part.index is None or part.file is not None for part in (first, second)):
                return None
            return Part(joined([first.values, second.values]), self.metric, self.place)

        self.check_files()
        more = part_of(
            values, self.metric, self.place, functools.partial(self.given.check, name="X"), copy
        )
        if more is None:
            return self.unpacked.extended(values, copy=copy)
        if (narrow := narrowed(more, self.parts[0].values)) is not None:
            more = Part(narrow, self.metric, self.place)
        return References(appended(self.parts, more, join), self.given)

    def moved(self, place: Place) -> References:
        """To that device, or under a new working memory."""
        self.check_files()
        if self.is_packed or any(is_sparse(part.values) for part in self.parts):
            return self._refitted(place, may_pack=True)
        arrays = (
            p.values if isinstance(p.values, np.ndarray) else place.put(p.values)
            for p in self.parts
        )
        return References([Part(values, self.metric, place) for values in arrays], self.given)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only Dask pickles these. Screens are rebuilt, and a GPU means the worker's own."""
        with Boundary(self.place):
            return _arrived, (type(self), HOST.put(self.values), self.given, self.place.is_cuda)

    def check_files(self) -> None:
        for part in self.parts:
            if part.file is not None:
                part.file.check()

    @property
    def values(self) -> Array:
        self.check_files()
        return restored(joined([part.values for part in self.parts]), self.metric)

    @property
    def own_queries(self) -> Any:
        whole = len(self.parts) == 1 and not self.is_packed
        return self.values if whole else Stack([part.values for part in self.parts], self.metric)

    def check(self, block: Array, test: Test = holds) -> None:
        self.given.check(block, "The query array", test)

    def _pieces(self, want: Want, queries: int, keep: bool = True) -> list[_Piece]:
        pieces, start = [], 0
        for whole in self.parts:
            own = want.for_rows(slice(start, start + whole.count))
            part = whole if whole.count else None
            if own.among is not None and part is not None:
                part = whole.among(own.among, queries, keep)
                if part is whole and not own.among.all():
                    own = own._replace(filter=masked(own.filter, own.among))
            for piece in [] if part is None else part.pieces():
                filter = own.filter and own.filter._replace(keys=own.filter.keys[piece.rows])
                index = None if part is None else part.index
                pieces.append(_Piece(index, piece.load, piece.numbers, start, filter))
            start += whole.count
        return pieces

    def _draw(self, queries: Any, count: int) -> Array:
        """Some of the queries, in the form of the references."""
        own = isinstance(queries, Stack)
        queries = queries.arrays[0] if own else queries
        total = queries.shape[0]
        block = gathered(queries, scattered(HOST, count, total)) if total > count else queries
        return self._in_form(
            self.load(restored(block, self.metric) if own else block, slice(0, block.shape[0]))
        )

    def _in_form(self, block: Any) -> Any:
        held = converted(block, self.metric)
        return None if held is None else self.place.put(held)

    def _route(
        self,
        index: Index,
        queries: Any,
        want: Want,
        settings: Settings,
        filter: Filter | None,
    ) -> Route:
        task = task_of(index, queries, want, settings, filter)
        return Route(index, task, functools.partial(self._draw, queries), filter)

    def explain(self, queries: Any, want: Want, settings: Settings) -> str:
        self.check_files()
        lines, pieces = [], self._pieces(want, queries.shape[0], keep=False)
        for piece in pieces:
            if piece.kept is not None:
                task = task_of(piece.kept, queries, want, settings, piece.filter)
                preview = functools.partial(
                    piece.kept.preview, task, functools.partial(self._draw, queries)
                )
                lines.append(explained(self.engine.guarded(preview), self.place.is_host))
        if len(lines) < len(pieces):
            lines.append("in blocks: no index fits, so each block is planned as it is loaded.")
        lines = lines or ["no search: no row may be found."]
        if self.metric.form == "sparse":
            lines[0] += " The rows are sparse, so the search runs on the host."
        elif any(part.is_expanded for part in self.parts):
            lines[0] += " The sparse rows are searched as dense blocks."
        return "\n".join(lines)

    def schedule(self, queries: Any, want: Want, settings: Settings, row_bytes: int) -> Schedule:
        if (
            self.metric.form == "dense"
            and not is_sparse(queries)
            and not isinstance(queries, Stack)
        ):
            return self._schedule(queries, want, settings, row_bytes)
        sparse = is_sparse(queries.arrays[0] if isinstance(queries, Stack) else queries)
        values = stored_width(queries) if is_sparse(queries) else 0 if sparse else self.width
        schedule = self._schedule(queries, want, settings, row_bytes + 16 * values)

        def in_form(block: Any, want: Want) -> Any:
            if (held := self._in_form(block)) is not None:
                return schedule.search(held, want)
            found: dict[int, Neighbors] = {}
            self.unpacked.run(
                block,
                want,
                settings,
                lambda rows, it: found.update({rows.start: it}),
            )
            return stacked(self.place, [found[start] for start in sorted(found)])

        return schedule._replace(search=in_form)

    def _schedule(self, queries: Any, want: Want, settings: Settings, row_bytes: int) -> Schedule:
        self.check_files()
        self.engine.refresh()
        count, memory, first = queries.shape[0], CALL.memory, self.parts[0]
        if len(self.parts) == 1 and want.among is None and first.index and first.count:
            route = self._route(first.index, queries, want, settings, want.filter)
            size, threads = batching([first.index], [route.plan], want, count, memory, row_bytes)
            search = functools.partial(route.search, memory=memory // threads)
            return Schedule(size, threads > 1, search)
        pieces = self._pieces(want, count)
        if not pieces or any(piece.kept is None for piece in pieces):
            row_bytes += 8 * self.width * (self.metric.form != "sparse") + 2 * ENTRY_BYTES * (
                want.k or ASSUMED_WITHIN
            )
            anew = functools.partial(self._search_anew, settings=settings, memory=memory // 4)
            return Schedule(
                max(1, memory // 4 // row_bytes),
                False,
                functools.partial(self._over, pieces, anew),
            )
        routes = {
            p.kept: self._route(p.kept, queries, want, settings, p.filter) for p in pieces if p.kept
        }
        size, threads = batching(
            list(routes), [r.plan for r in routes.values()], want, count, memory, row_bytes
        )

        def planned(piece: _Piece, block: Array, want: Want) -> Neighbors:
            return routes[piece.load()].search(block, want, memory // threads)

        return Schedule(size, threads > 1, functools.partial(self._over, pieces, planned))

    def _over(
        self,
        pieces: list[_Piece],
        search: Callable[[_Piece, Array, Want], Any],
        block: Array,
        want: Want,
    ) -> Any:
        def in_piece(piece: _Piece) -> Any:
            found = search(piece, block, want)
            for numbers in (piece.numbers, piece.start):
                if not isinstance(numbers, int) or numbers:
                    found = found._replace(indices=renumbered(self.place, found.indices, numbers))
            return found

        def merge(answers: Sequence[Neighbors]) -> Neighbors:
            best = merged(self.place, answers, want.k)
            want.check_width(block.shape[0], best.indices.shape[1], CALL.memory // 2)
            return best

        return (
            split_and_merge(in_piece, pieces, merge)
            if pieces
            else nobody(self.place, block.shape[0], 1)
        )

    def _search_anew(
        self, piece: _Piece, block: Array, want: Want, settings: Settings, memory: int
    ) -> Neighbors:
        """For an index that lasts no longer than this block of queries."""
        index, count = piece.load(), block.shape[0]
        route = self._route(index, restored(block, self.metric), want, settings, piece.filter)
        size, threads = batching([index], [route.plan], want, count, memory, 0)

        def search(rows: slice) -> Any:
            return route.search(block[rows, :], want.of(self.place, rows), memory // threads)

        answers = list((parallel_map if threads > 1 else map)(search, spans(count, size)))
        want.check_width(count, max(found.indices.shape[1] for found in answers), 4 * memory)
        return stacked(self.place, answers)

    def kept(self, mask: Array) -> References:
        """Only the marked rows, numbered afresh."""
        self.check_files()
        masks = np.split(mask, np.cumsum([part.count for part in self.parts[:-1]], dtype=int))
        parts = [
            part
            if own.all()
            else Part(gathered(part.values, np.flatnonzero(own)), self.metric, self.place)
            for part, own in zip(self.parts, masks, strict=True)
        ]
        return References([part for part in parts if part.count] or parts[:1], self.given)


def _arrived(kind: type[References], values: Array, metric: Metric, on_gpu: bool) -> References:
    place = nearest_place("cuda" if on_gpu else "cpu")
    with Boundary(place):
        return kind.fit(values, metric, place, Settings(), "X", copy=False)
