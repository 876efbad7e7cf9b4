"""Labels of any type as integer codes, and back."""

import datetime
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..devices.device import HOST, Array, Device, device_of, is_array, is_from, is_sparse, primitive
from ..devices.origins import computed, unwrap
from .inputs import EXACT_INTEGERS, is_missing

# The host encodes up to this many labels in a few milliseconds, with no kernel to compile.
FEW_LABELS = 1 << 20
_MANY_LABELS = "For a set of labels in each row, use MultiLabelBinarizer(sparse_output=True)."
_MISSING = "contains NaN or missing labels; drop those rows or give them a label."


class TimeOverflowError(ValueError):
    """Some times do not fit their common unit. The argument says which times."""

    def __str__(self) -> str:
        return f"{self.args[0]} do not fit their finest unit; convert them to a coarser unit."


def device_for_labels(count: int, device: Device) -> Device:
    """Return where to check and encode so many labels, for a model on `device`."""
    return HOST if count <= FEW_LABELS else device


def as_labels(value: Any, name: str, device: Device = HOST) -> Array:
    """Return a user's labels as an array, with their types kept. Missing labels are refused.

    Labels that are on any device go to `device`, and others stay in NumPy.
    """
    if is_sparse(value):
        raise TypeError(f"{name} is sparse, which only a classifier's y may be; call .toarray().")
    given = unwrap(computed(value))[0]
    xp = device.xp
    if is_from(given, "polars", "DataFrame") and any("128" in str(it) for it in given.dtypes):
        given = given.rows()  # NumPy has no 128-bit integers.
    if is_array(given) and not isinstance(given, np.ndarray | np.generic):
        given = device.put(given)
        if xp.isdtype(given.dtype, "real floating") and not xp.all(xp.isfinite(given)):
            raise ValueError(f"{name} {_MISSING}")
        return given
    labels = _as_array(given, name)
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


def _as_array(given: Any, name: str) -> Array:
    """Convert host labels to NumPy, with each still equal to what was given."""
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    try:
        labels = np.asarray(given)
        are_listed_times = labels.dtype.kind in "mM" and isinstance(given, list | tuple)
        if are_listed_times and any(map(_is_altered, given, labels)):
            raise OverflowError
    except OverflowError as error:
        raise TimeOverflowError(f"The times of {name}") from error
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. {_MANY_LABELS}") from error
    return _unmerged(given, labels)


def _unmerged(given: Any, labels: Array) -> Array:
    """Return the labels as objects, if NumPy has turned 1 into "1" or merged large integers."""
    kind = labels.dtype.kind
    if kind in "US" and isinstance(given, list | tuple):
        objects = np.array(given, dtype=object)
        alike = all(isinstance(item, str if kind == "U" else bytes) for item in objects.flat)
        return labels if alike else objects
    if kind == "f" and np.any(np.abs(labels) >= np.float64(EXACT_INTEGERS)):
        objects = np.array(given.astype(object) if hasattr(given, "astype") else given, object)
        if all(
            isinstance(item, numbers.Integral) and 0 <= int(item) < 2**64 for item in objects.flat
        ):
            return objects.astype(np.uint64)
        return objects if any(isinstance(i, numbers.Integral) for i in objects.flat) else labels
    return labels


def _is_altered(given: Any, converted: Any) -> bool:
    """Return whether a finer unit changed a time. NumPy wraps some such times in silence."""
    return isinstance(given, np.ndarray | np.generic) and bool(
        np.any(converted.astype(given.dtype) != given)
    )


def _families(labels: Array) -> set[str]:
    """Name the families of the labels' types. Labels of different families are never equal."""
    kinds = set(map(type, labels.flat)) if labels.dtype.kind == "O" else {labels.dtype.type}
    named = {"times": (np.timedelta64, np.datetime64, datetime.date, datetime.timedelta)}
    named |= {"text": str, "bytes": bytes, "numbers": (numbers.Number, np.bool_)}  # type: ignore[dict-item]
    return {next((n for n, base in named.items() if issubclass(k, base)), "objects") for k in kinds}


def check_comparable(
    fitted: Array, given: Array, name: str, others: str = "the fitted labels"
) -> None:
    """Refuse `given` labels of a type that could never equal the `fitted` ones."""
    ours, theirs = _families(fitted), _families(given)
    if ours and theirs and not ours & theirs:
        raise ValueError(
            f"{name} holds {' and '.join(sorted(theirs))}, but {others} are "
            f"{' and '.join(sorted(ours))}; use one type."
        )


def concatenated(
    first: Array, second: Array, name: str = "y", others: str = "the fitted labels"
) -> Array:
    """Join two arrays of labels, in a dtype that keeps distinct ones distinct."""
    check_comparable(first, second, name, others)
    try:
        joined = np.concatenate([first, second])
        if joined.dtype.kind in "mM" and any(
            map(_is_altered, (first, second), np.split(joined, [len(first)]))
        ):
            raise OverflowError
    except OverflowError as error:
        raise TimeOverflowError(f"The times of {name} and {others}") from error
    if joined.dtype.kind == "f" and first.dtype != second.dtype:
        joined = _unmerged([*first.tolist(), *second.tolist()], joined)
        if joined.dtype.kind == "f" and "f" not in (first.dtype.kind, second.dtype.kind):
            return joined.astype(np.int64)  # NumPy joins int64 and uint64 as floats.
    return joined


def _distinct(labels: Array, name: str = "labels") -> set[Any]:
    try:
        return set(labels.ravel().tolist())
    except TypeError as error:
        raise TypeError(
            f"{name} must be hashable, such as numbers or text ({error}). {_MANY_LABELS}"
        ) from error


@dataclass(frozen=True)
class Classes:
    """The sorted distinct labels, in NumPy and, where they are numbers, on the device too."""

    values: Array
    on_device: Array | None
    device: Device

    @classmethod
    def of(cls, values: Array, device: Device) -> Classes:
        return cls(values, device.put(values) if values.dtype.kind in "biuf" else None, device)

    def __len__(self) -> int:
        return len(self.values)

    def decode(self, codes: Array) -> Array:
        if self.on_device is None:
            return self.values[HOST.put(codes)]
        return self.device.gather(self.on_device, codes)


def encode(labels: Array, device: Device) -> tuple[Classes, Array]:
    """Return the classes, and each label's position among them, on `device`."""
    source = device_of(labels)
    flat = source.xp.reshape(labels, (-1,))
    if getattr(labels.dtype, "kind", None) == "O":
        values = _sorted_objects(_distinct(labels))
        position = {label: code for code, label in enumerate(values)}
        codes = np.fromiter(map(position.__getitem__, flat), np.int64, labels.size)
    else:
        values, codes = numbered(source, flat)
    return Classes.of(HOST.put(values), device), device.put(source.xp.reshape(codes, labels.shape))


@primitive
def numbered(device: Device, labels: Array) -> tuple[Array, Array]:
    """Return the distinct labels in rising order, and each label's int64 position among them."""
    xp = device.xp
    values, codes = xp.unique_inverse(labels)
    order = xp.argsort(xp.astype(values, xp.uint8) if values.dtype == xp.bool else values)
    return xp.take(values, order), xp.astype(
        xp.take(xp.argsort(order), codes), xp.int64, copy=False
    )


def _sorted_objects(distinct: set[Any]) -> Array:
    try:
        ranked = sorted(distinct)
    except TypeError:  # The labels have mixed types.
        ranked = sorted(distinct, key=lambda label: (type(label).__name__, repr(label)))
    return np.fromiter(ranked, object, len(ranked))
