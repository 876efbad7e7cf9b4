"""How a scan is tiled on each GPU. No answer depends on it."""

from typing import NamedTuple

from .tables import BYTES, GAPS

# Rows up to this wide are multiplied in one step, so that their queries stay in shared memory.
WIDEST_WHOLE = 128
HOPPER = 90


class Shape(NamedTuple):
    """A program of `warps` warps scores `parts` blocks of `high` queries against `wide` rows."""

    high: int
    parts: int
    wide: int
    cell: int  # Rows in a cell.
    step: int  # Features in one product.
    warps: int
    stages: int  # Tiles of shared memory that loads take in turn.
    across: int = 4  # Threads that share a query's scores, or 1 where no tensor core is used.

    @property
    def queries(self) -> int:
        return self.high * self.parts

    @property
    def cells(self) -> int:
        """The cells in a tile."""
        return self.wide // self.cell


def shape_for(kind: int, width: int, capability: int) -> Shape:
    """Choose the shape for rows of `width` features.

    No shape has been timed. Those for GPUs other than Hopper fit the 99 KB of shared memory that a
    block may have on the smallest of them.
    """
    is_whole = width <= WIDEST_WHOLE
    whole = max(32, 1 << (width - 1).bit_length())
    if kind >= GAPS:
        return Shape(128, 1, 64, 8, 32, 4, 2, across=1)
    if capability != HOPPER:
        return Shape(128, 1, 64, 8, whole if is_whole else 64, 4, 3 if kind == BYTES else 2, 8)
    if kind == BYTES:
        return (
            Shape(128, 2, 128, 32, whole, 8, 3) if is_whole else Shape(128, 1, 256, 16, 128, 8, 4)
        )
    return Shape(128, 2, 64, 16, whole, 8, 2) if is_whole else Shape(128, 1, 128, 16, 64, 8, 3)
