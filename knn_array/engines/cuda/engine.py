"""CuPy, with Triton's kernels. Each is tested before its first use, and withdrawn if it fails."""

import sys
from collections.abc import Callable, Hashable

lazy import triton

from ...core.distances import Arithmetic
from ...core.folds import Fold
from ...core.metrics import Metric
from ...devices.context import no_deferred_checks, warn_once
from ...devices.device import Array, Device
from ..engine import Engine, KernelError, Machine
lazy from . import overrides
lazy from .arithmetic import EXACT_DISTANCE, DeviceArithmetic, passes_self_test
lazy from .launches import CupyRuntime, Launch

# The kernels need this compute capability, times ten.
OLDEST_CAPABILITY = 75
# Below this compute capability Triton uses no tensor cores, and multiplies float16 in float32.
OLDEST_WITH_TENSOR_CORES = 80
OLDEST_TRITON = 3, 6


def _why_no_kernels(capability: int) -> str | None:
    """Return the reason that no kernel can run on this GPU, with its remedy, if there is one."""
    if capability < OLDEST_CAPABILITY:
        return (
            f"the GPU's compute capability is {capability / 10}, and the kernels need 7.5; "
            'use a newer GPU, or try device="cpu"'
        )
    remedy = 'pip install "triton>=3.6", or PyTorch 2.10 or later, which brings it'
    if sys.platform != "linux":
        remedy = "Triton needs Linux, so on Windows run under WSL 2"
    try:
        version = triton.__version__
    except ImportError as error:
        return f"Triton cannot be imported ({error}); {remedy}"
    is_old = tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON
    return f"Triton {version} is too old; {remedy}" if is_old else None


class CudaEngine(Engine):
    """The engine of one GPU. Its kernels are known by name, and compile when first launched."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.agrees: dict[Fold, bool] = {}
        self.verified: set[Hashable] = set()
        self.capability = int(device.handle.compute_capability)
        # One block of threads may have this much shared memory.
        self.shared_bytes = int(device.handle.attributes["MaxSharedMemoryPerBlockOptin"])
        self.why_no_kernels = _why_no_kernels(self.capability)
        if self.why_no_kernels is None:
            device.overrides = overrides.overrides_for(self)
            self.runtime = CupyRuntime(self.capability)
        else:
            warn_once(f"Using the portable core on {device.name}: {self.why_no_kernels}")

    def machine(self) -> Machine:
        has_kernels = self.why_no_kernels is None
        return Machine(
            False,
            "cuda",
            1,
            has_kernels,
            withdrawn=frozenset(self.withdrawn),
            has_tensor_cores=self.capability >= OLDEST_WITH_TENSOR_CORES,
        )

    def arithmetic(self, device: Device, fold: Fold, weights: Array | None) -> Arithmetic:
        if self.why_no_kernels is None and EXACT_DISTANCE not in self.withdrawn:
            # `pow` is not correctly rounded, so Triton's may differ from CuPy's with no fault.
            if not fold.compilable and fold not in self.agrees:
                self.agrees[fold] = passes_self_test(self, fold, "float64", False)
            if fold.compilable or self.agrees[fold]:
                return DeviceArithmetic(self, fold, weights)
        return super().arithmetic(device, fold, weights)

    def launch(self, kernel: str, launch: Launch) -> None:
        """Launch a program, or raise a KernelError that names `kernel` as the one to withdraw."""
        try:
            if launch.programs:
                self.runtime.launch(launch)
        except MemoryError:
            raise
        except Exception as error:
            raise KernelError(f"it failed to compile or launch ({error})", kernel) from error

    def verify(self, kernel: str, variant: Hashable, self_test: Callable[[], bool]) -> None:
        """Run the self-test of a kernel's variant once, and raise a KernelError if it fails."""
        if (kernel, variant) in self.verified:
            return
        try:
            with no_deferred_checks():
                has_passed = self_test()
        except KernelError, MemoryError:
            raise
        except Exception as error:  # A fault on a GPU surfaces at the next synchronisation.
            raise KernelError(f"it failed its self-test ({error})", kernel) from error
        if not has_passed:
            raise KernelError("it did not reproduce the portable answer", kernel)
        self.verified.add((kernel, variant))

    def withdraw(self, error: KernelError) -> None:
        self.device.wait()  # After a fault nothing can run, and this raises.
        super().withdraw(error)

    def _withdrawal_warning(self, error: KernelError) -> str:
        return (
            f"A GPU kernel is withdrawn, so searches on {self.device.name} that need it may be "
            f"much slower. It is {error.kernel}, and {error}. Upgrade Triton and NVIDIA's driver, "
            "and report this if it stays."
        )

    def require_kernels(self, metric: Metric) -> None:
        super().require_kernels(metric)
        for kernel, error in list(self.withdrawn.items()):
            raise RuntimeError(
                f'algorithm="tuned" cannot run: {kernel} is withdrawn, since {error}. '
                'Use algorithm="auto".'
            )
