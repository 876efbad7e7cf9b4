"""Working memory holds for every estimator, and nothing keeps more than it needs."""

import os
import pickle
import sys
import tracemalloc
from copy import deepcopy

import numpy as np
import pytest
import scipy.sparse
from allocations import peak_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

import knn_array as ka
from knn_array.devices import threads
from knn_array.devices.context import Settings, call_context
from knn_array.devices.device import HOST
from knn_array.search.shards import _fit_shard

MIB, CAP = 2**20, 4


def beyond_its_result(call):
    call()  # which builds the index
    results = []
    peak = peak_bytes(lambda: results.append(call()))
    return peak - sum(
        array.nbytes for array in (results[0] if isinstance(results[0], list | tuple) else results)
    )


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize(
    "method",
    [
        *(
            f"{size}Classifier.{name}"
            for size in ("KNeighbors", "RadiusNeighbors")
            for name in ("predict", "predict_proba")
        ),
        "KNeighborsRegressor.predict",
        "RadiusNeighborsRegressor.predict",
        "NearestNeighbors.kneighbors",
    ],
)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_working_memory_holds(method, algorithm, seed):
    rng, (kind, name) = np.random.default_rng(seed), method.split(".")
    k, outputs, classes = (int(rng.choice(it)) for it in ([1, 30, 500], [1, 3, 60], [2, 50, 900]))
    if "Radius" in kind and algorithm == "portable":
        outputs = min(outputs, 3)  # Each output takes a Python step for each neighbour.
    X, Q = (rng.random((count, 8)) for count in (2000, 100 if "Radius" in kind else 500))
    y = rng.integers(0, 2 if outputs > 9 else classes, (2000, outputs)).squeeze()
    options = {"working_memory": CAP, "algorithm": algorithm}
    if kind != "NearestNeighbors":
        options["weights"] = str(rng.choice(["uniform", "distance", "softmax"]))
    size = float(rng.choice([1, 9])) if "Radius" in kind else k
    model = getattr(ka, kind)(size, **options).fit(X, y)
    assert beyond_its_result(lambda: getattr(model, name)(Q)) < 1.1 * CAP * MIB, (
        k,
        outputs,
        classes,
    )


@pytest.mark.parametrize(
    "scoring", [None, pytest.param("neg_log_loss", marks=pytest.mark.thorough)]
)
def test_cross_validation_with_a_large_k(rng, scoring):
    X, y = rng.random((3000, 3)), rng.integers(0, 3, 3000)
    ks = [*range(1, 42), 499]
    model = ka.KNeighborsClassifierCV(ks, cv=2, scoring=scoring, working_memory=CAP)
    expected = ka.KNeighborsClassifierCV(ks, cv=2, scoring=scoring).fit(X, y)
    assert peak_bytes(lambda: model.fit(X, y)) < 1.1 * CAP * MIB + 8 * X.nbytes
    np.testing.assert_array_equal(*(it.cv_results_["mean_test_score"] for it in (model, expected)))


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
def test_a_map_is_never_copied(tmp_path, rng, metric):
    np.save(tmp_path / "rows.npy", rng.random((1500, 1500)))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")

    def work():
        model = ka.NearestNeighbors(metric=metric, working_memory=CAP).fit(rows)
        model = model if metric == "precomputed" else model.partial_fit(np.ones((1, 1500)))
        model.set_params(working_memory=CAP + 1).kneighbors()

    assert peak_bytes(work) < rows.nbytes / 2


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_rows_from_a_list_keep_a_models_dtype(rng, dtype):
    rows = (255 * rng.random((500, 64))).astype(dtype)
    model = ka.NearestNeighbors(1).fit(rows).partial_fit([rows[0].tolist()])
    assert len(pickle.dumps(model)) < 1.1 * rows.nbytes
    assert model.partial_fit([[0.1] * 64]).kneighbors([[0.1] * 64]).distances == 0


def test_a_step_of_partial_fit_and_predict_does_not_touch_every_label(rng):
    X, y = rng.random((200_000, 2)), rng.integers(0, 5, 200_000)

    def first_step():
        model = ka.KNeighborsClassifier(algorithm="tuned", class_weight="balanced").fit(X, y)
        model.predict(X[:5000])
        return peak_bytes(lambda: model.partial_fit(X[:1], [9]).predict(X[:1]))

    first_step()  # This loads the kernels, whose code would otherwise count.
    assert first_step() < y.nbytes / 8


def test_a_shard_tells_dask_its_true_size():
    model = ka.NearestNeighbors().fit(rows := np.ones((1000, 128), np.uint8))
    shard = _fit_shard(rows, model._fitted.index.metric, None, model._settings())
    for copy in (shard, pickle.loads(pickle.dumps(shard))):
        assert sys.getsizeof(copy) == pytest.approx(rows.nbytes, rel=0.01)


def test_screens_stay_within_one_budget(rng):
    rows = rng.standard_normal((30_000, 20), np.float32)
    rows[::5] = 0
    model = ka.NearestNeighbors(algorithm="portable").fit(rows)
    index = model._fitted.index.segments[0].cache
    index.find_duplicates(index.duplicates, with_kernels=False)
    for k in (1, 2, 3, 5, 8, 13, 21):
        model.kneighbors(rows[:200], k)
    assert 0 < sum(screen.nbytes for screen in index.screens.values()) < 2.5 * rows.nbytes


def test_results_that_cannot_fit_are_refused_early(monkeypatch, rng):
    monkeypatch.setattr(HOST, "available_bytes", lambda: 20 * 10**9)
    points = rng.random((200_000, 3))
    model = ka.NearestNeighbors().fit(points)
    for message, call in {
        r"radius 1 .* GB.*lower the radius": lambda: model.radius_neighbors(points),
        r"640.0 GB.*fewer queries": lambda: model.kneighbors(points, 200_000),
        r"320.0 GB.*use kneighbors": lambda: ka.pairwise_distances(points),
    }.items():
        with pytest.raises(MemoryError, match=message):
            call()


def test_the_default_working_memory_grows_with_the_threads(monkeypatch):
    monkeypatch.setattr(threads, "_container_cores", lambda: 16)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr("knn_array.devices.context.host_memory", threads.host_memory.__wrapped__)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for n_jobs, asked, expected in ((None, None, 1024), (8, None, 512), (2, None, 256), (8, 9, 9)):
        with call_context(HOST, settings=Settings(n_jobs=n_jobs, working_memory=asked)):
            assert threads.CALL.memory == expected << 20


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_looking_at_a_model_keeps_nothing(rng, metric):
    rows = rng.random((10_000, 64))
    whole, thinned = (ka.NearestNeighbors(metric=metric).fit(rows) for _ in range(2))
    thinned.remove([3])
    mask = rng.random(len(rows)) < 0.7
    deepcopy(whole).explain(rows[:2000], where=mask)  # This imports whatever planning needs.
    for look in (
        lambda: whole.explain(rows[:2000], where=mask),
        whole.explain,
        thinned.explain,
        thinned.fitted_rows,
        lambda: pickle.dumps(thinned),
    ):
        tracemalloc.start()
        look()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert kept < rows.nbytes / 25


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_one_long_sparse_row(rng, metric, algorithm):
    short = scipy.sparse.random_array((400, 400_000), density=5e-5, rng=rng)
    long = scipy.sparse.csr_array(rng.random((1, 400_000)) * (np.arange(400_000) < 315_000))
    rows = scipy.sparse.vstack([short, long], "csr")
    model = ka.NearestNeighbors(2, metric=metric, algorithm=algorithm, working_memory=16).fit(rows)
    queries = rows[-4:]
    # The row takes 5 MB, and a search needs a few copies of it.
    assert beyond_its_result(lambda: model.kneighbors(queries)) < 30 * MIB
    distances, indices = model.kneighbors(queries)
    assert indices[:, 0].tolist() == [397, 398, 399, 400]
    pair = rows[indices[-1]].toarray()
    assert distances[-1, 1] == ka.pairwise_distances(pair, metric=metric)[0, 1]


def test_a_run_of_long_sparse_queries_among_short_ones(rng):
    short, long = (
        scipy.sparse.random_array((count, 50_000), density=density, rng=rng)
        for count, density in ((6000, 1e-4), (60, 0.2))
    )
    queries = scipy.sparse.vstack([long, short], "csr")
    model = ka.NearestNeighbors(1, metric="cosine", algorithm="tuned", working_memory=16)
    model.fit(short.tocsr()[:50])
    assert beyond_its_result(lambda: model.kneighbors(queries)) < 1.1 * 16 * MIB
