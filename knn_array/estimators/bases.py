"""scikit-learn's base classes, with types, and with the metadata that the estimators request.

Without types, those classes would let mypy pass any argument to an estimator.
"""

import sys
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
    "LikeScikitLearn",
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


def _register(kind: type) -> None:
    """Make one of our classes a virtual subclass of its namesake, if scikit-learn's is loaded."""
    namesake = getattr(sys.modules.get("sklearn.neighbors"), kind.__name__, None)
    if namesake is not None and kind.__module__.startswith("knn_array."):
        namesake.register(kind)


class LikeScikitLearn:
    """A base whose subclasses count as instances of their namesakes in `sklearn.neighbors`.

    Importing that module would add half a second to every script. So a class is registered when it
    is defined, or else when `isinstance` reads an instance's `__class__`, by which time the caller
    has imported the module.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _register(cls)

    def _registered_class(self) -> type:
        for kind in type(self).__mro__:
            _register(kind)
        return type(self)

    __class__: Any = property(_registered_class, vars(object)["__class__"].__set__)
