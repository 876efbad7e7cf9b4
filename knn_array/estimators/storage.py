"""The stored form of a fitted estimator: a format number, parameters and host arrays."""

from typing import Any

import numpy as np

from ..devices.device import is_from
from ..devices.origins import on_host

# Models are stored in this format.
FORMAT = 4


def with_host_arrays(value: Any) -> Any:
    """Return a parameter with its arrays in NumPy and its devices by name, to load anywhere."""
    if isinstance(value, dict):
        return {key: with_host_arrays(item) for key, item in value.items()}
    if type(value) in (list, tuple) and any(map(_is_device, value[:1])):
        return type(value)(map(with_host_arrays, value))
    if is_from(value, "cupy.cuda", "Device"):
        return f"cuda:{value.id}"
    if is_from(value, "torch", "device"):
        return str(value)
    return on_host(value)


def _is_device(value: Any) -> bool:
    return is_from(value, "cupy.cuda", "Device") or is_from(value, "torch", "device")


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Return a stored state in the current format, or refuse a newer format."""
    if state.get("format") == 1:  # No row could be removed in format 1.
        state = {**state, "format": 2, "numbers": np.empty(0, np.int64), "gone": 0}
    if state.get("format") == 2:  # No keys could be stored in format 2.
        state = {**state, "format": 3, "keys": {}}
    if state.get("format") == 3:  # No table of mixed columns could be fitted in format 3.
        state = {**state, "format": 4, "coding": None}
    if state.get("format") != FORMAT:
        raise ValueError(
            f"This model is stored in format {state.get('format')!r}, and this knn_array reads "
            f"formats up to {FORMAT}; upgrade knn_array."
        )
    return _as_jaccard(state) if _is_tanimoto_of_negatives(state) else state


def _is_tanimoto_of_negatives(state: dict[str, Any]) -> bool:
    """Return whether a model was stored with negative values, when tanimoto meant jaccard."""
    if "references" not in state or state["metric"][0] != "tanimoto":
        return False
    rows = state["references"]
    return bool(rows.size and rows.min() < 0)


def _as_jaccard(state: dict[str, Any]) -> dict[str, Any]:
    """Return a stored state with its metric renamed to jaccard."""
    attributes = state["attributes"] | {"metric": "jaccard", "effective_metric_": "jaccard"}
    return state | {"metric": ("jaccard", *state["metric"][1:]), "attributes": attributes}
