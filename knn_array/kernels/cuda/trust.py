"""Each variant of a kernel earns trust on each device. After one failure, none is used there."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from ...devices.places import Place
from ...devices.threads import Lock

if TYPE_CHECKING:
    from .launches import Launch, Runtime

T = TypeVar("T")
OLDEST_CAPABILITY = 80
OLDEST_TRITON = 3, 3


class KernelError(RuntimeError):
    """A GPU kernel failed to compile, to launch, or to reproduce the portable answer."""


@dataclass
class Kernels:
    runtime: Runtime | None
    unusable: str | None = None
    verified: set[Hashable] = field(default_factory=set)

    def launch(self, launch: Launch) -> None:
        assert self.runtime is not None
        try:
            self.runtime.launch(launch)
        except MemoryError:
            raise
        except Exception as error:
            raise KernelError(
                f"{launch.program.__name__} failed to compile or launch: {error}"
            ) from error

    def verify(self, variant: tuple[Hashable, ...], matches: Callable[[], bool]) -> None:
        if variant in self.verified:
            return
        try:
            matched = matches()
        except (KernelError, MemoryError):
            raise
        except Exception as error:  # a fault on the GPU surfaces at the next synchronisation
            raise KernelError(f"{variant[0]} failed on a trial problem: {error}") from error
        if not matched:
            raise KernelError(f"{variant[0]} did not reproduce the portable answer")
        self.verified.add(variant)


DEVICES: dict[Place, Kernels] = {}
_LOCK = Lock()


def _open(place: Place) -> Kernels:
    if not place.is_cuda:
        return Kernels(None, f"there are no kernels for {place.xp.__name__}")
    capability = int(place.device.compute_capability)
    if capability < OLDEST_CAPABILITY:
        return Kernels(None, f"the GPU's compute capability is {capability / 10}, below 8.0")
    try:
        import triton
    except ImportError as error:
        problem = f"Triton cannot be imported ({error})"
    else:
        if tuple(map(int, triton.__version__.split(".")[:2])) >= OLDEST_TRITON:
            from .runtime import CupyRuntime

            return Kernels(CupyRuntime(capability))
        problem = f"Triton {triton.__version__} is too old"
    problem += '; pip install "triton>=3.3", or PyTorch 2.7 or later, which brings it'
    if sys.platform == "linux":  # elsewhere there is no Triton to install
        warnings.warn(f"Using the portable core on {place.name}: {problem}.", stacklevel=2)
    return Kernels(None, problem)


def kernels_on(place: Place) -> Kernels:
    if place not in DEVICES:
        DEVICES.setdefault(place, _open(place))
    return DEVICES[place]


def with_fallback(place: Place, must_be_tuned: bool, run: Callable[[], T]) -> T:
    """Call `run`, and if a kernel fails, call it again with the kernels withdrawn."""
    try:
        return run()
    except KernelError as error:
        place.wait()  # after a fault nothing can run, and this raises
        with _LOCK:
            kernels = kernels_on(place)
            first, kernels.unusable = kernels.unusable is None, str(error)
        if must_be_tuned:
            raise
        if first:
            warnings.warn(f"Using the portable core on {place.name}: {error}", stacklevel=2)
    return run()
