"""The planner by itself: what it chooses, and that choosing changes nothing."""

import re
from pathlib import Path

import numpy as np
import pytest

import knn_array as ka
from knn_array.core.metrics import resolve_metric
from knn_array.engines.engine import Machine
from knn_array.planning.planner import History, Task, plan
from knn_array.screens import catalog, costs
from knn_array.screens.costs import Cost
from knn_array.screens.offers import Offer
from knn_array.screens.portable.offer import build
from knn_array.screens.profile import Profile
from knn_array.search.index import Index

RNG = np.random.default_rng(0)
WIDE, NARROW = (RNG.standard_normal((50_000, width), np.float32) for width in (64, 3))
LOW_RANK = WIDE[:, :6] @ RNG.standard_normal((6, 200), np.float32)
WARM = Machine(True, "avx2", 2, None, lambda needs, saving: True)
GPU = Machine(False, "cuda", 1, None, WARM.would_obtain)
COLD = WARM._replace(would_obtain=lambda needs, saving: not needs or saving > 5)


def planned(rows, queries=4000, machine=WARM, metric="euclidean", history=None, k=10, **task):
    index = Index(rows, resolve_metric(metric, 2, None, rows.shape[1]))
    task = Task(index.metric, *rows.shape, queries, k, exact=index.exact, **task)
    made = plan(
        task, Profile(index, lambda count: rows[-count:], {}), machine, history or History()
    )
    assert not index.screens
    return made


@pytest.mark.parametrize(
    ("route", "rows", "options"),
    [
        ("byte screen", WIDE, {}),
        ("k-d tree screen", NARROW, {}),
        ("byte screen(, skipping far blocks)?", NARROW, {"algorithm": "brute"}),
        (".*(components|blocks|tree screen)", LOW_RANK, {"queries": 40_000}),
        ("portable screen", WIDE, {"algorithm": "portable"}),
        ("portable screen", WIDE, {"machine": WARM._replace(family="standard")}),
        ("portable screen", WIDE, {"machine": COLD}),
        ("byte screen", WIDE, {"machine": COLD, "queries": 10**6}),
        ("portable screen", WIDE, {"history": History(allowance=10**6)}),
        ("direct distances", WIDE, {"metric": "canberra"}),
        ("direct distances", WIDE, {"queries": 1}),
        ("byte screen", WIDE, {"queries": 1, "history": History(served=500)}),
        ("direct distances", WIDE, {"k": None, "radius": np.inf}),
        ("GPU screen", WIDE, {"machine": GPU}),
        ("direct distances", WIDE, {"machine": GPU, "queries": 1}),
        ("portable screen", WIDE, {"machine": GPU._replace(untuned="old")}),
    ],
)
def test_the_choice(route, rows, options):
    first, second = (planned(rows, **options) for _ in range(2))
    assert re.fullmatch(route, first.offer.name)
    assert first.estimates == second.estimates


def test_kernels_that_are_not_at_hand_are_wished_for():
    needs, saving = planned(WIDE, machine=COLD).wish
    assert (needs, saving > 0) == (planned(WIDE).offer.needs, True)
    assert planned(WIDE).wish is None


def test_copies_are_set_aside_only_where_they_swamp_a_screen():
    assert planned(np.rint(NARROW), 40_000).finds_copies
    assert not planned(NARROW, 40_000).finds_copies


def test_a_new_screen_needs_one_entry_in_the_list(monkeypatch):
    class Free:
        @staticmethod
        def offers(situation, rival):
            yield Offer("free screen", Cost(0, 0, 1e-9), build=build, key="free")

    monkeypatch.setattr("knn_array.planning.planner.SCREENS", (*catalog.SCREENS, Free))
    model = ka.NearestNeighbors(1).fit(WIDE)
    assert model.explain(WIDE[:9]).startswith("free screen")
    assert model.kneighbors(WIDE[:9]).indices.ravel().tolist() == list(range(9))


def test_explain_changes_nothing_and_speaks_of_this_call(warm):
    model = ka.KNeighborsClassifier(60).fit(WIDE, np.arange(len(WIDE)) % 3)
    index, one = model._fitted.searcher.parts[0].index, model.explain(WIDE[:1])
    assert len({model.explain(WIDE[:4000]) for _ in range(3)}) == 1
    assert model.explain(WIDE[:1]) == one
    assert (index.served, index.screens, index.facts, index.plans) == (0, {}, {}, {})
    model.predict(WIDE[:4000])
    assert re.search(r"should take about [\d.]+ ms", model.explain(WIDE[:1]))
    assert index.served == 4000


def test_explain_covers_each_method(warm):
    model = ka.KNeighborsClassifier(300).fit(LOW_RANK[:3000, :7], np.arange(3000) % 3)
    queries = LOW_RANK[:9000, :7]
    assert model.explain(queries) == model.explain(queries, "kneighbors")
    with pytest.raises(ValueError, match="choose from"):
        model.explain(queries, "radius_neighbors")


def test_a_call_on_a_device_is_counted_once(away):
    model = ka.NearestNeighbors(working_memory=1).fit(away(WIDE[:900]))
    model.kneighbors(away(WIDE[:300]))
    assert model._fitted.searcher.parts[0].index.served == 300


def test_the_core_has_no_branch_on_the_device():
    sources = list((Path(ka.__file__).parent / "core").glob("*.py"))
    assert sources
    assert [
        s.name for s in sources if re.search(r"is_host|is_cuda|is HOST|cupy", s.read_text())
    ] == []


def test_no_table_prices_a_row_in_the_cache_above_one_that_must_be_fetched():
    """Or a loose projection, with its many candidates, looks cheap on large references."""
    tables = (*costs.COMPILED.values(), *costs.PORTABLE.values())
    assert all(rates.cached_term <= rates.chosen_term for rates in tables)
