"""With scikit-learn's metadata routing on, arguments reach the estimators without a request."""

import numpy as np
import pytest
import sklearn
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import knn_array as ka

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.random((90, 3)), RNG.integers(0, 3, 90), RNG.random(90)
GROUPS = np.arange(90) % 6


@pytest.fixture(autouse=True)
def _routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def piped(model):
    return make_pipeline(FunctionTransformer(), model)


@pytest.mark.parametrize(
    "kind",
    [
        ka.KNeighborsClassifier,
        ka.KNeighborsRegressor,
        ka.RadiusNeighborsClassifier,
        ka.RadiusNeighborsRegressor,
        ka.KNeighborsClassifierCV,
        ka.KNeighborsRegressorCV,
    ],
)
def test_weights_and_filters_pass_through_a_pipeline(kind):
    routed = piped(kind(3)).fit(X, Y, sample_weight=WEIGHTS)
    plain = kind(3).fit(X, Y, sample_weight=WEIGHTS)
    where = ka.different(GROUPS, GROUPS)
    np.testing.assert_array_equal(routed.predict(X, where=where), plain.predict(X, where=where))
    assert routed.score(X, Y, sample_weight=WEIGHTS) == plain.score(X, Y, WEIGHTS)


def test_weights_pass_through_a_grid_search():
    search = GridSearchCV(ka.KNeighborsClassifier(), {"n_neighbors": [1, 4]})
    scores = search.fit(X, Y, sample_weight=WEIGHTS).cv_results_["mean_test_score"]
    ours = ka.KNeighborsClassifierCV([1, 4]).fit(X, Y, sample_weight=WEIGHTS)
    np.testing.assert_allclose(scores, ours.cv_results_["mean_test_score"])


def test_groups_reach_a_cv_estimator():
    def make():
        return ka.KNeighborsClassifierCV([1, 4], cv=GroupKFold(3))

    routed = piped(make()).fit(X, Y, groups=GROUPS)[-1]
    assert routed.best_score_ == make().fit(X, Y, GROUPS).best_score_


def test_the_users_own_requests_prevail():
    refusing = ka.KNeighborsRegressor().set_fit_request(sample_weight=False)
    with pytest.raises(TypeError, match="not routed"):
        piped(refusing).fit(X, Y, sample_weight=WEIGHTS)
    with sklearn.config_context(enable_metadata_auto_requests=False):
        with pytest.raises(UnsetMetadataPassedError):
            piped(ka.KNeighborsRegressor()).fit(X, Y, sample_weight=WEIGHTS)
        model = ka.KNeighborsClassifierCV([1], preprocessor=FunctionTransformer()).fit(X, Y)
        assert model.score(X, Y, WEIGHTS, where=ka.same(Y, Y)) == 1
