"""Append to a sequence of parts at a cost that follows the rows added."""

from collections.abc import Callable, Sequence
from typing import Protocol


class Counted(Protocol):
    @property
    def count(self) -> int: ...


def appended[P: Counted](parts: Sequence[P], new: P, join: Callable[[P, P], P | None]) -> list[P]:
    """Join parts of like size, so that there are O(log n), and a row is copied O(log n) times."""
    grown = [*parts, new]
    while len(grown) > 1 and grown[-2].count <= 2 * grown[-1].count:
        joined = join(grown[-2], grown[-1])
        if joined is None:
            break
        grown[-2:] = [joined]
    return grown
