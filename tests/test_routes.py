"""Every route gives the oracle's answer. routes.py has the machinery, and the long mode."""

import collections

import numpy as np
import oracle
import pytest
from conftest import BACKENDS, Backend
from routes import SHORT_CUTS, Case, RouteNotOfferedError, forced, named
from strategies import EXACT_METRICS, KINDS

import knn_array as ka
from knn_array.core.measure import Measure
from knn_array.engines.host.cpu import family
from knn_array.search import cascade

HAS_TILES = family() != "standard"


@pytest.mark.parametrize(
    ("name", "metric_count"),
    [
        *((name, 3 if name == "numpy" else 2) for name in BACKENDS),
        *(
            pytest.param(name, 2 * len(EXACT_METRICS), marks=pytest.mark.thorough)
            for name in BACKENDS
            if name == "numpy"
        ),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_route_on_hard_data(name, metric_count, kind):
    device, tally, first = Backend(name).device, collections.Counter(), KINDS.index(kind)
    metrics = (EXACT_METRICS * len(KINDS))[first : first + metric_count]
    for seed, metric in enumerate(metrics, 100 * first):
        width = None if name != "cupy" else (3, 40)[seed % 2]  # each width is another compile
        Case(seed, 1500 if name == "numpy" else 400, kind, metric, width).run(device, tally, 1)
        if name == "numpy":
            Case(seed, 600, kind, metric, sparse=True).run(device, tally, 1)
    if name == "numpy":
        Case(first, 600, kind, "gower").run(device, tally, 1)
        assert any(route == "Gower screen" for route, _ in tally)
    assert len(tally) >= len(set(metrics))
    assert name != "numpy" or {"sparse screen", "sparse screen, no kernels"} < {
        route for route, _ in tally
    }


@pytest.mark.skipif(family() not in ("avx2", "avx512"), reason="this CPU lacks some of the tiles")
@pytest.mark.parametrize(
    "mixes", [2, pytest.param(2 ** len(SHORT_CUTS), marks=pytest.mark.thorough)]
)
def test_mixes_of_short_cuts_on_every_route(mixes):
    tally = collections.Counter()
    Case(3, 600, "low rank", "euclidean", width=70).run("cpu", tally, mixes)
    scans = [f"{kind} screen{on}" for kind in ("byte", "word") for on in ("", " on components")]
    portable = [f"portable screen{on}" for on in ("", " on components")]
    routes = {*scans, *(f"{scan}, skipping far blocks" for scan in scans), "k-d tree screen"}
    routes |= {
        f"{r}{bare}" for r in (*portable, "direct distances") for bare in ("", ", no kernels")
    }
    assert {route for route, _ in tally} == routes
    assert tally.total() >= 3 * mixes * len(routes)


@pytest.mark.parametrize(("width", "route"), [(1, "sorted screen"), (3, "SciPy's k-d tree screen")])
@pytest.mark.parametrize("kind", KINDS)
def test_the_screens_that_need_no_kernel(kind, width, route):
    case = Case(KINDS.index(kind), 400, kind, "euclidean", width)
    nearest, _, within, *_ = case.searches("cpu", "auto")
    for search in (nearest, within):
        case.check(search, f"{route}, no kernels", (), "every row")


def test_counting_measures_only_rows_at_the_edge(warm, monkeypatch, rng):
    rows, pairs = rng.random((30_000, 2)), []
    measure = Measure.pairs
    monkeypatch.setattr(Measure, "pairs", lambda *it: pairs.append(it[3].size) or measure(*it))
    model = ka.NearestNeighbors(radius=0.4).fit(rows).remove([0, 1])
    expected = np.count_nonzero(oracle.distances(rows[2:52], rows[2:]) <= 0.4, axis=1)
    np.testing.assert_array_equal(model.radius_neighbors(rows[2:], count_only=True)[:50], expected)
    np.testing.assert_array_equal(model.radius_neighbors(count_only=True)[:50], expected - 1)
    assert 0 < sum(pairs) < 20 * len(rows)


def test_a_forced_route_that_is_not_offered_fails(rng):
    with forced(named("k-d tree")), pytest.raises(RouteNotOfferedError):
        ka.kneighbors(rng.random((99, 3)), None, 1, metric="canberra")


@pytest.mark.skipif(not HAS_TILES, reason="this CPU has no byte kernel")
@pytest.mark.parametrize("faint", [1e-3, 1e-13, 1e-40])
@pytest.mark.parametrize("route", ["byte screen", "byte screen, skipping"])
def test_manhattan_on_what_pca_leaves(rng, faint, route):
    rows = rng.random((20_050, 64)) * np.where(np.arange(64) < 9, 1, faint)
    references, queries = rows[:20_000], rows[20_000:]
    model = ka.NearestNeighbors(metric="manhattan").fit(references)
    with forced(named(route)) as plans:
        oracle.assert_same(
            model.kneighbors(queries), oracle.kneighbors(references, queries, 5, "manhattan")
        )
        found = model.radius_neighbors(queries, 0.9).indices
    oracle.assert_same(found, oracle.within(references, queries, 0.9, "manhattan")[1])
    assert plans[0].option.name.startswith(route)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("width", [1, 3])
def test_crowds_too_tight_for_float32_need_no_wide_search(rng, monkeypatch, metric, width):
    rows = (
        1.7e9
        + 8e6 * rng.normal(size=(4, width))[np.arange(8000) % 4]
        + rng.random((8000, width)) / 10
    )
    monkeypatch.setattr(cascade, "WIDEST_SHARE", 0)
    monkeypatch.setattr(cascade, "search_directly", None)
    monkeypatch.setattr(cascade, "WORTH_FINER_WITH_KERNELS", np.inf)
    with forced(named("k-d tree")):
        found = ka.kneighbors(rows, rows[:200], 5, metric=metric)
    oracle.assert_same(found, oracle.kneighbors(rows, rows[:200], 5, metric))
