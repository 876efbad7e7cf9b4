"""What a screen promises."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ..core.devices import Array
from ..core.rows import Rows
from .spaces import Space


class Request(NamedTuple):
    """For each query, every row within its `reach`, or enough for k where that is not finite."""

    k: int
    reach: Array | None  # None on a first attempt at k, where a screen may take risks
    room: int  # the most candidates worth returning for one query
    memory: int  # bytes for temporaries
    share: tuple[int, int] = (0, 1)  # search only the i-th of n parts of the references


class Candidates(NamedTuple):
    ids: Array  # (queries, any width), padded with ABSENT
    horizon: Array  # every row that is no farther than this, in the space, is in `ids`
    floors: Array | None = None  # a lower bound on each candidate's distance in the space


class Screen(Protocol):
    space: Space
    divisible: bool  # whether it honours Request.share

    def candidates(self, queries: Rows, request: Request) -> Candidates: ...


def leaf_rows(width: int) -> int:
    """Rows in a leaf of the tree. Boxes prune less as features are added, so leaves grow."""
    return 48 if width <= 4 else 96
