"""The tensor screen's Triton kernels. Every offset is 64-bit."""

import triton
import triton.language as tl

from ...engines.cuda.programs import GAPS, PRODUCTS

TILE = tl.constexpr(128)  # queries, and references, in one tile of scores
STEP = tl.constexpr(64)  # features in one matrix product, where the rows are wider than a tile
SMALLEST_NORMAL = tl.constexpr(2.0**-14)  # of float16


@triton.jit
def narrow(
    points: tl.tensor, halves: tl.tensor, sums: tl.tensor, first: tl.int64, count: tl.int64,
    width: tl.int64, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Round rows to halves[first:], and give each one's squared length and squared loss."""
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = rows < count
    squares, losses = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for start in range(0, PADDED, 16):
        columns = start + tl.arange(0, 16)[None, :]
        x = tl.load(
            points + rows[:, None] * width + columns, inside[:, None] & (columns < width), 0.0
        )
        rounded = tl.where(tl.abs(x) < SMALLEST_NORMAL, 0.0, x).to(tl.float32).to(tl.float16)
        tl.store(halves + (first + rows[:, None]) * PADDED + columns, rounded, inside[:, None])
        kept = rounded.to(tl.float32).to(tl.float64)
        squares += tl.sum(kept * kept, 1)
        losses += tl.sum((x - kept) * (x - kept), 1)
    tl.store(sums + rows, squares, inside)
    tl.store(sums + count + rows, losses, inside)


@triton.jit
def group_minima(
    queries: tl.tensor, table: tl.tensor, bases: tl.tensor, fine: tl.tensor, coarse: tl.tensor,
    first: tl.int64, query_tiles: tl.int64, table_tiles: tl.int64,
    KIND: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Score one tile of queries against RUN tiles of references, from tile `first` on.

    Only minima are stored: of each GROUP references in `fine`, and of the whole run in `coarse`,
    both with a column for each query. For PRODUCTS the operands are float16 rows. Otherwise they
    are float32, with a row for each feature. Both are padded to whole tiles.
    """
    program = tl.program_id(0).to(tl.int64)
    run = program // query_tiles  # neighbouring programs share references, through the L2 cache
    rows = program % query_tiles * TILE + tl.arange(0, TILE)
    count = query_tiles * TILE
    best = tl.full((TILE,), float("inf"), tl.float32)
    if KIND == PRODUCTS and WIDTH <= TILE:
        whole = tl.load(queries + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    for step in range(RUN):
        tile = run * RUN + step
        columns = (first + tile) * TILE + tl.arange(0, TILE)
        total = tl.zeros((TILE, TILE), tl.float32)
        if KIND == PRODUCTS and WIDTH <= TILE:
            right = tl.load(table + columns[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None])
            total = tl.dot(whole, right) * -2.0
        elif KIND == PRODUCTS:
            for start in range(0, WIDTH, STEP):
                features = start + tl.arange(0, STEP)
                left = tl.load(queries + rows[:, None] * WIDTH + features[None, :])
                right = tl.load(table + columns[None, :] * WIDTH + features[:, None])
                total = tl.dot(left, right, total)
            total *= -2.0
        else:
            for feature in range(WIDTH):
                a = tl.load(queries + feature * count + rows[:, None])
                b = tl.load(table + feature * table_tiles * TILE + columns[None, :])
                total = total + tl.abs(a - b) if KIND == GAPS else tl.maximum(total, tl.abs(a - b))
        scores = total + tl.load(bases + columns)[None, :]
        if GROUP == TILE:
            least = tl.min(scores, 1)
            tl.store(fine + tile * count + rows, least)
            best = tl.minimum(best, least)
        else:
            groups = tile * (TILE // GROUP) + tl.arange(0, TILE // GROUP)
            minima = tl.min(tl.reshape(scores, (TILE, TILE // GROUP, GROUP)), 2)
            tl.store(fine + groups[None, :] * count + rows[:, None], minima)
    if RUN > 1:
        tl.store(coarse + run * count + rows, best)


@triton.jit
def rescore(
    queries: tl.tensor, table: tl.tensor, bases: tl.tensor, owners: tl.tensor, starts: tl.tensor,
    scores: tl.tensor, cells: tl.int64, query_tiles: tl.int64, table_tiles: tl.int64,
    KIND: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """scores[i, j]: query owners[i] against reference starts[i] + j."""
    cell = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = cell < cells
    rows = tl.load(owners + cell // GROUP, inside, 0)
    columns = tl.load(starts + cell // GROUP, inside, 0) + cell % GROUP
    total = tl.zeros((TILE,), tl.float32)
    if KIND == PRODUCTS:
        for start in range(0, WIDTH, 32):
            features = start + tl.arange(0, 32)[None, :]
            left = tl.load(queries + rows[:, None] * WIDTH + features).to(tl.float32)
            right = tl.load(table + columns[:, None] * WIDTH + features).to(tl.float32)
            total += tl.sum(left * right, 1) * -2.0
    else:
        for feature in range(WIDTH):
            a = tl.load(queries + feature * query_tiles * TILE + rows)
            b = tl.load(table + feature * table_tiles * TILE + columns)
            total = total + tl.abs(a - b) if KIND == GAPS else tl.maximum(total, tl.abs(a - b))
    tl.store(scores + cell, total + tl.load(bases + columns), inside)
