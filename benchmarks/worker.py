"""Runs inside each contender's own process: some libraries change the threading of others."""

import gc
import time
import tracemalloc
import warnings

import numpy as np

from .contenders import CONTENDERS, knn_array
from .synthetic import Data

_state = {}


def route():
    """Of an ordered search of the job's data."""
    import knn_array as ka

    job, data = _state["job"], _state["data"]
    model = ka.NearestNeighbors(job.k, metric=job.metric, algorithm=job.algorithm, **job.options)
    return (
        model.fit(data.references)
        .explain(data.queries)
        .partition(":")[0]
        .removesuffix(", compiled")
    )


def load(contender, job, folder):
    """Read the data and get ready. False if this contender cannot do the job."""
    warnings.simplefilter("ignore")
    _state.clear()
    _state["job"] = job
    _state["run"] = CONTENDERS[contender](job)
    if not _state["run"]:
        return False
    _state["data"] = Data(*(np.load(folder / f"{field}.npy") for field in Data._fields))
    has_kernels = job.metric != "precomputed" and not callable(job.metric)
    if contender in ("knn_array", "earlier") and job.algorithm == "auto" and has_kernels:
        knn_array(job, "tuned")(_state["data"])  # warm means that the kernels are loaded
    return True


def run(keep):
    started = time.perf_counter()
    answer = _state["run"](_state["data"])
    seconds = time.perf_counter() - started
    gc.collect()  # memory that one library still holds makes the next one wait for fresh pages
    return seconds, answer if keep else None


def peak_megabytes():
    """The most that a run allocates beyond its answer, the fitted copy and index included."""
    tracemalloc.start()
    answer = _state["run"](_state["data"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak - answer.nbytes) / 1e6
