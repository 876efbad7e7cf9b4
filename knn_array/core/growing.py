"""Append to a sequence of parts at a cost that follows the rows added."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar


class Counted(Protocol):
    @property
    def count(self) -> int: ...


P = TypeVar("P", bound=Counted)


def appended(parts: Sequence[P], new: P, join: Callable[[P, P], P | None]) -> list[P]:
    """Join parts of like size, so that there are O(log n), and a row is copied O(log n) times."""
    grown = [*parts, new]
    while len(grown) > 1 and grown[-2].count <= 2 * grown[-1].count:
        joined = join(grown[-2], grown[-1])
        if joined is None:
            break
        grown[-2:] = [joined]
    return grown
