"""NumPy, with kernels that are loaded or compiled only once they would repay the wait."""

import os
import sys
from collections.abc import Sequence

from ...core.distances import Arithmetic
from ...core.folds import Fold
from ...core.measure import Backend
from ...core.sparse import SparseArithmetic
from ...devices.places import Array, Place
from ...devices.threads import Lock, thread_count, uninterrupted
from ..engine import Engine, Machine, Needs
from ..trust import KernelError
from . import arrays, cache, selection, votes
from .arithmetic import CompiledArithmetic, CompiledMerge, exact_kernel, merge_kernel
from .cpu import family
from .kernel import require_loader
lazy from .launcher import Compile

# Seconds to import the loader, and to load one kernel with it.
IMPORT_SECONDS, LOAD_SECONDS = 0.06, 0.002
# A call waits for a compile only if that saves this many seconds for each kernel.
WORTH_WAITING = 1.5
# Once calls have lost this many seconds in all, the kernels are compiled in the background.
# Past the second figure, that no longer waits for an idle core.
WORTH_COMPILING, WORTH_HURRYING = 0.1, 3.0


class HostEngine(Engine):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        place.overrides.update(arrays.OVERRIDES | selection.OVERRIDES | votes.OVERRIDES)
        self.untuned = None
        self.lost: dict[Needs, float] = {}  # seconds that they would have saved so far
        self.compiles: list[Compile] = []
        self.lock = Lock()
        self.awaiting = Lock()  # Threads that wait for kernels take turns, with one compiler.

    def machine(self) -> Machine:
        return Machine(True, family(), thread_count(), self.untuned, self._would_obtain)

    def exact_needs(self, folds: Sequence[Fold], form: str = "dense") -> Needs:
        kernel = merge_kernel if form == "sparse" else exact_kernel
        return tuple(kernel(fold.name) for fold in folds if fold.compilable)

    def backend(self, form: str) -> Backend:
        return self._merging if form == "sparse" else self.arithmetic

    def _merging(self, place: Place, fold: Fold, weights: Array | None) -> Arithmetic:
        ready = fold.compilable and merge_kernel(fold.name).entry is not None
        return (CompiledMerge if ready else SparseArithmetic)(place, fold, weights)

    def arithmetic(self, place: Place, fold: Fold, weights: Array | None) -> Arithmetic:
        if fold.compilable and exact_kernel(fold.name).entry is not None:
            return CompiledArithmetic(place, fold, weights)
        return super().arithmetic(place, fold, weights)

    def _loading_seconds(self, missing: Needs) -> float:
        return LOAD_SECONDS * len(missing) + IMPORT_SECONDS * (
            "llvmlite.binding" not in sys.modules
        )

    def _is_withdrawn(self, needs: Needs) -> bool:
        return self.untuned is not None or any(kernel in self.trust.withdrawn for kernel in needs)

    def _would_obtain(self, needs: Needs, saving: float) -> bool:
        missing = tuple(kernel for kernel in needs if kernel.entry is None)
        if not missing:
            return True
        if saving + self.lost.get(needs, 0.0) < self._loading_seconds(missing):
            return False
        if self._is_withdrawn(missing):
            return False
        require_loader()
        absent = uninterrupted(lambda: sum(cache.read(kernel.name) is None for kernel in missing))
        return not absent or saving >= WORTH_WAITING * absent

    def _load(self, needs: Needs) -> Needs:
        """Returns those that are not in the cache."""
        if all(kernel.entry is not None for kernel in needs):
            return ()
        require_loader()
        self.changes += 1
        return tuple(uninterrupted(lambda: [kernel for kernel in needs if not kernel.load()]))

    def _start(self, needs: Needs, urgent: bool, awaited: bool = False) -> Compile:
        try:
            return uninterrupted(lambda: Compile(needs, urgent, awaited))
        except OSError as error:
            missing = next(kernel for kernel in needs if kernel.entry is None)
            raise KernelError(f"the compiler cannot start ({error})", missing) from error

    def _finish(self, compile: Compile) -> None:
        with compile.log:
            if missing := self._load(tuple(compile.kernels)):
                raise KernelError(compile.complaint(), missing[0])

    def obtain(self, needs: Needs) -> None:
        if not self._load(needs):
            return
        with self.awaiting:
            if self._load(needs):
                compile = self._start(needs, urgent=True, awaited=True)
                compile.wait_or_kill()
                self._finish(compile)

    def withdraw(self, error: KernelError, warn: bool) -> None:
        if error.kernel is None:
            self.untuned = str(error)
        super().withdraw(error, warn)

    def wish_for(self, needs: Needs, saving: float) -> None:
        self.lost[needs] = lost = self.lost.get(needs, 0.0) + saving
        if lost - saving < self._loading_seconds(needs) <= lost:
            self.changes += 1
        urgent = lost >= WORTH_HURRYING
        under_way = any(compile.urgent >= urgent for compile in self.compiles)
        if lost < WORTH_COMPILING or under_way or self._is_withdrawn(needs):
            return
        try:
            if self._load(needs):
                self.compiles.append(self._start(needs, urgent))
        except KernelError as error:
            self.withdraw(error, warn=True)

    def refresh(self, wait: bool = False) -> None:
        for compile in list(self.compiles):
            inherited = compile.owner != os.getpid()
            if wait and not inherited:
                compile.process.wait()
            if not inherited and compile.process.poll() is None:
                continue
            with self.lock:
                if compile not in self.compiles:
                    continue
                self.compiles.remove(compile)
            try:
                if not inherited:
                    self._finish(compile)
            except KernelError as error:
                self.withdraw(error, warn=True)
