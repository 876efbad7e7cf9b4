"""Dask arrays, on real worker processes on the loopback address."""

import gc
import os
import pickle
import signal
import time

import dask.array as da
import numpy as np
import oracle
import pytest
from distributed import Client, LocalCluster, as_completed, futures_of

import knn_array as ka

RNG = np.random.default_rng(0)
X, Q, Y = (
    RNG.integers(0, 4, (900, 5)),
    RNG.integers(0, 4, (120, 5)),
    RNG.choice(["a", "b", "c"], 900),
)
SHARDS = da.from_array(X, chunks=((1, 500, 0, 2, 397), (2, 3)))
pytestmark = pytest.mark.xdist_group("dask")


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_without_a_cluster():
    model = ka.NearestNeighbors().fit(SHARDS)
    oracle.assert_same(model.kneighbors(Q), oracle.kneighbors(X, Q, 5))


@pytest.mark.parametrize("references", [X, SHARDS], ids=["local", "sharded"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_lazy_results_equal_one_machines(client, references, metric):
    queries = da.from_array(Q, chunks=((50, 0, 69, 1), 5))
    for kind, size in (
        (ka.KNeighborsClassifier, 7),
        (ka.RadiusNeighborsClassifier, 2 if metric == "euclidean" else 1),
    ):
        local = kind(size, weights="distance", metric=metric).fit(X, Y)
        model = kind(size, weights="distance", metric=metric).fit(references, da.from_array(Y, 300))
        for method in ("predict", "predict_proba"):
            lazy = getattr(model, method)(queries)
            assert isinstance(lazy, da.Array)
            np.testing.assert_array_equal(lazy.compute(), getattr(local, method)(Q))
    searcher = ka.NearestNeighbors(7, metric=metric).fit(references)
    oracle.assert_same(
        da.compute(*searcher.kneighbors(queries)), oracle.kneighbors(X, Q, 7, metric)
    )
    oracle.assert_same(
        searcher.radius_neighbors(queries).indices, oracle.within(X, Q, 1, metric)[1]
    )


def test_sharded_rows_as_their_own_queries(client):
    model = ka.NearestNeighbors().fit(SHARDS)
    expected = oracle.kneighbors(X, None, 5)
    oracle.assert_same(da.compute(*model.kneighbors()), expected)
    oracle.assert_same(pickle.loads(pickle.dumps(model)).kneighbors(), expected)


def test_chunks_of_unknown_size(client):
    queries = da.from_array(Q, chunks=(40, 5))
    found = ka.NearestNeighbors().fit(X).kneighbors(queries[queries[:, 0] > 0])
    oracle.assert_same(da.compute(*found), oracle.kneighbors(X, Q[Q[:, 0] > 0], 5))


def test_bad_shards_are_refused_at_fit(client):
    with pytest.raises(ValueError, match="NaN"):
        ka.NearestNeighbors().fit(da.where(SHARDS == 3, np.nan, SHARDS))


def test_the_model_is_sent_once(client):
    model, queries = ka.KNeighborsClassifier().fit(X, Y), da.from_array(Q, chunks=(10, 5))
    first, second = model.predict(queries), model.predict_proba(queries)
    keys = [{future.key for future in futures_of(lazy)} for lazy in (first, second)]
    assert keys[0] == keys[1]
    assert len(keys[0]) == 2  # the references and the labels


def _slowly(block):
    time.sleep(0.1)
    return block


@pytest.mark.parametrize("references", [X, SHARDS], ids=["local", "sharded"])
def test_a_killed_worker_changes_nothing(client, references):
    client.wait_for_workers(2)
    model = ka.KNeighborsClassifier(weights="distance").fit(references, Y)
    running = client.persist(
        model.predict_proba(da.from_array(Q, chunks=(6, 5)).map_blocks(_slowly))
    )
    futures = futures_of(running)
    first = next(as_completed(futures))
    victim = client.who_has([first])[first.key][0]
    assert not all(future.done() for future in futures)
    os.kill(client.run(os.getpid)[victim], signal.SIGKILL)
    expected = ka.KNeighborsClassifier(weights="distance").fit(X, Y).predict_proba(Q)
    np.testing.assert_array_equal(running.compute(), expected)


@pytest.mark.parametrize("sharded", [False, True])
def test_chunks_on_a_gpu(client, cuda, sharded):
    references, queries = (da.from_array(cuda(rows), (100, 5), asarray=False) for rows in (X, Q))
    references = references if sharded else cuda(X)
    found = ka.NearestNeighbors().fit(references).kneighbors(queries)
    oracle.assert_same(cuda.found(da.compute(*found)), oracle.kneighbors(X, Q, 5))
    shares = ka.KNeighborsClassifier(device="cuda").fit(references, Y).predict_proba(queries)
    expected = ka.KNeighborsClassifier().fit(X, Y).predict_proba(Q)
    np.testing.assert_array_equal(cuda.host(shares.compute()), expected)


def test_lazy_results_outlive_their_model(client):
    found = ka.NearestNeighbors().fit(SHARDS).kneighbors(da.from_array(Q, (60, 5)))
    gc.collect()
    assert futures_of(found.indices)
    oracle.assert_same(da.compute(*found), oracle.kneighbors(X, Q, 5))


def test_the_functions_and_the_imputer_compute_dask_arrays():
    queries, labels = da.from_array(Q, 50), da.from_array(Y, 300)
    distances, indices = expected = oracle.kneighbors(X, Q, 5)
    oracle.assert_same(ka.kneighbors(SHARDS, queries, 5), expected)
    oracle.assert_same(ka.top_k(da.from_array(oracle.distances(Q, X)), 5), expected)
    np.testing.assert_array_equal(ka.pairwise_distances(queries, SHARDS), oracle.distances(Q, X))
    counts = ka.radius_neighbors(SHARDS, queries, da.ones(120), count_only=True)
    np.testing.assert_array_equal(counts, (oracle.distances(Q, X) <= 1).sum(axis=1))
    ballots = da.from_array(Y[indices]), da.from_array(distances)
    for winners in (ka.knn_classify(SHARDS, labels, queries, 5), ka.vote(*ballots)):
        np.testing.assert_array_equal(winners, oracle.vote(Y[indices], distances))
    np.testing.assert_array_equal(
        ka.vote_proba(*ballots)[1], oracle.proba(Y[indices], distances, "abc")
    )
    gaps = np.where(np.eye(120, 5), np.nan, Q)
    filled = ka.KNNImputer().fit_transform(da.from_array(gaps, 50))
    np.testing.assert_array_equal(filled, ka.KNNImputer().fit_transform(gaps))


def test_dask_arrays_as_other_arguments():
    model = ka.NearestNeighbors(metric_params={"w": da.ones(5)}).fit(X).remove(da.arange(9))
    found = model.kneighbors(Q, where=da.from_array(Y == "a"))
    oracle.assert_same(found, oracle.passing(X, Q, 5, (Y == "a") & (np.arange(900) >= 9)))
    rows, numbers = ka.NearestNeighbors().fit(SHARDS).fitted_rows()
    oracle.assert_same((rows.compute(), numbers), (X, np.arange(900)))
    graph = ka.kneighbors_graph(SHARDS, 2, include_self=True)
    np.testing.assert_array_equal(graph.indices, oracle.kneighbors(X, X, 2)[1].ravel())


def test_queries_of_unknown_length(rng):
    rows, queries = rng.random((50, 2)), rng.random((20, 2))
    lazy = da.from_array(queries, chunks=(7, 2))
    lazy, queries = lazy[lazy[:, 0] > 0.5], queries[queries[:, 0] > 0.5]
    model, mask = ka.NearestNeighbors().fit(rows), np.arange(50) % 2 == 0
    counts = model.radius_neighbors(lazy, 0.3, count_only=True).compute()
    assert counts.tolist() == list(map(len, oracle.within(rows, queries, 0.3)[1]))
    found = model.kneighbors(lazy, where=mask).indices.compute()
    np.testing.assert_array_equal(found, 2 * oracle.kneighbors(rows[mask], queries, 5)[1])
