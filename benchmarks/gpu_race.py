"""One contender on the GPU jobs: warm searches of data on the device, with recall. See gpu.py."""

import argparse
import functools
import importlib.util

import numpy as np

import knn_array as ka
from knn_array.devices.device import HOST
from knn_array.devices.origins import unwrap

from .gpu_jobs import K, jobs, warm_seconds

CHECKED_QUERIES = 32


def knn_array(references, metric, algorithm="auto"):
    model = ka.NearestNeighbors(K, metric=metric, algorithm=algorithm, copy=False, progress=False)
    model.fit(references)
    return lambda queries: model.kneighbors(queries).indices


def pytorch(references, metric, dtype="float32"):
    import torch

    def ready(rows):
        rows = torch.from_dlpack(rows)
        rows = torch.nn.functional.normalize(rows) if metric == "cosine" else rows
        return rows.to(getattr(torch, dtype))

    if metric == "manhattan" and dtype != "float32":
        return None
    references = ready(references)
    squares = (references * references).sum(1)
    rows = max(1, (2**31 - 1 if references.is_cuda else 2**23) // len(references))

    def scores(block):
        if metric == "manhattan":
            return torch.cdist(block, references, p=1)
        return torch.addmm(squares, block, references.T, alpha=-2)

    def search(queries):
        blocks = ready(queries).split(rows)
        return torch.cat([scores(block).topk(K, largest=False).indices for block in blocks])

    return search


def flashlib(references, metric):
    import torch
    from flashlib import flash_knn

    if metric != "euclidean":
        return None
    references = torch.from_dlpack(references)
    return lambda queries: flash_knn(torch.from_dlpack(queries), references, K)[1]


def cuml(references, metric):
    from cuml.neighbors import NearestNeighbors

    model = NearestNeighbors(n_neighbors=K, algorithm="brute", metric=metric).fit(references)
    return lambda queries: model.kneighbors(queries)[1]


def faiss(references, metric):
    import faiss

    if metric != "euclidean":
        return None
    if isinstance(references, np.ndarray):
        return lambda queries: faiss.knn(queries, references, K)[1]
    import faiss.contrib.torch_utils
    import torch

    resources, references = faiss.StandardGpuResources(), torch.from_dlpack(references)
    return lambda queries: faiss.knn_gpu(resources, torch.from_dlpack(queries), references, K)[1]


# Each contender has a module, and a function that returns its search, or None if it has none.
CONTENDERS = {
    "knn_array": ("knn_array", knn_array),
    "portable": ("knn_array", functools.partial(knn_array, algorithm="portable")),
    "pytorch": ("torch", pytorch),
    "pytorch-float16": ("torch", functools.partial(pytorch, dtype="float16")),
    "flashlib": ("flashlib", flashlib),
    "cuml": ("cuml", cuml),
    "faiss": ("faiss", faiss),
}


def true_neighbours(references, queries, metric):
    """Return them from direct differences in float64, with nothing from knn_array."""
    import cupy as xp

    def ready(rows):
        rows = rows.astype(xp.float64)
        return rows / xp.sqrt((rows * rows).sum(1))[:, None] if metric == "cosine" else rows

    term = xp.abs if metric == "manhattan" else xp.square
    queries = ready(queries)
    distances = xp.empty((len(queries), len(references)))
    for start in range(0, len(references), 2**18):
        block = ready(references[start : start + 2**18])
        for row, query in zip(distances, queries, strict=True):
            row[start : start + 2**18] = term(block - query).sum(axis=1)
    return [xp.argsort(row)[:K].get() for row in distances]


def race(name, job, rehearse):
    """Return a row of the table, or None if the contender cannot do the job."""
    module, build = CONTENDERS[name]
    references, queries = job.data()
    checked = slice(0, None, -(-job.queries // CHECKED_QUERIES))
    truth = true_neighbours(references, queries[checked], job.metric)
    if rehearse and module != "knn_array":  # The peers' CUDA builds need hardware.
        references, queries = references.get(), queries.get()
    if (search := build(references, job.metric)) is None:
        return None
    search(queries[:256])
    seconds, indices = warm_seconds(lambda: search(queries), rehearse)
    found = HOST.put(unwrap(indices)[0])[checked]
    recall = np.mean([np.isin(*pair).mean() for pair in zip(truth, found, strict=True)])
    if module == "knn_array" and recall < 1:
        raise SystemExit(f"knn_array missed a neighbour in {job}")
    if rehearse:
        return [recall]
    cells = [recall, f"{1e3 * seconds:.3g}", f"{job.references * job.queries / seconds:.2e}"]
    if name == "knn_array":
        on_host = HOST.put(queries)
        for call in (lambda: search(on_host), lambda: build(references, job.metric)(queries)):
            cells.append(f"{1e3 * warm_seconds(call, rehearse)[0]:.3g}")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    module = CONTENDERS[options.contender][0]
    if importlib.util.find_spec(module) is None:
        return print(f"{options.contender} is missing, since {module} is not installed")
    print("| Job | Recall | ms | Pairs/s | From the host, ms | With fit, ms |")
    for job in jobs(options.rehearse):
        if cells := race(options.contender, job, options.rehearse):
            print(f"| {job}", f"{cells[0]:.3f}", *cells[1:], sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    main()
