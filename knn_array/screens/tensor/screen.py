"""The GPU screens: float16 tensor cores for the 2-norm, and float32 sums for the other two.

A scan stores only minima: of groups of references, and of runs of groups. Selection reads the
coarsest, and the few groups that pass are scored again, member by member.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

from ...core.rows import Rows, scattered
from ...devices.places import Array
from ...devices.threads import spans
from ...engines import engine_of
from ...engines.cuda.engine import CudaEngine
from ...engines.cuda.launches import Buffer, Launch
from ...engines.cuda.programs import GAPS, LARGEST_GAP, PRODUCTS
from ..bounds import HalfBound, SumBound
from ..groups import Bound, Chunk, GroupScreen
from ..protocol import Request
from ..spaces import Space
from ..trial import finds_all
from . import programs

TILE: int = programs.TILE.value
KINDS = {2.0: PRODUCTS, 1.0: GAPS, math.inf: LARGEST_GAP}
# Typical coordinates are near 1. This lifts small ones clear of float16's underflow.
GAIN = 16.0
HALF_BOX = 2.0**15 / GAIN
# Selection wants this many minima for each neighbour, so that the k-th best is a tight guess.
MINIMA_PER_NEIGHBOUR = 8


class Grouping(NamedTuple):
    group: int  # references with one fine minimum
    run: int  # tiles with one coarse minimum; 1 if there are none


GROUPINGS = (
    Grouping(TILE, 32),
    Grouping(TILE, 4),
    Grouping(TILE, 1),
    Grouping(16, 1),
    Grouping(4, 1),
)


def padded_width(width: int, norm: float) -> int:
    if norm != 2:
        return width
    step = programs.STEP.value
    return max(32, 1 << (width - 1).bit_length()) if width <= TILE else -(-width // step) * step


class DeviceScreen(GroupScreen):
    def __init__(
        self,
        space: Space,
        references: Rows,
        members: Array | None,
        grouping: Grouping | None = None,
    ) -> None:
        super().__init__(space, references, members)
        place, xp = self.place, self.place.xp
        order = scattered(place, self.count, self.count)  # sorted data would crowd into few groups
        self.members = order if members is None else place.gather(members, order)
        self.engine, self.forced = cast(CudaEngine, engine_of(place)), grouping
        self.width, self.halves = padded_width(space.width, space.norm), space.norm == 2
        self.groupings = [
            g for g in GROUPINGS if g.group * g.run * MINIMA_PER_NEIGHBOUR <= self.count
        ]
        longest_run = max([(grouping or GROUPINGS[-1]).run, *(g.run for g in self.groupings)])
        self.tiles = -(-self.count // (TILE * longest_run)) * longest_run
        self.table = self._empty_table(self.tiles)
        bases = place.full(self.tiles * TILE, xp.inf, xp.float32)

        def fill(block: slice) -> float:
            squares, losses = self._write(
                space.lift(references.among(self.members, block), False), self.table, block
            )
            bases[block] = xp.astype(squares, xp.float32)
            return (
                HalfBound.relative_loss(place, squares, losses, self.width) if self.halves else 0.0
            )

        self.loss = max(place.map_blocks(fill, self.count, references.width))
        self.bases = Buffer(bases, "fp32", True)
        self.nbytes = self.table.array.nbytes + bases.nbytes + order.nbytes

    def _empty_table(self, tiles: int) -> Buffer:
        xp = self.place.xp
        if self.halves:
            return Buffer(self.place.full((tiles * TILE, self.width), 0, xp.float16), "fp16", True)
        return Buffer(self.place.full((self.width, tiles * TILE), 0.0, xp.float32), "fp32", True)

    def _write(self, rows: Rows, table: Buffer, block: slice) -> tuple[Array, Array]:
        """Fill a table. Returns the rows' squares and squared losses, or zeros and 1-norms."""
        place, xp, count = self.place, self.place.xp, len(rows)
        if not self.halves:
            points = self.space.framed(rows)
            table.array[:, block] = xp.astype(points, xp.float32).T
            return place.full(count, 0.0), xp.sum(xp.abs(points), axis=1)
        points = self.space.framed(rows, HALF_BOX) * GAIN
        sums = place.full((2, count), 0.0)
        arguments = (
            Buffer(points, "fp64"),
            table,
            Buffer(sums, "fp64"),
            block.start,
            count,
            points.shape[1],
        )
        self.engine.launch(
            Launch(programs.narrow, -(-count // TILE), arguments, {"PADDED": self.width}, 8)
        )
        return sums[0, :], sums[1, :]

    def scan(self, queries: Rows, request: Request, turn: int) -> tuple[Bound, Iterator[Chunk]]:
        grouping = self.forced
        if grouping is None:
            wanted = MINIMA_PER_NEIGHBOUR * (request.k or request.room // 8)
            fitting = (g for g in self.groupings if g.group * g.run * wanted <= self.count)
            grouping = next(fitting, GROUPINGS[-1])
            build, (group, run) = functools.partial(DeviceScreen, grouping=grouping), grouping
            shape = self.space.norm, self.space.width, max(3 * group * run, TILE)
            trial = functools.partial(finds_all, build, self.place, *shape)
            self.engine.trust.verify("the GPU screen", (shape[0], self.width, grouping), trial)
        table = self._empty_table(-(-len(queries) // TILE))
        first, second = self._write(queries, table, slice(0, len(queries)))
        bound: Bound = (
            HalfBound(first, second, self.loss, self.width, GAIN)
            if self.halves
            else SumBound(second, self.width)
        )
        # The fine minima, and selection among the coarsest, share the memory.
        per_run = (
            len(queries) * (TILE // grouping.group) * (4 * grouping.run + 48) + 8 * TILE * TILE
        )
        runs = spans(self.tiles // grouping.run, request.memory // 2 // per_run)
        return bound, (self._chunk(table, len(queries), grouping, part) for part in runs)

    def _chunk(self, queries: Buffer, count: int, grouping: Grouping, runs: slice) -> Chunk:
        place, xp, (group, run) = self.place, self.place.xp, grouping
        query_tiles, length, first = -(-count // TILE), runs.stop - runs.start, runs.start * run
        fine, coarse = (
            xp.empty((rows, query_tiles * TILE), dtype=xp.float32, device=place.device)
            for rows in (length * run * TILE // group, length if run > 1 else 1)
        )
        operands = queries, self.table, self.bases
        constants = {"KIND": KINDS[self.space.norm].value, "WIDTH": self.width, "GROUP": group}
        outputs = Buffer(fine, "fp32", True), Buffer(coarse, "fp32", True)
        arguments = (*operands, *outputs, first, query_tiles, self.tiles)
        self.engine.launch(
            Launch(
                programs.group_minima, length * query_tiles, arguments, constants | {"RUN": run}, 8
            )
        )

        def open_groups(
            owners: Array, chosen: Array, threshold: Array
        ) -> tuple[Array, Array, Array]:
            if run > 1:
                groups = chosen[:, None] * run + place.arange(0, run)
                minima = place.gather(
                    xp.reshape(fine, (-1,)), groups * fine.shape[1] + owners[:, None]
                )
                passing = minima <= place.gather(threshold, owners)[:, None]
                owners, chosen = place.gather(owners, xp.nonzero(passing)[0]), groups[passing]
            starts = chosen * group + first * TILE
            scores = xp.empty((starts.shape[0], group), dtype=xp.float32, device=place.device)
            if scores.size:
                pairs = Buffer(owners, "i64"), Buffer(starts, "i64"), Buffer(scores, "fp32")
                arguments = (*operands, *pairs, scores.size, query_tiles, self.tiles)
                self.engine.launch(
                    Launch(programs.rescore, -(-scores.size // TILE), arguments, constants)
                )
            return owners, scores, starts

        return Chunk((coarse if run > 1 else fine)[:, :count].T, group, 1, open_groups)
