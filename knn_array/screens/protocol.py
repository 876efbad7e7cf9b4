"""What a screen promises."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..core.filters import Filter
from ..core.rows import Rows
from ..devices.places import Array, Place, place_of


class Request(NamedTuple):
    """For each query, every row within its `reach`, or enough for k where that is not finite."""

    k: int
    reach: Array | None  # None on a first attempt at k, where a screen may take risks
    room: int  # the most candidates worth returning for one query
    memory: int  # bytes for temporaries
    slices: int = 1  # threads that may divide the references between them
    filter: Filter | None = None  # other rows are as if they were not there

    def of(self, place: Place, rows: slice) -> Request:
        reach = None if self.reach is None else self.reach[rows]
        return self._replace(reach=reach, filter=self.filter and self.filter.of(place, rows))


class Candidates(NamedTuple):
    ids: Array  # (queries, any width), padded with ABSENT
    horizon: Array  # `ids` holds every row whose distance has a reach of this or less
    floors: Array | None = None  # a lower bound on each candidate's distance in the space


def united(parts: Sequence[Candidates]) -> Candidates:
    """Of the same queries, from disjoint slices of the references."""
    if len(parts) == 1:
        return parts[0]
    xp, (ids, horizons, *bounds) = place_of(parts[0].ids).xp, zip(*parts, strict=True)
    joined = (None if bound[0] is None else xp.concat(bound, axis=1) for bound in bounds)
    return Candidates(xp.concat(ids, axis=1), functools.reduce(xp.minimum, horizons), *joined)


class Screen(Protocol):
    @property
    def space(self) -> Any:
        """Its reach(distances, queries) is the horizon that covers every row so near."""

    @property
    def nbytes(self) -> int: ...

    def candidates(self, queries: Rows, request: Request) -> Candidates: ...
