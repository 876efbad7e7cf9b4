"""The one ordering: by value, then by index.

Neighbours travel as rectangles, a row for each query. Short rows end in ABSENT at infinity.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..devices.context import all_true
from ..devices.device import Array, Device, device_of, primitive, size_of

# This id marks padding. It sorts after every row.
ABSENT = 1 << 62
# Users see this index in place of ABSENT. It is exact in float64, and so in JSON, and a cast to 32
# bits leaves it out of range too.
NO_ROW = 2**53 - 2**31 - 1
# Rows no longer than this many times k are sorted whole: grouping would not shorten them.
SORT_WHOLE = 16
# A GPU's kernels select up to this many neighbours without sorting.
MOST_SELECTED = 512


class Neighbors(NamedTuple):
    """The distances and the indices of each query's neighbours, nearest first."""

    distances: Array
    indices: Array


@primitive
def sort_neighbors(device: Device, values: Array, ids: Array, k: int) -> Neighbors:
    """Return the first k of each row by (value, id). The ids may come in any order.

    The arguments may be overwritten. Ids other than ABSENT are below 2 ** 40.
    """
    xp = device.xp
    by_id = xp.argsort(ids, axis=1, stable=False)
    by_value = xp.argsort(device.pick(values, by_id), axis=1, stable=True)
    order = device.pick(by_id, by_value[:, : min(k, values.shape[1])])
    return Neighbors(device.pick(values, order), device.pick(ids, order))


@primitive
def smallest(device: Device, values: Array, k: int) -> Neighbors:
    """Return the k smallest of each row in order, and their columns.

    The lower column wins a tie.
    """
    xp = device.xp
    count, length = values.shape
    if k == 1:
        columns = xp.argmin(values, axis=1, keepdims=True)
    elif length <= SORT_WHOLE * k:
        columns = xp.argsort(values, axis=1, stable=True)[:, :k]
    else:
        # The k best groups, by (minimum, position), hold the k best values.
        size = math.isqrt(length // k)
        whole = length // size * size
        minima = xp.min(xp.reshape(values[:, :whole], (count, whole // size, size)), axis=2)
        groups = xp.sort(xp.argsort(minima, axis=1, stable=True)[:, :k], axis=1)
        members = xp.reshape(groups[:, :, None] * size + device.arange(0, size), (count, k * size))
        rest = xp.broadcast_to(device.arange(whole, length), (count, length - whole))
        columns = xp.concat([members, rest], axis=1)
        order = xp.argsort(device.pick(values, columns), axis=1, stable=True)
        columns = device.pick(columns, order[:, :k])
    columns = xp.astype(columns, xp.int64, copy=False)
    return Neighbors(device.pick(values, columns), columns)


@primitive
def partition_smallest(device: Device, values: Array, k: int) -> Array:
    """Return the k smallest of each row, or all if there are fewer. Only the last is in order."""
    return device.xp.sort(values, axis=1, stable=False)[:, : min(k, values.shape[1])]


def all_padding(device: Device, count: int, width: int) -> Neighbors:
    """Return neighbours of shape (count, width) that are all padding."""
    return Neighbors(
        device.full((count, width), math.inf), device.full((count, width), ABSENT, device.xp.int64)
    )


def count_neighbors(found: Neighbors) -> Array:
    """Return each query's number of neighbours, without the padding, as int64."""
    xp = device_of(found.indices).xp
    return xp.astype(xp.count_nonzero(found.indices != ABSENT, axis=1), xp.int64, copy=False)


def with_public_padding(ids: Array) -> Array:
    """Return row numbers with NO_ROW in place of ABSENT."""
    return device_of(ids).xp.minimum(ids, NO_ROW)


def pad_to(device: Device, found: Neighbors, width: int) -> Neighbors:
    """Add columns of padding, if the neighbours have fewer than `width`."""
    count = found.indices.shape[0]
    short = width - found.indices.shape[1]
    if short <= 0:
        return found
    return side_by_side(device, [found, all_padding(device, count, short)])


def cut_at(device: Device, found: Neighbors, radius: Array | float) -> Neighbors:
    """Turn the neighbours beyond a radius, which may be a column, into padding."""
    is_within = found.distances <= radius
    if all_true(is_within | (found.indices == ABSENT)):
        return found
    where = device.xp.where
    return Neighbors(
        where(is_within, found.distances, math.inf), where(is_within, found.indices, ABSENT)
    )


def side_by_side(device: Device, parts: Sequence[Neighbors]) -> Neighbors:
    """Join the columns of several sets of neighbours of the same queries, without sorting."""
    return Neighbors(*(device.xp.concat(list(both), axis=1) for both in zip(*parts, strict=True)))


def merge_neighbors(device: Device, parts: Sequence[Neighbors], k: int | None) -> Neighbors:
    """Merge ordered neighbours of disjoint references. Keep the first k, or with None all."""
    if len(parts) == 1:
        return parts[0]
    values, ids = side_by_side(device, parts)
    if k is None:
        return sort_neighbors(
            device, *keep_marked(device, values, ids, ids != ABSENT), ids.shape[1]
        )
    return sort_neighbors(device, values, ids, k)


def to_rectangle(device: Device, counts: Array, values: Array, ids: Array) -> Neighbors:
    """Lay out flat entries, of which the first counts[0] belong to row 0, and so on."""
    xp = device.xp
    width = max(1, int(xp.max(counts))) if counts.shape[0] else 1
    filled = device.arange(0, width) < counts[:, None]
    out = all_padding(device, *filled.shape)
    out.distances[filled] = xp.astype(values, xp.float64, copy=False)
    out.indices[filled] = ids
    return out


def _marks(device: Device, mask: Array) -> tuple[Array, Array]:
    """Return the flat positions of the marks, and how many each row has."""
    xp = device.xp
    (count, length) = mask.shape
    cells = xp.nonzero(xp.reshape(mask, (count * length,)))[0]
    ends = xp.searchsorted(cells, device.arange(0, (count + 1) * length, length))
    return cells, ends[1:] - ends[:-1]


def keep_marked(device: Device, values: Array, ids: Array, keep: Array) -> Neighbors:
    """Return the marked entries, moved left in order, in a rectangle that just holds them."""
    return to_rectangle(device, _marks(device, keep)[1], values[keep], ids[keep])


def sort_within(device: Device, values: Array, ids: Array, radius: Array | float) -> Neighbors:
    """Like `sort_neighbors`, for the entries within a radius, which may be a column."""
    xp = device.xp
    is_beyond = (values > radius) & (ids != ABSENT)
    beyond = int(xp.count_nonzero(is_beyond))
    if beyond > size_of(ids) // 8:
        values, ids = keep_marked(device, values, ids, ~is_beyond & (ids != ABSENT))
    elif beyond:  # Padding a few where they stand is cheaper than moving all the others.
        values, ids = xp.where(is_beyond, math.inf, values), xp.where(is_beyond, ABSENT, ids)
    return sort_neighbors(device, values, ids, ids.shape[1])


def renumber(device: Device, ids: Array, numbers: Array | int) -> Array:
    """Look ids up in a table of `numbers`, or add an offset to them. ABSENT stays as it is."""
    xp = device.xp
    absent = ids == ABSENT
    if isinstance(numbers, int):
        return xp.where(absent, ids, ids + numbers)
    return xp.where(absent, ids, device.gather(numbers, xp.where(absent, 0, ids)))


def without_self(device: Device, found: Neighbors, own: Array, k: int | None) -> Neighbors:
    """Drop each query's own row from k + 1 neighbours, or the last one where it is not there."""
    xp = device.xp
    if k is None:
        return keep_marked(
            device, *found, (found.indices != own[:, None]) & (found.indices != ABSENT)
        )
    seen = xp.cumulative_sum(xp.astype(found.indices == own[:, None], xp.int64), axis=1)
    columns = device.arange(0, k) + seen[:, :k]
    return Neighbors(device.pick(found.distances, columns), device.pick(found.indices, columns))


def select_marked(device: Device, values: Array, mask: Array) -> Neighbors:
    """Return the few marked values of a wide array, and their columns."""
    cells, counts = _marks(device, mask)
    chosen = device.gather(device.xp.reshape(values, (size_of(values),)), cells)
    return to_rectangle(device, counts, chosen, cells % values.shape[1])


def stack_queries(device: Device, parts: Sequence[Neighbors]) -> Neighbors:
    """Join the answers for successive queries."""
    if len(parts) == 1:
        return parts[0]
    width = max(part.indices.shape[1] for part in parts)
    both = zip(*(pad_to(device, part, width) for part in parts), strict=True)
    return Neighbors(*(device.xp.concat(list(arrays)) for arrays in both))


@primitive
def write_queries(device: Device, out: Neighbors, positions: Array, found: Neighbors) -> Neighbors:
    """Write `found` over the padding of `out` at rising NumPy `positions`, and return `out`."""
    marks = np.zeros(out.indices.shape[0], bool)
    marks[positions] = True
    return replace_queries(device, out, device.put(marks), found)


def replace_queries(device: Device, found: Neighbors, mask: Array, better: Neighbors) -> Neighbors:
    """Replace the neighbours of the marked queries by `better`. `found` may be overwritten."""
    width = max(found.indices.shape[1], better.indices.shape[1])
    found = pad_to(device, found, width)
    better = pad_to(device, better, width)
    found.distances[mask], found.indices[mask] = better
    return found
