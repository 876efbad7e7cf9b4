"""Duplicate queries are searched once, and duplicate references do not swamp a screen."""

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import problems

import knn_array as ka
from knn_array.core.distances import PortableArithmetic
from knn_array.core.duplicates import copy_numbers
from knn_array.core.rows import HASHED_GAP, Rows
from knn_array.planning import planner
from knn_array.search import cascade, segment


def counting(monkeypatch, name):
    calls, function = [], getattr(segment, name)
    monkeypatch.setattr(segment, name, lambda *a: calls.append(1) or function(*a))
    return calls


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_copies_of_a_query_are_searched_once(monkeypatch, rng, algorithm, metric):
    calls = counting(monkeypatch, "distinct_rows")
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


def test_rows_with_the_same_gaps_are_copies(on, rng):
    rows = rng.choice([0, 1, np.nan], (200, 3))
    equal = np.isclose(rows[:, None], rows, equal_nan=True).all(axis=2)
    numbers = on.host(copy_numbers(Rows(on.place, on(rows)), PortableArithmetic))
    np.testing.assert_array_equal(numbers, np.tril(equal, -1).sum(axis=1))


def test_a_gap_is_no_copy_of_the_number_that_it_is_hashed_as(on):
    rows = Rows(on.place, on(np.array([[np.nan], [HASHED_GAP], [np.nan]])))
    assert on.host(copy_numbers(rows, PortableArithmetic))[1] == 0


def test_a_table_of_few_categories_with_gaps_has_its_copies_set_aside(monkeypatch, rng):
    X, Q = np.split(rng.choice([0, 1, 2, 3, np.nan], (62_000, 3)), [60_000])
    monkeypatch.setattr(planner, "WORTH_PROBING", 0)
    params = {"ranges": [0, 0, 3]}
    model = ka.NearestNeighbors(7, metric="gower", metric_params=params, algorithm="tuned").fit(X)
    assert "sets their extra copies aside" in model.explain(Q)
    terms = np.minimum(np.abs(Q[:40, None] - X) / [1, 1, 3], 1)
    shared = np.count_nonzero(~np.isnan(terms), axis=2)
    distances = np.where(shared, np.nansum(terms, axis=2) / np.maximum(shared, 1), np.inf)
    expected = np.argsort(distances, axis=1, stable=True)[:, :7]
    np.testing.assert_array_equal(model.kneighbors(Q).indices[:40], expected)


@pytest.mark.parametrize("value", [0.0, 1e-320, 7.0])
def test_copy_numbers_under_keys(on, rng, value):
    rows, keys = Rows(on.place, on(np.full((60, 2), value))), rng.integers(0, 3, (2, 60), np.int32)
    expected = np.tril((keys[:, :, None] == keys[:, None]).all(axis=0), -1).sum(axis=1)
    numbers = on.host(copy_numbers(rows, PortableArithmetic, on(keys)))
    assert np.all(numbers <= expected)
    assert value == 1e-320 or np.array_equal(numbers, expected)  # tiny hashes collide


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize("k", [1, 40])
def test_references_that_are_mostly_copies_need_no_second_attempt(monkeypatch, rng, algorithm, k):
    references, queries = rng.integers(0, 6, (300_000, 2)), rng.uniform(0, 5, (300, 2))
    monkeypatch.setattr(planner, "WORTH_PROBING", 0)
    monkeypatch.delattr(cascade.Cascade, "_retries")
    found = ka.kneighbors(references, queries, k, algorithm=algorithm)
    oracle.assert_same((a[:9] for a in found), oracle.kneighbors(references, queries[:9], k))
