"""The contract's rules, on every back end and algorithm, against the oracle."""

import platform

import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from strategies import EXACT_METRICS, problems

import knn_array as ka


@pytest.mark.parametrize("metric", EXACT_METRICS)
@settings(max_examples=12)
@given(problem=problems())
def test_neighbours_are_the_oracles(way, metric, problem):
    references, queries, k = problem
    found = ka.kneighbors(way(references), way(queries), k, metric=metric, algorithm=way.algorithm)
    oracle.assert_same(way.found(found), oracle.kneighbors(references, queries, k, metric))


@given(problem=problems(most_rows=100), metric=st.sampled_from(EXACT_METRICS))
def test_pairwise_distances_are_the_oracles(on, metric, problem):
    references, queries, _ = problem
    matrix = ka.pairwise_distances(on(queries), on(references), metric=metric)
    np.testing.assert_array_equal(
        on.host(matrix, np.float64), oracle.distances(queries, references, metric)
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="SciPy may fuse its sums here")
@pytest.mark.parametrize("width", [1, 3, 33, 200])
def test_euclidean_is_scipys_bit_for_bit(on, rng, width):
    rows = rng.standard_normal((70, width))
    np.testing.assert_array_equal(on.host(ka.pairwise_distances(on(rows))), cdist(rows, rows))


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, np.inf])
def test_kneighbors_is_top_k_of_pairwise_distances(way, rng, p):
    references, queries = rng.integers(0, 5, (500, 6)), rng.integers(0, 5, (30, 6))
    options = {"metric": "minkowski", "p": p}
    matrix = ka.pairwise_distances(way(queries), way(references), **options)
    np.testing.assert_allclose(way.host(matrix), cdist(queries, references, **options), rtol=1e-14)
    found = ka.kneighbors(way(references), way(queries), 9, algorithm=way.algorithm, **options)
    oracle.assert_same(way.found(found), way.found(ka.top_k(matrix, 9)))


def test_ties_are_judged_after_the_square_root(way):
    references = np.array([[1, 1.3e-8], [1, 0], *[[5, i] for i in range(30)]])
    squares = oracle.distances([[0, 0]], references, "sqeuclidean")[0]
    assert squares[0] > squares[1]
    found = ka.kneighbors(way(references), way([[0.0, 0.0]]), 2, algorithm=way.algorithm)
    oracle.assert_same(way.found(found), ([[1, 1]], [[0, 1]]))


@settings(max_examples=10)
@given(problem=problems(most_rows=120), metric=st.sampled_from(["euclidean", "cosine"]))
def test_rows_are_left_out_of_their_own_neighbours(way, problem, metric):
    references = np.concatenate(problem[:2])
    found = ka.kneighbors(way(references), None, problem[2], metric=metric, algorithm=way.algorithm)
    oracle.assert_same(way.found(found), oracle.kneighbors(references, None, problem[2], metric))


@settings(max_examples=15)
@given(problem=problems(), metric=st.sampled_from(EXACT_METRICS), own=st.booleans())
def test_a_radius_includes_its_edge(way, problem, metric, own):
    references, queries, k = problem
    radius = float(oracle.kneighbors(references, queries, k, metric)[0][-1, -1])
    references, queries = (references[:60], None) if own else (references, queries)
    model = ka.NearestNeighbors(metric=metric, algorithm=way.algorithm).fit(way(references))
    found = model.radius_neighbors(None if own else way(queries), radius)
    for ours, theirs in zip(found, oracle.within(references, queries, radius, metric), strict=True):
        oracle.assert_same(map(way.host, ours), theirs)


@pytest.mark.parametrize(
    "options", [{"n_jobs": 1}, {"n_jobs": 2}, {"working_memory": 0.3}], ids=str
)
def test_threads_and_batches_change_nothing(way, rng, options):
    references, queries = rng.integers(0, 3, (1500, 12)), rng.integers(0, 3, (60, 12))
    model = ka.NearestNeighbors(7, radius=2.9, algorithm=way.algorithm, **options).fit(
        way(references)
    )
    oracle.assert_same(
        way.found(model.kneighbors(way(queries))), oracle.kneighbors(references, queries, 7)
    )
    found = model.radius_neighbors(way(queries), return_distance=False)
    oracle.assert_same(map(way.host, found), oracle.within(references, queries, 2.9)[1])


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@given(seed=st.integers(0, 2**32), classes=st.sampled_from([2, 5, 100]), k=st.integers(1, 40))
def test_votes_are_the_oracles(on, weights, seed, classes, k):
    rng = np.random.default_rng(seed)
    labels = rng.integers(-3, classes, (20, k))
    distances = np.sort(rng.integers(0, 30, (20, k)) / 7, axis=1)
    winners = on.host(ka.vote(on(labels), on(distances), weights=weights), np.int64)
    np.testing.assert_array_equal(winners, oracle.vote(labels, distances, weights))
    found, shares = map(on.host, ka.vote_proba(on(labels), on(distances), weights=weights))
    np.testing.assert_array_equal(
        shares, oracle.proba(labels, distances, np.unique(labels), weights)
    )
    np.testing.assert_array_equal(found[shares.argmax(axis=1)], winners)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_classification_is_search_then_vote(way, rng, weights):
    references, queries = rng.integers(0, 4, (400, 5)), rng.integers(0, 4, (50, 5))
    labels = rng.integers(0, 4, 400)
    distances, indices = oracle.kneighbors(references, queries, 6)
    options = {"weights": weights, "algorithm": way.algorithm}
    model = ka.KNeighborsClassifier(6, **options).fit(way(references), way(labels))
    expected = oracle.vote(labels[indices], distances, weights)
    function = ka.knn_classify(way(references), way(labels), way(queries), 6, **options)
    oracle.assert_same(map(way.host, (function, model.predict(way(queries)))), [expected] * 2)
    shares = oracle.proba(labels[indices], distances, range(4), weights)
    np.testing.assert_array_equal(way.host(model.predict_proba(way(queries)), np.float64), shares)
    assert isinstance(model.classes_, np.ndarray)
    assert model.score(way(queries), way(expected)) == 1


@given(
    seed=st.integers(0, 2**32),
    largest=st.booleans(),
    dtype=st.sampled_from(["float32", "float64", "int8", "uint8", "int64", "bool"]),
)
def test_top_k_prefers_the_lower_index(on, seed, largest, dtype):
    rng = np.random.default_rng(seed)
    length = int(rng.integers(1, 700))
    k = int(np.exp(rng.uniform(0, np.log(length + 1))))
    values = rng.choice(
        [-128, -1, 0, 1, 127, *rng.integers(-99, 99, rng.integers(50))], (2, 3, length)
    ).astype(dtype)
    keys = values.astype(float)
    indices = np.argsort(-keys if largest else keys, axis=-1, kind="stable")[..., :k]
    found = ka.top_k(on(values), k, largest=largest)
    np.testing.assert_array_equal(on.host(found.indices, np.int64), indices)
    np.testing.assert_array_equal(
        on.host(found.values, dtype), np.take_along_axis(values, indices, -1)
    )


def test_one_query_has_no_query_axis(on):
    references, query = on([[0.0, 0], [3, 4], [1, 0]]), on([3.0, 4])
    assert on.host(ka.kneighbors(references, query, 2).indices).tolist() == [1, 2]
    assert on.host(ka.pairwise_distances(query, references)).shape == (3,)
    assert on.host(ka.knn_classify(references, on([7, 8, 9]), query, 1)) == 8
    assert ka.knn_classify(references, ["a", "b", "c"], query, 1) == "b"


def test_no_queries_give_empty_results(on):
    references, none = on(np.eye(3)), on(np.empty((0, 3)))
    assert on.host(ka.pairwise_distances(none, references)).shape == (0, 3)
    assert [a.shape for a in on.found(ka.kneighbors(references, none, 2))] == [(0, 2)] * 2
    model = ka.KNeighborsClassifier(2, weights="distance").fit(references, on([1, 2, 3]))
    assert on.host(model.predict(none), np.int64).shape == (0,)
    assert on.host(model.predict_proba(none)).shape == (0, 3)
    assert ka.NearestNeighbors().fit(references).radius_neighbors(none).indices.shape == (0,)
    assert on.host(ka.vote(on(np.empty((0, 3), int)))).shape == (0,)


def test_results_follow_the_queries(on, rng):
    references, queries = rng.random((50, 3)), rng.random((4, 3))
    expected = oracle.kneighbors(references, queries, 2)
    oracle.assert_same(on.found(ka.kneighbors(references, on(queries), 2)), expected)
    for found in (
        ka.kneighbors(on(references), queries.tolist(), 2),
        ka.kneighbors(references, queries, 2, device=on.device),
    ):
        assert type(found.indices) is np.ndarray
        oracle.assert_same(found, expected)


@pytest.mark.parametrize("moved", [False, True])
def test_fit_keeps_its_own_copy(on, rng, moved):
    references, queries, y = rng.random((50, 3)), rng.random((4, 3)), rng.random(50)
    expected = y[oracle.kneighbors(references, queries, 1)[1][:, 0]]
    X, targets = (references, y) if moved else (on(references), on(y))
    model = ka.KNeighborsRegressor(1, device=on.device).fit(X, targets)
    X[...], targets[...] = 0.0, 0.0
    np.testing.assert_array_equal(model.predict(queries), expected)


def test_input_is_never_written_to(way, rng):
    references, queries = rng.random((300, 5)), rng.random((20, 5))
    references[3] = 0
    given = way(references.copy()), way(queries.copy())
    for metric in ("cosine", "correlation", "euclidean", "inner_product"):
        ka.kneighbors(*given, 3, metric=metric, algorithm=way.algorithm)
    oracle.assert_same(map(way.host, given), (references, queries))
