"""python -m benchmarks.tables: raw tables, embeddings, labels and graphs. Fit is included."""

import functools
from importlib import import_module

import numba
import numpy as np
import pandas as pd
import scipy.sparse

from . import turns

K = 10
RNG = np.random.default_rng


def ka():
    return import_module("knn_array")


def mixed_table(count):
    """Ten numeric and ten text columns, with a tenth of the cells missing."""
    rng = RNG(0)
    numbers = [
        rng.standard_normal(count) if j % 2 else rng.lognormal(size=count) for j in range(10)
    ]
    texts = [
        np.char.add("level ", rng.integers(0, 2 + 2 * j, count).astype(str)) for j in range(10)
    ]
    table = pd.DataFrame({f"column {j}": it for j, it in enumerate(numbers + texts)})
    return table.mask(rng.random(table.shape) < 0.1)


def as_numbers(X, Q):
    """Return both tables with the text as codes, and each column's range. That of text is 1."""
    both = pd.concat([X, Q])
    numbers, texts = both.select_dtypes("number"), both.select_dtypes(exclude="number")
    codes = np.array([pd.factorize(texts[name])[0] for name in texts])
    rows = np.column_stack([numbers, np.where(codes < 0, np.nan, codes).T])
    X, Q = np.split(rows, [len(X)])
    fitted = X[:, : numbers.shape[1]]
    return X, Q, np.r_[np.nanmax(fitted, axis=0) - np.nanmin(fitted, axis=0), np.ones(len(codes))]


@numba.njit(parallel=True, error_model="numpy")
def gower_by_numba(columns, Q, ranges):
    """Search every pair in float64. The inner loop runs over a block of rows, in vectors."""
    nearest, indices = np.full((len(Q), K), np.inf), np.zeros((len(Q), K), np.int64)
    for i in numba.prange(len(Q)):
        for first in range(0, columns.shape[1], 1024):
            size = min(1024, columns.shape[1] - first)
            totals, shared = np.zeros(size), np.zeros(size)
            for j in range(len(ranges)):
                own, span, column = Q[i, j], ranges[j], columns[j, first : first + size]
                for row in range(size if own == own else 0):
                    term = abs(own - column[row]) / span
                    totals[row] += min(term, 1.0) if term == term else 0.0
                    shared[row] += 1.0 if term == term else 0.0
            totals /= shared
            for row in range(size):
                slot = K - 1
                if totals[row] < nearest[i, slot]:
                    while slot and nearest[i, slot - 1] > totals[row]:
                        nearest[i, slot], indices[i, slot] = (
                            nearest[i, slot - 1],
                            indices[i, slot - 1],
                        )
                        slot -= 1
                    nearest[i, slot], indices[i, slot] = totals[row], first + row
    return indices


def gower(queries, columns=slice(None)):
    table = mixed_table(100_000 + queries).iloc[:, columns].dropna(how="all")
    X, Q = table[:-queries], table[-queries:]

    def ours():
        return ka().NearestNeighbors(K, metric="gower").fit(X).kneighbors(Q).indices

    def by_numba():
        rows, asked, ranges = as_numbers(X, Q)
        return gower_by_numba(np.ascontiguousarray(rows.T), np.ascontiguousarray(asked), ranges)

    assert np.array_equal(ours(), by_numba())
    return {"knn_array": ours, "a loop in Numba": by_numba}


def embedding_column():
    rows = RNG(0).standard_normal((52_000, 384), np.float32)
    X, Q = pd.Series(list(rows[:50_000])), pd.Series(list(rows[50_000:]))
    return {
        "knn_array": lambda: ka().kneighbors(X, Q, K),
        "FAISS": lambda: import_module("faiss").knn(np.stack(Q), np.stack(X), K),
    }


def many_labels():
    """The peer's vote is one sparse product."""
    X, Q = np.split(RNG(0).standard_normal((55_000, 64), np.float32), [50_000])
    y = scipy.sparse.random_array((50_000, 100_000), density=5e-5, format="csr", rng=0).astype(bool)

    def by_faiss():
        indices = import_module("faiss").knn(Q, X, K)[1].ravel()
        edges = np.full(len(indices), 1 / K), indices, np.arange(0, len(indices) + 1, K)
        return scipy.sparse.csr_array(edges, (len(Q), len(X))) @ y

    return {
        "knn_array": lambda: ka().KNeighborsClassifier(K).fit(X, y).predict_proba(Q),
        "FAISS": by_faiss,
    }


def symmetric_graph():
    """The peer's graph loses its edges of length 0, and is not in order of distance."""
    X = RNG(0).random((200_000, 3))

    def by_scikit_learn():
        graph = import_module("sklearn.neighbors").kneighbors_graph(
            X, K, mode="distance", n_jobs=-1
        )
        return graph.maximum(graph.T)

    return {
        "knn_array": lambda: ka().kneighbors_graph(X, K, mode="distance", symmetric="either"),
        "scikit-learn": by_scikit_learn,
    }


JOBS = {
    **{
        f"Gower, 100,000 rows of 10 numeric and 10 text columns, {count:,} queries": (
            functools.partial(gower, count)
        )
        for count in (100, 1000, 10_000)
    },
    "The same with 3 text columns alone, where most rows tie, 1,000 queries": functools.partial(
        gower, 1000, slice(10, 13)
    ),
    "The same with 1 numeric and 2 text columns, 1,000 queries": functools.partial(
        gower, 1000, slice(9, 12)
    ),
    "A pandas column of 50,000 embeddings of 384 values, 2,000 queries": embedding_column,
    "`predict_proba` with 100,000 sparse labels, 50,000 x 64, 5,000 queries": many_labels,
    'The graph of 200,000 3-D points, `symmetric="either"`': symmetric_graph,
}


def load_kernels(job):
    planner = import_module("knn_array.planning.planner")
    ka().engines.engine_of(ka().devices.device.HOST).load(planner.every_kernel())


if __name__ == "__main__":
    turns.main(__spec__.name, load_kernels)
