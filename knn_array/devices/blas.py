"""Keep BLAS on the thread that calls it, since our own threads already fill the cores."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

lazy import threadpoolctl

from .threads import CALL, Lock, uninterrupted

# OpenBLAS keeps products with fewer multiplications than this on the calling thread.
SERIAL_PRODUCT = 1 << 18


@functools.cache
def _libraries() -> tuple[Any, Any]:
    """Return the BLAS libraries with a limit for each thread, and those limited by process."""
    loaded = uninterrupted(lambda: threadpoolctl.ThreadpoolController().select(user_api="blas"))
    paths: dict[bool, list[str]] = {True: [], False: []}
    for info in loaded.info():
        by_thread = info["internal_api"] == "mkl" or info.get("threading_layer") == "openmp"
        paths[by_thread].append(info["filepath"])
    return loaded.select(filepath=paths[True]), loaded.select(filepath=paths[False])


def _set_for_the_process(limits: dict[str, int] | int) -> None:
    """Set a limit. Threadpoolctl ignores other threads until this one has left a `with` block."""
    shared = _libraries()[1]
    shared.limit(limits=limits)
    with shared.limit(limits=None):
        pass


class BlasLimit:
    """One call's claim on the limit for the process. The last call to end restores it."""

    lock = Lock()
    holders: set[BlasLimit] = set()  # noqa: RUF012
    before: dict[str, int]

    def take(self) -> None:
        with BlasLimit.lock:
            if not BlasLimit.holders:
                BlasLimit.before = {i["filepath"]: i["num_threads"] for i in _libraries()[1].info()}
            BlasLimit.holders.add(self)
            _set_for_the_process(1)

    def release(self) -> None:
        if self in BlasLimit.holders:
            with BlasLimit.lock:
                BlasLimit.holders.remove(self)
                if not BlasLimit.holders:
                    _set_for_the_process(BlasLimit.before)


def _after_fork() -> None:
    for hold in list(BlasLimit.holders):  # Their threads do not exist in the child.
        hold.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Hold BLAS to one thread. A limit for the whole process is set only inside a public call."""
    if CALL.blas is not None and CALL.blas not in BlasLimit.holders:
        CALL.blas.take()
    own = _libraries()[0]
    with own.limit(limits=1) if own.lib_controllers else contextlib.nullcontext():
        yield


def matmul(left: Any, right: Any) -> Any:
    """Multiply two NumPy matrices on the calling thread alone."""
    if left.size * right.shape[-1] < SERIAL_PRODUCT:
        return left @ right
    with one_thread():
        return left @ right
