"""Check values and options, and name the cause and the remedy where one is wrong."""

import math
import numbers
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from ..devices.context import FlagCheck, all_true
from ..devices.device import Array, Device, device_of, is_ml_dtype, primitive, size_of
from ..devices.threads import HOST_MEMORY, split

# Users often take k from an array.
type Count = int | np.integer[Any]


# On a CPU, this many values at a time are converted to float64 to be checked.
CHECKED_ELEMENTS = 1 << 15
NAN_IN_ROWS = (
    'fill them with KNNImputer, use metric="nan_euclidean" or "gower", which skip them, or drop '
    "those rows"
)


def has_kind(values: Array, kind: str) -> bool:
    """Like the standard's `isdtype`, which does not know that bfloat16 is a real float."""
    if is_ml_dtype(values.dtype):
        return kind == "real floating"
    xp = np if isinstance(values.dtype, np.dtype) else device_of(values).xp
    return bool(xp.isdtype(values.dtype, kind))


@primitive
def is_within(device: Device, values: Array, limit: float) -> Array:
    """Return flags that are all true unless a value is NaN, or has a magnitude above `limit`."""
    count = values.shape[0]
    blocks = split(
        count, device.block_elements(CHECKED_ELEMENTS) * count // max(1, size_of(values))
    )
    flags = [device.xp.all(_magnitudes(device, values[rows, ...]) <= limit) for rows in blocks]
    return device.xp.stack(flags)


def _magnitudes(device: Device, values: Array) -> Array:
    return device.xp.abs(device.xp.astype(values, device.xp.float64, copy=False))


def check_values(
    values: Array,
    name: str,
    limit: float,
    allow_nan: bool = False,
    check_flags: FlagCheck = all_true,
    nan_remedy: str = "fill them or drop those rows",
) -> None:
    """Refuse NaN, infinity, and magnitudes above `limit`, in one block of rows."""
    device = device_of(values)
    xp = device.xp
    limit = min(limit, sys.float_info.max)
    if not values.ndim:
        values = xp.reshape(values, (1,))
    if not size_of(values) or (all_true if allow_nan else check_flags)(
        is_within(device, values, limit)
    ):
        return
    with np.errstate(over="ignore"):
        sizes = _magnitudes(device, values)
    peak = float(xp.max(xp.where(xp.isnan(sizes), 0.0, sizes) if allow_nan else sizes))
    if math.isnan(peak):
        raise ValueError(f"{name} contains NaN or missing values; {nan_remedy}.")
    if math.isinf(peak):
        raise ValueError(f"{name} contains infinity; replace it or drop those rows.")
    if peak > limit:
        raise ValueError(
            f"{name} holds a value of magnitude {peak:.3g}, and above {limit:.3g} distances "
            "would overflow float64; rescale the data."
        )


def check_k(k: Any, available: float = math.inf, name: str = "k", what: str = "fitted rows") -> int:
    """Return k as an int, or refuse it unless it is from 1 to the number of `what` available."""
    if type(k) is not int and (isinstance(k, bool) or not isinstance(k, numbers.Integral)):
        raise TypeError(f"{name}={k!r} is not an integer; pass a whole number of neighbours.")
    k = int(k)
    if k < 1:
        raise ValueError(f"{name}={k} is below 1; ask for at least one neighbour.")
    if k > available:
        remedy = f"lower {name}" if available > 0 else "add rows"
        raise ValueError(f"{name}={k} exceeds the {available} {what}; {remedy}.")
    return int(k)


def check_number(value: Any, name: str, *, may_be_zero: bool = False, unit: str = "") -> float:
    """Return a user's number as a float, or refuse it unless it is above 0."""
    valid = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (valid and (value > 0 or (may_be_zero and value == 0))):
        least = "0 or more" if may_be_zero else "above 0"
        raise ValueError(f"{name}={value!r} is out of range; pass a number {unit}{least}.")
    return float(value)


def check_option(value: Any, name: str, options: Collection[Any]) -> None:
    """Refuse a value that is not one of the options."""
    if not (value is None or isinstance(value, str | bool | np.bool_)) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name}={value!r} is unknown; choose from {listed}.")


def check_lengths(rows: int, given: int, name: str) -> None:
    """Refuse an argument whose length, `given`, is not the number of rows."""
    if rows != given:
        raise ValueError(
            f"Found inconsistent numbers of samples: {rows} rows, but {given} in {name}; "
            "pass one for each row."
        )


def require_memory(device: Device, size: float, what: str, remedy: str) -> None:
    """Refuse a result of `size` bytes that cannot fit."""
    if size > HOST_MEMORY and size > (available := device.available_bytes()):
        raise MemoryError(
            f"{what} would take about {size / 1e9:,.1f} GB, "
            f"and {available / 1e9:,.1f} GB is free; {remedy}."
        )
