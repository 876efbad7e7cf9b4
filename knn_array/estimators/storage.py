"""The stored form of a fitted estimator: a format number, parameters and host arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..devices.origins import on_host
from ..devices.places import is_from

FORMAT = 1


def portable(value: Any) -> Any:
    """A parameter with its arrays, and a CUDA device object, in forms that load anywhere."""
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    if is_from(value, "cupy.cuda", "Device"):
        return f"cuda:{value.id}"
    return on_host(value)


def check_format(state: Mapping[str, Any]) -> None:
    if state.get("format") != FORMAT:
        raise ValueError(
            f"This model is stored in format {state.get('format')!r}, and this knn_array reads "
            f"format {FORMAT}; upgrade knn_array."
        )
