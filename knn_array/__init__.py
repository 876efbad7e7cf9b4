"""Exact k-nearest neighbours: one right answer, the same on every device."""

import importlib
from typing import TYPE_CHECKING, Any

from .core.conditions import apart, different, earlier, same
from .functions.distances import pairwise_distances, top_k
from .functions.searches import kneighbors, knn_classify, radius_neighbors
from .functions.voting import vote, vote_proba

if TYPE_CHECKING:
    from .estimators.classifiers import KNeighborsClassifier, RadiusNeighborsClassifier
    from .estimators.cross_validation import KNeighborsClassifierCV, KNeighborsRegressorCV
    from .estimators.imputation import KNNImputer
    from .estimators.outliers import LocalOutlierFactor
    from .estimators.regressors import KNeighborsRegressor, RadiusNeighborsRegressor
    from .estimators.unsupervised import (
        KNeighborsTransformer,
        NearestNeighbors,
        RadiusNeighborsTransformer,
        kneighbors_graph,
        radius_neighbors_graph,
    )
    from .plotting import plot_decision_boundary, plot_k_selection

__version__ = "0.1.0"
__all__ = [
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
    "different",
    "earlier",
    "kneighbors",
    "kneighbors_graph",
    "knn_classify",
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

# Imported on first use: scikit-learn alone takes longer to load than a small job takes to run.
_LAZY = {
    "KNNImputer": "estimators.imputation",
    "LocalOutlierFactor": "estimators.outliers",
    "RadiusNeighborsTransformer": "estimators.unsupervised",
    "KNeighborsClassifier": "estimators.classifiers",
    "RadiusNeighborsClassifier": "estimators.classifiers",
    "KNeighborsClassifierCV": "estimators.cross_validation",
    "KNeighborsRegressorCV": "estimators.cross_validation",
    "KNeighborsRegressor": "estimators.regressors",
    "RadiusNeighborsRegressor": "estimators.regressors",
    "KNeighborsTransformer": "estimators.unsupervised",
    "NearestNeighbors": "estimators.unsupervised",
    "kneighbors_graph": "estimators.unsupervised",
    "radius_neighbors_graph": "estimators.unsupervised",
    "plot_decision_boundary": "plotting",
    "plot_k_selection": "plotting",
}


def _imported(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
    return globals()[name]


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _imported


def __dir__() -> list[str]:
    return __all__
