"""The jobs of the GPU's benchmarks, whose data is made on the device, and how they are timed."""

import statistics
import time
from typing import NamedTuple

from . import datasets

K = 10
# A rehearsal on the simulator keeps at most so many references and queries.
REHEARSED = 3000, 40


class Job(NamedTuple):
    references: int
    width: int
    queries: int
    metric: str = "euclidean"
    kind: str = "Gaussian"

    def __str__(self):
        metric = "" if self.metric == "euclidean" else f", {self.metric}"
        queries = "one query" if self.queries == 1 else f"{self.queries:,} queries"
        return f"{self.kind} {self.references:,} x {self.width}{metric}, {queries}"

    def rehearsed(self):
        references, queries = map(min, REHEARSED, (self.references, self.queries))
        return self._replace(references=references, queries=queries)

    def data(self):
        """Return the references and the queries as CuPy arrays of float32."""
        import cupy

        counts = self.references, self.queries
        if self.kind == "Gaussian":
            cupy.random.seed(0)
            return [cupy.random.standard_normal((n, self.width), dtype="f4") for n in counts]
        # Pixels are scaled to at most 1, or float16 would overflow in the peers.
        images = datasets.fashion_mnist()[::2]
        pairs = zip(images, counts, strict=True)
        return [cupy.asarray(rows[:n]).astype("f4") / 256 for rows, n in pairs]


JOBS = (
    Job(10_000_000, 128, 20_000),
    Job(1_000_000, 768, 100_000),
    Job(60_000, 784, 10_000, kind="Fashion-MNIST"),
    Job(1_000_000, 384, 1),
    Job(1_000_000, 384, 20_000, "cosine"),
    Job(1_000_000, 64, 2000, "manhattan"),
    Job(1_000_000, 3, 100_000),
    Job(100_000, 32, 100),
)


def jobs(rehearse):
    """Yield the jobs whose data is on this machine, and name any other."""
    for job in JOBS:
        if job.kind == "Gaussian" or datasets.DEBIAN_FASHION.exists():
            yield job.rehearsed() if rehearse else job
        else:
            print(f"{job}: missing, since there is no {datasets.DEBIAN_FASHION}")


def warm_seconds(call, rehearse):
    """Return the median time of a call, with the device synchronised, and its last result.

    The calls go on for half a second, or four calls. Their first half only warms up.
    """
    import cupy

    times = []
    while not times or (not rehearse and sum(times) < (2 if len(times) < 4 else 0.5)):
        started = time.perf_counter()
        result = call()
        cupy.cuda.Device().synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[len(times) // 2 :]), result
