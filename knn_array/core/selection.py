"""The one ordering: by value, then by index.

Neighbours travel as rectangles, a row for each query. Short rows end in ABSENT at infinity.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..devices.places import Array, Place, place_of
from ..devices.primitives import primitive

ABSENT = 1 << 62
# Users see this index in place of ABSENT. It is exact in float64, and so in JSON, and a cast to 32
# bits leaves it out of range too.
NO_ROW = 2**53 - 2**31 - 1
# Rows no longer than this many times k are sorted whole: grouping would not shorten them.
SORT_WHOLE = 16
# The largest k that a GPU's kernels select without sorting.
MOST_SELECTED = 512


class Neighbors(NamedTuple):
    distances: Array
    indices: Array


@primitive
def ordered(place: Place, values: Array, ids: Array, k: int) -> Neighbors:
    """The first k of each row by (value, id), where ids come in any order.

    The arguments may be overwritten. Ids other than ABSENT are below 2 ** 40.
    """
    xp = place.xp
    by_id = xp.argsort(ids, axis=1, stable=False)
    by_value = xp.argsort(place.pick(values, by_id), axis=1, stable=True)
    order = place.pick(by_id, by_value[:, : min(k, values.shape[1])])
    return Neighbors(place.pick(values, order), place.pick(ids, order))


@primitive
def smallest(place: Place, values: Array, k: int) -> Neighbors:
    """The k smallest of each row and their columns. The lower column wins a tie."""
    xp = place.xp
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
        members = xp.reshape(groups[:, :, None] * size + place.arange(0, size), (count, k * size))
        rest = xp.broadcast_to(place.arange(whole, length), (count, length - whole))
        columns = xp.concat([members, rest], axis=1)
        order = xp.argsort(place.pick(values, columns), axis=1, stable=True)
        columns = place.pick(columns, order[:, :k])
    columns = xp.astype(columns, xp.int64, copy=False)
    return Neighbors(place.pick(values, columns), columns)


@primitive
def least(place: Place, values: Array, k: int) -> Array:
    """The k smallest of each row, or all if there are fewer. Only the last is in its place."""
    return place.xp.sort(values, axis=1, stable=False)[:, : min(k, values.shape[1])]


def nobody(place: Place, count: int, width: int) -> Neighbors:
    """Nothing but padding."""
    return Neighbors(
        place.full((count, width), math.inf), place.full((count, width), ABSENT, place.xp.int64)
    )


def with_public_padding(ids: Array) -> Array:
    """Return row numbers with NO_ROW in place of ABSENT."""
    return place_of(ids).xp.minimum(ids, NO_ROW)


def padded(place: Place, found: Neighbors, width: int) -> Neighbors:
    count, short = found.indices.shape[0], width - found.indices.shape[1]
    if short <= 0:
        return found
    return side_by_side(place, [found, nobody(place, count, short)])


def split_and_merge[P, R](
    search: Callable[[P], R], pieces: Sequence[P], merge: Callable[[Sequence[R]], R],
    together: Callable[[Callable[[P], R], Sequence[P]], Iterable[R]] | None = None,
) -> R:  # fmt: skip
    """Search disjoint pieces of the references: parts, blocks, threads' slices or shards.

    `together` maps over the pieces at once. Without it they take turns, and two results are held.
    """
    if len(pieces) == 1:
        return search(pieces[0])
    if together is not None:
        return merge(list(together(search, pieces)))
    return functools.reduce(
        lambda best, it: merge([best, search(it)]), pieces[1:], search(pieces[0])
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
    out = nobody(place, *filled.shape)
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
