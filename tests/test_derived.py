"""The outlier factor, the imputer and the radius transformer, against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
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
