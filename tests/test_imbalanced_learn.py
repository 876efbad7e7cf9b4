"""Each estimator is an instance of scikit-learn's, and imbalanced-learn's samplers take it."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn import impute, neighbors

import knn_array as ka

NAMESAKES = [name for name in ka.__all__ if name[0].isupper() and hasattr(neighbors, name)]


def test_each_estimator_is_an_instance_of_its_namesake_alone():
    assert len(NAMESAKES) == 8
    for name in NAMESAKES:
        model = getattr(ka, name)()
        assert [it for it in NAMESAKES if isinstance(model, getattr(neighbors, it))] == [name]
        assert issubclass(type(model), getattr(neighbors, name))
    assert isinstance(ka.KNNImputer(), impute.KNNImputer)


def test_scikit_learns_module_may_be_imported_later():
    script = """
import sys, knn_array as ka
class Mine(ka.KNeighborsClassifier): pass
model = Mine(1).fit([[0]], [1])
assert "sklearn.neighbors" not in sys.modules
from sklearn.neighbors import KNeighborsClassifier
assert isinstance(model, KNeighborsClassifier)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("sampler", "parameter", "estimator"),
    [
        ("under_sampling.CondensedNearestNeighbour", "n_neighbors", "KNeighborsClassifier"),
        ("under_sampling.OneSidedSelection", "n_neighbors", "KNeighborsClassifier"),
        ("under_sampling.NeighbourhoodCleaningRule", "n_neighbors", "NearestNeighbors"),
        ("under_sampling.EditedNearestNeighbours", "n_neighbors", "NearestNeighbors"),
        ("under_sampling.RepeatedEditedNearestNeighbours", "n_neighbors", "NearestNeighbors"),
        ("under_sampling.AllKNN", "n_neighbors", "NearestNeighbors"),
        ("under_sampling.NearMiss", "n_neighbors", "NearestNeighbors"),
        ("under_sampling.InstanceHardnessThreshold", "estimator", "KNeighborsClassifier"),
        ("over_sampling.SMOTE", "k_neighbors", "NearestNeighbors"),
        ("over_sampling.BorderlineSMOTE", "m_neighbors", "NearestNeighbors"),
        ("over_sampling.SVMSMOTE", "k_neighbors", "NearestNeighbors"),
        ("over_sampling.ADASYN", "n_neighbors", "NearestNeighbors"),
    ],
)
def test_a_sampler_gives_what_it_gives_with_scikit_learns(rng, sampler, parameter, estimator):
    module, name = sampler.split(".")
    kind = getattr(pytest.importorskip(f"imblearn.{module}"), name)
    y = rng.choice(3, 200, p=[0.6, 0.3, 0.1])
    X = rng.standard_normal((200, 3)) + y[:, None]
    seeded = {"random_state": 0} if "random_state" in kind().get_params() else {}
    ours, theirs = (
        kind(**{parameter: getattr(library, estimator)(n_neighbors=4)}, **seeded).fit_resample(X, y)
        for library in (ka, neighbors)
    )
    assert len(ours[1]) != len(y)
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(*pair)
