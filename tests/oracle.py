"""The contract, written plainly in float64, with nothing from knn_array."""

from collections import defaultdict

import numpy as np

NO_ROW = 9_007_197_107_257_343


def _total(terms):
    total = 0.0
    for j in range(terms.shape[-1]):
        total = total + terms[..., j]
    return total


def distances(queries, references, metric="euclidean", p=2):
    a, b = np.asarray(queries).astype(np.float64), np.asarray(references).astype(np.float64)
    if metric == "cosine":
        lengths = [np.sqrt(_total(rows * rows)) for rows in (a, b)]
        a, b = (
            rows / np.where(n == 0, 1, n)[:, None] for rows, n in zip((a, b), lengths, strict=True)
        )
        share_a_feature = (a != 0) @ (b != 0).T
        return np.where(share_a_feature, distances(a, b, "sqeuclidean") / 2, 1.0)
    if metric == "gower":
        gaps, spans = np.abs(a[:, None] - b), np.nanmax(b, axis=0) - np.nanmin(b, axis=0)
        with np.errstate(all="ignore"):
            terms = np.where(gaps > 0, np.minimum(gaps / spans, 1), 0)
            shared = (gaps >= 0).sum(axis=2)
            return np.where(shared > 0, _total(terms) / shared, np.inf)
    total = np.zeros((len(a), len(b)))
    for j in range(a.shape[1]):
        gap = np.abs(a[:, j, None] - b[:, j])
        if metric == "chebyshev":
            total = np.maximum(total, gap)
        elif metric == "inner_product":
            total = total - a[:, j, None] * b[:, j]
        elif metric == "minkowski":
            total = total + gap**p
        elif metric == "manhattan":
            total = total + gap
        else:
            assert metric in ("euclidean", "sqeuclidean"), f"the oracle lacks {metric}"
            total = total + gap * gap
    if metric == "minkowski":
        return total ** (1 / p)
    if metric != "euclidean":
        return total
    lengths = np.sqrt(total)
    for i in np.flatnonzero((total < 2.0**-1022).any(axis=1)):  # the squares have underflowed
        close = np.flatnonzero(total[i] < 2.0**-1022)
        gaps = a[i] - b[close]
        largest = np.abs(gaps).max(axis=1)
        ratios = gaps / np.where(largest > 0, largest, 1)[:, None]
        lengths[i, close] = largest * np.sqrt(_total(ratios**2))
    return lengths


def ranked(matrix, k):
    indices = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(matrix, indices, axis=1), indices


def kneighbors(references, queries, k, metric="euclidean", p=2):
    matrix = distances(references if queries is None else queries, references, metric, p)
    if queries is None:
        np.fill_diagonal(matrix, np.inf)
    return ranked(matrix, k)


def passing(references, queries, k, passes, metric="euclidean"):
    """Among the rows marked for each query. The rest is padding, as the contract gives it."""
    matrix = distances(references if queries is None else queries, references, metric)
    passes = np.broadcast_to(passes, matrix.shape)
    if queries is None:
        passes = passes & ~np.eye(len(matrix), dtype=bool)
    indices = np.lexsort((matrix, ~passes))[:, :k]
    found, real = (np.take_along_axis(array, indices, axis=1) for array in (matrix, passes))
    return np.where(real, found, np.inf), np.where(real, indices, NO_ROW)


def within(references, queries, radius, metric="euclidean"):
    """Lists of each query's distances and indices."""
    found = kneighbors(references, queries, len(references) - (queries is None), metric)
    return [[row[d <= radius] for row, d in zip(array, found[0], strict=True)] for array in found]


def weights_of(row, weights):
    if weights == "uniform":
        return [1.0] * len(row)
    return [float(d == 0) for d in row] if 0 in row else [1 / d for d in row]


def shares(labels, row, weights):
    totals, whole = defaultdict(float), 0.0
    for label, weight in zip(labels, weights_of(list(row), weights), strict=True):
        totals[label] += weight
        whole += weight
    return {label: total / whole for label, total in sorted(totals.items())}


def vote(labels, found, weights="uniform"):
    tallies = [shares(*pair, weights) for pair in zip(labels, found, strict=True)]
    return np.array([max(tally, key=tally.get) for tally in tallies])


def proba(labels, found, classes, weights="uniform"):
    tallies = [shares(*pair, weights) for pair in zip(labels, found, strict=True)]
    return np.array([[tally.get(label, 0.0) for label in classes] for tally in tallies])


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
