"""The exact distance on the GPU."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ...core.folds import Fold
from ...core.rows import Rows
from ...devices.device import Array, Device
from ..engine import MEASUREMENTS, distances_match
from . import programs
from .launches import Aligned, Launch
from .tracing import function_of

EXACT_DISTANCE = "the exact distance"
# One program takes so many queries and references, in each kind of measurement.
TILES = frozendict({"many queries": (32, 32), "one query": (1, 128), "pairs": (8, 16)})
# Fewer queries than this are each measured alone.
FEWEST_OF_MANY_QUERIES = 8
# Left to itself, the assembler spills to keep a thread that loads vectors within 32 registers.
VECTOR_REGISTERS = 80
# The self-test's rows have this many vectors, which is more than the kernel's loop is unrolled by.
SELF_TEST_VECTORS = 7


@functools.cache
def _traced(fold: Fold) -> dict[str, Any]:
    def add(xp: Any, a: Any, b: Any, w: Any, extent: Any, *totals: Any) -> list[Any]:
        combine = xp.maximum if fold.largest else operator.add
        terms = fold.terms(xp, a, b, (w, extent))
        return [*map(combine, totals, terms), *totals[len(terms) :]]

    def finish(xp: Any, d: Any, *totals: Any) -> list[Any]:
        return [fold.finish(xp, d, *totals[: len(fold.terms_at(0, 0))])]

    totals = "first", "second", "third"
    return {
        "ADD": function_of(add, "a", "b", "w", "extent", *totals),
        "FINISH": function_of(finish, "d", *totals),
    }


class DeviceArithmetic:
    """The arithmetic of dense rows, by a Triton kernel that is traced from the fold."""

    def __init__(
        self, engine: Any, fold: Fold, weights: Array | None, is_self_test: bool = False
    ) -> None:
        self.device = engine.device
        self.fold = fold
        self.engine = engine
        self.is_self_test = is_self_test
        self.weights = None if weights is None else self.device.put(weights)

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        measurement = "one query" if len(queries) < FEWEST_OF_MANY_QUERIES else "many queries"
        return self._measured(queries, references, None, measurement)

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        return self._measured(queries, references, ids, "pairs")

    def _measured(
        self, queries: Rows, references: Rows, ids: Array | None, measurement: str
    ) -> Array:
        values = references.values
        scaled = references.scaling is not None
        vector = 1 if measurement == "many queries" else _vector_of(values)
        if not self.is_self_test:
            variant = self.fold, values.dtype, scaled, vector, (measurement,)
            self_test = functools.partial(passes_self_test, self.engine, *variant)
            self.engine.verify(EXACT_DISTANCE, variant, self_test)
        count = len(queries)
        columns = len(references) if ids is None else ids.shape[1]
        out = self.device.empty((count, columns))
        high, wide = TILES[measurement]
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
            "PARAMETERS": self.fold.parameters,
            "CHOSEN": ids is not None,
            "HIGH": high,
            "WIDE": wide,
            "VECTOR": vector,
        }
        tiles = -(-count // high) * -(-columns // wide)
        constants |= _traced(self.fold)
        registers = None if vector == 1 else VECTOR_REGISTERS
        launch = Launch(programs.exact, tiles, arguments, constants, registers=registers)
        self.engine.launch(EXACT_DISTANCE, launch)
        return out


def _vector_of(values: Array) -> int:
    """Return how many features a thread may load at once. Each thread reads a row of its own."""
    vector = 2 if values.itemsize == 8 else 4
    return vector if values.shape[1] % vector == 0 and values.data.ptr % 16 == 0 else 1


def passes_self_test(
    engine: Any,
    fold: Fold,
    dtype: Any,
    scaled: bool,
    vector: int = 1,
    measurements: Sequence[str] = MEASUREMENTS,
) -> bool:
    """Return whether one variant of the kernel gives the standard distances."""

    def untried(_: Device, fold: Fold, weights: Array | None) -> DeviceArithmetic:
        return DeviceArithmetic(engine, fold, weights, is_self_test=True)

    width = SELF_TEST_VECTORS * vector
    return distances_match(untried, engine.device, fold, dtype, scaled, width, measurements)
