"""The contract's distance, vectorised across pairs so that each sum still runs left to right."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ...core.devices import Array, Place
from ...core.distances import Arithmetic, PortableArithmetic
from ...core.folds import Fold, fold_named
from ...core.rows import Rows
from ...core.selection import ABSENT
from ...core.threads import BLOCK_ELEMENTS, checkpoint, spans
from .compiling import Kernel, kernel, reads, writes
from .sources import SOURCE, each_layout, is_native, prefetch_row, row_of, scaler, source_of
from .vectors import F64, I8, Memory, Value, Variable, Vectors, traced

LANES = 8  # references measured at once
TILE_ROWS = 4  # queries that share one read of them, in the dense form
PANEL_ELEMENTS = 1 << 14  # references turned on their side at once: they stay in the L2 cache
PREFETCH_BYTES = 256  # the hardware fetches the rest of a row by itself
CALL_ELEMENTS = 1 << 29  # work between two chances to be interrupted
_NO_WEIGHTS = np.empty(0)


class _Totals:
    """The running totals of a fold, for one query against LANES references."""

    def __init__(self, v: Vectors, name: str, query: Memory, weights: Memory) -> None:
        self.v, self.fold, self.query, self.weights = v, fold_named(name), query, weights
        zero = v.constant(0.0, F64, LANES)
        self.totals = [Variable(zero) for _ in self.fold.terms(v, zero, zero, zero)]

    def add(self, feature: Value, references: Value) -> None:
        v, fold = self.v, self.fold
        weight = self.weights.load(feature) if fold.weighted else None
        terms = fold.terms(v, self.query.load(feature).spread(LANES), references, weight)
        for total, term in zip(self.totals, terms, strict=True):
            total.set(v.maximum(total.get(), term) if fold.largest else total.get() + term)

    def finish(self, width: Value) -> Value:
        result: Value = self.fold.finish(self.v, width.to(F64), *(t.get() for t in self.totals))
        return result


def _turn(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Transpose four vectors of four."""
    even, odd = [0, 4, 2, 6], [1, 5, 3, 7]
    halves = [(a.shuffle(lanes, b), c.shuffle(lanes, d)) for lanes in (even, odd)]
    return [x.shuffle(lanes, y) for lanes in ([0, 1, 4, 5], [2, 3, 6, 7]) for x, y in halves]


def _each_feature(
    v: Vectors,
    source: list[Any],
    rows: list[Value],
    width: Value,
    use: Callable[[Value, Value], None],
) -> None:
    """Call use(j, the rows' feature j as one vector), for j rising."""
    for dtype, scaled in each_layout(v, source):
        starts = [row_of(source, row, dtype) for row in rows]
        scale = scaler(v, source, rows, scaled)
        with v.loop(0, width & -4, 4) as j:
            fours = [start.load(j, 4).to(F64) for start in starts]
            for step, (low, high) in enumerate(
                zip(_turn(*fours[:4]), _turn(*fours[4:]), strict=True)
            ):
                use(j + step, scale(low.shuffle(range(LANES), high)))
        with v.loop(width & -4, width) as j:
            use(j, scale(v.pack([start.load(j) for start in starts]).to(F64)))


@traced()
def _measure_ids(
    v: Vectors, name: str, source: list[Any], weights: Memory, queries: Memory,
    ids: Memory, out: Memory, query: Value, first: Value,
) -> None:  # fmt: skip
    """out[query, first:first + LANES], for those ids. With no ids, for those very rows."""
    width, columns = queries.shape[1], out.shape[1]
    places = [v.minimum(first + lane, columns - 1) for lane in range(LANES)]
    chosen = Variable(v.pack(places))
    with v.when(ids.shape[0] > 0):
        chosen.set(v.pack([ids.load(query * columns + place) for place in places]))
    absent = chosen.get() == ABSENT
    totals = _Totals(v, name, queries.at(query * width), weights)
    with v.when(absent.mask() != 2**LANES - 1):
        rows = v.where(absent, 0, chosen.get())
        _each_feature(v, source, [rows[lane] for lane in range(LANES)], width, totals.add)
    result = v.where(absent, np.inf, totals.finish(width))
    _row(out, query).store_first(first, result, columns - first)


def _row(out: Memory, row: Value) -> Memory:
    return out.at(0, I8).at(row * out.stride, F64)


@traced()
def _fill_panel(
    v: Vectors, source: list[Any], first: Value, width: Value, panels: Memory, start: Value
) -> None:
    rows = [v.minimum(first + lane, source[0].shape[0] - 1) for lane in range(LANES)]
    _each_feature(v, source, rows, width, lambda j, x: panels.store(start + j * LANES, x))


@traced()
def _measure_tile(
    v: Vectors, name: str, panels: Memory, start: Value, weights: Memory, queries: Memory,
    out: Memory, query: Value, first: Value,
) -> None:  # fmt: skip
    count, width = queries.shape
    rows = [v.minimum(query + row, count - 1) for row in range(TILE_ROWS)]
    tile = [_Totals(v, name, queries.at(row * width), weights) for row in rows]
    with v.loop(0, width) as j:
        references = panels.load(start + j * LANES, LANES)
        for totals in tile:
            totals.add(j, references)
    for row, totals in zip(rows, tile, strict=True):
        _row(out, row).store_first(first, totals.finish(width), out.shape[1] - first)


@kernel(
    *SOURCE, reads(types.float64, 1), reads(types.float64, 2), reads(types.int64, 2),
    writes(types.float64, 1), writes(types.float64, 2, "A"),
)  # fmt: skip
def exact_kernel(name: str) -> Any:
    def exact(
        values: Array, itemsize: int, scaling: Array, weights: Array, queries: Array,
        ids: Array, panels: Array, out: Array,
    ) -> None:  # fmt: skip
        source = values, itemsize, scaling
        count, width = queries.shape
        columns = out.shape[1]
        if panels.size == 0:
            for query in range(count):
                for first in range(0, columns, LANES):
                    if query + 1 < len(ids):
                        for column in range(first, min(first + LANES, columns)):
                            if ids[query + 1, column] != ABSENT:
                                prefetch_row(source, ids[query + 1, column], PREFETCH_BYTES)
                    _measure_ids(name, source, weights, queries, ids, out, query, first)
            return
        held = panels.size // width
        for block in range(0, columns, held):
            stop = min(block + held, columns)
            for first in range(block, stop, LANES):
                _fill_panel(source, first, width, panels, (first - block) * width)
            for query in range(0, count, TILE_ROWS):
                for first in range(block, stop, LANES):
                    start = (first - block) * width
                    _measure_tile(name, panels, start, weights, queries, out, query, first)

    return exact


_NO_IDS, _NO_PANELS = np.empty((0, 0), np.int64), np.empty(0)


class CompiledArithmetic:
    def __init__(self, fold: Fold, weights: Array | None) -> None:
        self.kernel: Kernel = exact_kernel(fold.name)
        self.weights = _NO_WEIGHTS if weights is None else weights

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        count, total, width = len(queries), len(references), references.width
        if out is None:
            out = np.empty((count, total))
        panels = _NO_PANELS
        if count > 2:
            panels = np.empty(
                min(total + LANES, max(LANES, PANEL_ELEMENTS // width)) // LANES * LANES * width
            )
        step = CALL_ELEMENTS // max(count, 1) if is_native(references) else BLOCK_ELEMENTS
        for rows in spans(count, max(16 * TILE_ROWS, BLOCK_ELEMENTS // width)):
            points = np.ascontiguousarray(queries[rows].read())
            for columns in spans(total, max(LANES, step // width)):
                checkpoint()
                source = source_of(references[columns])
                self.kernel.run(*source, self.weights, points, _NO_IDS, panels, out[rows, columns])
        return out

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        out = np.empty(ids.shape)
        native, row_elements = is_native(references), ids.shape[1] * references.width
        for rows in spans(
            len(ids), (CALL_ELEMENTS // 4 if native else BLOCK_ELEMENTS) // row_elements
        ):
            checkpoint()
            chosen, table = (
                np.array(ids[rows], order="C", copy=None if native else True),
                references,
            )
            if not native:
                present = chosen != ABSENT
                table = references[np.append(chosen[present], 0)]
                chosen[present] = np.arange(len(table) - 1)
            points = np.ascontiguousarray(queries[rows].read())
            self.kernel.run(*source_of(table), self.weights, points, chosen, _NO_PANELS, out[rows])
        return out


def compiled_arithmetic(place: Place, fold: Fold, weights: Array | None) -> Arithmetic:
    if fold.compilable:
        return CompiledArithmetic(fold, weights)
    return PortableArithmetic(place, fold, weights)
