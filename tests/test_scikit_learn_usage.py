"""Work that scikit-learn's users expect to go through."""

import pickle

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pytest
from processes import python
from scipy.spatial.distance import cdist
from sklearn import datasets, ensemble, metrics, model_selection, neighbors

import knn_array as ka

RNG = np.random.default_rng(0)
X, Q, Y = RNG.standard_normal((300, 4)), RNG.standard_normal((30, 4)), RNG.integers(0, 3, 300)


def test_bagging():
    rows, labels = datasets.load_iris(return_X_y=True)
    voter = ensemble.BaggingClassifier(ka.KNeighborsClassifier(), random_state=0)
    mean = ensemble.BaggingRegressor(ka.KNeighborsRegressor(), random_state=0)
    assert voter.fit(rows, labels).score(rows, labels) > 0.95
    assert mean.fit(rows, labels).score(rows, labels) > 0.95


@pytest.mark.parametrize("kept", [0.5, 0.01])
@pytest.mark.parametrize("form", ["whole", "parts", "shards", "precomputed", "class_weight"])
def test_a_row_of_weight_0_takes_no_place(on, form, kept):
    voters = np.arange(300) % int(1 / kept) == 0
    weights, labels = voters * 2.0, np.where(voters, Y, 3)
    model = ka.KNeighborsClassifier(
        weights="distance", device=None if form == "shards" else on.device
    )
    rows, queries = (cdist(X, X), cdist(Q, X)) if form == "precomputed" else (X, Q)
    if form == "parts":
        model.fit(X[:290], labels[:290], weights[:290]).partial_fit(
            X[290:], labels[290:], None, weights[290:]
        )
    elif form == "class_weight":
        model.set_params(class_weight={3: 0}).fit(X, labels)
    else:
        model.set_params(metric="precomputed" if form == "precomputed" else "euclidean")
        model.fit(da.from_array(X, (70, 4)) if form == "shards" else rows, labels, weights)
    matrix = oracle.distances(np.vstack([Q, X]), X)
    np.fill_diagonal(matrix[30:], np.inf)
    distances, ids = oracle.ranked(matrix[:, voters], 5)
    expected = oracle.proba(labels[voters][ids], distances, model.classes_, "distance")
    found = np.vstack([model.predict_proba(queries), np.asarray(model.predict_proba(None))])
    np.testing.assert_allclose(found, expected, atol=1e-15)


def test_infinite_weights_share_the_vote(on):
    model = ka.KNeighborsRegressor(3, weights=lambda d: 1 / d**2, device=on.device)
    with np.errstate(all="ignore"):
        predicted = model.fit([[0], [0], [1], [5]], [2, 4, 9, 7], [1, 3, 1, 1]).predict(
            [[0], [1], [1e-150]]
        )
    np.testing.assert_allclose(predicted, [3.5, 9, 3.5])


@pytest.mark.parametrize("weights", ["distance", "softmax"])
def test_a_query_with_no_features_votes_equally(on, weights):
    model = ka.KNeighborsRegressor(2, weights=weights, metric="nan_euclidean", device=on.device)
    predicted = model.fit([[0], [1e3]], [2, 4]).predict([[np.nan], [0]])
    assert predicted.tolist() == [3, 2]


def test_an_error_names_its_query():
    queries = np.zeros((900, 4))
    queries[777] = 50
    model = ka.RadiusNeighborsClassifier(2, working_memory=0.2).fit(X, Y)
    with pytest.raises(ValueError, match="query 777"):
        model.predict(queries)


def test_mahalanobis_with_a_pseudo_inverse():
    rows = datasets.load_digits().data
    inverse, some = np.linalg.pinv(np.cov(rows.T)), rows[::30]
    for params in (
        {"VI": inverse},
        ka.NearestNeighbors(metric="mahalanobis").fit(rows).effective_metric_params_,
    ):
        found = ka.pairwise_distances(some, metric="mahalanobis", metric_params=params)
        np.testing.assert_allclose(found, cdist(some, some, "mahalanobis", VI=inverse), atol=1e-7)
    with pytest.raises(ValueError, match="positive definite"):
        ka.pairwise_distances(X, metric="mahalanobis", metric_params={"VI": np.diag([1, 1, 1, -1])})


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_scales_are_learnt_at_fit(on, metric):
    scaled = X @ np.triu(np.ones((4, 4))) * [1, 1e6, 1e-6, 1] + [0, 1e9, 0, 0]
    rows = np.column_stack([scaled, np.full(300, 0.1)])
    queries = rows[:9] * [1, 1, 1.5, 1, 7]
    model = ka.NearestNeighbors(300, metric=metric).fit(on(rows))
    params = (
        {"V": scaled.var(axis=0, ddof=1)}
        if metric == "seuclidean"
        else {"VI": np.linalg.inv(np.cov(scaled.T))}
    )
    first = model.kneighbors(queries)
    np.testing.assert_allclose(
        first[0], np.sort(cdist(queries[:, :4], scaled, metric, **params)), rtol=1e-6
    )
    oracle.assert_same(ka.NearestNeighbors(300, metric=metric).fit(rows).kneighbors(queries), first)
    model.partial_fit(rows[:5] * 1e3)
    oracle.assert_same(pickle.loads(pickle.dumps(model)).kneighbors(queries), first)


def test_learnt_scales_are_learnt_again_in_each_fold():
    chosen = ka.KNeighborsClassifierCV(
        [3], metric="seuclidean", cv=model_selection.LeaveOneOut()
    ).fit(X[:30], Y[:30])
    scores = model_selection.cross_val_score(
        chosen.best_estimator_, X[:30], Y[:30], cv=model_selection.LeaveOneOut()
    )
    assert chosen.best_score_ == scores.mean()


@pytest.mark.parametrize("form", ["whole", "batches", "shards", "precomputed"])
def test_a_radius_for_each_query(on, form):
    radii = np.linspace(0, 2, 30)
    options = {"batches": {"working_memory": 0.1}, "precomputed": {"metric": "precomputed"}}.get(
        form, {}
    )
    rows = {"shards": da.from_array(X, (70, 4)), "precomputed": cdist(X, X)}.get(form, on(X))
    found = (
        ka.NearestNeighbors(**options)
        .fit(rows)
        .radius_neighbors(cdist(Q, X) if form == "precomputed" else Q, on(radii))
    )
    oracle.assert_same(
        found.indices, (oracle.within(X, [q], r)[1][0] for q, r in zip(Q, radii, strict=True))
    )


def test_a_fitted_estimator_stands_for_its_rows():
    model = ka.KNeighborsClassifier().fit(ka.NearestNeighbors().fit(X), Y)
    np.testing.assert_array_equal(model.predict(Q), ka.knn_classify(X, Y, Q, 5))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("bad", [["x", "y"], [1.0, None], [1.0, np.inf]])
def test_an_error_names_its_column(frame, bad):
    good, table = frame({"age": [1, 2], "city": [3, 4]}), frame({"age": [1, 2], "city": bad})
    model = ka.NearestNeighbors(1)
    for call in (
        lambda: model.fit(table),
        lambda: model.fit(good).kneighbors(table),
        lambda: ka.kneighbors(good, table, 1),
    ):
        with pytest.raises(ValueError, match="'city'"):
            call()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("rows that it was built on", lambda: ka.NearestNeighbors().fit(neighbors.KDTree(X))),
        (
            "rows that it was built on",
            lambda: ka.kneighbors(neighbors.NearestNeighbors().fit(X), Q, 1),
        ),
        (
            "get_metric",
            lambda: ka.NearestNeighbors(metric=metrics.DistanceMetric.get_metric("l1")).fit(X),
        ),
        ("X is None", lambda: ka.NearestNeighbors().fit(X).partial_fit(None)),
        (
            "30 rows, but 2 in radius",
            lambda: ka.NearestNeighbors().fit(X).radius_neighbors(Q, [1, 2]),
        ),
        ("out of range", lambda: ka.NearestNeighbors().fit(X).radius_neighbors(Q[:2], [1, np.nan])),
    ],
)
def test_clear_errors(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_odd_but_valid_calls():
    assert "no queries" in ka.NearestNeighbors().fit(X).explain([])
    plain, weighted = (
        ka.KNeighborsClassifierCV([1, 5]).fit(X, Y, sample_weight=w) for w in (None, 2)
    )
    assert weighted.best_score_ == plain.best_score_


def test_sharded_jax_arrays():
    pytest.importorskip("jax")
    code = """import jax, numpy as np, knn_array as ka
mesh = jax.sharding.Mesh(np.array(jax.devices()), ["rows"])
X = jax.device_put(np.eye(4), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
found = ka.kneighbors(X, X, 1).indices
print(len(X.devices()), isinstance(found, jax.Array), *np.ravel(found))"""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    assert python(code, **flags).communicate()[0].strip() == "2 True 0 1 2 3"
