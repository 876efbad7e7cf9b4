"""The kernels of the contract's distance, for dense rows and for sparse ones.

The dense one measures several pairs at once, so that each pair's sum still runs from left to right.
"""

from typing import Any

import numpy as np
from numba import types

from ....core.folds import Fold, fold_named
from ....core.selection import ABSENT
from ....devices.device import Array
from ..arguments import LANES, Source, Sparse
from .inputs import (
    SHORT_ROW,
    SOURCE,
    each_feature,
    kernel,
    reads,
    record,
    rows_ahead,
    run_of,
    writes,
)
from .vectors import F64, I8, I64, Memory, Value, Variable, Vectors, traced

TILE_ROWS = 4  # This many queries share one read of dense references.


def _parameters(fold: Fold, weights: Memory, feature: Value) -> list[Value]:
    return [weights.load(weights.shape[1] * i + feature) for i in range(fold.parameters)]


class _Totals:
    """The running totals of a fold, for one query against LANES references."""

    def __init__(self, v: Vectors, name: str, query: Memory, weights: Memory) -> None:
        self.v = v
        self.fold = fold_named(name)
        self.query = query
        self.weights = weights
        zero = v.constant(0.0, F64, LANES)
        self.totals = [Variable(zero) for _ in self.fold.terms_at(0, 0)]

    def add(self, feature: Value, references: Value) -> None:
        v = self.v
        fold = self.fold
        weight = [it.spread(LANES) for it in _parameters(fold, self.weights, feature)]
        terms = fold.terms(v, self.query.load(feature).spread(LANES), references, weight)
        for total, term in zip(self.totals, terms, strict=True):
            total.set(v.maximum(total.get(), term) if fold.largest else total.get() + term)

    def finish(self, width: Value) -> Value:
        result: Value = self.fold.finish(self.v, width.to(F64), *(t.get() for t in self.totals))
        return result


def _ids_at(v: Vectors, ids: Memory, query: Value, first: Value) -> Value:
    count, columns = ids.shape
    row = ids.at(v.minimum(query, count - 1) * columns)
    return v.pack([row.load(v.minimum(first + lane, columns - 1)) for lane in range(LANES)])


@traced()
def _measure_ids(
    v: Vectors,
    name: str,
    source: list[Any],
    weights: Memory,
    queries: Memory,
    ids: Memory,
    out: Memory,
    query: Value,
    first: Value,
) -> None:
    """Write out[query, first:first + LANES], for those ids or, with no ids, for those rows."""
    width = queries.shape[1]
    columns = out.shape[1]
    chosen = Variable(run_of(v, first, columns))
    upcoming = Variable(run_of(v, first + rows_ahead(v, source), columns))
    with v.when(ids.shape[0] > 0):
        chosen.set(_ids_at(v, ids, query, first))
        following = v.minimum(first + LANES, columns - 1)
        more = (first + LANES < columns) & (ids.load(query * columns + following) != ABSENT)
        short = source[0].shape[1] <= SHORT_ROW
        later = v.where(short, query + 2, v.where(more, query, query + 1))
        upcoming.set(_ids_at(v, ids, later, v.where(short, first, v.where(more, following, 0))))
    absent = chosen.get() == ABSENT
    totals = _Totals(v, name, queries.at(query * width), weights)
    with v.when(absent.mask() != 2**LANES - 1):
        rows = (ids.get() & (ABSENT - 1) for ids in (chosen, upcoming))  # ABSENT reads row 0.
        each_feature(v, source, next(rows), next(rows), width, totals.add)
    result = v.where(absent, np.inf, totals.finish(width))
    _row(out, query).store_first(first, result, columns - first)


def _row(out: Memory, row: Value) -> Memory:
    return out.at(0, I8).at(row * out.stride, F64)


@traced()
def _fill_panel(
    v: Vectors, source: list[Any], first: Value, width: Value, panels: Memory, start: Value
) -> None:
    rows, upcoming = (
        run_of(v, row, source[0].shape[0]) for row in (first, first + rows_ahead(v, source))
    )
    each_feature(v, source, rows, upcoming, width, lambda j, x: panels.store(start + j * LANES, x))


@traced(types.int64)
def _measure_tiles(
    v: Vectors,
    name: str,
    panels: Memory,
    weights: Memory,
    queries: Memory,
    out: Memory,
    query: Value,
    block: Value,
    stop: Value,
) -> Value:
    """Measure some queries from `query` on against the panels. Returns how many."""
    count, width = queries.shape
    taken = v.where(count - query > 2, v.constant(TILE_ROWS, I64), 1)
    for height in (1, TILE_ROWS):
        with v.when(taken == height), v.loop(block, stop, LANES) as first:
            rows = [v.minimum(query + row, count - 1) for row in range(height)]
            tile = [_Totals(v, name, queries.at(row * width), weights) for row in rows]
            with v.loop(0, width) as j:
                references = panels.load((first - block) * width + j * LANES, LANES)
                for totals in tile:
                    totals.add(j, references)
            for row, totals in zip(rows, tile, strict=True):
                _row(out, row).store_first(first, totals.finish(width), out.shape[1] - first)
    return taken


@kernel(
    SOURCE,
    reads(types.float64, 2),
    reads(types.float64, 2),
    reads(types.int64, 2),
    writes(types.float64, 1),
    writes(types.float64, 2, "A"),
)
def exact_kernel(name: str) -> Any:
    """Make the kernel that measures dense rows by the named fold."""

    def exact(
        source: Source,
        weights: Array,
        queries: Array,
        ids: Array,
        panels: Array,
        out: Array,
    ) -> None:
        count, width = queries.shape
        columns = out.shape[1]
        if panels.size == 0:
            for query in range(count):
                for first in range(0, columns, LANES):
                    _measure_ids(name, source, weights, queries, ids, out, query, first)
            return
        held = panels.size // width
        for block in range(0, columns, held):
            stop = min(block + held, columns)
            query = 0
            for first in range(block, stop, LANES):
                _fill_panel(source, first, width, panels, (first - block) * width)
            while query < count:
                query += _measure_tiles(name, panels, weights, queries, out, query, block, stop)

    return exact


_INTEGERS = reads(types.int64, 1)
SPARSE = record(Sparse(_INTEGERS, _INTEGERS, _INTEGERS, reads(types.float64, 1)))


@traced(types.float64)
def _merge(
    v: Vectors,
    name: str,
    queries: Sparse,
    references: Sparse,
    weights: Memory,
    width: Value,
    query: Value,
    row: Value,
) -> Value:
    """Return the distance between two sparse rows, whose entries are taken in column order."""
    fold = fold_named(name)
    zero = v.constant(0.0, F64)
    totals = [Variable(zero) for _ in fold.terms_at(0, 0)]
    unstored = Variable(width)
    left, right = Variable(queries.starts.load(query)), Variable(references.starts.load(row))
    left_stop, right_stop = queries.stops.load(query), references.stops.load(row)

    def add(column: Value, a: Value, b: Value) -> None:
        weight = _parameters(fold, weights, column)
        for total, term in zip(totals, fold.terms(v, a, b, weight), strict=True):
            total.set(v.maximum(total.get(), term) if fold.largest else total.get() + term)
        unstored.set(unstored.get() - 1)

    def take(rows: Sparse, entry: Variable, is_due: Value) -> Value:
        """Return the entry's value and move on, or else return 0, without a branch."""
        mask = v.opaque(0 - is_due.to(I64))
        bits = rows.data.load(entry.get()).bits_as(I64) & mask
        entry.set(entry.get() - mask)
        return bits.bits_as(F64)

    with v.repeat(lambda: (left.get() < left_stop) & (right.get() < right_stop)):
        i, j = queries.columns.load(left.get()), references.columns.load(right.get())
        add(v.minimum(i, j), take(queries, left, i <= j), take(references, right, j <= i))
    with v.loop(left.get(), left_stop) as entry:
        add(queries.columns.load(entry), queries.data.load(entry), zero)
    with v.loop(right.get(), right_stop) as entry:
        add(references.columns.load(entry), zero, references.data.load(entry))
    sums = (
        total.get() + unstored.get().to(F64) * of_zeros if of_zeros else total.get()
        for total, of_zeros in zip(totals, fold.terms_at(0, 0), strict=True)
    )
    result: Value = fold.finish(v, width.to(F64), *sums)
    return result


@kernel(
    SPARSE,
    SPARSE,
    reads(types.float64, 2),
    types.int64,
    reads(types.int64, 2),
    writes(types.float64, 2),
)
def merge_kernel(name: str) -> Any:
    """Make the kernel that merges sparse rows by the named fold."""

    def merge(
        queries: Sparse, references: Sparse, weights: Array, width: int, ids: Array, out: Array
    ) -> None:
        for query in range(len(out)):
            for slot in range(out.shape[1]):
                row = ids[query, slot] if len(ids) else slot
                out[query, slot] = np.inf
                if row != ABSENT:
                    out[query, slot] = _merge(name, queries, references, weights, width, query, row)

    return merge
