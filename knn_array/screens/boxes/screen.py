"""The box screen: a GPU's search of few features, which skips nearly every row."""

import functools
import math
from typing import Any

from ...core.rows import Rows
from ...devices.places import Array
from ...engines.cuda.launches import Launch
from ..bounds import SumBound, aimed
from ..protocol import Candidates, Request
from ..spaces import Space
from ..tensor.tables import GAPS, ROWS, Encoder, Keys
from ..trial import finds_all
from . import programs

FAN: int = programs.FAN.value
# A cell is cut into this many parts by each sort, across the feature that a few rows span widest.
PARTS, SPANNING_ROWS = 2, 8
# Fewer queries than this gain nothing from being taken in spatial order.
FEWEST_SORTED = 1024


class BoxScreen:
    def __init__(
        self, space: Space, references: Rows, members: Array | None, on_trial: bool = False
    ):
        self.space, self.place, self.encoder = space, space.place, Encoder(space, GAPS)
        self.engine, xp = self.encoder.engine, space.place.xp
        if not on_trial:
            build = functools.partial(BoxScreen, on_trial=True)
            trial = functools.partial(finds_all, build, self.place, space.norm, space.width, 1100)
            self.engine.trust.verify("the box screen", (space.norm, space.width), trial)
        members = self.place.arange(0, len(references)) if members is None else members
        table = self.encoder.empty(-(-len(members) // ROWS) * ROWS, ROWS)
        self.encoder.references(references, members, table)
        points = table.values.array[:, : len(members)]
        order = self._spatial_order(points)
        self.points, self.members = xp.take(points, order, axis=1), xp.take(members, order)
        self.levels = [self._around(self.points[None], self.points[None])]
        for _ in range(2):
            self.levels.append(self._around(self.levels[-1][:1], self.levels[-1][1:]))
        self.nbytes = self.points.nbytes + self.members.nbytes + 2 * self.levels[0].nbytes
        self.axis = int(xp.argmax(xp.max(self.points, axis=1) - xp.min(self.points, axis=1)))

    def _spatial_order(self, points: Array) -> Array:
        """That of a k-d tree's leaves, by one sort for each level."""
        place, xp, count = self.place, self.place.xp, points.shape[1]
        order = positions = place.arange(0, count)
        size = FAN * PARTS ** max(0, math.ceil(math.log(count / FAN, PARTS)))
        while size > FAN:
            starts = place.arange(0, count, size)
            some = (
                starts[:, None]
                + xp.minimum(count - starts, size)[:, None]
                * place.arange(0, SPANNING_ROWS)
                // SPANNING_ROWS
            )
            spanned, cells = points[:, order[some]], positions // size
            widest = xp.argmax(xp.max(spanned, axis=2) - xp.min(spanned, axis=2), axis=0)
            bits = points[widest[cells], order].view(xp.int32)
            order = order[xp.argsort((cells << 32) + xp.where(bits < 0, bits ^ 0x7FFFFFFF, bits))]
            size //= PARTS
        return order

    def _around(self, lows: Array, highs: Array) -> Array:
        """(2, features, boxes): the corners of a box around each FAN of these."""
        xp, count = self.place.xp, lows.shape[2]
        padded = xp.minimum(self.place.arange(0, -(-count // FAN) * FAN), count - 1).reshape(
            -1, FAN
        )
        return xp.concat([xp.min(lows[:, :, padded], axis=3), xp.max(highs[:, :, padded], axis=3)])

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        place, xp, count, k = self.place, self.place.xp, len(queries), request.k
        table, sums = self.encoder.queries(self.space.lift(queries, as_queries=True), ROWS)
        points = table.values.array
        order = (
            xp.argsort(points[self.axis, :count])
            if count >= FEWEST_SORTED
            else place.arange(0, count)
        )
        ids, self.visited = (
            place.empty((count, request.room), xp.int64),
            place.empty((2, count), xp.int64),
        )

        keys = Keys.of(
            request.filter, self.members, len(self.members) + FAN, count, points.shape[1]
        )

        def walk(limits: Array, horizon: Array, slots: int) -> None:
            arguments = (
                points,
                order,
                self.points,
                *self.levels,
                self.members,
                limits,
                horizon,
                ids,
                self.visited[int(slots == 0)],
                *keys[:2],
                points.shape[1],
                len(self.members),
                k,
                request.room,
            )
            constants = {
                "NORM": int(min(self.space.norm, 3)),
                "WIDTH": self.space.width,
                "SLOTS": slots,
                "FILTER": keys.kind,
            }
            self.engine.launch(Launch(programs.walk, count, arguments, constants, warps=1))

        def aim(xp: Any, sizes: Array, kth: Array, reach: Array) -> tuple[Array, Array]:
            return aimed(xp, SumBound(sizes, self.space.width), kth, reach)

        kth = place.full(count, math.inf)
        reach = place.full(count, math.inf) if request.reach is None else request.reach
        if k:
            walk(kth, kth, FAN if k <= FAN else 1 << (k - 1).bit_length())
        horizon, threshold = place.elementwise(aim, sums[1], kth, reach)
        walk(threshold, horizon, 0)
        return Candidates(ids, horizon)
