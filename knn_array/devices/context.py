"""The context of a public call: its device, its settings, and its deferred checks.

Reading a flag from a GPU waits for all the work that is queued there. So a batch first runs inside
`deferred_checks`, which assumes that its checks pass and reads their flags together. If one has
failed, the batch runs again and reads each flag at once.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import NamedTuple

from . import blas
from .device import Array, Device, device_of, size_of
from .threads import CALL, MIB, host_memory

# Larger batches than this many bytes allow gain nothing on a GPU.
DEVICE_MEMORY = 8192 * MIB
# With fewer bytes free on a GPU, a call takes back what PyTorch has cached there.
LEAST_FREE_BYTES = 1024 * MIB
# Copying this many flags to the host is quicker than counting them on a GPU, and compiles nothing.
MOST_DOWNLOADED_FLAGS = 1 << 18

# A function that tests flags takes `all_true` or `assume_all_true` as an argument of this type.
type FlagCheck = Callable[[Array], bool]


class Settings(NamedTuple):
    """The user's choices that change time and memory, and never an answer."""

    algorithm: str = "auto"
    n_jobs: int | None = None
    working_memory: float | None = None  # This is in MiB.
    progress: bool = True


@functools.cache
def warn_once(message: str) -> None:
    """Warn of a much slower route, unless this process has already given that message."""
    warnings.warn(message, stacklevel=2)


def is_watched() -> bool:
    """Return whether this process writes to a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class call_context:
    """Set up a public call that works on `device`, for arguments and results on `source`.

    Inside, `device` is current, `CALL` holds the settings, and any thread may read the arguments.
    Only the calling thread queues work on a GPU, on its own current stream. That work is waited for
    on the way out, so the caller may then overwrite its arguments, and may use results and models
    on any stream or thread. With no `settings`, the algorithm and `progress` are those of the
    enclosing call.
    """

    def __init__(
        self, device: Device, source: Device | None = None, settings: Settings | None = None
    ) -> None:
        self.device = device
        self.source = source or device
        self.settings = settings or Settings(CALL.algorithm, progress=CALL.progress)

    def __enter__(self) -> None:
        self.outer = dict(vars(CALL))
        # A call made from inside a worker stays on that worker's thread.
        n_jobs = 1 if CALL.n_jobs == 1 else self.settings.n_jobs
        try:
            memory = self._working_bytes(n_jobs)
            if self.source is not self.device:
                self.source.wait()
        except Exception as error:
            self._raise_if_device_is_broken(error)
            raise
        self.activation = self.device.active()
        self.activation.__enter__()
        CALL.n_jobs = n_jobs
        CALL.memory = memory
        CALL.blas = CALL.blas or blas.BlasLimit()
        CALL.algorithm = self.settings.algorithm
        CALL.progress = self.settings.progress
        CALL.deferred_flags = None

    def _working_bytes(self, n_jobs: int | None) -> int:
        if self.settings.working_memory is not None:
            return int(min(self.settings.working_memory * MIB, 2**60))
        free = self.device.reclaim(LEAST_FREE_BYTES)
        return host_memory(n_jobs) if free is None else min(free // 3, DEVICE_MEMORY)

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        blas_limit = CALL.blas
        vars(CALL).update(self.outer)
        try:
            if blas_limit is not CALL.blas:
                blas_limit.release()
            if isinstance(error, Exception):
                self._raise_if_device_is_broken(error)
            if self.device.is_cuda or self.source.is_cuda:
                self._wait()
        finally:
            self.activation.__exit__(None, None, None)

    def _wait(self) -> None:
        try:
            self.device.wait()
            if self.source is not self.device:
                self.source.wait()
        except Exception as error:
            self._raise_if_device_is_broken(error)
            raise

    def _raise_if_device_is_broken(self, error: Exception) -> None:
        clearer = self.device.explained(error) or self.source.explained(error)
        if clearer is not None:
            raise clearer from error


class DeferredCheckFailed(Exception):
    """A check that `deferred_checks` assumed to pass has failed."""


def all_true(flags: Array) -> bool:
    """Return whether every flag is true. On a GPU, this waits for the queued work."""
    if isinstance(flags, bool):
        return flags
    device = device_of(flags)
    if device.is_cuda and flags.size <= MOST_DOWNLOADED_FLAGS:
        return bool(device.download(flags).all())
    return bool(device.xp.count_nonzero(flags) == size_of(flags))


def assume_all_true(flags: Array) -> bool:
    """Like `all_true`, but inside `deferred_checks` it returns True and checks later."""
    if isinstance(flags, bool):
        return flags
    if CALL.deferred_flags is None:
        return all_true(flags)
    CALL.deferred_flags.append(flags)
    return True


def confirm_all_true(flags: Array) -> bool:
    """Like `all_true`, and with the same wait it also reads the flags deferred so far."""
    if not CALL.deferred_flags:
        return all_true(flags)
    *deferred, own = device_of(flags).download_all([*CALL.deferred_flags, flags])
    CALL.deferred_flags.clear()
    if not all(earlier.all() for earlier in deferred):
        raise DeferredCheckFailed
    return bool(own.all())


def confirm_deferred() -> None:
    """Read the flags deferred so far, and raise DeferredCheckFailed if one is false."""
    if CALL.deferred_flags and not confirm_all_true(CALL.deferred_flags[-1]):
        raise DeferredCheckFailed


@contextlib.contextmanager
def no_deferred_checks() -> Iterator[None]:
    """Make every check read its flags at once, even inside `deferred_checks`."""
    outer = CALL.deferred_flags
    CALL.deferred_flags = None
    try:
        yield
    finally:
        CALL.deferred_flags = outer


@contextlib.contextmanager
def deferred_checks() -> Iterator[None]:
    """Put off `assume_all_true` until the end, and raise DeferredCheckFailed if it was wrong."""
    outer = CALL.deferred_flags
    CALL.deferred_flags = []
    try:
        try:
            yield
        except ValueError as error:  # The error may only follow from a wrong assumption.
            raise DeferredCheckFailed from error
        confirm_deferred()
    finally:
        CALL.deferred_flags = outer
