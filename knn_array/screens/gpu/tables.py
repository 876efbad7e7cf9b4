"""Rows in a space's coordinates, rounded and laid out for the GPU's kernels in one pass."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...core.filters import Filter
from ...core.rows import Rows
from ...devices.device import HOST, Array, device_of
from ...devices.threads import split
from ...engines import engine_of
from ...engines.cuda.launches import Aligned, Launch, bits_of
from ..bounds import RoundedBound, Rounding, SumBound, rounding_to_bytes, rounding_to_halves
from ..spaces import BOX, Space
from . import encoding

HALVES, BYTES, GAPS, LARGEST_GAP = (
    kind.value for kind in (encoding.HALVES, encoding.BYTES, encoding.GAPS, encoding.LARGEST_GAP)
)
ROWS: int = encoding.ROWS.value
# Typical coordinates are near 1. This factor lifts small ones clear of float16's underflow.
GAIN = 16.0
# Coordinates for products are clipped to this, which float16 holds.
HALF_BOX = 2.0**15


class Table(NamedTuple):
    """Encoded rows, and then padding. A row's score is its base plus a multiple of its total."""

    values: Aligned  # These are (rows, features) for products, and (features, rows) for gaps.
    bases: Aligned  # A base is the squared length less the penalty, or infinity for padding.
    cells: Aligned  # These are (3, cells): each cell's scale, least base and margin.

    @property
    def size(self) -> int:
        """The number of rows, padding included."""
        return len(self.bases.array)


def kind_of(norm: float, in_bytes: bool) -> int:
    """Return the kind of table for that norm."""
    return {2: BYTES if in_bytes else HALVES, 1: GAPS, math.inf: LARGEST_GAP}[norm]


def _rounding(kind: int, width: int) -> Rounding:
    return rounding_to_bytes(width) if kind == BYTES else rounding_to_halves(width)


def bound_of(
    xp: Any, kind: int, width: int, squares: Array, losses: Array
) -> RoundedBound | SumBound:
    """Return the bound for queries with these sums, from an Encoder of that kind and width."""
    if kind >= GAPS:
        return SumBound(losses, width)
    return RoundedBound(xp, squares, losses, _rounding(kind, width), GAIN)


class Encoder:
    """Writes tables of one kind, for the screen called `name`.

    Rows for products are padded to a multiple of `step` features.
    """

    def __init__(self, name: str, space: Space, kind: int, step: int = 1) -> None:
        self.name = name
        self.space = space
        self.kind = kind
        self.device = space.device
        self.engine: Any = engine_of(space.device)
        rounds = kind < GAPS
        self.step = 32 if rounds else 16  # The kernel writes this many features at a time.
        unit = math.lcm(step, self.step)
        self.width = -(-space.width // unit) * unit if rounds else space.width
        factors = HOST.put(space.factors) * (GAIN if rounds else 1.0)
        self.frame = self.device.put(np.stack([HOST.put(space.centre), factors]))
        rounding = _rounding(kind, self.width)
        box, penalty = (HALF_BOX, rounding.penalty) if rounds else (BOX, 0.0)
        self.numbers = [bits_of(number) for number in (box, penalty, rounding.caution)]
        self.no_ids = self.device.empty(1, self.device.xp.int64)

    def empty(self, total: int, cell: int) -> Table:
        """Allocate a table of `total` rows, in cells of `cell` rows."""
        device = self.device
        xp = self.device.xp
        dtype = {HALVES: xp.float16, BYTES: xp.int8}.get(self.kind, xp.float32)
        shape = (total, self.width) if self.kind < GAPS else (self.width, total)
        return Table(
            Aligned(device.empty(shape, dtype)),
            Aligned(device.empty(total, xp.float32)),
            Aligned(device.empty((3, total // cell), xp.float32)),
        )

    def write(self, lifted: Rows, ids: Array | None, table: Table, slots: slice) -> Array:
        """Fill the slots with the rows `ids`, or all, and then padding. Return the rows' sums."""
        count = len(lifted) if ids is None else len(ids)
        sums = self.device.empty((3, count))
        arguments = (
            lifted.values,
            sums if lifted.scaling is None else lifted.scaling,
            self.no_ids if ids is None else ids,
            self.frame,
            *table,
            sums,
            slots.start,
            count,
            lifted.width,
            -(-self.width // self.step),
            table.size,
            table.size // table.cells.array.shape[1],
            int(ids is not None),
            *self.numbers,
        )
        constants = {"KIND": self.kind, "STEP": self.step, "SCALED": lifted.scaling is not None}
        programs = (slots.stop - slots.start) // ROWS
        self.engine.launch(
            self.name, Launch(encoding.encode, programs, arguments, constants, warps=8)
        )
        return sums

    def queries(self, lifted: Rows, unit: int) -> tuple[Table, Array]:
        """Return a table padded to a multiple of `unit` rows, each a cell, and the rows' sums."""
        table = self.empty(-(-len(lifted) // unit) * unit, cell=1)
        return table, self.write(lifted, None, table, slice(0, table.size))

    def references(self, rows: Rows, order: Array, table: Table) -> Array:
        """Fill the table with the rows `order`, and return their squared lengths in the space.

        Only a lift makes a copy of the rows, a block at a time.
        """
        elements = self.device.block_elements()
        size = elements // rows.width if self.space.lifts else elements
        blocks = split(len(order), max(1, size // ROWS) * ROWS)
        squares = self.device.empty(len(order))
        for block in blocks:
            slots = slice(block.start, table.size if block is blocks[-1] else block.stop)
            if self.space.lifts:
                sums = self.write(self.space.lift(rows[order[block]], False), None, table, slots)
            else:
                sums = self.write(rows, order[block], table, slots)
            squares[block] = sums[2]
        return squares


class Keys(NamedTuple):
    """A filter as the kernels read it."""

    rows: Array  # These are the (conditions, rows) keys, in the order of a table.
    intervals: Array  # The shape is (queries, conditions, 2).
    conditions: int

    @classmethod
    def of(cls, filter: Filter | None, members: Array, rows: int, count: int, queries: int) -> Keys:
        """Lay out the filter of `count` queries, padded to so many `rows` and `queries`."""
        if filter is None:
            return cls(members, members, 0)
        device = device_of(members)
        conditions = len(filter.keys)
        keys = device.full((conditions, rows), 0, device.xp.int32)
        intervals = device.full((queries, conditions, 2), 0, device.xp.int32)
        keys[:, : len(members)] = device.xp.take(filter.keys, members, axis=1)
        intervals[:count] = filter.intervals
        return cls(keys, intervals, conditions)
