"""The interface of a device's engine, and the standard engine, which has no kernels.

A kernel is trusted only after a self-test, in which it reproduces the standard answer on a small
hard problem. One that fails at any time is withdrawn, and the search goes on without it.
"""

import warnings
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.distances import Arithmetic, PortableArithmetic
from ..core.folds import Fold
from ..core.measure import Backend
from ..core.metrics import Metric
from ..core.rows import Rows
from ..core.selection import ABSENT
from ..devices.device import HOST, Array, Device
from ..devices.threads import CALL

# These are CPU kernels, which must be loaded before a route that needs them can run.
type Kernels = tuple[Any, ...]

# A call waits for the compiler only if that saves this many seconds for each kernel.
WORTH_WAITING = 1.5
# A kernel measures all rows for many queries or for one, or it measures chosen pairs.
MEASUREMENTS = "many queries", "one query", "pairs"


class KernelError(RuntimeError):
    """A kernel failed to compile, to launch, or to reproduce the standard answer.

    `kernel` is the one to withdraw. None stands for all of the device's kernels.
    """

    def __init__(self, reason: str, kernel: Hashable = None) -> None:
        super().__init__(reason)
        self.kernel = kernel


class Machine(NamedTuple):
    """What the planner knows of an engine."""

    is_cpu: bool
    family: str  # This is the CPU's instruction set, "cuda" or "standard".
    threads: int
    has_kernels: bool
    available: Container[str] = frozenset()  # These kernels are loaded or cached, by name.
    withdrawn: frozenset[Hashable] = frozenset()
    has_tensor_cores: bool = False  # The GPU has tensor cores that Triton can use.

    def compile_seconds(self, kernels: Kernels) -> float:
        """Return the time that a call would wait for those of the kernels that are unavailable."""
        return WORTH_WAITING * len([it for it in kernels if it.name not in self.available])

    def would_load(self, kernels: Kernels, saving: float) -> bool:
        """Return whether the kernels are available, or save enough seconds to wait for."""
        wait = self.compile_seconds(kernels)
        is_worthwhile = not wait or saving >= wait
        return is_worthwhile and self.withdrawn.isdisjoint(kernels)


class Engine:
    """The engine of a device that runs only the Array API's definitions."""

    def __init__(self, device: Device) -> None:
        self.device = device
        # The version rises whenever kernels come or go, which makes earlier plans stale.
        self.version = 0
        self.why_no_kernels: str | None = f"there are no kernels for {device.library}"
        self.compiles: list[Any] = []  # These compilers are running in the background.
        self.withdrawn: dict[Hashable, KernelError] = {}

    def machine(self) -> Machine:
        """Describe this engine as it is now, without reading the disk."""
        return Machine(False, "standard", 1, has_kernels=False)

    def exact_kernels(self, folds: Sequence[Fold], layout: str = "dense") -> Kernels:
        """Return the kernels that compute these folds for rows in that layout."""
        return ()

    def backend(self, layout: str) -> Backend:
        """Return the function that makes the arithmetic for rows in that layout."""
        return self.arithmetic

    def arithmetic(self, device: Device, fold: Fold, weights: Array | None) -> Arithmetic:
        """Return the fastest arithmetic for dense rows that can run now."""
        return PortableArithmetic(device, fold, weights)

    def load(self, kernels: Kernels) -> None:
        """Load the kernels, and wait for any that must be compiled, or raise a KernelError."""

    def look_in_cache(self, saving: float) -> None:
        """Make the cached kernels available, unless they would save too few seconds."""

    def note_missing(self, kernels: Kernels, saving: float) -> None:
        """Record the seconds that a call lost for want of the kernels, which may compile them."""

    def poll(self, wait: bool = False) -> None:
        """Take in the kernels that have been compiled in the background, or `wait` for them."""

    def prefer(self, kernels: Kernels, saving: float) -> None:
        """Load kernels that a call can do without, if the seconds that they save repay it."""
        if all(kernel.entry is not None for kernel in kernels):
            return
        self.look_in_cache(saving)
        if self.why_no_kernels is None and self.machine().would_load(kernels, saving):
            self.load(kernels)
        else:
            self.note_missing(kernels, saving)

    def withdraw(self, error: KernelError) -> None:
        """Stop using the kernel that failed, and warn once for each reason.

        A call with algorithm="tuned" insists on kernels, so it gets the error instead.
        """
        is_known = any(str(error) == str(earlier) for earlier in list(self.withdrawn.values()))
        is_first = self.withdrawn.setdefault(error.kernel, error) is error
        if error.kernel is None:
            self.why_no_kernels = str(error)
        self.version += 1
        if CALL.algorithm == "tuned":
            raise error
        if is_first and not is_known:
            warnings.warn(self._withdrawal_warning(error), stacklevel=2)

    def _withdrawal_warning(self, error: KernelError) -> str:
        if error.kernel is None:
            return f"Using the portable core on {self.device.name}: {error}"
        return f"A CPU kernel is withdrawn, so searches that need it may be much slower: {error}"

    def retrying[T](self, run: Callable[[], T]) -> T:
        """Call `run`. If a kernel fails, withdraw it and call `run` again."""
        while True:
            try:
                return run()
            except KernelError as error:
                self.withdraw(error)

    def require_kernels(self, metric: Metric) -> None:
        """Refuse algorithm="tuned" where no kernel can compute this metric."""
        reason = self.why_no_kernels
        if metric.fold is None:
            reason = f"a {metric.name} metric has no kernel"
        if reason is not None:
            raise RuntimeError(f'algorithm="tuned" cannot run: {reason}. Use algorithm="auto".')


def distances_match(
    backend: Backend,
    device: Device,
    fold: Fold,
    dtype: np.dtype[np.generic] | str,
    is_scaled: bool,
    width: int = 7,
    measurements: Sequence[str] = MEASUREMENTS,
) -> bool:
    """Return whether a backend's distances have the same bits as the standard ones.

    The problem has ragged edges, a subnormal, and sums whose last bits depend on their order and
    on fused multiply-adds.
    """
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 120, (259, width))
    points = rng.uniform(0, 120, (33, width))
    values[0] = 1e-40
    points[0] = 0
    ids = rng.integers(-2, len(values), (len(points), 17))
    ids[ids < 0] = ABSENT
    scaling = rng.uniform(1, 3, (len(values), 2))
    weights = rng.uniform(0, 90, (fold.parameters, width)) if fold.parameters else None

    def measured(backend: Backend, device: Device, measurement: str) -> Array:
        arithmetic = backend(device, fold, weights)
        stored = device.put(values.astype(dtype))
        references = Rows(device, stored, device.put(scaling) if is_scaled else None)
        queries = Rows(device, device.put(points[1:2] if measurement == "one query" else points))
        if measurement == "pairs":
            return HOST.put(arithmetic.pairs(queries, references, device.put(ids)))
        return HOST.put(arithmetic.dense(queries, references))

    # The host's answer compiles nothing, but its `pow` may round otherwise than the device's.
    standard_device = HOST if fold.compilable else device
    return all(
        np.array_equal(
            measured(backend, device, measurement),
            measured(PortableArithmetic, standard_device, measurement),
        )
        for measurement in measurements
    )
