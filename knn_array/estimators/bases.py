"""scikit-learn's base classes, with types, and with the metadata that the estimators request.

Without types, those classes would let mypy pass any argument to an estimator.
"""

from typing import Any

MYPY = False  # Mypy alone takes this name to be true.
if MYPY:
    from knn_array.estimators.typed_bases import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        MultiOutputMixin,
        OneToOneFeatureMixin,
        OutlierMixin,
        RegressorMixin,
        TransformerMixin,
    )
else:
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        MultiOutputMixin,
        OneToOneFeatureMixin,
        OutlierMixin,
        RegressorMixin,
        TransformerMixin,
    )

__all__ = [
    "BaseEstimator",
    "ClassNamePrefixFeaturesOutMixin",
    "ClassifierMixin",
    "MultiOutputMixin",
    "OneToOneFeatureMixin",
    "OutlierMixin",
    "RegressorMixin",
    "RequestsMetadata",
    "TransformerMixin",
]


METHODS = (
    "fit",
    "partial_fit",
    "predict",
    "predict_proba",
    "decision_function",
    "transform",
    "score",
)
METADATA = frozenset({"sample_weight", "groups", "keys", "where"})


class RequestsMetadata(BaseEstimator):
    """A base whose subclasses get their metadata with no call to `set_fit_request`."""

    def get_metadata_routing(self) -> Any:
        """Request the METADATA wherever a method takes it, unless the user has refused it."""
        routing = super().get_metadata_routing()
        for method in METHODS:
            request = getattr(routing, method)
            request.add_auto_request(*METADATA.intersection(request.requests))
        return routing
