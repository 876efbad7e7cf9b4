"""The contract's distance in the Array API, for dense rows and for rows packed as bits."""

from typing import Protocol

from ..devices.device import Array, Device, primitive, size_of
from ..devices.threads import split, stop_if_cancelled
from .folds import Fold
from .rows import Rows
from .selection import ABSENT

# A temporary of this many elements stays in a CPU's cache.
CACHED_ELEMENTS = 1 << 15
# With fewer pairs than this, a NumPy call for each feature costs more than the arithmetic.
FEW_PAIRS = 2048


class Arithmetic(Protocol):
    """A way to evaluate a fold. Every implementation gives the same bits."""

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        """Return the (queries, references) distances. They may be written into `out`."""

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        """Return the distances from query i to the rows ids[i]. An ABSENT id gives infinity."""


@primitive
def left_to_right(device: Device, terms: Array) -> Array:
    """Add up the last axis strictly in order, which `sum` does not promise."""
    total = terms[..., 0]
    for column in range(1, terms.shape[-1]):
        total = total + terms[..., column]
    return total


class PortableArithmetic:
    """The arithmetic of dense rows, in the Array API.

    Any `weights` are the fold's parameters, with shape (parameters, features).
    """

    def __init__(self, device: Device, fold: Fold, weights: Array | None = None) -> None:
        self.device = device
        self.fold = fold
        self.weights = None if weights is None else device.put(weights)

    @property
    def elements(self) -> int:
        return self.device.block_elements(CACHED_ELEMENTS)

    def _finish(self, width: int, totals: list[Array]) -> Array:
        return self.fold.finish(self.device.xp, float(width), *totals)

    def _rowwise(self, a: Array, b: Array) -> Array:
        weights = () if self.weights is None else self.device.xp.unstack(self.weights)
        terms = self.fold.terms(self.device.xp, a, b, weights)
        if self.fold.largest:
            return self._finish(a.shape[-1], [self.device.xp.max(terms[0], axis=-1)])
        return self._finish(a.shape[-1], [left_to_right(self.device, term) for term in terms])

    def _featurewise(self, a: Array, b: Array) -> Array:
        """Measure one tile, from operands that have their features on the first axis."""
        xp = self.device.xp
        totals: list[Array] = []
        for feature in range(a.shape[0]):
            weight = None if self.weights is None else self.weights[:, feature]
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
        return self.device.compact(rows.read().T)

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        count, total, width = len(queries), len(references), references.width
        few = count * total < FEW_PAIRS or (count < 4 and width > 12)
        if few and count * total * width <= self.elements:
            return self._rowwise(queries.read()[:, None, :], references.read()[None, :, :])
        if out is None:
            out = self.device.full((count, total), 0.0)
        if few:
            for columns in split(total, self.elements // width):
                b = references[columns].read()[None, :, :]
                for rows in split(count, self.elements // size_of(b)):
                    out[rows, columns] = self._rowwise(queries[rows].read()[:, None, :], b)
            return out
        operand = self.device.block_elements(32 * CACHED_ELEMENTS) // width
        for columns in split(total, min(self.elements // min(count, 8), operand)):
            b = self._by_feature(references[columns])
            for rows in split(count, min(self.elements // b.shape[1], operand)):
                stop_if_cancelled()
                out[rows, columns] = self._featurewise(self._by_feature(queries[rows]), b)
        return out

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        xp = self.device.xp
        present = ids != ABSENT
        owners = xp.nonzero(present)[0]
        chosen = ids[present]
        out = self.device.full(ids.shape, xp.inf)
        values = []
        for chunk in split(
            chosen.shape[0], self.device.block_elements(2 * CACHED_ELEMENTS) // references.width
        ):
            stop_if_cancelled()
            a, b = queries[owners[chunk]], references[chosen[chunk]]
            values.append(self._rowwise(a.read(), b.read()))
        if values:
            out[present] = xp.concat(values)
        return out


# Float32 counts this many ones exactly.
EXACT_COUNT = 1 << 24


@primitive
def unpacked(device: Device, packed: Array) -> Array:
    """Unpack bits into uint8 zeros and ones, in the order of numpy.packbits."""
    xp = device.xp
    shifts = xp.astype(device.arange(7, -1, -1), xp.uint8)
    return xp.reshape(packed[..., None] >> shifts & 1, (*packed.shape[:-1], 8 * packed.shape[-1]))


@primitive
def ones_in(device: Device, packed: Array) -> Array:
    """Count the bits that are set in each row, as float64."""
    return device.xp.astype(device.xp.sum(unpacked(device, packed), axis=-1), device.xp.float64)


class BitArithmetic:
    """The arithmetic of rows that are packed eight bits to a byte, from counts of their bits."""

    def __init__(self, device: Device, fold: Fold, bits: int) -> None:
        self.device = device
        self.fold = fold
        self.bits = bits

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        device = self.device
        xp = self.device.xp
        out = device.empty((len(queries), len(references))) if out is None else out
        dtype = xp.float32 if self.bits < EXACT_COUNT else xp.float64
        size = 4 * device.block_elements() // self.bits
        for rows in split(len(queries), size):
            a = queries[rows].values
            first = ones_in(device, a)[:, None]
            left = xp.astype(unpacked(device, a), dtype)
            for columns in split(len(references), min(size, device.block_elements() // a.shape[0])):
                b = references[columns].values
                both = xp.astype(
                    device.product(left, xp.astype(unpacked(device, b), dtype).T), xp.float64
                )
                out[rows, columns] = self.fold.from_counts(
                    xp, float(self.bits), first, ones_in(device, b), both
                )
        return out

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        device = self.device
        xp = self.device.xp
        out = self.device.empty(ids.shape)
        for rows in split(len(queries), 16 * device.block_elements() // (self.bits * ids.shape[1])):
            absent = ids[rows, :] == ABSENT
            a, b = (
                queries[rows].values[:, None, :],
                device.gather(references.values, xp.where(absent, 0, ids[rows, :])),
            )
            counts = (ones_in(device, packed) for packed in (a, b, a & b))
            out[rows, :] = xp.where(
                absent, xp.inf, self.fold.from_counts(xp, float(self.bits), *counts)
            )
        return out
