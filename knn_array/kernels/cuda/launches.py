"""A kernel launch as plain data, and its compilation. Compiling needs no GPU."""

from __future__ import annotations

import re
from typing import Any, NamedTuple, Protocol

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ...core.devices import Array

# Triton appends these pointers, to scratch memory that none of these kernels uses.
SCRATCH_POINTERS = 2


class Buffer(NamedTuple):
    """An array, and the Triton type of its elements. float16 is held in int16 arrays."""

    array: Array
    element: str
    aligned: bool = False  # a whole allocation, so that it can be read 16 bytes at a time


class Launch(NamedTuple):
    program: Any
    programs: int
    arguments: tuple[Buffer | int, ...]
    constants: dict[str, Any]
    warps: int = 4
    fused: bool = True  # whether a multiplication and an addition may round once

    @property
    def variant(self) -> tuple[Any, ...]:
        """Launches with equal variants share one compiled kernel."""
        kinds = tuple(x[1:] if isinstance(x, Buffer) else None for x in self.arguments)
        return self.program.__name__, kinds, tuple(self.constants.items()), self.warps, self.fused


class Runtime(Protocol):
    def launch(self, launch: Launch) -> None: ...


def element_of(dtype: Any) -> str:
    """The Triton name of a NumPy, CuPy or Array API dtype."""
    known = np.dtype(str(dtype).rpartition(".")[2])
    return {"f": "fp", "i": "i", "u": "u", "b": "u"}[known.kind] + str(8 * known.itemsize)


def compiled(launch: Launch, capability: int) -> Any:
    signature, attributes = {}, {}
    for position, argument in enumerate(launch.arguments):
        name = launch.program.arg_names[position]
        signature[name] = f"*{argument.element}" if isinstance(argument, Buffer) else "i64"
        if isinstance(argument, Buffer) and argument.aligned:
            attributes[(position,)] = [["tt.divisibility", 16]]
    signature |= dict.fromkeys(launch.constants, "constexpr")
    kernel = triton.compile(
        ASTSource(launch.program, signature, launch.constants, attributes),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": launch.warps, "enable_fp_fusion": launch.fused},
    )
    _check_parameters(kernel, len(launch.arguments) + SCRATCH_POINTERS)
    return kernel


def _check_parameters(kernel: Any, expected: int) -> None:
    """A launch with the wrong parameters would corrupt memory, not fail."""
    entry = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    sizes = re.findall(r"\.param\s+\.[a-z](\d+)", entry)
    if sizes != ["64"] * expected:
        raise RuntimeError(f"{kernel.name} takes parameters of {sizes} bits, not {expected} of 64")
    if any(getattr(kernel.metadata, f"{kind}_scratch_size") for kind in ("global", "profile")):
        raise RuntimeError(f"{kernel.name} wants scratch memory")
