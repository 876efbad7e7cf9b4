"""The exact distance on the GPU."""

import functools
import operator
from typing import Any

from ...core.folds import Fold
from ...core.rows import Rows
from ...devices.places import Array, Place
from ..trust import measures_right
from . import programs
from .engine import CudaEngine
from .launches import Launch
from .tracing import function_of

# Queries and references of one program: for chosen pairs, one query, and many queries.
PAIR_TILE, ROW_TILE, DENSE_TILE = (8, 16), (1, 128), (32, 32)


@functools.cache
def _traced(fold: Fold) -> dict[str, Any]:
    def add(xp: Any, a: Any, b: Any, w: Any, *totals: Any) -> list[Any]:
        combine, terms = xp.maximum if fold.largest else operator.add, fold.terms(xp, a, b, w)
        return [*map(combine, totals, terms), *totals[len(terms) :]]

    def finish(xp: Any, d: Any, *totals: Any) -> list[Any]:
        return [fold.finish(xp, d, *totals[: len(fold.terms_at(0, 0))])]

    totals = "first", "second", "third"
    return {
        "ADD": function_of(add, "a", "b", "w", *totals),
        "FINISH": function_of(finish, "d", *totals),
    }


class DeviceArithmetic:
    def __init__(
        self, engine: CudaEngine, fold: Fold, weights: Array | None, on_trial: bool = False
    ) -> None:
        self.place, self.fold, self.engine, self.on_trial = engine.place, fold, engine, on_trial
        self.weights = None if weights is None else self.place.put(weights)

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        return self._verified(
            queries, references, None, ROW_TILE if len(queries) < 8 else DENSE_TILE
        )

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        return self._verified(queries, references, ids, PAIR_TILE)

    def _verified(
        self, queries: Rows, references: Rows, ids: Array | None, tile: tuple[int, int]
    ) -> Array:
        dtype, scaled = references.values.dtype, references.scaling is not None
        if not self.on_trial:
            trial = functools.partial(passes_trial, self.engine, self.fold, dtype, scaled)
            self.engine.trust.verify("the exact distance", (self.fold.name, dtype, scaled), trial)
        count, columns = len(queries), len(references) if ids is None else ids.shape[1]
        out, (high, wide) = self.place.empty((count, columns)), tile
        scaling, weights, chosen = (
            out if a is None else a for a in (references.scaling, self.weights, ids)
        )
        arguments = (
            queries.read(),
            references.values,
            scaling,
            weights,
            chosen,
            out,
            count,
            columns,
            references.width,
        )
        constants = {
            "SCALED": scaled,
            "WEIGHTED": self.fold.weighted,
            "CHOSEN": ids is not None,
            "HIGH": high,
            "WIDE": wide,
        }
        tiles = -(-count // high) * -(-columns // wide)
        self.engine.launch(Launch(programs.exact, tiles, arguments, _traced(self.fold) | constants))
        return out


def passes_trial(engine: CudaEngine, fold: Fold, dtype: Any, scaled: bool) -> bool:
    def untried(_: Place, fold: Fold, weights: Array | None) -> DeviceArithmetic:
        return DeviceArithmetic(engine, fold, weights, on_trial=True)

    return measures_right(untried, engine.place, fold, dtype, scaled)
