"""The integer arithmetic of each instruction set, and the one generator that tiles it."""

from ...engines.host.kernels.inputs import CACHE_LINE
from ...engines.host.kernels.vectors import (
    I8,
    I16,
    I32,
    I64,
    Memory,
    Value,
    Variable,
    Vectors,
    shaped,
    traced,
)
from .layout import TILES

# A scan for one query fetches the codes this far ahead.
PREFETCH_BYTES = 4096


def _avx2_dot(v: Vectors, total: Value, references: Value, query: Value) -> Value:
    products = v.call("llvm.x86.avx2.pmadd.ub.sw", shaped(I16, 16), references, query)
    return (total.bits_as(I16, 16) + products).bits_as(I32, 8)


def _avx2_widen(v: Vectors, total: Value) -> Value:
    halves = total.bits_as(I16, 16)
    ones = v.constant(1, I16, 16)
    return v.call("llvm.x86.avx2.pmadd.wd", shaped(I32, 8), halves, ones)


def _vnni_dot(v: Vectors, total: Value, references: Value, query: Value) -> Value:
    # LLVM upgrades this older signature, which takes the bytes as int32, when it reads the IR.
    operands = (x.bits_as(I32, total.lanes) for x in (references, query))
    return v.call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", total.llvm.type, total, *operands)


def _x86_words(v: Vectors, total: Value, references: Value, query: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.wd" if total.lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
    operands = (x.bits_as(I16, 2 * total.lanes) for x in (references, query))
    return total + v.call(name, total.llvm.type, *operands)


def _arm_dot(v: Vectors, total: Value, references: Value, query: Value) -> Value:
    return v.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.llvm.type, total, references, query)


def _x86_gaps(v: Vectors, total: Value, references: Value, query: Value) -> Value:
    name = "llvm.x86.avx2.psad.bw" if query.lanes == 32 else "llvm.x86.avx512.psad.bw.512"
    gaps = v.call(name, shaped(I64, query.lanes // 8), references, query)
    return total + gaps.bits_as(I32, total.lanes)


def _even_lanes(v: Vectors, total: Value) -> Value:
    return total.shuffle(range(0, total.lanes, 2))


def _arm_gaps(v: Vectors, total: Value, references: Value, query: Value) -> Value:
    gaps = v.call("llvm.aarch64.neon.uabd.v16i8", query.llvm.type, references, query)
    ones = v.constant(1, I8, 16)
    return v.call("llvm.aarch64.neon.udot.v4i32.v16i8", total.llvm.type, total, gaps, ones)


def _same(v: Vectors, total: Value) -> Value:
    return total


# Each tile has a function that adds a step to a total, and one that makes it an int32 a row.
INSTRUCTIONS = frozendict(
    {
        "avx512_dot": (_vnni_dot, _same),
        "avxvnni_dot": (_vnni_dot, _same),
        "avx2_dot": (_avx2_dot, _avx2_widen),
        "arm_dot": (_arm_dot, _same),
        "avx512_words": (_x86_words, _same),
        "avx2_words": (_x86_words, _same),
        "avx512_gaps": (_x86_gaps, _even_lanes),
        "avx2_gaps": (_x86_gaps, _even_lanes),
        "arm_gaps": (_arm_gaps, _same),
    }
)


def _segment(
    v: Vectors,
    name: str,
    panel: Memory,
    queries: list[Memory],
    start: Value,
    first: Value | int,
    stop: Value,
) -> list[Value]:
    """Return the totals over some steps, query by query and vector by vector."""
    tile = TILES[name]
    size = tile.vector_bytes
    starts = [codes.load(start) if tile.offset else v.constant(0, I32) for codes in queries]
    totals = [[Variable(value.spread(size // 4)) for _ in range(tile.vectors)] for value in starts]
    with v.loop(first, stop) as step:
        here = panel.at(step * (tile.vectors * size))
        # One query waits for memory, so more is fetched than the hardware would.
        if len(queries) == 1:
            for line in range(0, tile.vectors * size, CACHE_LINE):
                v.prefetch(here.at(PREFETCH_BYTES + line))
        references = [here.load(i * size, size) for i in range(tile.vectors)]
        for codes, row in zip(queries, totals, strict=True):
            query = codes.load(step).spread(tile.lanes).bits_as(I8, size)
            for total, vector in zip(row, references, strict=True):
                total.set(INSTRUCTIONS[name][0](v, total.get(), vector, query))
    return [total.get() for row in totals for total in row]


def _store(v: Vectors, name: str, parts: list[Value], out: Memory, add: bool) -> None:
    for cell, part in enumerate(parts):
        total = INSTRUCTIONS[name][1](v, part)
        start = cell * total.lanes
        out.store(start, total + out.load(start, total.lanes) if add else total)


def segment_length(steps: Value, segments: Value) -> Value:
    """Return the number of steps in each segment but the last."""
    return (steps + segments - 1) // segments


@traced()
def multiply(
    v: Vectors,
    name: str,
    codes: Memory,
    query_codes: Memory,
    chosen: Memory,
    first: Value,
    rows: Value,
    start: Value,
    stop: Value,
    totals: Memory,
) -> None:
    """Write totals[panel - start, i] for the query chosen[first + i]. `rows` is 1 or the tile's.

    A query's codes are followed by the value that each segment's totals start from.
    """
    tile = TILES[name]
    steps = codes.shape[1]
    stride = query_codes.shape[1]
    segments = stride - steps
    group = query_codes.at(0, I32 if tile.group == 4 else I64)
    length = segment_length(steps, segments)
    for height in (1, tile.rows):
        with v.when(rows == height):
            queries = [group.at(chosen.load(first + row) * stride) for row in range(height)]
            with v.loop(start, stop) as panel:
                here = codes.at(panel * steps * (tile.panel * tile.group))
                out = totals.at((panel - start) * (tile.rows * tile.panel))
                _store(v, name, _segment(v, name, here, queries, steps, 0, length), out, add=False)
                if tile.halves > 1:
                    with v.loop(1, segments) as segment:
                        v.forget_memory()
                        span = segment * length, v.minimum((segment + 1) * length, steps)
                        parts = _segment(v, name, here, queries, steps + segment, *span)
                        _store(v, name, parts, out, add=True)
                v.forget_memory()
