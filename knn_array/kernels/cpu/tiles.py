"""The byte arithmetic of each instruction set, and the one generator that tiles it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba import types

from .compiling import target
from .vectors import F32, I8, I16, I32, I64, Memory, Value, Variable, Vectors, shaped, traced

# Each row's numbers, in a panel or in a group of queries. Their meaning is in encoding.py.
SCALE, SQUARE, RESIDUAL, STATS = 0, 1, 2, 3
# A pair passes where SQUARE * U - RESIDUAL * V - SCALE * total - W is negative.
U, V, W, TERMS = 0, 1, 2, 3
# Masks of hits are packed in words of this many bits.
WORD, MASK_WORDS = 64, 4


@dataclass(frozen=True)
class Tile:
    """`rows` queries against a panel of `vectors` vectors, `group` features at a step."""

    vector_bytes: int
    rows: int
    vectors: int
    step: Callable[[Vectors, Value, Value, Value], Value]  # total, references, query -> total
    widen: Callable[[Vectors, Value], Value] = lambda v, total: total  # to one int32 a reference
    group: int = 4
    peak: int = 127  # the largest code
    offset: int = 0  # added to references' codes, where the instruction wants them unsigned
    segment: int = 1 << 20  # the most steps before totals are widened
    limit: float = 1e9  # on the length of the codes that meet in one total

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.group

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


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
TILES = {
    "avx512_dot": Tile(64, 8, 2, _vnni_dot, offset=128),
    "avxvnni_dot": Tile(32, 6, 2, _vnni_dot, offset=128),
    "avx2_dot": Tile(32, 6, 2, _avx2_dot, _avx2_widen, peak=90, offset=90, segment=25, limit=181),
    "arm_dot": Tile(16, 4, 4, _arm_dot),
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
    """The names of the tiles for "dot" or "gaps" that this CPU runs, best first."""
    triple, _, listed = target()
    features = set(listed.split(","))
    if triple.startswith("arm64-apple"):  # LLVM lists no features there; every Apple CPU has it
        features.add("+dotprod")
    names = (f"{family}_{operation}" for family, needs in _NEEDS.items() if needs <= features)
    return [name for name in names if name in TILES]


def _segment(
    v: Vectors, tile: Tile, rows: int, panel: Memory, queries: Memory, starts: Memory,
    first: Any, stop: Value,
) -> list[Value]:  # fmt: skip
    """The int32 totals over some steps, query by query and vector by vector."""
    words, group = tile.vector_bytes // 4, I32 if tile.group == 4 else I64
    totals = [
        [Variable(starts.load(row).spread(words)) for _ in range(tile.vectors)]
        for row in range(rows)
    ]
    with v.loop(first, stop) as step:
        here = panel.at(step * (tile.vectors * tile.vector_bytes))
        references = [
            here.load(i * tile.vector_bytes, tile.vector_bytes) for i in range(tile.vectors)
        ]
        for row in range(rows):
            query = queries.at(0, group).load(step * rows + row).spread(tile.lanes)
            for total, vector in zip(totals[row], references, strict=True):
                total.set(tile.step(v, total.get(), vector, query.bits_as(I8, tile.vector_bytes)))
    return [tile.widen(v, total.get()) for row in totals for total in row]


def _test(v: Vectors, tile: Tile, totals: list[Value], stats: Memory, terms: Memory) -> list[Value]:
    """For each total, an int32 vector that is negative where the pair passes."""
    signs = []
    for cell, total in enumerate(totals):
        row, vector = divmod(cell, tile.vectors)
        scale, square, residual = (
            stats.load(i * tile.panel + vector * tile.lanes, tile.lanes) for i in range(STATS)
        )
        u, minus_v, minus_w = (terms.load(row * TERMS + i) for i in range(TERMS))
        margin = v.fma(residual, minus_v, v.fma(square, u, minus_w))
        signs.append(v.fma(-scale, total.to(F32), margin).bits_as(I32, tile.lanes))
    return signs


@traced(types.int64)
def next_hit(
    v: Vectors, name: str, references: list[Memory], queries: list[Memory], terms: Memory,
    group: Value, start: Value, stop: Value, totals: Memory, masks: Memory,
) -> Value:  # fmt: skip
    """Scan panels until a pair passes. Returns that panel, with its totals and masks, or `stop`."""
    tile = TILES[name]
    (codes, stats), (query_codes, starts) = references, queries
    steps, segments = codes.shape[1], starts.shape[1]
    length = Value(v, v.builder.sdiv((steps + segments - 1).llvm, segments.llvm))
    panel, end = Variable(start), Variable(stop)
    for rows, whole in ((tile.rows, True), (tile.rows, False), (1, False)):
        cells = range(0, rows * tile.panel, tile.lanes)
        usual = (segments == 1) if whole else (segments > 1)
        with v.when((starts.shape[2] == rows) & (usual if rows > 1 else True)):
            own_codes = query_codes.at(group * steps * (rows * tile.group))
            own_starts, own_terms = (
                starts.at(group * segments * rows),
                terms.at(group * (rows * TERMS)),
            )
            with v.repeat(lambda: panel.get() < end.get()):
                here = codes.at(panel.get() * steps * (tile.panel * tile.group))
                if whole:
                    sums = _segment(v, tile, rows, here, own_codes, own_starts, 0, steps)
                else:
                    for cell in cells:
                        totals.store(cell, v.constant(0, I32, tile.lanes))
                    with v.loop(0, segments) as segment:
                        first = segment * length
                        span = (
                            own_starts.at(segment * rows),
                            first,
                            v.minimum(first + length, steps),
                        )
                        parts = _segment(v, tile, rows, here, own_codes, *span)
                        for cell, part in zip(cells, parts, strict=True):
                            totals.store(cell, totals.load(cell, tile.lanes) + part)
                    sums = [totals.load(cell, tile.lanes) for cell in cells]
                own_stats = stats.at(panel.get() * (STATS * tile.panel))
                if whole:
                    for cell, total in zip(cells, sums, strict=True):
                        totals.store(cell, total)
                signs = _test(v, tile, sums, own_stats, own_terms)
                combined = signs[0]
                for sign in signs[1:]:
                    combined = combined | sign
                hit = (combined < 0).mask() != 0
                with v.builder.if_else(hit.llvm, likely=False) as (passed, failed):
                    with passed:
                        _store_masks(v, signs, masks)
                        end.set(panel.get())
                    with failed:
                        panel.set(panel.get() + 1)
    return panel.get()


def _store_masks(v: Vectors, signs: list[Value], masks: Memory) -> None:
    words = [v.constant(0, I64)] * MASK_WORDS
    for position, sign in enumerate(signs):
        word, bit = divmod(position * sign.lanes, WORD)
        words[word] = words[word] | ((sign < 0).mask() << bit)
    for position, word_value in enumerate(words):
        masks.store(position, word_value)
