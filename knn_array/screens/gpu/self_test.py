"""The self-test of the GPU's screens, which has the dtypes and the filter of the user's job."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ...core.filters import Filter
from ...core.measure import Measure
from ...core.metrics import resolve_metric
from ...core.rows import Rows
from ...devices.device import HOST, Array
from ..screen import SELF_TEST_QUERIES, Screen, finds_the_nearest, reaches_of
from ..spaces import Space


def verify_screen(
    screen: Any,
    queries: Rows,
    filter: Filter | None,
    build: Callable[..., Screen],
    count: int,
    variant: Hashable = None,
) -> None:
    """Test the kernels that `screen` is about to launch for these lifted queries, if they are new.

    build(space, rows, members) makes a screen with the same kernels, here of `count` rows.
    `variant` holds whatever else tells the screen's kernels apart.
    """
    space = screen.space
    references = queries if space.lifts else screen.references
    types = [(rows.values.dtype, rows.scaling is None) for rows in (references, queries)]
    conditions = 0 if filter is None else len(filter.keys)
    screen.engine.verify(
        screen.name,
        (space.norm, space.width, *types, conditions, variant),
        lambda: _passes(build, space.norm, count, references, queries, conditions),
    )


def _passes(
    build: Callable[..., Screen],
    norm: float,
    count: int,
    like_references: Rows,
    like_queries: Rows,
    conditions: int,
) -> bool:
    """Return whether the screen finds what the host does. Its filter has so many `conditions`."""
    device = like_queries.device
    width = like_queries.width
    values = np.random.default_rng(0).normal(50, 15, (count, width)).clip(0, 99)
    if bool in (like_references.values.dtype, like_queries.values.dtype):
        values = values > 50
    if conditions:
        # The rows come in equal pairs, so that a refused row often lies beside a neighbour.
        values[1::2] = values[:-1:2]
    values[-3:] = values[:3]
    references = _rows_like(like_references, values)
    queries = _rows_like(like_queries, values[:SELF_TEST_QUERIES])

    metric = resolve_metric("minkowski", norm, None, width)
    distances = Measure(metric, HOST).dense(queries, references)
    reaches = reaches_of(Space(metric, references), queries, distances)
    filter = None
    if conditions:
        # Each interval leaves out one key of `period`, and some do that by wrapping around.
        period = 3 * conditions
        rng = np.random.default_rng(0)
        lows = rng.integers(0, period, (len(queries), conditions), np.int32)
        intervals = np.stack([lows, (lows - 1) % period], axis=2)
        filter = Filter(rng.integers(0, period, (conditions, count), np.int32), intervals)
        reaches[~filter.passes(slice(None))] = np.nan
        filter = filter.on(device)

    references, queries = references.on(device), queries.on(device)
    screen = build(Space(metric, references), references, None)
    return finds_the_nearest(screen, queries, reaches, filter)


def _rows_like(rows: Rows, values: Array) -> Rows:
    """Return the values as host rows in the dtype of `rows`, with a scaling if those have one."""
    turns = np.arange(len(values)) % 3
    scaling = None if rows.scaling is None else np.stack([turns / 8, 1 + turns / 64], axis=1)
    return Rows(HOST, values.astype(rows.values.dtype), scaling)
