"""Start the compiler's process, isolated from the user's modules and settings."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import cache
from .cpu import target
from .kernel import Kernel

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
    """Windows has flags in place of process groups and niceness. Other systems take none."""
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
            "kernels": [[kernel.source, kernel.variant, kernel.trial] for kernel in kernels],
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
