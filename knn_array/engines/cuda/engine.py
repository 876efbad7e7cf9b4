"""CuPy, with Triton's kernels. After one of them fails on a device, none is used there."""

import sys

lazy import triton

from ...core.distances import Arithmetic
from ...core.folds import Fold
from ...devices.places import Array, Place
from ..engine import Engine, Machine
from ..trust import KernelError
lazy from . import overrides
lazy from .arithmetic import DeviceArithmetic, passes_trial
lazy from .launches import Launch
lazy from .runtime import CupyRuntime

OLDEST_CAPABILITY = 80
OLDEST_TRITON = 3, 6


def _triton_problem() -> str | None:
    try:
        version = triton.__version__
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    old = tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON
    return f"Triton {version} is too old" if old else None


class CudaEngine(Engine):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.agrees: dict[Fold, bool] = {}
        self.capability = capability = int(place.device.compute_capability)
        if capability < OLDEST_CAPABILITY:
            self.untuned = f"the GPU's compute capability is {capability / 10}, below 8.0"
        elif problem := _triton_problem():
            remedy = 'pip install "triton>=3.6", or PyTorch 2.10 or later, which brings it'
            # Elsewhere there is no Triton to install.
            self.withdraw(KernelError(f"{problem}; {remedy}"), warn=sys.platform == "linux")
        else:
            place.overrides = overrides.OVERRIDES
            self.untuned, self.runtime = None, CupyRuntime(capability)

    def machine(self) -> Machine:
        return super().machine()._replace(family="cuda")

    def arithmetic(self, place: Place, fold: Fold, weights: Array | None) -> Arithmetic:
        if self.untuned is None:
            # `pow` is not correctly rounded, so Triton's may differ from CuPy's with no fault.
            if not fold.compilable and fold not in self.agrees:
                self.agrees[fold] = passes_trial(self, fold, "float64", False)
            if fold.compilable or self.agrees[fold]:
                return DeviceArithmetic(self, fold, weights)
        return super().arithmetic(place, fold, weights)

    def launch(self, launch: Launch) -> None:
        try:
            if launch.programs:
                self.runtime.launch(launch)
        except MemoryError:
            raise
        except Exception as error:
            name = launch.program.__name__
            raise KernelError(f"{name} failed to compile or launch: {error}") from error

    def withdraw(self, error: KernelError, warn: bool) -> None:
        self.place.wait()  # after a fault nothing can run, and this raises
        self.untuned = str(error)
        super().withdraw(error, warn)
