"""The exact distance on the GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.distances import Arithmetic, PortableArithmetic
from ...core.folds import Fold
from ...core.rows import Rows
from ...core.selection import ABSENT
from ...devices.places import HOST, Array, Place
from . import programs
from .launches import Buffer, Launch, element_of
from .trust import kernels_on

KINDS = {
    "inner_product": programs.PRODUCTS,
    "euclidean": programs.SQUARES,
    "sqeuclidean": programs.SQUARES,
    "half_squares": programs.SQUARES,
    "manhattan": programs.GAPS,
    "chebyshev": programs.LARGEST_GAP,
}
# Queries and references of one program: for chosen pairs, one query, and many queries.
PAIR_TILE, ROW_TILE, DENSE_TILE = (16, 16), (1, 256), (32, 64)


class DeviceArithmetic:
    def __init__(self, place: Place, fold: Fold, weights: Array | None) -> None:
        self.place, self.fold, self.kernels = place, fold, kernels_on(place)
        self.weights = None if weights is None else place.put(weights)

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        return self._verified(
            queries, references, None, ROW_TILE if len(queries) == 1 else DENSE_TILE
        )

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        return self._verified(queries, references, ids, PAIR_TILE)

    def _verified(
        self, queries: Rows, references: Rows, ids: Array | None, tile: tuple[int, int]
    ) -> Array:
        dtype, scaled = references.values.dtype, references.scaling is not None
        variant = "the exact distance", self.fold.name, str(dtype), scaled, tile
        self.kernels.verify(variant, lambda: self._matches(dtype, scaled, tile))
        return self._run(queries, references, ids, tile)

    def _run(
        self, queries: Rows, references: Rows, ids: Array | None, tile: tuple[int, int]
    ) -> Array:
        place, xp, (high, wide) = self.place, self.place.xp, tile
        count, columns = len(queries), len(references) if ids is None else ids.shape[1]
        out = xp.empty((count, columns), dtype=xp.float64, device=place.device)
        chosen = place.full(1, 0, xp.int64) if ids is None else xp.where(ids == ABSENT, -1, ids)
        unused = place.full(1, 0.0)
        arguments = (
            Buffer(queries.read(), "fp64"),
            Buffer(references.values, element_of(references.values.dtype)),
            *(
                Buffer(unused if a is None else a, "fp64")
                for a in (references.scaling, self.weights)
            ),
            Buffer(chosen, "i64"),
            Buffer(out, "fp64"),
            *(count, columns, references.width),
        )
        constants = {
            "KIND": KINDS[self.fold.name.removeprefix("weighted_")].value,
            "SCALED": references.scaling is not None,
            "WEIGHTED": self.fold.weighted,
            "CHOSEN": ids is not None,
            "HIGH": high,
            "WIDE": wide,
        }
        tiles = -(-count // high) * -(-columns // wide)
        self.kernels.launch(Launch(programs.exact, tiles, arguments, constants, fused=False))
        distances = self.fold.finish(xp, float(references.width), out)
        return distances if ids is None else xp.where(ids == ABSENT, xp.inf, distances)

    def _matches(self, dtype: Any, scaled: bool, tile: tuple[int, int]) -> bool:
        """Ragged edges, a subnormal, and sums whose last bits depend on order and on fusion."""
        place, rng, width = self.place, np.random.default_rng(0), 7
        values = rng.uniform(0, 120, (tile[1] + 3, width))
        values[0] = 1e-40
        values = place.put(values.astype(dtype))
        references = Rows(
            place, values, place.put(rng.uniform(1, 3, (values.shape[0], 2))) if scaled else None
        )
        points = rng.uniform(0, 120, (tile[0] + 1, width))
        points[0] = 0
        queries, weights = (
            Rows(place, place.put(points)),
            rng.random(width) if self.fold.weighted else None,
        )
        tuned = DeviceArithmetic(place, self.fold, weights)
        portable = PortableArithmetic(place, self.fold, weights)
        ids = None
        if tile == PAIR_TILE:
            drawn = rng.integers(-2, len(references), (len(queries), tile[1] + 1))
            ids = place.put(np.where(drawn < 0, ABSENT, drawn))
        expected = (
            portable.dense(queries, references)
            if ids is None
            else portable.pairs(queries, references, ids)
        )
        return np.array_equal(
            HOST.put(tuned._run(queries, references, ids, tile)), HOST.put(expected)
        )


def device_arithmetic(place: Place, fold: Fold, weights: Array | None) -> Arithmetic:
    known = fold.name.removeprefix("weighted_") in KINDS
    return (DeviceArithmetic if known else PortableArithmetic)(place, fold, weights)
