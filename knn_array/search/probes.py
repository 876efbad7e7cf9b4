"""Look at a sample of the data, for what its shape cannot tell."""

from __future__ import annotations

import math

import numpy as np

from ..core.rows import Rows
from ..devices.blas import matmul
from ..devices.places import Array
from ..kernels.protocol import Request
from ..kernels.spaces import Space, sample_rows
from .components import kth_distances
from .costs import Glance
from .index import Index

PROBE_QUERIES = 32
GLANCE_ELEMENTS = 1 << 16
TREE_ROWS = 4096
# Splitting a feature prunes little once neighbours are this many of its deviations apart.
HOPELESS = 2.5
# Bytes, and words, cannot rank rows whose squared distance is below this share of their squared
# lengths. For float32 products, the share is this much for each feature.
BYTE_BLUR, WORD_BLUR, FLOAT_BLUR = 1e-3, 2e-5, 2e-6
GUIDE_ROWS = 512
REPEAT_ROWS = 256


def expected_within(index: Index, tuned: bool, queries: Rows, radius: float) -> int:
    sample = index.rows.sample(max(256, min(index.count // 16, 4 * GLANCE_ELEMENTS // index.width)))
    within = index.measure(tuned).dense(queries, sample) <= radius
    return int(index.place.xp.count_nonzero(within)) * int(index.count) // int(within.size)


def equal_share(rows: Array) -> float:
    """The share of the pairs of these rows that are equal, as far as some of the columns show."""
    narrowed = np.ascontiguousarray(rows[:, :: 1 + rows.shape[1] // 64])
    copies = np.unique_counts(narrowed.view(f"V{narrowed[0].nbytes}")).counts
    return float(np.vecdot(copies, copies - 1)) / len(rows) ** 2


def glance(index: Index) -> Glance:
    space = index.space
    assert space is not None
    sample = index.rows.sample(max(24, sample_rows(index.rows) // 2), index.members())
    points = space.coordinates(sample, as_queries=False)
    products, pairs = matmul(points, points.T), np.tri(len(points), k=-1, dtype=bool)
    squares = products.diagonal() + 1e-100
    sums = squares + squares[:, None]
    gaps = (1 - 2 * products / sums)[pairs]
    cosines = (products / np.sqrt(squares * squares[:, None]))[pairs]
    if len(gaps) < 2:
        return Glance(1.0)
    blurs = BYTE_BLUR, WORD_BLUR, FLOAT_BLUR * space.width
    shares = (np.count_nonzero((gaps > 1e-14) & (gaps < blur)) / len(gaps) for blur in blurs)
    return Glance(min(space.width, 1 / (cosines.var() + 1e-100)), *shares)


def tree_is_plausible(index: Index, queries: Rows) -> bool:
    """A glance that needs no kernel."""
    space = index.space
    assert space is not None
    count = min(max(GLANCE_ELEMENTS // space.width, 128), 1024)
    points = space.coordinates(index.rows.sample(count, index.members()), as_queries=False)
    probes = space.coordinates(queries, as_queries=True)
    squares = np.vecdot(points, points) - 2 * matmul(probes, points.T)
    nearest = np.partition(squares, 1, axis=1)[:, 1] + np.vecdot(probes, probes)
    return bool(np.sort(nearest)[len(nearest) // 2] < HOPELESS**2 * points.var(axis=0).max())


def tree_share(index: Index, queries: Rows, k: int) -> float:
    """The share of the rows that a query would measure, from a tree over a sample."""
    from ..kernels.cpu.tree_screen import TreeScreen

    space = index.space
    assert space is not None
    sample = index.rows.sample(min(TREE_ROWS, 16 * GLANCE_ELEMENTS // space.width), index.members())
    thinning = len(sample) / index.count
    request = Request(max(1, int(k * thinning)), None, 0, 0)
    work = TreeScreen(space, sample, None, leaf=32).search(queries, request)[1]
    share = min(1.0, work / len(queries) / len(sample))
    return float(share * thinning ** (0.35 * (1 - share)))  # more rows bring neighbours closer


def sketch_share(index: Index, tuned: bool, queries: Rows, sketch: Space, k: int) -> float:
    """The share of the blocks that a query would visit, if this sketch guided it."""
    space, sample = index.space, index.rows.sample(GUIDE_ROWS, index.members())
    assert space is not None
    near = np.sort(index.measure(tuned).dense(queries, sample), axis=1)[:, [1, 15]]
    near = np.column_stack([space.reach(column, queries) for column in near.T]) + 1e-20
    kth = kth_distances(near, k * len(sample) / index.count, space.width)[0]
    stretch, slack = sketch.allowance(queries)
    gaps = sketch.coordinates(queries, True)[:, None] - sketch.coordinates(sample, False)
    passing = np.linalg.norm(gaps, sketch.norm, axis=2) <= (1.1 * stretch * kth + slack)[:, None]
    return math.sqrt(passing.mean() + 1e-3)  # one row that passes opens its whole block
