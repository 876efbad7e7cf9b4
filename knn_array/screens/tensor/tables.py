"""Rows in a space's coordinates, rounded and laid out for the GPU's kernels in one pass."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.filters import Filter
from ...core.rows import Rows
from ...devices.places import Array, place_of
from ...devices.threads import spans
from ...engines import engine_of
from ...engines.cuda.launches import Aligned, Launch, bits_of
from ..spaces import BOX, Space
from . import programs

HALVES, BYTES, GAPS, LARGEST_GAP = (
    kind.value for kind in (programs.HALVES, programs.BYTES, programs.GAPS, programs.LARGEST_GAP)
)
ROWS: int = programs.ROWS.value
# Typical coordinates are near 1. This lifts small ones clear of float16's underflow.
GAIN, HALF_BOX = 16.0, 2.0**15
WIDEST_WHOLE, STEP = 128, 64  # wider rows are multiplied a step at a time


class Table(NamedTuple):
    values: Aligned
    terms: Aligned  # each row's base and scale


class Encoder:
    def __init__(self, space: Space, kind: int) -> None:
        self.space, self.kind, self.place, width = space, kind, space.place, space.width
        self.engine: Any = engine_of(space.place)
        xp, rounds = space.place.xp, kind < GAPS
        whole = max(32, 1 << (width - 1).bit_length())
        self.width = (
            width if not rounds else whole if width <= WIDEST_WHOLE else -(-width // STEP) * STEP
        )
        self.frame = xp.stack([space.centre, space.factors * (GAIN if rounds else 1.0)])
        self.box = HALF_BOX if rounds else BOX

    def empty(self, total: int) -> Table:
        xp = self.place.xp
        dtype = {HALVES: xp.float16, BYTES: xp.int8}.get(self.kind, xp.float32)
        shape = (total, self.width) if self.kind < GAPS else (self.width, total)
        return Table(
            Aligned(self.place.empty(shape, dtype)),
            Aligned(self.place.empty((2, total), xp.float32)),
        )

    def write(self, lifted: Rows, ids: Array | None, table: Table, slots: slice) -> Array:
        """The rows `ids`, or all, and then padding, fill those slots. Returns the rows' sums."""
        count = len(lifted) if ids is None else len(ids)
        sums, scaled = self.place.empty((2, count)), lifted.scaling is not None
        arguments = (
            lifted.values,
            lifted.scaling if scaled else sums,
            sums if ids is None else ids,
            self.frame,
            *table,
            sums,
            slots.start,
            count,
            lifted.width,
            table.terms.array.shape[1],
            bits_of(self.box),
        )
        constants = {
            "KIND": self.kind,
            "WIDTH": self.width,
            "SCALED": scaled,
            "CHOSEN": ids is not None,
        }
        self.engine.launch(
            Launch(programs.encode, (slots.stop - slots.start) // ROWS, arguments, constants)
        )
        return sums

    def queries(self, lifted: Rows, unit: int) -> tuple[Table, Array]:
        total = -(-len(lifted) // unit) * unit
        return (table := self.empty(total)), self.write(lifted, None, table, slice(0, total))

    def references(self, rows: Rows, order: Array, table: Table) -> Iterator[Array]:
        """Fill the table, and yield each block's sums. Only a lift makes a copy, of one block."""
        total, elements = table.terms.array.shape[1], self.place.block_elements()
        size = elements // rows.width if self.space.lifts else elements
        blocks = spans(len(order), max(1, size // ROWS) * ROWS)
        for block in blocks:
            slots = slice(block.start, total if block is blocks[-1] else block.stop)
            if self.space.lifts:
                yield self.write(self.space.lift(rows[order[block]], False), None, table, slots)
            else:
                yield self.write(rows, order[block], table, slots)


class Keys(NamedTuple):
    """A filter as the kernels read it."""

    rows: Array  # in the order of a table
    intervals: Array  # (2, queries)
    kind: int

    @classmethod
    def of(cls, filter: Filter | None, members: Array, rows: int, count: int, queries: int) -> Keys:
        """For `count` queries. Both arrays are padded, to so many `rows` and `queries`."""
        if filter is None:
            return cls(members, members, 0)
        place = place_of(members)
        keys, intervals = (
            place.full(rows, -1, place.xp.int32),
            place.full((2, queries), 0, place.xp.int32),
        )
        keys[: len(members)] = place.gather(filter.keys, members)
        intervals[0, :count], intervals[1, :count] = filter.intervals(place, count)
        return cls(keys, intervals, 1 + filter.outside)
