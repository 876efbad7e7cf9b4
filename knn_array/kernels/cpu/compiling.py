"""Compile kernels, or load them from Numba's cache on disk."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.registry import cpu_target

# Kernels allocate nothing, so they need no reference counting.
OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
helper = numba.njit(no_cpython_wrapper=True, **OPTIONS)


def reads(dtype: Any, ndim: int, layout: str = "C") -> Any:
    return types.Array(dtype, ndim, layout, readonly=True, aligned=False)


def writes(dtype: Any, ndim: int, layout: str = "C") -> Any:
    return types.Array(dtype, ndim, layout)


def aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """An empty array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return np.ndarray(
        shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64
    )


@functools.cache
def target() -> tuple[str, str, str]:
    """The triple, CPU name and features that Numba compiles for."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


@functools.cache
def _digest() -> str:
    """Numba notices changes to a kernel's own file only, and these kernels span several."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parents[1] / "core" / "folds.py"]
    content = b"".join(path.read_bytes() for path in sources) + repr(target()).encode()
    return hashlib.sha256(content + numba.__version__.encode()).hexdigest()[:12]


class Kernel:
    """One signature of one variant, in a cache file of its own, so that processes cannot clash."""

    def __init__(self, function: Callable[..., Any], variant: str, signature: tuple[Any, ...]):
        self.name = re.sub(r"\W", "_", f"{function.__name__}_{variant}_{_digest()}")
        function.__qualname__ = self.name
        self.signature, self.is_loaded = signature, False
        self.dispatcher = numba.njit(**OPTIONS)(function)
        try:
            self.dispatcher.enable_caching()
        except RuntimeError:  # no folder that Numba would use can be written
            self.folder = None
        else:
            self.folder = Path(self.dispatcher.stats.cache_path)

    def is_on_disk(self) -> bool:
        return self.folder is not None and any(self.folder.glob(f"*{self.name}*.nbc"))

    def load(self) -> None:
        with numba.core.compiler_lock.global_compiler_lock:
            if not self.is_loaded:
                try:
                    self.dispatcher.compile(self.signature)
                except OSError:  # the cache could not be written, but the kernel is compiled
                    if not self.dispatcher.signatures:
                        raise
                self.dispatcher.disable_compile()
                self.is_loaded = True

    def run(self, *arguments: Any) -> Any:
        if not self.is_loaded:
            self.load()
        return self.dispatcher(*arguments)


def kernel(*signature: Any) -> Callable[[Callable[[str], Any]], Callable[[str], Kernel]]:
    """Decorate a function that takes the name of a variant and returns the loop for it."""

    def decorate(make: Callable[[str], Any]) -> Callable[[str], Kernel]:
        return functools.cache(lambda variant: Kernel(make(variant), variant, signature))

    return decorate
