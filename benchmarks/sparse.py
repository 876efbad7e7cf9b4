"""python -m benchmarks.sparse: fit plus search of sparse and binary rows, against their peers.

The text is Princeton WordNet's definitions. Each library runs on every core, in turns.
"""

import functools
from importlib import import_module

import joblib
import numpy as np
import scipy.sparse

from . import datasets, turns

K = 10


def tfidf(texts, queries, **options):
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(**options)
    return (
        vectorizer.fit_transform(texts[queries:]),
        vectorizer.transform(texts[:queries]),
        "cosine",
    )


def documents(count=26_000, words=200):
    """Runs of neighbouring definitions, which WordNet keeps by topic."""
    text = " ".join(datasets.definitions(shuffled=False)).split()
    starts = np.random.default_rng(0).integers(0, len(text) - words, count)
    return [" ".join(text[start : start + words]) for start in starts]


def one_hot(columns, count=54_000, categories=10, numeric=4):
    rng, levels = np.random.default_rng(0), columns // categories
    odds = 1 / np.arange(1, levels + 1)
    codes = rng.choice(levels, (count, categories), p=odds / odds.sum()) + levels * np.arange(
        categories
    )
    flags = scipy.sparse.csr_matrix(
        (np.ones(codes.size), codes.ravel(), np.arange(count + 1) * categories)
    )
    table = scipy.sparse.hstack([rng.standard_normal((count, numeric)), flags], "csr")
    return table[4000:], table[:4000], "euclidean"


def flags(bits, share, queries, metric):
    rng = np.random.default_rng(0)
    odds = rng.gamma(0.5, 2 * share, bits) if share < 0.5 else share  # some bits are common
    rows = rng.random((50_000 + queries, bits), np.float32) < odds
    return rows[queries:], rows[:queries], metric


DATA = {
    "TF-IDF of words, 50,000 short texts, 4,000 queries": lambda: tfidf(
        datasets.definitions()[:54_000], 4000
    ),
    "The same, character trigrams": lambda: tfidf(
        datasets.definitions()[:54_000], 4000, analyzer="char", ngram_range=(3, 3)
    ),
    "TF-IDF, 25,000 documents of 200 words, 1,000 queries": lambda: tfidf(documents(), 1000),
    "One-hot, 50,000 x 500, 4,000 queries": lambda: one_hot(500),
    "One-hot, 50,000 x 5,000, 4,000 queries": lambda: one_hot(5000),
    "Jaccard, 50,000 x 2,048 bits, 1,000 queries": lambda: flags(2048, 40 / 2048, 1000, "jaccard"),
    "Hamming, 50,000 x 384 bits, 4,000 queries": lambda: flags(384, 0.5, 4000, "hamming"),
}


def estimator(module, **options):
    return lambda X, Q, metric: (
        import_module(module)
        .NearestNeighbors(n_neighbors=K, metric=metric, **options)
        .fit(X)
        .kneighbors(Q)
    )


def top_products(module):
    def run(X, Q, metric):
        product = import_module(module).sp_matmul_topn
        return product(Q, X.T.tocsr(), K, sort=True, n_threads=joblib.cpu_count())

    return run


def faiss_binary(X, Q, metric):
    import faiss

    index = faiss.IndexBinaryFlat(X.shape[1])
    index.add(np.packbits(X, axis=1))
    return index.search(np.packbits(Q, axis=1), K)


def numpy_product(X, Q, metric):
    X, Q = (
        rows.astype(np.float32)
        if isinstance(rows, np.ndarray)
        else rows.astype(np.float32).toarray()
        for rows in (X, Q)
    )
    sizes, found = np.vecdot(X, X), []
    for block in np.array_split(Q, -(-len(Q) // 256)):
        both = block @ X.T
        scores = (
            -both / (sizes + block.sum(axis=1)[:, None] - both)
            if metric == "jaccard"
            else sizes - 2 * both
        )
        found.append(np.argpartition(scores, K, axis=1)[:, :K])
    return found


def rdkit_for(X, Q):
    """Its users hold fingerprints already, so they are made once, in the run that warms up."""

    @functools.cache
    def fingerprints():
        create = import_module("rdkit.DataStructs").CreateFromBinaryText
        return [[create(row.tobytes()) for row in np.packbits(a, axis=1)] for a in (X, Q)]

    def run(*_):
        similarities = import_module("rdkit.DataStructs").BulkTanimotoSimilarity
        known, asked = fingerprints()
        return [np.argpartition(similarities(query, known), -K)[-K:] for query in asked]

    return run


def peers(X, Q, metric):
    plain = estimator("sklearn.neighbors", n_jobs=-1)
    if metric == "cosine":
        return {
            "sparse_dot_topn": top_products("sparse_dot_topn"),
            "sp-matmul-rs": top_products("sp_matmul_rs"),
            "scikit-learn": plain,
        }
    if metric == "euclidean":
        return {"scikit-learn": plain} | ({"NumPy": numpy_product} if X.shape[1] < 1000 else {})
    return {"NumPy": numpy_product} | (
        {"FAISS": faiss_binary} if metric == "hamming" else {"RDKit": rdkit_for(X, Q)}
    )


def runs(name):
    job = DATA[name]()
    contenders = {"knn_array": estimator("knn_array"), **peers(*job)}
    return {name: functools.partial(run, *job) for name, run in contenders.items()}


JOBS = {name: functools.partial(runs, name) for name in DATA}


def check(name):
    """Check knn_array's answer to a job. That also loads its kernels, as a warm time needs."""
    import knn_array as ka

    X, Q, metric = DATA[name]()
    found = estimator("knn_array", algorithm="tuned")(X, Q, metric)
    matrix = ka.pairwise_distances(Q[:8], X, metric=metric)
    assert np.array_equal(found.indices[:8], np.argsort(matrix, stable=True)[:, :K])


if __name__ == "__main__":
    turns.main(__spec__.name, check)
