"""Read y, sample_weight and class_weight, or say what is wrong with them."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from ..core.inputs import as_numbers, as_weights
from ..core.labels import as_labels, encode
from ..core.validation import check_lengths, check_values
from ..devices.places import HOST, Array, Place
from .searches import to_host
from .targets import Chunk, Targets


def row_weights(sample_weight: Any, count: int, place: Place) -> Array | None:
    if sample_weight is None:
        return None
    weights = as_weights(sample_weight, "sample_weight", place)
    if weights.ndim == 0:
        return place.full(count, float(weights))
    if weights.ndim != 1:
        raise ValueError(f"sample_weight has shape {weights.shape}; pass one weight for each row.")
    check_lengths(count, weights.shape[0], "sample_weight")
    return place.xp.asarray(weights, copy=True)


def _as_columns(y: Array, count: int) -> Array:
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(
            f"y has shape {y.shape}; pass one value, or one row of values, for each row."
        )
    check_lengths(count, y.shape[0], "y")
    return y[None, :] if y.ndim == 1 else y.T


def label_targets(y: Any, sample_weight: Any, count: int, place: Place) -> Targets:
    labels = as_labels(y, "y", place)
    columns, codes, classes = _as_columns(labels, count), [], []
    for output in range(columns.shape[0]):
        found, coded = encode(columns[output, :], place)
        values = found.values
        if values.dtype.kind == "c" or (
            values.dtype.kind == "f" and np.any(values != np.rint(values))
        ):
            raise ValueError(
                "Unknown label type: continuous. y has fractional values; use a regressor, "
                "or pass the labels as text."
            )
        codes.append(coded)
        classes.append(values)
    if labels.ndim == 2 and len(codes) == 1:
        message = "A column-vector y was passed when a 1d array was expected; use y.ravel()."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
    weights = row_weights(sample_weight, count, place)
    return Targets(
        [Chunk(codes[0][None, :] if len(codes) == 1 else place.xp.stack(codes), classes, weights)],
        flat=len(codes) == 1,
    )


def number_targets(y: Any, sample_weight: Any, count: int, place: Place) -> Targets:
    numbers = place.widen(place.put(as_numbers(y, "y")[0]))
    check_values(numbers, "y", 1e130)
    columns = _as_columns(place.compact(place.xp.asarray(numbers, copy=True)), count)
    return Targets(
        [Chunk(columns, None, row_weights(sample_weight, count, place))], numbers.ndim == 1
    )


def checked_class_weight(class_weight: Any, classes: list[Array], complete: bool) -> Any:
    """A copy of the parameter. Unless more classes may come, a misspelt label is refused."""
    if class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced"):
        return class_weight
    rules = class_weight if isinstance(class_weight, list) else [class_weight]
    if len(rules) != len(classes) or not all(isinstance(rule, Mapping) for rule in rules):
        raise ValueError(
            f'class_weight={class_weight!r} is not valid; pass "balanced", a dict from label to '
            "weight, or a list with a dict for each output."
        )
    for rule, labels in zip(rules, classes, strict=True):
        as_weights(list(rule.values()), "class_weight")
        known = set(labels.tolist())
        if complete and set(rule) - known and known - set(rule):
            raise ValueError(
                f"class_weight names {sorted(set(rule) - known, key=repr)}, which y does not hold; "
                "use the labels of y."
            )
    return [dict(rule) for rule in rules]


def score_weights(sample_weight: Any, count: int) -> Array | None:
    weights = row_weights(to_host(sample_weight)[0], count, HOST)
    if weights is not None and not weights.any():
        raise ValueError("sample_weight is all zero; give some row a weight above zero.")
    return weights
