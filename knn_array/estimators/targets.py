"""What an estimator keeps of y and sample_weight."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from ..core.growing import appended
from ..core.labels import Classes, as_labels, encode
from ..core.validation import as_numbers, as_weights, check_lengths, check_values
from ..devices.boundary import Boundary
from ..devices.places import HOST, Array, Place, place_of


@dataclass(frozen=True)
class Chunk:
    """The targets of one call to fit or partial_fit: codes into `classes`, or numbers."""

    columns: Array  # (outputs, rows)
    classes: list[Array] | None
    weights: Array | None

    @property
    def count(self) -> int:
        return int(self.columns.shape[1])


def _chunk_weights(sample_weight: Any, count: int, place: Place) -> Array | None:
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
    weights = _chunk_weights(sample_weight, count, place)
    return Targets(
        [Chunk(codes[0][None, :] if len(codes) == 1 else place.xp.stack(codes), classes, weights)],
        flat=len(codes) == 1,
    )


def number_targets(y: Any, sample_weight: Any, count: int, place: Place) -> Targets:
    numbers = place.widen(place.put(as_numbers(y, "y")[0]))
    check_values(numbers, "y", 1e130)
    columns = place.xp.asarray(_as_columns(numbers, count), copy=True)
    return Targets(
        [Chunk(columns, None, _chunk_weights(sample_weight, count, place))], numbers.ndim == 1
    )


def _union(first: Array, second: Array) -> tuple[Array, Array]:
    """The classes of both, and the positions among them of the first's and then the second's."""
    kinds = {first.dtype.kind, second.dtype.kind}
    if len(kinds) > 1 and "O" not in kinds and not kinds <= set("biuf"):
        raise ValueError(
            f"The new labels are {second.dtype}, the fitted ones {first.dtype}; use one type."
        )
    classes, positions = encode(np.concatenate([first, second]), HOST)
    return classes.values, positions


def _joined(first: Chunk, second: Chunk) -> Chunk:
    place = place_of(second.columns)
    xp, both = place.xp, (place.put(first.columns), second.columns)
    weights = None
    if first.weights is not None or second.weights is not None:
        weights = xp.concat(
            [
                place.full(c.count, 1.0) if c.weights is None else place.put(c.weights)
                for c in (first, second)
            ]
        )
    if first.classes is None or second.classes is None:
        return Chunk(xp.concat(both, axis=1), None, weights)
    classes, rows = [], []
    for output, (old, new) in enumerate(zip(first.classes, second.classes, strict=True)):
        values, positions = _union(old, new)
        codes = xp.concat([both[0][output, :], both[1][output, :] + len(old)])
        classes.append(values)
        rows.append(place.gather(place.put(positions), codes))
    return Chunk(xp.stack(rows), classes, weights)


class Targets:
    """`flat` says that y was 1-D. `class_weight` scales the votes of each class."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        flat: bool,
        class_weight: Any = None,
        classes: list[Array] | None = None,
    ) -> None:
        self.chunks, self.flat, self.class_weight = list(chunks), flat, class_weight
        self.classes = classes or chunks[0].classes
        self.outputs = chunks[0].columns.shape[0]
        self._placed: dict[Place, Placed] = {}

    @property
    def are_weighted(self) -> bool:
        return self.class_weight is not None or any(c.weights is not None for c in self.chunks)

    def extended(self, more: Targets) -> Targets:
        if (more.outputs, more.flat) != (self.outputs, self.flat):
            raise ValueError(
                "y has another shape than before; pass the same outputs in every call."
            )
        classes = None
        if self.classes is not None and more.classes is not None:
            classes = [_union(*pair)[0] for pair in zip(self.classes, more.classes, strict=True)]
        return Targets(
            appended(self.chunks, more.chunks[0], _joined), self.flat, more.class_weight, classes
        )

    def declaring(self, classes: Sequence[Any]) -> Targets:
        """With these labels among each output's classes, whether or not a row has them."""
        chunk, labels = self.whole(), [as_labels(given, "classes") for given in classes]
        return Targets([_joined(Chunk(chunk.columns[:, :0], labels, None), chunk)], self.flat)

    def whole(self) -> Chunk:
        with Boundary(place_of(self.chunks[-1].columns)):
            return functools.reduce(lambda later, first: _joined(first, later), self.chunks[::-1])

    def on(self, place: Place) -> Placed:
        if place not in self._placed:
            placed = Placed(self.whole(), self.class_weight, place)
            place.wait()  # another thread may use it at once, on another stream
            self._placed.setdefault(place, placed)
        return self._placed[place]

    def stored(self) -> dict[str, Any]:
        """Host arrays only, with codes as narrow as they can be."""
        chunk = self.whole()
        columns = HOST.put(chunk.columns)
        if chunk.classes is not None:
            columns = columns.astype(np.min_scalar_type(max(map(len, chunk.classes))))
        return {
            "columns": columns,
            "classes": chunk.classes,
            "weights": None if chunk.weights is None else HOST.put(chunk.weights),
            "flat": self.flat,
            "class_weight": self.class_weight,
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Targets:
        columns = (
            state["columns"] if state["classes"] is None else state["columns"].astype(np.int64)
        )
        chunk = Chunk(columns, state["classes"], state["weights"])
        return cls([chunk], state["flat"], state["class_weight"])

    def __reduce__(self) -> tuple[Any, ...]:
        return self.restored, (self.stored(),)


class Placed:
    """Targets ready for voting on one device: for each output, a column and its rows' weights."""

    def __init__(self, chunk: Chunk, class_weight: Any, place: Place) -> None:
        self.columns = [place.put(chunk.columns[i, :]) for i in range(chunk.columns.shape[0])]
        self.classes = [Classes.of(values, place) for values in chunk.classes or []]
        weights = None if chunk.weights is None else place.put(chunk.weights)
        self.weights = [weights] * len(self.columns)
        if class_weight is None:
            return
        for output, (codes, classes) in enumerate(zip(self.columns, self.classes, strict=True)):
            rule = class_weight[output] if isinstance(class_weight, list) else class_weight
            if rule == "balanced":
                totals = np.bincount(
                    HOST.put(codes), weights if weights is None else HOST.put(weights)
                )
                table = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
            else:
                table = np.array([rule.get(label, 1.0) for label in classes.values], np.float64)
            by_row = place.gather(place.put(table), codes)
            self.weights[output] = by_row if weights is None else by_row * weights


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
