"""Find copies of rows. Only the first k copies of a reference can be among k neighbours, and
copies of a query have one answer."""

from ..core.distances import PortableArithmetic
from ..core.folds import fold_named
from ..core.measure import Backend
from ..core.rows import Rows
from ..devices.places import Array, Place
from ..devices.primitives import primitive


def _sorted_copies(rows: Rows, backend: Backend) -> tuple[Array, Array, Array]:
    """An order that brings copies together, where each run starts in it, and each position's run.

    Copies stay in their own order. Some may be missed, but unequal rows never share a run.
    """
    place, xp = rows.place, rows.place.xp
    raw = type(rows)(place, rows.values)
    order, hashes = by_hash(place, raw.hashes(backend(place, fold_named("inner_product"), None)))
    no = place.full(1, False, xp.bool)
    repeats = xp.concat([no, hashes[1:] == hashes[:-1]])
    involved = repeats | xp.concat([repeats[1:], no])
    suspects = order[involved]

    def equals_the_last(block: slice) -> Array:
        return raw[suspects[block.start : block.stop + 1]].equals_the_last()

    if suspects.shape[0]:
        verdicts = place.map_blocks(equals_the_last, suspects.shape[0] - 1, rows.stored_width)
        repeats[involved] = xp.concat([no, *verdicts])
    runs = xp.cumulative_sum(xp.astype(~repeats, xp.int64))
    runs -= 1
    return order, xp.nonzero(~repeats)[0], runs


@primitive
def by_hash(place: Place, hashes: Array) -> tuple[Array, Array]:
    """An order in which equal hashes are together and in their own order, and keys that show it."""
    order = place.xp.argsort(hashes + 0.0, stable=True)
    return order, place.gather(hashes, order)


@primitive
def unsorted(place: Place, values: Array, order: Array) -> Array:
    """The array whose entries at `order` are `values`."""
    return place.gather(values, place.xp.argsort(order, stable=False))


def copy_numbers(rows: Rows, backend: Backend) -> Array:
    """For each row, how many equal rows come before it. It may count too few, never too many."""
    place, (order, starts, runs) = rows.place, _sorted_copies(rows, backend)
    return unsorted(place, place.arange(0, len(rows)) - place.gather(starts, runs), order)


def distinct(rows: Rows) -> tuple[Array, Array]:
    """Some of the rows' positions, and for each row, which of those holds its equal."""
    place, (order, starts, runs) = rows.place, _sorted_copies(rows, PortableArithmetic)
    return place.gather(order, starts), unsorted(place, runs, order)
