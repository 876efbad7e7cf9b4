"""The GPU screen: tensor cores for the 2-norm, and float32 sums for the other two.

After the scan, one kernel sets each query's threshold from its best groups, and another reopens
the cells that pass. Candidates have a fixed room, so nothing waits for the device.
"""

import functools
from typing import Any

from ...core.rows import Rows, scattered
from ...devices.places import Array
from ...devices.threads import spans
from ...engines import engine_of
from ...engines.cuda.launches import Aligned, Launch
from ...engines.cuda.tracing import function_of
from ..bounds import aimed
from ..protocol import Candidates, Request
from ..spaces import Space
from ..trial import finds_all
from . import collecting, scanning
from .shapes import Shape, shape_for
from .tables import BYTES, Encoder, Keys, Table, bound_of, kind_of

# A query has the first number of groups if that gives each candidate GROUPS_PER_CANDIDATE, so that
# few groups hold two candidates. Otherwise it has the second. More would cost more to store.
GROUPS = 1024, 4096
GROUPS_PER_CANDIDATE = 64
GROUP_BYTES = 12
# The self-test has this many tiles, in two runs.
TRIAL_TILES = 7


@functools.cache
def _traced_aim(kind: int, width: int) -> Any:
    def aim(xp: Any, squares: Any, losses: Any, kth: Any, reach: Any) -> tuple[Any, Any]:
        return aimed(xp, bound_of(xp, kind, width, squares, losses), kth, reach)

    return function_of(aim, "squares", "losses", "kth", "reach")


class DeviceScreen:
    """A table of the references in float16, in int8 if `in_bytes`, or in float32 for gaps."""

    def __init__(
        self,
        space: Space,
        references: Rows,
        members: Array | None,
        in_bytes: bool = False,
        shape: Shape | None = None,
        on_trial: bool = False,
    ) -> None:
        self.space = space
        self.place = place = space.place
        engine: Any = engine_of(place)
        self.engine = engine
        self.kind = kind_of(space.norm, in_bytes)
        self.shape = shape = shape or shape_for(self.kind, space.width, engine.capability)
        self.encoder = Encoder(space, self.kind, shape.step)
        if not on_trial:
            build = functools.partial(DeviceScreen, in_bytes=in_bytes, shape=shape, on_trial=True)
            rows = (TRIAL_TILES - 1) * shape.wide
            trial = functools.partial(finds_all, build, place, space.norm, space.width, rows)
            variant = self.kind, self.encoder.width, shape
            self.engine.trust.verify("the GPU screen", variant, trial)
        self.most_groups = 2 * shape.cells if on_trial else GROUPS[-1]
        count = len(references) if members is None else len(members)
        order = scattered(place, count, count)  # Sorted data would crowd into few groups.
        self.members = order if members is None else place.gather(members, order)
        self.tiles = -(-count // shape.wide)
        self.table = self.encoder.empty(self.tiles * shape.wide, shape.cell)
        squares = self.encoder.references(references, self.members, self.table)
        if self.kind == BYTES:
            self.members = place.gather(self.members, self._cells_by_length(squares))
            self.encoder.references(references, self.members, self.table)
        self.nbytes = sum(part.array.nbytes for part in self.table) + self.members.nbytes

    def _cells_by_length(self, squares: Array) -> Array:
        """Return an order of the rows in which those of a cell have like lengths.

        Such rows lose little by sharing their least base. The cells are scattered, because near
        neighbours have like lengths too, and must not crowd into few groups.
        """
        order = self.place.xp.argsort(squares)
        full = len(order) // self.shape.cell
        cells = order[: full * self.shape.cell].reshape(full, self.shape.cell)
        cells[...] = self.place.gather(cells, scattered(self.place, full, max(1, full)))
        return order

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        lifted = self.space.lift(queries, as_queries=True)
        expected = request.k if request.k and self.kind != BYTES else request.room // 8
        groups = min(self.most_groups, GROUPS[expected * GROUPS_PER_CANDIDATE > GROUPS[0]])
        size = max(self.shape.queries, request.memory // (GROUP_BYTES * groups))
        if len(lifted) <= size:
            return self._candidates_at_once(lifted, request, groups)
        parts = [
            self._candidates_at_once(lifted[rows], request.of(self.place, rows), groups)
            for rows in spans(len(lifted), size)
        ]
        concat = self.place.xp.concat
        return Candidates(concat([it.ids for it in parts]), concat([it.horizon for it in parts]))

    def _candidates_at_once(self, lifted: Rows, request: Request, most_groups: int) -> Candidates:
        place, shape = self.place, self.shape
        count = len(lifted)
        queries, sums = self.encoder.queries(lifted, shape.queries)
        keys = Keys.of(request.filter, self.members, self.table.size, count, queries.size)
        run_tiles = -(-self.tiles * shape.cells // most_groups)
        bests = self.scanned(queries, run_tiles, keys)
        groups = bests.shape[2]

        horizons = place.empty(count)
        thresholds = place.empty(count)
        ids = place.empty((count, request.room), place.xp.int64)
        # The latest queries' candidates and reopened cells are kept for probes and benchmarks.
        self.counts = counts = place.empty((count, 2), place.xp.int64)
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
            request.room,
        )
        constants = {
            "AIMED": _traced_aim(self.kind, self.encoder.width),
            "CELLS": shape.cells,
            "SLOTS": max(most_groups, GROUPS[0]),
        }
        self.engine.launch(Launch(collecting.aim, count, arguments, constants))

        arguments = (
            *self._operands(queries, bests, keys),
            self.members,
            *outputs,
            queries.size,
            self.tiles,
            run_tiles,
            request.room,
        )
        programs = count * -(-groups // collecting.REOPENED_GROUPS.value)
        constants = self._constants(keys)
        self.engine.launch(
            Launch(collecting.reopen, programs, arguments, constants, warps=1, fused=True)
        )
        return Candidates(ids, horizons)

    def scanned(self, queries: Table, run_tiles: int, keys: Keys) -> Array:
        """Launch the scan, and return its (3, queries, groups) scores and tiles."""
        shape = self.shape
        runs = -(-self.tiles // run_tiles)
        query_tiles = queries.size // shape.queries
        bests = self.place.empty((3, queries.size, runs * shape.cells), self.place.xp.float32)
        launch = Launch(
            scanning.scan,
            runs * query_tiles,
            (*self._operands(queries, bests, keys), query_tiles, self.tiles, run_tiles),
            self._constants(keys)
            | {"HIGH": shape.high, "PARTS": shape.parts, "ACROSS": shape.across},
            shape.warps,
            shape.stages,
            fused=True,
        )
        self.engine.launch(launch)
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
            "FILTER": keys.kind,
        }
