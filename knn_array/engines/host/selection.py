"""NumPy's faster forms of the primitives that order and select."""

import numpy as np

from ...core import selection
from ...core.selection import ABSENT, Neighbors, kept, padded
from ...devices.places import HOST, Array, Place
from ...devices.primitives import Overrides, standard

OVERRIDES = Overrides()

# A rectangle this small is sorted faster than it can be inspected for a short cut.
TINY = 256


@OVERRIDES.of(selection.least)
def least(place: Place, values: Array, k: int) -> Array:
    k = min(k, values.shape[1])
    return np.partition(values, k - 1, axis=1)[:, :k]


@OVERRIDES.of(selection.smallest)
def smallest(place: Place, values: Array, k: int) -> Neighbors:
    if k == 1:
        return standard(selection.smallest)(place, values, k)
    if values.size <= TINY:
        columns = values.argsort(axis=1, kind="stable")[:, :k]
        return Neighbors(place.pick(values, columns), columns)
    columns = _at_most_kth(values, k)
    chosen = place.pick(values, columns)
    if values.dtype == np.float64 and columns.size > TINY:
        return ordered(place, chosen, columns, k)
    order = np.argsort(chosen, axis=1, stable=True)
    return Neighbors(place.pick(chosen, order), place.pick(columns, order))


@OVERRIDES.of(selection.ordered)
def ordered(place: Place, values: Array, ids: Array, k: int) -> Neighbors:
    if values.size <= TINY:
        return _sort_both(values, ids, k)
    if values.shape[1] > 2 * k + 32:
        values, ids = padded(place, _first_unsorted(values, ids, k), k)
    # NumPy sorts plain integers several times as fast as it finds an order, so the host packs
    # what it must carry into the keys. Whatever that leaves out of order is sorted in full.
    width = values.shape[1]
    values, ids = place.compact(values), place.compact(ids)
    if 8 * _rows_where(np.less, values[:32]).size > min(len(values), 32):
        bits, low = values.view(np.int64), (1 << width.bit_length()) - 1
        keys = bits & ~low if bits.min() >= 0 else (bits ^ (bits >> 63 & 2**63 - 1)) & ~low
        keys |= np.arange(width)
        keys.sort(axis=1)
        keys &= low
        keys += np.arange(0, values.size, width)[:, None]
        values, ids = values.take(keys), ids.take(keys)
    wrong = _rows_where(np.less, values)
    if wrong.size:
        values[wrong], ids[wrong] = _sort_both(values[wrong], ids[wrong], width)
    tied = _rows_where(np.equal, values if width <= k + 1 else values[:, : k + 1])
    if tied.size:
        ids[tied] = _ties_by_id(values[tied], ids[tied])
    return Neighbors(values[:, :k], ids[:, :k])


def _first_unsorted(values: Array, ids: Array, k: int) -> Neighbors:
    """The first k of each row by (value, id), as they stand."""
    kth = least(HOST, values, k)[:, -1:]
    keep = (values <= kth) & (ids != ABSENT)
    if np.count_nonzero(keep) > len(values) * k:
        turns = np.where(values < kth, -1, np.where(keep, ids, ABSENT))
        keep &= turns <= least(HOST, turns, k)[:, -1:]
    return kept(HOST, values, ids, keep)


def _rows_where(compare: np.ufunc, values: Array) -> Array:
    """The rows in which compare(a value, the one before it) holds anywhere."""
    flat, width = values.reshape(-1), values.shape[1]
    holds = compare(flat[1:], flat[:-1])
    holds[width - 1 :: width] = False
    if width > 32:
        return np.flatnonzero(np.append(holds, False).reshape(-1, width).any(axis=1))
    marked = np.zeros(len(values), bool)
    marked[np.flatnonzero(holds) // width] = True
    return np.flatnonzero(marked)


def _ties_by_id(values: Array, ids: Array) -> Array:
    """The ids of sorted values, with each run of equal values in rising order of id."""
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
        return standard(selection.ordered)(HOST, values, ids, k)
    order = np.lexsort((ids, values))[:, :k]
    return Neighbors(HOST.pick(values, order), HOST.pick(ids, order))


def _at_most_kth(values: Array, k: int) -> Array:
    """The columns of each row's k smallest, in rising order of column."""
    count, length = values.shape
    kth = least(HOST, values, k)[:, -1:]
    positions = np.flatnonzero(values <= kth)
    if positions.size > count * k:  # keep only as many of the last value's ties as there is room
        owners = positions // length
        tied = values.reshape(-1)[positions] == kth[owners, 0]
        ties_so_far = np.cumsum(tied)
        ends = np.searchsorted(owners, np.arange(1, count + 1))
        last_kept = ties_so_far[ends - 1] - (np.diff(ends, prepend=0) - k)
        positions = positions[~tied | (ties_so_far <= last_kept[owners])]
    return positions.reshape(count, k) - np.arange(0, count * length, length)[:, None]
