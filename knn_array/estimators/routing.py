"""Ask scikit-learn's metadata routing for the arguments that the estimators take."""

from typing import Any

from .bases import BaseEstimator

METHODS = (
    "fit",
    "partial_fit",
    "predict",
    "predict_proba",
    "decision_function",
    "transform",
    "score",
)
METADATA = frozenset({"sample_weight", "groups", "where"})


class RequestsMetadata(BaseEstimator):
    """Like scikit-learn's own estimators, a subclass needs no call to `set_fit_request`."""

    def get_metadata_routing(self) -> Any:
        """Request weights, groups and filters wherever a method takes them, unless refused."""
        routing = super().get_metadata_routing()
        for method in METHODS:
            request = getattr(routing, method)
            request.add_auto_request(*METADATA.intersection(request.requests))
        return routing
