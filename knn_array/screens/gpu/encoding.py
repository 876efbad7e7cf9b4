"""The Triton kernel that rounds rows into a table for the GPU's screens."""

import triton
import triton.language as tl

from ...engines.cuda.programs import program

# A table holds float16 or int8 rows for products, or float32 columns for sums or maxima of gaps.
HALVES, BYTES, GAPS, LARGEST_GAP = (tl.constexpr(kind) for kind in range(4))
# One program encodes this many rows.
ROWS = tl.constexpr(32)
# Smaller float16 values are subnormal, and are stored as 0.
SMALLEST_NORMAL = tl.constexpr(2.0**-14)


@triton.jit
def _coordinates(
    rows: tl.tensor,
    shift: tl.tensor,
    divisor: tl.tensor,
    frame: tl.tensor,
    present: tl.tensor,
    columns: tl.tensor,
    width: tl.int64,
    box: tl.tensor,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """Load some columns of the rows, and centre, scale and clip them in float64."""
    inside = present & (columns < width)
    x = tl.load(rows + columns, inside, 0).to(tl.float64)
    if SCALED:
        x = (x - shift) / divisor
    centre = tl.load(frame + columns, columns < width)
    factor = tl.load(frame + width + columns, columns < width)
    return tl.where(inside, tl.minimum(tl.maximum((x - centre) * factor, -box), box), 0.0)


@triton.jit
def _cell_maxima(values: tl.tensor, cell: tl.int64) -> tl.tensor:
    """Return for each row the largest value in its cell, which is `cell` consecutive rows."""
    numbers = tl.arange(0, ROWS) // cell.to(tl.int32)
    is_same = numbers[:, None] == numbers[None, :]
    return tl.max(tl.where(is_same, values[None, :], float("-inf")), 1)


@triton.jit
def encode(
    values: tl.tensor,
    scaling: tl.tensor,
    ids: tl.tensor,
    frame: tl.tensor,
    table: tl.tensor,
    bases: tl.tensor,
    cells: tl.tensor,
    sums: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    width: tl.int64,
    steps: tl.int64,
    total: tl.int64,
    cell: tl.int64,
    has_ids: tl.int64,
    box_bits: tl.int64,
    penalty_bits: tl.int64,
    caution_bits: tl.int64,
    KIND: tl.constexpr,
    STEP: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    """Write `count` rows, and then padding, into a table of `total` rows from row `first` on.

    The rows are `ids` if `has_ids`, and their `width` features are padded to `steps` times STEP.
    `frame` holds the centre and the factors. `table`, `bases` and `cells` are the fields of a
    Table. `sums` is (3, count), and gets each row's squared length after rounding, its squared
    residual, and its squared length before rounding. For gaps, the second is the row's 1-norm.
    """
    own = program() * ROWS + tl.arange(0, ROWS)
    present = own < count
    slots = first + own
    edge = box_bits.to(tl.float64, bitcast=True)
    chosen = tl.where(has_ids != 0, tl.load(ids + own, present & (has_ids != 0), 0), own)
    rows = values + chosen[:, None] * width
    here = present[:, None]
    shift = tl.load(scaling + 2 * chosen[:, None], here, 0.0) if SCALED else edge
    divisor = tl.load(scaling + 2 * chosen[:, None] + 1, here, 1.0) if SCALED else edge

    scales = tl.full((ROWS,), 1.0, tl.float32)
    if KIND == BYTES:
        peaks = tl.full((ROWS, STEP), 2.0**-20, tl.float32)
        for step in range(steps):
            columns = step * STEP + tl.arange(0, STEP)[None, :]
            x = _coordinates(rows, shift, divisor, frame, here, columns, width, edge, SCALED)
            peaks = tl.maximum(peaks, tl.abs(x.to(tl.float32)))
        scales = _cell_maxima(tl.max(peaks, 1), cell) / 127
    scale = scales.to(tl.float64)[:, None]

    squares = tl.zeros((ROWS, STEP), tl.float64)
    losses = tl.zeros((ROWS, STEP), tl.float64)
    lengths = tl.zeros((ROWS, STEP), tl.float64)
    for step in range(steps):
        columns = step * STEP + tl.arange(0, STEP)[None, :]
        x = _coordinates(rows, shift, divisor, frame, here, columns, width, edge, SCALED)
        if KIND >= GAPS:
            tl.store(table + columns * total + slots[:, None], x.to(tl.float32), columns < width)
            losses += tl.abs(x)
        else:
            if KIND == BYTES:
                rounded = tl.floor(x * (1 / scale) + 0.5)
                codes = rounded.to(tl.int8)
                kept = rounded * scale
            else:
                codes = tl.where(tl.abs(x) < SMALLEST_NORMAL, 0.0, x).to(tl.float32).to(tl.float16)
                kept = codes.to(tl.float32).to(tl.float64)
            tl.store(table + slots[:, None] * (steps * STEP) + columns, codes)
            squares += kept * kept
            losses += (x - kept) * (x - kept)
            lengths += x * x
    square = tl.sum(squares, 1)
    loss = tl.sum(losses, 1)
    tl.store(sums + own, square, present)
    tl.store(sums + count + own, loss, present)
    tl.store(sums + 2 * count + own, tl.sum(lengths, 1), present)

    penalty = penalty_bits.to(tl.float64, bitcast=True) * loss
    allowance = caution_bits.to(tl.float64, bitcast=True) * penalty
    base = tl.where(present, square - penalty, float("inf")).to(tl.float32)
    least_base = -_cell_maxima(-base, cell)
    if KIND == BYTES:
        # Padding has a product of 0, so the score of a cell that holds some bounds nothing.
        highest = tl.where(present, square + allowance - least_base, float("inf"))
    else:
        highest = penalty + allowance
    margin = _cell_maxima(highest.to(tl.float32), cell)
    tl.store(bases + slots, base)
    is_first = slots % cell == 0
    tl.store(cells + slots // cell, scales, is_first)
    tl.store(cells + (total + slots) // cell, least_base, is_first)
    tl.store(cells + (2 * total + slots) // cell, margin, is_first)
