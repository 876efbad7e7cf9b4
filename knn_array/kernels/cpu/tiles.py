"""The integer arithmetic of each instruction set, and the one generator that tiles it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .compiling import target
from .sources import CACHE_LINE
from .vectors import I8, I16, I32, I64, Memory, Value, Variable, Vectors, shaped, traced

PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Tile:
    """`rows` queries against a panel of `vectors` vectors, `group` bytes of each at a step."""

    vector_bytes: int
    rows: int
    vectors: int
    step: Callable[[Vectors, Value, Value, Value], Value]  # total, references, query -> total
    widen: Callable[[Vectors, Value], Value] = lambda v, total: total  # to one int32 a reference
    group: int = 4
    bits: int = 8  # of a code
    peak: int = 127  # the largest code
    offset: int = 0  # added to references' codes, where the instruction wants them unsigned
    segment: int = 1 << 20  # the most steps before totals are widened
    halves: int = 1  # totals that a step's codes are divided between
    limit: float = 1e9  # on the length of the codes that meet in one total

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.group

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def features(self) -> int:
        """In one step."""
        return 8 * self.group // self.bits


def _avx2_dot(v: Vectors, total: Value, references: Value, query: Value) -> Value:
    products = v.call("llvm.x86.avx2.pmadd.ub.sw", shaped(I16, 16), references, query)
    return (total.bits_as(I16, 16) + products).bits_as(I32, 8)


def _avx2_widen(v: Vectors, total: Value) -> Value:
    halves, ones = total.bits_as(I16, 16), v.constant(1, I16, 16)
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


# AVX2 adds in 16 bits, and wraps. Codes up to 90 keep its pairs of products from saturating,
# and segments no longer than 181 keep a total below 2 ** 15 (Cauchy-Schwarz), so it is exact.
# Likewise, 16-bit codes no longer than 46,000 keep a total below 2 ** 31.
TILES = {
    "avx512_dot": Tile(64, 8, 2, _vnni_dot, offset=128),
    "avxvnni_dot": Tile(32, 6, 2, _vnni_dot, offset=128),
    "avx2_dot": Tile(
        32, 6, 2, _avx2_dot, _avx2_widen, peak=90, offset=90, segment=32, halves=2, limit=181
    ),
    "arm_dot": Tile(16, 4, 4, _arm_dot),
    "avx512_words": Tile(64, 8, 2, _x86_words, bits=16, peak=32000, limit=46000),
    "avx2_words": Tile(32, 6, 2, _x86_words, bits=16, peak=32000, limit=46000),
    "avx512_gaps": Tile(64, 8, 2, _x86_gaps, _even_lanes, group=8),
    "avx2_gaps": Tile(32, 6, 2, _x86_gaps, _even_lanes, group=8),
    "arm_gaps": Tile(16, 4, 4, _arm_gaps),
}
_NEEDS = {
    "avx512": {"+avx512vnni", "+avx512bw"},
    "avxvnni": {"+avxvnni", "+avx2", "+fma"},
    "avx2": {"+avx2", "+fma"},
    "arm": {"+dotprod"},
}


def runnable_tiles(operation: str) -> list[str]:
    """The names of the tiles for "dot", "words" or "gaps" that this CPU runs, best first."""
    triple, _, listed = target()
    features = set(listed.split(","))
    if triple.startswith("arm64-apple"):  # LLVM lists no features there; every Apple CPU has it
        features.add("+dotprod")
    names = (f"{family}_{operation}" for family, needs in _NEEDS.items() if needs <= features)
    return [name for name in names if name in TILES]


def _segment(
    v: Vectors, tile: Tile, panel: Memory, queries: list[Memory], start: Value,
    first: Value | int, stop: Value,
) -> list[Value]:  # fmt: skip
    """The totals over some steps, query by query and vector by vector."""
    size = tile.vector_bytes
    starts = [codes.load(start) if tile.offset else v.constant(0, I32) for codes in queries]
    totals = [[Variable(value.spread(size // 4)) for _ in range(tile.vectors)] for value in starts]
    with v.loop(first, stop) as step:
        here = panel.at(step * (tile.vectors * size))
        if len(queries) == 1:  # one query waits for memory, so fetch more than the hardware would
            for line in range(0, tile.vectors * size, CACHE_LINE):
                v.prefetch(here.at(PREFETCH_BYTES + line))
        references = [here.load(i * size, size) for i in range(tile.vectors)]
        for codes, row in zip(queries, totals, strict=True):
            query = codes.load(step).spread(tile.lanes).bits_as(I8, size)
            for total, vector in zip(row, references, strict=True):
                total.set(tile.step(v, total.get(), vector, query))
    return [total.get() for row in totals for total in row]


def _store(v: Vectors, tile: Tile, parts: list[Value], out: Memory, add: bool) -> None:
    for cell, part in enumerate(parts):
        place, total = cell * tile.lanes, tile.widen(v, part)
        out.store(place, total + out.load(place, tile.lanes) if add else total)


def segment_length(steps: Value, segments: Value) -> Value:
    return (steps + segments - 1) // segments


@traced()
def multiply(
    v: Vectors, name: str, codes: Memory, query_codes: Memory, chosen: Memory,
    first: Value, rows: Value, start: Value, stop: Value, totals: Memory,
) -> None:  # fmt: skip
    """totals[panel - start, i] for the query chosen[first + i]. `rows` is 1 or the tile's.

    A query's codes are followed by the value that each segment's totals start from.
    """
    tile, steps, stride = TILES[name], codes.shape[1], query_codes.shape[1]
    segments, group = stride - steps, query_codes.at(0, I32 if tile.group == 4 else I64)
    length = segment_length(steps, segments)
    for height in (1, tile.rows):
        with v.when(rows == height):
            queries = [group.at(chosen.load(first + row) * stride) for row in range(height)]
            with v.loop(start, stop) as panel:
                here = codes.at(panel * steps * (tile.panel * tile.group))
                out = totals.at((panel - start) * (tile.rows * tile.panel))
                _store(v, tile, _segment(v, tile, here, queries, steps, 0, length), out, add=False)
                if tile.halves > 1:
                    with v.loop(1, segments) as segment:
                        v.forget_memory()
                        span = segment * length, v.minimum((segment + 1) * length, steps)
                        parts = _segment(v, tile, here, queries, steps + segment, *span)
                        _store(v, tile, parts, out, add=True)
                v.forget_memory()
