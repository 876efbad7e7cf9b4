"""The tensor screen: tensor cores for the 2-norm, and float32 sums for the other two norms.

After the scan, one kernel sets each query's threshold from its best groups, and another reopens
the cells that pass. Candidates have a fixed capacity, so nothing waits for the device.
"""

import functools
from typing import Any, NamedTuple

from ...core.rows import Rows, scattered
from ...devices.device import Array
from ...devices.threads import split
from ...engines import engine_of
from ...engines.cuda.engine import OLDEST_WITH_TENSOR_CORES
from ...engines.cuda.launches import Aligned, Launch
from ...engines.cuda.tracing import function_of
from ..bounds import horizon_and_threshold
from ..screen import Candidates, ScreenRequest
from ..spaces import Space
from . import collecting, scanning
from .names import tensor_screen_name
from .self_test import verify_screen
from .tables import BYTES, GAPS, Encoder, Keys, Table, bound_of, kind_of

# Rows up to this wide are multiplied in one step, so that their queries stay in shared memory.
WIDEST_WHOLE = 128
# This is the compute capability of the H100, times ten.
HOPPER = 90
# More stages than this hide no more of the wait for memory.
MOST_STAGES = 4


class Shape(NamedTuple):
    """A program of `warps` warps scores `parts` blocks of `high` queries against `wide` rows."""

    high: int
    parts: int
    wide: int
    cell: int  # A cell has this many rows.
    step: int  # One product takes this many features.
    warps: int
    stages: int  # Loads take this many tiles of shared memory in turn.
    across: int = 4  # This many threads share a query's scores. It is 1 without tensor cores.
    registers: int | None = None  # A thread may use this many. With None, the assembler chooses.

    @property
    def queries(self) -> int:
        return self.high * self.parts

    @property
    def cells(self) -> int:
        """The number of cells in a tile."""
        return self.wide // self.cell


def shape_for(kind: int, width: int, capability: int, shared_bytes: int) -> Shape:
    """Choose the shape for rows of `width` features, where a block has so much shared memory."""
    is_whole = width <= WIDEST_WHOLE
    whole = max(32, 1 << (width - 1).bit_length())
    if kind >= GAPS:
        return Shape(128, 1, 64, 8, 32, 4, 2, across=1)
    if capability < OLDEST_WITH_TENSOR_CORES:
        return Shape(128, 1, 64, 8, 16, 8, 1, across=1, registers=255)
    if capability != HOPPER:
        shape = Shape(128, 1, 64, 8, whole if is_whole else 64, 4, MOST_STAGES, across=8)
    elif kind == BYTES and is_whole:
        shape = Shape(128, 2, 128, 32, whole, 8, 3)
    elif kind == BYTES:
        shape = Shape(128, 1, 256, 16, 128, 8, 4)
    elif is_whole:
        shape = Shape(128, 2, 64, 16, whole, 8, 2)
    else:
        shape = Shape(128, 1, 128, 16, 64, 8, 3)
    row_bytes = shape.step * (1 if kind == BYTES else 2)
    query_bytes = shape.queries * row_bytes
    stage_bytes = shape.wide * row_bytes + (0 if is_whole else query_bytes)
    # With four warps, a multiprocessor is busy only if it holds two blocks.
    spare_bytes = shared_bytes * shape.warps // 8 - (query_bytes if is_whole else 0)
    return shape._replace(stages=max(2, min(shape.stages, spare_bytes // stage_bytes)))


# A query has the first number of groups if that gives each candidate GROUPS_PER_CANDIDATE, so that
# few groups hold two candidates. Otherwise it has the second. More would cost more to store.
GROUPS = 1024, 4096
# With this many groups for each candidate, few groups hold two.
GROUPS_PER_CANDIDATE = 64
# The scan stores this many bytes for each query and group.
GROUP_BYTES = 12
# A batch of up to this many queries gets the most groups, so that its programs fill the device.
FEW_QUERIES = 512
# The self-test has this many tiles, in two runs that are each longer than a pipeline of loads.
SELF_TEST_TILES = 13
# Its last tile lacks this many rows, so that padding is tested too.
SELF_TEST_PADDING = 27
# With wide rows it has fewer tiles, so as to hold about this many values.
SELF_TEST_VALUES = 1 << 22


@functools.cache
def _traced_aim(kind: int, width: int) -> Any:
    def aim(xp: Any, squares: Any, losses: Any, kth: Any, reach: Any) -> tuple[Any, Any]:
        return horizon_and_threshold(xp, bound_of(xp, kind, width, squares, losses), kth, reach)

    return function_of(aim, "squares", "losses", "kth", "reach")


class TensorScreen:
    """A table of the references in float16, in int8 if `in_bytes`, or in float32 for gaps.

    A screen that is built for a self-test is given the `tested_groups` of the screen under test.
    """

    def __init__(
        self,
        space: Space,
        references: Rows,
        members: Array | None,
        in_bytes: bool = False,
        shape: Shape | None = None,
        tested_groups: int | None = None,
    ) -> None:
        self.space = space
        self.references = references
        self.device = device = space.device
        engine: Any = engine_of(device)
        self.engine = engine
        self.name = tensor_screen_name(space.norm, in_bytes)
        self.kind = kind_of(space.norm, in_bytes)
        shape = shape or shape_for(self.kind, space.width, engine.capability, engine.shared_bytes)
        self.shape = shape
        self.encoder = Encoder(self.name, space, self.kind, shape.step)
        self.tested_groups = tested_groups
        self.most_groups = GROUPS[-1] if tested_groups is None else 2 * shape.cells
        count = len(references) if members is None else len(members)
        order = scattered(device, count, count)  # Sorted data would crowd into few groups.
        self.members = order if members is None else device.gather(members, order)
        self.tiles = -(-count // shape.wide)
        self.table = self.encoder.empty(self.tiles * shape.wide, shape.cell)
        squares = self.encoder.references(references, self.members, self.table)
        if self.kind == BYTES:
            self.members = device.gather(self.members, self._cells_by_length(squares))
            self.encoder.references(references, self.members, self.table)
        self.nbytes = sum(part.array.nbytes for part in self.table) + self.members.nbytes

    def _cells_by_length(self, squares: Array) -> Array:
        """Return an order of the rows in which those of a cell have like lengths.

        Such rows lose little by sharing their least base. The cells are scattered, because near
        neighbours have like lengths too, and must not crowd into few groups.
        """
        order = self.device.xp.argsort(squares)
        full = len(order) // self.shape.cell
        cells = order[: full * self.shape.cell].reshape(full, self.shape.cell)
        cells[...] = self.device.gather(cells, scattered(self.device, full, max(1, full)))
        return order

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates:
        lifted = self.space.lift(queries, as_queries=True)
        expected = request.k if request.k and self.kind != BYTES else request.capacity // 8
        wants_most = expected * GROUPS_PER_CANDIDATE > GROUPS[0] or len(lifted) <= FEW_QUERIES
        groups = self.tested_groups or GROUPS[wants_most]
        if self.tested_groups is None:
            self._verify(lifted, request, groups)
        size = max(self.shape.queries, request.memory // (GROUP_BYTES * groups))
        if len(lifted) <= size:
            return self._candidates_at_once(lifted, request, groups)
        parts = [
            self._candidates_at_once(lifted[rows], request.for_queries(rows), groups)
            for rows in split(len(lifted), size)
        ]
        concat = self.device.xp.concat
        return Candidates(concat([it.ids for it in parts]), concat([it.horizon for it in parts]))

    def _verify(self, lifted: Rows, request: ScreenRequest, groups: int) -> None:
        shape = self.shape
        build = functools.partial(
            TensorScreen, in_bytes=self.kind == BYTES, shape=shape, tested_groups=groups
        )
        tiles = max(3, min(SELF_TEST_TILES, SELF_TEST_VALUES // (shape.wide * lifted.width)))
        count = tiles * shape.wide - SELF_TEST_PADDING
        verify_screen(self, lifted, request.filter, build, count, (shape, groups))

    def _candidates_at_once(self, lifted: Rows, request: ScreenRequest, slots: int) -> Candidates:
        """Like `candidates`, with at most `slots` groups for each query."""
        device = self.device
        shape = self.shape
        count = len(lifted)
        queries, sums = self.encoder.queries(lifted, shape.queries)
        keys = Keys.of(request.filter, self.members, self.table.size, count, queries.size)
        run_tiles = -(-self.tiles * shape.cells // min(slots, self.most_groups))
        bests = self.scanned(queries, run_tiles, keys)
        groups = bests.shape[2]

        horizons = device.empty(count)
        thresholds = device.empty(count)
        ids = device.empty((count, request.capacity), device.xp.int64)
        # The latest queries' candidates and reopened cells are kept for probes and benchmarks.
        self.counts = counts = device.empty((count, 2), device.xp.int64)
        outputs = horizons, thresholds, ids, counts
        arguments: tuple[Any, ...] = (
            bests,
            self.table.cells.array[2],
            sums,
            sums if request.reach is None else request.reach,
            *outputs,
            count,
            queries.size,
            groups,
            request.k,
            int(request.reach is not None),
            request.capacity,
        )
        constants = {
            "AIMED": _traced_aim(self.kind, self.encoder.width),
            "CELLS": shape.cells,
            "SLOTS": slots,
        }
        launch = Launch(collecting.set_thresholds, count, arguments, constants)
        self.engine.launch(self.name, launch)

        arguments = (
            *self._operands(queries, bests, keys),
            self.members,
            *outputs,
            queries.size,
            self.tiles,
            run_tiles,
            request.capacity,
        )
        programs = count * -(-groups // collecting.REOPENED_GROUPS.value)
        constants = self._constants(keys)
        launch = Launch(collecting.reopen, programs, arguments, constants, warps=1, fused=True)
        self.engine.launch(self.name, launch)
        return Candidates(ids, horizons)

    def scanned(self, queries: Table, run_tiles: int, keys: Keys) -> Array:
        """Launch the scan, and return its (3, queries, groups) scores and tiles."""
        shape = self.shape
        runs = -(-self.tiles // run_tiles)
        query_tiles = queries.size // shape.queries
        bests = self.device.empty((3, queries.size, runs * shape.cells), self.device.xp.float32)
        launch = Launch(
            scanning.scan,
            runs * query_tiles,
            (*self._operands(queries, bests, keys), query_tiles, self.tiles, run_tiles),
            self._constants(keys)
            | {"HIGH": shape.high, "PARTS": shape.parts, "ACROSS": shape.across},
            shape.warps,
            shape.stages,
            fused=True,
            registers=shape.registers,
        )
        self.engine.launch(self.name, launch)
        return bests

    def _operands(self, queries: Table, bests: Array, keys: Keys) -> tuple[Any, ...]:
        """Return the first arguments of both `scan` and `reopen`."""
        return queries.values, queries.cells, *self.table, Aligned(bests), keys.rows, keys.intervals

    def _constants(self, keys: Keys) -> dict[str, Any]:
        """Return the constants that `scan` and `reopen` share."""
        return {
            "KIND": self.kind,
            "WIDTH": self.encoder.width,
            "STEP": self.shape.step,
            "CELL": self.shape.cell,
            "WIDE": self.shape.wide,
            "FILTER": keys.conditions,
        }
