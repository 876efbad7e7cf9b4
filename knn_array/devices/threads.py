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
# The default working memory is at least this many bytes.
HOST_MEMORY = 256 * MIB
# It is also at least this many bytes for each thread.
THREAD_MEMORY = 64 * MIB


class _Call(threading.local):
    """The settings of the public call that this thread is working on, which `call_context` sets."""

    def __init__(self) -> None:
        self.n_jobs: int | None = None
        # This thread, with any that it starts, may use so many working bytes.
        self.memory = HOST_MEMORY
        self.blas: Any = None
        self.algorithm = "auto"  # "portable" forbids kernels and overrides, and "tuned" insists.
        self.progress = True  # The call may show a watching user what it is doing.
        self.deferred_flags: list[Any] | None = None  # These flags have yet to be read.
        self.stop: threading.Event | None = None


CALL = _Call()


class Lock:
    """A reentrant lock that is free in a forked child, where the thread that held it is gone."""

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
    """Return the pool of a process. A forked child needs its own."""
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

    # Ctrl-C reaches only the main thread.
    if threading.current_thread() is threading.main_thread():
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
    """Return the call's threads: `n_jobs`, within the affinity, the quota and OMP_NUM_THREADS."""
    n_jobs = CALL.n_jobs
    if n_jobs == 1:
        return 1
    cores = min(_container_cores(), os.process_cpu_count() or 1)
    if n_jobs is None:
        asked = os.environ.get("OMP_NUM_THREADS", "")  # Joblib and Dask share out cores by this.
        n_jobs = int(asked) if asked.isdecimal() else cores
    return max(1, min(cores, n_jobs) if n_jobs >= 0 else cores + 1 + n_jobs)


@functools.lru_cache(maxsize=16)
def host_memory(n_jobs: int | None) -> int:
    """Return the default working memory. It grows with the threads, which share it."""
    with thread_limit(n_jobs):
        return max(HOST_MEMORY, THREAD_MEMORY * thread_count())


class thread_limit:
    """Limit this thread's calls to `n_jobs` threads. Inside a worker the limit stays at one."""

    def __init__(self, n_jobs: int | None) -> None:
        self.n_jobs = n_jobs

    def __enter__(self) -> None:
        self.before = CALL.n_jobs
        if self.before != 1:
            CALL.n_jobs = self.n_jobs

    def __exit__(self, *_: object) -> None:
        CALL.n_jobs = self.before


@contextlib.contextmanager
def memory_limit(size: int) -> Iterator[None]:
    """Give this thread's part of the call `size` bytes of working memory."""
    before = CALL.memory
    CALL.memory = size
    try:
        yield
    finally:
        CALL.memory = before


def stop_if_cancelled() -> None:
    """Give up here if the call has been interrupted, or has failed on another thread."""
    if CALL.stop is not None and CALL.stop.is_set():
        raise CancelledError


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call `function` on each item in the call's threads, each with its share of the memory."""
    workers = min(len(items), thread_count()) if len(items) > 1 else 1
    if workers == 1:
        results = []
        for item in items:
            stop_if_cancelled()
            results.append(function(item))
        return results

    done: dict[int, R] = {}
    todo = threading.serialize_iterator(range(len(items)))
    stop = threading.Event()
    errors: list[BaseException] = []
    shared = vars(CALL) | {
        "n_jobs": 1,
        "stop": stop,
        "memory": CALL.memory // workers,
        "deferred_flags": None,
    }

    def work() -> None:
        before = dict(vars(CALL))
        vars(CALL).update(shared)
        try:
            for position in todo:
                stop_if_cancelled()
                done[position] = function(items[position])
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            vars(CALL).update(before)

    helpers: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # The pool is closed once the main thread has ended.
        helpers.extend(_pool(os.getpid()).submit(work) for _ in range(workers - 1))
    try:
        work()
        _join(helpers)
    finally:
        stop.set()
        _join(helpers)  # No helper outlives the call, even after Ctrl-C.
    if errors:
        raise errors[0]
    return [done[position] for position in range(len(items))]


def _join(helpers: list[Future[None]]) -> None:
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def prefetched[T, R](load: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[T, R]]:
    """Yield (item, load(item)) in order, while the next item loads on another thread."""

    algorithm = CALL.algorithm

    def load_for_caller(item: T) -> R:
        CALL.algorithm = algorithm
        return load(item)

    def start(item: T) -> Callable[[], R]:
        try:
            return loader.submit(load_for_caller, item).result
        except RuntimeError:  # Once the main thread has ended, no pool takes work.
            return functools.partial(load, item)

    with ThreadPoolExecutor(1) as loader:
        coming = start(items[0])
        for position, item in enumerate(items):
            loaded = coming()
            if position + 1 < len(items):
                coming = start(items[position + 1])
            yield item, loaded


def split(count: int, size: int) -> list[slice]:
    """Return slices of at most `size` that cover range(count)."""
    size = max(1, size)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def split_evenly(count: int, size: int) -> list[slice]:
    """Like `split`, with slices as nearly equal as can be. The first is the longest."""
    pieces = -(-count // max(1, size))
    return [slice(-(-count * i // pieces), -(-count * (i + 1) // pieces)) for i in range(pieces)]
