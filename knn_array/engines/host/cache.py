"""Compiled kernels on disk. A damaged file counts as absent.

Users may share a folder: each writes only files that bear their own id, and reads anyone's kernels.
"""

import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.resources
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
lazy from importlib import metadata

lazy import llvmlite.binding
lazy import platformdirs

from ...core.selection import ABSENT
from .cpu import target

# A cached file starts with a SHA-256 checksum of this many bytes.
CHECKSUM_BYTES = 32
# The kernels are compiled from code in these parts of the package.
KERNEL_SOURCES = "core/filters.py", "core/folds.py", "engines/host", "screens"
PACKAGE = Path(__file__).absolute().parents[2]

# A relative folder keeps the meaning that it first had, whatever os.chdir does later.
_absolute = functools.cache(os.path.abspath)
if "NUMBA_CACHE_DIR" in os.environ:
    _absolute(os.environ["NUMBA_CACHE_DIR"])
# This holds a temporary folder, once no other can be written.
_temporary: list[tempfile.TemporaryDirectory[str]] = []


def _sources(entry: Any) -> Iterator[bytes]:
    """Yield the text of a Python file, or of each one in a folder. The package may be in a zip."""
    if entry.name.endswith(".py"):
        yield entry.read_bytes()
    elif entry.is_dir() and entry.name != "__pycache__":
        for child in sorted(entry.iterdir(), key=lambda child: child.name):
            yield from _sources(child)


@functools.cache
def digest() -> str:
    """Hash all that compiled code depends on: its source, the compilers, the system and the CPU."""
    facts = (
        ABSENT,
        target(),
        metadata.version("numba"),
        llvmlite.__version__,
        llvmlite.binding.get_process_triple(),
        importlib.machinery.EXTENSION_SUFFIXES[0],  # This names Python's binary interface.
    )
    package = importlib.resources.files("knn_array")
    sources = [text for path in KERNEL_SOURCES for text in _sources(package.joinpath(path))]
    return hashlib.sha256(b"".join(sources) + repr(facts).encode()).hexdigest()[:12]


def _folders() -> Iterator[Path]:
    if named := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(_absolute(named))
    else:
        yield PACKAGE / "engines" / "host" / "__pycache__"
        yield Path(_absolute(platformdirs.user_cache_dir("knn_array")))
    yield from (Path(folder.name) for folder in _temporary)


def writable_folder() -> Path:
    """Return the first cache folder that can be written, or else a temporary one."""
    for folder in _folders():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as self_test:
                self_test.write(bytes(1 << 20))
            return folder
        except OSError:
            continue
    _temporary.append(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    return Path(_temporary[-1].name)


def own_path(folder: Path, name: str, suffix: str) -> Path:
    """Return the path of one of this user's files for the kernel `name`."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    return folder / f"{name}-{digest()}-{user}.{suffix}"


def kernel_names() -> set[str]:
    """Return the names of the kernels that have a file in the cache."""
    suffix = f"-{digest()}-"
    paths = (path for folder in _folders() for path in folder.glob(f"*{suffix}*.kernel"))
    return {path.name.partition(suffix)[0] for path in paths}


def read(name: str) -> bytes | None:
    """Return the kernel's object code, or None if no folder has a whole copy."""
    for folder in _folders():
        for path in folder.glob(f"{name}-{digest()}-*.kernel"):
            with contextlib.suppress(OSError):
                stored = path.read_bytes()
                if hashlib.sha256(stored[CHECKSUM_BYTES:]).digest() == stored[:CHECKSUM_BYTES]:
                    return stored[CHECKSUM_BYTES:]
    return None


def write(folder: Path, name: str, code: bytes) -> None:
    """Store a kernel's object code and its checksum, in one atomic step."""
    partial = own_path(folder, name, f"{os.getpid()}.partial")
    partial.write_bytes(hashlib.sha256(code).digest() + code)
    partial.replace(own_path(folder, name, "kernel"))


def refuse(folder: Path, name: str) -> None:
    """Record that the kernel gave a wrong answer, so that later programs do not compile it."""
    own_path(folder, name, "refused").touch()


def is_refused(name: str) -> bool:
    """Return whether the kernel has failed its self-test in an earlier program."""
    return any(own_path(folder, name, "refused").exists() for folder in _folders())


def forget_refusal(name: str) -> None:
    """Let the kernel be compiled and tested again."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            own_path(folder, name, "refused").unlink()
