"""Exact k-nearest neighbours: one right answer, the same on every device."""

from .core.conditions import apart, between, different, earlier, excluding, later, same
from .core.selection import NO_ROW
from .functions.distances import pairwise_distances, top_k
from .functions.searches import kneighbors, knn_classify, radius_neighbors
from .functions.voting import vote, vote_proba

# scikit-learn takes longer to import than a small job takes to run.
lazy from .estimators.classifiers import KNeighborsClassifier, RadiusNeighborsClassifier
lazy from .estimators.cross_validation import KNeighborsClassifierCV, KNeighborsRegressorCV
lazy from .estimators.imputation import KNNImputer
lazy from .estimators.outliers import LocalOutlierFactor
lazy from .estimators.regressors import KNeighborsRegressor, RadiusNeighborsRegressor
lazy from .estimators.unsupervised import (
    KNeighborsTransformer,
    NearestNeighbors,
    RadiusNeighborsTransformer,
    kneighbors_graph,
    radius_neighbors_graph,
)
lazy from .plotting import plot_decision_boundary, plot_k_selection

__version__ = "0.1.0"
__all__ = [
    "NO_ROW",
    "KNNImputer",
    "KNeighborsClassifier",
    "KNeighborsClassifierCV",
    "KNeighborsRegressor",
    "KNeighborsRegressorCV",
    "KNeighborsTransformer",
    "LocalOutlierFactor",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "apart",
    "between",
    "different",
    "earlier",
    "excluding",
    "kneighbors",
    "kneighbors_graph",
    "knn_classify",
    "later",
    "pairwise_distances",
    "plot_decision_boundary",
    "plot_k_selection",
    "radius_neighbors",
    "radius_neighbors_graph",
    "same",
    "top_k",
    "vote",
    "vote_proba",
]
