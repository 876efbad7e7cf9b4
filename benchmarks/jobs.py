"""The jobs of the race, by suite."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from . import datasets, synthetic
from .synthetic import Data, labelled

FLAT = ("intelex", "scikit-learn", "FAISS", "PyTorch")
ALL = (*FLAT, "SciPy", "pykdtree")
SKLEARN = ("scikit-learn",)


class Job(NamedTuple):
    name: str
    data: Callable[[], Data] | None
    k: int
    peers: tuple[str, ...] = FLAT
    task: str = "kneighbors"
    metric: str = "euclidean"
    algorithm: str = "auto"
    options: dict = {}  # noqa: RUF012
    radius: float = 0.0
    copy: bool = True  # knn_array's default

    @property
    def peer_task(self):
        return "predict" if self.task == "knn_classify" else self.task

    @property
    def searched(self):
        """A library that cannot leave a row out of its own neighbours finds one more."""
        return self.k + (self.task == "own")

    @property
    def one_at_a_time(self):
        return self.task in ("single", "predict_one")


def fashion(queries, standardised=False, references=60_000, dtype=np.float32):
    train, labels, test, _ = datasets.fashion_mnist()
    train, test = train[:references].astype(dtype), test[:queries].astype(dtype)
    if standardised:
        mean, deviation = train.mean(axis=0), train.std(axis=0)
        train, test = (train - mean) / deviation, (test - mean) / deviation
    return Data(train, test, labels[:references].astype(np.int64))


def embeddings(queries, references=50_000):
    vectors, labels = datasets.text_embeddings()
    return Data(vectors[:references], vectors[references:][:queries], labels[:references])


def built_in(name):
    import sklearn.datasets

    X, y = getattr(sklearn.datasets, f"load_{name}")(return_X_y=True)
    return Data(
        X[::2] if name == "iris" else X[:1500],
        np.resize(X[-297:], (1000, X.shape[1])),
        y[::2] if name == "iris" else y[:1500],
    )


def drawn(kind, references, width, queries, dtype=np.float32):
    def make():
        rows = getattr(synthetic, kind)(np.random.default_rng(0), references + queries, width)
        return labelled(rows.astype(dtype), references)

    return make


gaussian = partial(drawn, "gaussian")


def _own(make):
    """The references are the queries too."""

    def own():
        data = make()
        return data._replace(queries=data.references)

    return own


def _many_outputs():
    return gaussian(2000, 10, 500)()._replace(
        labels=np.random.default_rng(0).random((2000, 10_000))
    )


MAIN = [
    Job("Fashion-MNIST, 4,000 queries, k=5", partial(fashion, 4000), 5, task="predict"),
    Job("Fashion-MNIST, 10,000 queries, k=5", partial(fashion, 10_000), 5, task="predict"),
    Job(
        "Text embeddings 50,000 x 384, cosine, k=20",
        partial(embeddings, 4000),
        20,
        metric="cosine",
    ),
    *(Job(f"Gaussian 100,000 x {d}, k=10", gaussian(100_000, d, 5000), 10) for d in (64, 128, 256)),
]
PORTABLE = [
    job._replace(name=f"{job.name}, portable", algorithm="portable", peers=SKLEARN)
    for job in (MAIN[0], MAIN[2], MAIN[3], MAIN[5])
]
VARIED = [
    Job("Fashion-MNIST standardised, k=5", partial(fashion, 4000, True), 5, task="predict"),
    Job("Gaussian float64 100,000 x 200", gaussian(100_000, 200, 4000, np.float64), 10),
    *(Job(f"Gaussian 100,000 x {d}", gaussian(100_000, d, 5000), 10) for d in (16, 32)),
    Job("Gaussian 120,000 x 96, k=200", gaussian(120_000, 96, 5000), 200),
    Job("50 tight clusters, 100,000 x 64", drawn("clusters", 100_000, 64, 5000), 10, ALL),
    Job("Unscaled table 100,000 x 40", drawn("table", 100_000, 40, 10_000, np.float64), 10, ALL),
    Job(
        "1,000,000 x 3, 500,000 queries",
        drawn("uniform", 1_000_000, 3, 500_000),
        10,
        ("intelex", "scikit-learn", "SciPy", "pykdtree"),
    ),
    Job("Gaussian 200,000 x 8, 20,000 queries", gaussian(200_000, 8, 20_000), 10, ALL),
    Job("Manhattan, Fashion-MNIST pixels", partial(fashion, 4000), 5, metric="manhattan"),
    Job(
        "Manhattan, Fashion-MNIST standardised",
        partial(fashion, 1000, True),
        5,
        metric="manhattan",
    ),
    Job("300 single queries, 50,000 x 384", partial(embeddings, 300), 10, task="single"),
    *(
        Job(
            f"predict, one row at a time, {name}",
            partial(built_in, name),
            5,
            SKLEARN,
            "predict_one",
        )
        for name in ("iris", "digits")
    ),
    *(
        Job(
            f"pairwise_distances {n:,} x {n:,} x {d}",
            gaussian(n, d, n, np.float64),
            1,
            ("SciPy",),
            "pairwise",
        )
        for n, d in ((4000, 3), (4000, 32), (2000, 784))
    ),
]
SHAPES = [
    Job(
        "The graph of 30,000 text embeddings",
        _own(partial(embeddings, 0, 30_000)),
        10,
        task="own",
        metric="cosine",
    ),
    Job("The graph of Gaussian 50,000 x 128", _own(gaussian(50_000, 128, 1)), 10, task="own"),
    Job(
        "30,000 x 1,000 float64, 6 queries, borrowed",
        gaussian(30_000, 1000, 6, np.float64),
        10,
        copy=False,
    ),
    Job("300 x 768 float64, 20,000 queries", gaussian(300, 768, 20_000, np.float64), 10),
    Job("500 x 60,000, 200 queries", drawn("uniform", 500, 60_000, 200), 5),
    Job("10,000 regression outputs, 2,000 x 10", _many_outputs, 5, SKLEARN, "regress"),
    Job(
        "A radius that takes in all of 5,000 x 3",
        drawn("uniform", 5000, 3, 1000, np.float64),
        1,
        SKLEARN,
        "radius",
        radius=2.0,
    ),
]
WORKFLOW = [
    Job(
        "30 values of k, 5 folds, 5,000 x 784",
        partial(fashion, 1, False, 5000, np.float64),
        30,
        SKLEARN,
        "choose_k",
    ),
    Job("Regression 100,000 x 64", gaussian(100_000, 64, 5000), 10, task="regress"),
    Job("Radius search 100,000 x 64", gaussian(100_000, 64, 5000), 1, task="radius", radius=8.0),
    Job("Graph 100,000 x 64", gaussian(100_000, 64, 5000), 10, task="graph"),
    Job(
        "500 x 500 boundary, 10,000 points",
        gaussian(10_000, 2, 100, np.float64),
        15,
        SKLEARN,
        "boundary",
    ),
]


def _metric_job(metric, kind="gaussian", width=32, **options):
    data = drawn(kind, 20_000, width, 1000, bool if metric == "jaccard" else np.float64)
    name = f"{metric}{' p=3, weighted' if metric == 'minkowski' else ''}, 20,000 x {width}"
    return Job(name, data, 10, SKLEARN, metric=metric, options=options)


def _gaps(a, b):
    return float(abs(a - b).sum())


def _precomputed():
    from scipy.spatial.distance import cdist

    references, queries, labels = gaussian(4000, 8, 4000)()
    return Data(cdist(references, references), cdist(queries, references), labels)


METRICS = [
    _metric_job("correlation"),
    _metric_job("seuclidean", metric_params={"V": np.linspace(1, 2, 32)}),
    _metric_job("mahalanobis", metric_params={"VI": np.eye(32) + 0.1}),
    _metric_job("minkowski", p=3, metric_params={"w": np.linspace(1, 2, 32)}),
    _metric_job("chebyshev"),
    _metric_job("hamming", "binary", 64),
    _metric_job("jaccard", "binary", 64),
    _metric_job("canberra"),
    _metric_job("braycurtis", "uniform"),
    _metric_job("haversine", "uniform", 2),
    _metric_job("nan_euclidean", "gappy"),
    Job("precomputed, 4,000 x 4,000", _precomputed, 10, SKLEARN, metric="precomputed"),
    Job("callable, 1,000 x 8", gaussian(1000, 8, 200, np.float64), 10, SKLEARN, metric=_gaps),
]
HARD = [
    Job(name, partial(synthetic.hard_case, name, 50_000, 1000), 10, SKLEARN)
    for name in synthetic.HARD_CASES
] + [Job(f"k={k:,}", gaussian(50_000, 64, q), k, SKLEARN) for k, q in ((1500, 1000), (45_000, 100))]


SUITES = {
    "main": MAIN,
    "portable": PORTABLE,
    "varied": VARIED,
    "shapes": SHAPES,
    "workflow": WORKFLOW,
    "metrics": METRICS,
    "hard": HARD,
}
