"""Find copies of rows: only the first k copies of a row can be among k neighbours."""

from __future__ import annotations

import numpy as np

from ..core.devices import Array
from ..core.folds import fold_named
from ..core.measure import Backend
from ..core.rows import Rows
from ..core.threads import map_blocks


def copy_numbers(rows: Rows, backend: Backend) -> Array:
    """For each row, how many equal rows come before it. It may count too few, never too many."""
    place, xp, count = rows.place, rows.place.xp, len(rows)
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
    runs = xp.cumulative_sum(xp.astype(~repeats, xp.int64)) - 1
    numbers = place.arange(0, count) - place.gather(xp.nonzero(~repeats)[0], runs)
    return place.gather(numbers, xp.argsort(order, stable=False))
