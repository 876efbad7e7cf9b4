"""How kernels declare their arguments, and how they read rows of each dtype in place."""

from collections.abc import Callable, Iterator
from typing import Any

import numba
from numba import types

from ..arguments import LANES, Frame, Source
from .vectors import F32, F64, I8, I64, Memory, Value, Vectors

# Kernels allocate nothing, so they need no reference counting.
helper = numba.njit(
    _nrt=False,
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    forceinline=True,
)


def reads(dtype: Any, ndim: int, layout: str = "C") -> Any:
    """Return the type of an array that a kernel only reads."""
    return types.Array(dtype, ndim, layout, readonly=True, aligned=False)


def writes(dtype: Any, ndim: int, layout: str = "C") -> Any:
    """Return the type of an array that a kernel writes to."""
    return types.Array(dtype, ndim, layout)


def record(fields: Any) -> Any:
    """Return the type of a named tuple, from one that holds the types of its fields."""
    return types.BaseTuple.from_types(tuple(fields), type(fields))


def kernel(*signature: Any) -> Callable[[Callable[[str], Any]], Callable[[str], Any]]:
    """Decorate a function that takes the name of a variant and returns the loop for it."""
    return lambda make: lambda variant: (make(variant), signature)


SOURCE = record(Source(reads(types.uint8, 2, "A"), types.int64, reads(types.float64, 2)))
FRAME = record(
    Frame(reads(types.float64, 1), reads(types.float64, 1), types.float64, types.float64)
)
# A cache line has this many bytes.
CACHE_LINE = 64
SHORT_ROW = 256  # A row of up to this many bytes is fetched further ahead.
SIZES = frozendict({F32: 4, F64: 8, I8: 1})


def each_layout(v: Vectors, source: list[Any]) -> Iterator[tuple[Any, bool]]:
    """Emit the caller's code once for each (dtype, scaled), behind a test at run time."""
    _, itemsize, scaling = source
    for dtype, size in SIZES.items():
        for scaled in (False, True):
            with v.when((itemsize == size) & ((scaling.shape[0] > 0) == int(scaled))):
                yield dtype, scaled


def row_of(source: list[Any], row: Value, dtype: Any) -> Memory:
    """Return the memory of one row, read as `dtype`."""
    values: Memory = source[0]
    return values.at(row * values.stride, dtype)


def scaler(
    v: Vectors, source: list[Any], rows: list[Value], scaled: bool
) -> Callable[[Value], Value]:
    """Return a function that applies Rows.scaling to a vector with a lane for each row."""
    if not scaled:
        return lambda x: x
    shift, divisor = ([source[2].load(2 * row + i) for row in rows] for i in (0, 1))
    shifts = v.pack(shift)
    divisors = v.pack(divisor)
    return lambda x: (x - shifts) / divisors


def _turn(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Transpose four vectors, in each of their halves of four lanes."""

    def paired(x: Value, y: Value, lanes: list[int]) -> Value:
        return x.shuffle(lanes + [lane + 4 for lane in lanes], y)

    halves = [
        [paired(*both, lanes) for both in ((a, b), (c, d))]
        for lanes in ([0, 8, 2, 10], [1, 9, 3, 11])
    ]
    return [paired(x, y, lanes) for lanes in ([0, 1, 8, 9], [2, 3, 10, 11]) for x, y in halves]


def each_feature(
    v: Vectors,
    source: list[Any],
    rows: Value,
    upcoming: Value,
    width: Value,
    use: Callable[[Value, Value], None],
) -> None:
    """Call use(j, feature j of the LANES rows, as one vector), for j rising.

    The `upcoming` rows are fetched meanwhile: the hardware cannot follow so many short streams.
    """
    numbers = [rows[lane] for lane in range(LANES)]
    for dtype, scaled in each_layout(v, source):
        starts = [row_of(source, row, dtype) for row in numbers]
        later = [row_of(source, upcoming[lane], dtype) for lane in range(LANES)]
        scale = scaler(v, source, numbers, scaled)
        with v.loop(0, width & -4, 4) as j:
            with v.when((j & (CACHE_LINE // SIZES[dtype] - 1)) == 0):
                for row in later:
                    v.prefetch(row.at(j))
            fours = [start.load(j, 4) for start in starts]
            eights = (a.shuffle(range(LANES), b) for a, b in zip(fours[:4], fours[4:], strict=True))
            for step, feature in enumerate(_turn(*eights)):
                use(j + step, scale(feature.to(F64)))
        for row in later:
            v.prefetch(row.at(width - 1))
        with v.loop(width & -4, width) as j:
            use(j, scale(v.pack([start.load(j) for start in starts]).to(F64)))


def rows_ahead(v: Vectors, source: list[Any]) -> Value:
    """Return how many rows ahead to fetch, so that short rows also arrive in time."""
    return v.where(source[0].shape[1] <= SHORT_ROW, v.constant(4 * LANES, I64), LANES)


def framed(v: Vectors, frame: list[Any], j: Value, values: Value, features: int = 0) -> Value:
    """Return the float32 coordinates of feature j, or of so many `features` from j on."""
    centre, factors, lowest, highest = frame
    point = ((values - centre.load(j, features)) * factors.load(j, features)).to(F32)
    return v.minimum(v.maximum(point, lowest), highest)


def each_coordinate(
    v: Vectors,
    source: list[Any],
    frame: list[Any],
    rows: Value,
    upcoming: Value,
    use: Callable[[Value, Value], None],
) -> None:
    """Like each_feature, with the rows' float32 coordinates."""
    width = frame[0].shape[0]
    each_feature(v, source, rows, upcoming, width, lambda j, x: use(j, framed(v, frame, j, x)))


def run_of(v: Vectors, first: Value, count: Value) -> Value:
    """Return LANES numbers from `first` on, with the last below `count` repeated."""
    return v.minimum(v.constant(range(LANES), I64) + first, count - 1)
