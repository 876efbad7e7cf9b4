"""The stored form of a fitted estimator: a format number, parameters and host arrays."""

from typing import Any

import numpy as np

from ..devices.origins import on_host
from ..devices.places import is_from

FORMAT = 2


def portable(value: Any) -> Any:
    """A parameter with its arrays, and a CUDA device object, in forms that load anywhere."""
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    if is_from(value, "cupy.cuda", "Device"):
        return f"cuda:{value.id}"
    return on_host(value)


def current(state: dict[str, Any]) -> dict[str, Any]:
    """The state in today's format."""
    if state.get("format") == 1:  # no row could be removed
        state = {**state, "numbers": np.empty(0, np.int64), "gone": 0}
    elif state.get("format") != FORMAT:
        raise ValueError(
            f"This model is stored in format {state.get('format')!r}, and this knn_array reads "
            f"formats up to {FORMAT}; upgrade knn_array."
        )
    return _as_jaccard(state) if _is_tanimoto_of_negatives(state) else state


def _is_tanimoto_of_negatives(state: dict[str, Any]) -> bool:
    """Such a model was stored when tanimoto was another name for jaccard, which takes any sign."""
    if "references" not in state or state["metric"][0] != "tanimoto":
        return False
    rows = state["references"]
    return bool(rows.size and rows.min() < 0)


def _as_jaccard(state: dict[str, Any]) -> dict[str, Any]:
    attributes = state["attributes"] | {"metric": "jaccard", "effective_metric_": "jaccard"}
    return state | {"metric": ("jaccard", *state["metric"][1:]), "attributes": attributes}
