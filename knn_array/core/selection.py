"""The one ordering: by value, then by index.

Neighbours travel as rectangles, a row for each query. Short rows end in ABSENT at infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..devices.places import HOST, Array, Place

ABSENT = 1 << 62
# Rows no longer than this many times k are sorted whole: grouping would not shorten them.
SORT_WHOLE = 16
# A rectangle this small is sorted faster than it can be inspected for a short cut.
TINY = 256


class Neighbors(NamedTuple):
    distances: Array
    indices: Array


def ordered(place: Place, values: Array, ids: Array, k: int) -> Neighbors:
    """The first k of each row by (value, id), where ids come in any order.

    The arguments may be overwritten. Ids other than ABSENT are below 2 ** 40.
    """
    if not place.is_host or values.size <= TINY:
        return _sort_both(place, values, ids, k)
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
        values[wrong], ids[wrong] = _sort_both(place, values[wrong], ids[wrong], width)
    tied = _rows_where(np.equal, values if width <= k + 1 else values[:, : k + 1])
    if tied.size:
        ids[tied] = _ties_by_id(values[tied], ids[tied])
    return Neighbors(values[:, :k], ids[:, :k])


def _first_unsorted(values: Array, ids: Array, k: int) -> Neighbors:
    """The first k of each row by (value, id), as they stand. NumPy only."""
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


def _sort_both(place: Place, values: Array, ids: Array, k: int) -> Neighbors:
    xp = place.xp
    k = min(k, values.shape[1])
    if place.is_host and values.size <= TINY:
        order = np.lexsort((ids, values))[:, :k]
    else:
        by_id = xp.argsort(ids, axis=1, stable=False)
        by_value = xp.argsort(place.pick(values, by_id), axis=1, stable=True)
        order = place.pick(by_id, by_value[:, :k])
    return Neighbors(place.pick(values, order), place.pick(ids, order))


def smallest(place: Place, values: Array, k: int) -> Neighbors:
    """The k smallest of each row and their columns. The lower column wins a tie."""
    xp = place.xp
    count, length = values.shape
    if k == 1:
        columns = xp.argmin(values, axis=1, keepdims=True)
    elif place.is_host and values.size > TINY:
        columns = _at_most_kth(values, k)
        chosen = place.pick(values, columns)
        if values.dtype == np.float64 and columns.size > TINY:
            return ordered(place, chosen, columns, k)
        order = np.argsort(chosen, axis=1, stable=True)
        return Neighbors(place.pick(chosen, order), place.pick(columns, order))
    elif length <= SORT_WHOLE * k:
        columns = xp.argsort(values, axis=1, stable=True)[:, :k]
    else:
        # The k best groups, by (minimum, position), hold the k best values.
        size = math.isqrt(length // k)
        whole = length // size * size
        minima = xp.min(xp.reshape(values[:, :whole], (count, whole // size, size)), axis=2)
        groups = xp.sort(xp.argsort(minima, axis=1, stable=True)[:, :k], axis=1)
        members = xp.reshape(groups[:, :, None] * size + place.arange(0, size), (count, k * size))
        rest = xp.broadcast_to(place.arange(whole, length), (count, length - whole))
        columns = xp.concat([members, rest], axis=1)
        order = xp.argsort(place.pick(values, columns), axis=1, stable=True)
        columns = place.pick(columns, order[:, :k])
    columns = xp.astype(columns, xp.int64, copy=False)
    return Neighbors(place.pick(values, columns), columns)


def least(place: Place, values: Array, k: int) -> Array:
    """The k smallest of each row, or all if there are fewer. Only the last is in its place."""
    k = min(k, values.shape[1])
    if place.is_host:
        return np.partition(values, k - 1, axis=1)[:, :k]
    return place.xp.sort(values, axis=1, stable=False)[:, :k]


def _at_most_kth(values: Array, k: int) -> Array:
    """The columns of each row's k smallest, in rising order of column. NumPy only."""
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


def padded(place: Place, found: Neighbors, width: int) -> Neighbors:
    count, short = found.indices.shape[0], width - found.indices.shape[1]
    if short <= 0:
        return found
    xp = place.xp
    return Neighbors(
        xp.concat([found.distances, place.full((count, short), xp.inf)], axis=1),
        xp.concat([found.indices, place.full((count, short), ABSENT, xp.int64)], axis=1),
    )


def side_by_side(place: Place, parts: Sequence[Neighbors]) -> Neighbors:
    return Neighbors(*(place.xp.concat(list(both), axis=1) for both in zip(*parts, strict=True)))


def merged(place: Place, parts: Sequence[Neighbors], k: int | None) -> Neighbors:
    """Join ordered answers over disjoint references. With k=None all are kept."""
    if len(parts) == 1:
        return parts[0]
    values, ids = side_by_side(place, parts)
    if k is None:
        return ordered(place, *kept(place, values, ids, ids != ABSENT), ids.shape[1])
    return ordered(place, values, ids, k)


def rectangle(place: Place, counts: Array, values: Array, ids: Array) -> Neighbors:
    """Lay out flat entries, of which the first counts[0] belong to row 0, and so on."""
    xp = place.xp
    width = max(1, int(xp.max(counts))) if counts.shape[0] else 1
    filled = place.arange(0, width) < counts[:, None]
    out = Neighbors(place.full(filled.shape, xp.inf), place.full(filled.shape, ABSENT, xp.int64))
    out.distances[filled] = xp.astype(values, xp.float64, copy=False)
    out.indices[filled] = ids
    return out


def _marks(place: Place, mask: Array) -> tuple[Array, Array]:
    """The flat positions of the marks, and how many each row has."""
    xp, (count, length) = place.xp, mask.shape
    cells = xp.nonzero(xp.reshape(mask, (count * length,)))[0]
    ends = xp.searchsorted(cells, place.arange(0, (count + 1) * length, length))
    return cells, ends[1:] - ends[:-1]


def kept(place: Place, values: Array, ids: Array, keep: Array) -> Neighbors:
    """The marked entries, moved left in order, in a rectangle that just holds them."""
    return rectangle(place, _marks(place, keep)[1], values[keep], ids[keep])


def renumbered(place: Place, ids: Array, numbers: Array | int) -> Array:
    """Local ids as global ones, given a table or an offset. ABSENT stays."""
    xp, absent = place.xp, ids == ABSENT
    if isinstance(numbers, int):
        return xp.where(absent, ids, ids + numbers)
    return xp.where(absent, ids, place.gather(numbers, xp.where(absent, 0, ids)))


def without_self(place: Place, found: Neighbors, own: Array, k: int | None) -> Neighbors:
    """Drop each query's own row from k + 1 neighbours, or the last one where it is not there."""
    xp = place.xp
    if k is None:
        return kept(place, *found, (found.indices != own[:, None]) & (found.indices != ABSENT))
    seen = xp.cumulative_sum(xp.astype(found.indices == own[:, None], xp.int64), axis=1)
    columns = place.arange(0, k) + seen[:, :k]
    return Neighbors(place.pick(found.distances, columns), place.pick(found.indices, columns))


def marked(place: Place, values: Array, mask: Array) -> Neighbors:
    """The few marked values of a wide array, and their columns."""
    cells, counts = _marks(place, mask)
    chosen = place.gather(place.xp.reshape(values, (values.size,)), cells)
    return rectangle(place, counts, chosen, cells % values.shape[1])


def stacked(place: Place, parts: Sequence[Neighbors]) -> Neighbors:
    """Join the answers for successive queries."""
    if len(parts) == 1:
        return parts[0]
    width = max(part.indices.shape[1] for part in parts)
    both = zip(*(padded(place, part, width) for part in parts), strict=True)
    return Neighbors(*(place.xp.concat(list(arrays)) for arrays in both))


def replaced(place: Place, found: Neighbors, mask: Array, better: Neighbors) -> Neighbors:
    """`found`, which may be overwritten, with its marked rows taken from `better`."""
    width = max(found.indices.shape[1], better.indices.shape[1])
    found, better = padded(place, found, width), padded(place, better, width)
    found.distances[mask], found.indices[mask] = better
    return found
