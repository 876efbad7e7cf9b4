"""One shared pool of threads, which the caller joins. Work inside it never spawns more."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Elements in a block of a pass over the data: small enough for its temporaries to stay in cache.
BLOCK_ELEMENTS = 1 << 18
# OpenBLAS keeps products with fewer multiplications than this on the calling thread.
SERIAL_PRODUCT = 1 << 18


class _Call(threading.local):
    n_jobs: int | None = None
    stop: threading.Event | None = None


class _Process:
    """State that a forked child must not inherit: its parent's threads do not exist there."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="knn_array")
        self.blas_lock = threading.Lock()
        self.blas_users = 0
        self.blas_limit: Any = None
        self.build_lock = threading.RLock()

    def after_fork(self) -> None:
        if self.blas_users:
            self.blas_limit.restore_original_limits()
        self.__init__()  # type: ignore[misc]


_call = _Call()
_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.after_fork)


def build_lock() -> contextlib.AbstractContextManager[Any]:
    """Held while a screen or a kernel is built, so that racing threads build it once."""
    return _process.build_lock


@functools.cache
def _container_cores() -> int:
    import joblib

    return int(joblib.cpu_count())


def thread_count() -> int:
    """Threads for the current call: `n_jobs`, within affinity, quota and OMP_NUM_THREADS."""
    n_jobs = _call.n_jobs
    if n_jobs == 1:
        return 1
    cores = _container_cores()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    if n_jobs is None:
        asked = os.environ.get("OMP_NUM_THREADS", "")  # how joblib and Dask share out cores
        n_jobs = int(asked) if asked.isdecimal() else cores
    return max(1, min(cores, n_jobs) if n_jobs >= 0 else cores + 1 + n_jobs)


class using:
    """Limit this thread's calls to `n_jobs` threads. Inside a worker the limit stays at one."""

    def __init__(self, n_jobs: int | None) -> None:
        self.n_jobs = n_jobs

    def __enter__(self) -> None:
        self.before = _call.n_jobs
        if self.before != 1:
            _call.n_jobs = self.n_jobs

    def __exit__(self, *_: object) -> None:
        _call.n_jobs = self.before


def checkpoint() -> None:
    """Give up here if the call has been interrupted, or has failed on another thread."""
    if _call.stop is not None and _call.stop.is_set():
        raise CancelledError


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    workers = min(len(items), thread_count()) if len(items) > 1 else 1
    if workers == 1:
        results = []
        for item in items:
            checkpoint()
            results.append(function(item))
        return results

    done: dict[int, R] = {}
    todo = iter(range(len(items)))
    stop = threading.Event()
    errors: list[BaseException] = []

    def work() -> None:
        before = _call.n_jobs, _call.stop
        _call.n_jobs, _call.stop = 1, stop
        try:
            for position in todo:
                checkpoint()
                done[position] = function(items[position])
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            _call.n_jobs, _call.stop = before

    helpers: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # once the main thread has ended, the pool is closed
        helpers.extend(_process.pool.submit(work) for _ in range(workers - 1))
    try:
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    finally:
        stop.set()
    if errors:
        raise errors[0]
    return [done[position] for position in range(len(items))]


def spans(count: int, size: int) -> list[slice]:
    """Slices of at most `size` that cover range(count)."""
    size = max(1, size)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def map_blocks(function: Callable[[slice], R], count: int, width: int, on_host: bool) -> list[R]:
    """Pass over rows: in small blocks across threads on the host, in large ones on a device."""
    if on_host:
        return parallel_map(function, spans(count, BLOCK_ELEMENTS // width))
    return [function(block) for block in spans(count, 64 * BLOCK_ELEMENTS // width)]


@functools.cache
def _blas() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS has one setting for the process, so the last thread out restores it."""
    with _process.blas_lock:
        if not _process.blas_users:
            _process.blas_limit = _blas().limit(limits=1)
        _process.blas_users += 1
    try:
        yield
    finally:
        with _process.blas_lock:
            _process.blas_users -= 1
            if not _process.blas_users:
                _process.blas_limit.restore_original_limits()


def matmul(left: Any, right: Any) -> Any:
    """left @ right on the calling thread alone."""
    if left.size * right.shape[-1] < SERIAL_PRODUCT:
        return left @ right
    with one_blas_thread():
        return left @ right
