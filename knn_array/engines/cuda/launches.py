"""Describe a kernel launch, compile it with Triton, and run it on CuPy's current stream."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas_version
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager
lazy import cupy

from ...devices.context import is_watched
from ...devices.device import Array, is_ml_dtype
from ...devices.threads import CALL, Lock

_LOCK = Lock()
_HAS_ANNOUNCED = threading.Event()


class Aligned(NamedTuple):
    """A whole allocation, which can be read 16 bytes at a time."""

    array: Array


class Launch(NamedTuple):
    """A kernel and its arguments, to be run by so many `programs`."""

    program: Any
    programs: int
    arguments: tuple[Any, ...]  # Each is an array, an Aligned array or an int.
    constants: Mapping[str, Any] = frozendict()
    warps: int = 4
    stages: int = 3
    fused: bool = False  # A multiplication and an addition may be fused, and round once.
    registers: int | None = None  # A thread may use this many. With None, the assembler chooses.

    @property
    def variant(self) -> tuple[Any, ...]:
        """The key of the compiled kernel. Launches with equal variants share one."""
        kinds = [
            None if isinstance(x, int) else (x.array.dtype,) if type(x) is Aligned else x.dtype
            for x in self.arguments
        ]
        return self.program.__name__, *kinds, *self.constants.items(), *self[4:]

    @property
    def values(self) -> list[Any]:
        return [x.array if type(x) is Aligned else x for x in self.arguments]


def bits_of(number: float) -> int:
    """Return a float64's bits, because every argument that is not an array is an int64."""
    return int(np.float64(number).view(np.int64))


def element_of(dtype: Any) -> str:
    """Return Triton's name for a dtype."""
    if is_ml_dtype(dtype):
        return "bf16"
    return {"f": "fp", "i": "i", "u": "u", "b": "u"}[dtype.kind] + str(8 * dtype.itemsize)


class Binary(NamedTuple):
    """A compiled kernel."""

    kernel: Any
    # Triton appends this many pointers to scratch memory, which none of these kernels uses.
    spare: int


def compiled(launch: Launch, capability: int, driver: int) -> Binary:
    """Compile a launch's kernel, with no GPU, for a `driver` of that major CUDA version."""
    signature, attributes = {}, {}
    for position, value in enumerate(launch.values):
        name = launch.program.arg_names[position]
        signature[name] = "i64" if isinstance(value, int) else f"*{element_of(value.dtype)}"
        if isinstance(launch.arguments[position], Aligned):
            attributes[(position,)] = [["tt.divisibility", 16]]
    signature |= dict.fromkeys(launch.constants, "constexpr")
    with _LOCK, _assembler_for(driver), triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = _announce
        kernel = triton.compile(
            ASTSource(launch.program, signature, dict(launch.constants), attributes),
            target=GPUTarget("cuda", capability, 32),
            options={
                "num_warps": launch.warps,
                "num_stages": launch.stages,
                "maxnreg": launch.registers,
                "enable_fp_fusion": launch.fused,
            },
        )
    return Binary(kernel, _spare_parameters(kernel, len(launch.arguments)))


def _announce(*, cache_hit: bool, **_: Any) -> None:
    """Tell a watching user, after the first kernel that was not in Triton's cache."""
    if not cache_hit and CALL.progress and is_watched() and not _HAS_ANNOUNCED.is_set():
        _HAS_ANNOUNCED.set()
        print("knn_array is compiling its GPU kernels, which are then cached.", file=sys.stderr)


@contextlib.contextmanager
def _assembler_for(driver: int) -> Iterator[None]:
    """Make Triton use an assembler whose code the driver loads. It may prefer CUDA 13's."""
    knobs = triton.knobs.nvidia
    if int(knobs.ptxas_blackwell.version.partition(".")[0]) <= driver:
        yield
        return
    try:
        with knobs.scope():
            knobs.ptxas_blackwell = knobs.ptxas.path
            get_ptxas_version.cache_clear()  # Triton keys its cache of kernels by this version.
            yield
    finally:
        get_ptxas_version.cache_clear()


def _spare_parameters(kernel: Any, passed: int) -> int:
    """Count the parameters that Triton has appended. Wrong ones would corrupt memory in silence."""
    scratch = [size for name, size in kernel.metadata._asdict().items() if "scratch_size" in name]
    if any(scratch):
        raise RuntimeError(f"{kernel.name} wants scratch memory")
    entry = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    sizes = re.findall(r"\.param\s+\.[a-z](\d+)", entry)
    if sizes != ["64"] * (passed + len(scratch)):
        raise RuntimeError(f"{kernel.name} takes parameters of {sizes} bits, not {passed} of 64")
    return len(scratch)


def cubin_path(kernel: Any) -> str:
    """Return the path of a compiled kernel in Triton's cache."""
    return str(get_cache_manager(kernel.hash).get_file(f"{kernel.name}.cubin"))


# A kernel must ask for more shared memory than this.
DEFAULT_SHARED_BYTES = 47 << 10


class CupyRuntime:
    """Loads and launches the kernels of one GPU, which must be the current one."""

    def __init__(self, capability: int) -> None:
        self.capability = capability
        self.loaded: dict[Any, tuple[Any, Any, int]] = {}

    def _load(self, launch: Launch) -> tuple[Any, Any, int]:
        driver = cupy.cuda.runtime.driverGetVersion() // 1000
        kernel, spare = compiled(launch, self.capability, driver)
        module = cupy.RawModule(path=cubin_path(kernel))
        function = module.get_function(kernel.name)
        if kernel.metadata.shared > DEFAULT_SHARED_BYTES:
            function.max_dynamic_shared_size_bytes = kernel.metadata.shared
        return function, kernel.metadata, spare

    def launch(self, launch: Launch) -> None:
        variant = launch.variant
        if (loaded := self.loaded.get(variant)) is None:
            loaded = self.loaded[variant] = self._load(launch)
        function, metadata, spare = loaded
        # CuPy passes a Python int in 64 bits.
        arguments = [x if isinstance(x, int) else cupy.ascontiguousarray(x) for x in launch.values]
        function(
            (launch.programs,),
            (32 * metadata.num_warps,),
            (*arguments, *[0] * spare),
            shared_mem=metadata.shared,
        )
