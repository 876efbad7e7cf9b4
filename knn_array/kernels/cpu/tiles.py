"""The byte arithmetic of each instruction set, and the one generator that tiles it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from numba import types

from .compiling import target
from .vectors import F32, I8, I16, I32, I64, Memory, Value, Variable, Vectors, shaped, traced

# Each row's numbers, in a panel or in a group of queries. Their meaning is in encoding.py.
SCALE, SQUARE, RESIDUAL, STATS = 0, 1, 2, 3
# A query's numbers. A pair passes where GAIN * SCALE * total + BASE > SQUARE - REACH * RESIDUAL.
GAIN, BASE, REACH, TERMS = 0, 1, 2, 3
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


def _totals(
    v: Vectors, tile: Tile, rows: int, panel: Memory, queries: Memory, starts: Memory,
    first: Value, stop: Value,
) -> list[Value]:  # fmt: skip
    """The totals over some steps, query by query and vector by vector."""
    size, group = tile.vector_bytes, I32 if tile.group == 4 else I64
    totals = [
        [Variable(starts.load(row).spread(size // 4)) for _ in range(tile.vectors)]
        for row in range(rows)
    ]
    with v.loop(first, stop) as step:
        here = panel.at(step * (tile.vectors * size))
        references = [here.load(i * size, size) for i in range(tile.vectors)]
        for row in range(rows):
            query = queries.at(0, group).load(step * rows + row).spread(tile.lanes)
            for total, vector in zip(totals[row], references, strict=True):
                total.set(tile.step(v, total.get(), vector, query.bits_as(I8, size)))
    return [total.get() for row in totals for total in row]


class _Test:
    """The two sides of the test, for one panel against one group of queries."""

    def __init__(self, v: Vectors, tile: Tile, stats: Memory, terms: Memory) -> None:
        self.v, self.tile, self.stats, self.terms = v, tile, stats, terms

    def _stat(self, kind: int, vector: int) -> Value:
        return self.stats.load(kind * self.tile.panel + vector * self.tile.lanes, self.tile.lanes)

    def left(self, row: int, vector: int, total: Value) -> Value:
        gain, base = (self.terms.load(row * TERMS + kind) for kind in (GAIN, BASE))
        return self.v.fma(total.to(F32) * self._stat(SCALE, vector), gain, base)

    def right(self, vector: int, reach: Value) -> Value:
        return self.v.fma(self._stat(RESIDUAL, vector), -reach, self._stat(SQUARE, vector))


@traced(types.int64)
def next_hit(
    v: Vectors, name: str, references: list[Memory], queries: list[Memory], terms: Memory,
    group: Value, start: Value, stop: Value, totals: Memory, masks: Memory,
) -> Value:  # fmt: skip
    """Scan panels until a pair may pass. Returns that panel, with its totals and masks, or `stop`."""
    tile = TILES[name]
    (codes, stats), (query_codes, starts) = references, queries
    steps, segments = codes.shape[1], starts.shape[1]
    length = Value(v, v.builder.sdiv((steps + segments - 1).llvm, segments.llvm))
    panel = Variable(start)

    def scan(rows: int) -> None:
        cells = [(row, vector) for row in range(rows) for vector in range(tile.vectors)]
        places = range(0, rows * tile.panel, tile.lanes)
        own_codes = query_codes.at(group * steps * (rows * tile.group))
        own_starts, own_terms = starts.at(group * segments * rows), terms.at(group * (rows * TERMS))
        reaches = [own_terms.load(row * TERMS + REACH) for row in range(rows)]
        longest = functools.reduce(v.maximum, reaches)

        with v.repeat(lambda: panel.get() < stop) as leave:
            here = codes.at(panel.get() * steps * (tile.panel * tile.group))
            with v.loop(0, segments) as segment:
                span = segment * length, v.minimum((segment + 1) * length, steps)
                parts = _totals(
                    v, tile, rows, here, own_codes, own_starts.at(segment * rows), *span
                )
                with v.builder.if_else((segment == 0).llvm) as branches:
                    for later, branch in enumerate(branches):
                        with branch:
                            for place, part in zip(places, parts, strict=True):
                                total = tile.widen(v, part)
                                totals.store(
                                    place,
                                    totals.load(place, tile.lanes) + total if later else total,
                                )
                v.forget_memory()
            # The quick test takes the best of the queries, and the longest of their reaches.
            test = _Test(v, tile, stats.at(panel.get() * (STATS * tile.panel)), own_terms)
            best: dict[int, Value] = {}
            for (row, vector), place in zip(cells, places, strict=True):
                left = test.left(row, vector, totals.load(place, tile.lanes))
                best[vector] = v.maximum(best[vector], left) if row else left
            passes = (left > test.right(vector, longest) for vector, left in best.items())
            leave(functools.reduce(operator.or_, passes).mask() != 0)
            panel.set(panel.get() + 1)

        v.forget_memory()
        with v.when(panel.get() < stop):
            test = _Test(v, tile, stats.at(panel.get() * (STATS * tile.panel)), own_terms)
            words = [v.constant(0, I64)] * MASK_WORDS
            for (row, vector), place in zip(cells, places, strict=True):
                left = test.left(row, vector, totals.load(place, tile.lanes))
                bits = (left > test.right(vector, reaches[row])).mask()
                words[place // WORD] |= bits << place % WORD
            for position, word in enumerate(words):
                masks.store(position, word)

    for rows in (1, tile.rows):
        with v.when(starts.shape[2] == rows):
            scan(rows)
    return panel.get()
