"""What a screen promises, and the self-test that holds its kernels to that promise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..core.filters import Filter
from ..core.measure import Measure
from ..core.metrics import resolve_metric
from ..core.rows import Rows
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
    # On a first attempt at k, a screen may also leave out the rows beyond this reach.
    farthest: Array | None = None

    def for_queries(self, rows: slice) -> ScreenRequest:
        reach, farthest = (None if it is None else it[rows] for it in (self.reach, self.farthest))
        filter = self.filter and self.filter.for_queries(rows)
        return self._replace(reach=reach, filter=filter, farthest=farthest)

    def first_horizons(self, device: Device, count: int) -> Array:
        """Return a new array of the horizons that so many queries start with."""
        known = self.farthest if self.reach is None else self.reach
        return device.full(count, np.inf) if known is None else device.xp.asarray(known, copy=True)


class Candidates(NamedTuple):
    """What a screen finds for a batch of queries."""

    ids: Array  # The shape is (queries, any width), padded with ABSENT.
    horizon: Array  # `ids` holds every row whose distance has a reach of this or less.
    floors: Array | None = None  # These are lower bounds on the candidates' distances in the space.


class Counted(NamedTuple):
    """What a screen that counts finds for a batch of queries."""

    inside: Array  # So many rows are surely within each radius. With -1, the screen gave up.
    ids: Array  # These padded rows hold every other that may be within it.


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


class OwnDistances:
    """The space of a screen whose horizons are the metric's own distances."""

    @staticmethod
    def reach(distances: Array, queries: Rows) -> Array:
        return distances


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


def passes_self_test(build: Callable[..., Screen], norm: float, width: int, count: int) -> bool:
    """Return whether the CPU screen build(space, rows, members) passes `finds_the_nearest`.

    Its references are far from the origin, and have near ties.
    """
    values = 1000 + np.random.default_rng(0).standard_normal((count + 37, width))
    values[-3:] = values[:3] + 1e-6
    references = Rows(HOST, values)
    queries = Rows(HOST, values[:SELF_TEST_QUERIES] + 0.01)
    space = Space(resolve_metric("minkowski", norm, None, width), references)
    screen = build(space, references, None)
    distances = Measure(space.metric, HOST).dense(queries, references)
    return finds_the_nearest(screen, queries, reaches_of(screen.space, queries, distances))


def reaches_of(space: Any, queries: Rows, distances: Array) -> Array:
    """Return the reach of each of the (queries, rows) distances, on the host."""
    repeated = queries[np.arange(distances.size) // distances.shape[1]]
    return space.reach(distances.reshape(-1), repeated).reshape(distances.shape)


def finds_the_nearest(
    screen: Screen, queries: Rows, reaches: Array, filter: Filter | None = None
) -> bool:
    """Return whether a screen misses no row within a horizon, and yet leaves most others out.

    Most horizons must also take in k rows. `reaches` has NaN for the rows that `filter` refuses.
    """
    request = ScreenRequest(SELF_TEST_K, None, reaches.shape[1], 1 << 26, filter=filter)
    found = screen.candidates(queries, request)
    needed = reaches <= HOST.put(found.horizon)[:, None]
    returned = np.zeros(reaches.shape, bool)
    for marks, ids in zip(returned, HOST.put(found.ids), strict=True):
        marks[ids[(ids >= 0) & (ids < len(marks))]] = True
    return bool(
        returned[needed].all()
        and not returned[np.isnan(reaches)].any()
        and np.median(needed.sum(axis=1)) >= SELF_TEST_K
        and returned[~needed].mean() < 1 / 2
    )
