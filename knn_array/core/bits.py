"""Rows of zeros and ones, eight to a byte, and distances from counts of their bits."""

from ..devices.places import Array, Place
from ..devices.primitives import primitive
from ..devices.threads import spans
from .folds import Fold
from .rows import Rows
from .selection import ABSENT

# Float32 counts this many ones exactly.
EXACT_COUNT = 1 << 24


@primitive
def unpacked(place: Place, packed: Array) -> Array:
    """uint8 zeros and ones, in the order of numpy.packbits."""
    xp = place.xp
    shifts = xp.astype(place.arange(7, -1, -1), xp.uint8)
    return xp.reshape(packed[..., None] >> shifts & 1, (*packed.shape[:-1], 8 * packed.shape[-1]))


@primitive
def ones_in(place: Place, packed: Array) -> Array:
    """For each row, as float64."""
    return place.xp.astype(place.xp.sum(unpacked(place, packed), axis=-1), place.xp.float64)


class BitArithmetic:
    def __init__(self, place: Place, fold: Fold, bits: int) -> None:
        self.place, self.fold, self.bits = place, fold, bits

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        place, xp = self.place, self.place.xp
        out = place.empty((len(queries), len(references))) if out is None else out
        dtype, size = (
            xp.float32 if self.bits < EXACT_COUNT else xp.float64,
            4 * place.block_elements() // self.bits,
        )
        for rows in spans(len(queries), size):
            a = queries[rows].values
            first, left = ones_in(place, a)[:, None], xp.astype(unpacked(place, a), dtype)
            for columns in spans(len(references), min(size, place.block_elements() // a.shape[0])):
                b = references[columns].values
                both = xp.astype(
                    place.product(left, xp.astype(unpacked(place, b), dtype).T), xp.float64
                )
                out[rows, columns] = self.fold.from_counts(
                    xp, float(self.bits), first, ones_in(place, b), both
                )
        return out

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        place, xp, out = self.place, self.place.xp, self.place.empty(ids.shape)
        for rows in spans(len(queries), 16 * place.block_elements() // (self.bits * ids.shape[1])):
            absent = ids[rows, :] == ABSENT
            a, b = (
                queries[rows].values[:, None, :],
                place.gather(references.values, xp.where(absent, 0, ids[rows, :])),
            )
            counts = (ones_in(place, packed) for packed in (a, b, a & b))
            out[rows, :] = xp.where(
                absent, xp.inf, self.fold.from_counts(xp, float(self.bits), *counts)
            )
        return out
