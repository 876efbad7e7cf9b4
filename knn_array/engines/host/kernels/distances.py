"""The kernels of the contract's distance, for dense rows and for sparse ones.

Both work on several pairs at once, so that each pair's sum still runs from left to right.
"""

import functools
import operator
from typing import Any

import numpy as np
from numba import types

from ....core.folds import fold_named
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


class _Totals:
    """The running totals of a fold, for one query against LANES references."""

    def __init__(self, v: Vectors, name: str, query: Memory, weights: Memory) -> None:
        self.v = v
        self.fold = fold_named(name)
        self.query = query
        self.weights = weights
        zero = v.constant(0.0, F64, LANES)
        self.totals = [Variable(zero) for _ in self.fold.terms(v, zero, zero, zero)]

    def add(self, feature: Value, references: Value) -> None:
        v = self.v
        fold = self.fold
        weight = self.weights.load(feature) if fold.weighted else None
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
    reads(types.float64, 1),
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


# This many sparse pairs are merged at once, so that their waits overlap.
CHAINS = 2
PAST = 2**63 - 1  # This stands for the column after a row's last.
_INTEGERS = reads(types.int64, 1)
SPARSE = record(Sparse(_INTEGERS, _INTEGERS, _INTEGERS, reads(types.float64, 1)))


class _Cursor:
    def __init__(self, v: Vectors, rows: Sparse, row: Value, present: Value) -> None:
        self.v = v
        self.rows = rows
        self.at = Variable(rows.starts.load(row))
        self.stop = v.where(present, rows.stops.load(row), 0)

    def peek(self) -> tuple[Value, Value]:
        """Return the next column and value. A finished row reads an entry that exists."""
        v = self.v
        left = self.at.get() < self.stop
        cell = v.minimum(self.at.get(), self.rows.columns.shape[0] - 1)
        return self.rows.columns.load(cell) | (left.to(I64) - 1) & PAST, self.rows.data.load(cell)

    def take(self, taken: Value, value: Value) -> Value:
        self.at.set(self.at.get() + taken.to(I64))
        return (value.bits_as(I64) & (0 - taken.to(I64))).bits_as(F64)


@traced()
def _merge(
    v: Vectors,
    name: str,
    queries: Sparse,
    references: Sparse,
    weights: Memory,
    width: Value,
    query: Value,
    ids: Memory,
    first: Value,
    out: Memory,
) -> None:
    """Write out[query, first:first + CHAINS], for those ids or, with no ids, for those rows."""
    fold = fold_named(name)
    columns = out.shape[1]
    zero = v.constant(0.0, F64)
    chains = []
    for chain in range(CHAINS):
        slot = v.minimum(first + chain, columns - 1)
        chosen = Variable(slot)
        with v.when(ids.shape[0] > 0):
            chosen.set(ids.load(query * columns + slot))
        present = chosen.get() != ABSENT
        cursors = (
            _Cursor(v, queries, query, present),
            _Cursor(v, references, chosen.get() & (ABSENT - 1), present),
        )
        chains.append((slot, present, cursors, [Variable(zero) for _ in fold.terms_at(0, 0)]))
    steps = Variable(v.constant(0, I64))

    def unfinished() -> Value:
        return functools.reduce(
            operator.or_, (c.at.get() < c.stop for chain in chains for c in chain[2])
        )

    with v.repeat(unfinished):  # A finished pair goes on with terms between zeros.
        for _, _, (left, right), totals in chains:
            (i, a) = left.peek()
            (j, b) = right.peek()
            weight = weights.load(v.minimum(v.minimum(i, j), width - 1)) if fold.weighted else None
            terms = fold.terms(
                v,
                left.take((i <= j) & (i != PAST), a),
                right.take((j <= i) & (j != PAST), b),
                weight,
            )
            for total, term in zip(totals, terms, strict=True):
                total.set(v.maximum(total.get(), term) if fold.largest else total.get() + term)
        steps.set(steps.get() + 1)
    unstored = (width - steps.get()).to(F64)
    for slot, present, _, totals in chains:
        pairs = zip(totals, fold.terms_at(0, 0), strict=True)
        sums = (
            total.get() + unstored * of_zeros if of_zeros else total.get()
            for total, of_zeros in pairs
        )
        out.store(
            query * columns + slot, v.where(present, fold.finish(v, width.to(F64), *sums), np.inf)
        )


@kernel(
    SPARSE,
    SPARSE,
    reads(types.float64, 1),
    types.int64,
    reads(types.int64, 2),
    writes(types.float64, 2),
)
def merge_kernel(name: str) -> Any:
    """Make the kernel that merges sparse rows by the named fold, without a branch on the data."""

    def merge(
        queries: Sparse, references: Sparse, weights: Array, width: int, ids: Array, out: Array
    ) -> None:
        for query in range(len(out)):
            for first in range(0, out.shape[1], CHAINS):
                _merge(name, queries, references, weights, width, query, ids, first, out)

    return merge
