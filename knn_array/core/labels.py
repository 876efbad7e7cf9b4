"""Labels of any type as integer codes, and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..devices.origins import unwrap
from ..devices.places import HOST, Array, Place, is_array, place_of
from .validation import is_missing, is_sparse

_MISSING = "contains NaN or missing labels; drop those rows or give them a label."


def as_labels(value: Any, name: str, place: Place = HOST) -> Array:
    """Labels with none missing, and of the types given. Any that are on a device go to `place`."""
    if is_sparse(value):
        raise TypeError(f"{name} is sparse, and sparse input is not supported; call .toarray().")
    given, xp = unwrap(value)[0], place.xp
    if is_array(given) and not isinstance(given, np.ndarray | np.generic):
        given = place.put(given)
        if xp.isdtype(given.dtype, "real floating") and not xp.all(xp.isfinite(given)):
            raise ValueError(f"{name} {_MISSING}")
        return given
    labels = np.asarray(given)
    if labels.dtype.kind in "US" and isinstance(given, list | tuple):
        objects = np.array(given, dtype=object)  # NumPy would turn 1 and NaN into "1" and "nan"
        if not all(isinstance(item, str | bytes) for item in objects.flat):
            labels = objects
    kind = labels.dtype.kind
    if (
        np.ma.is_masked(given)
        or (kind in "fcmM" and np.isnan(labels).any())
        or (kind in "OT" and any(map(is_missing, _distinct(labels, name))))
    ):
        raise ValueError(f"{name} {_MISSING}")
    if kind == "f" and np.isinf(labels).any():
        raise ValueError(f"{name} contains infinity; drop those rows or give them a label.")
    return labels


def _distinct(labels: Array, name: str = "labels") -> set[Any]:
    try:
        return set(labels.ravel().tolist())
    except TypeError as error:
        raise TypeError(f"{name} must be hashable, such as numbers or text ({error}).") from error


@dataclass(frozen=True)
class Classes:
    """The sorted distinct labels, in NumPy and, where they are numbers, on the device too."""

    values: Array
    on_device: Array | None
    place: Place

    @classmethod
    def of(cls, values: Array, place: Place) -> Classes:
        return cls(values, place.put(values) if values.dtype.kind in "biuf" else None, place)

    def __len__(self) -> int:
        return len(self.values)

    def decode(self, codes: Array) -> Array:
        if self.on_device is None:
            return self.values[HOST.put(codes)]
        return self.place.gather(self.on_device, codes)


def encode(labels: Array, place: Place) -> tuple[Classes, Array]:
    """The classes, and each label's position among them, on `place`."""
    source = place_of(labels)
    xp = source.xp
    if source.is_host and labels.dtype.kind == "O":
        values = _sorted_objects(_distinct(labels))
        position = {label: code for code, label in enumerate(values)}
        codes = np.fromiter(map(position.__getitem__, labels.flat), np.int64, labels.size)
    elif source.is_host and labels.dtype.kind in "iu" and _are_small(labels):
        small = labels.astype(np.int64, copy=False).reshape(-1)
        seen = np.bincount(small[:: 1 + small.size // 1024], minlength=small.max() + 1) > 0
        seen = seen if seen.all() else np.bincount(small) > 0
        values = np.flatnonzero(seen).astype(labels.dtype.newbyteorder("="))
        codes = small.copy() if seen.all() else (np.cumsum(seen) - 1).take(small)
    else:
        values, codes = xp.unique_inverse(xp.reshape(labels, (-1,)))
        if not source.is_host:  # the standard does not promise sorted values
            order = xp.argsort(xp.astype(values, xp.uint8) if values.dtype == xp.bool else values)
            values, codes = xp.take(values, order), xp.take(xp.argsort(order), codes)
    codes = place.put(xp.astype(xp.reshape(codes, labels.shape), xp.int64, copy=False))
    return Classes.of(HOST.put(values), place), codes


def _are_small(labels: Array) -> bool:
    return bool(labels.size and 0 <= np.bitwise_or.reduce(labels, axis=None) <= 2 * labels.size)


def _sorted_objects(distinct: set[Any]) -> Array:
    try:
        ranked = sorted(distinct)
    except TypeError:  # mixed types
        ranked = sorted(distinct, key=lambda label: (type(label).__name__, repr(label)))
    return np.fromiter(ranked, object, len(ranked))
