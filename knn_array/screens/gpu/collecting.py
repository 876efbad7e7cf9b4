"""The Triton kernels that turn a scan's scores into candidates. scanning.py defines the terms."""

import triton
import triton.language as tl

from ...engines.cuda.programs import ABSENT, kth_of, program
from .encoding import BYTES, GAPS, LARGEST_GAP
from .scanning import allowed

# A guess looks at this many groups beyond k, in case some of the best hold an outlier.
SPARE_GROUPS = tl.constexpr(6)
# One program of `reopen` takes this many of a query's groups.
REOPENED_GROUPS = tl.constexpr(256)


@triton.jit
def _kth_score(scores: tl.tensor, k: tl.tensor) -> tl.tensor:
    bits = scores.to(tl.int32, bitcast=True)
    kth = kth_of(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), k)
    return tl.where(kth < 0, kth ^ 0x7FFFFFFF, kth).to(tl.float32, bitcast=True)


@triton.jit
def pad(ids: tl.tensor, held: tl.tensor, capacity: tl.int64, BLOCK: tl.constexpr) -> None:
    """Fill one query's candidates with ABSENT, from slot `held` on."""
    for start in range(held, capacity, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        tl.store(ids + slots, tl.full((BLOCK,), ABSENT, tl.int64), slots < capacity)


@triton.jit
def append(
    passing: tl.tensor, numbers: tl.tensor, ids: tl.tensor, held: tl.tensor, capacity: tl.int64
) -> tl.tensor:
    """Add to one query's `held` candidates. Return their new count, which may pass `capacity`."""
    slots = held + tl.cumsum(passing.to(tl.int32)) - 1
    fits = passing & (slots < capacity)
    tl.store(ids + slots, tl.load(numbers, fits), fits)
    return held + tl.sum(passing.to(tl.int32))


@triton.jit
def set_thresholds(
    bests: tl.tensor,
    margins: tl.tensor,
    sums: tl.tensor,
    reaches: tl.tensor,
    horizons: tl.tensor,
    thresholds: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    count: tl.int64,
    padded_count: tl.int64,
    groups: tl.int64,
    k: tl.int64,
    has_reach: tl.int64,
    capacity: tl.int64,
    AIMED: tl.constexpr,
    CELLS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Set one query's horizon and threshold, and empty its candidates for `reopen`.

    AIMED is traced from `bounds.horizon_and_threshold`. A cell's score plus its margin is at least
    the score of one of its rows, so the k-th of those sums covers k rows.
    """
    query = program()
    slots = tl.arange(0, SLOTS)
    own = bests + query * groups + slots
    scores = tl.load(own, slots < groups, float("inf"))
    near = (scores <= _kth_score(scores, k + SPARE_GROUPS)) & (slots < groups)
    tiles = tl.load(own + 2 * padded_count * groups, near, 0.0).to(tl.int32, bitcast=True)
    margin = tl.load(margins + tiles * CELLS + slots % CELLS, near, float("inf"))
    kth = tl.where((k > 0) & (k <= groups), _kth_score(scores + margin, k), float("inf"))
    horizon, threshold = AIMED(
        tl.load(sums + query),
        tl.load(sums + count + query),
        kth.to(tl.float64),
        tl.load(reaches + query, has_reach != 0, float("inf")),
    )
    tl.store(horizons + query, horizon)
    tl.store(thresholds + query, threshold)
    tl.store(counts + 2 * query + tl.arange(0, 2), 0)
    pad(ids + query * capacity, capacity * 0, capacity, 128)


@triton.jit
def _row_totals(
    queries: tl.tensor,
    table: tl.tensor,
    query: tl.tensor,
    first_row: tl.tensor,
    count: tl.int64,
    total: tl.int64,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    CELL: tl.constexpr,
) -> tl.tensor:
    """Return the products, or the gaps, of one query and each row of a cell, as float32."""
    rows = tl.arange(0, CELL)[:, None]
    if KIND == BYTES:  # One dp4a instruction multiplies and adds the four codes of a word.
        left = (queries + query * WIDTH).to(tl.pointer_type(tl.int32))
        right = (table + first_row * WIDTH).to(tl.pointer_type(tl.int32))
        sums = tl.zeros((CELL, STEP // 4), tl.int32)
        for start in tl.range(0, WIDTH // 4, STEP // 4, loop_unroll_factor=32 // CELL):
            words = start + tl.arange(0, STEP // 4)[None, :]
            terms = tl.load(left + words), tl.load(right + rows * (WIDTH // 4) + words), sums
            sums = tl.inline_asm_elementwise(
                "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", terms, tl.int32, True, 1
            )
    else:
        sums = tl.zeros((CELL, STEP), tl.float32)
        for start in range(0, WIDTH, STEP):
            features = start + tl.arange(0, STEP)[None, :]
            if KIND >= GAPS:
                a = tl.load(queries + features * count + query, features < WIDTH, 0.0)
                b = tl.load(table + features * total + first_row + rows, features < WIDTH, 0.0)
                sums = sums + tl.abs(a - b) if KIND == GAPS else tl.maximum(sums, tl.abs(a - b))
            else:
                a = tl.load(queries + query * WIDTH + features).to(tl.float32)
                b = tl.load(table + first_row * WIDTH + (rows * WIDTH + features)).to(tl.float32)
                sums += a * b
    return (tl.max(sums, 1) if KIND == LARGEST_GAP else tl.sum(sums, 1)).to(tl.float32)


@triton.jit
def reopen(
    queries: tl.tensor,
    query_scales: tl.tensor,
    table: tl.tensor,
    bases: tl.tensor,
    cells: tl.tensor,
    bests: tl.tensor,
    keys: tl.tensor,
    intervals: tl.tensor,
    members: tl.tensor,
    horizons: tl.tensor,
    thresholds: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    count: tl.int64,
    tiles: tl.int64,
    run_tiles: tl.int64,
    capacity: tl.int64,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    CELL: tl.constexpr,
    WIDE: tl.constexpr,
    FILTER: tl.constexpr,
) -> None:
    """Add the rows of some groups that pass one query's threshold to its candidates.

    A group that passes has its best cell scored again, row by row, or all its cells if the second
    best passes too. `counts` is (queries, 2), and adds up the candidates and those cells. A query
    whose candidates outgrow their capacity loses its horizon.
    """
    CELLS: tl.constexpr = WIDE // CELL
    groups = (tiles + run_tiles - 1) // run_tiles * CELLS
    programs_per_query = (groups + REOPENED_GROUPS - 1) // REOPENED_GROUPS
    query = program() // programs_per_query
    first_group = program() % programs_per_query * REOPENED_GROUPS
    own = bests + query * groups + first_group
    threshold = tl.load(thresholds + query).to(tl.float32)
    slots = tl.arange(0, REOPENED_GROUPS)
    scores = tl.load(own + slots, first_group + slots < groups, float("inf"))
    waiting = tl.where(scores <= threshold, slots, REOPENED_GROUPS)
    slot = tl.min(waiting)
    held = capacity * 0
    opened = capacity * 0
    while (slot < REOPENED_GROUPS) & (held <= capacity):
        group = first_group + slot
        first = tl.load(own + 2 * count * groups + slot).to(tl.int32, bitcast=True).to(tl.int64)
        is_crowded = tl.load(own + count * groups + slot) <= threshold
        first = tl.where(is_crowded, group // CELLS * run_tiles, first)
        stop = tl.minimum(first + tl.where(is_crowded, run_tiles, 1), tiles)
        for tile in range(first, stop):
            cell = tile * CELLS + group % CELLS
            rows = cell * CELL + tl.arange(0, CELL)
            gain = -2.0 * tl.load(query_scales + query) * tl.load(cells + cell)
            base = tl.load(bases + rows)
            totals = _row_totals(
                queries, table, query, cell * CELL, count, tiles * WIDE, KIND, WIDTH, STEP, CELL
            )
            passing = (totals * gain if KIND < GAPS else totals) + base <= threshold
            if FILTER:
                asked = intervals + query * (2 * FILTER)
                passing &= allowed(keys + rows, tiles * WIDE, asked, FILTER)
            found = tl.sum(passing.to(tl.int32))
            if found > 0:
                held = tl.atomic_add(counts + 2 * query, found, sem="relaxed")
                held = append(passing, members + rows, ids + query * capacity, held, capacity)
        opened += stop - first
        slot = tl.min(tl.where(waiting > slot, waiting, REOPENED_GROUPS))
    tl.store(horizons + query, float("-inf"), held > capacity)
    tl.atomic_add(counts + 2 * query + 1, opened, opened > 0, sem="relaxed")
