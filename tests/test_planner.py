"""The planner by itself: what it chooses, and that choosing changes nothing."""

import builtins
import re
from unittest import mock

import numpy as np
import oracle
import pytest
from routes import EVERY_NAME

import knn_array as ka
from knn_array.core.metrics import resolve_metric
from knn_array.devices.device import HOST
from knn_array.engines import engine_of
from knn_array.engines.engine import Machine
from knn_array.engines.host.cpu import family
from knn_array.planning import planner
from knn_array.screens import costs, portable
from knn_array.screens.options import Cost, PlanOption, Problem
from knn_array.search.cache import SegmentCache
from knn_array.search.cascade import Cascade

RNG = np.random.default_rng(0)
WIDE, NARROW = (RNG.standard_normal((50_000, width), np.float32) for width in (64, 3))
LOW_RANK = WIDE[:, :6] @ RNG.standard_normal((6, 200), np.float32)
COLD = Machine(True, "avx2", 2, has_kernels=True)
WARM = COLD._replace(available=EVERY_NAME)
GPU = Machine(False, "cuda", 1, has_kernels=True)


@pytest.fixture(autouse=True)
def _real_wait(monkeypatch, _cold):
    monkeypatch.setattr("knn_array.engines.engine.WORTH_WAITING", 1.5)


def problem_and_profile(rows, queries=4000, machine=WARM, metric="euclidean", k=10, **fields):
    cache = SegmentCache(rows, resolve_metric(metric, 2, None, rows.shape[1]))
    kernels = cache.metric_kernels if machine.is_cpu else ()
    problem = Problem(
        cache.metric, *rows.shape, queries, k, machine, metric_kernels=kernels, **fields
    )
    return problem, cache.profile(lambda count: rows[-count:], with_kernels=False)


def planned(*arguments, **fields):
    problem, profile = problem_and_profile(*arguments, **fields)
    return planner.plan(problem, profile, planner.options_by_shape(problem))


@pytest.mark.parametrize(
    ("route", "rows", "fields"),
    [
        ("byte screen", WIDE, {}),
        ("k-d tree screen", NARROW, {}),
        ("byte screen(, skipping far blocks)?", NARROW, {"algorithm": "brute"}),
        (".*(components|blocks|tree screen)", LOW_RANK, {"queries": 40_000}),
        ("portable screen", WIDE, {"algorithm": "portable"}),
        ("portable screen", WIDE, {"machine": WARM._replace(family="standard")}),
        ("portable screen", WIDE, {"machine": COLD}),
        ("byte screen", WIDE, {"machine": COLD, "queries": 10**6}),
        ("portable screen", WIDE, {"max_screen_bytes": 10**6}),
        ("direct distances", WIDE, {"metric": "canberra"}),
        ("direct distances", WIDE, {"queries": 1}),
        ("byte screen", WIDE, {"queries": 1, "earlier_queries": 500}),
        ("direct distances", WIDE, {"radius": np.inf}),
        ("GPU screen", WIDE, {"machine": GPU}),
        ("direct distances", WIDE, {"machine": GPU, "queries": 1}),
        ("portable screen", WIDE, {"machine": GPU._replace(has_kernels=False)}),
    ],
)
def test_the_choice(route, rows, fields):
    first, second = (planned(rows, **fields) for _ in range(2))
    assert re.fullmatch(route, first.option.name)
    assert first.estimates == second.estimates


def test_a_plan_names_the_kernels_that_it_lacks():
    kernels, saving = planned(WIDE, machine=COLD).missing
    assert kernels == planned(WIDE).option.kernels
    assert saving > 0
    assert planned(WIDE).missing is None


def test_a_withdrawn_kernel_is_neither_chosen_nor_missed():
    withdrawn = frozenset(planned(WIDE).option.kernels[-1:])
    plan = planned(WIDE, machine=WARM._replace(withdrawn=withdrawn))
    assert withdrawn.isdisjoint(plan.option.kernels)
    assert plan.missing is None


def test_duplicates_are_set_aside_only_where_they_swamp_a_screen():
    assert planned(np.rint(NARROW), 40_000).finds_duplicates
    assert not planned(NARROW, 40_000).finds_duplicates


@pytest.mark.parametrize("machine", [COLD, WARM])
def test_planning_reads_no_disk_and_leaves_the_engine_alone(machine):
    planned(LOW_RANK, 40_000, machine)  # This makes the imports that the probes need.
    problem, profile = problem_and_profile(LOW_RANK, 40_000, machine)
    before = dict(vars(engine_of(HOST)))
    with (
        mock.patch.object(builtins, "open", side_effect=AssertionError),
        mock.patch("io.open", side_effect=AssertionError),
        mock.patch("os.scandir", side_effect=AssertionError),
    ):
        planner.plan(problem, profile, planner.options_by_shape(problem))
    assert profile.facts
    assert vars(engine_of(HOST)) == before


def test_a_new_screen_needs_one_entry_in_the_list(monkeypatch):
    class Free:
        @staticmethod
        def options(problem):
            yield PlanOption("free screen", Cost(0, 0, 1e-9), (), portable.IN_FLOAT32.build, "free")

    monkeypatch.setattr(planner, "SCREENS", (*planner.SCREENS, Free))
    model = ka.NearestNeighbors(1).fit(WIDE)
    assert model.explain(WIDE[:9]).startswith("free screen")
    assert model.kneighbors(WIDE[:9]).indices.ravel().tolist() == list(range(9))


def test_explain_changes_nothing_and_speaks_of_this_call(warm):
    model = ka.KNeighborsClassifier(60).fit(WIDE, np.arange(len(WIDE)) % 3)
    cache = model._fitted.index.segments[0].cache
    one = model.explain(WIDE[:1])
    assert len({model.explain(WIDE[:4000]) for _ in range(3)}) == 1
    assert model.explain(WIDE[:1]) == one
    assert (cache.queries_served, cache.prepared) == (0, None)
    assert cache.screens == cache.facts == cache.plans == {}
    model.predict(WIDE[:4000])
    assert re.search(r"should take about [\d.]+ ms", model.explain(WIDE[:1]))
    assert cache.queries_served == 4000


def test_explain_covers_each_method():
    model = ka.RadiusNeighborsClassifier(np.inf).fit(WIDE, np.arange(len(WIDE)) % 3)
    for method in (None, "predict", "radius_neighbors"):
        assert model.explain(WIDE[:900], method).startswith("direct distances")
    with pytest.raises(ValueError, match="choose from"):
        model.explain(WIDE[:900], "kneighbors")


def test_a_call_on_a_device_is_counted_once(away):
    model = ka.NearestNeighbors(working_memory=1).fit(away(WIDE[:900]))
    model.kneighbors(away(WIDE[:300]))
    assert model._fitted.index.segments[0].cache.queries_served == 300


def test_a_call_switches_to_kernels_that_arrive_between_its_batches(monkeypatch):
    engine = engine_of(HOST)
    routes = []

    def search(cascade, queries, params, search=Cascade.search):
        routes.append(cascade.plan.option.name)
        if len(routes) == 2:  # This is what the engine does when a compile has finished.
            monkeypatch.setattr(engine, "machine", lambda: WARM._replace(family=family()))
            engine.version += 1
        return search(cascade, queries, params)

    monkeypatch.setattr(Cascade, "search", search)
    references, queries = NARROW[:20_000], NARROW[20_000:22_000]
    found = ka.kneighbors(references, queries, 5, n_jobs=1, working_memory=2)
    assert routes[:2] == ["SciPy's k-d tree screen"] * 2
    assert set(routes[2:]) == {"k-d tree screen"}
    expected = oracle.kneighbors(references, queries[::10], 5)
    oracle.assert_same((array[::10] for array in found), expected)


def test_no_table_prices_a_row_in_the_cache_above_one_that_must_be_fetched():
    """Otherwise a loose projection, with its many candidates, looks cheap on large references."""
    tables = (*costs.COMPILED.values(), *costs.PORTABLE.values())
    assert all(rates.cached_term <= rates.chosen_term for rates in tables)


@pytest.mark.parametrize(
    ("queries", "name"), [(5000, "direct distances"), (500_000, "byte screen")]
)
def test_a_first_call_waits_only_for_the_kernels_that_repay_it(monkeypatch, queries, name):
    """One kernel spares this job most of its time, and a screen's others repay only a long one."""
    monkeypatch.setattr("knn_array.engines.engine.WORTH_WAITING", 1.5)
    metric = resolve_metric("manhattan", 2, None, 64)
    kernels = engine_of(HOST).exact_kernels(metric.folds)
    machine = Machine(True, family(), threads=2, has_kernels=True)
    problem = Problem(metric, 100_000, 64, queries, 10, machine, metric_kernels=kernels)
    chosen = planner.choose(problem, planner.options_by_shape(problem))
    assert chosen.name == name
    assert chosen.kernels
