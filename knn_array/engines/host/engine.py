"""The engine of NumPy arrays. It decides when the CPU's kernels are loaded or compiled.

Tiny jobs use no kernel, because importing the loader would take longer. Once the missing kernels
have cost a program as much as that import, those in the cache are used, and the others are
compiled in the background.
"""

import os
from collections.abc import Sequence

from ...core.distances import Arithmetic
from ...core.folds import Fold
from ...core.measure import Backend
from ...core.sparse import SparseArithmetic
from ...devices.device import Array, Device
from ...devices.threads import Lock, thread_count, uninterrupted
from ..engine import Engine, KernelError, Kernels, Machine
from . import cache, overrides
from .arithmetic import CompiledArithmetic, CompiledMerge, exact_kernel, merge_kernel
from .cpu import family
from .kernel import require_loader
lazy from .compiler import Compile

# Importing the loader takes this many seconds.
LOADER_SECONDS = 0.06
# Once the missing kernels have cost this many seconds, compiling no longer waits for an idle core.
WORTH_HURRYING = 3.0


class HostEngine(Engine):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        device.overrides.update(overrides.OVERRIDES)
        self.why_no_kernels = None
        self.available: frozenset[str] = frozenset()
        self.seconds_lost = 0.0  # Missing kernels have cost this much since any last arrived.
        self.compiles_lock = Lock()
        self.waiting_lock = Lock()  # Threads that wait for kernels take turns, with one compiler.

    def machine(self) -> Machine:
        has_kernels = self.why_no_kernels is None
        withdrawn = frozenset(self.withdrawn)
        return Machine(True, family(), thread_count(), has_kernels, self.available, withdrawn)

    def exact_kernels(self, folds: Sequence[Fold], layout: str = "dense") -> Kernels:
        kernel_for = merge_kernel if layout == "sparse" else exact_kernel
        return tuple(kernel_for(fold.name) for fold in folds if fold.compilable)

    def backend(self, layout: str) -> Backend:
        return self._sparse_arithmetic if layout == "sparse" else self.arithmetic

    def _sparse_arithmetic(self, device: Device, fold: Fold, weights: Array | None) -> Arithmetic:
        is_loaded = fold.compilable and merge_kernel(fold.name).entry is not None
        return (CompiledMerge if is_loaded else SparseArithmetic)(device, fold, weights)

    def arithmetic(self, device: Device, fold: Fold, weights: Array | None) -> Arithmetic:
        if fold.compilable and exact_kernel(fold.name).entry is not None:
            return CompiledArithmetic(device, fold, weights)
        return super().arithmetic(device, fold, weights)

    def load(self, kernels: Kernels) -> None:
        if not self._load_cached(kernels):
            return
        with self.waiting_lock:
            if self._load_cached(kernels):
                compile = self._start_compile(kernels, urgent=True, awaited=True)
                compile.wait_or_kill()
                self._finish_compile(compile)

    def look_in_cache(self, saving: float) -> None:
        is_tiny = self.seconds_lost + saving < LOADER_SECONDS
        if is_tiny or self.compiles or self.why_no_kernels is not None:
            return
        try:
            require_loader()
        except KernelError as error:
            self.withdraw(error)
        else:
            self._add_available(uninterrupted(cache.kernel_names))

    def note_missing(self, kernels: Kernels, saving: float) -> None:
        if self.why_no_kernels is not None or any(kernel in self.withdrawn for kernel in kernels):
            return
        self.seconds_lost += saving
        urgent = self.seconds_lost >= WORTH_HURRYING
        is_under_way = any(compile.urgent >= urgent for compile in self.compiles)
        if self.seconds_lost < LOADER_SECONDS or is_under_way:
            return
        try:
            if self._load_cached(kernels):
                self.compiles.append(self._start_compile(kernels, urgent))
        except KernelError as error:
            self.withdraw(error)

    def poll(self, wait: bool = False) -> None:
        for compile in list(self.compiles):
            is_own = compile.owner == os.getpid()  # A forked child cannot wait for its parent's.
            if is_own and wait:
                compile.process.wait()
            if is_own and compile.process.poll() is None:
                continue
            with self.compiles_lock:
                if compile not in self.compiles:
                    continue
                self.compiles.remove(compile)
            try:
                if is_own:
                    self._finish_compile(compile)
            except KernelError as error:
                self.withdraw(error)

    def _add_available(self, names: set[str]) -> None:
        if not names <= self.available:
            self.available |= names
            self.seconds_lost = 0.0
            self.version += 1

    def _load_cached(self, kernels: Kernels) -> Kernels:
        """Load the kernels that are in the cache, and return the others."""
        if all(kernel.entry is not None for kernel in kernels):
            return ()
        require_loader()
        try:
            return tuple(uninterrupted(lambda: [kernel for kernel in kernels if not kernel.load()]))
        finally:
            self._add_available({kernel.name for kernel in kernels if kernel.entry is not None})
            self.version += 1

    def _start_compile(self, kernels: Kernels, urgent: bool, awaited: bool = False) -> Compile:
        try:
            return uninterrupted(lambda: Compile(kernels, urgent, awaited))
        except OSError as error:
            missing = next(kernel for kernel in kernels if kernel.entry is None)
            raise KernelError(f"the compiler cannot start ({error})", missing) from error

    def _finish_compile(self, compile: Compile) -> None:
        with compile.log:
            if missing := self._load_cached(tuple(compile.kernels)):
                raise KernelError(compile.complaint(), missing[0])
