"""Compile kernels in another process, which tests them and leaves them in the cache.

That process holds none of this one's locks, and cannot be broken by a fork here. It is isolated
from the user's modules and settings.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

lazy import filelock

from . import cache
from .cpu import target
from .kernel import Kernel, kernel_at

# Numba imports optional modules by name, such as coverage and yaml, so a folder of the user's own
# files must not be on the compiler's path. knn_array may lie in such a folder, which is therefore
# on the path only while the package is imported. The standard library always comes first.
BOOTSTRAP = """
import json, os, site, sys
order = json.loads(sys.argv[1])
if not order["urgent"] and hasattr(os, "nice"):
    os.nice(19)
sys.modules.update(dict.fromkeys(order["hidden_modules"]))
after_standard_library = len(sys.path)
sys.path += order["library_folders"]
site.main()
sys.path.insert(after_standard_library, order["package_folder"])
import knn_array
del sys.path[after_standard_library]
from knn_array.engines.host.compiler import main
main(order["kernels"], order["urgent"], order["awaited"])
"""


def _library_folders() -> list[str]:
    """Return the entries of sys.path that hold installed packages or a checkout of Numba."""
    folders = (Path(entry).resolve() for entry in sys.path)
    return [
        str(folder)
        for folder in folders
        if any(folder.glob("*.dist-info")) or any(folder.glob("numba/__init__.py"))
    ]


def _hidden_modules(library_folders: list[str]) -> list[str]:
    """Return the name of the user's script if it lies among packages, as in a serverless bundle."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve()
    return [script.stem] if script.is_file() and str(script.parent) in library_folders else []


def _environment(folder: Path) -> dict[str, str]:
    """Return the compiler's variables. None of the user's may change the code that is cached."""
    cpu_name, cpu_features = target()
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "PYTHONHOME" or not name.startswith(("NUMBA_", "PYTHON"))
    }
    return inherited | {
        "NUMBA_CACHE_DIR": str(folder),
        "NUMBA_CPU_NAME": cpu_name,
        "NUMBA_CPU_FEATURES": cpu_features,
        "OMP_NUM_THREADS": "1",
    }


def _windows_flags(urgent: bool) -> int:
    """Return the flags that stand for a process group and niceness on Windows, and else 0."""
    if sys.platform != "win32":
        return 0
    priority = 0 if urgent else subprocess.IDLE_PRIORITY_CLASS
    return subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW | priority


class Compile:
    """One run of the compiler, which Ctrl-C at the terminal does not reach.

    Unless it is `urgent`, it takes only idle cores. An `awaited` run ends when this program does,
    and any other goes on until its kernels are in the cache.
    """

    def __init__(self, kernels: Sequence[Kernel], urgent: bool, awaited: bool) -> None:
        self.kernels = kernels
        self.urgent = urgent
        self.owner = os.getpid()
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("there is no Python to start")
        folder = cache.writable_folder()
        library_folders = _library_folders()
        order = {
            "kernels": [[kernel.source, kernel.variant, kernel.self_test] for kernel in kernels],
            "urgent": urgent,
            "awaited": awaited,
            "package_folder": str(cache.PACKAGE.parent),
            "library_folders": library_folders,
            "hidden_modules": _hidden_modules(library_folders),
        }
        no_bytecode = ["-B"] if sys.dont_write_bytecode else []
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-S", *no_bytecode, "-c", BOOTSTRAP, json.dumps(order)],
            stdin=subprocess.PIPE if awaited else subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            cwd=folder,  # Numba reads settings from a file in the current folder.
            env=_environment(folder),
            process_group=0,  # Linux would give a new session its own share, whatever its niceness.
            creationflags=_windows_flags(urgent),
        )

    def wait_or_kill(self) -> None:
        """Wait for the compiler to end, and kill it if the wait is interrupted."""
        with self.process:
            try:
                self.process.wait()
            finally:
                self.process.kill()

    def complaint(self) -> str:
        """Return the reason why the compiler left a kernel out."""
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        if lines and self.process.returncode == 1:
            return lines[-1]
        return f"the compiler ended with status {self.process.returncode}"


def _exit_with_parent() -> None:
    """End this process when its standard input closes, which the parent's end always causes."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _build(kernel: Kernel, folder: Path) -> None:
    """Compile, test and store a kernel.

    An exception is not recorded, since it may not come again.
    """
    try:
        importlib.import_module("numba")
    except ImportError as error:
        sys.exit(
            f"Numba cannot be imported ({_first_line(error)}), so no kernel can be compiled. "
            'To restore them, run pip install numba "numpy<2.6".'
        )
    code = kernel.compiled()
    kernel.install(code)
    if kernel.passes_self_test():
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
