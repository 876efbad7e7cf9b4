"""What happens at the start and the end of every public call."""

from types import TracebackType

from . import blas
from .places import Place
from .threads import CALL, MIB, host_memory

# Larger batches than this allows gain nothing on a GPU.
DEVICE_MEMORY = 8192 * MIB


class Boundary:
    """Work is done on `place`, for arguments that came from `source`, where results go too.

    Inside, that device is current, and any thread may read the arguments. Only the calling thread
    queues work on a GPU, on its own current stream. On the way out that work is waited for, so
    the caller may overwrite its arguments, and use results and models on any stream or thread.
    """

    def __init__(
        self,
        place: Place,
        source: Place | None = None,
        n_jobs: int | None = None,
        working_memory: float | None = None,
        algorithm: str | None = None,
    ) -> None:
        self.place, self.source = place, source or place
        self.n_jobs, self.working_memory, self.algorithm = n_jobs, working_memory, algorithm

    def __enter__(self) -> None:
        self.outer = CALL.n_jobs, CALL.memory, CALL.blas, CALL.algorithm, CALL.assumptions
        # A call made from inside a worker stays on its thread.
        n_jobs = 1 if CALL.n_jobs == 1 else self.n_jobs
        try:
            memory = self._memory(n_jobs)
            if self.source is not self.place:
                self.source.wait()
        except Exception as error:
            self._explain(error)
            raise
        self.device = self.place.active()
        self.device.__enter__()
        CALL.n_jobs, CALL.memory, CALL.blas = n_jobs, memory, CALL.blas or blas.Hold()
        CALL.algorithm, CALL.assumptions = self.algorithm or CALL.algorithm, None

    def _memory(self, n_jobs: int | None) -> int:
        if self.working_memory is not None:
            return int(min(self.working_memory * MIB, 2**60))
        free = self.place.free_bytes()
        return host_memory(n_jobs) if free is None else min(free // 3, DEVICE_MEMORY)

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        hold = CALL.blas
        CALL.n_jobs, CALL.memory, CALL.blas, CALL.algorithm, CALL.assumptions = self.outer
        try:
            if hold is not CALL.blas:
                hold.release()
            if isinstance(error, Exception):
                self._explain(error)
            self._wait()
        finally:
            self.device.__exit__(None, None, None)

    def _wait(self) -> None:
        try:
            self.place.wait()
            if self.source is not self.place:
                self.source.wait()
        except Exception as error:
            self._explain(error)
            raise

    def _explain(self, error: Exception) -> None:
        clearer = self.place.explained(error) or self.source.explained(error)
        if clearer is not None:
            raise clearer from error
