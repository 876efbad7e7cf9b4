"""Votes that need only a set of neighbours, and repeated queries, keep the oracle's answers."""

import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from routes import forced, named
from strategies import EXACT_METRICS, problems

import knn_array as ka
from knn_array.core.distances import PortableArithmetic
from knn_array.core.duplicates import copy_numbers
from knn_array.core.measure import Measure
from knn_array.core.metrics import resolve_metric
from knn_array.core.rows import Rows
from knn_array.core.selection import ABSENT
from knn_array.devices.places import HOST
from knn_array.planning import planner
from knn_array.screens.protocol import Candidates
from knn_array.screens.spaces import space_for
from knn_array.search import cascade


def force(kind):
    """Take that screen wherever it is on offer, and settle sets however small the gain."""
    return forced(named({"tree": "k-d tree", "bytes": "byte", "words": "word"}[kind]), ["set"])


def counting(monkeypatch, name):
    calls, function = [], getattr(cascade, name)
    monkeypatch.setattr(cascade, name, lambda *a: calls.append(1) or function(*a))
    return calls


def membership(references, queries, k, **options):
    """With a class for each row, the probabilities show exactly which rows voted."""
    model = ka.KNeighborsClassifier(k, algorithm="tuned", **options)
    return model.fit(references, np.arange(len(references))).predict_proba(queries)


def expected_membership(references, queries, k, metric="euclidean"):
    nearest = oracle.kneighbors(references, queries, k, metric)[1]
    return (nearest[:, :, None] == np.arange(len(references))).sum(axis=1) / k


@pytest.mark.parametrize("kind", ["tree", "bytes", "words"])
def test_the_set_of_voters_is_the_oracles(monkeypatch, kind):
    calls = counting(monkeypatch, "nearest_set")

    @settings(max_examples=200)
    @given(problems(widest=80), st.sampled_from(EXACT_METRICS), st.sampled_from([1, 1, 3e-162]))
    def check(problem, metric, shrink):
        references, queries = (
            rows * shrink if metric in ("euclidean", "manhattan", "chebyshev") else rows
            for rows in problem[:2]
        )
        np.testing.assert_array_equal(
            membership(references, queries, problem[2], metric=metric),
            expected_membership(references, queries, problem[2], metric),
        )

    with force(kind):
        check()
    assert len(calls) > 50


@pytest.mark.parametrize("kind", ["tree", "words"])
def test_few_voters_are_measured(monkeypatch, rng, kind):
    references, queries = rng.standard_normal((900, 50)), rng.standard_normal((40, 50))
    measured, pairs = [], Measure.pairs
    monkeypatch.setattr(Measure, "pairs", lambda *a: measured.append(a[-1].size) or pairs(*a))
    with force(kind):
        found = membership(references, queries, 200)
    np.testing.assert_array_equal(found, expected_membership(references, queries, 200))
    assert sum(measured) < 40 * 20


def test_a_voter_after_another_slices_padding():
    measure = Measure(resolve_metric("euclidean", 2, None, 1), HOST)
    references, queries = Rows(HOST, np.array([[2.0], [1.0], [9.0]])), Rows(HOST, np.zeros((1, 1)))
    space = space_for(measure.metric, references, None)
    near = np.array([[2, np.inf, 1]], np.float32) * space.scale
    found = Candidates(np.array([[0, ABSENT, 1]]), np.array([3 * space.scale]), near, near)
    voters, unsure, _ = cascade.nearest_set(measure, space, queries, references, found, 1)
    assert (voters.tolist(), unsure.tolist()) == ([[1]], [])


@pytest.mark.parametrize("how", ["own", "parts", "mapped", "nearest", "weighted"])
def test_order_is_kept_where_it_matters(rng, tmp_path, how):
    X, y = rng.standard_normal((3000, 30)), rng.integers(0, 40, 3000)
    Q, weights = None if how == "own" else rng.standard_normal((50, 30)), None
    options = {"tie_break": "nearest"} if how == "nearest" else {}
    if how == "mapped":
        np.save(tmp_path / "X.npy", X)
        X, options = np.load(tmp_path / "X.npy", mmap_mode="r"), {"working_memory": 0.3}
    if how == "weighted":
        weights = rng.random(3000)

    def answers(algorithm):
        model = ka.KNeighborsClassifier(60, algorithm=algorithm, **options)
        if how == "parts":
            model.fit(X[:2900], y[:2900]).partial_fit(X[2900:], y[2900:])
        else:
            model.fit(X, y, weights)
        return model.predict(Q), model.predict_proba(Q)

    with force("words"):
        found = answers("tuned")
    oracle.assert_same(found, answers("portable"))


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_copies_of_a_query_are_searched_once(monkeypatch, rng, algorithm, metric):
    calls = counting(monkeypatch, "distinct")
    X, few = rng.integers(0, 4, (4000, 6)), rng.integers(0, 3, (90, 6)).astype(float)
    few[0], few[1] = 0, few[2] + 1e-15
    picks = rng.integers(0, len(few), 20_000)
    model = ka.NearestNeighbors(30, metric=metric, algorithm=algorithm).fit(X)
    expected = oracle.kneighbors(X, few, 30, metric)
    oracle.assert_same(model.kneighbors(few[picks]), (array[picks] for array in expected))
    assert calls
    radius = {"euclidean": 1.0, "cosine": 0.01}[metric]
    for ours, theirs in zip(
        model.radius_neighbors(few[picks], radius),
        oracle.within(X, few, radius, metric),
        strict=True,
    ):
        oracle.assert_same(ours[::97], (theirs[i] for i in picks[::97]))


@given(problems(), st.sampled_from([2, 5, 1000]))
def test_copy_numbers(on, problem, kinds):
    rows = problem[0][np.random.default_rng(kinds).integers(0, min(kinds, len(problem[0])), 60)]
    equal = (rows[:, None] == rows).all(axis=2)
    numbers = on.host(copy_numbers(Rows(on.place, on(rows)), PortableArithmetic))
    assert np.all(numbers <= np.tril(equal, -1).sum(axis=1))
    if np.ptp(np.abs(rows.astype(float))) < 100:  # otherwise hashes can collide
        np.testing.assert_array_equal(numbers, np.tril(equal, -1).sum(axis=1))


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize("k", [1, 40])
def test_references_that_are_mostly_copies_need_no_second_attempt(monkeypatch, rng, algorithm, k):
    references, queries = rng.integers(0, 6, (300_000, 2)), rng.uniform(0, 5, (300, 2))
    monkeypatch.setattr(planner, "WORTH_PROBING", 0)
    monkeypatch.delattr(cascade.Cascade, "_retries")
    found = ka.kneighbors(references, queries, k, algorithm=algorithm)
    oracle.assert_same((a[:9] for a in found), oracle.kneighbors(references, queries[:9], k))
