"""One contender on the GPU jobs: warm searches of data on the device, with recall. See gpu.py."""

import argparse
import importlib.util
import statistics
import time

import numpy as np

import knn_array as ka
from knn_array.devices.origins import unwrap
from knn_array.devices.places import HOST, named_place

K = 10
JOBS = ((1_000_000, 128, 100_000), (1_000_000, 768, 100_000), (10_000_000, 128, 20_000))
REHEARSAL_JOBS = ((5000, 128, 200), (2000, 768, 100))
CHECKED_QUERIES = 32


def knn_array(references, algorithm="auto"):
    model = ka.NearestNeighbors(K, algorithm=algorithm, copy=False, progress=False).fit(references)
    return lambda queries: model.kneighbors(queries).indices


def pytorch(references):
    import torch

    references = torch.from_dlpack(references)
    squares = (references * references).sum(1)
    rows = max(1, (2**31 if references.is_cuda else 2**23) // len(references))

    def search(queries):
        scores = (
            torch.addmm(squares, b, references.T, alpha=-2)
            for b in torch.from_dlpack(queries).split(rows)
        )
        return torch.cat([block.topk(K, largest=False).indices for block in scores])

    return search


def flashlib(references):
    import torch
    from flashlib import flash_knn

    references = torch.from_dlpack(references)
    return lambda queries: flash_knn(torch.from_dlpack(queries), references, K)[1]


def cuml(references):
    from cuml.neighbors import NearestNeighbors

    model = NearestNeighbors(n_neighbors=K, algorithm="brute").fit(references)
    return lambda queries: model.kneighbors(queries)[1]


def faiss(references):
    import faiss

    if isinstance(references, np.ndarray):
        return lambda queries: faiss.knn(queries, references, K)[1]
    import faiss.contrib.torch_utils
    import torch

    resources, references = faiss.StandardGpuResources(), torch.from_dlpack(references)
    return lambda queries: faiss.knn_gpu(resources, torch.from_dlpack(queries), references, K)[1]


CONTENDERS = {
    "knn_array": ("knn_array", knn_array),
    "portable": ("knn_array", lambda references: knn_array(references, "portable")),
    "pytorch": ("torch", pytorch),
    "flashlib": ("flashlib", flashlib),
    "cuml": ("cuml", cuml),
    "faiss": ("faiss", faiss),
}


def true_neighbours(xp, references, queries):
    """In float64, by direct differences, with nothing from knn_array."""
    rows = []
    for query in queries.astype(xp.float64):
        blocks = (
            references[start : start + 2**18] - query for start in range(0, len(references), 2**18)
        )
        rows.append(
            HOST.put(xp.argsort(xp.concatenate([(gaps * gaps).sum(axis=1) for gaps in blocks]))[:K])
        )
    return rows


def warm_seconds(place, search, queries):
    """The median time, with the device synchronised, and the answer. Slow runs are not repeated."""
    times = []
    search(queries[:256])
    while len(times) < 4 and sum(times) < 2:
        started = time.perf_counter()
        indices = search(queries)
        place.device.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:] or times), HOST.put(unwrap(indices)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    (module, build), name = CONTENDERS[options.contender], options.contender
    if importlib.util.find_spec(module) is None:
        return print(f"{module} is not installed")
    import cupy as xp

    place = named_place("cuda")
    xp.random.seed(0)
    for count, width, asked in REHEARSAL_JOBS if options.rehearse else JOBS:
        references, queries = (
            xp.random.standard_normal((n, width), dtype=xp.float32) for n in (count, asked)
        )
        truth = true_neighbours(xp, references, queries[:CHECKED_QUERIES])
        if options.rehearse and module != "knn_array":  # the peers' CUDA builds need hardware
            references, queries = references.get(), queries.get()
        search = build(references)
        seconds, indices = warm_seconds(place, search, queries)
        recall = np.mean(
            [np.isin(wanted, found).mean() for wanted, found in zip(truth, indices, strict=False)]
        )
        line = (
            f"{name} on {place.device}, {count:,} x {width}, {asked:,} queries: {seconds:.3f} s, "
        )
        line += f"{count * asked / seconds:.2e} pairs/s, recall {recall:.3f}"
        if name == "knn_array":
            streamed = warm_seconds(place, search, HOST.put(queries))[0]
            line += f"; from the host, {seconds / streamed:.0%} of that rate"
        print(f"{name}, {count:,} x {width}: recall {recall:.3f}" if options.rehearse else line)
        if module == "knn_array" and recall < 1:
            raise SystemExit("knn_array missed a neighbour")


if __name__ == "__main__":
    main()
