"""Time one classification job on each device, as `python -m knn_array` does."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .devices.choosing import named_device
from .devices.device import HOST, Array, device_count, why_no_cupy
from .engines import engine_of
from .estimators.classifiers import KNeighborsClassifier, are_correct

# A warm time is the median of this many calls.
REPEATS = 3
# A call this long is timed well enough by one repeat.
LONG_SECONDS = 10.0


class Job(NamedTuple):
    """A classification job."""

    references: Array
    labels: Array
    queries: Array
    truth: Array | None  # These are the queries' own labels, where they are known.
    left_out: bool = False  # The queries are the references, and may not find themselves.


def made_up_job(references: int, features: int, queries: int) -> Job:
    """Return a job with ten overlapping Gaussian classes."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 10, references + queries)
    centres = rng.standard_normal((10, features), np.float32) * np.float32(4 / features**0.5)
    rows = rng.standard_normal((len(labels), features), np.float32)
    for start in range(0, len(rows), 1 << 16):
        rows[start : start + (1 << 16)] += centres[labels[start : start + (1 << 16)]]
    return Job(rows[:references], labels[:references], rows[references:], labels[references:])


def available_devices() -> tuple[list[str], str | None]:
    """Return the names of the devices here, and the reason if no GPU is among them."""
    if reason := why_no_cupy():
        return ["cpu"], reason
    return ["cpu", *(f"cuda:{n}" for n in range(device_count()))], None


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def _warm(call: Callable[[], Any]) -> float:
    first = _timed(call)[0]
    if first > LONG_SECONDS:
        return first
    return statistics.median(_timed(call)[0] for _ in range(REPEATS))


def time_device(
    job: Job, device: Any, batch_sizes: Sequence[int], **options: Any
) -> tuple[dict[str, Any], list[Array]]:
    """Return one device's timings in seconds, and its labels, distances and indices."""
    target = named_device(device)
    model = KNeighborsClassifier(device=device, **options)
    asked = None if job.left_out else job.queries
    first, labels = _timed(lambda: model.fit(job.references, job.labels).predict(asked))
    engine_of(target).poll(wait=True)
    with_transfers = without = _warm(lambda: model.predict(job.queries))
    if target is not HOST:
        there = target.put(job.queries)
        target.wait()
        without = _warm(lambda: model.predict(there))

    def batch_seconds(size: int) -> float:
        return _warm(lambda: model.predict(job.queries[:size]))

    timings = {
        "device": str(device),
        "first_call": first,
        "warm_with_transfers": with_transfers,
        "warm_on_device": without,
        "queries_per_second": len(job.queries) / without,
        "accuracy": None
        if job.truth is None
        else float(np.mean(are_correct(labels, job.truth, model.classes_))),
        "route": model.explain(job.queries).partition(":")[0],
        "sweep": [{"batch": size, "seconds": batch_seconds(size)} for size in batch_sizes],
    }
    return timings, [labels, *model.kneighbors(asked)]


def compare(
    job: Job, devices: Sequence[Any], sweep: bool, **options: Any
) -> tuple[list[dict[str, Any]], Array]:
    """Return each device's timings, and the labels that the first device predicts.

    The timings also say whether a device's answers have the same bits as the first's.
    """
    count = len(job.queries)
    sizes = sorted({min(4**i, count) for i in range(count.bit_length())}) if sweep else []
    results = []
    expected = list[Array]()
    for device in devices:
        timings, answers = time_device(job, device, sizes, **options)
        identical = all(map(np.array_equal, expected, answers)) if expected else None
        results.append(timings | {"identical": identical})
        expected = expected or answers
    return results, expected[0]
