"""The bounds as properties: no screen ever leaves out a row within its horizon."""

import functools
import math
import re
from unittest import mock

import numba
import numpy as np
import oracle
import pytest
from emulation import emulating
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import KINDS, problems, rows_of_kind

import knn_array as ka
from knn_array.core.measure import Measure
from knn_array.core.metrics import resolve_metric
from knn_array.core.selection import ABSENT
from knn_array.devices.device import HOST
from knn_array.engines import engine_of
from knn_array.engines.host.arguments import RECTANGLE
from knn_array.engines.host.arithmetic import PRODUCTS
from knn_array.engines.host.kernels.candidates import rank_value
from knn_array.engines.host.kernels.vectors import Vectors
from knn_array.screens import bounds, portable
from knn_array.screens.integer import pruning
from knn_array.screens.integer.layout import TILES, runnable_tiles
from knn_array.screens.integer.pruning import BlockPruner
from knn_array.screens.integer.screen import IntegerScreen, integer_kernels
from knn_array.screens.partition import PARTITION_KERNELS
from knn_array.screens.projection import ProjectedSpace, projection_of
from knn_array.screens.screen import ScreenRequest
from knn_array.screens.spaces import space_for
from knn_array.screens.tree.screen import TreeScreen, tree_kernel
from knn_array.search.cascade import Cascade

METRICS = {2: ["euclidean", "cosine", "inner_product"], 1: ["manhattan"], math.inf: ["chebyshev"]}


def integers(name):
    """Builds an integer screen with that tile."""
    if name in TILES and name not in runnable_tiles(name.rpartition("_")[2]):
        emulate(name)
    engine_of(HOST).load((RECTANGLE, *integer_kernels(name)))
    return lambda space, rows, members, *rest: IntegerScreen(space, rows, members, name, *rest)


def tree(space, rows, members, leaf=None):
    engine_of(HOST).load((RECTANGLE, *PARTITION_KERNELS, tree_kernel(space.norm, space.width)))
    return TreeScreen(space, rows, members, leaf)


def searched(build, place, metric, references, queries, k, room, radius=False, space_of=space_for):
    """Checks the promise, and returns the share of queries settled and the candidates for each."""
    measure = Measure(resolve_metric(metric, 2, None, references.shape[1]), place)
    if metric == "cosine":
        references, queries = (
            np.vstack([r[r.any(axis=1)], np.ones_like(r[:1])]) for r in (references, queries)
        )
    rows, asked = (measure.prepare(place.put(array)) for array in (references, queries))
    space = space_of(measure.metric, rows, None)
    space.loose = True  # so that floors are returned
    distances = oracle.distances(queries, references, metric)
    owners = place.put(np.repeat(np.arange(len(queries)), len(references)))
    reach = space.reach(place.put(np.sort(distances).ravel()), asked[owners])
    reach = HOST.put(reach).reshape(distances.shape)
    order, kth = np.argsort(distances, kind="stable"), reach[:, min(k, len(references)) - 1]
    request = ScreenRequest(0 if radius else k, place.put(kth) if radius else None, room, 1 << 24)
    ids, horizon, floors = (
        None if a is None else HOST.put(a)
        for a in build(space, rows, None).candidates(asked, request)
    )
    for i, (row, needed) in enumerate(zip(ids, reach <= horizon[:, None], strict=True)):
        present = row[row != ABSENT]
        assert len(set(present)) == len(present)
        assert set(order[i, needed]) <= set(present) <= set(order[i])
        if floors is not None:
            lowest = dict(zip(row, floors[i], strict=True))
            assert all(
                lowest[j] <= r for j, r in zip(order[i, needed], reach[i, needed], strict=True)
            )
    return np.mean(kth <= horizon), (ids != ABSENT).sum(axis=1).mean()


def projected(metric, rows, members, tuned=True):
    base = space_for(metric, rows, members)
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((base.width, base.width)))[0]
    return ProjectedSpace(base, basis[:, : 1 + 7 * base.width // 8], rows, members, tuned)


def holds(
    build, place, norm, examples=60, widest=230, space_of=space_for, most_k=600, ordinary_width=21
):
    @settings(max_examples=examples)
    @given(
        problems(600, widest),
        st.sampled_from(METRICS[norm]),
        st.booleans(),
        st.sampled_from([16, 700]),
    )
    def check(problem, metric, radius, room):
        references, queries, k = problem
        k = min(k, most_k)
        searched(build, place, metric, references, queries, k, 2 * k + room, radius, space_of)

    check()
    rows = np.random.default_rng(0).standard_normal((2040, ordinary_width))
    settled, candidates = searched(
        build, place, METRICS[norm][0], rows[:2000], rows[2000:], 5, 300, False, space_of
    )
    assert settled > (0.9 if space_of is space_for else 0.7)
    assert candidates < (30 if space_of is space_for else 100)


def own_and_others(*operations):
    """An operation stands for this CPU's best tile. The other tiles take a compile each."""
    best = {runnable_tiles(name)[0]: name for name in operations if runnable_tiles(name)}
    others = (name for name in TILES if name.endswith(operations) and name not in best)
    return [*best.values(), *(pytest.param(name, marks=pytest.mark.thorough) for name in others)]


@functools.cache
def emulate(name):
    """Compile another CPU's tile with its instructions in plain arithmetic."""
    with mock.patch.object(Vectors, "call", emulating(Vectors.call)):
        for kernel in integer_kernels(name):
            kernel.install(kernel.compiled())


@pytest.mark.parametrize("name", own_and_others("dot", "words", "gaps"))
def test_integer_screens(name):
    holds(integers(name), HOST, 1 if name.endswith("gaps") else 2)


@pytest.mark.parametrize("name", own_and_others("dot", "words"))
@pytest.mark.parametrize("width", [1, 4, 64, 128, 132, 1000])
def test_the_largest_codes_do_not_overflow(name, width, rng):
    signs = rng.choice([-1.0, 1.0], (100, 1)) * np.where(rng.random((100, width)) < 0.01, -1, 1)
    rows = np.vstack([signs, signs * (np.arange(width) < 2), np.zeros((200, width))])
    settled, candidates = searched(integers(name), HOST, "euclidean", rows, rows[:200:9], 3, 900)
    assert settled == 1
    assert 3 <= candidates < 250


@pytest.mark.parametrize("norm", METRICS)
def test_tree(norm):
    holds(lambda *arguments: tree(*arguments, leaf=4), HOST, norm, widest=12)


@given(st.integers(0, 2**32), st.sampled_from([2, 30, 10**6]))
@settings(max_examples=300)
def test_ranking_a_run(seed, levels):
    rng = np.random.default_rng(seed)
    count = int(np.exp(rng.uniform(0, 6)))
    run = rng.integers(0, levels, count + 32).astype(np.float32)
    rank, spare = int(rng.integers(1, count + 1)), int(rng.choice([0, 3]))
    assert ranked(run, count, rank, spare) in np.sort(run[:count])[rank - 1 : rank + spare]


@numba.njit
def ranked(run, count, rank, spare):
    return rank_value(run, 0, count, rank, spare)


@pytest.mark.parametrize("fine", [False, True])
def test_portable(on, fine):
    holds(
        lambda *a: portable.PortableScreen(*a, fine=fine, stored=not fine), on.place, 2, examples=15
    )


@pytest.mark.parametrize("width", [16, 300, 4200])
def test_clusters_near_the_resolution_of_float32(rng, width):
    kind = portable.PortableScreen
    for spread in (1e-2, 1e-3, 1e-4):
        rows = rng.normal(size=(5, width))[np.arange(240) % 5] + spread * rng.normal(
            size=(240, width)
        )
        for radius in (False, True):
            assert (
                searched(kind, HOST, "euclidean", rows[:200], rows[200:], 9, 700, radius)[0] > 0.9
            )


def test_sums_in_pieces(monkeypatch):
    kind = portable.PortableScreen
    monkeypatch.setattr(portable, "LONGEST_SUM", 40)
    for seed, name in enumerate(KINDS):
        rows = rows_of_kind(name, np.random.default_rng(seed), 310, 131)
        searched(kind, HOST, "euclidean", rows[:300], rows[295:], 4, 700)


@pytest.mark.parametrize("tuned", [False, True])
def test_projection(tuned):
    engine_of(HOST).load((PRODUCTS,))
    space_of = functools.partial(projected, tuned=tuned)
    holds(portable.PortableScreen, HOST, 2, examples=15, space_of=space_of)


@pytest.mark.parametrize(
    ("operation", "space_of", "sketched"),
    [
        ("dot", space_for, False),
        ("dot", space_for, True),
        ("dot", projected, True),
        ("words", space_for, True),
        ("gaps", space_for, False),
        ("gaps", space_for, True),
    ],
)
@pytest.mark.parametrize("row_bytes", [1, 1000], ids=["by box", "by row"])
def test_skipping_blocks(monkeypatch, operation, space_of, sketched, row_bytes):
    if not runnable_tiles(operation):
        pytest.skip("this CPU has no such tile")
    monkeypatch.setattr(pruning, "BLOCK_ROWS", (8, 8))

    def build(space, rows, members):
        few = getattr(space, "base", space)
        if sketched:
            basis = np.eye(few.width)[:, :3]
            if operation == "gaps":
                basis = np.resize([[1, 0], [0, -1], [-1, 0]], (few.width, 2))
            few = projection_of(few, basis, rows, members)
        engine_of(HOST).load(PARTITION_KERNELS)
        return integers(operation)(space, rows, members, BlockPruner(few, rows, members, row_bytes))

    holds(build, HOST, 1 if operation == "gaps" else 2, 30, widest=24, space_of=space_of)


@pytest.mark.parametrize(
    ("rank", "route"), [(3, "skipping far blocks|k-d tree"), (30, "components")]
)
@pytest.mark.skipif(not runnable_tiles("dot"), reason="this CPU has no byte kernel")
def test_the_planner_finds_structure(rng, rank, route):
    mixing = rng.standard_normal((rank, 400), np.float32)
    rows = rng.standard_normal((50_000, rank), np.float32) @ mixing
    references, queries = rows[:30_000], rows[30_000:]
    references[::999] = 0
    model = ka.NearestNeighbors(metric="cosine", algorithm="tuned").fit(references)
    assert re.search(route, model.explain(queries).partition(":")[0])
    expected = oracle.kneighbors(references, queries[::4000], 5, "cosine")
    oracle.assert_same((array[::4000] for array in model.kneighbors(queries)), expected)


@pytest.mark.parametrize(
    ("norm", "in_bytes"), [(2, False), (2, True), (1, False), (math.inf, False)]
)
def test_gpu_screens(gpu, norm, in_bytes):
    from knn_array.screens.gpu.tensor import TensorScreen

    def build(*material):
        screen = TensorScreen(*material, in_bytes)
        screen.most_groups = 64  # so that runs have several tiles
        return screen

    holds(build, gpu.place, norm, examples=12, widest=230 if norm == 2 else 3, most_k=8)


@pytest.mark.parametrize("norm", METRICS)
def test_gpu_boxes(gpu, norm):
    from knn_array.screens.gpu.boxes import BoxScreen

    holds(BoxScreen, gpu.place, norm, examples=10, widest=3, most_k=32, ordinary_width=3)


@pytest.mark.parametrize(
    ("route", "metric", "width", "algorithm"),
    [
        ("k-d tree", "euclidean", 3, "tuned"),
        ("byte", "euclidean", 64, "tuned"),
        ("word", "euclidean", 2000, "tuned"),
        ("byte", "manhattan", 64, "tuned"),
        ("byte", "euclidean", 3, "brute"),
        ("portable", "cosine", 64, "portable"),
    ],
)
def test_the_planned_screen_settles_ordinary_data(
    monkeypatch, warm, rng, route, metric, width, algorithm
):
    if route in ("byte", "word") and not runnable_tiles("words"):
        pytest.skip("this CPU has no such kernel")
    references = rng.standard_normal((min(20_000, 2_000_000 // width), width))
    queries = rng.standard_normal((1000, width))
    monkeypatch.delattr(Cascade, "_search_directly")
    model = ka.NearestNeighbors(metric=metric, algorithm=algorithm).fit(references)
    assert re.search(route, model.explain(queries).partition(":")[0])
    found = model.kneighbors(queries)
    oracle.assert_same(
        (array[:20] for array in found), oracle.kneighbors(references, queries[:20], 5, metric)
    )


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize("count", [1, 2, 7])
def test_threads_share_the_references_of_few_queries(rng, algorithm, count):
    references, queries = (
        rng.integers(0, 3, (40_000, 90), np.uint8),
        rng.integers(0, 3, (count, 90)),
    )
    model, expected = (
        ka.NearestNeighbors(algorithm=algorithm).fit(references),
        oracle.kneighbors(references, queries, 5),
    )
    for _ in range(5):  # the plan changes as queries add up
        oracle.assert_same(model.kneighbors(queries), expected)


def test_a_guide_skips_nothing_for_a_horizon_too_far_for_the_codes(monkeypatch, rng):
    def tiny_steps(screen, sample):
        screen.unit = 1e-18
        screen.frame = screen.frame._replace(
            factors=screen.space.factors / 1e-18, lowest=0.0, highest=255.0
        )

    def build(space, rows, members):
        return integers("gaps")(space, rows, members, BlockPruner(space, rows, members, 1))

    if not runnable_tiles("gaps"):
        pytest.skip("this CPU has no such tile")
    monkeypatch.setattr(pruning, "BLOCK_ROWS", (8, 8))
    monkeypatch.setattr(IntegerScreen, "_fit_range", tiny_steps)
    engine_of(HOST).load(PARTITION_KERNELS)
    rows = rng.random((520, 9))
    for radius in (False, True):
        assert searched(build, HOST, "manhattan", rows[:510], rows[510:], 3, 900, radius)[1] >= 3


def settled_in_far_clusters(place, rng, apart, fine, space_of):
    rows = rng.standard_normal((640, 8)) + apart * rng.standard_normal((8, 8))[np.arange(640) % 8]
    build = functools.partial(portable.PortableScreen, fine=fine)
    return searched(build, place, "euclidean", rows[:600], rows[600:], 3, 700, True, space_of)[0]


def test_portable_rounding_in_clusters_far_from_the_centre(on, rng):
    assert settled_in_far_clusters(on.place, rng, 1e3, False, space_for) == 1


def test_projection_in_clusters_far_from_the_centre(rng):
    assert settled_in_far_clusters(HOST, rng, 1e7, True, projected) == 1


@pytest.mark.parametrize("rounding", [bounds.rounding_to_bytes(64), bounds.rounding_to_halves(64)])
def test_the_bound_of_gpu_screens_covers_the_worst_rounding(rng, rounding):
    """Rounding moves each query and its row straight apart, by amounts of every size."""
    queries, gaps = rng.standard_normal((2, 999, 64))
    distances = np.linalg.norm(gaps, axis=1)
    shares = 10 ** rng.uniform(-5, 0, (2, 999))
    query_losses, row_losses = (shares * distances) ** 2
    rounded_queries = queries - shares[0][:, None] * gaps
    rounded_rows = queries + (1 + shares[1][:, None]) * gaps
    bases = np.vecdot(rounded_rows, rounded_rows) - rounding.penalty * row_losses
    scores = bases - 2 * np.vecdot(rounded_queries, rounded_rows)
    squares = np.vecdot(rounded_queries, rounded_queries)
    bound = bounds.RoundedBound(np, squares, query_losses, rounding, gain=1.0)
    assert np.all(scores <= bound.threshold(distances))
    assert np.any(scores > bound.threshold(0.99 * distances))
