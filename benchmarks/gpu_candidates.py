"""python -m benchmarks.gpu_candidates: the int8 screen's candidates, cells and retries, k=10.

The kernels themselves count them, on a real GPU or on a simulated one with 16 GB of memory.
"""

import argparse
from unittest import mock

import cupy
import numpy as np

import knn_array as ka
from knn_array.screens import gpu as gpu_options

from . import datasets
from .gpu_jobs import K
from .gpu_kernels import PRECISIONS, describe

QUERIES = 256


def gaussian(count, width=128):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((n, width), np.float32) for n in (count, QUERIES)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the Gaussian job")
    rows = parser.parse_args().rows
    jobs = {
        "Fashion-MNIST": ("euclidean", lambda: datasets.fashion_mnist()[::2]),
        "Text embeddings": ("cosine", lambda: np.split(datasets.text_embeddings()[0], [50_000])),
        f"Gaussian {rows:,} x 128": ("euclidean", lambda: gaussian(rows)),
    }
    for name, (metric, data) in jobs.items():
        references, queries = data()
        model = ka.NearestNeighbors(K, metric=metric, copy=False, progress=False)
        with (
            mock.patch.object(gpu_options, "BYTE_RATES", PRECISIONS["if possible"]),
            mock.patch("knn_array.planning.planner.WORTH_PROBING", 0),
        ):
            model.fit(cupy.asarray(references))
            describe(name, model, cupy.asarray(queries[:QUERIES]), rehearse=True)


if __name__ == "__main__":
    main()
