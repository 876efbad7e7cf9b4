"""NumPy's faster forms of the primitives that read, add up and number arrays."""

import math

import numpy as np

from ...core import bits, distances, duplicates, labels, validation
from ...devices.blas import matmul
from ...devices.places import Array, Place
from ...devices.primitives import Overrides, standard

OVERRIDES = Overrides()

# An odd number, whose product carries every bit of a hash into the high ones.
MIXER = 0x5851F42D4C957F2D
# With fewer values, or shorter rows, calling BLAS costs more than the pass that it saves.
BLAS_VALUES, BLAS_WIDTH = 1 << 14, 48
# `vecdot` lets other threads run only if it has over 500 rows, so a block is cut into short ones.
RUN = 256
# With so few, each call costs more than its pass.
FEW_VALUES = 1 << 10


@OVERRIDES.of(Place.gather)
def gather(place: Place, values: Array, ids: Array) -> Array:
    """`take` is the faster, but it first copies an array that is not contiguous."""
    return values.take(ids, axis=0) if values.flags.c_contiguous else values[ids]


@OVERRIDES.of(Place.pick)
def pick(place: Place, values: Array, columns: Array) -> Array:
    if len(values) == 1:
        return values[0].take(columns)
    if values.flags.c_contiguous:
        return standard(Place.pick)(place, values, columns)
    return values[np.arange(len(values))[:, None], columns]


@OVERRIDES.of(Place.clip)
def clip(place: Place, values: Array, low: float, high: float) -> Array:
    return values.clip(low, high, out=values)


@OVERRIDES.of(Place.squares)
def squares(place: Place, points: Array) -> Array:
    return np.vecdot(points, points)


@OVERRIDES.of(Place.product)
def product(place: Place, left: Array, right: Array) -> Array:
    return matmul(left, right)


@OVERRIDES.of(distances.left_to_right)
def left_to_right(place: Place, terms: Array) -> Array:
    if terms.shape[-1] > 12 or terms.size < 256:
        return np.add.accumulate(terms, axis=-1)[..., -1].copy()
    return standard(distances.left_to_right)(place, terms)


@OVERRIDES.of(labels.numbered)
def numbered(place: Place, given: Array) -> tuple[Array, Array]:
    """Small integers are counted, not sorted."""
    whole = given.dtype.kind in "iu" and given.size
    if not (whole and 0 <= np.bitwise_or.reduce(given) <= 2 * given.size):
        return standard(labels.numbered)(place, given)
    small = given.astype(np.int64, copy=False)
    seen = np.bincount(small[:: 1 + small.size // 1024], minlength=small.max() + 1) > 0
    seen = seen if seen.all() else np.bincount(small) > 0
    values = np.flatnonzero(seen).astype(given.dtype.newbyteorder("="))
    return values, small.copy() if seen.all() else (np.cumsum(seen) - 1).take(small)


@OVERRIDES.of(duplicates.by_hash)
def by_hash(place: Place, hashes: Array) -> tuple[Array, Array]:
    """NumPy sorts integers many times as fast as it finds an order."""
    bits = len(hashes).bit_length()
    keys = (hashes + 0.0).view(np.int64) * MIXER & -1 << bits | np.arange(len(hashes))
    keys.sort()
    return keys & (1 << bits) - 1, keys >> bits


@OVERRIDES.of(duplicates.unsorted)
def unsorted(place: Place, values: Array, order: Array) -> Array:
    result = np.empty_like(values)
    result[order] = values
    return result


def _longest_run(values: Array) -> float:
    """A length that no value exceeds, from one pass that clears ordinary rows; or infinity."""
    if values.dtype not in (np.float32, np.float64):
        return math.inf
    if values.flags.forc:
        flat = values.ravel("K")
        parts = [flat[: flat.size // RUN * RUN].reshape(-1, RUN), flat[None, -RUN:]]
    elif values.strides[-1] == values.itemsize and values.shape[-1] >= BLAS_WIDTH:
        parts = [values]
    else:
        return math.inf
    with np.errstate(all="ignore"):
        return math.sqrt(sum(float(np.vecdot(part, part).max()) for part in parts))


@OVERRIDES.of(validation.is_within)
def is_within(place: Place, values: Array, limit: float) -> bool:
    if values.dtype.kind in "biu" and limit > 2.0**64:
        return True
    if values.dtype.itemsize == 2:  # NumPy compares 16-bit floats one value at a time
        values = values.astype(np.float32)
    if values.size >= BLAS_VALUES and _longest_run(values) < limit / 2:
        return True
    if values.size <= FEW_VALUES:
        return (
            float(
                np.maximum.reduce(
                    np.abs(values if values.dtype.kind == "f" else values * 1.0), axis=None
                )
            )
            <= limit
        )
    return bool(float(values.max()) <= limit and -float(values.min()) <= limit)


@OVERRIDES.of(bits.unpacked)
def unpacked(place: Place, packed: Array) -> Array:
    return np.unpackbits(packed, axis=-1)


@OVERRIDES.of(bits.ones_in)
def ones_in(place: Place, packed: Array) -> Array:
    words = np.ascontiguousarray(packed).view(f"u{math.gcd(packed.shape[-1], 8)}")
    return np.einsum("...i->...", np.bitwise_count(words), dtype=np.float64)
