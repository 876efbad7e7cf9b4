"""NumPy's faster forms of the primitives. Each gives the same bits as its definition."""

import math

import numpy as np

from ...core import distances, duplicates, labels, selection, validation, votes
from ...core.selection import ABSENT, Neighbors, keep_marked, pad_to
from ...devices.device import HOST, Array, Device, Overrides, standard

OVERRIDES = Overrides()

# Multiplying by this odd number carries every bit of a hash into the high ones.
MIXER = 0x5851F42D4C957F2D
# With fewer values than this, calling BLAS costs more than the pass that it saves.
BLAS_VALUES = 1 << 14
# So it does with rows that are shorter than this and not contiguous.
BLAS_WIDTH = 48
# `vecdot` lets other threads run only if it has over 500 rows, so a block is cut into short ones.
RUN = 256
# With so few values, each NumPy call costs more than its pass.
FEW_VALUES = 1 << 10


@OVERRIDES.of(Device.pick)
def pick(device: Device, values: Array, columns: Array) -> Array:
    if len(values) == 1:
        return values.take(columns)
    if values.flags.c_contiguous:
        return standard(Device.pick)(device, values, columns)
    return values[np.arange(len(values))[:, None], columns]


@OVERRIDES.of(Device.clip)
def clip(device: Device, values: Array, low: float, high: float) -> Array:
    return values.clip(low, high, out=values)


@OVERRIDES.of(Device.squares)
def squares(device: Device, points: Array) -> Array:
    return np.vecdot(points, points)


@OVERRIDES.of(distances.left_to_right)
def left_to_right(device: Device, terms: Array) -> Array:
    if terms.shape[-1] > 12 or terms.size < 256:
        return np.add.accumulate(terms, axis=-1)[..., -1].copy()
    return standard(distances.left_to_right)(device, terms)


@OVERRIDES.of(labels.numbered)
def numbered(device: Device, given: Array) -> tuple[Array, Array]:
    """Small integers are counted, not sorted."""
    whole = given.dtype.kind in "iu" and given.size
    if not (whole and 0 <= np.bitwise_or.reduce(given) <= 2 * given.size):
        return standard(labels.numbered)(device, given)
    small = given.astype(np.int64, copy=False)
    seen = np.bincount(small[:: 1 + small.size // 1024], minlength=small.max() + 1) > 0
    seen = seen if seen.all() else np.bincount(small) > 0
    values = np.flatnonzero(seen).astype(given.dtype.newbyteorder("="))
    return values, small.copy() if seen.all() else (np.cumsum(seen) - 1).take(small)


@OVERRIDES.of(duplicates.by_hash)
def by_hash(device: Device, hashes: Array) -> tuple[Array, Array]:
    """NumPy sorts integers many times as fast as it finds an order."""
    bits = len(hashes).bit_length()
    keys = (hashes + 0.0).view(np.int64) * MIXER & -1 << bits | np.arange(len(hashes))
    keys.sort()
    return keys & (1 << bits) - 1, keys >> bits


@OVERRIDES.of(duplicates.unsorted)
def unsorted(device: Device, values: Array, order: Array) -> Array:
    result = np.empty_like(values)
    result[order] = values
    return result


def _longest_run(values: Array) -> float:
    """Return a length that no value exceeds, from one quick pass, or else infinity."""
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
def is_within(device: Device, values: Array, limit: float) -> bool:
    if values.dtype.kind in "biu" and limit > 2.0**64:
        return True
    if values.dtype.itemsize == 2:  # NumPy compares 16-bit floats one value at a time.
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


@OVERRIDES.of(distances.unpacked)
def unpacked(device: Device, packed: Array) -> Array:
    return np.unpackbits(packed, axis=-1)


@OVERRIDES.of(distances.ones_in)
def ones_in(device: Device, packed: Array) -> Array:
    words = np.ascontiguousarray(packed).view(f"u{math.gcd(packed.shape[-1], 8)}")
    return np.einsum("...i->...", np.bitwise_count(words), dtype=np.float64)


# A rectangle this small is sorted faster than it can be inspected for a short cut.
TINY = 256


@OVERRIDES.of(selection.partition_smallest)
def partition_smallest(device: Device, values: Array, k: int) -> Array:
    k = min(k, values.shape[1])
    return np.partition(values, k - 1, axis=1)[:, :k]


@OVERRIDES.of(selection.smallest)
def smallest(device: Device, values: Array, k: int) -> Neighbors:
    if k == 1:
        return standard(selection.smallest)(device, values, k)
    if values.size <= TINY:
        columns = values.argsort(axis=1, kind="stable")[:, :k]
        return Neighbors(device.pick(values, columns), columns)
    columns = _at_most_kth(values, k)
    chosen = device.pick(values, columns)
    if values.dtype == np.float64 and columns.size > TINY:
        return sort_neighbors(device, chosen, columns, k)
    order = np.argsort(chosen, axis=1, stable=True)
    return Neighbors(device.pick(chosen, order), device.pick(columns, order))


@OVERRIDES.of(selection.sort_neighbors)
def sort_neighbors(device: Device, values: Array, ids: Array, k: int) -> Neighbors:
    if values.size <= TINY:
        return _sort_both(values, ids, k)
    if values.shape[1] > 4 * k + 32:
        values, ids = pad_to(device, _first_unsorted(values, ids, k), k)
    # NumPy sorts plain integers several times as fast as it finds an order, so the host packs
    # what it must carry into the keys. Whatever that leaves out of order is sorted in full.
    width = values.shape[1]
    values = device.compact(values)
    ids = device.compact(ids)
    if 8 * _rows_where(np.less, values[:32]).size > min(len(values), 32):
        bits = values.view(np.int64)
        low = (1 << width.bit_length()) - 1
        keys = bits & ~low if bits.min() >= 0 else (bits ^ (bits >> 63 & 2**63 - 1)) & ~low
        keys |= np.arange(width)
        keys.sort(axis=1)
        keys &= low
        keys += np.arange(0, values.size, width)[:, None]
        values = values.take(keys)
        ids = ids.take(keys)
    wrong = _rows_where(np.less, values)
    if wrong.size:
        values[wrong], ids[wrong] = _sort_both(values[wrong], ids[wrong], width)
    tied = _rows_where(np.equal, values[:, : k + 1], ids[:, : k + 1])
    if tied.size:
        ids[tied] = _ties_by_id(values[tied], ids[tied])
    return Neighbors(values[:, :k], ids[:, :k])


@OVERRIDES.of(selection.write_queries)
def write_queries(device: Device, out: Neighbors, positions: Array, found: Neighbors) -> Neighbors:
    for array, values in zip(out, found, strict=True):
        array[positions, : values.shape[1]] = values
    return out


def _first_unsorted(values: Array, ids: Array, k: int) -> Neighbors:
    """Return the first k of each row by (value, id), in the order that they stand in."""
    kth = partition_smallest(HOST, values, k)[:, -1:]
    keep = (values <= kth) & (ids != ABSENT)
    if np.count_nonzero(keep) > len(values) * k:
        turns = np.where(values < kth, -1, np.where(keep, ids, ABSENT))
        keep &= turns <= partition_smallest(HOST, turns, k)[:, -1:]
    return keep_marked(HOST, values, ids, keep)


def _rows_where(compare: np.ufunc, values: Array, ids: Array | None = None) -> Array:
    """Return the rows in which compare(a value, the one before it) holds anywhere.

    With `ids`, two entries of padding are not compared.
    """
    flat = values.reshape(-1)
    width = values.shape[1]
    holds = compare(flat[1:], flat[:-1])
    holds[width - 1 :: width] = False
    if ids is not None and holds.any():
        is_row = (ids != ABSENT).reshape(-1)
        holds &= is_row[1:] | is_row[:-1]
    if width > 32:
        return np.flatnonzero(np.append(holds, False).reshape(-1, width).any(axis=1))
    marked = np.zeros(len(values), bool)
    marked[np.flatnonzero(holds) // width] = True
    return np.flatnonzero(marked)


def _ties_by_id(values: Array, ids: Array) -> Array:
    """Return the ids of sorted values, with each run of equal values in rising order of id."""
    top = (1 << 40) - 1
    if values.shape[1] >= 1 << 22:
        return np.take_along_axis(ids, np.lexsort((ids, values)), axis=1)
    keys = np.cumulative_sum(values[:, 1:] != values[:, :-1], axis=1, include_initial=True) << 40
    keys |= np.minimum(ids, top)
    keys.sort(axis=1)
    keys &= top
    return np.where(keys == top, ABSENT, keys)


def _sort_both(values: Array, ids: Array, k: int) -> Neighbors:
    if values.size > TINY:
        return standard(selection.sort_neighbors)(HOST, values, ids, k)
    order = np.lexsort((ids, values))[:, :k]
    return Neighbors(pick(HOST, values, order), pick(HOST, ids, order))


def _at_most_kth(values: Array, k: int) -> Array:
    """Return the columns of each row's k smallest, in rising order of column."""
    count, length = values.shape
    kth = partition_smallest(HOST, values, k)[:, -1:]
    positions = np.flatnonzero(values <= kth)
    if positions.size > count * k:  # Only the first ties at the k-th value are kept.
        owners = positions // length
        tied = values.reshape(-1)[positions] == kth[owners, 0]
        ties_so_far = np.cumsum(tied)
        ends = np.searchsorted(owners, np.arange(1, count + 1))
        last_kept = ties_so_far[ends - 1] - (np.diff(ends, prepend=0) - k)
        positions = positions[~tied | (ties_so_far <= last_kept[owners])]
    return positions.reshape(count, k) - np.arange(0, count * length, length)[:, None]


@OVERRIDES.of(votes.inverse_distances)
def inverse_distances(device: Device, distances: Array) -> Array:
    if distances.size and distances.min() >= votes.NEAR and distances.max() < np.inf:
        return 1.0 / distances
    return standard(votes.inverse_distances)(device, distances)


@OVERRIDES.of(votes.add_by_code)
def add_by_code(device: Device, codes: Array, weights: Array | None, count: int) -> Array:
    """NumPy's bincount adds in the order given, and counts stay integers."""
    queries = len(codes)
    cells = codes + np.arange(0, queries * count, count)[:, None] if queries > 1 else codes
    flat = None if weights is None else weights.reshape(-1)
    return np.bincount(cells.reshape(-1), flat, queries * count).reshape(queries, count)
