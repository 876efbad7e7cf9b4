"""Classification by a vote of the neighbours."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ..core import votes
from ..core.labels import as_labels, check_comparable
from ..core.validation import check_lengths, check_option
from ..devices.device import Array, Device, is_sparse
from ..docstrings import FITTED, documented
from ..models.model import Model, Queries
from ..models.targets import Targets
from ..models.voting import Prediction, Voting, outlier_labels, predicting_labels
from .bases import ClassifierMixin
from .searches import BoundedKSearch, RadiusSearch, to_host
from .supervised import (
    Supervised,
    read_class_weight,
    read_indicators,
    read_labels,
    read_score_weights,
)


class LabelsWithClasses(NamedTuple):
    """Labels to fit, with classes that belong in `classes_` whether or not a row has them."""

    y: Any
    classes: Any


def are_correct(predicted: Array, y: Any, classes: Array | None = None) -> Array:
    """Mark the rows whose predicted labels all equal those in a user's y, whose type is checked."""
    if is_sparse(predicted):
        truth = read_indicators(
            y if is_sparse(y) else type(predicted)(as_labels(y, "y")), predicted.shape[0]
        )
        if truth.shape != predicted.shape:
            raise ValueError(
                f"y has shape {truth.shape}; pass the fitted labels, {predicted.shape}."
            )
        return np.diff((truth != predicted).indptr) == 0
    truth = as_labels(y.toarray() if is_sparse(y) else to_host(y)[0], "y")
    check_lengths(len(predicted), len(truth), "y")
    if classes is not None:
        check_comparable(classes, truth, "y")
    if truth.size != predicted.size:
        raise ValueError(f"y has shape {truth.shape}; pass the fitted outputs, {predicted.shape}.")
    return (truth.reshape(predicted.shape) == predicted).reshape(len(truth), -1).all(axis=1)


@dataclass(repr=False, eq=False)
class Classifier(ClassifierMixin, Supervised):
    """The parameters and methods that the two classifiers share."""

    _: KW_ONLY
    class_weight: Any = None
    tie_break: str = "smallest"
    outlier_label: Any = None

    classes_: ClassVar[Any]
    outputs_2d_: ClassVar[bool]
    outlier_label_: ClassVar[Any]

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option(self.tie_break, "tie_break", votes.TIE_BREAKS)

    def _read_targets(
        self, y: Any, sample_weight: Any, count: int, device: Device, is_partial: bool
    ) -> Targets:
        y, declared = y if isinstance(y, LabelsWithClasses) else (y, None)
        targets = read_labels(y, sample_weight, count, device)
        if targets.sparse_labels:
            if self.class_weight is not None:
                raise ValueError(
                    "A sparse y takes no class_weight; pass sample_weight, or y.toarray()."
                )
            return targets
        if declared is not None:
            targets = targets.with_classes([declared] if targets.is_flat else declared)
        classes = targets.classes or []
        targets.class_weight = read_class_weight(self.class_weight, classes, not is_partial)
        return targets

    def _public_attributes(self, model: Model) -> dict[str, Any]:
        targets = model.targets
        assert targets is not None
        classes: Any = targets.classes or np.arange(targets.sparse_labels)
        return super()._public_attributes(model) | {
            "classes_": classes[0] if targets.is_flat else classes,
            "outputs_2d_": not targets.is_flat,
            "outlier_label_": outlier_labels(self.outlier_label, targets),
        }

    def _vote_rules(self, model: Model, voting: Voting) -> Voting:
        assert model.targets is not None
        labels = outlier_labels(self.outlier_label, model.targets)
        return voting._replace(tie_break=self.tie_break, outlier_labels=labels)

    def _prediction(self, model: Model, queries: Queries, method: str, may_pad: bool) -> Prediction:
        assert model.targets is not None
        params, voting = self._voting(model, queries, may_pad)
        if model.targets.sparse_labels:
            reduce = functools.partial(voting.sparse_labels, method == "predict_proba")
            return Prediction(params, reduce, result_bytes=64)
        if method == "predict":
            return predicting_labels(model, params, voting)
        result_bytes = 8 * sum(map(len, model.targets.classes or []))
        return Prediction(params, voting.probabilities, result_bytes, not model.targets.is_flat)

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, *, keys: Any = None
    ) -> Self:
        """Add rows, which may have new labels. The answers equal those of one fit on all the rows.

        The exception is gower, seuclidean and mahalanobis, whose scales stay those of the first
        call.
        `classes` is optional: it puts labels in `classes_` before any row has them.
        """
        return self._fit(
            X,
            y if classes is None else LabelsWithClasses(y, classes),
            sample_weight,
            keys,
            is_partial=True,
        )

    def predict(self, X: Any, *, where: Any = None, max_distance: Any = None) -> Array:
        """Return each query's label. With X=None, each fitted row is a query, and is left out."""
        return self._predict(X, "predict", where, max_distance)

    def predict_proba(self, X: Any, *, where: Any = None, max_distance: Any = None) -> Any:
        """Return each class's share of the votes, as in `classes_`. Many outputs give a list.

        After a sparse multilabel y, it is a sparse matrix with each label's share.
        """
        return self._predict(X, "predict_proba", where, max_distance)

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        where: Any = None,
        max_distance: Any = None,
    ) -> float:
        """Return the share of the queries whose predicted label is right."""
        predicted = self.predict(X, where=where, max_distance=max_distance)
        right = are_correct(to_host(predicted)[0], y, self._known_labels())
        return float(np.average(right, weights=read_score_weights(sample_weight, len(right))))

    def _known_labels(self) -> Array:
        classes = self._model.attributes["classes_"]
        return classes[0] if isinstance(classes, list) else classes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@documented("classes_", *FITTED)
@dataclass(repr=False, eq=False)
class KNeighborsClassifier(BoundedKSearch, Classifier):
    """Classifies each query by a vote of its `n_neighbors` nearest rows.

    >>> ka.KNeighborsClassifier(1).fit([[0], [1], [5]], [7, 7, 8]).predict([[4]])
    array([8])
    """


@documented("classes_", *FITTED)
@dataclass(repr=False, eq=False)
class RadiusNeighborsClassifier(RadiusSearch, Classifier):
    """Classifies each query by a vote of the rows within `radius`.

    >>> ka.RadiusNeighborsClassifier(2).fit([[0], [1], [5]], [7, 7, 8]).predict([[4]])
    array([8])
    """
