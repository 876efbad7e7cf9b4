"""Each further metric against SciPy or scikit-learn, and each search against its own distances."""

import numpy as np
import oracle
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn import metrics, neighbors

import knn_array as ka
from knn_array.devices.origins import on_host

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


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_rows_with_no_feature_in_common_are_at_a_cosine_distance_of_exactly_1(way, rng, form):
    rows = rng.random((330, 200)) * (rng.random((330, 200)) < 0.02)
    references, queries = rows[:300], rows[300:]
    disjoint = ~((queries != 0) @ (references != 0).T)
    given = [way(a) if form is np.asarray else form(a) for a in (references, queries)]
    options = {"metric": "cosine", "algorithm": way.algorithm}
    matrix = on_host(ka.pairwise_distances(*given[::-1], metric="cosine"))
    np.testing.assert_array_equal(matrix == 1, disjoint)
    found = ka.kneighbors(*given, 40, **options)
    oracle.assert_same(map(on_host, found), oracle.kneighbors(references, queries, 40, "cosine"))
    counts = ka.radius_neighbors(*given, 1, count_only=True, **options)
    assert on_host(counts).tolist() == [300] * 30


def test_centred_rows_with_no_feature_in_common_are_uncorrelated():
    rows = np.array([[3, -1, -2, 0, 0, 0], [0, 0, 0, 7, -2, -5]])
    assert ka.pairwise_distances(rows, metric="correlation")[0, 1] == 1


def test_a_row_too_short_for_a_direction_is_refused():
    with pytest.raises(ValueError, match="rescale"):
        ka.pairwise_distances([[5e-324, 5e-324], [1, 0]], metric="cosine")


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_tanimoto_weighs_counts(way, rng, form):
    counts = rng.poisson(3, (220, 90)) * (rng.random((220, 90)) < 0.1)
    counts[:2] = 0
    low, high = (pick(counts[200:, None], counts).sum(axis=2) for pick in (np.minimum, np.maximum))
    rows, queries = (way(a) if form is np.asarray else form(a) for a in (counts, counts[200:]))
    matrix = on_host(ka.pairwise_distances(queries, rows, metric="tanimoto"))
    np.testing.assert_allclose(matrix, 1 - low / high, atol=1e-15)
    found = ka.kneighbors(rows, queries, 5, metric="tanimoto", algorithm=way.algorithm)
    oracle.assert_same(map(on_host, found), oracle.ranked(matrix, 5))


def test_tanimoto_and_jaccard_differ_on_counts():
    rows = [[12, 1, 9, 1], [1, 14, 1, 11], [1, 0, 1, 0]]
    assert ka.pairwise_distances(rows, metric="tanimoto")[0, 1] == 42 / 46
    assert ka.pairwise_distances(rows, metric="jaccard")[0, 1] == 0
    fitted_on_bits = ka.NearestNeighbors(1, metric="tanimoto").fit(rows[2:])
    assert fitted_on_bits.kneighbors(rows[:1]).distances == 21 / 23


def test_tanimoto_refuses_negative_values(on):
    for references, queries in ([[-1.0, 2]], [[1.0, 2]]), ([[1, 0]], [[0, -2]]):
        for form in (on, scipy.sparse.csr_array):
            with pytest.raises(ValueError, match=r"negative.*jaccard"):
                ka.kneighbors(form(references), form(queries), 1, metric="tanimoto")
