"""Exact k-nearest neighbours: one right answer, the same on every device."""

import importlib
from typing import TYPE_CHECKING, Any

from .functions import kneighbors, knn_classify, pairwise_distances, top_k, vote, vote_proba

if TYPE_CHECKING:
    from .estimators.classifiers import KNeighborsClassifier, RadiusNeighborsClassifier
    from .estimators.cross_validation import KNeighborsClassifierCV, KNeighborsRegressorCV
    from .estimators.regressors import KNeighborsRegressor, RadiusNeighborsRegressor
    from .estimators.unsupervised import (
        KNeighborsTransformer,
        NearestNeighbors,
        kneighbors_graph,
        radius_neighbors_graph,
    )
    from .plotting import plot_decision_boundary, plot_k_selection

__version__ = "0.1.0"
__all__ = [
    "KNeighborsClassifier",
    "KNeighborsClassifierCV",
    "KNeighborsRegressor",
    "KNeighborsRegressorCV",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "kneighbors",
    "kneighbors_graph",
    "knn_classify",
    "pairwise_distances",
    "plot_decision_boundary",
    "plot_k_selection",
    "radius_neighbors_graph",
    "top_k",
    "vote",
    "vote_proba",
]

# Imported on first use: scikit-learn alone takes longer to load than a small job takes to run.
_LAZY = {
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


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
