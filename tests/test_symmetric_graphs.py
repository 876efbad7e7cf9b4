"""Graphs with `symmetric=`."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from oracle import distances, kneighbors
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score

import knn_array as ka


def edges_of(graph):
    entries = graph.tocoo()
    return list(zip(entries.row.tolist(), entries.data.tolist(), entries.col.tolist(), strict=True))


def joined(pairs, symmetric, matrix):
    """Return in order the (row, distance, column) that a set of directed pairs leaves."""
    mirrored = {pair[::-1] for pair in pairs}
    kept = pairs & mirrored if symmetric == "mutual" else pairs | mirrored
    return sorted((i, matrix[i, j], j) for i, j in kept)


@pytest.mark.parametrize("symmetric", ["mutual", "either"])
@given(seed=st.integers(0, 2**32))
def test_edges_of_length_0_stay(symmetric, seed):
    rng = np.random.default_rng(seed)
    X, k = rng.integers(0, 4, (60, 2)), int(rng.integers(1, 9))
    matrix = distances(X, X)
    pairs = {(i, j) for i, row in enumerate(kneighbors(X, None, k)[1]) for j in row}
    expected = joined(pairs, symmetric, matrix)
    assert any(distance == 0 for _, distance, _ in expected)
    assert edges_of(ka.kneighbors_graph(X, k, mode="distance", symmetric=symmetric)) == expected
    ones = edges_of(ka.kneighbors_graph(X, k, symmetric=symmetric))
    assert ones == [(i, 1, j) for i, _, j in expected]

    pairs = {(i, j) for i, row in enumerate(kneighbors(X, X, k + 1)[1]) for j in row}
    transformer = ka.KNeighborsTransformer(k, symmetric=symmetric)
    assert edges_of(transformer.fit_transform(X)) == joined(pairs, symmetric, matrix)
    assert edges_of(transformer.transform(scipy.sparse.csr_array(X))) == joined(
        pairs, symmetric, matrix
    )

    radii = rng.random(60) * 2
    pairs = {(i, j) for i, j in np.argwhere(matrix <= radii[:, None]).tolist() if i != j}
    graph = ka.radius_neighbors_graph(X, radii, mode="distance", symmetric=symmetric)
    assert edges_of(graph) == joined(pairs, symmetric, matrix)


def test_after_removal_the_columns_are_row_numbers(rng):
    X = rng.random((50, 2))
    model = ka.NearestNeighbors(3).fit(X).remove([0, 7, 49])
    graph = model.kneighbors_graph(mode="distance", symmetric="either")
    expected = ka.kneighbors_graph(X[model.row_numbers_], 3, mode="distance", symmetric="either")
    assert graph.shape == (47, 50)
    assert (graph[:, model.row_numbers_] != expected).nnz == 0


def test_no_edges_at_all():
    assert ka.radius_neighbors_graph([[0], [9]], 1, symmetric="mutual").nnz == 0


def test_other_queries_and_options_are_refused(rng):
    X = rng.random((20, 2))
    for queries in (X[:5], X[::-1]):
        with pytest.raises(ValueError, match="these queries are other rows"):
            ka.RadiusNeighborsTransformer(symmetric="either").fit(X).transform(queries)
    with pytest.raises(ValueError, match="choose from None, 'mutual', 'either'"):
        ka.kneighbors_graph(X, 2, symmetric=True)


def test_hdbscan_takes_the_graph(rng):
    y = np.arange(240) % 2
    X = np.repeat(rng.standard_normal((240, 2)) + 12 * y[:, None], 2, axis=0)
    graph = ka.kneighbors_graph(X, 250, mode="distance", symmetric="either")
    found = HDBSCAN(40, metric="precomputed", copy=True).fit_predict(graph)
    assert adjusted_rand_score(np.repeat(y, 2), found) == 1
