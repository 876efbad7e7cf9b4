"""Bounded memory, progress, interrupts, threads and processes."""

import io
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import oracle
import pytest
import threadpoolctl
from allocations import peak_bytes
from processes import python

import knn_array as ka
from knn_array.devices import threads
from knn_array.screens.portable import PortableScreen
from knn_array.search.index import search_in_batches

RNG = np.random.default_rng(0)
X, Q = RNG.standard_normal((6000, 20), np.float32), RNG.standard_normal((600, 20), np.float32)
EXPECTED = oracle.kneighbors(X, Q, 5)
ALGORITHMS = pytest.mark.parametrize("algorithm", ["portable", "tuned"])


def mapped(path, rows):
    np.save(path, rows)
    return np.load(path, mmap_mode="r")


@ALGORITHMS
def test_mapped_queries_are_read_block_by_block(tmp_path, rng, algorithm):
    references = rng.integers(0, 256, (100, 128), np.uint8)
    queries = mapped(tmp_path / "q.npy", references[np.arange(80_000) % 100])
    model = ka.KNeighborsClassifier(1, working_memory=4, algorithm=algorithm).fit(
        references, np.arange(100, dtype="i1")
    )
    np.testing.assert_array_equal(model.predict(queries), np.arange(80_000) % 100)
    assert peak_bytes(lambda: model.predict(queries)) < 4 * 2**20 < queries.nbytes / 2


@ALGORITHMS
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_mapped_references_are_never_copied_whole(tmp_path, rng, algorithm, metric):
    references, queries = (
        mapped(tmp_path / "r.npy", rng.integers(0, 256, (120_000, 64), np.uint8)),
        rng.integers(0, 256, (8, 64)),
    )

    def search():
        return (
            ka.NearestNeighbors(working_memory=4, algorithm=algorithm, metric=metric)
            .fit(references)
            .kneighbors(queries)
        )

    oracle.assert_same(search(), oracle.kneighbors(references, queries, 5, metric))
    assert peak_bytes(search) < 5 * 2**20 < references.nbytes


@ALGORITHMS
def test_a_wide_radius_stays_within_the_working_memory(algorithm):
    model = ka.RadiusNeighborsRegressor(100, working_memory=4, algorithm=algorithm).fit(
        X, np.ones(len(X))
    )
    # The standard sum takes a Python step for each neighbour of each batch, so it gets fewer.
    queries = Q if algorithm == "tuned" else Q[:60]
    for _ in range(3):  # The plan changes as queries add up, and kernels are loaded for it.
        np.testing.assert_array_equal(model.predict(queries), 1)
    assert peak_bytes(lambda: model.predict(queries)) < 8 * 2**20


def test_copy_false_borrows():
    rows = X.copy()
    model = ka.NearestNeighbors(copy=False).fit(rows)
    assert np.shares_memory(model._fitted.index.rows(), rows)


@pytest.mark.parametrize(("terminal", "enabled"), [(True, True), (True, False), (False, True)])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal, enabled):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("knn_array.search.index.PROGRESS_DELAY", 0)
    ka.kneighbors(X, Q, 5, working_memory=2, progress=enabled)
    assert ("600/600" in stream.getvalue()) if terminal and enabled else not stream.getvalue()


def test_an_interrupt_stops_the_batches_and_leaves_the_model_usable():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    batches = []

    def weights(distances):
        batches.append(len(distances))
        if len(batches) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return np.ones_like(distances)

    model = ka.KNeighborsRegressor(weights=weights, working_memory=1).fit(X, np.ones(len(X)))
    with pytest.raises(KeyboardInterrupt):
        model.predict(np.tile(Q, (200, 1)))
    assert sum(batches) < 60_000
    oracle.assert_same(model.kneighbors(Q), EXPECTED)


@ALGORITHMS
def test_one_model_serves_many_threads_and_restores_blas(algorithm):
    model, before = ka.NearestNeighbors(algorithm=algorithm).fit(X), threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(model.kneighbors, [Q] * 16):
            oracle.assert_same(found, EXPECTED)
    assert threadpoolctl.threadpool_info()[: len(before)] == before


def _search(model):
    return model.kneighbors(Q)


@ALGORITHMS
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_finishes(algorithm):
    model = ka.NearestNeighbors(algorithm=algorithm).fit(X)
    model.kneighbors(Q)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        oracle.assert_same(pool.apply_async(_search, [model]).get(60), EXPECTED)


def test_joblib_workers():
    model = ka.NearestNeighbors().fit(X)
    for found in joblib.Parallel(2, max_nbytes=1000)(
        joblib.delayed(model.kneighbors)(Q) for _ in range(2)
    ):
        oracle.assert_same(found, EXPECTED)


def test_thread_limits(monkeypatch):
    monkeypatch.setattr(threads, "_container_cores", lambda: 6)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for n_jobs, expected in ((None, 4), (-1, 4), (-2, 3), (2, 2), (99, 4)):
        with threads.thread_limit(n_jobs):
            assert threads.thread_count() == expected
    assert threads.parallel_map(lambda _: threads.thread_count(), range(5)) == [1] * 5
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert threads.thread_count() == 3


def test_one_job_stays_on_the_calling_thread():
    seen = set()
    model = ka.KNeighborsRegressor(
        weights=lambda d: seen.add(threading.get_ident()) or d + 1, n_jobs=1, working_memory=1
    )
    model.fit(X, X[:, 0]).predict(Q)
    assert seen == {threading.get_ident()}


def test_a_small_job_imports_nothing_heavy():
    code = """import sys, knn_array as ka
print(ka.knn_classify([[i % 7, i % 5] for i in range(150)], [1] * 150, [[0, 1]] * 40, 3)[0])
print(*{"sklearn", "scipy", "numba", "cupy", "triton", "dask", "matplotlib"} & set(sys.modules))
print(ka.KNeighborsClassifier(1).fit([[0]], [2]).predict([[0]])[0])
print(*{"numba", "cupy", "triton", "dask", "matplotlib", "ml_dtypes"} & set(sys.modules))"""
    assert python(code).communicate()[0].split() == ["1", "2"]


@pytest.mark.parametrize(
    "later",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), search())).start()",
        "atexit.register(search)",
    ],
    ids=["thread", "atexit"],
)
def test_a_first_call_after_the_main_thread_has_ended(later):
    code = """import atexit, threading, numpy as np, knn_array as ka
from knn_array.devices.threads import prefetched
X = np.arange(4000.0).reshape(-1, 2)
def search():
    print(ka.kneighbors(X, X, 1, algorithm="portable").indices[-1, 0])
    print(ka.NearestNeighbors(1).fit(X).kneighbors(X[7:8]).indices[0, 0])
    print(*(loaded for _, loaded in prefetched(abs, [-1, -2])))
"""
    assert python(code + later).communicate()[0].split() == ["1999", "7", "1", "2"]


def test_each_item_runs_once_on_many_threads(monkeypatch):
    """Only a free-threaded Python can lose this race."""
    monkeypatch.setattr(threads, "thread_count", lambda: 4)
    seen = []
    threads.parallel_map(seen.append, range(200_000))
    assert sorted(seen) == list(range(200_000))


def test_concurrent_partial_fit_keeps_every_row():
    model = ka.KNeighborsRegressor(1).fit([[-1]], [-1])
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda rows: model.partial_fit(rows[:, None], rows),
                np.arange(40_000).reshape(400, 100),
            )
        )
    assert model.n_samples_fit_ == 40_001
    np.testing.assert_array_equal(
        model.predict(np.arange(0, 40_000, 50)[:, None]), np.arange(0, 40_000, 50)
    )


@pytest.mark.parametrize(
    "method", ["kneighbors_graph", "radius_neighbors_graph", "predict_proba", "predict"]
)
def test_a_call_sees_one_model_whatever_is_refitted(monkeypatch, method):
    kind = ka.RadiusNeighborsClassifier if "radius" in method else ka.KNeighborsClassifier
    model, run = kind(9).fit(X, np.arange(len(X)) % 3), search_in_batches
    expected = getattr(model, method)(Q[:9])

    def refitting(*arguments):
        model.fit(X[:20], np.arange(40).reshape(20, 2))
        run(*arguments)

    for module in ("models.model", "search.results"):
        monkeypatch.setattr(f"knn_array.{module}.search_in_batches", refitting)
    assert not (getattr(model, method)(Q[:9]) != expected).sum()


def test_a_search_leaves_blas_as_it_was_in_a_new_process():
    code = """import numpy as np, threadpoolctl, knn_array as ka
from concurrent.futures import ThreadPoolExecutor
def limits():
    return {i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas"}
X = np.random.default_rng(0).random((4000, 50))
def search(_):
    ka.kneighbors(X, X, 5, algorithm="portable", working_memory=8)
search(0)
print(*limits())
with ThreadPoolExecutor(3) as pool:
    list(pool.map(search, range(6)))
    print(*limits())
    with threadpoolctl.threadpool_limits(1):
        search(0)
        print(*limits())
print(*limits())"""
    threads = str(min(2, joblib.cpu_count()))
    assert python(code, OPENBLAS_NUM_THREADS=threads).communicate()[0].split() == [
        threads,
        threads,
        "1",
        threads,
    ]


def test_a_small_call_does_not_wait_for_another_models_build(monkeypatch):
    building, release, table = threading.Event(), threading.Event(), PortableScreen._table

    def slow(screen, rows):
        if screen.count == len(X):
            building.set()
            assert release.wait(60)
        return table(screen, rows)

    monkeypatch.setattr(PortableScreen, "_table", slow)
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(ka.kneighbors, X, Q, 5, n_jobs=1)
        assert building.wait(60)
        ka.kneighbors(X[:3000], Q, 5)
        release.set()
        oracle.assert_same(large.result(), EXPECTED)
