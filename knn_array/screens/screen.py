"""What a screen promises, and the self-test that holds its kernels to that promise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..core.filters import Filter
from ..core.measure import Measure
from ..core.metrics import resolve_metric
from ..core.rows import Rows
from ..core.selection import ABSENT
from ..devices.device import HOST, Array, Device, device_of
from .spaces import Space


class ScreenRequest(NamedTuple):
    """Asks for every row within each query's `reach`, or where that is infinite, for k rows."""

    k: int
    reach: Array | None  # This is None on a first attempt at k, where a screen may take risks.
    capacity: int  # At most this many candidates are worth returning for one query.
    memory: int  # The screen may use this many bytes for temporaries.
    slices: int = 1  # This many threads may divide the references between them.
    filter: Filter | None = None  # The rows that it refuses are treated as absent.

    def for_queries(self, device: Device, rows: slice) -> ScreenRequest:
        reach = None if self.reach is None else self.reach[rows]
        return self._replace(
            reach=reach, filter=self.filter and self.filter.for_queries(device, rows)
        )


class Candidates(NamedTuple):
    """What a screen finds for a batch of queries."""

    ids: Array  # The shape is (queries, any width), padded with ABSENT.
    horizon: Array  # `ids` holds every row whose distance has a reach of this or less.
    floors: Array | None = None  # These are lower bounds on the candidates' distances in the space.


def join_candidates(parts: Sequence[Candidates]) -> Candidates:
    """Join the candidates of the same queries in disjoint slices of the references."""
    if len(parts) == 1:
        return parts[0]
    xp = device_of(parts[0].ids).xp
    ids, horizons, floors = zip(*parts, strict=True)
    return Candidates(
        xp.concat(ids, axis=1),
        functools.reduce(xp.minimum, horizons),
        None if floors[0] is None else xp.concat(floors, axis=1),
    )


class Screen(Protocol):
    """A cheap pass that proposes candidates, and proves how far it has missed no row."""

    @property
    def space(self) -> Any:
        """The space, whose reach(distances, queries) is the horizon that covers such rows."""

    @property
    def nbytes(self) -> int: ...

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates: ...


# A self-test has this many queries.
SELF_TEST_QUERIES = 11
# It asks for this many neighbours.
SELF_TEST_K = 2


def hard_problem(device: Device, norm: float, width: int, count: int) -> tuple[Space, Rows, Rows]:
    """Return a space, references far from the origin with near ties, and some queries."""
    values = 1000 + np.random.default_rng(0).standard_normal((count + 37, width))
    values[-3:] = values[:3] + 1e-6
    references, queries = (
        Rows(device, device.put(a)) for a in (values, values[:SELF_TEST_QUERIES] + 0.01)
    )
    return Space(resolve_metric("minkowski", norm, None, width), references), references, queries


def passes_self_test(
    build: Callable[..., Screen], device: Device, norm: float, width: int, count: int
) -> bool:
    """Return whether the screen build(space, rows, members) passes `finds_the_nearest`."""
    space, references, queries = hard_problem(device, norm, width, count)
    on_host = (Rows(HOST, HOST.put(rows.values)) for rows in (queries, references))
    distances = Measure(space.metric, HOST).dense(*on_host)
    return finds_the_nearest(build(space, references, None), queries, distances)


def finds_the_nearest(screen: Screen, queries: Rows, distances: Array) -> bool:
    """Return whether no row within a horizon is missed, most horizons reach k, and most rows are
    out.
    """
    device = queries.device
    (count, total) = distances.shape
    found = screen.candidates(queries, ScreenRequest(SELF_TEST_K, None, total, 1 << 26))
    repeated = queries[device.put(np.arange(count * total) // total)]
    reach = HOST.put(screen.space.reach(device.put(distances.reshape(-1)), repeated))
    needed = reach.reshape(distances.shape) <= HOST.put(found.horizon)[:, None]
    ids = HOST.put(found.ids)
    complete = all(
        set(np.flatnonzero(row)) <= set(own) for row, own in zip(needed, ids, strict=True)
    )
    return bool(
        complete
        and np.median(needed.sum(axis=1)) >= SELF_TEST_K
        and (ids != ABSENT).sum() < needed.size / 2
    )
