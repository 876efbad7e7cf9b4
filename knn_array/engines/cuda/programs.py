"""Triton kernels for exact distances, selection and votes. Every offset is 64-bit.

Those that do float64 arithmetic must be compiled with fusion off.
"""

import triton
import triton.language as tl

from ...core import selection

ABSENT = tl.constexpr(selection.ABSENT)
LAST_KEY = tl.constexpr(2**63 - 1)
BLOCK = tl.constexpr(1024)  # One program of a plain pass takes this many values at a time.


@triton.jit
def program() -> tl.tensor:
    """Return this program's number, in 64 bits."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def key_of(values: tl.tensor) -> tl.tensor:
    """Return integers that order as the float64 values do, with -0 as 0."""
    bits = values.to(tl.int64, bitcast=True)
    return tl.where(bits < 0, -(bits & LAST_KEY), bits)


@triton.jit
def kth_of(keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Find the k-th smallest key by bisection.

    Both ends move to real keys, so ties end it early.
    """
    low, high = tl.min(keys), tl.max(keys)
    while low < high:
        below = keys <= (low >> 1) + (high >> 1) + (low & high & 1)
        if tl.sum(below.to(tl.int32)) >= k:
            high = tl.max(tl.where(below, keys, low))
        else:
            low = tl.min(tl.where(below, high, keys))
    return high


@triton.jit
def read(
    values: tl.tensor,
    scaling: tl.tensor,
    out: tl.tensor,
    size: tl.int64,
    width: tl.int64,
    SCALED: tl.constexpr,
) -> None:
    """Convert rows to float64, and apply their scaling if SCALED."""
    cells = program() * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(values + cells, cells < size, 0).to(tl.float64)
    if SCALED:
        row = scaling + cells // width * 2
        x = (x - tl.load(row, cells < size, 0.0)) / tl.load(row + 1, cells < size, 1.0)
    tl.store(out + cells, x, cells < size)


@triton.jit
def within(
    values: tl.tensor, flags: tl.tensor, size: tl.int64, each: tl.int64, limit: tl.int64
) -> None:
    """Flag each run of `each` values in which none is NaN or above the float64 bits `limit`."""
    highest = tl.zeros((BLOCK,), tl.int64)
    for start in range(program() * each, tl.minimum(size, (program() + 1) * each), BLOCK):
        cells = start + tl.arange(0, BLOCK)
        x = tl.load(values + cells, cells < size, 0).to(tl.float64)
        highest = tl.maximum(highest, x.to(tl.int64, bitcast=True) & LAST_KEY)
    tl.store(flags + program(), (tl.max(highest) <= limit).to(tl.uint8))


@triton.jit
def _features(first: tl.tensor, wanted: tl.tensor, VECTOR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the VECTOR values from each pointer on, which one instruction loads."""
    if VECTOR == 1:
        return (tl.load(first, wanted, 0),)
    else:
        block = tl.load(first[:, :, None] + tl.arange(0, VECTOR), wanted[:, :, None], 0)
        if VECTOR == 2:
            return tl.split(block)
        else:
            even, odd = tl.split(tl.reshape(block, (block.shape[0], block.shape[1], 2, 2)))
            a, c = tl.split(even)
            b, d = tl.split(odd)
            return a, b, c, d


@triton.jit
def exact(
    queries: tl.tensor,
    references: tl.tensor,
    scaling: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    columns: tl.int64,
    vectors: tl.int64,
    ADD: tl.constexpr,
    FINISH: tl.constexpr,
    SCALED: tl.constexpr,
    PARAMETERS: tl.constexpr,
    CHOSEN: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Write the contract's distances to the rows `ids` if CHOSEN, or else to all rows.

    ADD and FINISH are traced from a fold, which has up to three totals. A row has `vectors` times
    VECTOR features.
    """
    width = vectors * VECTOR
    across = (columns + WIDE - 1) // WIDE
    if VECTOR == 1:
        down, along = tl.arange(0, HIGH)[:, None], tl.arange(0, WIDE)[None, :]
    else:  # In one line of pairs, each vector is loaded by the thread that adds it.
        pairs = tl.arange(0, HIGH * WIDE)[None, :]
        down, along = pairs // WIDE, pairs % WIDE
    query = program() // across * HIGH + down
    column = program() % across * WIDE + along
    inside = (query < count) & (column < columns)
    if CHOSEN:
        row = tl.load(ids + query * columns + column, inside, ABSENT)
        wanted = row != ABSENT
    else:
        row = column
        wanted = column < columns
    if SCALED:
        shift = tl.load(scaling + 2 * row, wanted, 0.0)
        divisor = tl.load(scaling + 2 * row + 1, wanted, 1.0)
    first = tl.zeros(inside.shape, tl.float64)
    second, third = first, first
    UNROLLED: tl.constexpr = 1 if SCALED else VECTOR  # Divisions take many registers.
    # Most of a row of ids is padding, and a program that has nothing else skips the loop.
    for vector in tl.range(vectors * tl.max(wanted.to(tl.int64)), loop_unroll_factor=UNROLLED):
        loaded = _features(references + row * width + vector * VECTOR, wanted, VECTOR)
        for offset in tl.static_range(VECTOR):
            feature = vector * VECTOR + offset
            a = tl.load(queries + tl.minimum(query, count - 1) * width + feature)
            b = loaded[offset].to(tl.float64)
            if SCALED:
                b = (b - shift) / divisor
            weight = tl.load(weights + feature) if PARAMETERS else a
            extent = tl.load(weights + width + feature) if PARAMETERS == 2 else a
            first, second, third = ADD(a, b, weight, extent, first, second, third)
    distances = tl.where(wanted, FINISH(width.to(tl.float64), first, second, third), float("inf"))
    tl.store(out + query * columns + column, distances, inside)


@triton.jit
def keep_smallest(
    values: tl.tensor,
    ids: tl.tensor,
    kept: tl.tensor,
    kept_ids: tl.tensor,
    length: tl.int64,
    k: tl.int64,
    NUMBERED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Keep the k smallest of each CHUNK of each row, in the order that they stand in, then padding.

    The earlier wins a tie. Unless NUMBERED, the ids are the columns.
    """
    chunks = (length + CHUNK - 1) // CHUNK
    slots = tl.arange(0, CHUNK)
    columns = program() % chunks * CHUNK + slots
    cells = program() // chunks * length + columns
    inside = columns < length
    x = tl.load(values + cells, inside, float("inf"))
    numbers = (
        tl.load(ids + cells, inside, ABSENT) if NUMBERED else tl.where(inside, columns, ABSENT)
    )
    keys = tl.where(numbers == ABSENT, LAST_KEY, key_of(x))
    kth = kth_of(keys, k)
    capacity = k - tl.sum((keys < kth).to(tl.int32))
    keep = (keys < kth) | ((keys == kth) & (tl.cumsum((keys == kth).to(tl.int32)) <= capacity))
    targets = program() * k + tl.cumsum(keep.to(tl.int32)) - 1
    tl.store(kept + targets, x, keep)
    tl.store(kept_ids + targets, numbers, keep)


@triton.jit
def rank(
    values: tl.tensor,
    ids: tl.tensor,
    ranked: tl.tensor,
    ranked_ids: tl.tensor,
    width: tl.int64,
    k: tl.int64,
    SIDE: tl.constexpr,
) -> None:
    """Write the first k of one row by (value, id). Each entry counts those before it."""
    row = program() * width
    slots = tl.arange(0, SIDE)
    used = width * 0
    for start in range(0, width, SIDE):
        present = tl.load(ids + row + start + slots, start + slots < width, ABSENT) != ABSENT
        used = tl.maximum(used, tl.max(tl.where(present, start + slots + 1, 0)))
    for start in range(0, tl.maximum(used, k), SIDE):
        own = start + slots
        x = tl.load(values + row + own, own < width, float("inf"))
        numbers = tl.load(ids + row + own, own < width, ABSENT)
        keys = key_of(x)
        before = tl.zeros((SIDE,), tl.int64)
        for j in range(used):
            key = key_of(tl.load(values + row + j))
            number = tl.load(ids + row + j)
            earlier = (number < numbers) | ((number == numbers) & (j < own))
            before += ((key < keys) | ((key == keys) & earlier)).to(tl.int64)
        before = tl.where(own < used, before, own)
        tl.store(ranked + program() * k + before, x, before < k)
        tl.store(ranked_ids + program() * k + before, numbers, before < k)


@triton.jit
def add_in_order(terms: tl.tensor, totals: tl.tensor, count: tl.int64, width: tl.int64) -> None:
    """Add up each row of `terms` from left to right."""
    rows = program() * 128 + tl.arange(0, 128)
    total = tl.load(terms + rows * width, rows < count)
    for j in range(1, width):
        total += tl.load(terms + rows * width + j, rows < count)
    tl.store(totals + rows, total, rows < count)


@triton.jit
def totals_for(
    codes: tl.tensor, weights: tl.tensor, wanted: tl.tensor, k: tl.int64, WEIGHTED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return one query's weight for each wanted code and its whole weight, added in order."""
    totals = tl.zeros(wanted.shape, tl.float64)
    whole = tl.zeros((), tl.float64)
    for j in range(k):
        weight = tl.load(weights + j) if WEIGHTED else tl.full((), 1.0, tl.float64)
        totals += tl.where(wanted == tl.load(codes + j), weight, 0.0)
        whole += weight
    return totals, whole


@triton.jit
def add_by_code(
    codes: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    k: tl.int64,
    count: tl.int64,
    WEIGHTED: tl.constexpr,
) -> None:
    """Write each query's total weight for each of `count` codes."""
    across = (count + 31) // 32
    query = program() // across
    wanted = program() % across * 32 + tl.arange(0, 32)
    totals, _ = totals_for(codes + query * k, weights + query * k, wanted, k, WEIGHTED)
    tl.store(out + query * count + wanted, totals, wanted < count)


@triton.jit
def winners(
    codes: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    k: tl.int64,
    nearest: tl.int64,
    WEIGHTED: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Write each query's winning code. With `nearest`, a tie goes to the nearest neighbour's."""
    row = program() * k
    slots = tl.arange(0, SLOTS)
    own = tl.load(codes + row + slots, slots < k, 0)
    heard = slots < k
    totals, whole = totals_for(codes + row, weights + row, own, k, WEIGHTED)
    if WEIGHTED:
        heard &= tl.load(weights + row + slots, slots < k, 0.0) > 0.0
    shares = tl.where(heard, totals / whole, 0.0)
    best = heard & (shares == tl.max(shares))
    best &= (nearest == 0) | (slots == tl.min(tl.where(best, slots, SLOTS)))
    tl.store(out + program(), tl.min(tl.where(best, own, tl.max(own))))
