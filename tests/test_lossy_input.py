"""Input that float64, or a parameter with no effect, could turn into a quietly wrong answer."""

import os
import pickle

import numpy as np
import oracle
import pandas as pd
import pytest
from sklearn.model_selection import KFold

import knn_array as ka

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((200, 3)), RNG.integers(0, 3, 200)


def test_the_functions_use_p():
    assert ka.pairwise_distances([[0, 0]], [[3, 4]], p=1) == 7
    rows = [[3, 3], [0, 5]]
    assert ka.kneighbors(rows, [0, 0], 1, p=1).indices == 1
    assert ka.knn_classify(rows, ["a", "b"], [0, 0], 1, p=1) == "b"
    assert ka.pairwise_distances([[0, 0]], [[3, 4]], metric="manhattan", p=1) == 7


@pytest.mark.parametrize("options", [{"metric": "cosine"}, {"metric_params": {"p": 1}}])
def test_a_p_with_no_effect_is_not_passed_over(options):
    with pytest.raises(ValueError, match="p=3 has no effect"):
        ka.kneighbors(X, X, 1, p=3, **options)
    with pytest.warns(UserWarning, match="p=3 has no effect"):
        ka.NearestNeighbors(p=3, **options).fit(X)


@pytest.mark.parametrize("graph", [ka.kneighbors_graph, ka.radius_neighbors_graph])
def test_options_beside_a_fitted_estimator(graph):
    model = ka.NearestNeighbors().fit(X)
    with pytest.raises(ValueError, match="fitted with 'minkowski'"):
        graph(model, 2, metric="cosine")
    with pytest.raises(ValueError, match="bogus"):
        graph(model, 2, bogus=1)
    assert (graph(model, 2, metric="minkowski", n_jobs=1) != graph(X, 2)).nnz == 0
    assert model.n_jobs is None


def test_partial_fit_refuses_another_metric():
    with pytest.raises(ValueError, match="call fit"):
        ka.NearestNeighbors().fit(X).set_params(metric="cosine").partial_fit(X)


@pytest.mark.parametrize("row", [(48.8, 2.35), (2.1, 0.6), (0.5, 139.7)])
def test_haversine_refuses_degrees_and_swapped_columns(on, row):
    for a, b in (([row], [[0.0, 0]]), ([[0.0, 0]], [row])):
        with pytest.raises(ValueError, match=r"degrees.*column order"):
            ka.kneighbors(on(a), on(b), 1, metric="haversine")
    poles = on(np.float32([[np.pi / 2, -np.pi], [-np.pi / 2, 2 * np.pi]]))
    assert on.host(ka.pairwise_distances(poles, metric="haversine"))[0, 1] == pytest.approx(np.pi)


@pytest.mark.parametrize(
    ("scale", "options"),
    [
        (0.01, {"p": 200}),
        (1e-110, {"p": 3}),
        (1e-170, {}),
        (1e-170, {"metric_params": {"w": [1, 0]}}),
        (1e-170, {"metric": "nan_euclidean"}),
        (1e-170, {"metric": "haversine"}),
        (1e-170, {"metric": "mahalanobis", "metric_params": {"VI": np.eye(2)}}),
    ],
    ids=str,
)
def test_terms_that_underflow(way, scale, options):
    references = np.column_stack([np.arange(3) * scale, np.zeros(3)])
    found = ka.kneighbors(
        way(references), way(references[2:]), 3, algorithm=way.algorithm, **options
    )
    distances, indices = way.found(found)
    assert indices.tolist() == [[2, 1, 0]]
    np.testing.assert_allclose(distances, [[0, scale, 2 * scale]], rtol=1e-12)


@pytest.mark.parametrize("metric", ["sqeuclidean", "inner_product"])
def test_distances_that_underflow_are_refused(on, metric):
    with pytest.raises(ValueError, match="rescale"):
        ka.kneighbors(on(X * 1e-170), on(X * 1e-170), 1, metric=metric)
    ordinary = np.array([[1, 1e-200, 0], [0, 0, 1], [0, 0, 0]])
    found = ka.pairwise_distances(on(ordinary), metric=metric)
    np.testing.assert_array_equal(on.host(found), oracle.distances(ordinary, ordinary, metric))


@pytest.mark.parametrize(
    "form", [lambda r: np.array(r, "u8"), list, pd.DataFrame, lambda r: np.array(r, object)]
)
def test_hamming_refuses_codes_that_float64_would_merge(form):
    with pytest.raises(ValueError, match=r"np.unique.*packed"):
        ka.pairwise_distances(form([[2**63, 1], [2**63 + 1, 1]]), metric="hamming")
    assert ka.pairwise_distances(form([[2**52, 1], [2**52 + 1, 1]]), metric="hamming")[0, 1] == 0.5


@pytest.mark.parametrize(
    "labels", [[2**63 + 1, 2**63 + 2, 5], [2**63 + 1, 2**63 + 2, -5], [2**53, 2**53 + 1, 1.0]]
)
def test_large_labels_stay_distinct(labels):
    rows = np.eye(3)
    assert ka.knn_classify(rows, labels, rows, 1).tolist() == labels
    assert ka.KNeighborsClassifier(1).fit(rows, labels).predict(rows).tolist() == labels


@pytest.mark.parametrize("first", [[2**62, 2**62 + 1], [-1, 2**62 + 1], [1, 2]])
@pytest.mark.parametrize("second", [[2**63 + 1, 2**63 + 2], [3, 4]])
def test_labels_of_both_signs_stay_distinct_under_partial_fit(first, second):
    rows = np.eye(4)
    model = ka.KNeighborsClassifier(1).fit(rows[:2], np.array(first))
    predicted = model.partial_fit(rows[2:], np.array(second, "u8")).predict(rows).tolist()
    assert (predicted, {type(label) for label in predicted}) == (first + second, {int})


@pytest.mark.parametrize("wrap", [pd.Series, pd.Categorical, np.array])
def test_text_labels_are_not_compared_with_numbers(wrap):
    text = wrap(Y.astype(str))
    for fitted, given in ((text, Y), (Y, text)):
        model = ka.KNeighborsClassifier().fit(X, fitted)
        for method in (model.score, model.partial_fit):
            with pytest.raises(ValueError, match="use one type"):
                method(X, given)


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
@pytest.mark.parametrize("rows", [200, 20])
def test_a_mapped_file_that_changes_is_noticed(tmp_path, rng, metric, rows):
    first, path = rng.random((200, 200)), tmp_path / "rows.npy"
    np.save(path, first)
    model = ka.KNeighborsClassifier(metric=metric).fit(np.load(path, mmap_mode="r"), Y)
    np.save(path, rng.random((rows, 200)))
    for call in (lambda: model.predict(first), model.kneighbors, lambda: pickle.dumps(model)):
        with pytest.raises(ValueError, match=r"rows\.npy has changed"):
            call()


@pytest.mark.skipif(os.name == "nt", reason="a mapped file cannot be removed here")
def test_a_mapped_file_may_be_deleted_or_replaced(tmp_path):
    np.save(path := tmp_path / "rows.npy", X)
    model = ka.NearestNeighbors().fit(np.load(path, mmap_mode="r"))
    path.unlink()
    oracle.assert_same(model.kneighbors(X), oracle.kneighbors(X, X, 5))
    np.save(path, X[:9] + 1)
    oracle.assert_same(model.kneighbors(X), oracle.kneighbors(X, X, 5))


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda X, y: ka.pairwise_distances(X, "cosine"), "metric='cosine'"),
        (lambda X, y: ka.kneighbors(X, X, 1, working_memory="1GB"), "MiB"),
        (lambda X, y: ka.kneighbors_graph(X, 5, misspelt=1), r"^kneighbors_graph.*'misspelt'"),
        (lambda X, y: ka.radius_neighbors_graph(X, 5, jobs=1), r"^radius_neighbors_graph.*n_jobs"),
        (lambda X, y: ka.kneighbors(X * np.nan, X, 1), "KNNImputer.*nan_euclidean"),
        (lambda X, y: ka.NearestNeighbors().fit(pd.DataFrame(X * np.nan)), "KNNImputer"),
        (lambda X, y: ka.KNeighborsRegressor().fit(X, y * np.nan), "^y .*; fill them or drop"),
        (lambda X, y: ka.KNNImputer(missing_values=0).fit(X * np.nan), "missing_values=np.nan"),
        (lambda X, y: ka.KNeighborsClassifierCV(refit=False).fit(X, y), "always fitted"),
        (lambda X, y: ka.KNeighborsClassifierCV(cv=KFold).fit(X, y), r"KFold\(\)"),
    ],
)
def test_a_newcomers_mistake_gets_its_remedy(rng, mistake, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        mistake(rng.random((60, 2)), np.arange(60) % 2)
