"""The exact distance on the GPU."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ...core.folds import Fold
from ...core.rows import Rows
from ...devices.places import Array, Place
from ..trust import LAYOUTS, measures_right
from . import programs
from .engine import CudaEngine
from .launches import Aligned, Launch
from .tracing import function_of

# One program takes so many queries and references, in each layout of the distances.
TILES = frozendict({"many queries": (32, 32), "one query": (1, 128), "pairs": (8, 16)})
FEWEST_OF_MANY_QUERIES = 8
# Left to itself, the assembler spills to keep a thread that loads vectors within 32 registers.
VECTOR_REGISTERS = 80
# The self-test's rows have this many vectors, which is more than the kernel's loop is unrolled by.
TRIAL_VECTORS = 7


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
        layout = "one query" if len(queries) < FEWEST_OF_MANY_QUERIES else "many queries"
        return self._measured(queries, references, None, layout)

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        return self._measured(queries, references, ids, "pairs")

    def _measured(self, queries: Rows, references: Rows, ids: Array | None, layout: str) -> Array:
        values = references.values
        scaled = references.scaling is not None
        vector = 1 if layout == "many queries" else _vector_of(values)
        if not self.on_trial:
            variant = self.fold, values.dtype, scaled, vector, (layout,)
            trial = functools.partial(passes_trial, self.engine, *variant)
            self.engine.trust.verify("the exact distance", variant, trial)
        count = len(queries)
        columns = len(references) if ids is None else ids.shape[1]
        out = self.place.empty((count, columns))
        high, wide = TILES[layout]
        scaling, weights, chosen = (
            out if a is None else a for a in (references.scaling, self.weights, ids)
        )
        arguments = (
            queries.read(),
            values if vector == 1 else Aligned(values),
            scaling,
            weights,
            chosen,
            out,
            count,
            columns,
            references.width // vector,
        )
        constants = {
            "SCALED": scaled,
            "WEIGHTED": self.fold.weighted,
            "CHOSEN": ids is not None,
            "HIGH": high,
            "WIDE": wide,
            "VECTOR": vector,
        }
        tiles = -(-count // high) * -(-columns // wide)
        constants |= _traced(self.fold)
        registers = None if vector == 1 else VECTOR_REGISTERS
        self.engine.launch(Launch(programs.exact, tiles, arguments, constants, registers=registers))
        return out


def _vector_of(values: Array) -> int:
    """Return how many features a thread may load at once. Each thread reads a row of its own."""
    vector = 2 if values.itemsize == 8 else 4
    return vector if values.shape[1] % vector == 0 and values.data.ptr % 16 == 0 else 1


def passes_trial(
    engine: CudaEngine,
    fold: Fold,
    dtype: Any,
    scaled: bool,
    vector: int = 1,
    layouts: Sequence[str] = LAYOUTS,
) -> bool:
    def untried(_: Place, fold: Fold, weights: Array | None) -> DeviceArithmetic:
        return DeviceArithmetic(engine, fold, weights, on_trial=True)

    width = TRIAL_VECTORS * vector
    return measures_right(untried, engine.place, fold, dtype, scaled, width, layouts)
