"""The stored form of a fitted estimator: a format number, parameters and host arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.devices import HOST, Place, is_array, is_from, unwrap

FORMAT = 1


def on_host(value: Any) -> Any:
    """A parameter with its arrays, and a CUDA device object, in forms that load anywhere."""
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if is_from(value, "cupy.cuda", "Device"):
        return f"cuda:{value.id}"
    array = unwrap(value)[0]
    return HOST.put(array) if is_array(array) else value


def check_format(state: Mapping[str, Any]) -> None:
    if state.get("format") != FORMAT:
        raise ValueError(
            f"This model is stored in format {state.get('format')!r}, and this knn_array reads "
            f"format {FORMAT}; upgrade knn_array."
        )


def device_name(place: Place) -> str:
    return f"cuda:{place.device.id}" if place.is_cuda else "cpu"
