"""A CPU kernel by name. Another process compiles it, and this one only loads the code."""

import ctypes
import functools
import mmap
import pkgutil
import re
from collections.abc import Callable
from typing import Any

lazy import llvmlite.binding as llvm

from ...devices.threads import CALL, HOST_MEMORY, MIB, uninterrupted
from ..engine import KernelError
from . import cache
lazy from .kernels.objects import object_code

# LLVM's library takes about this much address space, and cannot be unloaded.
LOADER_BYTES = 192 * MIB


@functools.cache
def require_loader() -> None:
    """Import LLVM, or raise a KernelError if this process cannot run any kernel."""
    try:
        mmap.mmap(-1, LOADER_BYTES + min(CALL.memory, HOST_MEMORY), access=mmap.ACCESS_COPY).close()
    except OSError as error:
        raise KernelError(
            "the limit on address space leaves no room for the kernels beside the working memory; "
            "raise it with ulimit -v"
        ) from error
    try:
        uninterrupted(cache.digest)
    except (ImportError, OSError, MemoryError) as error:
        raise KernelError(
            f"the kernels' loader cannot be imported ({error!r}); run pip install numba llvmlite"
        ) from error
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise KernelError(
            "this process may not execute code that it loads; to use the kernels, lift that "
            "restriction, such as systemd's MemoryDenyWriteExecute or SELinux's execmem"
        ) from error


class Kernel:
    """A CPU kernel. `source` names the function that makes a variant, and `self_test` its test.

    Both are written as "module:function", within knn_array. The self-test may run the kernels that
    are listed before this one in a plan's option.
    """

    def __init__(self, source: str, variant: str, self_test: str) -> None:
        self.source = source
        self.variant = variant
        self.self_test = self_test
        self.name = re.sub(r"\W", "_", f"{source} {variant}".strip())
        self.entry: Callable[[tuple[Any, ...], type[Exception]], int] | None = None

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *arguments: Any) -> int:
        assert self.entry is not None, f"{self} is not among the needs of its route"
        return self.entry(arguments, TypeError)

    def compiled(self) -> bytes:
        """Return the object code. This imports Numba, and takes seconds."""
        return object_code(*pkgutil.resolve_name(f"knn_array.{self.source}")(self.variant))

    def passes_self_test(self) -> bool:
        return not self.self_test or pkgutil.resolve_name(f"knn_array.{self.self_test}")(
            self.variant
        )

    def install(self, code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self.loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self.loader.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.loader.finalize_object()
        address = self.loader.get_function_address("entry")
        self.loader.detach()  # The code stays until the process ends, as any thread may be in it.
        self.entry = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.py_object)(address)

    def load(self) -> bool:
        """Load the kernel if it is in the cache, and return whether it is loaded."""
        if self.entry is None and (code := cache.read(self.name)) is not None:
            self.install(code)
        if self.entry is None and cache.is_refused(self.name):
            raise KernelError(
                f"{self} did not reproduce the portable answer. To test it again, run "
                "python -m knn_array --compile.",
                self,
            )
        return self.entry is not None


_KERNELS: dict[tuple[str, str], Kernel] = {}


def kernel_at(source: str, variant: str = "", self_test: str = "") -> Kernel:
    """Return the one Kernel object for this source and variant."""
    if (source, variant) not in _KERNELS:
        _KERNELS.setdefault((source, variant), Kernel(source, variant, self_test))
    return _KERNELS[source, variant]
