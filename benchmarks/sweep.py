"""python -m benchmarks.sweep: random jobs through every interface, against the fastest peer.

Fit is included, and knn_array borrows the rows, as most peers do. Only time is compared here.
"""

import argparse
import functools
import statistics
from importlib import import_module
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist

from . import sparse, synthetic, turns
from .filters import kd_tree
from .interpreters import Processes, add_peer_python

KINDS = "gaussian", "uniform", "clusters", "table", "low_rank", "counts"
# A tree is a peer up to this many features, and the scans from this many.
WIDEST_FOR_TREES, NARROWEST_FOR_SCANS = 16, 5
# The target leaves out the jobs that both sides finish within this many seconds.
SHORTEST = 0.02


class Shape(NamedTuple):
    kind: str
    dtype: str
    rows: int
    width: int
    queries: int
    k: int

    def data(self):
        count = self.rows + self.queries
        rows = getattr(synthetic, self.kind)(np.random.default_rng(0), count, self.width)
        return np.split(rows.astype(self.dtype), [self.rows])

    def work(self):
        """Return roughly the nanoseconds that a good peer needs."""
        scan = self.rows * (self.queries + 20) * (self.width + 30) / 60
        tree = self.queries * 60 * (self.k + 10) * 1.5**self.width if self.width < 12 else np.inf
        return min(scan + 50 * self.queries * self.k, tree + 200 * self.rows)


def ka():
    return import_module("knn_array")


def sklearn_like(name, **options):
    """Return by contender a function that makes the estimator with that name."""
    modules = {"scikit-learn": "sklearn.neighbors", "intelex": "sklearnex.neighbors"}
    makers = {
        peer: lambda m=module: getattr(import_module(m), name)(n_jobs=-1, **options)
        for peer, module in modules.items()
    }
    return {"knn_array": lambda: getattr(ka(), name)(copy=False, **options), **makers}


def faiss_index(X, levels=0):
    import faiss

    width = X.shape[1]
    index = faiss.IndexFlatL2Panorama(width, levels) if levels else faiss.IndexFlatL2(width)
    index.add(X.astype(np.float32, copy=False))
    return index


def searches(shape):
    """Return by peer a function from the rows and the queries to the k nearest's indices."""
    k = shape.k

    def estimator(make):
        return lambda X, Q: make().set_params(n_neighbors=min(k, len(X))).fit(X).kneighbors(Q)[1]

    def faiss(X, Q):
        X, Q = (rows.astype(np.float32, copy=False) for rows in (X, Q))
        return import_module("faiss").knn(Q, X, k)[1]

    found = {}
    if shape.width <= WIDEST_FOR_TREES:
        found["SciPy"] = lambda X, Q: kd_tree(X).query(Q, range(1, k + 1), workers=-1)[1]
        found["pykdtree"] = lambda X, Q: import_module("pykdtree.kdtree").KDTree(X).query(Q, k)[1]
    if shape.width >= NARROWEST_FOR_SCANS and shape.rows * shape.queries < 2e9:
        makers = sklearn_like("NearestNeighbors", algorithm="brute")
        found |= {name: estimator(makers[name]) for name in ("scikit-learn", "intelex")}
        found["FAISS"] = faiss
    return found


def racing(shape, ours, with_search):
    """Return the runs of a job that each peer does by with_search(its search)."""
    peers = {name: functools.partial(with_search, it) for name, it in searches(shape).items()}
    return {"knn_array": ours, **peers}


def nearest(shape):
    X, Q = shape.data()
    return racing(shape, lambda: ka().kneighbors(X, Q, shape.k), lambda search: search(X, Q))


def predictions(shape):
    X, Q = shape.data()
    y = np.arange(len(X)) % 10

    def vote(search):
        cells = y[search(X, Q).reshape(len(Q), -1)] + 10 * np.arange(len(Q))[:, None]
        return np.bincount(cells.ravel(), minlength=10 * len(Q)).reshape(-1, 10).argmax(axis=1)

    model = sklearn_like("KNeighborsClassifier", n_neighbors=shape.k)["knn_array"]
    return racing(shape, lambda: model().fit(X, y).predict(Q), vote)


def graph(shape):
    X = shape.data()[0]
    return racing(
        shape._replace(k=shape.k + 1),
        lambda: ka().kneighbors_graph(X, shape.k),
        lambda search: search(X, X),
    )


def groups(shape):
    X, Q = shape.data()
    rng = np.random.default_rng(0)
    count = max(2, min(int(np.exp(rng.uniform(0, 1) * np.log(len(X)) / 2)), len(X) // shape.k // 2))
    keys, own = np.arange(len(X)) % count, rng.integers(0, count, len(Q))

    def each(search):
        indices = np.empty((len(Q), shape.k), np.int64)
        for key in np.unique(own):
            rows, asking = np.flatnonzero(keys == key), own == key
            indices[asking] = rows[search(X[rows], Q[asking]).reshape(-1, shape.k)]

    return racing(shape, lambda: ka().kneighbors(X, Q, shape.k, where=ka().same(keys, own)), each)


def removal(shape):
    """The rows with the lowest values of the first feature go, which are a third of them."""
    X, Q = shape.data()
    gone = np.argsort(X[:, 0])[: len(X) // 3]
    model = sklearn_like("NearestNeighbors", n_neighbors=shape.k)["knn_array"]
    return racing(
        shape,
        lambda: model().fit(X).remove(gone).kneighbors(Q),
        lambda search: search(np.delete(X, gone, axis=0), Q),
    )


def single_queries(shape):
    X, Q = shape.data()
    k = shape.k

    def one_by_one(build, search):
        def run():
            index = build()
            for query in Q[:, None]:
                search(index, query)

        return run

    model = sklearn_like("NearestNeighbors", n_neighbors=k)["knn_array"]
    runs = {"knn_array": one_by_one(lambda: model().fit(X), lambda it, q: it.kneighbors(q))}
    if shape.width <= WIDEST_FOR_TREES:
        runs["SciPy"] = one_by_one(lambda: kd_tree(X), lambda it, q: it.query(q, k))
    for name, levels in ("FAISS", 0), ("FAISS Panorama", min(8, shape.width)):
        build = functools.partial(faiss_index, X, levels)
        runs[name] = one_by_one(build, lambda it, q: it.search(q.astype(np.float32), k))
    return runs


def within_radius(shape, only_counts=False):
    """The radius is a typical k-th distance."""
    X, Q = shape.data()
    radius = np.median(np.partition(cdist(Q[:5], X), shape.k - 1)[:, shape.k - 1])
    runs = {"knn_array": lambda: ka().radius_neighbors(X, Q, radius, count_only=only_counts)}
    if shape.width <= WIDEST_FOR_TREES:
        options = {"workers": -1, "return_length": only_counts, "return_sorted": False}
        runs["SciPy"] = lambda: kd_tree(X).query_ball_point(Q, radius, **options)
    if shape.width >= NARROWEST_FOR_SCANS and shape.rows * shape.queries < 2e9:
        runs["FAISS"] = lambda: faiss_index(X).range_search(Q.astype(np.float32), radius**2)
    if shape.width < NARROWEST_FOR_SCANS or shape.width > WIDEST_FOR_TREES:
        make = sklearn_like("NearestNeighbors", radius=radius)["scikit-learn"]
        runs["scikit-learn"] = lambda: make().fit(X).radius_neighbors(Q)
    return runs


def sparse_rows(shape):
    """A row has about `width` entries, in columns whose frequencies follow Zipf's law."""
    rng, count = np.random.default_rng(0), shape.rows + shape.queries
    columns = np.exp(rng.uniform(np.log(20), np.log(50_000), count * shape.width)).astype(np.int32)
    entries = rng.random(len(columns)), columns, np.arange(count + 1) * shape.width
    rows = scipy.sparse.csr_matrix(entries, (count, 50_000))
    rows.sum_duplicates()
    rows = import_module("sklearn.preprocessing").normalize(rows)
    job = rows[: shape.rows], rows[shape.rows :], "cosine"
    runs = {"knn_array": sparse.estimator("knn_array", copy=False), **sparse.peers(*job)}
    return {
        name: functools.partial(run, *job) for name, run in runs.items() if name != "scikit-learn"
    }


def binary_rows(shape):
    rows = np.random.default_rng(0).random((shape.rows + shape.queries, shape.width), "f4") < 0.5
    job = *np.split(rows, [shape.rows]), "hamming"
    runs = {"knn_array": sparse.estimator("knn_array", copy=False), "FAISS": sparse.faiss_binary}
    return {name: functools.partial(run, *job) for name, run in runs.items()}


def imputer(shape):
    X = shape.data()[0]
    rng = np.random.default_rng(shape.rows)
    X[rng.random(X.shape) < rng.uniform(0.01, 0.9)] = np.nan
    modules = {"knn_array": "knn_array", "scikit-learn": "sklearn.impute"}
    return {
        name: lambda m=module: import_module(m).KNNImputer(n_neighbors=shape.k).fit_transform(X)
        for name, module in modules.items()
    }


def outlier_factors(shape):
    X = shape.data()[0]
    makers = sklearn_like("LocalOutlierFactor", n_neighbors=shape.k)
    return {name: lambda make=make: make().fit_predict(X) for name, make in makers.items()}


def cross_validation(shape):
    X = shape.data()[0]
    y, ks = np.arange(len(X)) % 3, sorted({1, shape.k // 2 + 1, shape.k})

    def grid_search():
        model = import_module("sklearn.neighbors").KNeighborsClassifier(n_jobs=-1)
        import_module("sklearn.model_selection").GridSearchCV(model, {"n_neighbors": ks}).fit(X, y)

    return {
        "knn_array": lambda: ka().KNeighborsClassifierCV(ks).fit(X, y),
        "scikit-learn": grid_search,
    }


def as_graph(shape):
    return shape._replace(queries=shape.rows)


# Each interface has its runs, what it makes of a random shape, and how many times the work of a
# plain search it gives the peers.
INTERFACES = {
    "kneighbors": (nearest, lambda it: it, 1),
    "predict": (predictions, lambda it: it, 1),
    "graph": (graph, as_graph, 1),
    "one query a call": (single_queries, lambda it: it._replace(queries=min(it.queries, 300)), 10),
    "radius": (within_radius, lambda it: it, 3),
    "count_only": (functools.partial(within_radius, only_counts=True), lambda it: it, 2),
    "same": (groups, lambda it: it, 1),
    "remove": (removal, lambda it: it, 1),
    "sparse": (
        sparse_rows,
        lambda it: it._replace(kind="Zipf", width=12 + it.width % 200, k=10),
        2,
    ),
    "binary": (
        binary_rows,
        lambda it: it._replace(kind="bits", width=64 + it.width // 8 * 8, k=10),
        0.3,
    ),
    "imputer": (imputer, lambda it: as_graph(it)._replace(width=12 + it.width % 200), 100),
    "outlier factors": (outlier_factors, as_graph, 4),
    "cross-validation": (cross_validation, as_graph, 20),
}


@functools.cache
def drawn(seed, number):
    """Return a job's interface and shape. Shapes are drawn until a peer needs 3 ms to a second."""
    rng = np.random.default_rng([seed, number])
    name = list(INTERFACES)[number % len(INTERFACES)]
    _, adapted, factor = INTERFACES[name]
    while True:
        sizes = np.exp(rng.uniform(np.log([100, 1, 1, 1]), np.log([2e6, 4096, 1e6, 1000])))
        kind, dtype = str(rng.choice(KINDS)), str(rng.choice(["float32", "float64"]))
        shape = adapted(Shape(kind, dtype, *map(round, sizes)))
        is_small = max(shape.rows, shape.queries) * shape.width < 4e7
        if is_small and 4 * shape.k <= shape.rows and 3e6 < factor * shape.work() < 1e9:
            return name, shape


class _Jobs:
    """The jobs by (seed, number), as `turns` looks them up in each process."""

    def __getitem__(self, job):
        name, shape = drawn(*job)
        return functools.partial(INTERFACES[name][0], shape)


JOBS = _Jobs()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--only", type=int, nargs="*", help="only the jobs with these numbers")
    parser.add_argument("--repeats", type=int, default=3)
    add_peer_python(parser)
    options = parser.parse_args()
    planner = import_module("knn_array.planning.planner")
    ka().engines.engine_of(ka().devices.device.HOST).load(planner.every_kernel())
    ratios = []
    print(turns.HEADING)
    with Processes(options.peer_python) as processes:
        for number in options.only or range(options.count):
            name, it = drawn(options.seed, number)
            seconds, notes = turns.in_turns(
                __spec__.name, (options.seed, number), processes, options.repeats
            )
            ours, peer = (
                seconds["knn_array"],
                min(t for n, t in seconds.items() if n != "knn_array"),
            )
            ratios += [peer / ours] * (max(ours, peer) > SHORTEST)
            shape = (
                f"{it.kind} {it.dtype} {it.rows:,} x {it.width}, {it.queries:,} queries, k={it.k}"
            )
            print(turns.row(f"{number}. {name}: {shape}", seconds, notes), flush=True)
    losses = sum(ratio < 1 for ratio in ratios)
    print(
        f"\n{len(ratios)} jobs over 20 ms: median {statistics.median(ratios):.1f}x, {losses} losses"
    )


if __name__ == "__main__":
    main()
