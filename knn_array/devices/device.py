"""Devices: each is an array library and one place where it keeps arrays.

Every allocation and transfer goes through a Device. A function marked `@primitive` has one
definition in the Array API, which a device's engine may override with a faster form.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
lazy import array_api_compat.cupy as cupy_namespace
lazy import array_api_compat.torch as torch_namespace
lazy import cupy
lazy import cupyx
lazy import ml_dtypes
lazy import psutil
lazy import torch

from .blas import matmul
from .threads import CALL, parallel_map, split, uninterrupted
lazy from . import pytorch


def primitive[F: Callable[..., Any]](definition: F) -> F:
    """Mark a function that an engine may override, unless the call's algorithm is "portable".

    Its first argument is a Device, and its others are positional. An override must give the same
    bits as the definition, and tests/test_overrides.py holds each to that.
    """

    @functools.wraps(definition)
    def dispatch(device: Any, *arguments: Any) -> Any:
        if CALL.algorithm == "portable":
            return definition(device, *arguments)
        return device.overrides.get(dispatch, definition)(device, *arguments)

    return cast(F, dispatch)


def standard[F: Callable[..., Any]](function: F) -> F:
    """Return a primitive's own definition, for the cases that an override leaves to it."""
    return cast(F, vars(function)["__wrapped__"])


class Overrides(dict[Callable[..., Any], Callable[..., Any]]):
    """A table from each primitive to its faster form in one array library."""

    def of[F: Callable[..., Any]](self, function: Callable[..., Any]) -> Callable[[F], F]:
        """Return a decorator that enters its function as the faster form of `function`."""

        def enter(faster: F) -> F:
            self[function] = faster
            return faster

        return enter


type Array = Any
# A model is on one device, or on several GPUs of which the first takes its queries.
type Devices = tuple[Device, ...]

# A pass over the data takes this many elements at a time, so that its temporaries stay in cache.
BLOCK_ELEMENTS = 1 << 18
# A device has no such cache, and larger blocks than this save it no more launches.
DEVICE_ELEMENTS = 1 << 24
# One element of a block may have this many bytes of float64 temporaries at once.
ELEMENT_BYTES = 64
_NO_CONTEXT = contextlib.nullcontext()


class Device:
    """Any Array API device. There is one object for each, so they compare by identity."""

    is_host = is_cuda = False
    name = "cpu"  # A stored model goes back to the device with this name.
    float_sizes: tuple[int, ...] = (4, 8)

    def __init__(self, xp: Any, handle: Any) -> None:
        self.xp = xp
        self.handle = handle
        self.library: str = xp.__name__.rpartition(".")[2]
        self.overrides = Overrides()  # The device's engine replaces these.

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the current device, in a library that has one."""
        return _NO_CONTEXT

    def wait(self) -> None:
        """Wait for the work that this thread has queued here."""

    def free_bytes(self) -> int | None:
        """Return the free memory of a device that has its own, and otherwise None."""
        return None

    def reclaim(self, wanted: float) -> int | None:
        """Like `free_bytes`. If fewer are free than `wanted`, PyTorch's cache is emptied."""
        return self.free_bytes()

    def available_bytes(self) -> int:
        """Return the memory that a result on this device can use."""
        if (free := self.reclaim(math.inf)) is not None:
            return free
        return uninterrupted(lambda: psutil.virtual_memory().available + psutil.swap_memory().free)

    def explained(self, error: Exception) -> Exception | None:
        """Return a clearer error, if this one comes from a broken device or installation."""
        return None

    def put(self, array: Array) -> Array:
        """Return the array on this device. It is copied only if it is elsewhere."""
        if type(array) is np.ndarray and self.is_host:
            return array
        source = device_of(array)
        return array if source is self else self._receive(array, source)

    def _receive(self, array: Array, source: Device) -> Array:
        if source.xp is not self.xp:
            array = source.download(array)
            array = np.asarray(array, dtype=self.storable(array.dtype), order="C")
        with self.active():
            return self.xp.asarray(array, device=self.handle)

    def download(self, array: Array) -> Array:
        return np.from_dlpack(array)

    def download_into(self, array: Array, out: Array) -> None:
        """Copy an array from this device into a NumPy array of its shape."""
        out[...] = self.download(array)

    def download_all(self, arrays: Sequence[Array]) -> list[Array]:
        return [self.download(array) for array in arrays]

    def upload(self, array: Array) -> Array:
        """Like `put`, from any thread. Wait for the work on the result before dropping it."""
        return self.put(array)

    def storable(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the nearest NumPy dtype that this device holds, with the same float64 values."""
        if dtype.kind in "fV" and dtype.itemsize not in self.float_sizes:
            return np.dtype(np.float32 if dtype.itemsize == 2 else np.float64)
        return dtype.newbyteorder("=")

    def block_elements(self, cached: int = BLOCK_ELEMENTS) -> int:
        """Return how many elements to work on at once. `cached` would suit a CPU's cache."""
        return max(1, min(DEVICE_ELEMENTS, CALL.memory // ELEMENT_BYTES))

    def map_blocks[R](self, function: Callable[[slice], R], count: int, width: int) -> list[R]:
        """Return function(block) for each block of `count` rows of `width` values."""
        return [function(block) for block in split(count, self.block_elements() // width)]

    def empty(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        """Allocate an array, of float64 by default."""
        dtype = self.xp.float64 if dtype is None else dtype
        return self.xp.empty(shape, dtype=dtype, device=self.handle)

    def full(self, shape: int | tuple[int, ...], value: float, dtype: Any = None) -> Array:
        """Allocate an array filled with `value`, of float64 by default."""
        dtype = self.xp.float64 if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.handle)

    def arange(self, start: int, stop: int, step: int = 1) -> Array:
        return self.xp.arange(start, stop, step, dtype=self.xp.int64, device=self.handle)

    def widen(self, values: Array) -> Array:
        """Return the same values as float64."""
        return self.xp.astype(values, self.xp.float64, copy=False)

    def bfloat16_to_float32(self, values: Array) -> Array:
        """Convert bfloat16, or a narrower type, which only NumPy and CuPy arrays can hold."""
        return values.astype(np.float32)

    def compact(self, array: Array) -> Array:
        """Return the array with its rows one after another. It is copied only if they are not."""
        return array

    def gather(self, values: Array, ids: Array) -> Array:
        """Return values[ids] along the first axis, for ids of any shape."""
        taken = self.xp.take(values, self.xp.reshape(ids, (-1,)), axis=0)
        return self.xp.reshape(taken, (*ids.shape, *values.shape[1:]))

    @primitive
    def pick(self, values: Array, columns: Array) -> Array:
        """Return values[i, columns[i, j]] for every i and j."""
        count, width = values.shape
        if count > 1 and width:
            columns = columns + self.arange(0, count * width, width)[:, None]
        return self.gather(self.xp.reshape(values, (count * width,)), columns)

    @primitive
    def read(self, values: Array, scaling: Array | None) -> Array:
        """Return rows as float64, each less its scaling[0] and divided by its scaling[1]."""
        values = self.widen(values)
        if scaling is None:
            return values
        values = values - scaling[..., :1]
        values /= scaling[..., 1:]
        return values

    @primitive
    def elementwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Call function(xp, *arrays), which an engine may fuse. It may use only what a fold may.

        The arrays are float64, and have the first one's shape or are columns beside it.
        """
        return function(self.xp, *arrays)

    @primitive
    def clip(self, values: Array, low: float, high: float) -> Array:
        """Clip the values, perhaps in place.

        The compatibility layer's `clip` would wait for a GPU.
        """
        return self.xp.minimum(self.xp.maximum(values, low), high)

    @primitive
    def squares(self, points: Array) -> Array:
        """Return each row's squared length.

        It is summed in any order, so only screens may use it.
        """
        return self.xp.sum(points * points, axis=1)

    def product(self, left: Array, right: Array) -> Array:
        """Return left @ right. It is summed in any order, so only screens may use it."""
        return left @ right


class Host(Device):
    """The device of NumPy arrays."""

    is_host = True

    def _receive(self, array: Array, source: Device) -> Array:
        return source.download(array)

    def download(self, array: Array) -> Array:
        return array

    def block_elements(self, cached: int = BLOCK_ELEMENTS) -> int:
        return cached

    def map_blocks[R](self, function: Callable[[slice], R], count: int, width: int) -> list[R]:
        return parallel_map(function, split(count, BLOCK_ELEMENTS // width))

    def widen(self, values: Array) -> Array:
        return values.astype(np.float64, copy=False)

    def gather(self, values: Array, ids: Array) -> Array:
        """`take` is the faster, but it first copies a whole array that is not contiguous."""
        return values.take(ids, axis=0) if values.flags.c_contiguous else values[ids]

    def product(self, left: Array, right: Array) -> Array:
        """BLAS is held to the calling thread, because the call's own threads fill the cores."""
        return matmul(left, right)

    def compact(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy(order="C")


HOST = Host(np, "cpu")


def is_from(value: object, module: str, name: str) -> bool:
    """Like isinstance, without importing a library that the user has not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dask(value: object) -> bool:
    """Return whether the value is a Dask array."""
    return type(value) is not np.ndarray and is_from(value, "dask.array", "Array")


def is_array(value: object) -> bool:
    """Return whether the value is an array whose elements exist now, as Dask's do not."""
    if hasattr(value, "__array_namespace__"):
        return not is_dask(value)
    return is_from(value, "cupy", "ndarray") or is_from(value, "torch", "Tensor")


def size_of(array: Array) -> int:
    """Return the number of elements. PyTorch's `size` is a method, unlike the standard's."""
    return math.prod(array.shape)


def is_ml_dtype(dtype: Any) -> bool:
    """Return whether the dtype is bfloat16, or another real type that ml_dtypes adds to NumPy."""
    is_user_defined = getattr(dtype, "isbuiltin", 0) == 2
    return is_user_defined and dtype.type.__module__ == "ml_dtypes" and dtype.kind != "c"


def is_sparse(value: object) -> bool:
    """Return whether the value is a sparse matrix or array of SciPy or CuPy."""
    return hasattr(value, "tocsr") and hasattr(value, "nnz")


standard_device = functools.cache(Device)


def device_of(array: Array) -> Device:
    """Return the device that holds an array."""
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    if is_from(array, "cupy", "ndarray"):
        return cuda_device(array.device.id)
    if is_sparse(array):
        return device_of(array.data) if array.format in ("csr", "csc", "coo") else HOST
    if is_from(array, "torch", "Tensor"):
        return torch_device(array.device)
    return standard_device(array.__array_namespace__(), array.device)


def cuda_device(number: int | None) -> Device:
    """Return the GPU with that number, or with None the current one."""
    return _numbered_gpu(_current_gpu() if number is None else number)


# These packages bring CuPy and the parts of the toolkit that it needs, for each major CUDA version.
PACKAGES = frozendict(
    {
        12: "cupy-cuda12x triton nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12 "
        "nvidia-cuda-runtime-cu12 nvidia-curand-cu12",
        13: "cupy-cuda13x triton nvidia-cublas nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-curand",
    }
)
# A smaller array comes to the host sooner without pinned memory.
FEWEST_PINNED_BYTES = 1 << 20
# One piece of a download has at most this many bytes, since CuPy keeps pinned memory for reuse.
MOST_PINNED_BYTES = 1 << 26
# These words in an error of CuPy's mean that a part of the CUDA toolkit is absent.
ABSENT_PARTS = ("DynamicLibNotFoundError", "CUDA headers", "cannot open source file")


@functools.cache
def why_no_cupy() -> str | None:
    """Return the reason that CuPy can use no GPU here, with its remedy, if there is one."""
    try:
        available = cupy.is_available()
    except ImportError as error:
        return (
            f"CUDA needs CuPy, which cannot be imported ({error}). From a checkout, run pip "
            'install ".[cuda12]", or ".[cuda13]" for a CUDA 13 driver. Without a checkout, run pip '
            f'install {PACKAGES[12]}. Or use device="cpu".'
        )
    except RuntimeError:  # The driver is absent or too old.
        available = False
    if available:
        return None
    return (
        'device="cuda" needs a GPU and its driver, and CuPy finds none; check with '
        'nvidia-smi, or use device="cpu".'
    )


def _require_gpu() -> None:
    if reason := why_no_cupy():
        raise RuntimeError(reason)


def _current_gpu() -> int:
    _require_gpu()
    return int(cupy.cuda.runtime.getDevice())


def device_count() -> int:
    """Return the number of GPUs, or raise if there is none."""
    _require_gpu()
    return int(cupy.cuda.runtime.getDeviceCount())


_GPUS: dict[int, Cuda] = {}


def _numbered_gpu(number: int) -> Cuda:
    if number not in _GPUS:
        if number >= (count := device_count()):
            raise RuntimeError(
                f"There is no cuda:{number}; choose from cuda:0 to cuda:{count - 1}."
            )
        _GPUS.setdefault(number, Cuda(number))
    return _GPUS[number]


class Cuda(Device):
    """One GPU. Work there is queued on the calling thread's current stream."""

    is_cuda = True
    float_sizes = (2, 4, 8)

    def __init__(self, number: int) -> None:
        super().__init__(cupy_namespace, cupy.cuda.Device(number))
        self.name = f"cuda:{number}"

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """CuPy computes on the current device, not on the array's."""
        return cupy.cuda.Device(self.handle.id)

    def wait(self) -> None:
        with self.active():
            cupy.cuda.get_current_stream().synchronize()

    def empty(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        """A call makes many small arrays, and the compatibility layer would double their cost."""
        if cupy.cuda.runtime.getDevice() != self.handle.id:
            return super().empty(shape, dtype)
        return cupy.ndarray(shape, np.float64 if dtype is None else dtype)

    def free_bytes(self) -> int:
        with self.active():
            return int(self.handle.mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    def reclaim(self, wanted: float) -> int:
        free = self.free_bytes()
        if free >= wanted or "torch" not in sys.modules:
            return free
        torch.cuda.empty_cache()  # This does nothing unless PyTorch has used CUDA.
        return self.free_bytes()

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

    def _receive(self, array: Array, source: Device) -> Array:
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
        self.wait()  # The source's memory may be used again as soon as this returns.
        return copy

    def download(self, array: Array) -> Array:
        if array.nbytes < FEWEST_PINNED_BYTES:
            with self.active():
                return array.get()
        out = np.empty(array.shape, array.dtype)
        self.download_into(array, out)
        return out

    def download_into(self, array: Array, out: Array) -> None:
        """A large array crosses in pieces through pinned memory, which the host's threads empty."""
        if array.nbytes < FEWEST_PINNED_BYTES:
            return super().download_into(array, out)
        with self.active():
            for rows in split(len(array), MOST_PINNED_BYTES * len(array) // array.nbytes):
                _copy_in_parallel(self.download_all([array[rows]])[0], out[rows])

    def download_all(self, arrays: Sequence[Array]) -> list[Array]:
        """Copy several arrays to the host, with one wait."""
        pinned = [cupyx.empty_pinned(array.shape, array.dtype) for array in arrays]
        for array, target in zip(arrays, pinned, strict=True):
            array.get(out=target, blocking=False)
        self.wait()
        return pinned

    @functools.cached_property
    def _copy_stream(self) -> Any:
        """The stream for uploads.

        There is one for the device, since CuPy pools memory by stream.
        """
        return cupy.cuda.Stream(non_blocking=True)

    def upload(self, array: Array) -> Array:
        """Copy through pinned memory and on another stream, to overlap other work."""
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


def _copy_in_parallel(source: Array, out: Array) -> None:
    def copy(rows: slice) -> None:
        out[rows] = source[rows]

    HOST.map_blocks(copy, len(source), source[0].size)


def widen_by_bits(xp: Any, values: Array) -> Array:
    """Convert float32 to float64 with subnormals kept. CuPy's own kernels flush them to 0."""
    bits = values.view(xp.int32)
    magnitude = bits & 0x7FFFFFFF
    subnormal = xp.where(bits < 0, -magnitude, magnitude).astype(xp.float64) * 2.0**-149
    return xp.where(magnitude < 0x800000, subnormal, values.astype(xp.float64))


class Torch(Device):
    """A PyTorch device that neither NumPy nor CuPy can serve. It runs the standard core."""

    def __init__(self, handle: Any) -> None:
        super().__init__(torch_namespace, handle)
        self.name = str(handle)
        self.module = torch.get_device_module(handle)

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return pytorch.ExactDivision()

    def wait(self) -> None:
        self.module.synchronize(self.handle)

    def free_bytes(self) -> int | None:
        module = self.module
        if module is torch.cpu:
            return None
        cached = module.memory_reserved(self.handle) - module.memory_allocated(self.handle)
        return int(module.mem_get_info(self.handle)[0] + cached)

    def _receive(self, array: Array, source: Device) -> Array:
        if not isinstance(source, Torch):
            array = source.download(array)
            # PyTorch takes neither read-only memory nor negative strides.
            array = torch.from_numpy(np.array(array, self.storable(array.dtype), order="C"))
        return array.to(self.handle)

    def download(self, array: Array) -> Array:
        if array.dtype == torch.bfloat16:
            return array.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
        return array.cpu().numpy()

    def compact(self, array: Array) -> Array:
        return array.contiguous()

    def product(self, left: Array, right: Array) -> Array:
        return pytorch.product(left, right)


torch_device = functools.cache(Torch)
