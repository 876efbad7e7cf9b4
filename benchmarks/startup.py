"""python -m benchmarks.startup: the cold start, and the first call of each kind of large job."""

import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np
from sklearn.datasets import load_iris

IRIS = """
import numpy as np, knn_array as ka
data = np.load({path!r})
ka.knn_classify(data["X"], data["y"], data["X"], 5)
"""
LARGE = """
import time, numpy as np, knn_array as ka
rows = np.random.default_rng(0).standard_normal((100_000, {width}), np.float32)
for _ in range(2):
    started = time.perf_counter()
    ka.kneighbors(rows, rows[:5000], 10, metric={metric!r})
    print(time.perf_counter() - started)
"""
TIMED = "import time; started = time.perf_counter()\n{}\nprint(time.perf_counter() - started)"


def seconds(code, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    return list(
        map(float, subprocess.check_output([sys.executable, "-c", code], env=environment).split())
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        X, y = load_iris(return_X_y=True)
        np.savez(path := f"{folder}/iris.npz", X=X, y=y)
        cold = [seconds(TIMED.format(IRIS.format(path=path)), folder)[0] for _ in range(5)]
        print(f"Imports, then classifying Iris: {statistics.median(cold):.2f} s\n")
    print(
        "| Job | First call ever, s | First call of a later process, s | Warm, s |\n"
        "|---|---|---|---|"
    )
    euclidean = [(width, "euclidean") for width in (64, 12, 3)]
    for width, metric in (*euclidean, (64, "cosine"), (64, "manhattan")):
        with tempfile.TemporaryDirectory() as folder:
            (ever, _), (later, warm) = (
                seconds(LARGE.format(width=width, metric=metric), folder) for _ in range(2)
            )
        print(
            f"| 100,000 x {width}, {metric} | {ever:.1f} | {later:.2f} | {warm:.3f} |", flush=True
        )


if __name__ == "__main__":
    main()
