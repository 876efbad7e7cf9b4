"""`max_distance`, queries with no voter, and models with few rows or none."""

import pickle

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
import scipy.sparse
from routes import cut

import knn_array as ka

RNG = np.random.default_rng(0)
X, Q = (RNG.integers(0, 6, (count, 5)).astype(np.float32) for count in (300, 40))
Y = RNG.choice(["cat", "dog"], 300)
NEAREST = oracle.kneighbors(X, Q, 5)
EXPECTED = cut(NEAREST, np.full(40, 1.0))
HAS_VOTER = EXPECTED[0][:, 0] < np.inf


def test_the_nearest_within_a_distance(way):
    assert 0 < HAS_VOTER.sum() < 40
    model = ka.NearestNeighbors(max_distance=1, algorithm=way.algorithm).fit(way(X))
    oracle.assert_same(way.found(model.kneighbors(way(Q))), EXPECTED)
    oracle.assert_same(way.found(model.kneighbors(way(Q), max_distance=np.inf)), NEAREST)
    radii = NEAREST[0][:, 2]
    found = ka.kneighbors(way(X), way(Q), 5, max_distance=way(radii), algorithm=way.algorithm)
    oracle.assert_same(way.found(found), cut(NEAREST, radii))
    oracle.assert_same(
        way.found(model.kneighbors()), cut(oracle.kneighbors(X, None, 5), np.ones(300))
    )


@pytest.mark.parametrize("form", ["shards", "lazy", "precomputed", "graph", "bits"])
def test_every_form_of_references(form, warm):
    model, queries, expected = ka.NearestNeighbors(max_distance=1.0), Q, EXPECTED
    if form == "bits":
        queries, distances = Q > 2, oracle.distances(Q > 2, X > 2, "manhattan") / 5
        model.set_params(metric="hamming", max_distance=0, n_neighbors=12).fit(X > 2)
        expected = cut(oracle.ranked(distances, 12), np.zeros(40))
    elif form in ("precomputed", "graph"):
        model.set_params(metric="precomputed").fit(np.zeros((300, 300)))
        graph = ka.RadiusNeighborsTransformer(1).fit(X).transform(Q)
        queries = graph if form == "graph" else oracle.distances(Q, X)
    else:
        model.fit(da.from_array(X, (110, 5)) if form == "shards" else X)
        queries = da.from_array(Q, (17, 5))
    oracle.assert_same(model.kneighbors(queries), expected)


def test_graphs_have_no_padding():
    expected = cut(oracle.kneighbors(X, None, 5), np.ones(300))
    graph = ka.kneighbors_graph(X, 5, mode="distance", max_distance=1)
    oracle.assert_same((graph.data, graph.indices), (it[expected[1] < 300] for it in expected))
    assert (
        ka.KNeighborsTransformer(400, max_distance=1).fit(X).transform(Q).nnz
        == (oracle.distances(Q, X) <= 1).sum()
    )


def test_a_query_with_no_voter(on):
    model = ka.KNeighborsClassifier().fit(on(X), Y)
    with pytest.raises(ValueError, match=rf"query {HAS_VOTER.argmin()}\b.*outlier_label"):
        model.predict(on(Q), max_distance=1)
    votes = [
        oracle.vote([Y[i[i < 300]]], [d[i < 300]])[0] if i[0] < 300 else "unknown"
        for d, i in zip(*EXPECTED, strict=True)
    ]
    model.set_params(outlier_label="unknown")
    assert model.predict(on(Q), max_distance=1).tolist() == votes
    assert (
        ka.knn_classify(on(X), Y, on(Q), 5, max_distance=1, outlier_label="unknown").tolist()
        == votes
    )
    shares = on.host(model.set_params(max_distance=1).predict_proba(on(Q)))
    np.testing.assert_allclose(shares.sum(axis=1), HAS_VOTER)
    with pytest.warns(UserWarning, match="predicting NaN"):
        means = on.host(ka.KNeighborsRegressor(max_distance=1).fit(on(X), X[:, 0]).predict(on(Q)))
    expected = [
        X[i[i < 300], 0].astype(float).mean() if i[0] < 300 else np.nan for i in EXPECTED[1]
    ]
    np.testing.assert_allclose(means, expected)


@pytest.mark.parametrize("weights", ["uniform", "distance", "softmax"])
@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, scipy.sparse.csr_array])
def test_a_walk_forward_equals_learning_one_row_at_a_time(form, weights):
    options = {"n_neighbors": 3, "outlier_label": "none", "weights": weights}
    whole = ka.KNeighborsClassifier(**options).fit(X[:25], Y[:25], keys={"time": range(25)})
    expected = whole.predict(None, where=ka.earlier("time"))
    model = ka.KNeighborsClassifier(**options).partial_fit(form(X[:0]), [], keys={"time": []})
    model = pickle.loads(pickle.dumps(model))
    for time in range(25):
        row = form(X[time : time + 1])
        assert model.predict(row, where=ka.earlier("time", time)) == expected[time]
        model.partial_fit(row, Y[time : time + 1], keys={"time": [time]})
    assert expected[:2].tolist() == ["none", Y[0]]


def test_a_model_with_no_rows(on):
    empty = on(X[:0])
    found = on.found(ka.NearestNeighbors(2).partial_fit(empty).kneighbors(on(Q), max_distance=9))
    oracle.assert_same(found, (np.full((40, 2), np.inf), np.full((40, 2), ka.NO_ROW)))
    with pytest.warns(UserWarning, match="predicting NaN"):
        means = ka.KNeighborsRegressor(max_distance=9).partial_fit(empty, []).predict(on(Q))
    assert np.isnan(on.host(means)).all()
    model = ka.KNeighborsClassifier(outlier_label=-1).partial_fit(empty, [], classes=[4, 7])
    assert on.host(model.predict(on(Q), max_distance=9), np.int64).tolist() == [-1] * 40
    assert not on.host(model.predict_proba(on(Q), max_distance=9)).any()
    with pytest.raises(ValueError, match="add some with partial_fit"):
        model.predict(on(Q))
    with pytest.raises(ValueError, match="expecting 5 features"):
        model.partial_fit(on(X[:1, :2]), [5])
    assert model.partial_fit(on(X[:1]), [5]).classes_.tolist() == [4, 5, 7]
    assert model.classes_.dtype == np.int64


def test_fewer_rows_than_k_pad_only_with_a_filter_or_a_distance():
    model = ka.NearestNeighbors().fit(X[:3])
    expected = [
        np.pad(it, [(0, 0), (0, 2)], constant_values=pad)
        for it, pad in zip(oracle.kneighbors(X[:3], Q, 3), (np.inf, ka.NO_ROW), strict=True)
    ]
    for options in {"where": [True] * 3}, {"max_distance": np.inf}:
        oracle.assert_same(model.kneighbors(Q, **options), expected)
        oracle.assert_same(ka.kneighbors(X[:3], Q, 5, **options), expected)
        assert model.kneighbors_graph(Q, **options).nnz == 120
    with pytest.raises(ValueError, match="exceeds the 3 fitted rows"):
        model.kneighbors(Q)
    with pytest.raises(MemoryError, match="lower n_neighbors"):
        model.kneighbors(Q, 10**13, max_distance=1)


@pytest.mark.parametrize("distance", [-1, np.nan, "far", True, [1, 2]])
def test_a_bad_distance_is_refused(distance):
    with pytest.raises((ValueError, TypeError), match="max_distance"):
        ka.kneighbors(X, Q, 5, max_distance=distance)
    with pytest.raises(ValueError, match="max_distance"):
        ka.KNeighborsClassifier(max_distance=distance).fit(X, Y)


@pytest.mark.parametrize("scoring", [None, "f1_micro"])
def test_a_cv_estimator_scores_within_a_distance(scoring):
    model = ka.KNeighborsClassifierCV([1], cv=2, scoring=scoring, outlier_label=9)
    model.fit([[0], [1], [5], [6]], [7, 7, 8, 8])
    assert model.score([[0], [20]], [7, 8]) == 1
    assert model.score([[0], [20]], [7, 8], max_distance=2) == 0.5
