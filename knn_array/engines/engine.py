"""The standard engine, which has no kernels, and what a planner may know of any engine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..core.distances import Arithmetic, PortableArithmetic
from ..core.folds import Fold
from ..core.measure import Backend
from ..core.metrics import Metric
from ..devices.places import Array, Place
from .trust import KernelError, Trust

type Needs = tuple[Any, ...]  # kernels that must be loaded before a route can run


class Machine(NamedTuple):
    is_cpu: bool
    family: str  # the instruction set, or "cuda" or "standard"; rates are looked up by it
    threads: int
    untuned: str | None  # why no kernel can run here
    # Whether these kernels are loaded, or would be got now, for a call that they shorten by so
    # many seconds.
    would_obtain: Callable[[Needs, float], bool]


class Engine:
    def __init__(self, place: Place) -> None:
        self.place, self.trust = place, Trust(place)
        self.changes = 0  # of the kernels at hand; a plan made before the last one is stale
        self.untuned: str | None = f"there are no kernels for {place.library}"

    def machine(self) -> Machine:
        return Machine(False, "standard", 1, self.untuned, lambda needs, saving: True)

    def exact_needs(self, folds: Sequence[Fold], form: str = "dense") -> Needs:
        return ()

    def backend(self, form: str) -> Backend:
        """The arithmetic for rows of that form."""
        return self.arithmetic

    def arithmetic(self, place: Place, fold: Fold, weights: Array | None) -> Arithmetic:
        """The fastest that is at hand."""
        return PortableArithmetic(place, fold, weights)

    def obtain(self, needs: Needs) -> None:
        """Load these kernels, compiling them if need be, or raise a KernelError."""

    def wish_for(self, needs: Needs, saving: float) -> None:
        """Note that a call would have been that many seconds shorter with these kernels."""

    def prefer(self, needs: Needs, saving: float) -> None:
        """Get kernels that a call can do without, if the seconds that they save repay it."""
        if self.machine().would_obtain(needs, saving):
            self.obtain(needs)
        else:
            self.wish_for(needs, saving)

    def refresh(self, wait: bool = False) -> None:
        """Take in any kernels that have been compiled in the background, or `wait` for them."""

    def withdraw(self, error: KernelError, warn: bool) -> None:
        self.trust.withdraw(error, warn)
        self.changes += 1

    def guarded[T](self, run: Callable[[], T], must_be_tuned: bool = False) -> T:
        """Call `run`, and if a kernel fails, call it again with that kernel withdrawn."""
        while True:
            try:
                return run()
            except KernelError as error:
                self.withdraw(error, warn=not must_be_tuned)
                if must_be_tuned:
                    raise

    def require_tuned(self, metric: Metric) -> None:
        reason = f"a {metric.name} metric has no kernel" if metric.fold is None else self.untuned
        if reason is not None:
            raise RuntimeError(f'algorithm="tuned" cannot run: {reason}. Use algorithm="auto".')
