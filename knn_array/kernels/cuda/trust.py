"""Each variant of a kernel earns trust on each device. After one failure, none is used there."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from ...core.devices import Place
from ...core.threads import build_lock

if TYPE_CHECKING:
    from .launches import Launch, Runtime

T = TypeVar("T")
OLDEST_CAPABILITY = 80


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


def _open(place: Place) -> Kernels:
    if not place.is_cuda:
        return Kernels(None, f"there are no kernels for {place.xp.__name__}")
    capability = int(place.device.compute_capability)
    if capability < OLDEST_CAPABILITY:
        return Kernels(None, f"the GPU's compute capability is {capability / 10}, below 8.0")
    try:
        from .runtime import CupyRuntime
    except ImportError as error:
        return Kernels(None, f"Triton cannot be imported ({error}); pip install triton")
    return Kernels(CupyRuntime(capability))


def kernels_on(place: Place) -> Kernels:
    if place not in DEVICES:
        DEVICES.setdefault(place, _open(place))
    return DEVICES[place]


def with_fallback(place: Place, must_be_tuned: bool, run: Callable[[], T]) -> T:
    """Call `run`, and if a kernel fails, call it again with the kernels withdrawn."""
    try:
        return run()
    except KernelError as error:
        with build_lock():
            kernels = kernels_on(place)
            first, kernels.unusable = kernels.unusable is None, str(error)
        if must_be_tuned:
            raise
        if first:
            warnings.warn(f"Using the portable core on {place.device}: {error}", stacklevel=2)
    return run()
