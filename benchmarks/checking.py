"""Check answers: knn_array's against SciPy and scikit-learn in float64, the peers' against it."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances

ORACLE_QUERIES = 24
NEIGHBOUR_TASKS = ("kneighbors", "single", "graph", "own")


def _distances(job, queries, references):
    if job.metric == "precomputed":
        return queries
    queries, references = queries.astype(np.float64), references.astype(np.float64)
    if job.metric in ("haversine", "nan_euclidean"):
        return pairwise_distances(queries, references, metric=job.metric)
    options = {**job.options, **job.options.get("metric_params", {})}
    options.pop("metric_params", None)
    return cdist(
        queries, references, {"manhattan": "cityblock"}.get(job.metric, job.metric), **options
    )


def matches_oracle(job, data, answer):
    """On a spread of the queries, by brute force."""
    if job.task == "choose_k":
        return True  # GridSearchCV is the oracle, and its agreement is reported
    rows = np.unique(np.linspace(0, len(data.queries) - 1, ORACLE_QUERIES).astype(int))
    distances, answer = _distances(job, data.queries[rows], data.references), answer[rows]
    if job.task == "own":
        distances[np.arange(len(rows)), rows] = np.inf
    nearest = np.argsort(distances, axis=1, stable=True)[:, : job.k]
    if job.task == "pairwise":
        return np.array_equal(answer, distances)
    if job.task == "radius":
        return np.array_equal(answer, (distances <= job.radius).sum(axis=1))
    if job.task in NEIGHBOUR_TASKS:
        if job.metric in ("euclidean", "manhattan"):
            return np.array_equal(answer, nearest)
        ours, theirs = (np.take_along_axis(distances, ids, 1) for ids in (answer, nearest))
        return np.allclose(ours, theirs, rtol=1e-9, atol=1e-12)
    labels = data.labels[nearest]
    if job.task == "regress":
        return np.allclose(answer, labels.mean(axis=1))
    votes = (labels[:, :, None] == np.unique(data.labels)).sum(axis=1)
    if job.task == "predict_proba":
        return np.array_equal(answer, votes / job.k)
    return np.array_equal(answer, np.unique(data.labels)[votes.argmax(axis=1)])


def agreement(job, ours, theirs):
    """The share of all queries with the same answer. Neighbours may come in any order."""
    if ours.shape != theirs.shape:
        return 0.0
    if job.task in NEIGHBOUR_TASKS:
        ours, theirs = np.sort(ours, axis=1), np.sort(theirs, axis=1)
    return float(
        np.isclose(ours, theirs, rtol=1e-6 * (ours.dtype.kind == "f"))
        .reshape(len(ours), -1)
        .all(axis=1)
        .mean()
    )
