"""Classification by a vote of the neighbours."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ..core import votes
from ..core.labels import as_labels, check_comparable
from ..core.validation import check_lengths, check_option
from ..devices.places import Array, Place
from ..manual import FITTED, documented
from .bases import ClassifierMixin
from .fitted import Call, Fitted
from .searches import KSearch, RadiusSearch, to_host
from .supervised import Prediction, Supervised
from .target_input import checked_class_weight, label_targets, score_weights
from .targets import Targets


class Declared(NamedTuple):
    """Labels to fit, with classes that belong in `classes_` whether or not a row has them."""

    y: Any
    classes: Any


def correct(predicted: Array, y: Any, classes: Array) -> Array:
    """Whether every output of each row is right."""
    truth = as_labels(to_host(y)[0], "y")
    check_lengths(len(predicted), len(truth), "y")
    check_comparable(classes, truth, "y")
    if truth.size != predicted.size:
        raise ValueError(f"y has shape {truth.shape}; pass the fitted outputs, {predicted.shape}.")
    return (truth.reshape(predicted.shape) == predicted).reshape(len(truth), -1).all(axis=1)


@dataclass(repr=False, eq=False)
class Classifier(ClassifierMixin, Supervised):
    _: KW_ONLY
    class_weight: Any = None
    tie_break: str = "smallest"

    classes_: ClassVar[Any]
    outputs_2d_: ClassVar[bool]

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option(self.tie_break, "tie_break", votes.TIE_BREAKS)

    def _targets_from(
        self, y: Any, sample_weight: Any, count: int, place: Place, adding: bool
    ) -> Targets:
        y, declared = y if isinstance(y, Declared) else (y, None)
        targets = label_targets(y, sample_weight, count, place)
        if declared is not None:
            targets = targets.declaring([declared] if targets.flat else declared)
        targets.class_weight = checked_class_weight(
            self.class_weight, targets.classes or [], not adding
        )
        return targets

    def _attributes(self, fitted: Fitted) -> dict[str, Any]:
        targets = fitted.targets
        assert targets is not None
        assert targets.classes is not None
        classes = targets.classes[0] if targets.flat else targets.classes
        return super()._attributes(fitted) | {"classes_": classes, "outputs_2d_": not targets.flat}

    def _prediction(self, call: Call, method: str) -> Prediction:
        (want, voting), targets = self._voting(call), call.targets
        outliers, classes = call.model.attributes.get("outlier_label_"), targets.classes or []
        voting = voting._replace(tie_break=self.tie_break, outlier_labels=outliers)
        if method == "predict":
            return Prediction(want, voting.labels, sum(8 + known.itemsize for known in classes))
        return Prediction(want, voting.probabilities, 8 * sum(map(len, classes)), not targets.flat)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows. The answers equal those of one fit on all of them; new labels are welcome.

        `classes` is optional: it puts labels in `classes_` before any row has them.
        """
        return self._fit(
            X, y if classes is None else Declared(y, classes), sample_weight, adding=True
        )

    def predict(self, X: Any, *, where: Any = None) -> Array:
        """Each query's label. With X=None, each fitted row's, with that row left out."""
        return self._predict(X, "predict", where)

    def predict_proba(self, X: Any, *, where: Any = None) -> Any:
        """Each class's share of the votes, in the order of `classes_`; a list for many outputs."""
        return self._predict(X, "predict_proba", where)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, where: Any = None) -> float:
        """The share of queries whose label is right."""
        right = correct(to_host(self.predict(X, where=where))[0], y, self._known_labels())
        return float(np.average(right, weights=score_weights(sample_weight, len(right))))

    def _known_labels(self) -> Array:
        attributes = self._model.attributes
        classes = attributes["classes_"]
        return classes[0] if attributes["outputs_2d_"] else classes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@documented("classes_", *FITTED)
@dataclass(repr=False, eq=False)
class KNeighborsClassifier(KSearch, Classifier):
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

    _: KW_ONLY
    outlier_label: Any = None

    outlier_label_: ClassVar[Any]

    def _attributes(self, fitted: Fitted) -> dict[str, Any]:
        assert fitted.targets is not None
        return super()._attributes(fitted) | {
            "outlier_label_": self._outlier_labels(fitted.targets)
        }

    def _outlier_labels(self, targets: Targets) -> list[Any] | None:
        given, classes = self.outlier_label, targets.classes or []
        if given is None or not all(map(len, classes)):  # or every row has been removed
            return None
        if isinstance(given, str) and given == "most_frequent":
            return [c[t.argmax()] for c, t in zip(classes, targets.tallies(False), strict=True)]
        labels = list(given) if np.ndim(given) else [given] * len(classes)
        if len(labels) != len(classes):
            raise ValueError(f"outlier_label has {len(labels)} labels; pass one for each output.")
        for label, known in zip(labels, classes, strict=True):
            if np.ndim(label) or not _holds(known.dtype, label):
                raise TypeError(
                    f"outlier_label={label!r} does not suit labels of {known.dtype}; use that type."
                )
        return labels


def _holds(dtype: np.dtype[Any], label: Any) -> bool:
    if dtype.kind == "O" or isinstance(label, str) or dtype.kind == "U":
        return dtype.kind == "O" or isinstance(label, str) == (dtype.kind == "U")
    return bool(np.array(label).astype(dtype) == label)
