"""One shared pool of threads, which the caller joins. Work inside it never spawns more."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

lazy import joblib

# Both modules register exit handlers, which Python refuses once the main thread has ended. joblib,
# and so scikit-learn, imports them, and may first be needed by a later thread or by atexit.
importlib.import_module("concurrent.futures.process")
importlib.import_module("concurrent.futures.thread")

MIB = 1 << 20
# The default working memory: at least the first, and the second for each thread.
HOST_MEMORY, THREAD_MEMORY = 256 * MIB, 64 * MIB


class _Call(threading.local):
    """What holds for the public call that this thread is working on. A Boundary sets it."""

    n_jobs: int | None = None
    memory = HOST_MEMORY  # working bytes, across all the call's threads
    blas: Any = None
    algorithm = "auto"  # "portable" forbids kernels, and "tuned" insists on them
    assumptions: list[Any] | None = None  # flags on a device that have yet to be read
    stop: threading.Event | None = None


CALL = _Call()


class Lock:
    """Reentrant, and free in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self.by_process: dict[int, Any] = {}

    def _own(self) -> Any:
        return self.by_process.setdefault(os.getpid(), threading.RLock())

    def __enter__(self) -> None:
        self._own().acquire()

    def __exit__(self, *_: object) -> None:
        self._own().release()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child needs its own."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="knn_array")


# A fork waits for what is done under this lock, so that the child never inherits half of it.
_WHOLE = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_WHOLE.acquire, after_in_parent=_WHOLE.release, after_in_child=_WHOLE.release
    )


def uninterrupted[R](step: Callable[[], R]) -> R:
    """Run a brief step, such as an import, that neither Ctrl-C nor a fork may stop halfway."""
    done: Future[R] = Future()

    def run() -> None:
        try:
            with _WHOLE:
                done.set_result(step())
        except Exception as error:
            done.set_exception(error)

    if threading.current_thread() is threading.main_thread():  # the only one that Ctrl-C reaches
        try:
            threading.Thread(target=run).start()
        except RuntimeError:  # The system has no thread to give.
            run()
    else:
        run()
    return done.result()


@functools.cache
def _container_cores() -> int:
    return uninterrupted(lambda: int(joblib.cpu_count()))


def thread_count() -> int:
    """Threads for the current call: `n_jobs`, within affinity, quota and OMP_NUM_THREADS."""
    n_jobs = CALL.n_jobs
    if n_jobs == 1:
        return 1
    cores = min(_container_cores(), os.process_cpu_count() or 1)
    if n_jobs is None:
        asked = os.environ.get("OMP_NUM_THREADS", "")  # how joblib and Dask share out cores
        n_jobs = int(asked) if asked.isdecimal() else cores
    return max(1, min(cores, n_jobs) if n_jobs >= 0 else cores + 1 + n_jobs)


@functools.lru_cache(maxsize=16)
def host_memory(n_jobs: int | None) -> int:
    """Threads share it, and a smaller share would leave their batches too short."""
    with using(n_jobs):
        return max(HOST_MEMORY, THREAD_MEMORY * thread_count())


class using:
    """Limit this thread's calls to `n_jobs` threads. Inside a worker the limit stays at one."""

    def __init__(self, n_jobs: int | None) -> None:
        self.n_jobs = n_jobs

    def __enter__(self) -> None:
        self.before = CALL.n_jobs
        if self.before != 1:
            CALL.n_jobs = self.n_jobs

    def __exit__(self, *_: object) -> None:
        CALL.n_jobs = self.before


def checkpoint() -> None:
    """Give up here if the call has been interrupted, or has failed on another thread."""
    if CALL.stop is not None and CALL.stop.is_set():
        raise CancelledError


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    workers = min(len(items), thread_count()) if len(items) > 1 else 1
    if workers == 1:
        results = []
        for item in items:
            checkpoint()
            results.append(function(item))
        return results

    done: dict[int, R] = {}
    todo = threading.serialize_iterator(range(len(items)))
    stop = threading.Event()
    errors: list[BaseException] = []
    shared = CALL.memory, CALL.blas

    def work() -> None:
        before = CALL.n_jobs, CALL.stop, CALL.memory, CALL.blas
        CALL.n_jobs, CALL.stop, CALL.memory, CALL.blas = 1, stop, *shared
        try:
            for position in todo:
                checkpoint()
                done[position] = function(items[position])
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            CALL.n_jobs, CALL.stop, CALL.memory, CALL.blas = before

    helpers: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # once the main thread has ended, the pool is closed
        helpers.extend(_pool(os.getpid()).submit(work) for _ in range(workers - 1))
    try:
        work()
        _join(helpers)
    finally:
        stop.set()
        _join(helpers)  # even after Ctrl-C, none outlives the call
    if errors:
        raise errors[0]
    return [done[position] for position in range(len(items))]


def _join(helpers: list[Future[None]]) -> None:
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def ahead[T, R](load: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[T, R]]:
    """(item, load(item)) in order, with the next one loading on another thread."""

    def start(item: T) -> Callable[[], R]:
        try:
            return loader.submit(load, item).result
        except RuntimeError:  # Once the main thread has ended, no pool takes work.
            return functools.partial(load, item)

    with ThreadPoolExecutor(1) as loader:
        coming = start(items[0])
        for position, item in enumerate(items):
            loaded = coming()
            if position + 1 < len(items):
                coming = start(items[position + 1])
            yield item, loaded


def spans(count: int, size: int) -> list[slice]:
    """Slices of at most `size` that cover range(count)."""
    size = max(1, size)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def even_spans(count: int, size: int) -> list[slice]:
    """The same, as few and as nearly equal as can be. The first is the longest."""
    pieces = -(-count // max(1, size))
    return [slice(-(-count * i // pieces), -(-count * (i + 1) // pieces)) for i in range(pieces)]
