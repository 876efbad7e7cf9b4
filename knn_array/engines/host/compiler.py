"""The process that compiles kernels, tests them, and leaves them in the cache.

A compile here holds no lock of the user's process, and a fork there cannot break it.
"""

import importlib
import os
import sys
import threading
from pathlib import Path

import filelock

from . import cache
from .kernel import Kernel, kernel_at


def _exit_with_parent() -> None:
    """Standard input is a pipe from the parent, which closes however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _build(kernel: Kernel, folder: Path) -> None:
    """Only a wrong answer is recorded as a refusal, since an exception may not come again."""
    try:
        importlib.import_module("numba")
    except ImportError as error:
        sys.exit(
            f"Numba cannot be imported ({_first_line(error)}), so no kernel can be compiled. "
            'To restore them, run pip install numba "numpy<2.6".'
        )
    code = kernel.compiled()
    kernel.install(code)
    if kernel.passes_trial():
        cache.write(folder, kernel.name, code)
    else:
        cache.refuse(folder, kernel.name)


def main(kernels: list[list[str]], urgent: bool, awaited: bool) -> None:
    """Build the kernels that are not in the cache. The last line of output explains a failure."""
    if awaited:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    folder = cache.writable_folder()
    for kernel in (kernel_at(*description) for description in kernels):
        # Many processes may want one kernel, and an urgent one must not queue behind an idle one.
        lock = cache.own_path(folder, kernel.name, "urgent.lock" if urgent else "idle.lock")
        try:
            with filelock.FileLock(lock):
                if not kernel.load():
                    _build(kernel, folder)
        except Exception as error:
            sys.exit(f"{kernel} could not be compiled and tested ({_first_line(error)})")
