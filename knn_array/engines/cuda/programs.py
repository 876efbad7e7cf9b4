"""The Triton kernels. Every offset is 64-bit, and none uses an atomic.

Triton reads the annotations as argument types, so each says what the launcher must pass.
"""

import triton
import triton.language as tl

# What a kernel adds up, or takes the largest of, over the features.
PRODUCTS = tl.constexpr(0)
SQUARES = tl.constexpr(1)
GAPS = tl.constexpr(2)
LARGEST_GAP = tl.constexpr(3)


@triton.jit
def exact(
    queries: tl.tensor, references: tl.tensor, scaling: tl.tensor, weights: tl.tensor,
    ids: tl.tensor, out: tl.tensor, count: tl.int64, columns: tl.int64, width: tl.int64,
    KIND: tl.constexpr, SCALED: tl.constexpr, WEIGHTED: tl.constexpr, CHOSEN: tl.constexpr,
    HIGH: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """The contract's float64 totals, feature by feature, for the rows `ids` if CHOSEN, or for all.

    A negative id is skipped. It must be compiled with floating-point fusion off.
    """
    program, across = tl.program_id(0).to(tl.int64), (columns + WIDE - 1) // WIDE
    query = program // across * HIGH + tl.arange(0, HIGH)[:, None]
    column = program % across * WIDE + tl.arange(0, WIDE)[None, :]
    inside = (query < count) & (column < columns)
    if CHOSEN:
        row = tl.load(ids + query * columns + column, inside, -1)
        wanted = row >= 0
    else:
        row = column
        wanted = column < columns
    if SCALED:
        shift = tl.load(scaling + 2 * row, wanted, 0.0)
        divisor = tl.load(scaling + 2 * row + 1, wanted, 1.0)
    total = tl.zeros((HIGH, WIDE), tl.float64)
    feature = width * 0
    while feature < width:
        a = tl.load(queries + query * width + feature, query < count, 0.0)
        b = tl.load(references + row * width + feature, wanted, 0).to(tl.float64)
        if SCALED:
            b = (b - shift) / divisor
        if KIND == PRODUCTS:
            term = a * b
        elif KIND == SQUARES:
            term = (a - b) * (a - b)
        else:
            term = tl.abs(a - b)
        if WEIGHTED:
            term = tl.load(weights + feature) * term
        total = tl.maximum(total, term) if KIND == LARGEST_GAP else total + term
        feature += 1
    tl.store(out + query * columns + column, total, inside)
