"""When the k-d tree suits a job, and what it costs."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...devices.blas import matmul
from ...devices.places import HOST, Array
from ...engines.engine import Needs
from ...engines.host.buffers import RECTANGLE
from .. import costs
from ..costs import Cost
from ..offers import Material, Offer, Situation
from ..portable.offer import FLOAT64
from ..profile import SAMPLE_ELEMENTS, Profile
from .screen import BUILDERS, WIDEST_UNROLLED, TreeScreen, leaf_rows, search_kernel, tree_room


class Rates(NamedTuple):
    build: float = 400e3
    build_row: float = 50
    build_value: float = 2.0
    call: float = 50e3
    value: float = 0.09  # of a row in a visited leaf
    read: float = 0.12  # the same value, where a single query waits for memory
    row: float = 0.35
    query: float = 200
    query_value: float = 1
    ranking: float = 0.05  # a pair of neighbours


RATES = {
    "default": Rates(),
    "avx512": Rates(61e3, 26, 1.2, 56e3, 0.03, 0.1, 0.37, 160, 3.7, 0.056),
}
MOST_RANKED = 400
# A tree sorts each batch, so that a query finds in the cache what the last one read.
BATCH = 1 << 15
VALUE_BYTES, ROW_BYTES = 10, 24  # while it is built
# A probe is made only if a tree that visits this share of the rows would win clearly.
IDEAL_SHARE, CLEAR_WIN = 0.01, 0.8
# Splitting a feature prunes little once neighbours are this many of its deviations apart.
HOPELESS = 2.5
PROBE_ROWS, PROBE_LEAF = 2048, 16
# A real search visits this many times the leaves that it must, before its limit is drawn in.
DETOURS = 1.6


def _build(material: Material) -> TreeScreen:
    return TreeScreen(*material[:3])


def _offer(situation: Situation, visits: float) -> Offer:
    job, rates = situation.job, situation.job.rates(RATES)
    assert situation.norm is not None
    value = rates.value + rates.read / min(job.queries, costs.FEW) ** 2
    walk = visits * (job.width * value + rates.row) + rates.query + job.width * rates.query_value
    ranking = rates.ranking * min(job.k, MOST_RANKED) * job.k
    build = rates.build + job.references * (job.width * rates.build_value + rates.build_row)
    search = search_kernel(situation.norm, situation.metric.coordinates(job.width))
    return Offer(
        "k-d tree screen",
        Cost.of(build, rates.call, walk + ranking + costs.finish(job, 1.0)),
        (*situation.exact, RECTANGLE, *BUILDERS, search),
        _build,
        "tree",
        job.references * (VALUE_BYTES * job.width + ROW_BYTES),
        has_kernels=True,
        held=tree_room(job.k),
        batch=BATCH,
        recentres=True,
        fallbacks=(FLOAT64,) if situation.norm == 2 else (),
    )


def offers(situation: Situation, rival: Offer | None) -> Iterator[Offer]:
    job, profile = situation.job, situation.profile
    if (
        not (situation.machine.is_cpu and situation.tunable)
        or situation.norm is None
        or situation.algorithm == "brute"
    ):
        return
    if rival is None:
        visits = min(costs.log_visits(job, leaf_rows(job.width)), math.log(job.references))
        yield _offer(situation, math.exp(visits))
        return
    # A tree may prune far better than the number of features suggests.
    ideal, hinted = (
        _offer(situation, IDEAL_SHARE * job.references),
        situation.algorithm.endswith("_tree"),
    )
    if situation.seconds(ideal) < CLEAR_WIN * situation.seconds(rival) and (
        hinted or profile.fact(_is_plausible)
    ):
        share = profile.fact(_share_visited, 1 << job.k.bit_length() >> 1)
        yield _offer(situation, share * job.references + 4 * job.k)


def _sampled(profile: Profile, count: int) -> tuple[Array, Array, Array]:
    """The coordinates of some rows and of some queries, and the squared distances between them."""
    points = profile.space.coordinates(profile.sample(count), as_queries=False)
    probes = profile.space.coordinates(profile.queries, as_queries=True)
    squares = np.vecdot(points, points) - 2 * matmul(probes, points.T)
    return points, probes, squares + np.vecdot(probes, probes)[:, None]


def _is_plausible(profile: Profile) -> bool:
    points, _, squares = _sampled(
        profile, min(max(SAMPLE_ELEMENTS // profile.space.width, 128), 1024)
    )
    nearest = np.sort(np.partition(squares, 1, axis=1)[:, 1])  # the first may be the query itself
    return bool(nearest[len(nearest) // 2] < HOPELESS**2 * points.var(axis=0).max())


def _share_visited(profile: Profile, k: int) -> float:
    """Of the rows, by a query, as a tree over a sample shows. It needs no kernel."""
    norm, most = profile.space.norm, 8 * SAMPLE_ELEMENTS // profile.space.width
    points, probes, squares = _sampled(profile, max(2 * PROBE_LEAF, min(PROBE_ROWS, most)))
    thinning, depth = len(points) / len(profile.rows), int(math.log2(len(points) / PROBE_LEAF))
    rank = min(max(1, int(k * thinning)), len(points)) - 1
    reach = np.linalg.norm(probes - points[np.argpartition(squares, rank)[:, rank]], norm, axis=1)
    nodes = np.arange(len(points) >> depth << depth)[None]
    for _ in range(depth):
        widest = points[nodes[:, :: max(1, nodes.shape[1] // 16)]].var(axis=1).argmax(axis=1)
        order = np.argpartition(points[nodes, widest[:, None]], nodes.shape[1] // 2)
        nodes = HOST.pick(nodes, order).reshape(2 * len(nodes), -1)
    leaves = points[nodes.T]
    gaps = np.clip(probes[:, None], leaves.min(axis=0), leaves.max(axis=0)) - probes[:, None]
    needed = np.mean(np.linalg.norm(gaps, norm, axis=2) <= reach[:, None])
    share = min(1.0, DETOURS * max(needed, 1 / len(nodes)))
    return float(share * thinning ** (0.35 * (1 - share)))  # more rows bring neighbours closer


def kernels() -> Needs:
    variants = itertools.product((1.0, 2.0, math.inf), range(1, WIDEST_UNROLLED + 2))
    return RECTANGLE, *BUILDERS, *itertools.starmap(search_kernel, variants)
