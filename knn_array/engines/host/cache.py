"""Compiled kernels on disk. A damaged file counts as absent."""

import functools
import hashlib
import importlib.resources
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import llvmlite
lazy import platformdirs

from ...core.selection import ABSENT
from .cpu import target

CHECKSUM_BYTES = 32


def _sources(folder: Any) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry)
        elif entry.name == "folds.py" or (folder.name == "kernels" and entry.name.endswith(".py")):
            yield entry.read_bytes()


@functools.cache
def digest() -> str:
    """Of all that the code depends on: the folders named kernels, the folds, and the CPU."""
    facts = repr((ABSENT, target(), llvmlite.__version__)).encode()
    sources = _sources(importlib.resources.files("knn_array"))
    return hashlib.sha256(b"".join(sources) + facts).hexdigest()[:12]


_own: list[Any] = []  # a temporary folder, where no other can be written


def _folders() -> Iterator[Path]:
    if named := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(named)
    else:
        yield Path(__file__).parent / "__pycache__"
        yield platformdirs.user_cache_path("knn_array")
    yield from (Path(folder.name) for folder in _own)


def writable_folder() -> Path:
    for folder in _folders():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as trial:
                trial.write(bytes(1 << 20))
            return folder
        except OSError:
            continue
    _own.append(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    return Path(_own[-1].name)


def file_name(name: str) -> str:
    return f"{name}-{digest()}.kernel"


def read(name: str) -> bytes | None:
    for folder in _folders():
        try:
            stored = (folder / file_name(name)).read_bytes()
        except OSError:
            continue
        if hashlib.sha256(stored[CHECKSUM_BYTES:]).digest() == stored[:CHECKSUM_BYTES]:
            return stored[CHECKSUM_BYTES:]
    return None


def write(folder: Path, name: str, content: bytes) -> None:
    partial = folder / f"{name}.{os.getpid()}.partial"
    partial.write_bytes(hashlib.sha256(content).digest() + content)
    partial.replace(folder / file_name(name))
