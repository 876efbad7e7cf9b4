"""The CV estimators against GridSearchCV."""

import pickle
import re

import numpy as np
import oracle
import pandas as pd
import pytest
from sklearn import neighbors
from sklearn.datasets import make_classification
from sklearn.metrics import (
    brier_score_loss,
    get_scorer_names,
    log_loss,
    make_scorer,
    pairwise_distances,
)
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    LeaveOneOut,
    ShuffleSplit,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knn_array as ka
from knn_array.models import model as models

X, Y = make_classification(120, 6, n_informative=3, n_classes=3, flip_y=0.2, random_state=0)
GRID = {"n_neighbors": [1, 4, 9], "weights": ["uniform", "distance"]}


def assert_same_results(ours, theirs):
    for key, value in theirs.cv_results_.items():
        assert key.replace("kneighborsclassifier__", "") in ours.cv_results_
        if key.endswith("test_score") and not key.startswith("rank"):
            np.testing.assert_allclose(ours.cv_results_[key], value, atol=1e-12)
    assert ours.best_score_ == pytest.approx(theirs.best_score_)


def _own_scorer(model, X, y):
    return model.predict_proba(X)[:, 0].mean() + model.predict_proba(np.asarray(X) + 1)[:, 1].mean()


@pytest.mark.parametrize("scoring", [None, "f1_macro", "neg_log_loss", _own_scorer])
@pytest.mark.parametrize("cv", [3, GroupKFold(3), ShuffleSplit(2, random_state=0)], ids=str)
def test_classifier_scores(on, cv, scoring):
    groups = np.arange(120) % 7 if isinstance(cv, GroupKFold) else None
    ours = ka.KNeighborsClassifierCV(**GRID, cv=cv, scoring=scoring).fit(
        on(X), on(Y), groups=groups
    )
    theirs = GridSearchCV(neighbors.KNeighborsClassifier(), GRID, cv=cv, scoring=scoring).fit(
        X, Y, groups=groups
    )
    assert_same_results(ours, theirs)
    assert ours.best_params_ == theirs.best_params_
    np.testing.assert_array_equal(on.host(ours.predict(on(X + 0.1))), theirs.predict(X + 0.1))


@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
def test_regressor_scores(on, scoring):
    ours = ka.KNeighborsRegressorCV(**GRID, scoring=scoring).fit(on(X[:, 2:]), on(X[:, :2]))
    assert_same_results(
        ours,
        GridSearchCV(neighbors.KNeighborsRegressor(), GRID, scoring=scoring).fit(
            X[:, 2:], X[:, :2]
        ),
    )


@pytest.mark.parametrize(
    ("task", "scoring"),
    [
        ("Classifier", "accuracy"),
        ("Regressor", "neg_mean_squared_error"),
        ("Regressor", "neg_max_error"),
    ],
)
def test_leave_one_out_is_one_search(on, monkeypatch, task, scoring):
    searches, run = [], models.search_in_batches
    monkeypatch.setattr(
        models, "search_in_batches", lambda *arguments: searches.append(run(*arguments))
    )
    options = {"cv": LeaveOneOut(), "scoring": scoring}
    ours = getattr(ka, f"KNeighbors{task}CV")(**GRID, **options).fit(on(X[:20]), on(Y[:20]))
    assert len(searches) == 1
    assert_same_results(
        ours,
        GridSearchCV(getattr(neighbors, f"KNeighbors{task}")(), GRID, **options).fit(
            X[:20], Y[:20]
        ),
    )


def test_the_preprocessor_is_fitted_inside_each_fold():
    frame, labels = (
        pd.DataFrame(X * [1, 10, 100, 1, 1, 1], columns=list("abcdef")),
        pd.Series(Y).map("xyz".__getitem__),
    )
    ours = ka.KNeighborsClassifierCV(**GRID, preprocessor=StandardScaler()).fit(frame, labels)
    grid = {f"kneighborsclassifier__{name}": values for name, values in GRID.items()}
    theirs = GridSearchCV(
        make_pipeline(StandardScaler(), neighbors.KNeighborsClassifier()), grid
    ).fit(frame, labels)
    assert_same_results(ours, theirs)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(ours)).predict(frame), theirs.predict(frame)
    )


def test_precomputed_distances_are_split_on_both_axes():
    ours = ka.KNeighborsClassifierCV(**GRID, metric="precomputed").fit(pairwise_distances(X), Y)
    assert_same_results(ours, ka.KNeighborsClassifierCV(**GRID).fit(X, Y))


def test_ties_go_to_the_smallest_k():
    model = ka.KNeighborsClassifierCV([5, 2, 3]).fit(X + 100 * Y[:, None], Y)
    assert (model.best_params_["n_neighbors"], model.best_score_) == (2, 1)


def test_one_standard_error_picks_the_smoothest():
    model = ka.KNeighborsClassifierCV(one_standard_error=True).fit(X, Y)
    scores = np.array([model.cv_results_[f"split{i}_test_score"] for i in range(5)])
    means, best = scores.mean(axis=0), scores.mean(axis=0).argmax()
    close = np.flatnonzero(means >= means[best] - scores[:, best].std(ddof=1) / 5**0.5)
    assert model.best_params_["n_neighbors"] == close[-1] + 1 > best + 1


def test_a_k_too_large_for_a_fold():
    with pytest.raises(ValueError, match="97 exceeds the 96 rows of the smallest training fold"):
        ka.KNeighborsClassifierCV([1, 97]).fit(X, Y)
    assert len(ka.KNeighborsRegressorCV().fit(X[:20], X[:20, 0]).cv_results_["params"]) == 16


def _grouped():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((120, 4))
    return (
        rows,
        (rows[:, 0] + rng.standard_normal(120) > 0) * 1 + (rows[:, 1] > 0),
        rng.integers(0, 9, 120),
    )


@pytest.mark.parametrize("cv", [3, LeaveOneGroupOut()], ids=["folds", "groups"])
@pytest.mark.parametrize(
    ("kind", "scoring"),
    [("Classifier", ["accuracy", "f1_macro"]), ("Regressor", ["neg_mean_absolute_error", "r2"])],
)
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_metrics_temperatures_and_scorers_match_a_grid_search(kind, scoring, cv):
    (rows, y, groups), grid = (
        _grouped(),
        {"n_neighbors": [2, 7], "p": [1, 2], "temperature": [0.1, 3.0]},
    )
    shared = {"scoring": scoring, "refit": scoring[1], "cv": cv}
    ours = getattr(ka, f"KNeighbors{kind}CV")(weights="softmax", **shared, **grid).fit(
        rows, y, groups
    )
    plain = getattr(ka, f"KNeighbors{kind}")(weights="softmax")
    theirs = GridSearchCV(plain, grid, **shared).fit(rows, y, groups=groups)
    order = [
        ours.cv_results_["params"].index({**p, "weights": "softmax"})
        for p in theirs.cv_results_["params"]
    ]
    for name in (f"{part}_test_{score}" for part in ("mean", "split1") for score in scoring):
        np.testing.assert_allclose(ours.cv_results_[name][order], theirs.cv_results_[name])
    assert ours.best_params_ == theirs.best_params_ | {"weights": "softmax"}
    np.testing.assert_array_equal(ours.predict(rows + 0.3), theirs.predict(rows + 0.3))


def test_top_accuracy_counts_only_labels_with_a_vote():
    rows, y, _ = _grouped()
    scoring = ["top_1_accuracy", "top_5_accuracy", "accuracy"]
    results = (
        ka.KNeighborsClassifierCV([4], scoring=scoring, cv=LeaveOneOut()).fit(rows, y).cv_results_
    )
    assert results["mean_test_top_1_accuracy"] == results["mean_test_accuracy"]
    voted = (y[oracle.kneighbors(rows, None, 4)[1]] == y[:, None]).any(axis=1)
    assert results["mean_test_top_5_accuracy"] == pytest.approx([voted.mean()])


def test_fitted_rows_are_predicted_behind_a_preprocessor():
    model = ka.KNeighborsClassifierCV([3], preprocessor=StandardScaler()).fit(X, Y)
    distances, indices = oracle.kneighbors(StandardScaler().fit_transform(X), None, 3)
    np.testing.assert_array_equal(model.predict(None), oracle.vote(Y[indices], distances))


@pytest.mark.parametrize("scoring", get_scorer_names())
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_scorer_with_weights(scoring):
    is_regression = re.search("error|r2|variance|deviance", scoring)
    task, y = ("Regressor", Y + 1.0) if is_regression else ("Classifier", Y % 2)
    if scoring.endswith("_samples"):
        y = np.column_stack([Y % 2, Y > 0])
    options, weights = {"cv": 2, "scoring": scoring}, np.linspace(1, 2, 120)
    ours = getattr(ka, f"KNeighbors{task}CV")(9, **options).fit(X, y, sample_weight=weights)
    theirs = GridSearchCV(getattr(ka, f"KNeighbors{task}")(9), {}, **options)
    assert ours.best_score_ == pytest.approx(theirs.fit(X, y, sample_weight=weights).best_score_)


def test_a_scorer_that_ignores_the_weights_says_so():
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        ka.KNeighborsRegressorCV(3, scoring="neg_max_error").fit(X, Y, sample_weight=Y + 1)


@pytest.mark.parametrize("cv", [KFold(3), LeaveOneGroupOut()], ids=["folds", "groups"])
@pytest.mark.parametrize(
    ("scoring", "loss"),
    [
        ("neg_log_loss", log_loss),
        ("neg_brier_score", brier_score_loss),
        (make_scorer(log_loss, response_method="predict_proba", greater_is_better=False), log_loss),
    ],
    ids=["log loss", "Brier", "made"],
)
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_probabilities_are_scored_over_all_the_classes(cv, scoring, loss):
    labels, groups, classes = (
        np.where(np.arange(120) < 2, -1, Y),
        np.arange(120) // 40,
        range(-1, 3),
    )
    model = ka.KNeighborsClassifierCV(9, cv=cv, scoring=scoring, class_weight={-1: 1})
    model.fit(X, labels, groups)
    for fold, held in enumerate(groups == np.arange(3)[:, None]):
        distances, indices = oracle.kneighbors(X[~held], X[held], 9)
        shares = oracle.proba(labels[~held][indices], distances, classes)
        expected = -loss(labels[held], shares, labels=classes)
        assert model.cv_results_[f"split{fold}_test_score"] == pytest.approx([expected])
    expected = -loss(labels[5:], model.predict_proba(X[5:]), labels=classes)
    assert model.score(X[5:], labels[5:]) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool"])
@pytest.mark.parametrize("scoring", ["neg_mean_absolute_error", "neg_mean_squared_error"])
def test_errors_between_small_integer_labels_do_not_wrap(rng, dtype, scoring):
    rows, labels = rng.random((30, 2)), (100 * rng.integers(0, 2, 30)).astype(dtype)
    narrow, wide = (
        ka.KNeighborsClassifierCV([1, 3], cv=LeaveOneOut(), scoring=scoring).fit(rows, y)
        for y in (labels, labels.astype(np.int64))
    )
    np.testing.assert_array_equal(*(it.cv_results_["mean_test_score"] for it in (narrow, wide)))


def test_precomputed_distances_as_a_list():
    distances = ka.pairwise_distances(X[:40])
    listed, array = (
        ka.KNeighborsRegressorCV([1, 3], metric="precomputed").fit(given, Y[:40])
        for given in (distances.tolist(), distances)
    )
    assert listed.best_score_ == array.best_score_
