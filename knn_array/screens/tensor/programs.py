"""The tensor screen's Triton kernels.

A tile's rows are dealt to LANES cells, and a group is one lane of a run of tiles. For each query
and group, a scan keeps the best cell's score and tile, and the second best cell's score.
"""

import triton
import triton.language as tl

from ...engines.cuda.programs import ABSENT, kth_of, program

# A table holds float16 or int8 rows for products, or float32 columns for gaps.
HALVES, BYTES, GAPS, LARGEST_GAP = (tl.constexpr(kind) for kind in range(4))
LANES = tl.constexpr(8)  # with this many, each thread holds whole cells of a product
ROWS = tl.constexpr(32)  # that one program encodes
SMALLEST_NORMAL = tl.constexpr(2.0**-14)  # of float16


@triton.jit
def _points(
    rows: tl.tensor, shift: tl.tensor, divisor: tl.tensor, frame: tl.tensor, present: tl.tensor,
    columns: tl.tensor, width: tl.int64, box: tl.tensor, SCALED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    inside = present & (columns < width)
    x = tl.load(rows + columns, inside, 0).to(tl.float64)
    if SCALED:
        x = (x - shift) / divisor
    centre, factor = (
        tl.load(frame + columns, columns < width),
        tl.load(frame + width + columns, columns < width),
    )
    return tl.where(inside, tl.minimum(tl.maximum((x - centre) * factor, -box), box), 0.0)


@triton.jit
def encode(
    values: tl.tensor, scaling: tl.tensor, ids: tl.tensor, frame: tl.tensor, table: tl.tensor,
    terms: tl.tensor, sums: tl.tensor, first: tl.int64, count: tl.int64, width: tl.int64,
    total: tl.int64, box: tl.int64, KIND: tl.constexpr, WIDTH: tl.constexpr, SCALED: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> None:  # fmt: skip
    """Gather, centre, clip and round `count` rows into the table from `first` on, then padding.

    `terms` gets each row's base and scale. `sums` gets its squared length and squared loss, or
    for gaps 0 and its 1-norm. `frame` holds the centre and the factors.
    """
    own = program() * ROWS + tl.arange(0, ROWS)
    present, slots, edge = own < count, first + own, box.to(tl.float64, bitcast=True)
    chosen = tl.load(ids + own, present, 0) if CHOSEN else own
    rows, here = values + chosen[:, None] * width, present[:, None]
    shift = tl.load(scaling + 2 * chosen[:, None], here, 0.0) if SCALED else edge
    divisor = tl.load(scaling + 2 * chosen[:, None] + 1, here, 1.0) if SCALED else edge
    scale = tl.full((ROWS,), 1.0, tl.float32)
    if KIND == BYTES:
        peak = tl.full((ROWS,), 2.0**-20, tl.float64)
        for start in range(0, WIDTH, 16):
            x = _points(
                rows,
                shift,
                divisor,
                frame,
                here,
                start + tl.arange(0, 16)[None, :],
                width,
                edge,
                SCALED,
            )
            peak = tl.maximum(peak, tl.max(tl.abs(x), 1))
        scale = (peak / 127).to(tl.float32)
    squares, losses = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS,), tl.float64)
    for start in range(0, WIDTH, 16):
        columns = start + tl.arange(0, 16)[None, :]
        x = _points(rows, shift, divisor, frame, here, columns, width, edge, SCALED)
        if KIND >= GAPS:
            tl.store(table + columns * total + slots[:, None], x.to(tl.float32), columns < width)
            losses += tl.sum(tl.abs(x), 1)
        else:
            if KIND == BYTES:
                codes = tl.floor(x / scale[:, None].to(tl.float64) + 0.5).to(tl.int8)
            else:
                codes = tl.where(tl.abs(x) < SMALLEST_NORMAL, 0.0, x).to(tl.float32).to(tl.float16)
            tl.store(table + slots[:, None] * WIDTH + columns, codes)
            kept = codes.to(tl.float32).to(tl.float64) * scale[:, None].to(tl.float64)
            squares += tl.sum(kept * kept, 1)
            losses += tl.sum((x - kept) * (x - kept), 1)
    tl.store(terms + slots, tl.where(present, squares.to(tl.float32), float("inf")))
    tl.store(terms + total + slots, scale)
    tl.store(sums + own, squares, present)
    tl.store(sums + count + own, losses, present)


@triton.jit
def allowed(keys: tl.tensor, lows: tl.tensor, highs: tl.tensor, FILTER: tl.constexpr) -> tl.tensor:
    """FILTER is 1 to take the keys inside the intervals, and 2 for those outside."""
    inside = (keys >= lows) & (keys < highs)
    return inside if FILTER == 1 else ~inside & (keys >= 0)


@triton.jit
def scan(
    queries: tl.tensor, query_terms: tl.tensor, table: tl.tensor, terms: tl.tensor,
    bests: tl.tensor, keys: tl.tensor, intervals: tl.tensor,
    query_tiles: tl.int64, tiles: tl.int64, run_tiles: tl.int64,
    KIND: tl.constexpr, WIDTH: tl.constexpr, HIGH: tl.constexpr, WIDE: tl.constexpr,
    STEP: tl.constexpr, FILTER: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of queries against one run of tiles. `bests` is (3, queries, groups)."""
    run = program() // query_tiles  # neighbouring programs share references, through the L2 cache
    rows, count = program() % query_tiles * HIGH + tl.arange(0, HIGH), query_tiles * HIGH
    best = tl.full((HIGH, LANES), float("inf"), tl.float32)
    second, where = best, tl.zeros((HIGH, LANES), tl.int32)
    gain = tl.load(query_terms + count + rows)[:, None] * -2.0 if KIND == BYTES else -2.0
    if KIND < GAPS and WIDTH == STEP:
        whole = tl.load(queries + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    for tile in range(run * run_tiles, tl.minimum(tiles, (run + 1) * run_tiles)):
        columns = tile * WIDE + tl.arange(0, WIDE)
        base = tl.load(terms + columns)[None, :]  # before the product, so that nothing waits for it
        total = tl.zeros((HIGH, WIDE), tl.int32 if KIND == BYTES else tl.float32)
        if KIND >= GAPS:
            for feature in range(WIDTH):
                a = tl.load(queries + feature * count + rows[:, None])
                b = tl.load(table + feature * tiles * WIDE + columns[None, :])
                total = total + tl.abs(a - b) if KIND == GAPS else tl.maximum(total, tl.abs(a - b))
            scores = total + base
        else:
            scale = tl.load(terms + tiles * WIDE + columns)[None, :] if KIND == BYTES else 1.0
            for start in range(0, WIDTH, STEP):
                features = start + tl.arange(0, STEP)
                left = (
                    whole
                    if WIDTH == STEP
                    else tl.load(queries + rows[:, None] * WIDTH + features[None, :])
                )
                right = tl.load(table + columns[None, :] * WIDTH + features[:, None])
                total = tl.dot(left, right, total, out_dtype=total.dtype)
            scores = total.to(tl.float32) * scale * gain + base
        if FILTER:
            lows, highs = (
                tl.load(intervals + rows)[:, None],
                tl.load(intervals + count + rows)[:, None],
            )
            scores = tl.where(
                allowed(tl.load(keys + columns)[None, :], lows, highs, FILTER), scores, float("inf")
            )
        least = tl.min(tl.reshape(scores, (HIGH, WIDE // LANES, LANES)), 1)
        second = tl.minimum(second, tl.maximum(best, least))
        where = tl.where(least < best, tl.cast(tile, tl.int32), where)
        best = tl.minimum(best, least)
    groups = (tiles + run_tiles - 1) // run_tiles * LANES
    cells = bests + rows[:, None] * groups + run * LANES + tl.arange(0, LANES)[None, :]
    tl.store(cells, best)
    tl.store(cells + count * groups, second)
    tl.store(cells + 2 * count * groups, where.to(tl.float32, bitcast=True))


@triton.jit
def kth_best(
    bests: tl.tensor, out: tl.tensor, groups: tl.int64, k: tl.int64, SLOTS: tl.constexpr
) -> None:
    slots = tl.arange(0, SLOTS)
    bits = tl.load(bests + program() * groups + slots, slots < groups, float("inf")).to(
        tl.int32, bitcast=True
    )
    kth = kth_of(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), k)
    score = tl.where(kth < 0, kth ^ 0x7FFFFFFF, kth).to(tl.float32, bitcast=True)
    tl.store(out + program(), tl.where((k > 0) & (k <= groups), score, float("inf")).to(tl.float64))


@triton.jit
def _cell_scores(
    queries: tl.tensor, query_terms: tl.tensor, table: tl.tensor, terms: tl.tensor,
    rows: tl.tensor, count: tl.int64, total: tl.int64, KIND: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums = tl.zeros((rows.shape[0], 32), tl.float32)
    for start in range(0, WIDTH, 32):
        features = start + tl.arange(0, 32)[None, :]
        if KIND >= GAPS:
            a = tl.load(queries + features * count + program(), features < WIDTH, 0.0)
            b = tl.load(table + features * total + rows[:, None], features < WIDTH, 0.0)
            sums = sums + tl.abs(a - b) if KIND == GAPS else tl.maximum(sums, tl.abs(a - b))
        else:
            a = tl.load(queries + program() * WIDTH + features).to(tl.float32)
            sums += a * tl.load(table + rows[:, None] * WIDTH + features).to(tl.float32)
    scores = tl.max(sums, 1) if KIND == LARGEST_GAP else tl.sum(sums, 1)
    if KIND < GAPS:
        scores *= tl.load(terms + total + rows) * (tl.load(query_terms + count + program()) * -2.0)
    return scores + tl.load(terms + rows)


@triton.jit
def append(
    passing: tl.tensor, numbers: tl.tensor, ids: tl.tensor, held: tl.tensor, room: tl.int64
) -> tuple[tl.tensor, tl.tensor]:
    """Add to the candidates. Returns their count, which may pass `room`, and their slots."""
    slots = held + tl.cumsum(passing.to(tl.int32)) - 1
    fits = passing & (slots < room)
    tl.store(ids + slots, tl.load(numbers, fits), fits)
    return held + tl.sum(passing.to(tl.int32)), slots


@triton.jit
def close(ids: tl.tensor, horizon: tl.tensor, held: tl.tensor, room: tl.int64) -> None:
    """Pad the candidates, and withdraw the horizon if they have outgrown their room."""
    for start in range(held, room, 32):
        slots = start + tl.arange(0, 32)
        tl.store(ids + slots, tl.full((32,), ABSENT, tl.int64), slots < room)
    tl.store(horizon, float("-inf"), held > room)


@triton.jit
def reopen(
    queries: tl.tensor,
    query_terms: tl.tensor,
    table: tl.tensor,
    terms: tl.tensor,
    bests: tl.tensor,
    members: tl.tensor,
    thresholds: tl.tensor,
    horizons: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    opened: tl.tensor,
    keys: tl.tensor,
    intervals: tl.tensor,
    count: tl.int64,
    tiles: tl.int64,
    run_tiles: tl.int64,
    room: tl.int64,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    FILTER: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One query's candidates, from each passing group's best cell, or from all its cells if the
    second best passes too. `opened` counts the cells."""
    groups = (tiles + run_tiles - 1) // run_tiles * LANES
    own, threshold = bests + program() * groups, tl.load(thresholds + program()).to(tl.float32)
    held, cells, found = room * 0, room * 0, ids + program() * room
    for start in range(0, groups, 128):
        some = start + tl.arange(0, 128)
        waiting = tl.where(
            tl.load(own + some, some < groups, float("inf")) <= threshold, some, groups
        )
        group = tl.min(waiting)
        while (group < groups) & (held <= room):
            first = (
                tl.load(own + 2 * count * groups + group).to(tl.int32, bitcast=True).to(tl.int64)
            )
            stop = first + 1
            if tl.load(own + count * groups + group) <= threshold:
                first = group // LANES * run_tiles
                stop = tl.minimum(first + run_tiles, tiles)
            for tile in range(first, stop):
                rows = tile * WIDE + group % LANES + tl.arange(0, WIDE // LANES) * LANES
                score = _cell_scores(
                    queries, query_terms, table, terms, rows, count, tiles * WIDE, KIND, WIDTH
                )
                if FILTER:
                    low, high = (
                        tl.load(intervals + program()),
                        tl.load(intervals + count + program()),
                    )
                    score = tl.where(
                        allowed(tl.load(keys + rows), low, high, FILTER), score, float("inf")
                    )
                held, slots = append(score <= threshold, members + rows, found, held, room)
                tl.store(
                    scores + program() * room + slots, score, (score <= threshold) & (slots < room)
                )
            cells += stop - first
            group = tl.min(tl.where(waiting > group, waiting, groups))
    close(found, horizons + program(), held, room)
    tl.store(opened + program(), cells)
