"""Find copies of rows. Only the first k copies of a reference can be among k neighbours, and
copies of a query have one answer."""

import math

from ..devices.device import Array, Device, primitive
from .distances import PortableArithmetic
from .folds import fold_named
from .measure import Backend
from .rows import Rows


def _sorted_copies(
    rows: Rows, backend: Backend, keys: Array | None = None
) -> tuple[Array, Array, Array]:
    """Return an order that puts copies in runs, each run's start, and each position's run.

    Copies stay in their own order. Some may be missed, but rows that differ, in their values or in
    any (conditions, rows) `keys`, never share a run.
    """
    device = rows.device
    xp = rows.device.xp
    raw = type(rows)(device, rows.values)
    hashes = raw.hashes(backend(device, fold_named("inner_product"), None))
    columns = [] if keys is None else [keys[i, :] for i in range(keys.shape[0])]
    for i, column in enumerate(columns):
        factors = 1.0 + device.widen(column) * (math.log(i + 2) * 2.0**-32)
        hashes = xp.where(hashes == 0.0, 1.0, hashes) / factors
    order, hashes = by_hash(device, hashes)
    no = device.full(1, False, xp.bool)
    repeats = xp.concat([no, hashes[1:] == hashes[:-1]])
    involved = repeats | xp.concat([repeats[1:], no])
    suspects = order[involved]

    def equals_the_last(block: slice) -> Array:
        positions = suspects[block.start : block.stop + 1]
        are_equal = raw[positions].equals_the_last()
        for column in columns:
            own = device.gather(column, positions)
            are_equal = are_equal & (own[1:] == own[:-1])
        return are_equal

    if suspects.shape[0]:
        verdicts = device.map_blocks(equals_the_last, suspects.shape[0] - 1, rows.stored_width)
        repeats[involved] = xp.concat([no, *verdicts])
    runs = xp.cumulative_sum(xp.astype(~repeats, xp.int64))
    runs -= 1
    return order, xp.nonzero(~repeats)[0], runs


@primitive
def by_hash(device: Device, hashes: Array) -> tuple[Array, Array]:
    """Return a stable order that brings equal hashes together, and their sorted keys."""
    order = device.xp.argsort(hashes + 0.0, stable=True)
    return order, device.gather(hashes, order)


@primitive
def unsorted(device: Device, values: Array, order: Array) -> Array:
    """Undo a sort: return the array whose entries at `order` are `values`."""
    return device.gather(values, device.xp.argsort(order, stable=False))


def copy_numbers(rows: Rows, backend: Backend, keys: Array | None = None) -> Array:
    """Count the rows before each that equal it, in any (conditions, rows) `keys` too.

    It may count too few, but never too many.
    """
    device = rows.device
    (order, starts, runs) = _sorted_copies(rows, backend, keys)
    return unsorted(device, device.arange(0, len(rows)) - device.gather(starts, runs), order)


def distinct_rows(rows: Rows) -> tuple[Array, Array]:
    """Return the positions of the distinct rows, and for each row which of those it equals."""
    device = rows.device
    (order, starts, runs) = _sorted_copies(rows, PortableArithmetic)
    return device.gather(order, starts), unsorted(device, runs, order)
