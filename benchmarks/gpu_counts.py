"""python -m benchmarks.gpu_counts: launches, waits, memory and tiles, on the simulated GPU.

These are counts. They say nothing of time.
"""

import numpy as np

import knn_array as ka

METRICS = {
    **{
        name: {}
        for name in (
            "sqeuclidean",
            "manhattan",
            "chebyshev",
            "correlation",
            "inner_product",
            "seuclidean",
            "mahalanobis",
        )
    },
    **{
        name: {}
        for name in ("hamming", "jaccard", "canberra", "braycurtis", "haversine", "nan_euclidean")
    },
    "minkowski": {"p": 3},
    "minkowski ": {"p": 2.5},
}


def drawn(count, width, dtype="f4"):
    import cupy

    return cupy.asarray(np.random.default_rng(count).uniform(-1, 1, (count, width)).astype(dtype))


def counted(call):
    import cupy
    import simgpu

    cupy.cuda.Device().synchronize()
    simgpu.counters(reset=True)
    call()
    return simgpu.counters()


def warm_predict(queries, k=10, metric="euclidean", dtype="f4", width=32, **options):
    """Return the launches and the waits, for 8,000 references."""
    width = 2 if metric == "haversine" else width
    references, asked = drawn(8000, width, dtype), drawn(queries, width, dtype)
    model = ka.KNeighborsClassifier(k, metric=metric.strip(), **options).fit(
        references, np.arange(8000) % 10
    )
    for _ in range(2):
        model.predict(asked)
    counts = counted(lambda: model.predict(asked))
    return counts["launches"], counts["syncs"]


def peak_of_fit_and_index(metric="euclidean", count=40_000, width=128):
    """As a multiple of the caller's float32 array, beyond that array."""
    import cupy

    def work(references):
        ka.KNeighborsClassifier(metric=metric).fit(
            references, np.arange(len(references)) % 10
        ).predict(references[:3])

    references = drawn(count, width)
    work(references[:2000])  # the kernels' trials
    pool = cupy.cuda.MemoryPool()  # the default one may have room left from earlier work
    with cupy.cuda.using_allocator(pool.malloc):
        work(references)
    return pool.total_bytes() / references.nbytes


def screen_after(count, width, queries):
    model = ka.NearestNeighbors(10).fit(drawn(count, width))
    model.kneighbors(drawn(queries, width))
    (screen,) = model._fitted.index.segments[0].cache.screens.values()
    return screen


def leaves_scanned(count, width):
    """By a tenth as many queries as there are references."""
    return int(screen_after(count, width, count // 10).visited.sum())


def main():
    def most(counts):
        return (
            " launches, ".join(str(max(column)) for column in zip(*counts, strict=True)) + " waits"
        )

    ways = [
        {"metric": m, "weights": w, "dtype": d}
        for m in ("euclidean", "cosine")
        for w in ("uniform", "distance", "softmax")
        for d in ("f4", "f8")
    ]
    for k in (1, 10, 256):
        print(
            f"predict, 100 queries, k={k}, at most:",
            most(warm_predict(100, k, **way) for way in ways),
            flush=True,
        )
    print("One query, at most:", most(warm_predict(1, k, **way) for way in ways for k in (10, 256)))
    for metric, options in METRICS.items():
        print(
            f"{metric.strip()} {options or ''}:",
            most([warm_predict(100, metric=metric, **options)]),
            flush=True,
        )
    for metric in ("euclidean", "cosine", "manhattan"):
        print(
            f"Peak of fit and index, {metric}: {peak_of_fit_and_index(metric):.2f} times the array"
        )
    screen = screen_after(100_000, 32, 128)
    rows = float(screen.counts[:, 1].mean()) * screen.shape.cell
    print(f"Rows reopened for each query, k=10: {rows:.0f}")
    for width in (2, 3):
        few, many = (leaves_scanned(count, width) for count in (4000, 40_000))
        print(f"{width} features, ten times the points: {few:,} leaves, then {many:,}")


if __name__ == "__main__":
    main()
