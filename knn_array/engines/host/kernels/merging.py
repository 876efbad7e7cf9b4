"""The contract's distance between sparse rows. Each pair is merged without a branch, and a few
pairs are merged at once, so that their waits overlap."""

import functools
import operator
from typing import Any

import numpy as np
from numba import types

from ....core.folds import fold_named
from ....core.selection import ABSENT
from ....devices.places import Array
from .layout import Sparse
from .signatures import kernel, reads, record, writes
from .vectors import F64, I64, Memory, Value, Variable, Vectors, traced

CHAINS = 2
PAST = 2**63 - 1  # the column after a row's last
_INTEGERS = reads(types.int64, 1)
SPARSE = record(Sparse(_INTEGERS, _INTEGERS, _INTEGERS, reads(types.float64, 1)))


class _Cursor:
    def __init__(self, v: Vectors, rows: Sparse, row: Value, present: Value) -> None:
        self.v, self.rows, self.at = v, rows, Variable(rows.starts.load(row))
        self.stop = v.where(present, rows.stops.load(row), 0)

    def peek(self) -> tuple[Value, Value]:
        """The next column and value. A finished row reads an entry that is there."""
        v, left = self.v, self.at.get() < self.stop
        cell = v.minimum(self.at.get(), self.rows.columns.shape[0] - 1)
        return self.rows.columns.load(cell) | (left.to(I64) - 1) & PAST, self.rows.data.load(cell)

    def take(self, taken: Value, value: Value) -> Value:
        self.at.set(self.at.get() + taken.to(I64))
        return (value.bits_as(I64) & (0 - taken.to(I64))).bits_as(F64)


@traced()
def _merge(
    v: Vectors, name: str, queries: Sparse, references: Sparse, weights: Memory, width: Value,
    query: Value, ids: Memory, first: Value, out: Memory,
) -> None:  # fmt: skip
    """out[query, first:first + CHAINS], for those ids. With no ids, for those very rows."""
    fold, columns, zero, chains = fold_named(name), out.shape[1], v.constant(0.0, F64), []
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

    with v.repeat(unfinished):  # a finished pair goes on with terms between zeros
        for _, _, (left, right), totals in chains:
            (i, a), (j, b) = left.peek(), right.peek()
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
    def merge(
        queries: Sparse, references: Sparse, weights: Array, width: int, ids: Array, out: Array
    ) -> None:
        for query in range(len(out)):
            for first in range(0, out.shape[1], CHAINS):
                _merge(name, queries, references, weights, width, query, ids, first, out)

    return merge
