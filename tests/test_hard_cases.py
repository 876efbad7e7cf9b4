"""Ordinary inputs on which other tools, or a naive screen, go wrong."""

import functools

import numpy as np
import oracle
import pytest
from allocations import peak_bytes
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

import knn_array as ka
from benchmarks import synthetic

TABLE = np.array(
    [
        *(96, 13984, 120, 20380, 100, 10000, 116, 9800, 85, 14000),
        *(90, 11061, 85, 9400, 69, 11950, 98, 12000, 99, 11500),
        *(92, 8500, 128, 11061, 100, 14000, 84, 9500, 99, 12500),
        *(85, 8000, 130, 12500, 85, 12647, 85, 11061, 108, 12500),
    ]
).reshape(20, 2)


def assert_exact(way, references, queries, k, **options):
    found = ka.kneighbors(way(references), way(queries), k, algorithm=way.algorithm, **options)
    oracle.assert_same(way.found(found), oracle.kneighbors(references, queries, k, **options))


def test_worked_table(way):
    labels, references, query = np.repeat(list("ABCD"), 5), way(TABLE), way([98, 12540])
    found = ka.kneighbors(references, query, 5, algorithm=way.algorithm)
    assert way.host(found.indices).tolist() == [14, 19, 16, 17, 8]
    assert ka.knn_classify(references, labels, query, 5, algorithm=way.algorithm) == "D"
    for weights, shares in (
        ("uniform", [0, 0.2, 0.2, 0.6]),
        ("distance", [0, 0.023178, 0.312806, 0.664016]),
    ):
        model = ka.KNeighborsClassifier(weights=weights, algorithm=way.algorithm).fit(
            references, labels
        )
        np.testing.assert_allclose(
            way.host(model.predict_proba(query[None, :]))[0], shares, atol=5e-7
        )


def test_iris(way):
    X, y = load_iris(return_X_y=True)
    model = ka.KNeighborsClassifier(algorithm=way.algorithm).fit(way(X[:120, 2:]), way(y[:120]))
    assert model.predict_proba([[5.8, 1.8]]).tolist() == [[0, 0, 1]]
    train, test, known, truth = map(way, train_test_split(X, y, random_state=2003))
    assert model.set_params(n_neighbors=3).fit(train, known).score(test, truth) == 35 / 38


def test_the_most_votes_win():
    assert ka.vote([["B", "B", "Z"]]).tolist() == ["B"]


def test_every_feature_is_squared_once(on):
    assert on.host(ka.pairwise_distances(on([[0, 0, 0]]), on([[1, 2, 2]]))) == 3


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, rng: (x + 1000).astype(np.float32),
        lambda x, rng: np.column_stack([1.7e9 + rng.integers(0, 3000, len(x)), x[:, 1:]]),
        lambda x, rng: (x * 1e20).astype(np.float32),
        lambda x, rng: (x * 1e-25).astype(np.float32),
        lambda x, rng: x * 1e-161,
        lambda x, rng: (x * 1e4).astype(np.float16),
        lambda x, rng: (x * 100 % 256).astype(np.uint8),
        lambda x, rng: x > 0,
    ],
    ids=["offset", "unix seconds", "1e20", "1e-25", "underflow", "float16", "uint8", "binary"],
)
def test_awkward_magnitudes(way, rng, spoil):
    rows = spoil(rng.standard_normal((1600, 16)), rng)
    assert_exact(way, rows[:1500], rows[1480:], 10)


def test_training_rows_are_at_distance_zero(way, rng):
    rows = way((100 * rng.random((200, 20))).astype(np.float32))
    for metric in ("euclidean", "cosine"):
        found = ka.kneighbors(rows, rows, 1, metric=metric, algorithm=way.algorithm)
        oracle.assert_same(way.found(found), (np.zeros((200, 1)), np.arange(200)[:, None]))


def test_an_exact_match_outvotes_its_twin(way, rng):
    rows = 100 * rng.random((100, 20))
    model = ka.KNeighborsRegressor(3, weights="distance", algorithm=way.algorithm)
    model.fit(way(np.vstack([rows + 1e-6, rows])), way(np.arange(200)))
    np.testing.assert_array_equal(way.host(model.predict(way(rows))), np.arange(100, 200))


def test_copies_are_neighbours_but_a_row_is_not_its_own(way):
    rows = np.vstack([np.ones((6, 2)), np.arange(60).reshape(30, 2) + 5])
    indices = way.host(ka.kneighbors(way(rows), None, 2, algorithm=way.algorithm).indices)
    assert indices[:6].tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1], [0, 1]]


def test_cosine_of_very_short_rows(on):
    rows = np.array([[3e-200, 4e-200], [4, -3], [0, 0], [6, 8]])
    np.testing.assert_allclose(
        on.host(ka.pairwise_distances(on(rows), metric="cosine"))[0], [0, 1, 1, 0], atol=1e-15
    )


def test_inverse_distances_do_not_overflow(on):
    shares = ka.vote_proba(on([[1, 2, 2]]), on([[1e-320, 2e-320, 2e-320]]), weights="distance")[1]
    assert on.host(shares).tolist() == [[0.5, 0.5]]


def test_cold_softmax_is_finite(on):
    labels, distances = on([[1, 2]]), on([[900, 900.005]])
    shares = on.host(ka.vote_proba(labels, distances, weights="softmax", temperature=0.005)[1])
    np.testing.assert_allclose(shares, [[1 / (1 + np.exp(-1)), 1 / (1 + np.e)]])


def test_predict_needs_no_memory_for_classes(rng):
    model = ka.KNeighborsClassifier(algorithm="tuned").fit(rng.random((5000, 2)), np.arange(5000))
    queries = rng.random((4000, 2))
    model.predict(queries)
    assert peak_bytes(lambda: model.predict(queries)) < 4000 * 5000 / 4


@functools.cache
def hard_case_with_answer(name):
    references, queries, _ = synthetic.hard_case(name, 6000, 70, 24)
    return references, queries, oracle.kneighbors(references, queries, 10)


@pytest.mark.parametrize("name", synthetic.HARD_CASES)
def test_data_that_defeats_a_naive_screen(way, name):
    references, queries, expected = hard_case_with_answer(name)
    found = ka.kneighbors(way(references), way(queries), 10, algorithm=way.algorithm)
    oracle.assert_same(way.found(found), expected)


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize("name", synthetic.HARD_CASES)
def test_such_data_stays_within_the_working_memory(name, algorithm):
    references, queries, _ = synthetic.hard_case(name, 20_000, 400, 24)

    def search():
        return ka.kneighbors(references, queries, 10, algorithm=algorithm, working_memory=16)

    search()
    assert peak_bytes(search) < 16 * 2**20 + 3 * references.nbytes


@pytest.mark.parametrize("k", [150, 1400, 1500])
def test_more_neighbours_than_groups(way, rng, k):
    assert_exact(way, rng.standard_normal((1500, 8)), rng.standard_normal((9, 8)), k)
