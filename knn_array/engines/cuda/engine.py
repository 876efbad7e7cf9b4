"""CuPy, with Triton's kernels. After one of them fails on a device, none is used there."""

import sys
import warnings

lazy import triton

from ...core.distances import Arithmetic
from ...core.folds import Fold
from ...devices.device import Array, Device
from ..engine import Engine, KernelError, Machine
lazy from . import overrides
lazy from .arithmetic import DeviceArithmetic, passes_self_test
lazy from .launches import CupyRuntime, Launch

# The kernels need this compute capability, times ten.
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
    """The engine of one GPU. Its kernels are compiled when they are first launched."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.agrees: dict[Fold, bool] = {}
        self.capability = capability = int(device.handle.compute_capability)
        if capability < OLDEST_CAPABILITY:
            self.why_no_kernels = f"the GPU's compute capability is {capability / 10}, below 8.0"
        elif problem := _triton_problem():
            remedy = 'pip install "triton>=3.6", or PyTorch 2.10 or later, which brings it'
            self.why_no_kernels = f"{problem}; {remedy}"
            if sys.platform == "linux":  # Elsewhere there is no Triton to install.
                message = f"Using the portable core on {device.name}: {self.why_no_kernels}"
                warnings.warn(message, stacklevel=2)
        else:
            device.overrides = overrides.overrides_for(self)
            self.why_no_kernels = None
            self.runtime = CupyRuntime(capability)

    def machine(self) -> Machine:
        return Machine(False, "cuda", 1, has_kernels=self.why_no_kernels is None)

    def arithmetic(self, device: Device, fold: Fold, weights: Array | None) -> Arithmetic:
        if self.why_no_kernels is None:
            # `pow` is not correctly rounded, so Triton's may differ from CuPy's with no fault.
            if not fold.compilable and fold not in self.agrees:
                self.agrees[fold] = passes_self_test(self, fold, "float64", False)
            if fold.compilable or self.agrees[fold]:
                return DeviceArithmetic(self, fold, weights)
        return super().arithmetic(device, fold, weights)

    def launch(self, launch: Launch) -> None:
        try:
            if launch.programs:
                self.runtime.launch(launch)
        except MemoryError:
            raise
        except Exception as error:
            name = launch.program.__name__
            raise KernelError(f"{name} failed to compile or launch: {error}") from error

    def withdraw(self, error: KernelError) -> None:
        self.device.wait()  # After a fault nothing can run, and this raises.
        super().withdraw(error)
