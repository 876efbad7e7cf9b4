"""Load Triton's binaries with CuPy, and launch them on its current stream."""

from typing import Any

import cupy

from .launches import Launch, compiled, cubin_path

# A kernel must ask for more shared memory than this.
DEFAULT_SHARED_BYTES = 47 << 10


class CupyRuntime:
    """For one device, which must be the current one."""

    def __init__(self, capability: int) -> None:
        self.capability = capability
        self.loaded: dict[Any, tuple[Any, Any, int]] = {}

    def _load(self, launch: Launch) -> tuple[Any, Any, int]:
        driver = cupy.cuda.runtime.driverGetVersion() // 1000
        kernel, spare = compiled(launch, self.capability, driver)
        module = cupy.RawModule(path=cubin_path(kernel))
        function = module.get_function(kernel.name)
        if kernel.metadata.shared > DEFAULT_SHARED_BYTES:
            function.max_dynamic_shared_size_bytes = kernel.metadata.shared
        return function, kernel.metadata, spare

    def launch(self, launch: Launch) -> None:
        variant = launch.variant
        if (loaded := self.loaded.get(variant)) is None:
            loaded = self.loaded[variant] = self._load(launch)
        function, metadata, spare = loaded
        # CuPy passes a Python int in 64 bits.
        arguments = [x if isinstance(x, int) else cupy.ascontiguousarray(x) for x in launch.values]
        function(
            (launch.programs,),
            (32 * metadata.num_warps,),
            (*arguments, *[0] * spare),
            shared_mem=metadata.shared,
        )
