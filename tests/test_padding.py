"""Padding is never a row, and neither it nor an infinitely far row has a vote."""

import numpy as np
import oracle
import pytest
from array_api_compat import array_namespace

import knn_array as ka

X = np.arange(10.0)[:, None]
TENANTS = np.array(list("aabbbbbbbb"))


def test_padding_does_not_become_a_row_when_more_are_added(on):
    model = ka.NearestNeighbors(3).fit(on(X))
    before = on.found(model.kneighbors(on(X[:1]), where=ka.same(TENANTS, "a")))
    oracle.assert_same(before, ([[0, 1, np.inf]], [[0, 1, ka.NO_ROW]]))
    model.partial_fit(on(X)).remove(range(2, 12))
    after = on.found(model.kneighbors(on(X[:1]), where=model.row_numbers_ < 2))
    oracle.assert_same(after, before)
    oracle.assert_same(ka.kneighbors(X, X[:1], 3, where=TENANTS == "a"), before)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint32, np.float64])
def test_indexing_with_padding_raises_even_after_a_cast(dtype):
    with pytest.raises(IndexError):
        X[np.array([ka.NO_ROW]).astype(dtype).astype(np.int64)]
    assert float(ka.NO_ROW) == ka.NO_ROW


def _linear(distances):
    """It gives NaN if it sees an infinite distance."""
    xp = array_namespace(distances)
    return 2 - distances / xp.max(distances, axis=1, keepdims=True)


@pytest.mark.parametrize("tie_break", ["smallest", "nearest"])
@pytest.mark.parametrize("weights", ["uniform", "distance", "softmax", _linear])
def test_a_vote_on_a_padded_result_is_the_prediction(on, weights, tie_break):
    labels, queries = np.array([3, 2, *[1] * 8]), X[:4] + 0.25
    where = ka.same(TENANTS, list("aaba"))
    model = ka.KNeighborsClassifier(7, weights=weights, tie_break=tie_break).fit(X, labels)
    distances, indices = model.kneighbors(queries, where=where)
    ballots = on(np.append(labels, -1).take(indices, mode="clip")), on(distances)
    winners = ka.vote(*ballots, weights=weights, tie_break=tie_break)
    np.testing.assert_array_equal(on.host(winners), model.predict(queries, where=where))
    shares = ka.vote_proba(*ballots, weights=weights, classes=[1, 2, 3]).probabilities
    np.testing.assert_allclose(on.host(shares), model.predict_proba(queries, where=where))
    assert on.host(shares)[[0, 1, 3], 0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("function", [ka.vote, ka.vote_proba])
def test_a_query_with_only_padding_is_named(on, function):
    with pytest.raises(ValueError, match="query 1: all its distances are infinite"):
        function(on([[1, 2], [1, 2]]), on([[1, np.inf], [np.inf, np.inf]]))


@pytest.mark.parametrize("weights", ["uniform", lambda distances: distances**0])
def test_a_row_with_no_feature_in_common_does_not_vote(on, weights):
    rows, labels = on([[np.nan, 1], [np.nan, 2], [5, 3]]), on([1, 1, 7])
    query, options = on([[0, np.nan]]), {"metric": "nan_euclidean", "weights": weights}
    assert on.host(ka.knn_classify(rows, labels, query, 3, **options)) == 7
    for kind in (ka.KNeighborsClassifier, ka.KNeighborsRegressor):
        assert on.host(kind(3, **options).fit(rows, labels).predict(query)) == 7
