"""A kernel launch as plain data, and its compilation. Compiling needs no GPU."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas_version
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

from ...devices.places import Array, is_ml_dtype
from ...devices.threads import Lock

_LOCK = Lock()


class Aligned(NamedTuple):
    """A whole allocation, which can be read 16 bytes at a time."""

    array: Array


class Launch(NamedTuple):
    program: Any
    programs: int
    arguments: tuple[Any, ...]  # Each is an array, an Aligned array or an int.
    constants: Mapping[str, Any] = frozendict()
    warps: int = 4
    stages: int = 3
    fused: bool = False  # whether a multiplication and an addition may round once
    registers: int | None = None  # A thread may use this many. With None, the assembler chooses.

    @property
    def variant(self) -> tuple[Any, ...]:
        """Launches with equal variants share one compiled kernel."""
        kinds = [
            None if isinstance(x, int) else (x.array.dtype,) if type(x) is Aligned else x.dtype
            for x in self.arguments
        ]
        return self.program.__name__, *kinds, *self.constants.items(), *self[4:]

    @property
    def values(self) -> list[Any]:
        return [x.array if type(x) is Aligned else x for x in self.arguments]


def bits_of(number: float) -> int:
    """Every argument that is not an array is an int64."""
    return int(np.float64(number).view(np.int64))


def element_of(dtype: Any) -> str:
    """The Triton name of a dtype."""
    if is_ml_dtype(dtype):
        return "bf16"
    return {"f": "fp", "i": "i", "u": "u", "b": "u"}[dtype.kind] + str(8 * dtype.itemsize)


class Binary(NamedTuple):
    kernel: Any
    spare: int  # pointers that Triton appends, to scratch memory that none of these kernels uses


def compiled(launch: Launch, capability: int, driver: int) -> Binary:
    """`driver` is the newest major version of CUDA that the driver can load."""
    signature, attributes = {}, {}
    for position, value in enumerate(launch.values):
        name = launch.program.arg_names[position]
        signature[name] = "i64" if isinstance(value, int) else f"*{element_of(value.dtype)}"
        if isinstance(launch.arguments[position], Aligned):
            attributes[(position,)] = [["tt.divisibility", 16]]
    signature |= dict.fromkeys(launch.constants, "constexpr")
    with _LOCK, _assembler_for(driver):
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


@contextlib.contextmanager
def _assembler_for(driver: int) -> Iterator[None]:
    """Triton may choose its CUDA 13 assembler, whose code a CUDA 12 driver refuses."""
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
    """A launch with the wrong parameters would corrupt memory, not fail."""
    scratch = [size for name, size in kernel.metadata._asdict().items() if "scratch_size" in name]
    if any(scratch):
        raise RuntimeError(f"{kernel.name} wants scratch memory")
    entry = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    sizes = re.findall(r"\.param\s+\.[a-z](\d+)", entry)
    if sizes != ["64"] * (passed + len(scratch)):
        raise RuntimeError(f"{kernel.name} takes parameters of {sizes} bits, not {passed} of 64")
    return len(scratch)


def cubin_path(kernel: Any) -> str:
    return str(get_cache_manager(kernel.hash).get_file(f"{kernel.name}.cubin"))
