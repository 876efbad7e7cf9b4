"""The array type and device that an argument came in, and that its results go back to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy import jax
lazy import ml_dtypes
lazy import polars
lazy import torch

from .choosing import device_for_tensors, with_float64
from .context import warn_once
from .device import (
    HOST,
    Array,
    Device,
    cuda_device,
    device_of,
    is_array,
    is_dask,
    is_from,
    is_ml_dtype,
    is_sparse,
    why_no_cupy,
)

_DLPACK_CPU = 1


class Origin(NamedTuple):
    """The device that an argument came from, and the conversion of a result to its library."""

    device: Device
    wrap: Callable[[Array], Array] | None = None

    def give(self, result: Array) -> Array:
        """Return a result as this kind of array. Text, and sparse matrices, stay on the host."""
        if isinstance(result, np.ndarray) and (
            self == FROM_HOST or result.dtype.kind not in "biuf"
        ):
            return result
        if is_sparse(result):
            return result
        with self.device.active():
            result = self.device.put(result)
            return result if self.wrap is None else self.wrap(_exportable(result))


FROM_HOST = Origin(HOST)


def computed(value: Any) -> Any:
    """Compute a Dask array. Anything else is returned as it is."""
    return value.compute() if is_dask(value) else value


def unwrap(value: Any, keep_bfloat16: bool = False) -> tuple[Any, Origin]:
    """Return the array that a device works on, for a user's array, and where its results go.

    PyTorch and JAX arrays are viewed as NumPy or CuPy where they can be. An array on a device
    without float64 is copied to the host, and what is not an array comes from the host.

    bfloat16 and the narrower types become float32, or with `keep_bfloat16`, bfloat16. Either
    holds their values exactly.
    """
    if type(value) is np.ndarray and not is_ml_dtype(value.dtype):
        return value, FROM_HOST
    if is_from(value, "torch", "Tensor"):
        array, origin = _from_torch(value, keep_bfloat16)
    elif is_from(value, "jax", "Array"):
        array, origin = _from_jax(value)
    elif is_array(value):
        origin = Origin(with_float64(device_of(value)))
        array = origin.device.put(value)
    else:
        return readable_column(value), FROM_HOST
    if not is_ml_dtype(array.dtype):
        return array, origin
    with origin.device.active():
        if keep_bfloat16:
            return array.astype(ml_dtypes.bfloat16, copy=False), origin
        return origin.device.bfloat16_to_float32(array), origin


def on_host(value: Any) -> Any:
    """Return an array of any library as NumPy. Lists, frames and Dask arrays stay as they are."""
    array = unwrap(value)[0]
    return HOST.put(array) if is_array(array) else array


def has_ml_dtype(value: Any) -> bool:
    """Return whether an array of any library holds bfloat16, or a narrower type."""
    if is_from(value, "torch", "Tensor"):
        is_short_float = value.is_floating_point() and value.element_size() < 4
        return bool(is_short_float and value.dtype != torch.float16)
    return is_ml_dtype(getattr(value, "dtype", None))


def readable_column(value: Any) -> Any:
    """Rewrite a column that NumPy would misread. Anything else is returned as it is.

    NumPy has no 128-bit integers, and Arrow gives it a category in place of a missing one.
    """
    if is_from(getattr(value, "type", None), "pyarrow", "DictionaryType"):
        return value.cast(value.type.value_type)
    if is_from(value, "polars", "Series") and value.dtype in (polars.Int128, polars.UInt128):
        return value.to_list()
    return value


def _from_torch(value: Any, keep_bfloat16: bool) -> tuple[Array, Origin]:
    if value.device.type == "meta":
        raise TypeError("A tensor on the meta device has no values; load or compute them first.")
    if value.layout != torch.strided:
        raise TypeError("Sparse tensors are not supported; call .to_dense() first.")
    value = value.detach().resolve_conj().resolve_neg()
    device = device_for_tensors(value.device)
    if device.library == "torch":
        if has_ml_dtype(value):
            value = value.bfloat16() if keep_bfloat16 else value.float()
        return value, Origin(device)
    if device.is_host:
        value = value.cpu()
    with torch.cuda.device_of(value):  # PyTorch exports only from its own current device.
        if has_ml_dtype(value):
            return _view_bfloat16(value.bfloat16().view(torch.int16), torch.from_dlpack)
        return _view(value, torch.from_dlpack)


def _from_jax(value: Any) -> tuple[Array, Origin]:
    first = min(value.devices(), key=lambda device: device.id)
    is_cuda = "cuda" in first.client.platform_version.lower()
    if is_cuda and (reason := why_no_cupy()):
        warn_once(f"JAX's arrays are searched on the CPU, which is much slower: {reason}")
    if first.platform != "cpu" and (not is_cuda or why_no_cupy()):
        value = jax.device_put(value, jax.devices("cpu")[0])
    elif len(value.devices()) > 1:  # DLPack describes only one device's memory.
        value = jax.device_put(value, first)
    if has_ml_dtype(value):
        return _view_bfloat16(value.astype("bfloat16").view("int16"), _to_jax)
    return _view(value, _to_jax)


def _view(value: Any, wrap: Callable[[Array], Array]) -> tuple[Array, Origin]:
    kind, number = value.__dlpack_device__()
    # Pinned memory has a kind of its own.
    is_cpu = kind == _DLPACK_CPU or getattr(value, "is_cpu", False)
    device = HOST if is_cpu else cuda_device(number)
    with device.active():
        return device.xp.from_dlpack(value), Origin(device, wrap)


def _view_bfloat16(bits: Any, wrap: Callable[[Array], Array]) -> tuple[Array, Origin]:
    """NumPy's DLPack has no bfloat16, so the values cross as int16."""
    array, origin = _view(bits, wrap)
    return array.view(ml_dtypes.bfloat16), origin


def _exportable(array: Array) -> Array:
    return array if array.flags.c_contiguous and array.ndim else array.copy()[...]


def _to_jax(array: Array) -> Array:
    with jax.enable_x64(True):  # Otherwise JAX would round the distances to float32.
        return jax.numpy.from_dlpack(array)
