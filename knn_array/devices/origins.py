"""The array type and device that an argument came in, and that its results go back to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy import jax
lazy import torch

from .places import (
    HOST,
    Array,
    Place,
    cuda_place,
    is_array,
    is_from,
    no_float64,
    place_of,
    require_float64,
)

_DLPACK_CPU = 1


class Origin(NamedTuple):
    place: Place
    wrap: Callable[[Array], Array] | None = None

    def give(self, result: Array) -> Array:
        """Labels that are not numbers stay in NumPy."""
        if isinstance(result, np.ndarray) and (
            self == FROM_HOST or result.dtype.kind not in "biuf"
        ):
            return result
        with self.place.active():
            result = self.place.put(result)
            return result if self.wrap is None else self.wrap(_exportable(result))


FROM_HOST = Origin(HOST)


def unwrap(value: Any) -> tuple[Any, Origin]:
    """View PyTorch and JAX arrays as NumPy or CuPy. Anything else is returned as it is."""
    if type(value) is np.ndarray:
        return value, FROM_HOST
    if is_from(value, "torch", "Tensor"):
        return _from_torch(value)
    if is_from(value, "jax", "Array"):
        return _from_jax(value)
    if not is_array(value):
        return value, FROM_HOST
    place = place_of(value)
    require_float64(place)
    if place.is_cuda and value.dtype.name == "bfloat16":
        with place.active():  # the upper half of a float32; a cast would flush its subnormals
            value = (value.view("uint16").astype("uint32") << 16).view("float32")
    return value, Origin(place)


def on_host(value: Any) -> Any:
    """An array of any library as NumPy. Anything else is returned as it is."""
    array = unwrap(value)[0]
    return HOST.put(array) if is_array(array) else value


def _from_torch(value: Any) -> tuple[Array, Origin]:
    if value.device.type not in ("cpu", "cuda"):
        raise no_float64(value.device)
    if value.layout != torch.strided:
        raise TypeError("Sparse tensors are not supported; call .to_dense() first.")
    if value.is_floating_point() and value.element_size() < 4 and value.dtype != torch.float16:
        value = value.float()
    with torch.cuda.device_of(value):  # PyTorch exports only from its own current device.
        return _view(value.detach().resolve_conj().resolve_neg(), torch.from_dlpack)


def _from_jax(value: Any) -> tuple[Array, Origin]:
    if value.dtype.kind == "V":  # bfloat16 and the 8-bit floats
        value = value.astype("float32")
    if len(value.devices()) > 1:  # DLPack describes one device's memory
        value = jax.device_put(value, min(value.devices(), key=lambda d: d.id))
    return _view(value, _to_jax)


def _view(value: Any, wrap: Callable[[Array], Array]) -> tuple[Array, Origin]:
    kind, number = value.__dlpack_device__()
    is_cpu = kind == _DLPACK_CPU or getattr(value, "is_cpu", False)  # pinned memory has a kind
    place = HOST if is_cpu else cuda_place(number)
    with place.active():
        return place.xp.from_dlpack(value), Origin(place, wrap)


def _exportable(array: Array) -> Array:
    return array if array.flags.c_contiguous and array.ndim else array.copy()[...]


def _to_jax(array: Array) -> Array:
    with jax.enable_x64(True):  # otherwise JAX rounds the distances to float32
        return jax.numpy.from_dlpack(array)
