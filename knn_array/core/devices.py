"""Where arrays live, and how they move between libraries and devices."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any

CUDA_REMEDY = (
    'Install it with pip install "knn_array[cuda12]" (or [cuda13], to match your driver) '
    'on a machine with an NVIDIA GPU, or use device="cpu".'
)
_DLPACK_CPU = 1


@dataclass(frozen=True)
class Place:
    """An array namespace and one of its devices. Every allocation goes through one."""

    xp: Any
    device: Any

    @property
    def is_host(self) -> bool:
        return self.xp is np

    @property
    def is_cuda(self) -> bool:
        return str(self.xp.__name__).endswith("cupy")

    def __hash__(self) -> int:
        return hash((self.xp, str(self.device)))

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the current device. CuPy computes on the current one, not the array's."""
        return type(self.device)(self.device.id) if self.is_cuda else contextlib.nullcontext()

    def put(self, array: Array) -> Array:
        """The array on this device, copied only if it is elsewhere."""
        source = place_of(array)
        if source == self:
            return array
        if not source.is_host and source.xp is not self.xp:
            array = array.get() if source.is_cuda else np.from_dlpack(array)
        if self.is_host:
            return array
        if isinstance(array, np.ndarray):
            array = np.asarray(array, dtype=self.storable(array.dtype), order="C")
        with self.active():
            return self.xp.asarray(array, device=self.device)

    def storable(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The nearest NumPy dtype that this device holds, with the same float64 values."""
        if dtype.kind == "f" and dtype.itemsize not in ((2, 4, 8) if self.is_cuda else (4, 8)):
            return np.dtype(np.float32 if dtype.itemsize == 2 else np.float64)
        return dtype.newbyteorder("=")

    def full(self, shape: int | tuple[int, ...], value: float, dtype: Any = None) -> Array:
        dtype = self.xp.float64 if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def arange(self, start: int, stop: int, step: int = 1) -> Array:
        return self.xp.arange(start, stop, step, dtype=self.xp.int64, device=self.device)

    def widen(self, values: Array) -> Array:
        """The same values as float64."""
        if self.is_cuda and values.dtype == np.float32:
            return widen_by_bits(self.xp, values)
        return self.xp.astype(values, self.xp.float64, copy=False)

    def gather(self, values: Array, ids: Array) -> Array:
        """values[ids] on the first axis, for ids of any shape."""
        if self.is_host:
            # take is the faster, but it first copies an array that is not contiguous.
            return values.take(ids, axis=0) if values.flags.c_contiguous else values[ids]
        xp = self.xp
        taken = xp.take(values, xp.reshape(ids, (-1,)), axis=0)
        return xp.reshape(taken, (*ids.shape, *values.shape[1:]))

    def pick(self, values: Array, columns: Array) -> Array:
        """values[i, columns[i, j]] for every i and j."""
        count, width = values.shape
        if self.is_host and not values.flags.c_contiguous:
            return values[np.arange(count)[:, None], columns]
        if count > 1 and width:
            columns = columns + self.arange(0, count * width, width)[:, None]
        return self.gather(self.xp.reshape(values, (count * width,)), columns)

    def compact(self, array: Array) -> Array:
        """The array with its rows one after another, copied only if they are not."""
        if self.is_host or self.is_cuda:
            return array if array.flags.c_contiguous else array.copy(order="C")
        return array

    def squares(self, points: Array) -> Array:
        """Each row's squared length, summed in any order: for screens, never for an answer."""
        return np.vecdot(points, points) if self.is_host else self.xp.sum(points * points, axis=1)

    def clip(self, values: Array, low: float, high: float) -> Array:
        """The compatibility layer's `clip` synchronises a GPU."""
        if self.is_host:
            return values.clip(low, high)
        return self.xp.minimum(self.xp.maximum(values, low), high)

    def free_bytes(self) -> int | None:
        """Memory that new arrays can use, on a device that has less than the host."""
        if not self.is_cuda:
            return None
        with self.active():
            pooled = sys.modules["cupy"].get_default_memory_pool().free_bytes()
            return int(self.device.mem_info[0] + pooled)


HOST = Place(np, "cpu")


def widen_by_bits(xp: Any, values: Array) -> Array:
    """float32 to float64 with subnormals kept: CuPy compiles its kernels to flush them."""
    bits = values.view(xp.int32)
    magnitude = bits & 0x7FFFFFFF
    subnormal = xp.where(bits < 0, -magnitude, magnitude).astype(xp.float64) * 2.0**-149
    return xp.where(magnitude < 0x800000, subnormal, values.astype(xp.float64))


def is_from(value: object, module: str, name: str) -> bool:
    """isinstance, without importing a library that the user has not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    return hasattr(value, "__array_namespace__") or is_from(value, "cupy", "ndarray")


def place_of(array: Array) -> Place:
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    import array_api_compat

    return Place(array_api_compat.array_namespace(array), array_api_compat.device(array))


def cuda_place(number: int | None) -> Place:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(f"CUDA needs CuPy, which cannot be imported. {CUDA_REMEDY}") from error
    if not cupy.is_available():
        raise RuntimeError(f"CuPy finds no CUDA GPU or driver here. {CUDA_REMEDY}")
    count = cupy.cuda.runtime.getDeviceCount()
    if number is not None and number >= count:
        raise RuntimeError(f"There is no cuda:{number}; choose from cuda:0 to cuda:{count - 1}.")
    import array_api_compat.cupy

    return Place(array_api_compat.cupy, cupy.cuda.Device(number))


def named_place(device: Any) -> Place:
    """The place that a `device=` argument names."""
    if is_from(device, "array_api_strict", "Device"):
        return Place(sys.modules["array_api_strict"], device)
    if is_from(device, "cupy.cuda", "Device"):
        return cuda_place(device.id)
    kind, colon, number = str(device).partition(":")
    if kind == "cpu" and not colon:
        return HOST
    if kind == "cuda" and (not colon or number.isdecimal()):
        return cuda_place(int(number) if colon else None)
    raise ValueError(f'device={device!r} is unknown; use "cpu", "cuda" or "cuda:1".')


def nearest_place(name: str) -> Place:
    """The stored device, or else any GPU, or else the CPU. The answers are the same on each."""
    for candidate in (name, name.partition(":")[0]):
        try:
            return named_place(candidate)
        except RuntimeError:
            continue
    return HOST


def require_float64(place: Place) -> None:
    if place.is_host or place.is_cuda:
        return
    if "float64" not in place.xp.__array_namespace_info__().dtypes(device=place.device):
        raise TypeError(_no_float64(place.device))


def work_place(device: Any, references: Place) -> Place:
    place = references if device is None else named_place(device)
    require_float64(place)
    return place


def _no_float64(device: object) -> str:
    return f"Exact distances need float64, which {device} lacks; move the arrays to a CPU or CUDA."


@dataclass(frozen=True)
class Origin:
    """The array type and device that an argument came in, and that its results go back to."""

    place: Place
    wrap: Callable[[Array], Array] | None = None

    def give(self, result: Array) -> Array:
        if isinstance(result, np.ndarray) and result.dtype.kind not in "biuf":
            return result
        result = self.place.put(result)
        return result if self.wrap is None else self.wrap(result)


FROM_HOST = Origin(HOST)


def unwrap(value: Any) -> tuple[Any, Origin]:
    """View PyTorch and JAX arrays as NumPy or CuPy. Anything else is returned as it is."""
    if type(value) is np.ndarray:
        return value, FROM_HOST
    if is_from(value, "torch", "Tensor"):
        if value.device.type not in ("cpu", "cuda"):
            raise TypeError(_no_float64(value.device))
        torch = sys.modules["torch"]
        if value.layout != torch.strided:
            raise TypeError("Sparse tensors are not supported; call .to_dense() first.")
        if value.is_floating_point() and value.element_size() < 4 and value.dtype != torch.float16:
            value = value.float()
        return _view(value.detach().resolve_conj().resolve_neg(), _to_torch)
    if is_from(value, "jax", "Array"):
        if value.dtype.kind == "V":  # bfloat16 and the 8-bit floats
            value = value.astype("float32")
        return _view(value, _to_jax)
    if not is_array(value):
        return value, FROM_HOST
    place = place_of(value)
    require_float64(place)
    return value, Origin(place)


def _view(value: Any, wrap: Callable[[Array], Array]) -> tuple[Array, Origin]:
    kind, number = value.__dlpack_device__()
    on_host = kind == _DLPACK_CPU or getattr(value, "is_cpu", False)  # pinned memory has a kind
    place = HOST if on_host else cuda_place(number)
    with place.active():
        return place.xp.from_dlpack(value), Origin(place, wrap)


def _compact(array: Array) -> Array:
    return array if array.flags.c_contiguous and array.ndim else array.copy()[...]


def _to_torch(array: Array) -> Array:
    return sys.modules["torch"].from_dlpack(_compact(array))


def _to_jax(array: Array) -> Array:
    jax = sys.modules["jax"]
    with jax.enable_x64(True):  # otherwise JAX rounds the distances to float32
        return jax.numpy.from_dlpack(_compact(array))
