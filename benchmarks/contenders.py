"""One adapter for each library. `prepare(job)` returns what to time, or None if it cannot run it.

Every timed call starts from the same NumPy arrays, and includes fitting.
"""

import numpy as np


def _estimators(library, job, **extra):
    """The tasks that any library with scikit-learn's interface can do."""
    options = {"metric": job.metric, **job.options, **extra}
    k = job.k

    def searcher(data):
        return library.NearestNeighbors(n_neighbors=k, **options).fit(data.references)

    def classifier(data):
        return library.KNeighborsClassifier(k, **options).fit(data.references, data.labels)

    def one_by_one(ask, data):
        return np.concatenate([ask(query[None]) for query in data.queries])

    def single(data):
        model = searcher(data)
        return one_by_one(lambda query: model.kneighbors(query)[1], data)

    def regress(data):
        model = library.KNeighborsRegressor(k, **options)
        return model.fit(data.references, data.labels.astype(float, copy=False)).predict(
            data.queries
        )

    def within(data):
        return np.array(
            list(map(len, searcher(data).radius_neighbors(data.queries, job.radius)[1]))
        )

    return {
        "kneighbors": lambda data: searcher(data).kneighbors(data.queries)[1],
        "predict": lambda data: classifier(data).predict(data.queries),
        "predict_proba": lambda data: classifier(data).predict_proba(data.queries),
        "own": lambda data: searcher(data).kneighbors_graph().indices.reshape(-1, k),
        "single": single,
        "predict_one": lambda data: one_by_one(classifier(data).predict, data),
        "regress": regress,
        "radius": within,
        "graph": lambda data: searcher(data).kneighbors_graph(data.queries).indices.reshape(-1, k),
    }


def _boundary(draw, library, job):
    def run(data):
        import matplotlib.figure

        model = library.KNeighborsClassifier(job.k).fit(data.references, data.labels)
        axes = matplotlib.figure.Figure().subplots()
        draw(model, data, axes)
        return model.predict(data.queries)

    return run


def knn_array(job, algorithm=None):
    import knn_array as ka

    algorithm = algorithm or job.algorithm

    def choose(data):
        model = ka.KNeighborsClassifierCV(range(1, job.k + 1), algorithm=algorithm)
        return model.fit(data.references, data.labels).cv_results_["mean_test_score"]

    def draw(model, data, axes):
        ka.plot_decision_boundary(model, data.references, data.labels, ax=axes, resolution=500)

    def classify(data):
        options = {"metric": job.metric, "algorithm": algorithm}
        return ka.knn_classify(data.references, data.labels, data.queries, job.k, **options)

    return {
        **_estimators(ka, job, algorithm=algorithm, copy=job.copy),
        "knn_classify": classify,
        "pairwise": lambda data: ka.pairwise_distances(data.queries, data.references),
        "choose_k": choose,
        "boundary": _boundary(draw, ka, job),
    }[job.task]


def scikit_learn(job):
    from sklearn import inspection, model_selection, neighbors

    def choose(data):
        grid = {"n_neighbors": range(1, job.k + 1)}
        search = model_selection.GridSearchCV(neighbors.KNeighborsClassifier(), grid)
        return search.fit(data.references, data.labels).cv_results_["mean_test_score"]

    def draw(model, data, axes):
        options = {"grid_resolution": 500, "response_method": "predict", "ax": axes}
        inspection.DecisionBoundaryDisplay.from_estimator(model, data.references, **options)
        axes.scatter(*data.references.T, c=data.labels)

    tasks = _estimators(neighbors, job, n_jobs=None if job.one_at_a_time else -1)
    tasks |= {"choose_k": choose, "boundary": _boundary(draw, neighbors, job)}
    return tasks.get(job.peer_task)


def intelex(job):
    from sklearnex import neighbors

    if job.metric != "cosine":
        return _estimators(neighbors, job).get(job.peer_task)
    # Its Euclidean search of unit rows gives the same neighbours, and is its fastest way.
    run = _estimators(neighbors, job._replace(metric="euclidean")).get(job.peer_task)
    return run and (
        lambda data: run(
            data._replace(references=_unit(data.references), queries=_unit(data.queries))
        )
    )


def _unit(rows):
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]


def _from_search(job, build, within=None):
    """The tasks, for a library where build(references) returns search(queries) -> indices."""

    def neighbours(data):
        return (
            np.asarray(build(data.references)(data.queries))
            .reshape(-1, job.searched)
            .astype(np.int64, copy=False)
        )

    def counts(data):
        labels, classes = data.labels[neighbours(data)], int(data.labels.max()) + 1
        cells = labels + classes * np.arange(len(labels))[:, None]
        return np.bincount(cells.ravel(), minlength=classes * len(labels)).reshape(-1, classes)

    def single(data):
        search = build(data.references)
        return np.concatenate([np.reshape(search(query[None]), (1, -1)) for query in data.queries])

    return {
        "kneighbors": neighbours,
        "graph": neighbours,
        "own": lambda data: neighbours(data)[:, 1:],
        "predict": lambda data: counts(data).argmax(axis=1),
        "predict_proba": lambda data: counts(data) / job.k,
        "regress": lambda data: data.labels[neighbours(data)].mean(axis=1),
        "single": single,
        "radius": within,
    }.get(job.peer_task)


def faiss_flat(job):
    import faiss

    kinds = {
        "euclidean": faiss.METRIC_L2,
        "cosine": faiss.METRIC_INNER_PRODUCT,
        "manhattan": faiss.METRIC_L1,
    }

    def ready(rows):
        rows = np.array(rows, np.float32, copy=True if job.metric == "cosine" else None)
        if job.metric == "cosine":
            faiss.normalize_L2(rows)
        return rows

    def indexed(references):
        index = faiss.IndexFlat(references.shape[1], kinds[job.metric])
        index.add(ready(references))
        return index

    def build(references):
        index = indexed(references)
        return lambda queries: index.search(ready(queries), job.searched)[1]

    def within(data):
        return np.diff(indexed(data.references).range_search(ready(data.queries), job.radius**2)[0])

    return _from_search(job, build, within) if job.metric in kinds else None


def pytorch(job):
    import torch

    def ready(rows):
        rows = torch.from_numpy(rows)
        rows = rows if rows.dtype in (torch.float32, torch.float64) else rows.float()
        return torch.nn.functional.normalize(rows) if job.metric == "cosine" else rows

    def build(references):
        references = ready(references)
        squares = (references * references).sum(1)

        def scores(block):
            if job.metric == "manhattan":
                return torch.cdist(block, references, p=1)
            return torch.addmm(squares, block, references.T, alpha=-2)

        def search(queries):
            blocks = ready(queries).split(max(64, 2**23 // len(references)))
            return torch.cat(
                [scores(b).topk(job.searched, largest=False).indices for b in blocks]
            ).numpy()

        return search

    return _from_search(job, build) if job.metric in ("euclidean", "cosine", "manhattan") else None


def scipy(job):
    from scipy.spatial import KDTree, distance

    if job.task == "pairwise":
        return lambda data: distance.cdist(data.queries, data.references)
    p = {"euclidean": 2, "manhattan": 1}.get(job.metric)

    def build(references):
        tree = KDTree(references, balanced_tree=False, compact_nodes=False)
        return lambda queries: tree.query(
            queries, job.searched, p=p, workers=-1 if len(queries) > 64 else 1
        )[1]

    return p and _from_search(job, build)


def pykdtree(job):
    from pykdtree.kdtree import KDTree

    def ready(rows):
        return rows if rows.dtype in (np.float32, np.float64) else rows.astype(np.float32)

    def build(references):
        tree = KDTree(ready(references))
        return lambda queries: tree.query(ready(queries), job.searched)[1]

    return _from_search(job, build) if job.metric == "euclidean" else None


CONTENDERS = {
    "knn_array": knn_array,
    "earlier": knn_array,
    "scikit-learn": scikit_learn,
    "intelex": intelex,
    "FAISS": faiss_flat,
    "PyTorch": pytorch,
    "SciPy": scipy,
    "pykdtree": pykdtree,
}
