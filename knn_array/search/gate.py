"""Decides when a CPU kernel is worth the wait for Numba."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from ..core.metrics import Metric

# Seconds of one core's work that kernels must save. One job that saves this much compiles them.
LARGE_JOB = 0.4
# Small jobs add up. The wait is for Numba's compiler, its import, or only a file from its cache.
TO_COMPILE, TO_IMPORT, TO_LOAD = 5.0, 0.4, 0.01


class Gate:
    def __init__(self) -> None:
        self.loaded: set[str] = set()
        self.absent: set[str] = set()  # not in the cache on disk
        self.impossible: set[str] = set()
        self.forgone = 0.0  # seconds that kernels would have saved so far

    def allows(self, needs: Iterable[str], saving: float) -> bool:
        """Whether to use those kernels for a job that they shorten by `saving` seconds."""
        missing = set(needs) - self.loaded
        if not missing:
            return True
        total = self.forgone + saving
        eager = saving >= LARGE_JOB or total >= TO_COMPILE
        patient = total >= (TO_LOAD if "numba" in sys.modules else TO_IMPORT)
        if missing & self.impossible or not (eager or (patient and not missing & self.absent)):
            return False
        from ..kernels.cpu.catalog import kernels_for

        for need in sorted(missing):
            kernels = kernels_for(need)
            if kernels is None:
                self.impossible.add(need)
                return False
            if not (eager or all(kernel.is_on_disk() for kernel in kernels)):
                self.absent.add(need)
                return False
            for kernel in kernels:
                kernel.load()
            self.loaded.add(need)
        return True


GATE = Gate()


def exact_needs(metric: Metric) -> tuple[str, ...]:
    """The compiled folds that preparing rows and measuring them take."""
    if metric.fold is None or not metric.fold.compilable:
        return ()
    names = [metric.fold.name]
    if metric.normalise is not None:
        names.append("euclidean")
    if metric.normalise == "mean_and_length" or metric.transform is not None:
        names.append("inner_product")
    return tuple(f"exact:{name}" for name in names)
