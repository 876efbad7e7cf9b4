"""`voters` explains a prediction, and a sparse multilabel y votes as its dense form does."""

import pickle

import dask.array as da
import numpy as np
import oracle
import pytest
import scipy.sparse
from allocations import peak_bytes
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold, LeaveOneOut
from sklearn.preprocessing import StandardScaler

import knn_array as ka

RNG = np.random.default_rng(0)
X, Q = np.split(RNG.integers(0, 5, (230, 3)) * 1.0, [200])
Y = RNG.integers(0, 4, 200)
TAGS = (RNG.random((200, 9)) < np.linspace(0, 0.7, 9)).astype(np.int8)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_voters_are_the_oracles(on, weights):
    distances, indices = oracle.kneighbors(X, Q, 6)
    shares = np.array([oracle.weights_of(list(row), weights) for row in distances])
    shares /= shares.sum(axis=1, keepdims=True)
    for kind in (ka.KNeighborsClassifier, ka.KNeighborsRegressor):
        found = kind(6, weights=weights).fit(on(X), on(Y)).voters(on(Q))
        assert found._fields == ("indices", "distances", "labels", "shares")
        oracle.assert_same(map(on.host, found[:3]), (indices, distances, Y[indices]))
        np.testing.assert_allclose(on.host(found.shares), shares, rtol=1e-15)


def some_model(rng, is_classifier):
    options = {"weights": rng.choice(["uniform", "distance", "softmax", lambda d: 1 / (1 + d)])}
    if is_classifier:
        options |= {"outlier_label": 0, "tie_break": str(rng.choice(["smallest", "nearest"]))}
    if rng.random() < 0.6:
        kind = ka.KNeighborsClassifier if is_classifier else ka.KNeighborsRegressor
        return kind(int(rng.integers(1, 45)), working_memory=0.05, **options)
    kind = ka.RadiusNeighborsClassifier if is_classifier else ka.RadiusNeighborsRegressor
    return kind(rng.choice([0.5, 1.5]), working_memory=0.05, **options)


def some_call(rng):
    """Return the queries, the options of a call, and a function that fits with some history."""
    sample_weight = rng.integers(0, 3, 200) if rng.random() < 0.5 else np.ones(200)
    removed = rng.choice(200, rng.choice([0, 20, 90]), replace=False)

    def fit(model, y):
        model.fit(X[:170], y[:170], sample_weight[:170])
        return model.partial_fit(X[170:], y[170:], sample_weight=sample_weight[170:]).remove(
            removed
        )

    options = [{}, {"where": rng.random(200) < 0.03}, {"max_distance": 1}][rng.integers(3)]
    return (None if rng.random() < 0.3 else Q), options, fit


@pytest.mark.filterwarnings("ignore:One or more samples")
@pytest.mark.parametrize("is_classifier", [True, False])
@given(seed=st.integers(0, 2**32))
def test_shares_add_up_to_the_prediction(is_classifier, seed):
    rng = np.random.default_rng(seed)
    queries, options, fit = some_call(rng)
    model = some_model(rng, is_classifier)
    if is_classifier and rng.random() < 0.5:
        model.set_params(class_weight={1: 3.0, 2: 0.0})
    indices, _, labels, shares = fit(model, Y).voters(queries, **options)
    is_row, is_heard = indices != ka.NO_ROW, shares.any(axis=1)
    np.testing.assert_array_equal(labels[is_row], Y[indices[is_row]])
    assert not shares[~is_row].any()
    if is_classifier:
        totals = np.einsum("qk,qkc->qc", shares, labels[:, :, None] == model.classes_)
        expected = model.predict_proba(queries, **options)
        assert (expected[~is_heard, 0] == 1).all()
    else:
        totals, expected = np.nansum(labels * shares, axis=1), model.predict(queries, **options)
        assert np.isnan(expected[~is_heard]).all()
    np.testing.assert_allclose(totals[is_heard], expected[is_heard], atol=1e-14)


def test_text_labels_several_outputs_and_dask():
    indices = oracle.kneighbors(X, Q, 5)[1]
    words = np.array(list("abcd"))[np.c_[Y, Y[::-1]]]
    model = ka.KNeighborsClassifier().fit(X, words)
    assert model.voters(Q).shares.shape == (30, 5)
    np.testing.assert_array_equal(model.voters(Q).labels, words[indices])
    np.testing.assert_array_equal(
        model.voters(da.from_array(Q, chunks=7)).labels.compute(), words[indices]
    )
    assert model.set_params(class_weight="balanced").fit(X, words).voters(Q).shares.shape == (
        30,
        5,
        2,
    )


@pytest.mark.parametrize("kind", [ka.KNeighborsClassifierCV, ka.KNeighborsRegressorCV])
def test_a_cv_estimator_asks_its_best_model(kind):
    model = kind([4], preprocessor=StandardScaler()).fit(X, Y)
    scaler = StandardScaler().fit(X)
    distances, indices = oracle.kneighbors(scaler.transform(X), scaler.transform(Q), 4)
    oracle.assert_same(model.kneighbors(Q), (distances, indices))
    oracle.assert_same(model.voters(Q)[:3], (indices, distances, Y[indices]))
    assert model.kneighbors(None, 2, return_distance=False).shape == (200, 2)


@given(st.integers(0, 2**32))
def test_sparse_labels_vote_as_dense_ones(seed):
    rng = np.random.default_rng(seed)
    queries, options, fit = some_call(rng)
    model = some_model(rng, True)
    dense = pickle.loads(pickle.dumps(model)) if isinstance(model.weights, str) else None
    dense = fit(dense or type(model)(**model.get_params()), TAGS)
    kind = rng.choice([scipy.sparse.csr_array, scipy.sparse.csr_matrix])
    model = fit(model, kind(TAGS))
    if isinstance(model.weights, str):
        model = pickle.loads(pickle.dumps(model))
    predicted = model.predict(queries, **options)
    assert (type(predicted), predicted.dtype) == (kind, np.int8)
    np.testing.assert_array_equal(predicted.toarray(), dense.predict(queries, **options))
    shares = [it[:, 1:].sum(axis=1) for it in dense.predict_proba(queries, **options)]
    np.testing.assert_array_equal(model.predict_proba(queries, **options).toarray().T, shares)
    np.testing.assert_array_equal(
        model.voters(queries, **options).labels.toarray(), dense.voters(queries, **options).labels
    )


def test_sparse_labels_on_each_device_and_in_cross_validation(on):
    tags = scipy.sparse.coo_array(TAGS)
    expected = (TAGS[oracle.kneighbors(X, Q, 4)[1]].sum(axis=1) > 2) * 1
    model = ka.KNeighborsClassifier(4).fit(on(X), tags)
    np.testing.assert_array_equal(model.predict(on(Q)).toarray(), expected)
    np.testing.assert_array_equal(model.predict(da.from_array(Q, chunks=7)).toarray(), expected)
    assert model.predict(on(Q[:0])).shape == (0, 9)
    assert model.score(on(Q), expected) == model.score(on(Q), scipy.sparse.csr_array(expected)) == 1
    for cv, scoring in ((KFold(3), "f1_micro"), (LeaveOneOut(), None)):
        scores = [
            ka.KNeighborsClassifierCV([1, 3], cv=cv, scoring=scoring).fit(on(X), y).cv_results_
            for y in (tags, TAGS)
        ]
        np.testing.assert_array_equal(*(it["mean_test_score"] for it in scores))


def test_100_000_labels_stay_sparse(rng):
    rows = rng.random((2000, 4))
    tags = scipy.sparse.random_array((2000, 100_000), density=5e-5, rng=rng).astype(bool)
    results = []

    def run():
        model = ka.KNeighborsClassifier(3, weights="distance").fit(rows, tags)
        results.extend([model.predict(rows), model.predict_proba(rows), model.voters(rows).labels])

    assert peak_bytes(run) < 60e6
    assert (results[0] != tags).nnz == (results[1] != tags).nnz == 0
    assert results[2].shape == (2000, 3, 100_000)


def test_one_row_with_every_label_keeps_to_the_working_memory():
    tags = scipy.sparse.csr_array((np.ones(50_000), np.arange(50_000), [0] + [50_000] * 200))
    model = ka.KNeighborsClassifier(working_memory=16).fit(X, tags)
    assert peak_bytes(lambda: model.predict(np.tile(X[0], (100, 1)))) < 20e6


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, TAGS * 2, "only 0 and 1"),
        ({}, TAGS[1:], "inconsistent numbers"),
        ({"class_weight": "balanced"}, TAGS, "no class_weight"),
        ({"outlier_label": 1}, TAGS, "can only be 0"),
    ],
)
def test_what_a_sparse_y_refuses(options, y, message):
    with pytest.raises(ValueError, match=message):
        ka.KNeighborsClassifier(**options).fit(X, scipy.sparse.csr_array(y))
