import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knn_array as ka

matplotlib.use("Agg")


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_regions_are_the_models_predictions(on):
    X, y = on([[0.0, 0], [0, 10], [10, 0], [10, 10]]), ["b", "b", "a", "c"]
    ax = Figure().subplots()
    assert (
        ka.plot_decision_boundary(ka.KNeighborsClassifier(1).fit(X, y), X, y, ax=ax, resolution=2)
        is ax
    )
    assert ax.images[0].origin == "lower"
    assert ax.images[0].get_array().tolist() == [[1, 0], [1, 2]]
    assert legend_of(ax) == ["a", "b", "c"]


def test_a_pipeline_on_named_columns():
    X, y = load_iris(return_X_y=True, as_frame=True)
    X.columns = ["a", "$\\b$", "c", "d"]
    y = y.map({0: "_hidden", 1: "$\\x$", 2: "plain"})
    model = make_pipeline(StandardScaler(), ka.KNeighborsClassifier()).fit(X, y)
    with pytest.raises(ValueError, match="name the two"):
        ka.plot_decision_boundary(model, X, y)
    ax = ka.plot_decision_boundary(model, X, y, features=("$\\b$", 2), resolution=30)
    ax.figure.canvas.draw()  # fails if the text is read as mathematics
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$\\b$", "c")
    assert legend_of(ax) == ["$\\x$", "_hidden", "plain"]


def test_k_selection_shows_each_weighting_and_the_choice():
    model = ka.KNeighborsClassifierCV([5, 1, 3], weights=["uniform", "distance"]).fit(
        *load_iris(return_X_y=True)
    )
    ax, means = ka.plot_k_selection(model), model.cv_results_["mean_test_score"]
    np.testing.assert_array_equal(
        ax.lines[1].get_xydata(), np.column_stack([[1, 3, 5], means[[3, 5, 1]]])
    )
    assert legend_of(ax)[-1] == f"chosen: k={model.best_params_['n_neighbors']}"


@pytest.mark.parametrize("piped", [False, True])
def test_a_radius_classifier_leaves_far_cells_blank(piped):
    rows, labels = pd.DataFrame({"a": [-1.0, 1.0], "b": [-1.0, 1.0]}), ["x", "y"]
    model = ka.RadiusNeighborsClassifier(0.5)
    model = (make_pipeline(StandardScaler(), model) if piped else model).fit(rows, labels)
    regions = ka.plot_decision_boundary(model, rows, labels, resolution=9).images[0].get_array()
    assert regions.diagonal()[::4].tolist() == [0, None, 1]
