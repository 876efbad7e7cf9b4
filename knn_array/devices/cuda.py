"""A GPU as a place. Work there is queued on the calling thread's current stream."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import array_api_compat.cupy
lazy import cupy
lazy import cupyx

from .places import Array, Place, is_ml_dtype

# These packages bring CuPy and the parts of the toolkit that it needs, for each major CUDA version.
PACKAGES = frozendict(
    {
        12: "cupy-cuda12x triton nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12 "
        "nvidia-cuda-runtime-cu12 nvidia-curand-cu12",
        13: "cupy-cuda13x triton nvidia-cublas nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-curand",
    }
)
# How CuPy and its library finder say that a part of the CUDA toolkit is absent.
ABSENT_PARTS = ("DynamicLibNotFoundError", "CUDA headers", "cannot open source file")


@functools.cache
def _require_gpu() -> None:
    try:
        available = cupy.is_available()
    except ImportError as error:
        raise RuntimeError(
            "CUDA needs CuPy, which cannot be imported. From a checkout, run pip install "
            '".[cuda12]", or ".[cuda13]" for a CUDA 13 driver. Without a checkout, run pip install '
            f'{PACKAGES[12]}. Or use device="cpu".'
        ) from error
    if not available:
        raise RuntimeError(
            'device="cuda" needs a GPU and its driver, and CuPy finds none; check with '
            'nvidia-smi, or use device="cpu".'
        )


def current_number() -> int:
    _require_gpu()
    return int(cupy.cuda.runtime.getDevice())


def device_count() -> int:
    _require_gpu()
    return int(cupy.cuda.runtime.getDeviceCount())


_PLACES: dict[int, Cuda] = {}


def numbered(number: int) -> Cuda:
    if number not in _PLACES:
        if number >= (count := device_count()):
            raise RuntimeError(
                f"There is no cuda:{number}; choose from cuda:0 to cuda:{count - 1}."
            )
        _PLACES.setdefault(number, Cuda(number))
    return _PLACES[number]


class Cuda(Place):
    is_cuda = True
    float_sizes = (2, 4, 8)

    def __init__(self, number: int) -> None:
        super().__init__(array_api_compat.cupy, cupy.cuda.Device(number))
        self.name = f"cuda:{number}"

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """CuPy computes on the current device, not on the array's."""
        return cupy.cuda.Device(self.device.id)

    def wait(self) -> None:
        with self.active():
            cupy.cuda.get_current_stream().synchronize()

    def empty(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        """A call makes many small arrays, and the compatibility layer would double their cost."""
        if cupy.cuda.runtime.getDevice() != self.device.id:
            return super().empty(shape, dtype)
        return cupy.ndarray(shape, np.float64 if dtype is None else dtype)

    def free_bytes(self) -> int:
        with self.active():
            return int(self.device.mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    def explained(self, error: Exception) -> Exception | None:
        if any(part in repr(error) for part in ABSENT_PARTS):
            major = cupy.cuda.runtime.runtimeGetVersion() // 1000
            return RuntimeError(
                f"A part of the CUDA toolkit is missing ({str(error).splitlines()[0]}). "
                f"Install it with pip install {PACKAGES[major]}."
            )
        try:
            self.wait()
        except cupy.cuda.runtime.CUDARuntimeError as fault:
            return RuntimeError(
                f"{self.name} has faulted ({fault}), and CUDA cannot recover within this process. "
                'Restart it. If the fault returns, pass algorithm="portable" and report it.'
            )
        return None

    def _receive(self, array: Array, source: Place) -> Array:
        if not source.is_cuda:
            return super()._receive(array, source)
        with source.active():
            array = source.compact(array)
        source.wait()
        with self.active():
            copy = self.empty(array.shape, array.dtype)
            copy.data.copy_from_device_async(
                array.data, array.nbytes, cupy.cuda.get_current_stream()
            )
        self.wait()  # the source's memory may be used again as soon as this returns
        return copy

    def download(self, array: Array) -> Array:
        with self.active():
            return array.get()

    def download_all(self, arrays: Sequence[Array]) -> list[Array]:
        """With one wait."""
        pinned = [cupyx.empty_pinned(array.shape, array.dtype) for array in arrays]
        for array, target in zip(arrays, pinned, strict=True):
            array.get(out=target, blocking=False)
        self.wait()
        return pinned

    @functools.cached_property
    def _copy_stream(self) -> Any:
        """One for the device, since CuPy pools memory by stream."""
        return cupy.cuda.Stream(non_blocking=True)

    def upload(self, array: Array) -> Array:
        """Through pinned memory and on a stream of its own, so that it overlaps other work."""
        if not isinstance(array, np.ndarray):
            return self.put(array)
        with self.active(), self._copy_stream as stream:
            pinned = cupyx.empty_pinned(array.shape, self.storable(array.dtype))
            pinned[...] = array
            uploaded = self.empty(array.shape, pinned.dtype)
            uploaded.set(pinned, stream=stream)
            stream.synchronize()
        return uploaded

    def storable(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype if is_ml_dtype(dtype) else super().storable(dtype)

    def bfloat16_to_float32(self, values: Array) -> Array:
        """A cast would flush subnormals, so the bits become the upper half of a float32."""
        return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)

    def widen(self, values: Array) -> Array:
        if is_ml_dtype(values.dtype):
            values = self.bfloat16_to_float32(values)
        if values.dtype == np.float32:
            return widen_by_bits(self.xp, values)
        return super().widen(values)

    def compact(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy(order="C")


def widen_by_bits(xp: Any, values: Array) -> Array:
    """float32 to float64 with subnormals kept: CuPy compiles its kernels to flush them."""
    bits = values.view(xp.int32)
    magnitude = bits & 0x7FFFFFFF
    subnormal = xp.where(bits < 0, -magnitude, magnitude).astype(xp.float64) * 2.0**-149
    return xp.where(magnitude < 0x800000, subnormal, values.astype(xp.float64))
