"""The Triton kernel that scores every pair of a query and a reference.

A cell is CELL consecutive rows of the table, and a tile is WIDE // CELL cells. One program takes
a run of tiles. The cells at one position in all the tiles of a run are a group. For each query and
group, the scan keeps the best cell's score and tile, and the second best cell's score.
"""

import triton
import triton.language as tl

from ...engines.cuda.programs import program
from .encoding import BYTES, GAPS, HALVES

# No product of int8 rows is this low, so it marks a row that a filter refuses.
REFUSED = tl.constexpr(-(2**31))


@triton.jit
def allowed(
    keys: tl.tensor, total: tl.int64, intervals: tl.tensor, FILTER: tl.constexpr
) -> tl.tensor:
    """Mark the rows that pass all FILTER conditions.

    `keys` points at the rows' first keys, in a table of `total` rows, and `intervals` at the
    queries' first intervals.
    """
    passes = tl.full((), 1, tl.int1)
    for condition in tl.static_range(FILTER):
        key = tl.load(keys + condition * total).to(tl.uint32, bitcast=True)
        low = tl.load(intervals + 2 * condition).to(tl.uint32, bitcast=True)
        high = tl.load(intervals + 2 * condition + 1).to(tl.uint32, bitcast=True)
        # Unsigned differences wrap around, as an interval with low > high does.
        passes = passes & (key - low < high - low)
    return passes


@triton.jit
def _rows_of_columns(WIDE: tl.constexpr, CELL: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    """Return the row of a tile that each column of its scores stands for.

    Tensor cores deal the columns to ACROSS threads, two at a time. Taking the rows in this order
    leaves whole cells in each thread, so that threads exchange nothing.
    """
    columns = tl.arange(0, WIDE)
    if ACROSS > 1:
        cell = columns // (ACROSS * CELL) * ACROSS + columns // 2 % ACROSS
        columns = cell * CELL + columns % (ACROSS * CELL) // (2 * ACROSS) * 2 + columns % 2
    return columns


@triton.jit
def _by_cell(scores: tl.tensor, CELL: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    """Reshape (queries, columns) to (queries, cells, rows of a cell), undoing _rows_of_columns."""
    HIGH: tl.constexpr = scores.shape[0]
    CELLS: tl.constexpr = scores.shape[1] // CELL
    if ACROSS > 1:
        dealt = tl.reshape(scores, (HIGH, CELLS // ACROSS, CELL // 2, ACROSS, 2))
        scores = tl.permute(dealt, (0, 1, 3, 2, 4))
    return tl.reshape(scores, (HIGH, CELLS, CELL))


@triton.jit
def _stepped_totals(
    queries: tl.tensor,
    references: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    total: tl.int64,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    HIGH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Return the products, or the gaps, of HIGH queries and these rows of a tile.

    `queries` and `references` point at the first query and at the tile. Their tables have `count`
    and `total` rows.
    """
    own = tl.arange(0, HIGH)[:, None]
    totals = tl.zeros((HIGH, rows.shape[0]), tl.int32 if KIND == BYTES else tl.float32)
    if KIND < GAPS:
        features = tl.arange(0, STEP)
        for start in range(0, WIDTH, STEP):
            left = tl.load(queries + start + (own * WIDTH + features[None, :]))
            right = tl.load(references + start + (rows[:, None] * WIDTH + features[None, :]))
            totals = tl.dot(left, tl.trans(right), totals, out_dtype=totals.dtype)
    else:
        for feature in range(WIDTH):
            a = tl.load(queries + feature * count + own)
            b = tl.load(references + feature * total + rows[None, :])
            totals = totals + tl.abs(a - b) if KIND == GAPS else tl.maximum(totals, tl.abs(a - b))
    return totals


@triton.jit
def scan(
    queries: tl.tensor,
    query_scales: tl.tensor,
    table: tl.tensor,
    bases: tl.tensor,
    cells: tl.tensor,
    bests: tl.tensor,
    keys: tl.tensor,
    intervals: tl.tensor,
    query_tiles: tl.int64,
    tiles: tl.int64,
    run_tiles: tl.int64,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    CELL: tl.constexpr,
    HIGH: tl.constexpr,
    PARTS: tl.constexpr,
    WIDE: tl.constexpr,
    ACROSS: tl.constexpr,
    FILTER: tl.constexpr,
) -> None:
    """Score PARTS blocks of HIGH queries against a run of tiles. `bests` is (3, queries, groups).

    The rows of an int8 cell share a scale, so only their largest product is converted. With the
    cell's least base, it gives a score that is no higher than any row's own.
    """
    CELLS: tl.constexpr = WIDE // CELL
    IS_WHOLE: tl.constexpr = KIND < GAPS and WIDTH == STEP
    ROW_STRIDE: tl.constexpr = WIDTH if KIND < GAPS else 1
    run = program() // query_tiles  # Neighbouring programs share references through the L2 cache.
    first_query = program() % query_tiles * (HIGH * PARTS)
    count = query_tiles * (HIGH * PARTS)
    own = first_query + tl.arange(0, HIGH)[:, None]
    rows = _rows_of_columns(WIDE, CELL, ACROSS)
    positions = tl.arange(0, CELLS)[None, :]

    worst = tl.full((HIGH, CELLS), float("inf"), tl.float32)
    kept: tl.tuple = ()
    lefts: tl.tuple = ()
    gains: tl.tuple = ()
    for part in tl.static_range(PARTS):
        kept += ((worst, worst, tl.zeros((HIGH, CELLS), tl.int32)),)
        gains += (tl.load(query_scales + own + part * HIGH) * -2.0,)
        if IS_WHOLE:
            lefts += (
                tl.load(queries + (own + part * HIGH) * WIDTH + tl.arange(0, WIDTH)[None, :]),
            )

    first_tile = run * run_tiles
    for turn in range(tl.minimum(tiles - first_tile, run_tiles).to(tl.int32)):
        tile = first_tile + turn
        references = table + tile * (WIDE * ROW_STRIDE)
        # These loads come before the products, so that nothing waits for them.
        if KIND == BYTES:
            scale = tl.load(cells + tile * CELLS + positions)
            base = tl.load(cells + (tiles + tile) * CELLS + positions)
        else:
            base = tl.load(bases + tile * WIDE + rows[None, :])
        if IS_WHOLE:
            right = tl.load(references + (rows[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None]))
        updated: tl.tuple = ()
        for part in tl.static_range(PARTS):
            if IS_WHOLE:
                totals = tl.dot(
                    lefts[part], right, out_dtype=tl.int32 if KIND == BYTES else tl.float32
                )
            else:
                block = queries + (first_query + part * HIGH) * ROW_STRIDE
                totals = _stepped_totals(
                    block, references, rows, count, tiles * WIDE, KIND, WIDTH, HIGH, STEP
                )
            if FILTER:
                asked = intervals + (own + part * HIGH) * (2 * FILTER)
                passes = allowed(keys + tile * WIDE + rows[None, :], tiles * WIDE, asked, FILTER)
            if KIND == BYTES:
                if FILTER:
                    totals = tl.where(passes, totals, REFUSED)
                largest = tl.max(_by_cell(totals, CELL, ACROSS), 2)
                least = largest.to(tl.float32) * scale * gains[part] + base
                if FILTER:
                    least = tl.where(largest == REFUSED, float("inf"), least)
            else:
                scores = (totals * -2.0 if KIND == HALVES else totals) + base
                if FILTER:
                    scores = tl.where(passes, scores, float("inf"))
                least = tl.min(_by_cell(scores, CELL, ACROSS), 2)
            best, second, best_turn = kept[part]
            second = tl.minimum(second, tl.maximum(best, least))
            best_turn = tl.where(least < best, turn, best_turn)
            updated += ((tl.minimum(best, least), second, best_turn),)
        kept = updated

    groups = (tiles + run_tiles - 1) // run_tiles * CELLS
    for part in tl.static_range(PARTS):
        best, second, best_turn = kept[part]
        best_tile = first_tile.to(tl.int32) + best_turn
        out = bests + (own + part * HIGH) * groups + run * CELLS + positions
        tl.store(out, best)
        tl.store(out + count * groups, second)
        tl.store(out + 2 * count * groups, best_tile.to(tl.float32, bitcast=True))
