"""Each further metric against SciPy or scikit-learn, and each search against its own distances."""

import numpy as np
import oracle
import pytest
from scipy.spatial.distance import cdist
from sklearn import metrics, neighbors

import knn_array as ka

RNG = np.random.default_rng(0)
REAL, FLAGS = RNG.standard_normal((420, 6)), RNG.random((420, 6)) < 0.4
COVARIANCE, W = np.cov(REAL.T @ np.triu(np.ones((420, 420)))), np.array([0, 0.1, 1, 2, 3, 50])
CASES = [
    ("correlation", REAL, {}),
    ("seuclidean", REAL, {"V": W + 1}),
    ("mahalanobis", REAL, {"VI": np.linalg.inv(COVARIANCE)}),
    *(("minkowski", REAL, {"p": p, "w": W}) for p in (1, 2, 3, 2.5, np.inf)),
    ("hamming", FLAGS, {}),
    ("hamming", np.rint(REAL), {}),
    ("jaccard", FLAGS, {}),
    ("canberra", np.rint(REAL), {}),
    ("braycurtis", np.abs(REAL), {}),
    ("haversine", RNG.uniform([-1.5, -3], [1.5, 3], (420, 2)), {}),
    ("nan_euclidean", np.where(FLAGS & (np.arange(6) > 0), np.nan, REAL), {}),
]


@pytest.mark.parametrize(("metric", "rows", "params"), CASES, ids=[case[0] for case in CASES])
def test_metric(way, metric, rows, params):
    references, queries = rows[:400], rows[400:]
    if metric in ("haversine", "nan_euclidean"):
        expected = metrics.pairwise_distances(queries, references, metric=metric)
    else:
        expected = cdist(queries, references, metric, **params)
    options = {"metric": metric, "metric_params": params}
    matrix = way.host(ka.pairwise_distances(way(queries), way(references), **options))
    np.testing.assert_allclose(matrix, expected, rtol=1e-10, atol=1e-11)
    if metric != "haversine" and params.get("p") not in (2.5, 3):
        np.testing.assert_array_equal(matrix, ka.pairwise_distances(queries, references, **options))

    model = ka.NearestNeighbors(algorithm=way.algorithm, **options).fit(way(references))
    oracle.assert_same(way.found(model.kneighbors(way(queries))), oracle.ranked(matrix, 5))
    radius = np.sort(matrix[0])[7]
    counts = [ids.shape[0] for ids in model.radius_neighbors(way(queries), radius).indices]
    assert counts == (matrix <= radius).sum(axis=1).tolist()


def test_mahalanobis_from_a_covariance():
    matrix = ka.pairwise_distances(REAL, metric="mahalanobis", metric_params={"V": COVARIANCE})
    np.testing.assert_allclose(
        matrix, cdist(REAL, REAL, "mahalanobis", VI=np.linalg.inv(COVARIANCE)), atol=1e-11
    )


def test_a_constant_row_has_no_correlation():
    assert ka.pairwise_distances(
        [[0.1] * 3], [[1, 2, 4], [0.1] * 3], metric="correlation"
    ).tolist() == [[1, 1]]


def test_rows_with_no_feature_in_common_come_last():
    found = ka.kneighbors([[np.nan, 1], [3, 9]], [1, np.nan], 2, metric="nan_euclidean")
    oracle.assert_same(found, ([8**0.5, np.inf], [1, 0]))


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("l1", "manhattan"),
        ("cityblock", "manhattan"),
        ("l2", "euclidean"),
        ("infinity", "chebyshev"),
    ],
)
def test_aliases(alias, name):
    np.testing.assert_array_equal(
        ka.pairwise_distances(REAL, metric=alias), oracle.distances(REAL, REAL, name)
    )


def test_callable(on):
    def gaps(a, b, scale):
        return scale * np.abs(a - b).max()

    found = ka.kneighbors(
        on(REAL[:50]), on(REAL[50:55]), 3, metric=gaps, metric_params={"scale": 1}
    )
    oracle.assert_same(on.found(found), oracle.kneighbors(REAL[:50], REAL[50:55], 3, "chebyshev"))


def test_precomputed_matrix(on):
    references, queries = FLAGS[:100], FLAGS[100:110]
    model = ka.NearestNeighbors(metric="precomputed").fit(
        on(oracle.distances(references, references))
    )
    given = on(oracle.distances(queries, references))
    oracle.assert_same(on.found(model.kneighbors(given)), oracle.kneighbors(references, queries, 5))
    oracle.assert_same(on.found(model.kneighbors()), oracle.kneighbors(references, None, 5))
    oracle.assert_same(
        map(on.host, model.radius_neighbors(given).indices),
        oracle.within(references, queries, 1)[1],
    )


@pytest.mark.parametrize("library", [ka, neighbors])
def test_precomputed_graph(library):
    graphs = library.KNeighborsTransformer(n_neighbors=6).fit(REAL[:400])
    model = ka.NearestNeighbors(metric="precomputed").fit(graphs.transform(REAL[:400]))
    found = model.kneighbors(graphs.transform(REAL[400:])).indices
    np.testing.assert_array_equal(found, oracle.kneighbors(REAL[:400], REAL[400:], 5)[1])
    np.testing.assert_array_equal(
        model.kneighbors().indices, oracle.kneighbors(REAL[:400], None, 5)[1]
    )
    with pytest.raises(ValueError, match="more neighbours"):
        model.kneighbors(n_neighbors=7)
