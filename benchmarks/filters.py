"""python -m benchmarks.filters: filters, removal, and the estimators built on them.

Fit is included. A peer does whatever gives the same answer fastest.
"""

import functools
from importlib import import_module

import numpy as np
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut

from . import datasets, turns

K = 10


# Each of these modules has scikit-learn's estimators.
NEIGHBORS = {
    "knn_array": "knn_array",
    "scikit-learn": "sklearn.neighbors",
    "intelex": "sklearnex.neighbors",
}


def fitted(contender, X):
    return import_module(NEIGHBORS[contender]).NearestNeighbors(n_neighbors=K).fit(X)


# Each peer's search takes the rows and the queries.
SEARCHES = {
    "scikit-learn": lambda X, Q: fitted("scikit-learn", X).kneighbors(Q),
    "intelex": lambda X, Q: fitted("intelex", X).kneighbors(Q),
    "FAISS": lambda X, Q: import_module("faiss").knn(Q, X, K),
}


def embeddings():
    rows = datasets.text_embeddings()[0]
    return rows[:50_000], rows[-4000:]


def fashion(count):
    images, labels = datasets.fashion_mnist()[:2]
    return images[:count].astype(np.float32), labels[:count]


def masked(share):
    X, Q = embeddings()
    mask = np.random.default_rng(0).random(len(X)) < share
    peers = {name: lambda s=search: s(X[mask], Q) for name, search in SEARCHES.items()}
    return {"knn_array": lambda: fitted("knn_array", X).kneighbors(Q, where=mask), **peers}


def by_key(X, Q, keys, own, condition, test):
    """Peers search a copy of the rows that pass, for each key."""

    def each(search):
        return [search(X[test(keys, key)], Q[own == key]) for key in np.unique(own)]

    def ours():
        where = getattr(import_module("knn_array"), condition)(keys, own)
        return fitted("knn_array", X).kneighbors(Q, where=where)

    peers = {name: functools.partial(each, search) for name, search in SEARCHES.items()}
    return {"knn_array": ours, **peers}


def tenants(count):
    (X, Q), rng = embeddings(), np.random.default_rng(0)
    return by_key(X, Q, np.arange(len(X)) % count, rng.integers(0, count, len(Q)), "same", np.equal)


def other_classes():
    X, y = fashion(20_000)
    return by_key(X, X, y, y, "different", np.not_equal)


def crowded():
    rng = np.random.default_rng(0)
    keys = rng.integers(0, 20, 54_000)
    rows = (rng.normal(size=(20, 64))[keys] + 0.3 * rng.normal(size=(54_000, 64))).astype(
        np.float32
    )
    return by_key(rows[4000:], rows[:4000], keys[4000:], keys[:4000], "different", np.not_equal)


def outliers():
    X = fashion(30_000)[0]
    return {
        name: lambda m=module: import_module(m).LocalOutlierFactor().fit_predict(X)
        for name, module in NEIGHBORS.items()
    }


def imputed():
    rng = np.random.default_rng(0)
    X = np.where(rng.random((15_000, 20)) < 0.1, np.nan, rng.standard_normal((15_000, 20)))
    modules = {"knn_array": "knn_array", "scikit-learn": "sklearn.impute"}
    return {
        name: lambda m=module: import_module(m).KNNImputer().fit_transform(X)
        for name, module in modules.items()
    }


def churn(count=100_000, steps=500):
    rows = np.random.default_rng(0).standard_normal((count + 2 * steps, 384), np.float32)
    X, added, Q = rows[:count], rows[count : count + steps, None], rows[-steps:, None]

    def ours():
        model = fitted("knn_array", X)
        for step in range(steps):
            model.remove(step * 199).partial_fit(added[step]).kneighbors(Q[step])

    def overwritten():
        """The new row takes the old one's place, which is faster than remove_ids."""
        import faiss

        table = X.copy()
        for step in range(steps):
            table[step * 199] = added[step]
            faiss.knn(Q[step], table, K)

    return {"knn_array": ours, "FAISS": overwritten}


def groups_left_out():
    import knn_array as ka

    X, y = fashion(20_000)

    def fit(cv, groups=None):
        return lambda: ka.KNeighborsClassifierCV(cv=cv).fit(X, y, groups)

    return {
        "knn_array": fit(LeaveOneGroupOut(), np.arange(len(y)) % 500),
        "its own LeaveOneOut": fit(LeaveOneOut()),
    }


JOBS = {
    "Text embeddings, 50,000 x 384, 4,000 queries, a mask that keeps 30%": lambda: masked(0.3),
    "The same, a mask that keeps 0.5%": lambda: masked(0.005),
    "The same, each query in one of 20 tenants": lambda: tenants(20),
    "The same, each query in one of 1,000 tenants": lambda: tenants(1000),
    "20 clusters, 50,000 x 64, 4,000 queries, each without its own cluster": crowded,
    "20,000 Fashion-MNIST images, each one's nearest in other classes": other_classes,
    "`LocalOutlierFactor`, 30,000 Fashion-MNIST images": outliers,
    "`KNNImputer`, 15,000 x 20, a tenth missing": imputed,
    "100,000 x 384: remove a row, add a row and query, 500 times": churn,
    "`LeaveOneGroupOut`, 20,000 Fashion-MNIST images, 500 groups, 30 values of k": groups_left_out,
}


if __name__ == "__main__":
    turns.main(__spec__.name)
