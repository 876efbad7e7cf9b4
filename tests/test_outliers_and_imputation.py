"""The outlier factor, the imputer and the radius transformer, against scikit-learn's."""

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
from scipy import sparse
from sklearn import impute, neighbors

import knn_array as ka

RNG = np.random.default_rng(0)
X, Q = RNG.standard_normal((300, 6)), 1.5 * RNG.standard_normal((40, 6))


@pytest.mark.parametrize(
    "options", [{}, {"contamination": 0.1, "metric": "manhattan", "n_neighbors": 4}]
)
def test_outlier_factors(on, options):
    ours, theirs = ka.LocalOutlierFactor(**options), neighbors.LocalOutlierFactor(**options)
    np.testing.assert_array_equal(on.host(ours.fit_predict(on(X))), theirs.fit_predict(X))
    np.testing.assert_allclose(ours.negative_outlier_factor_, theirs.negative_outlier_factor_)
    assert ours.offset_ == pytest.approx(theirs.offset_)
    assert not hasattr(ours, "predict")
    ours.set_params(novelty=True).fit(on(X))
    theirs.set_params(novelty=True).fit(X)
    for method in ("score_samples", "decision_function", "predict"):
        np.testing.assert_allclose(
            on.host(getattr(ours, method)(on(Q))), getattr(theirs, method)(Q)
        )


def test_outlier_factors_follow_the_rows_that_are_left():
    ours = ka.LocalOutlierFactor(novelty=True).fit(X).remove(range(10))
    theirs = neighbors.LocalOutlierFactor(novelty=True).fit(X[10:])
    np.testing.assert_allclose(ours.score_samples(Q), theirs.score_samples(Q))
    mask = np.arange(300) % 2 == 0
    expected = theirs.fit(X[10::2]).score_samples(Q)
    np.testing.assert_allclose(ours.score_samples(Q, where=mask), expected)
    assert ours.n_samples_fit_ == 290


def with_gaps(rows, share):
    return np.where(np.random.default_rng(1).random(rows.shape) < share, np.nan, rows)


@pytest.mark.parametrize("share", [0.1, [0.98, 0.9, 0, 0, 1, 0.2]], ids=["even", "uneven"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "distance", "add_indicator": True},
        {"keep_empty_features": True, "n_neighbors": 9},
    ],
)
def test_imputed_values(on, share, options):
    rows, queries = with_gaps(X, share), with_gaps(Q, 0.2)
    queries[0] = np.nan
    ours, theirs = ka.KNNImputer(**options).fit(on(rows)), impute.KNNImputer(**options).fit(rows)
    flagged = (it.indicator_ and it.indicator_.features_.tolist() for it in (ours, theirs))
    assert next(flagged) == next(flagged)
    for given in (rows, queries):
        np.testing.assert_allclose(
            on.host(ours.transform(on(given))), theirs.transform(given), atol=1e-9
        )
    names = ours.get_feature_names_out()
    assert len(names) == theirs.transform(queries).shape[1]
    assert ours.keep_empty_features or names.tolist() == theirs.get_feature_names_out().tolist()


def test_an_imputer_with_a_marker_a_frame_and_little_memory():
    frame = pd.DataFrame(np.nan_to_num(with_gaps(X, 0.2), nan=-9), columns=list("abcdef"))
    given = frame.copy()
    ours = ka.KNNImputer(missing_values=-9, working_memory=0.1).set_output(transform="pandas")
    theirs = impute.KNNImputer(missing_values=-9).set_output(transform="pandas")
    pd.testing.assert_frame_equal(ours.fit_transform(frame), theirs.fit_transform(given))
    pd.testing.assert_frame_equal(frame, given)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_the_radius_transformer(mode):
    ours, theirs = (m.RadiusNeighborsTransformer(mode=mode, radius=2.0) for m in (ka, neighbors))
    np.testing.assert_allclose(ours.fit_transform(X).toarray(), theirs.fit_transform(X).toarray())
    np.testing.assert_allclose(ours.transform(Q).toarray(), theirs.transform(Q).toarray())


def factors_by_definition(rows, queries, k):
    """The negated factors of the rows and the queries, with k-distinct distances for copies."""
    distances, indices = oracle.kneighbors(rows, None, k)
    distinct = np.unique(rows, axis=0)
    to_distinct = oracle.kneighbors(distinct, rows, min(k + 1, len(distinct)))[0][:, -1]
    kth = np.where(distances[:, -1] == 0, to_distinct, distances[:, -1])

    def densities(distances, indices):
        return 1 / (np.maximum(distances, kth[indices]).mean(axis=1) + 1e-10)

    known = densities(distances, indices)
    both = (distances, indices), oracle.kneighbors(rows, queries, k)
    return [-known[found[1]].mean(axis=1) / densities(*found) for found in both]


READINGS = np.r_[np.linspace(19, 21, 200), [20.0] * 30, [20.02, 900], [19.5] * 25][:, None]


@pytest.mark.parametrize("form", ["dense", "sparse", "precomputed", "dask", "removed"])
def test_copies_do_not_make_their_neighbours_outliers(on, form):
    rows, queries = READINGS, np.array([[20.0], [20.01], [25]])
    fitted, new = factors_by_definition(rows, queries, 20)
    model = ka.LocalOutlierFactor(novelty=True, device=None if form == "dask" else on.device)
    if form == "precomputed":
        model.set_params(metric="precomputed")
        rows, queries = oracle.distances(rows, rows), oracle.distances(queries, rows)
    elif form == "sparse":
        rows, queries = (sparse.csr_array(np.pad(a, [(0, 0), (0, 99)])) for a in (rows, queries))
    if form == "removed":
        model.fit(np.vstack([rows[:9] + 1, rows])).remove(range(9))
    else:
        model.fit(da.from_array(rows, 100) if form == "dask" else rows)
    np.testing.assert_allclose(model.negative_outlier_factor_, fitted)
    np.testing.assert_allclose(model.score_samples(queries), new)
    assert READINGS[fitted < -2].tolist() == [[900]]


def test_outlier_factors_of_a_few_distinct_rows():
    rows = np.repeat([[0.0], [1], [50]], [30, 30, 1], axis=0)
    ours = ka.LocalOutlierFactor(5).fit(rows).negative_outlier_factor_
    np.testing.assert_allclose(ours, factors_by_definition(rows, rows, 5)[0])
    assert ka.LocalOutlierFactor(5).fit_predict(rows[:30]).tolist() == [1] * 30


def test_a_graph_that_holds_only_copies_is_refused():
    graph = ka.KNeighborsTransformer(20).fit_transform(READINGS)
    with pytest.raises(ValueError, match=r"copies.*more neighbours"):
        ka.LocalOutlierFactor(metric="precomputed").fit(graph)


def test_a_mask_on_precomputed_distances_gets_a_remedy(rng):
    distances = ka.pairwise_distances(rng.random((30, 2)))
    model = ka.LocalOutlierFactor(3, novelty=True, metric="precomputed").fit(distances)
    with pytest.raises(TypeError, match="fit on the rows that pass"):
        model.score_samples(distances[:2], where=np.arange(30) > 4)
