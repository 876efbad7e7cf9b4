"""Run code in a new Python process, which imports the knn_array that is under test."""

import os
import subprocess
import sys
from pathlib import Path

import knn_array as ka

PACKAGE = Path(ka.__file__).parent
# search() needs one small kernel. It prints whether its answer is right, and how many compilers
# the program has started.
SEARCH = """
import subprocess, sys, numpy as np, scipy.sparse, knn_array as ka
started, Popen = [], subprocess.Popen
subprocess.Popen = lambda *a, **k: started.append(Popen(*a, **k)) or started[-1]
X = scipy.sparse.eye_array(20, 99)
def search(algorithm="tuned"):
    found = ka.kneighbors(X, X, 1, metric="canberra", algorithm=algorithm)
    compilers = sum("compiler" in str(process.args) for process in started)
    print(found.indices[7, 0] == 7 and "numba" not in sys.modules, compilers, flush=True)
"""


def python(code, **environment):
    """Start `code`, which is text or the path of a script."""
    return subprocess.Popen(
        [sys.executable, *([code] if isinstance(code, Path) else ["-P", "-c", code])],
        env=os.environ
        | {"PYTHONPATH": str(PACKAGE.parent), "PYTHONDONTWRITEBYTECODE": ""}
        | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def said(code, cache, **environment):
    """Return the words that `code` prints, when its kernels are cached in the folder `cache`."""
    process = python(code, NUMBA_CACHE_DIR=str(cache), **environment)
    return process.communicate(timeout=300)[0].split()
