"""python -m benchmarks.everyday: ordinary jobs that suit a specialised peer. Fit is included."""

import subprocess
import sys
import tempfile
from importlib import import_module
from unittest import mock

import numpy as np
import psutil
from scipy.spatial import KDTree

from . import synthetic, turns
from .filters import POINT_SEARCHES, K, function, kd_tree

RNG = np.random.default_rng
SCRIPT = "import numpy as np; X = np.random.default_rng(0).random((400_000, 3)); "


def ka():
    return import_module("knn_array")


def first_script():
    """Each run is a new process, with imports. Its compiler is stopped once it has ended."""

    def ours():
        with tempfile.TemporaryDirectory() as cache:
            code = SCRIPT + "import knn_array as ka; ka.kneighbors(X, X, 10)"
            command = ["env", f"NUMBA_CACHE_DIR={cache}", sys.executable, "-c", code]
            subprocess.run(command, check=True)
            for process in psutil.process_iter(["cwd"]):
                if process.info["cwd"] == cache:
                    process.kill()

    def scipy():
        code = "from scipy.spatial import KDTree; "
        code += "KDTree(X, balanced_tree=False).query(X, 10, workers=-1)"
        subprocess.run([sys.executable, "-c", SCRIPT + code], check=True)

    return {"knn_array": ours, "SciPy": scipy}


def against_trees(X, Q):
    peers = {name: lambda s=search: s(X, Q) for name, search in POINT_SEARCHES.items()}
    peers["pykdtree"] = lambda: import_module("pykdtree.kdtree").KDTree(X).query(Q, K)
    return {"knn_array": lambda: function(X, Q, lambda _: None), **peers}


def without_kernels():
    X = RNG(0).random((400_000, 3))
    runs = against_trees(X, X)

    def ours():
        engine = import_module("knn_array.engines").engine_of(ka().devices.device.HOST)
        with mock.patch.object(engine, "why_no_kernels", "Numba is broken"):
            ka().kneighbors(X, X, K)

    return {name: runs[name] for name in POINT_SEARCHES} | {"knn_array": ours}


def wide_counts():
    X = RNG(0).random((150_000, 2))
    Q = X[:20_000]
    return {
        "knn_array": lambda: ka().radius_neighbors(X, Q, 0.1, count_only=True),
        "SciPy": lambda: kd_tree(X).query_ball_point(Q, 0.1, return_length=True, workers=-1),
    }


def all_pairs():
    """About 20 rows are within the radius of each. SciPy gives each pair once, with no distance."""
    X = RNG(0).random((100_000, 3))
    return {
        "knn_array": lambda: ka().radius_neighbors_graph(X, 0.037),
        "SciPy": lambda: kd_tree(X).query_pairs(0.037, output_type="ndarray"),
    }


def one_point(is_radius):
    """Both are fitted beforehand."""
    X, Q = np.split(RNG(0).random((123_000, 3)), [120_000])
    model, tree = ka().NearestNeighbors(n_neighbors=K, radius=0.03).fit(X), KDTree(X)
    ours = model.radius_neighbors if is_radius else model.kneighbors
    peer, wanted = (tree.query_ball_point, 0.03) if is_radius else (tree.query, K)
    return {
        "knn_array": lambda: [ours(query) for query in Q[:, None]],
        "SciPy": lambda: [peer(query, wanted) for query in Q[:, None]],
    }


def imputing(X):
    modules = {"knn_array": "knn_array", "scikit-learn": "sklearn.impute"}
    return {
        name: lambda m=module: import_module(m).KNNImputer().fit_transform(X)
        for name, module in modules.items()
    }


def mostly_missing():
    rng = RNG(0)
    return imputing(
        np.where(rng.random((3000, 200)) < 0.95, np.nan, rng.standard_normal((3000, 200)))
    )


def cohorts():
    X = RNG(0).standard_normal((6000, 40))
    X[:4500] += 3
    X[:4500, 20:] = np.nan
    return imputing(X)


def against_scans(X, Q, k):
    def fitted(module):
        return lambda: import_module(module).NearestNeighbors(n_neighbors=k).fit(X).kneighbors(Q)

    peers = {"scikit-learn": fitted("sklearn.neighbors"), "intelex": fitted("sklearnex.neighbors")}
    if X.dtype == np.float32:
        peers["FAISS"] = lambda: import_module("faiss").knn(Q, X, k)
    return {"knn_array": lambda: ka().kneighbors(X, Q, k), **peers}


def wide_rows():
    return against_scans(*np.split(RNG(0).standard_normal((800, 40_000)), [600]), K)


def many_neighbours():
    return against_scans(
        *np.split(RNG(0).standard_normal((125_000, 96), np.float32), [120_000]), 200
    )


def bursts():
    return against_trees(*np.split(synthetic.bursts(RNG(0), 220_000, 1), [200_000]))


JOBS = {
    "A whole script with an empty cache, 400,000 3-D points against themselves": first_script,
    "The same points where no kernel can be had": without_kernels,
    "`count_only`, 150,000 2-D points, 20,000 queries, 4,300 within each radius": wide_counts,
    "All pairs within a radius, 100,000 x 3, against `query_pairs`": all_pairs,
    "3,000 calls with one point on 120,000 x 3, k nearest": lambda: one_point(False),
    "The same within a radius": lambda: one_point(True),
    "`KNNImputer`, 3,000 x 200, 95% missing": mostly_missing,
    "`KNNImputer`, 6,000 x 40, where one cohort lacks half the columns": cohorts,
    "600 x 40,000 float64, 200 queries, borrowed": wide_rows,
    "200,000 Unix times in three bursts, 20,000 queries": bursts,
    "Gaussian 120,000 x 96, 5,000 queries, k=200, borrowed": many_neighbours,
}


if __name__ == "__main__":
    turns.main(__spec__.name)
