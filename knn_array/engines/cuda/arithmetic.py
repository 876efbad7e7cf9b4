"""The exact distance on the GPU."""

from __future__ import annotations

import functools

from ...core.folds import Fold
from ...core.rows import Rows
from ...core.selection import ABSENT
from ...devices.places import Array, Place
from ..trust import measures_right
from . import programs
from .engine import CudaEngine
from .launches import Buffer, Launch, element_of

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
    def __init__(
        self, engine: CudaEngine, fold: Fold, weights: Array | None, on_trial: bool = False
    ) -> None:
        self.place, self.fold, self.engine, self.on_trial = engine.place, fold, engine, on_trial
        self.weights = None if weights is None else self.place.put(weights)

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

        def untried(_: Place, fold: Fold, weights: Array | None) -> DeviceArithmetic:
            return DeviceArithmetic(self.engine, fold, weights, on_trial=True)

        if not self.on_trial:
            trial = functools.partial(measures_right, untried, self.place, self.fold, dtype, scaled)
            self.engine.trust.verify("the exact distance", (self.fold.name, dtype, scaled), trial)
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
        self.engine.launch(Launch(programs.exact, tiles, arguments, constants, fused=False))
        distances = self.fold.finish(xp, float(references.width), out)
        return distances if ids is None else xp.where(ids == ABSENT, xp.inf, distances)
