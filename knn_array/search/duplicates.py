"""Find copies of rows. Only the first k copies of a reference can be among k neighbours, and
copies of a query have one answer."""

from __future__ import annotations

import numpy as np

from ..core.devices import Array, Place
from ..core.distances import PortableArithmetic
from ..core.folds import fold_named
from ..core.measure import Backend
from ..core.rows import Rows
from ..core.threads import map_blocks


def _sorted_copies(rows: Rows, backend: Backend) -> tuple[Array, Array, Array]:
    """An order that brings copies together, where each run starts in it, and each place's run.

    Copies stay in their own order. Some may be missed, but unequal rows never share a run.
    """
    place, xp = rows.place, rows.place.xp
    raw = Rows(place, rows.values)
    probe = np.random.default_rng(0).uniform(0.5, 1, (1, rows.width)) / rows.width
    products = backend(place, fold_named("inner_product"), None)
    hashes = products.dense(Rows(place, place.put(probe)), raw)[0, :]
    order = xp.argsort(hashes, stable=True)
    hashes = place.gather(hashes, order)
    repeats = xp.concat([place.full(1, False, xp.bool), hashes[1:] == hashes[:-1]])
    suspects = xp.nonzero(repeats)[0]

    def equal(block: slice) -> Array:
        later, earlier = (raw[place.gather(order, suspects[block] - back)] for back in (0, 1))
        return xp.all(later.read() == earlier.read(), axis=1)

    if suspects.shape[0]:
        verdicts = map_blocks(equal, suspects.shape[0], rows.width, place.is_host)
        repeats[xp.asarray(repeats, copy=True)] = xp.concat(verdicts)
    return order, xp.nonzero(~repeats)[0], xp.cumulative_sum(xp.astype(~repeats, xp.int64)) - 1


def _unsorted(place: Place, values: Array, order: Array) -> Array:
    if not place.is_host:
        return place.gather(values, place.xp.argsort(order, stable=False))
    result = np.empty_like(values)
    result[order] = values
    return result


def copy_numbers(rows: Rows, backend: Backend) -> Array:
    """For each row, how many equal rows come before it. It may count too few, never too many."""
    place, (order, starts, runs) = rows.place, _sorted_copies(rows, backend)
    return _unsorted(place, place.arange(0, len(rows)) - place.gather(starts, runs), order)


def distinct(rows: Rows) -> tuple[Array, Array]:
    """Some of the rows' positions, and for each row, which of those holds its equal."""
    place, (order, starts, runs) = rows.place, _sorted_copies(rows, PortableArithmetic)
    return place.gather(order, starts), _unsorted(place, runs, order)
