"""The GPU screen: tensor cores for the 2-norm, and float32 sums for the other two.

After the scan, one kernel finds each query's k-th best group, and another reopens the cells that
pass. Candidates have a fixed room, so nothing waits for the device.
"""

import functools
import math
from typing import Any, NamedTuple

from ...core.rows import Rows, scattered
from ...core.selection import ABSENT
from ...devices.places import Array
from ...devices.threads import spans
from ...engines.cuda.launches import Aligned, Launch
from ..bounds import Bound, RoundedBound, SumBound, aimed
from ..protocol import Candidates, Request
from ..spaces import Space
from ..trial import finds_all
from . import programs
from .tables import BYTES, GAIN, GAPS, HALVES, LARGEST_GAP, STEP, WIDEST_WHOLE, Encoder, Keys, Table

LANES: int = programs.LANES.value
# With this many groups for each neighbour, few hold two candidates. More would cost more to store.
GROUPS_PER_NEIGHBOUR, GROUPS = 64, (1024, 4096)
GROUP_BYTES = 12
# The rounding of bytes mostly cancels, so a guess allows for this share of it. More rows pass.
BYTE_CAUTION, BYTE_ROOM = 0.5, 2


class Shape(NamedTuple):
    """How a scan is tiled. No answer depends on it."""

    high: int = 128  # queries
    wide: int = 64  # references
    warps: int = 4
    stages: int = 2
    in_bytes: bool = False


def groups_for(k: int) -> int:
    return GROUPS[k * GROUPS_PER_NEIGHBOUR > GROUPS[0]]


class DeviceScreen:
    def __init__(
        self, space: Space, references: Rows, members: Array | None, shape: Shape | None = None,
        on_trial: bool = False,
    ) -> None:  # fmt: skip
        self.space, self.place, self.shape = space, space.place, shape or Shape()
        products = BYTES if self.shape.in_bytes else HALVES
        self.encoder = Encoder(space, {2: products, 1: GAPS, math.inf: LARGEST_GAP}[space.norm])
        self.engine, self.kind, self.width = (
            self.encoder.engine,
            self.encoder.kind,
            self.encoder.width,
        )
        if not on_trial:
            build = functools.partial(DeviceScreen, shape=self.shape, on_trial=True)
            trial = functools.partial(finds_all, build, self.place, space.norm, space.width, 384)
            self.engine.trust.verify("the GPU screen", (self.kind, self.width, self.shape), trial)
        self.most_groups = 4 * LANES if on_trial else GROUPS[-1]
        count = len(references) if members is None else len(members)
        order = scattered(self.place, count, count)  # sorted data would crowd into few groups
        self.members = order if members is None else self.place.gather(members, order)
        self.tiles = -(-count // self.shape.wide)
        self.table = self.encoder.empty(self.tiles * self.shape.wide)
        self.loss = max(
            RoundedBound.relative_loss(self.place, sums[0], sums[1], self.width)
            if self.kind < GAPS
            else 0.0
            for sums in self.encoder.references(references, self.members, self.table)
        )
        self.nbytes = sum(part.array.nbytes for part in self.table) + self.members.nbytes

    def _bound(self, xp: Any, first: Array, second: Array) -> Bound:
        if self.kind >= GAPS:
            return SumBound(second, self.width)
        caution = BYTE_CAUTION if self.kind == BYTES else 1.0
        return RoundedBound(xp, first, second, self.loss, self.width, GAIN, caution)

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        lifted, xp = self.space.lift(queries, as_queries=True), self.place.xp
        groups = min(self.most_groups, groups_for(request.k or request.room // 8))
        size = max(self.shape.high, request.memory // (GROUP_BYTES * groups))
        parts = [
            self._some(lifted[rows], request.of(self.place, rows), groups)
            for rows in spans(len(lifted), size)
        ]
        if len(parts) == 1:
            return parts[0]
        return Candidates(
            *(None if it[0] is None else xp.concat(it) for it in zip(*parts, strict=True))
        )

    def scanned(self, table: Table, run_tiles: int, keys: Keys) -> Array:
        shape, count = self.shape, table.terms.array.shape[1]
        runs, step = -(-self.tiles // run_tiles), self.width if self.width <= WIDEST_WHOLE else STEP
        bests = self.place.empty((3, count, runs * LANES), self.place.xp.float32)
        arguments = (
            *table,
            *self.table,
            Aligned(bests),
            *keys[:2],
            count // shape.high,
            self.tiles,
            run_tiles,
        )
        constants = {
            "KIND": self.kind,
            "WIDTH": self.width,
            "HIGH": shape.high,
            "WIDE": shape.wide,
            "STEP": step,
            "FILTER": keys.kind,
        }
        self.engine.launch(
            Launch(
                programs.scan,
                runs * count // shape.high,
                arguments,
                constants,
                shape.warps,
                shape.stages,
                True,
            )
        )
        return bests

    def _some(self, lifted: Rows, request: Request, groups: int) -> Candidates:
        place, xp, count = self.place, self.place.xp, len(lifted)
        table, sums = self.encoder.queries(lifted, self.shape.high)
        run_tiles = -(-self.tiles * LANES // groups)
        keys = Keys.of(
            request.filter,
            self.members,
            self.tiles * self.shape.wide,
            count,
            table.terms.array.shape[1],
        )
        bests, kth = self.scanned(table, run_tiles, keys), place.empty(count)
        arguments: tuple[Any, ...] = bests, kth, bests.shape[2], request.k
        self.engine.launch(
            Launch(programs.kth_best, count, arguments, {"SLOTS": max(groups, GROUPS[0])})
        )

        def aim(xp: Any, first: Array, second: Array, *rest: Array) -> tuple[Array, Array]:
            return aimed(xp, self._bound(xp, first, second), *rest)

        reach = place.full(count, math.inf) if request.reach is None else request.reach
        hidden = [self.space.hidden(lifted)] if self.space.loose else []
        horizon, threshold = place.elementwise(aim, sums[0], sums[1], kth, reach, *hidden)
        room = request.room * (BYTE_ROOM if self.kind == BYTES else 1)
        ids, scores = place.empty((count, room), xp.int64), place.empty((count, room), xp.float32)
        self.opened = place.empty(count, xp.int64)  # cells, for each of the last queries
        arguments = (
            *table, *self.table, bests, self.members, threshold, horizon, ids, scores, self.opened,
            *keys[:2],
            bests.shape[1], self.tiles, run_tiles, room,
        )  # fmt: skip
        constants = {
            "KIND": self.kind,
            "WIDTH": self.width,
            "WIDE": self.shape.wide,
            "FILTER": keys.kind,
        }
        self.engine.launch(
            Launch(programs.reopen, count, arguments, constants, warps=1, fused=True)
        )
        if not self.space.loose:
            return Candidates(ids, horizon)
        floors = self._bound(xp, sums[0], sums[1]).floors(
            place.widen(scores), xp.maximum(horizon, 0.0)
        )
        return Candidates(ids, horizon, xp.where(ids == ABSENT, xp.inf, floors))
