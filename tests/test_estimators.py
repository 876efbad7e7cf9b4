"""The estimators against scikit-learn's, on data without ties, and what they add to them."""

import numpy as np
import oracle
import pytest
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.manifold import Isomap
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import knn_array as ka

RNG = np.random.default_rng(0)
X, Q = RNG.standard_normal((300, 4)), RNG.standard_normal((40, 4)) / 2
LABELS, NUMBERS = RNG.integers(0, 3, (300, 2)), RNG.standard_normal((300, 2))


def ruled_out(estimator):
    """docs/migrating.md lists these too."""
    if isinstance(estimator, ka.RadiusNeighborsRegressor | ka.KNeighborsRegressorCV):
        return {}
    checks = {
        f"check_sample_weight_equivalence_on_{form}_data": "a weight does not repeat a row"
        for form in ("dense", "sparse")
    }
    if isinstance(estimator, ka.RadiusNeighborsClassifier):
        checks["check_class_weight_classifiers"] = (
            "the default radius leaves queries with no neighbour"
        )
    if isinstance(estimator, ka.KNeighborsClassifierCV):
        return {"check_class_weight_classifiers": "the chosen k is too small for weights to matter"}
    return checks


ESTIMATORS = [getattr(ka, name)() for name in ka.__all__ if isinstance(getattr(ka, name), type)]
ESTIMATORS = [
    e.set_params(n_neighbors=[1, 3]) if "CV" in type(e).__name__ else e for e in ESTIMATORS
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=ruled_out)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def _falling(distances):
    return 1 / (1 + distances)


@pytest.mark.parametrize("outputs", [0, slice(None)], ids=["one output", "two outputs"])
@pytest.mark.parametrize("weights", ["uniform", "distance", _falling])
@pytest.mark.parametrize("kind", ["KNeighbors", "RadiusNeighbors"])
def test_predictions_are_scikit_learns(way, kind, weights, outputs):
    size = 7 if kind == "KNeighbors" else 1.6
    for task, y in (("Classifier", LABELS[:, outputs]), ("Regressor", NUMBERS[:, outputs])):
        ours = getattr(ka, kind + task)(size, weights=weights, algorithm=way.algorithm).fit(
            way(X), way(y)
        )
        theirs = getattr(neighbors, kind + task)(size, weights=weights).fit(X, y)
        np.testing.assert_allclose(way.host(ours.predict(way(Q))), theirs.predict(Q), atol=1e-12)
        assert ours.score(Q, y[:40]) == pytest.approx(
            theirs.score(Q, y[:40])
            if y.ndim == 1 or task == "Regressor"
            else (theirs.predict(Q) == y[:40]).all(1).mean()
        )
        if task == "Classifier":
            np.testing.assert_allclose(ours.predict_proba(Q), theirs.predict_proba(Q), atol=1e-12)
        for name in (
            "n_features_in_",
            "n_samples_fit_",
            "effective_metric_",
            "effective_metric_params_",
        ):
            assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.filterwarnings("ignore:Outlier label")
@pytest.mark.parametrize("label", ["most_frequent", 1, -1])
def test_outlier_labels(on, label):
    ours = ka.RadiusNeighborsClassifier(0.5, outlier_label=label).fit(on(X), on(LABELS[:, 0]))
    theirs = neighbors.RadiusNeighborsClassifier(0.5, outlier_label=label).fit(X, LABELS[:, 0])
    np.testing.assert_array_equal(on.host(ours.predict(on(Q))), theirs.predict(Q))
    np.testing.assert_allclose(on.host(ours.predict_proba(on(Q))), theirs.predict_proba(Q))


def test_a_query_with_no_neighbour():
    with pytest.raises(ValueError, match="raise radius, or set outlier_label"):
        ka.RadiusNeighborsClassifier(0.01).fit(X, LABELS).predict(Q)
    model = ka.RadiusNeighborsClassifier(0.5, outlier_label="unknown").fit([[0]], ["a"])
    assert model.predict([[0], [9]]).tolist() == ["a", "unknown"]
    with pytest.warns(UserWarning, match="no neighbors"):
        predicted = (
            ka.RadiusNeighborsRegressor(weights="distance").fit([[0]], [3]).predict([[0], [9]])
        )
    np.testing.assert_array_equal(predicted, [3, np.nan])


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("include_self", [False, True, "auto"])
def test_graphs_are_scikit_learns(on, mode, include_self):
    for name, size in (("kneighbors_graph", 3), ("radius_neighbors_graph", 0.8)):
        ours = getattr(ka, name)(on(X), size, mode=mode, include_self=include_self)
        theirs = getattr(neighbors, name)(X, size, mode=mode, include_self=include_self)
        assert (type(ours), ours.nnz) == (type(theirs), theirs.nnz)
        np.testing.assert_allclose(ours.toarray(), theirs.toarray())


@pytest.mark.filterwarnings("error")
def test_the_transformer_feeds_scikit_learn(on):
    def piped(k, last):
        return make_pipeline(ka.KNeighborsTransformer(n_neighbors=k, device=on.device), last)

    model = piped(5, neighbors.KNeighborsClassifier(metric="precomputed")).fit(X, LABELS[:, 0])
    np.testing.assert_array_equal(model.predict(Q), ka.knn_classify(X, LABELS[:, 0], Q, 5))
    embedded = piped(8, Isomap(n_neighbors=8, metric="precomputed")).fit_transform(X)
    np.testing.assert_allclose(
        abs(embedded), abs(Isomap(n_neighbors=8).fit_transform(X)), atol=1e-6
    )
    clusters = piped(60, DBSCAN(0.7, metric="precomputed")).fit_predict(X)
    np.testing.assert_array_equal(clusters, DBSCAN(0.7).fit_predict(X))


def test_pipeline_and_grid_search(on):
    def scores(model):
        search = GridSearchCV(
            make_pipeline(StandardScaler(), model), {"kneighborsclassifier__n_neighbors": [1, 4]}
        )
        return search.fit(X, LABELS[:, 0]).cv_results_["mean_test_score"]

    np.testing.assert_array_equal(
        scores(ka.KNeighborsClassifier(device=on.device)), scores(neighbors.KNeighborsClassifier())
    )


def test_sample_and_class_weights_scale_votes(on):
    rows, labels, query = on([[0.0], [1], [2], [9]]), ["a", "a", "b", "a"], [[0.0]]

    def shares(sample_weight=None, **options):
        return (
            ka.KNeighborsClassifier(3, **options)
            .fit(rows, labels, sample_weight)
            .predict_proba(query)[0]
            .tolist()
        )

    assert shares([1, 1, 6, 1]) == [0.25, 0.75]
    assert shares(class_weight={"b": 6}) == [0.25, 0.75]
    assert shares([1, 1, 2, 1], class_weight={"b": 3}) == [0.25, 0.75]
    assert shares(class_weight="balanced") == pytest.approx([0.4, 0.6])
    assert shares([0, 1, 4, 9], weights="distance") == [0.5, 0.5]  # the exact match has no place
    assert ka.KNeighborsRegressor(2).fit(rows, [0, 4, 9, 9], [1, 3, 1, 1]).predict(query) == 3


@pytest.mark.parametrize("classes", [2, 200])
def test_a_tie_can_go_to_the_nearest(on, classes):
    labels = on(
        np.vstack([[9, 1, 1, 9, 0], [0, 9, 1, 1, 9], np.arange(classes)[:, None].repeat(5, 1)])
    )
    assert on.host(ka.vote(labels, tie_break="nearest"))[:2].tolist() == [9, 9]
    assert on.host(ka.vote(labels))[:2].tolist() == [1, 1]
    model = ka.KNeighborsClassifier(2, tie_break="nearest").fit(on([[0], [1]]), ["a", "b"])
    assert model.predict([[0.4], [0.6]]).tolist() == ["a", "b"]


def test_softmax_over_inner_products(way):
    model = ka.KNeighborsClassifier(
        9, metric="inner_product", weights="softmax", temperature=0.5, algorithm=way.algorithm
    )
    negated, indices = oracle.kneighbors(X, Q, 9, "inner_product")
    weights = np.exp(-negated / 0.5)
    expected = (weights * (LABELS[indices, 0] == 2)).sum(axis=1) / weights.sum(axis=1)
    np.testing.assert_allclose(model.fit(way(X), LABELS[:, 0]).predict_proba(Q)[:, 2], expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_partial_fit_equals_one_fit(way, rng, metric):
    rows, labels = rng.integers(0, 3, (260, 4)), np.array([f"c{9 - i // 30}" for i in range(260)])
    weights = np.where(np.arange(260) < 200, 1, 2.5)
    options = {"metric": metric, "class_weight": "balanced", "algorithm": way.algorithm}
    whole, grown = (
        ka.KNeighborsClassifier(**options).fit(way(rows), labels, weights),
        ka.KNeighborsClassifier(**options),
    )
    for part in np.split(np.arange(260), [2, 3, 200, 240, 258]):
        given = None if part[0] < 200 else weights[part]
        grown.partial_fit(
            way(rows[part].astype("f4" if part[0] % 2 else "i8")), labels[part], sample_weight=given
        )
    oracle.assert_same(way.found(grown.kneighbors()), oracle.kneighbors(rows, None, 5, metric))
    oracle.assert_same(
        [grown.classes_, grown.predict_proba(rows)], [whole.classes_, whole.predict_proba(rows)]
    )


def test_partial_fit_leaves_the_fitted_rows_where_they_are(monkeypatch):
    monkeypatch.setattr("knn_array.search.segments.JOINED_VALUES", 0)
    model = ka.KNeighborsRegressor().fit(X, NUMBERS)
    first = model._fitted.index.segments[0]
    for row in range(40):
        model.partial_fit(Q[row : row + 1], NUMBERS[row : row + 1])
    assert model._fitted.index.segments[0] is first
    assert len(model._fitted.index.segments) <= 6
    whole = ka.KNeighborsRegressor().fit(np.vstack([X, Q]), np.vstack([NUMBERS, NUMBERS[:40]]))
    np.testing.assert_array_equal(model.predict(Q), whole.predict(Q))


def test_partial_fit_refuses_labels_of_another_type():
    model = ka.KNeighborsClassifier().fit(X, LABELS[:, 0])
    with pytest.raises(ValueError, match="use one type"):
        model.partial_fit(Q[:1], ["a"])
    assert model.n_samples_fit_ == 300


def test_partial_fit_takes_classes_ahead_of_their_rows(on):
    model = ka.KNeighborsClassifier(1, class_weight="balanced")
    model.partial_fit(on([[0], [1]]), [5, 2], classes=[9, 2, 5, 1])
    assert model.classes_.tolist() == [1, 2, 5, 9]
    assert model.partial_fit([[7]], [9]).predict_proba([[0], [7]]).tolist() == [
        [0, 0, 1, 0],
        [0, 0, 0, 1],
    ]
