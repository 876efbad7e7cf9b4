"""The process that compiles kernels, tries them, and leaves them in the cache.

Here a compile holds no lock of the user's process, and neither Ctrl-C nor a fork can break it.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

lazy import filelock

from ...devices.places import HOST
from ..trust import KernelError, Trust
from . import cache
from .cpu import target
from .kernel import REFUSED, Kernel, kernel_at


class Compile:
    """One run of that process. Unless it is `urgent`, it takes only idle cores."""

    def __init__(self, kernels: Sequence[Kernel], urgent: bool) -> None:
        self.kernels, self.urgent, self.owner = kernels, urgent, os.getpid()
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("there is no Python to start")
        (name, features), folder = target(), str(cache.writable_folder())
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *map(str, sys.path)]),
            "NUMBA_CACHE_DIR": folder,
            "NUMBA_CPU_NAME": name,
            "NUMBA_CPU_FEATURES": features,
            "NUMBA_DISABLE_JIT": "0",
            "OMP_NUM_THREADS": "1",
        }
        order = json.dumps([urgent, [[k.source, k.variant, k.trial] for k in kernels]])
        yields = "import os; os.nice(19); " * (not urgent and hasattr(os, "nice"))
        command = [
            sys.executable,
            "-P",
            "-c",
            f"{yields}from {__name__} import main; main()",
            order,
        ]
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log, env=environment,
            process_group=0,  # Linux would give a new session its own share, whatever its niceness
        )  # fmt: skip

    def complaint(self) -> str:
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        lines = [line for line in lines if "Error" in line] or lines
        return lines[-1] if lines else f"the compiler ended with status {self.process.returncode}"


def build(kernel: Kernel, folder: Path) -> None:
    code = kernel.compiled()
    kernel.install(code)
    try:
        Trust(HOST).verify(kernel.name, None, kernel.passes_trial)
    except KernelError as error:
        code = REFUSED + str(error).encode()
    cache.write(folder, kernel.name, code)


def main() -> None:
    (urgent, names), folder = json.loads(sys.argv[1]), cache.writable_folder()
    for kernel in (kernel_at(*name) for name in names):
        # Many processes may wish for one kernel. A process that waits must not queue behind them.
        lock = folder / f"{kernel.name}.lock"
        with contextlib.nullcontext() if urgent else filelock.FileLock(lock):
            if not kernel.load():
                build(kernel, folder)
