"""A place is an array namespace and one of its devices. Every allocation goes through one."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
lazy import psutil

from .primitives import Overrides, primitive
from .threads import CALL, parallel_map, spans, uninterrupted
lazy from . import cuda

type Array = Any

# Elements in a block of a pass over the data: small enough for its temporaries to stay in cache.
BLOCK_ELEMENTS = 1 << 18
# A device has no such cache, and larger blocks than this save it no more launches.
DEVICE_ELEMENTS = 1 << 24
# Of all the float64 temporaries that one element of a block may have at once.
ELEMENT_BYTES = 64
_NO_CONTEXT = contextlib.nullcontext()


class Place:
    """Any Array API device. There is one object for each, so places compare by identity."""

    is_host = is_cuda = False
    name = "cpu"  # where a stored model goes back to
    float_sizes: tuple[int, ...] = (4, 8)

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp, self.device = xp, device
        self.library: str = xp.__name__.rpartition(".")[2]
        self.overrides = Overrides()  # The device's engine replaces these.

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the current device, in a library that has one."""
        return _NO_CONTEXT

    def wait(self) -> None:
        """Until the work that this thread has queued here is done."""

    def free_bytes(self) -> int | None:
        """Memory that new arrays can use, on a device that has less than the host."""
        return None

    def room(self) -> int:
        """Memory that a result can use."""
        if (free := self.free_bytes()) is not None:
            return free
        return uninterrupted(lambda: psutil.virtual_memory().available + psutil.swap_memory().free)

    def explained(self, error: Exception) -> Exception | None:
        """A clearer error, where this one comes from a broken device or installation."""
        return None

    def put(self, array: Array) -> Array:
        """The array on this device, copied only if it is elsewhere."""
        source = place_of(array)
        return array if source is self else self._receive(array, source)

    def _receive(self, array: Array, source: Place) -> Array:
        if source.xp is not self.xp:
            array = source.download(array)
            array = np.asarray(array, dtype=self.storable(array.dtype), order="C")
        with self.active():
            return self.xp.asarray(array, device=self.device)

    def download(self, array: Array) -> Array:
        return np.from_dlpack(array)

    def download_all(self, arrays: Sequence[Array]) -> list[Array]:
        return [self.download(array) for array in arrays]

    def upload(self, array: Array) -> Array:
        """Like `put`, from any thread. Wait for the work on the result before dropping it."""
        return self.put(array)

    def storable(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The nearest NumPy dtype that this device holds, with the same float64 values."""
        if dtype.kind in "fV" and dtype.itemsize not in self.float_sizes:
            return np.dtype(np.float32 if dtype.itemsize == 2 else np.float64)
        return dtype.newbyteorder("=")

    def block_elements(self, cached: int = BLOCK_ELEMENTS) -> int:
        """Elements to work on at once. `cached` is how many would suit a CPU's cache."""
        return max(1, min(DEVICE_ELEMENTS, CALL.memory // ELEMENT_BYTES))

    def map_blocks[R](self, function: Callable[[slice], R], count: int, width: int) -> list[R]:
        """Pass over rows, a block at a time."""
        return [function(block) for block in spans(count, self.block_elements() // width)]

    def empty(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        return self.xp.empty(shape, dtype=self._dtype(dtype), device=self.device)

    def full(self, shape: int | tuple[int, ...], value: float, dtype: Any = None) -> Array:
        return self.xp.full(shape, value, dtype=self._dtype(dtype), device=self.device)

    def _dtype(self, dtype: Any) -> Any:
        return self.xp.float64 if dtype is None else dtype

    def arange(self, start: int, stop: int, step: int = 1) -> Array:
        return self.xp.arange(start, stop, step, dtype=self.xp.int64, device=self.device)

    def widen(self, values: Array) -> Array:
        """The same values as float64."""
        return self.xp.astype(values, self.xp.float64, copy=False)

    def bfloat16_to_float32(self, values: Array) -> Array:
        """Convert bfloat16, or a narrower type, which only NumPy and CuPy arrays can hold."""
        return values.astype(np.float32)

    def compact(self, array: Array) -> Array:
        """The array with its rows one after another, copied only if they are not."""
        return array

    @primitive
    def gather(self, values: Array, ids: Array) -> Array:
        """values[ids] on the first axis, for ids of any shape."""
        taken = self.xp.take(values, self.xp.reshape(ids, (-1,)), axis=0)
        return self.xp.reshape(taken, (*ids.shape, *values.shape[1:]))

    @primitive
    def pick(self, values: Array, columns: Array) -> Array:
        """values[i, columns[i, j]] for every i and j."""
        count, width = values.shape
        if count > 1 and width:
            columns = columns + self.arange(0, count * width, width)[:, None]
        return self.gather(self.xp.reshape(values, (count * width,)), columns)

    @primitive
    def read(self, values: Array, scaling: Array | None) -> Array:
        """Rows as float64, each less its scaling[0] and divided by its scaling[1]."""
        values = self.widen(values)
        if scaling is None:
            return values
        values = values - scaling[..., :1]
        values /= scaling[..., 1:]
        return values

    @primitive
    def elementwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """function(xp, *arrays), which an engine may fuse. It uses only what a fold may.

        The arrays are float64, and have the first one's shape or are columns beside it.
        """
        return function(self.xp, *arrays)

    @primitive
    def clip(self, values: Array, low: float, high: float) -> Array:
        """`values` may be overwritten. The compatibility layer's `clip` synchronises a GPU."""
        return self.xp.minimum(self.xp.maximum(values, low), high)

    @primitive
    def squares(self, points: Array) -> Array:
        """Each row's squared length, summed in any order: for screens, never for an answer."""
        return self.xp.sum(points * points, axis=1)

    @primitive
    def product(self, left: Array, right: Array) -> Array:
        """left @ right, summed in any order: for screens, never for an answer."""
        return left @ right


class Host(Place):
    is_host = True

    def _receive(self, array: Array, source: Place) -> Array:
        return source.download(array)

    def download(self, array: Array) -> Array:
        return array

    def block_elements(self, cached: int = BLOCK_ELEMENTS) -> int:
        return cached

    def map_blocks[R](self, function: Callable[[slice], R], count: int, width: int) -> list[R]:
        return parallel_map(function, spans(count, BLOCK_ELEMENTS // width))

    def widen(self, values: Array) -> Array:
        return values.astype(np.float64, copy=False)

    def compact(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy(order="C")


HOST = Host(np, "cpu")


def is_from(value: object, module: str, name: str) -> bool:
    """isinstance, without importing a library that the user has not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dask(value: object) -> bool:
    return is_from(value, "dask.array", "Array")


def is_array(value: object) -> bool:
    """Whether the value is an array whose elements are on a device now, as Dask's are not."""
    if hasattr(value, "__array_namespace__"):
        return not is_dask(value)
    return is_from(value, "cupy", "ndarray")


def is_ml_dtype(dtype: Any) -> bool:
    """Whether the dtype is bfloat16, or another real type that ml_dtypes adds to NumPy."""
    is_user_defined = getattr(dtype, "isbuiltin", 0) == 2
    return is_user_defined and dtype.type.__module__ == "ml_dtypes" and dtype.kind != "c"


def is_sparse(value: object) -> bool:
    return hasattr(value, "tocsr") and hasattr(value, "nnz")


_other_place = functools.cache(Place)


def place_of(array: Array) -> Place:
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    if is_from(array, "cupy", "ndarray"):
        return cuda_place(array.device.id)
    if is_sparse(array):
        return place_of(array.data) if array.format in ("csr", "csc", "coo") else HOST
    return _other_place(array.__array_namespace__(), array.device)


def cuda_place(number: int | None) -> Place:
    """That GPU, or with None the current one."""
    return cuda.numbered(cuda.current_number() if number is None else number)


def named_place(device: Any) -> Place:
    """The place that a `device=` argument names."""
    if is_from(device, "array_api_strict", "Device"):
        return _other_place(sys.modules["array_api_strict"], device)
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
        with contextlib.suppress(RuntimeError):
            return named_place(candidate)
    return HOST


def require_float64(place: Place) -> None:
    if place.is_host or place.is_cuda:
        return
    if "float64" not in place.xp.__array_namespace_info__().dtypes(device=place.device):
        raise no_float64(place.device)


def no_float64(device: object) -> TypeError:
    return TypeError(
        f"Exact distances need float64, which {device} lacks; move the arrays to a CPU or CUDA."
    )


def work_place(device: Any, references: Place) -> Place:
    place = references if device is None else named_place(device)
    require_float64(place)
    return place
