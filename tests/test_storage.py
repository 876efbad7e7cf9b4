"""Pickled models, and moving a fitted model."""

import pickle
from pathlib import Path

import joblib
import numpy as np
import oracle
import pytest
import scipy.sparse
from conftest import NO_GPU

import knn_array as ka

X = (np.arange(600).reshape(200, 3) * 7919 % 101).astype(np.float32)
Y, Q = np.array(["x", "y", "z"])[np.arange(200) % 7 % 3], X[:9] + 0.5


def test_a_pickle_is_about_the_size_of_the_data(way, rng):
    rows = rng.random((2000, 16), np.float32)
    model = ka.KNeighborsClassifier(algorithm=way.algorithm).fit(
        way(rows), way(np.arange(2000) % 3)
    )
    expected = model.predict_proba(rows[:9])
    stored = pickle.dumps(model)
    assert len(stored) < 1.05 * rows.nbytes
    assert b"cupy" not in stored
    assert b"array_api_strict" not in stored
    np.testing.assert_array_equal(pickle.loads(stored).predict_proba(rows[:9]), expected)


def test_joblib_can_map_the_stored_rows(tmp_path):
    model = ka.KNeighborsRegressor(metric="cosine").fit(X, X[:, 0]).partial_fit(Q, Q[:, 0])
    joblib.dump(model, tmp_path / "model")
    np.testing.assert_array_equal(
        joblib.load(tmp_path / "model", mmap_mode="r").predict(Q), model.predict(Q)
    )


def test_format_1_opens():
    """A classifier, a regressor and a CV classifier, fitted on X, with distance weights."""
    classifier, regressor, chosen = pickle.loads(
        (Path(__file__).parent / "format_1.pickle").read_bytes()
    )
    distances, indices = oracle.kneighbors(X, Q, 5)
    assert chosen.get_params()["refit"] is None
    assert regressor.row_numbers_.tolist() == list(range(200))
    for model in (classifier, chosen):
        np.testing.assert_array_equal(
            model.predict_proba(Q), oracle.proba(Y[indices], distances, "xyz", "distance")
        )
    np.testing.assert_allclose(
        regressor.predict(Q), np.average(X[indices, 0], axis=1, weights=1 / distances)
    )


def test_format_2_opens():
    """A classifier fitted on X, less its even rows, and an outlier factor and an imputer."""
    classifier, outliers, imputer = pickle.loads(
        (Path(__file__).parent / "format_2.pickle").read_bytes()
    )
    distances, indices = oracle.kneighbors(X[1::2], Q, 5)
    oracle.assert_same(classifier.kneighbors(Q), (distances, 2 * indices + 1))
    np.testing.assert_array_equal(classifier.predict(Q), oracle.vote(Y[1::2][indices], distances))
    assert classifier.partial_fit(Q[:1], Y[:1]).row_numbers_[-1] == 200
    expected = ka.LocalOutlierFactor(novelty=True).fit(X).decision_function(Q)
    np.testing.assert_array_equal(outliers.decision_function(Q), expected)
    gaps = np.where(np.eye(9, 3), np.nan, Q)
    np.testing.assert_array_equal(imputer.transform(gaps), ka.KNNImputer().fit(X).transform(gaps))


def test_format_3_opens():
    """A classifier with keys, an outlier label and a largest distance, less its even rows."""
    model = pickle.loads((Path(__file__).parent / "format_3.pickle").read_bytes())
    days = np.datetime64("2024-01-01") + np.arange(200)
    stored = model.fitted_keys()
    oracle.assert_same((stored["tenant"], stored["day"]), (Y[1::2], days[1::2]))
    assert set(model.predict(Q, where=ka.same("tenant", "y") & ka.later("day", days[9]))) == {"y"}
    assert model.predict(Q[:1] + 999).tolist() == ["none"]


def test_format_4_opens():
    """A classifier of a number, a text and a date under Gower, with sparse labels."""
    model = pickle.loads((Path(__file__).parent / "format_4.pickle").read_bytes())
    found = model.voters([[3, "b", np.datetime64("2024-01-03")]])
    oracle.assert_same(found[:2], ([[1, 0]], [[(0.25 + 0.5) / 3, (0.75 + 1 + 0.5) / 3]]))
    assert found.labels.toarray().tolist() == [[[0, 1, 1], [1, 0, 0]]]


@pytest.mark.parametrize("kind", [ka.KNeighborsClassifier, ka.KNeighborsClassifierCV])
def test_a_newer_format_is_refused(kind):
    state = kind().fit(X, Y).__getstate__() | {"format": 5}
    with pytest.raises(ValueError, match=r"format 5.*upgrade"):
        kind().__setstate__(state)


def test_a_gpu_model_loads_where_it_can():
    state = ka.KNeighborsClassifier().fit(X, Y).__getstate__() | {"device": "cuda:5"}
    state["attributes"]["device"] = "cuda:5"
    model = ka.KNeighborsClassifier.__new__(ka.KNeighborsClassifier)
    model.__setstate__(state)
    assert model._fitted.index.device.is_cuda == (not NO_GPU)
    np.testing.assert_array_equal(model.predict(Q), ka.knn_classify(X, Y, Q, 5))
    assert model.__getstate__()["device"] == "cuda:5"


def test_set_params_moves_a_fitted_model(away):
    model = ka.KNeighborsClassifier().fit(X, Y)
    expected = model.predict_proba(Q)
    for device in (away.device, "cpu"):
        model.set_params(device=device)
        assert model._fitted.index.device.is_host == (device == "cpu")
        np.testing.assert_array_equal(model.predict_proba(Q), expected)
    with pytest.raises(RuntimeError, match=r"cuda"):
        model.set_params(device="cuda:99")
    assert model.device == "cpu"


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_tanimoto_model_of_negative_values_opens_as_the_jaccard_model_that_it_was(form):
    rows = np.pad(X % 3 - 1, [(0, 0), (0, 99)])
    state = (jaccard := ka.NearestNeighbors(metric="jaccard").fit(form(rows))).__getstate__()
    state["metric"] = "tanimoto", 2, None
    state["attributes"] |= {"metric": "tanimoto", "effective_metric_": "tanimoto"}
    model = ka.NearestNeighbors.__new__(ka.NearestNeighbors)
    model.__setstate__(state)
    assert model.metric == "jaccard"
    oracle.assert_same(model.kneighbors(rows[:9]), jaccard.kneighbors(rows[:9]))
