"""Rows that are their own queries meet each other once."""

import itertools
from unittest import mock

import numpy as np
import oracle
import pytest
from routes import forced, named

import knn_array as ka
from knn_array.engines.host.cpu import family
from knn_array.screens.integer import pairs
from knn_array.screens.integer.screen import IntegerScreen

pytestmark = pytest.mark.skipif(family() == "standard", reason="this CPU has no byte kernel")
PAIRED = "byte screen, each pair once"


def left_out(rows, k, metric="euclidean"):
    return oracle.passing(rows, rows, k, ~np.eye(len(rows), dtype=bool), metric)


@pytest.mark.parametrize("blocks", [1, 2, 4, 10])
def test_blocks_meet_once_and_never_twice_in_a_round(blocks):
    rounds = list(pairs.rounds(blocks))
    met = sorted(tuple(sorted(pair)) for meetings in rounds for pair in meetings)
    assert met == list(itertools.combinations_with_replacement(range(blocks), 2))
    assert all(sorted(b for pair in it for b in set(pair)) == [*range(blocks)] for it in rounds)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("k", [1, 7, 60])
def test_many_blocks_settle_nearly_every_row(rng, monkeypatch, metric, k):
    rows = rng.standard_normal((1501, 40)).astype(np.float32)
    monkeypatch.setattr(pairs, "BLOCK_ROWS", 100)
    scan = mock.patch.object(
        IntegerScreen, "candidates", autospec=True, side_effect=IntegerScreen.candidates
    )
    with forced(named(PAIRED)) as plans, scan as scanned:
        found = ka.kneighbors(rows, None, k, metric=metric)
    oracle.assert_same(found, left_out(rows, k, metric))
    assert plans[0].offer.name == PAIRED
    assert sum(len(call.args[1]) for call in scanned.call_args_list) < len(rows) / 20


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_crowds_and_zero_rows_overflow_into_a_retry(rng, metric):
    rows = rng.standard_normal((900, 30))
    rows[::3], rows[1:200:3] = rows[0] + 1e-9 * rows[::3], 0
    with forced(named(PAIRED), ["copies"]) as plans:
        oracle.assert_same(ka.kneighbors(rows, None, 5, metric=metric), left_out(rows, 5, metric))
    assert plans[-1].offer.name == PAIRED


def test_queries_that_only_begin_like_the_references(rng):
    rows = rng.standard_normal((700, 30))
    queries = np.vstack([rows[:20], 0.5 * rows[20:]])
    with forced(named(PAIRED)) as plans:
        oracle.assert_same(ka.kneighbors(rows, queries, 5), oracle.kneighbors(rows, queries, 5))
    assert plans[0].offer.name == PAIRED


def test_the_planner_pairs_wide_rows_if_their_buffers_fit(rng):
    rows = rng.standard_normal((30_000, 200), np.float32)
    model = ka.NearestNeighbors(10, algorithm="tuned").fit(rows)
    assert model.explain().startswith(PAIRED)
    assert model.explain(rows.copy()).startswith(PAIRED)
    tenants = np.arange(len(rows)) % 1000
    assert model.explain(where=ka.different(tenants, tenants)).startswith(PAIRED)
    assert not model.explain(where=ka.same(tenants, tenants)).startswith(PAIRED)
    assert not model.explain(where=ka.apart(tenants, tenants, 900)).startswith(PAIRED)
    assert not model.explain(-rows).startswith(PAIRED)
    assert not model.set_params(working_memory=8).explain().startswith(PAIRED)
    rows[::3] = 0
    assert not ka.NearestNeighbors(10, algorithm="tuned").fit(rows).explain().startswith(PAIRED)
