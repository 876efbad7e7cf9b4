"""python -m benchmarks.gpu_kernels: each kernel's time in both precisions, and its candidates."""

import argparse
import collections
import functools
import re
from unittest import mock

import cupy

import knn_array as ka
from knn_array.engines.cuda.launches import CupyRuntime
from knn_array.screens import gpu as gpu_options
from knn_array.screens.gpu import tensor
from knn_array.search.cascade import Cascade

from .gpu_jobs import Job, K, jobs, warm_seconds

# With these rates for int8, the planner never takes it, or takes it wherever its bound allows.
PRECISIONS = {
    "never": gpu_options.TensorRates(*[1e9] * 6),
    "if possible": gpu_options.TensorRates(*[0] * 6),
}


# Tile shapes are compared on these jobs.
TILE_JOBS = Job(2_000_000, 128, 8192), Job(500_000, 768, 8192)
# Each of these changes the planner's tile shape in one way.
TILE_CHANGES = (
    lambda shape: shape,
    lambda shape: shape._replace(high=64, warps=4),
    lambda shape: shape._replace(high=256, parts=1, wide=128),
    lambda shape: shape._replace(stages=2 if shape.stages > 2 else 3),
)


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
    seconds = None if rehearse else warm_seconds(lambda: model.kneighbors(queries), rehearse)[0]
    index = model._fitted.index.segments[0].cache
    retry = Cascade._attempt_in_parts
    with mock.patch.object(Cascade, retry.__name__, autospec=True, side_effect=retry) as retries:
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
        print(f"    {candidates:.0f} candidates and {cells:.0f} cells a query")
    print(f"    {sum(len(call.args[2]) for call in retries.call_args_list)} retries", flush=True)


def describe_precisions(job, rehearse):
    references, queries = job.data()
    may_use_bytes = job.metric != "manhattan" and job.width >= gpu_options.NARROWEST_IN_BYTES
    for rates in list(PRECISIONS.values())[: 1 + may_use_bytes]:
        model = ka.NearestNeighbors(K, metric=job.metric, copy=False, progress=False)
        with (
            mock.patch.object(gpu_options, "BYTE_RATES", rates),
            mock.patch("knn_array.planning.planner.WORTH_PROBING", 0),
        ):
            describe(job, model.fit(references), queries, rehearse)


def describe_tiles(rehearse):
    usual = tensor.shape_for
    for change in TILE_CHANGES:

        @functools.cache
        def changed(*arguments, change=change):
            print(shape := change(usual(*arguments)))
            return shape

        with mock.patch.object(tensor, "shape_for", changed):
            for job in TILE_JOBS:
                describe_precisions(job.rehearsed() if rehearse else job, rehearse)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--tiles", action="store_true", help="compare tile shapes instead")
    options = parser.parse_args()
    if options.tiles:
        return describe_tiles(options.rehearse)
    for job in jobs(options.rehearse):
        describe_precisions(job, options.rehearse)


if __name__ == "__main__":
    main()
