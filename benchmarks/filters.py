"""python -m benchmarks.filters: filters, removal, and the estimators built on them.

Fit is included. A peer does whatever gives the same answer fastest.
"""

import functools
from importlib import import_module

import numpy as np
from scipy.spatial import KDTree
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


def kd_tree(X):
    """Return SciPy's tree with the options that build it fastest."""
    return KDTree(X, balanced_tree=False, compact_nodes=False)


POINT_SEARCHES = {
    "SciPy": lambda X, Q: KDTree(X).query(Q, K, workers=-1),
    "SciPy, unbalanced": lambda X, Q: kd_tree(X).query(Q, K, workers=-1),
}


def embeddings():
    rows = datasets.text_embeddings()[0]
    return rows[:50_000], rows[-4000:]


def fashion(count):
    images, labels = datasets.fashion_mnist()[:2]
    return images[:count].astype(np.float32), labels[:count]


def function(X, Q, where, **options):
    """Search by the function, which borrows the rows. `where` makes the filter from the module."""
    ka = import_module("knn_array")
    return ka.kneighbors(X, Q, K, where=where(ka), **options)


def searches_for(X):
    return POINT_SEARCHES if X.shape[1] <= 3 else SEARCHES


def masked(share):
    X, Q = embeddings()
    mask = np.random.default_rng(0).random(len(X)) < share
    peers = {name: lambda s=search: s(X[mask], Q) for name, search in SEARCHES.items()}
    return {"knn_array": lambda: function(X, Q, lambda _: mask), **peers}


def assembled(count, answers):
    """Return one answer for `count` queries, from the (rows, queries, answer) of each search."""
    distances, indices = np.empty((count, K)), np.empty((count, K), np.int64)
    for rows, asking, (own_distances, own_indices) in answers:
        distances[asking], indices[asking] = own_distances, rows.take(own_indices, mode="clip")
    return distances, indices


def by_key(X, Q, keys, own, condition, test):
    """Peers search a copy of the rows that pass, for each key."""

    def each(search):
        parts = ((np.flatnonzero(test(keys, it)), own == it) for it in np.unique(own))
        return assembled(
            len(Q), ((rows, asking, search(X[rows], Q[asking])) for rows, asking in parts)
        )

    def ours():
        return function(X, Q, lambda ka: getattr(ka, condition)(keys, own))

    peers = {name: functools.partial(each, search) for name, search in searches_for(X).items()}
    return {"knn_array": ours, **peers}


def tenants(count):
    (X, Q), rng = embeddings(), np.random.default_rng(0)
    return by_key(X, Q, np.arange(len(X)) % count, rng.integers(0, count, len(Q)), "same", np.equal)


def recent():
    """Peers sort the rows by day, and search one slice for each day that is asked about."""
    (X, Q), rng = embeddings(), np.random.default_rng(0)
    days, today = rng.integers(0, 1000, len(X)), rng.integers(30, 1000, len(Q))

    def each(search):
        order = np.argsort(days)
        rows, firsts = X[order], np.searchsorted(days[order], np.arange(1001))
        parts = ((slice(firsts[it - 30], firsts[it]), today == it) for it in np.unique(today))
        answers = ((order[span], asking, search(rows[span], Q[asking])) for span, asking in parts)
        return assembled(len(Q), answers)

    def ours():
        return function(X, Q, lambda ka: ka.between(days, today - 30, today))

    return {"knn_array": ours, "FAISS": functools.partial(each, SEARCHES["FAISS"])}


def point_groups(count):
    rng = np.random.default_rng(0)
    X, groups = rng.random((200_000, 3)), rng.integers(0, count, 200_000)
    return by_key(X, X, groups, groups, "same", np.equal)


def other_squares():
    X = np.random.default_rng(0).random((200_000, 2))
    squares = (3 * X).astype(int) @ [3, 1]
    return by_key(X, X, squares, squares, "different", np.not_equal)


def removed_from_map():
    rng = np.random.default_rng(0)
    X, Q = rng.random((800_000, 2)), rng.random((8000, 2))
    is_gone = X[:, 0] < 0.2

    def ours():
        return fitted("knn_array", X).remove(np.flatnonzero(is_gone)).kneighbors(Q)

    peers = {name: lambda s=search: s(X[~is_gone], Q) for name, search in POINT_SEARCHES.items()}
    return {"knn_array": ours, **peers}


def near_the_coast():
    """The rows lie along a line, and most queries are far from it."""
    rng = np.random.default_rng(0)
    along = rng.random(200_000)
    X, Q = (
        np.column_stack([along, along]) + rng.normal(0, 0.002, (200_000, 2)),
        rng.random((200_000, 2)),
    )
    return {
        "knn_array": lambda: function(X, Q, lambda _: None, max_distance=0.01),
        "SciPy": lambda: kd_tree(X).query(Q, K, distance_upper_bound=0.01, workers=-1),
    }


def service(calls=2000):
    """Both are fitted beforehand. The peer has its tenants as numbers, and makes a bitmap."""
    import faiss

    import knn_array as ka

    (X, Q), rng = embeddings(), np.random.default_rng(0)
    codes, names = rng.integers(0, 300, len(X)), [f"tenant {i}" for i in range(300)]
    days = np.datetime64("2024-01-01") + rng.integers(0, 1000, len(X))
    asked = [(names[i % 300], np.datetime64("2024-06-01") + i % 800) for i in range(calls)]
    model = ka.NearestNeighbors(K).fit(X, keys={"tenant": np.take(names, codes), "day": days})
    index = faiss.IndexFlatL2(X.shape[1])
    index.add(X)
    code_of = {name: np.int16(code) for code, name in enumerate(names)}
    codes, day_numbers = codes.astype(np.int16), days.astype(np.int32)

    def ours():
        for query, (tenant, day) in zip(Q[:, None], asked, strict=False):
            model.kneighbors(query, where=ka.same("tenant", tenant) & ka.earlier("day", day))

    def with_bitmap():
        for query, (tenant, day) in zip(Q[:, None], asked, strict=False):
            passes = (codes == code_of[tenant]) & (day_numbers < day.astype(np.int32))
            selector = faiss.IDSelectorBitmap(np.packbits(passes, bitorder="little"))
            index.search(query, K, params=faiss.SearchParameters(sel=selector))

    return {"knn_array": ours, "FAISS": with_bitmap}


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
    "The same, each query in the last 30 of 1,000 days": recent,
    "One query at a time on those rows, for a stored tenant among 300 and a date": service,
    "200,000 3-D points in 100 groups, each within its group": lambda: point_groups(100),
    "The same in 2,000 groups": lambda: point_groups(2000),
    "200,000 2-D points in 9 map squares, each outside its square": other_squares,
    "800,000 2-D points, a fifth of the map removed, 8,000 queries": removed_from_map,
    "200,000 2-D points on a coast, 200,000 queries, `max_distance`": near_the_coast,
    "20 clusters, 50,000 x 64, 4,000 queries, each without its own cluster": crowded,
    "20,000 Fashion-MNIST images, each one's nearest in other classes": other_classes,
    "`LocalOutlierFactor`, 30,000 Fashion-MNIST images": outliers,
    "`KNNImputer`, 15,000 x 20, a tenth missing": imputed,
    "100,000 x 384: remove a row, add a row and query, 500 times": churn,
    "`LeaveOneGroupOut`, 20,000 Fashion-MNIST images, 500 groups, 30 values of k": groups_left_out,
}


if __name__ == "__main__":
    turns.main(__spec__.name)
