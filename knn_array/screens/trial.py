"""The small hard problem on which a screen's kernels must prove themselves."""

from collections.abc import Callable

import numpy as np

from ..core.measure import Measure
from ..core.metrics import resolve_metric
from ..core.rows import Rows
from ..core.selection import ABSENT
from ..devices.places import HOST, Array, Place
from .protocol import Request, Screen
from .spaces import Space

QUERIES, K = 11, 2


def hard_problem(place: Place, norm: float, width: int, count: int) -> tuple[Space, Rows, Rows]:
    """References far from the origin, with twins and ragged edges, and some queries."""
    values = 1000 + np.random.default_rng(0).standard_normal((count + 37, width))
    values[-3:] = values[:3] + 1e-6
    references, queries = (Rows(place, place.put(a)) for a in (values, values[:QUERIES] + 0.01))
    return Space(resolve_metric("minkowski", norm, None, width), references), references, queries


def finds_all(
    build: Callable[..., Screen], place: Place, norm: float, width: int, count: int
) -> bool:
    space, references, queries = hard_problem(place, norm, width, count)
    on_host = (Rows(HOST, HOST.put(rows.values)) for rows in (queries, references))
    distances = Measure(space.metric, HOST).dense(*on_host)
    return holds_the_nearest(build(space, references, None), queries, distances)


def holds_the_nearest(screen: Screen, queries: Rows, distances: Array) -> bool:
    """Nothing within a horizon is missed, most horizons reach k rows, and most rows are out."""
    place, (count, total) = queries.place, distances.shape
    found = screen.candidates(queries, Request(K, None, total, 1 << 26))
    repeated = queries[place.put(np.arange(count * total) // total)]
    reach = HOST.put(screen.space.reach(place.put(distances.reshape(-1)), repeated))
    needed = reach.reshape(distances.shape) <= HOST.put(found.horizon)[:, None]
    ids = HOST.put(found.ids)
    complete = all(
        set(np.flatnonzero(row)) <= set(own) for row, own in zip(needed, ids, strict=True)
    )
    return bool(
        complete and np.median(needed.sum(axis=1)) >= K and (ids != ABSENT).sum() < needed.size / 2
    )
