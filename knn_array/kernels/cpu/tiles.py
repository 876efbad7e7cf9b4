"""The byte arithmetic of each instruction set, and the one generator that tiles it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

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
    v: Vectors, tile: Tile, panel: Memory, queries: list[Memory], starts: list[Value],
    first: Value, stop: Value,
) -> list[Value]:  # fmt: skip
    """The totals over some steps, query by query and vector by vector."""
    size = tile.vector_bytes
    totals = [[Variable(start.spread(size // 4)) for _ in range(tile.vectors)] for start in starts]
    with v.loop(first, stop) as step:
        here = panel.at(step * (tile.vectors * size))
        references = [here.load(i * size, size) for i in range(tile.vectors)]
        for codes, row in zip(queries, totals, strict=True):
            query = codes.load(step).spread(tile.lanes).bits_as(I8, size)
            for total, vector in zip(row, references, strict=True):
                total.set(tile.step(v, total.get(), vector, query))
    return [total.get() for row in totals for total in row]


class _Scan:
    """Emits the scan of some panels for `rows` queries."""

    def __init__(
        self, v: Vectors, tile: Tile, references: list[Memory], queries: list[Memory],
        chosen: list[Value], totals: Memory,
    ) -> None:  # fmt: skip
        self.v, self.tile, self.totals = v, tile, totals
        (self.codes, self.stats), (codes, starts, terms) = references, queries
        self.steps, self.segments = self.codes.shape[1], starts.shape[1]
        group = I32 if tile.group == 4 else I64
        self.queries = [codes.at(0, group).at(query * self.steps) for query in chosen]
        self.starts = [starts.at(query * self.segments) for query in chosen]
        self.terms = [terms.at(query * TERMS) for query in chosen]
        self.cells = [(row, vector) for row in range(len(chosen)) for vector in range(tile.vectors)]
        self.length = (self.steps + self.segments - 1) // self.segments

    def _segment(self, panel: Value, segment: Any, stop: Value) -> list[Value]:
        here = self.codes.at(panel * self.steps * (self.tile.panel * self.tile.group))
        starts = [start.load(segment) for start in self.starts]
        return _totals(self.v, self.tile, here, self.queries, starts, self.length * segment, stop)

    def _stored(self) -> Iterator[Value]:
        lanes = self.tile.lanes
        return (self.totals.load(cell * lanes, lanes) for cell in range(len(self.cells)))

    def _storing(self, parts: list[Value], add: bool) -> Iterator[Value]:
        """Emitted as it is consumed, which keeps few values alive at once."""
        for cell, part in enumerate(parts):
            place, total = cell * self.tile.lanes, self.tile.widen(self.v, part)
            total = total + self.totals.load(place, total.lanes) if add else total
            self.totals.store(place, total)
            yield total

    def add_up(self, panel: Value, segmented: bool) -> Iterator[Value]:
        v = self.v
        if not segmented:
            parts = self._segment(panel, 0, self.steps)
            v.forget_memory()
            return self._storing(parts, add=False)
        with v.loop(0, self.segments) as segment:
            parts = self._segment(
                panel, segment, v.minimum((segment + 1) * self.length, self.steps)
            )
            with v.builder.if_else((segment > 0).llvm) as branches:
                for add, branch in zip((True, False), branches, strict=True):
                    with branch:
                        list(self._storing(parts, add))
            v.forget_memory()
        return self._stored()

    def _stat(self, panel: Value, kind: int, vector: int) -> Value:
        tile = self.tile
        return self.stats.load(
            (panel * STATS + kind) * tile.panel + vector * tile.lanes, tile.lanes
        )

    def _left(self, panel: Value, row: int, vector: int, total: Value) -> Value:
        gain, base = (self.terms[row].load(kind) for kind in (GAIN, BASE))
        return self.v.fma(total.to(F32) * self._stat(panel, SCALE, vector), gain, base)

    def _right(self, panel: Value, vector: int, reach: Value) -> Value:
        residual, square = (self._stat(panel, kind, vector) for kind in (RESIDUAL, SQUARE))
        return self.v.fma(residual, -reach, square)

    def may_pass(self, panel: Value, totals: Iterator[Value], longest_reach: Value) -> Value:
        """A quick test, of the best of the queries."""
        best: dict[int, Value] = {}
        for (row, vector), total in zip(self.cells, totals, strict=True):
            left = self._left(panel, row, vector, total)
            best[vector] = self.v.maximum(best[vector], left) if row else left
        passes = (left > self._right(panel, vector, longest_reach) for vector, left in best.items())
        return functools.reduce(operator.or_, passes).mask() != 0

    def mark(self, panel: Value, masks: Memory) -> None:
        words = [self.v.constant(0, I64)] * MASK_WORDS
        for cell, total in enumerate(self._stored()):
            row, vector = self.cells[cell]
            right = self._right(panel, vector, self.terms[row].load(REACH))
            word, bit = divmod(cell * self.tile.lanes, WORD)
            words[word] |= (self._left(panel, row, vector, total) > right).mask() << bit
        for position, word_bits in enumerate(words):
            masks.store(position, word_bits)


@traced(types.int64)
def next_hit(
    v: Vectors, name: str, references: list[Memory], queries: list[Memory], chosen: Memory,
    first: Value, rows: Value, start: Value, stop: Value, totals: Memory, masks: Memory,
) -> Value:  # fmt: skip
    """Scan panels for the queries chosen[first:first + rows], until a pair may pass.

    Returns that panel, with its totals and masks, or `stop`. `rows` is 1 or the tile's.
    """
    tile, panel = TILES[name], Variable(start)
    several = queries[1].shape[1] > 1
    for height, segmented in ((1, True), (tile.rows, True), (tile.rows, False)):
        with v.when((rows == height) & (height == 1 or several == int(segmented))):
            numbers = [chosen.load(first + row) for row in range(height)]
            scan = _Scan(v, tile, references, queries, numbers, totals)
            longest = functools.reduce(v.maximum, [terms.load(REACH) for terms in scan.terms])
            with v.repeat(lambda: panel.get() < stop) as leave:
                leave(scan.may_pass(panel.get(), scan.add_up(panel.get(), segmented), longest))
                panel.set(panel.get() + 1)
            v.forget_memory()
            with v.when(panel.get() < stop):
                scan.mark(panel.get(), masks)
    return panel.get()
