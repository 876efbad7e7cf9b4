"""python -m benchmarks.gpu_kernels: each kernel's time in both precisions, and its candidates."""

import argparse
import collections
import re
from unittest import mock

import cupy

import knn_array as ka
from knn_array.engines.cuda.launches import CupyRuntime
from knn_array.screens import gpu as gpu_options

from .gpu_jobs import K, jobs, warm_seconds

# With these rates for int8, the planner never takes it, or takes it wherever its bound allows.
PRECISIONS = {
    "never": gpu_options.TensorRates(*[1e9] * 6),
    "if possible": gpu_options.TensorRates(*[0] * 6),
}


def kernel_times(call):
    """Return each kernel's launches and milliseconds. A short one's includes Python's delay."""
    events, launch = collections.defaultdict(list), CupyRuntime.launch

    def timed(runtime, it):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        launch(runtime, it)
        end.record()
        events[re.sub(r"_[0-9a-f]{12}$", "", it.program.__name__)].append((start, end))

    with mock.patch.object(CupyRuntime, "launch", timed):
        call()
    return {
        name: (len(pairs), sum(cupy.cuda.get_elapsed_time(*pair) for pair in pairs))
        for name, pairs in events.items()
    }


def describe(job, model, queries, rehearse):
    """Print the route's time, its kernels' times, and the counts of its last batch."""
    seconds = warm_seconds(lambda: model.kneighbors(queries), rehearse)[0]
    index = model._fitted.index.segments[0].cache
    wasted = index.retried_candidates
    times = kernel_times(lambda: model.kneighbors(queries))
    route = model.explain(queries).partition(":")[0]
    print(f"{job}, {route}" + ("" if rehearse else f": {1e3 * seconds:.3g} ms"))
    kernels = (
        f"{launches} {name}" + ("" if rehearse else f" {milliseconds:.3g} ms")
        for name, (launches, milliseconds) in times.items()
    )
    print("   ", ", ".join(kernels))
    screen = [None, *index.screens.values()][-1]
    if hasattr(screen, "counts"):
        candidates, cells = screen.counts.get().mean(axis=0)
        retries = "some retried" if index.retried_candidates > wasted else "none retried"
        print(
            f"    {candidates:.0f} candidates and {cells:.0f} cells a query, {retries}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    for job in jobs(rehearse):
        references, queries = job.data()
        may_use_bytes = job.metric != "manhattan" and job.width >= gpu_options.NARROWEST_IN_BYTES
        for rates in list(PRECISIONS.values())[: 1 + may_use_bytes]:
            model = ka.NearestNeighbors(K, metric=job.metric, copy=False, progress=False)
            with (
                mock.patch.object(gpu_options, "BYTE_RATES", rates),
                mock.patch("knn_array.planning.planner.WORTH_PROBING", 0),
            ):
                describe(job, model.fit(references), queries, rehearse)


if __name__ == "__main__":
    main()
