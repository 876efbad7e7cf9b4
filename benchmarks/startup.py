"""python -m benchmarks.startup: the cold start, and the first call of each kind of large job."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from sklearn.datasets import load_iris

from .interpreters import add_peer_python, missing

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


SCRIPT = """
import numpy as np
from {library} import KNeighborsClassifier
rows = np.random.default_rng(0).standard_normal((54_000, 384), np.float32)
KNeighborsClassifier().fit(rows[4000:], np.arange(50_000) % 9).predict(rows[:4000])
"""


def seconds(code, cache=None, python=sys.executable):
    """With no `cache`, an empty one."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache or empty}
        printed = subprocess.check_output([python, "-c", code], env=environment)
        time.sleep(0 if cache else 5)  # for the compiler to end
    return list(map(float, printed.split()))


def timed(code, cache=None, python=sys.executable):
    return seconds(TIMED.format(code), cache, python)[0]


def race_scripts(cache, peer_python):
    """Each script is a library, its cache of kernels, and its interpreter."""
    scripts = {
        "knn_array": ("knn_array", cache, sys.executable),
        "knn_array, empty cache": ("knn_array", None, sys.executable),
        "scikit-learn": ("sklearn.neighbors", cache, sys.executable),
        "intelex": ("sklearnex.neighbors", cache, peer_python),
    }
    command = [peer_python, "-c", "import sklearnex.neighbors"]
    if (tried := subprocess.run(command, capture_output=True, text=True)).returncode:
        print(f"A script, intelex: {missing(tried.stderr.splitlines()[-1])}")
        del scripts["intelex"]
    times = {label: [] for label in scripts}
    for _ in range(5):
        for label, (library, *how) in scripts.items():
            times[label].append(timed(SCRIPT.format(library=library), *how))
    for label in scripts:
        print(f"A script, {label}: {statistics.median(times[label]):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_python(parser)
    peer_python = parser.parse_args().peer_python
    with tempfile.TemporaryDirectory() as cache:
        X, y = load_iris(return_X_y=True)
        np.savez(path := f"{cache}/iris.npz", X=X, y=y)
        iris = statistics.median(timed(IRIS.format(path=path), cache) for _ in range(3))
        print(f"Imports, then classifying Iris: {iris:.2f} s")
        everything = "from knn_array.__main__ import HOST, engine_of, every_kernel\n"
        everything += "engine_of(HOST).load(every_kernel())"
        print(f"Compiling every kernel: {timed(everything, cache):.0f} s")
        race_scripts(cache, peer_python)
        print("\n| Job | First call, empty cache, s | Full cache, s | Warm, s |\n|---|---|---|---|")
        euclidean = [(width, "euclidean") for width in (64, 12, 3)]
        for width, metric in (*euclidean, (64, "cosine"), (64, "manhattan")):
            code = LARGE.format(width=width, metric=metric)
            (ever, _), (later, warm) = seconds(code), seconds(code, cache)
            print(f"| 100,000 x {width}, {metric} | {ever:.2f} | {later:.2f} | {warm:.3f} |")


if __name__ == "__main__":
    main()
