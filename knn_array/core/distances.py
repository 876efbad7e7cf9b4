"""The contract's distance in the Array API: in tiles, and for chosen pairs."""

from typing import Protocol

from ..devices.places import Array, Place
from ..devices.primitives import primitive
from ..devices.threads import checkpoint, spans
from .folds import Fold
from .rows import Rows
from .selection import ABSENT

# Elements of one temporary that stays in a CPU's cache.
CACHED_ELEMENTS = 1 << 15
# With fewer pairs than this, a NumPy call for each feature costs more than the arithmetic.
FEW_PAIRS = 2048


class Arithmetic(Protocol):
    """Evaluates a fold. Every implementation gives the same bits."""

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        """Every query against every reference. `out` is an offer, which may be ignored."""

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        """Query i against references ids[i]. An ABSENT id gives infinity."""


@primitive
def left_to_right(place: Place, terms: Array) -> Array:
    """Add up the last axis strictly in order, which `sum` does not promise."""
    total = terms[..., 0]
    for column in range(1, terms.shape[-1]):
        total = total + terms[..., column]
    return total


class PortableArithmetic:
    def __init__(self, place: Place, fold: Fold, weights: Array | None = None) -> None:
        self.place, self.fold = place, fold
        self.weights = None if weights is None else place.put(weights)

    @property
    def elements(self) -> int:
        return self.place.block_elements(CACHED_ELEMENTS)

    def _finish(self, width: int, totals: list[Array]) -> Array:
        return self.fold.finish(self.place.xp, float(width), *totals)

    def _rowwise(self, a: Array, b: Array) -> Array:
        terms = self.fold.terms(self.place.xp, a, b, self.weights)
        if self.fold.largest:
            return self._finish(a.shape[-1], [self.place.xp.max(terms[0], axis=-1)])
        return self._finish(a.shape[-1], [left_to_right(self.place, term) for term in terms])

    def _featurewise(self, a: Array, b: Array) -> Array:
        """One tile, from operands that have their features on the first axis."""
        xp = self.place.xp
        totals: list[Array] = []
        for feature in range(a.shape[0]):
            weight = None if self.weights is None else self.weights[feature]
            terms = self.fold.terms(xp, a[feature, :, None], b[feature, None, :], weight)
            if not totals:
                totals = list(terms)
            elif self.fold.largest:
                totals = [xp.maximum(totals[0], terms[0])]
            else:
                for total, term in zip(totals, terms, strict=True):
                    total += term
        return self._finish(a.shape[0], totals)

    def _by_feature(self, rows: Rows) -> Array:
        return self.place.compact(rows.read().T)

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        count, total, width = len(queries), len(references), references.width
        few = count * total < FEW_PAIRS or (count < 4 and width > 12)
        if few and count * total * width <= self.elements:
            return self._rowwise(queries.read()[:, None, :], references.read()[None, :, :])
        if out is None:
            out = self.place.full((count, total), 0.0)
        if few:
            for columns in spans(total, self.elements // width):
                b = references[columns].read()[None, :, :]
                for rows in spans(count, self.elements // b.size):
                    out[rows, columns] = self._rowwise(queries[rows].read()[:, None, :], b)
            return out
        operand = self.place.block_elements(32 * CACHED_ELEMENTS) // width
        for columns in spans(total, min(self.elements // min(count, 8), operand)):
            b = self._by_feature(references[columns])
            for rows in spans(count, min(self.elements // b.shape[1], operand)):
                checkpoint()
                out[rows, columns] = self._featurewise(self._by_feature(queries[rows]), b)
        return out

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        xp = self.place.xp
        present = ids != ABSENT
        owners, chosen = xp.nonzero(present)[0], ids[present]
        out = self.place.full(ids.shape, xp.inf)
        values = []
        for chunk in spans(
            chosen.shape[0], self.place.block_elements(2 * CACHED_ELEMENTS) // references.width
        ):
            checkpoint()
            a, b = queries[owners[chunk]], references[chosen[chunk]]
            values.append(self._rowwise(a.read(), b.read()))
        if values:
            out[present] = xp.concat(values)
        return out
