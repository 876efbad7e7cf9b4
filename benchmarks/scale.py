"""python -m benchmarks.scale: memory, growth, Ctrl-C and Dask. It writes a 2.2 GB file."""

import os
import signal
import tempfile
import threading
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np

import knn_array as ka

ROWS, WIDTH = 8_400_000, 256  # past 2 ** 31 elements


def timed(call):
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def watched(call):
    """(seconds, result, the most megabytes that were allocated at once)."""
    tracemalloc.start()
    seconds, result = timed(call)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, result, peak / 1e6


def nearest(references, query):
    """An independent answer, in exact integers."""
    blocks = np.array_split(references, 1 + len(references) // 8192)
    gaps = (block.astype(np.int32) - query for block in blocks)
    return np.argsort(
        np.concatenate([np.einsum("ij,ij->i", gap, gap) for gap in gaps]), stable=True
    )[:5]


def big_arrays(rows):
    references, labels = np.array(rows[:2000]), np.arange(2000) % 10
    model = ka.KNeighborsClassifier(progress=False).fit(references, labels)
    model.predict(rows[:50_000])
    seconds, predicted, megabytes = watched(lambda: model.predict(rows))
    right = all(
        predicted[i] == np.bincount(labels[nearest(references, rows[i])]).argmax()
        for i in range(-200, 0)
    )
    beyond = megabytes - predicted.nbytes / 1e6
    print(
        f"{ROWS:,} mapped queries: {seconds:.1f} s,"
        f" {beyond:.0f} MB beyond the output; last 200 right: {right}"
    )

    queries, expected = rows[-200:] ^ 1, nearest(rows, rows[-1] ^ 1)
    for name, references in (("mapped", rows), ("borrowed, in-memory", np.array(rows))):
        search = ka.NearestNeighbors(copy=False, progress=False)
        seconds, found, megabytes = watched(
            lambda X=references, search=search: search.fit(X).kneighbors(queries)
        )
        right = (found.indices[-1] == expected).all() and (
            found.indices[:, 0] == np.arange(ROWS - 200, ROWS)
        ).all()
        print(
            f"{ROWS:,} {name} references, 200 queries: {seconds:.1f} s,"
            f" {megabytes:.0f} MB; right: {right}"
        )


def growth(rows):
    def best(references, queries):
        arrays = np.array(rows[:references]), np.array(rows[-queries:])
        return min(timed(lambda: ka.kneighbors(*arrays, 5, progress=False))[0] for _ in range(3))

    base = best(100_000, 2000)
    print(f"From 100,000 references and 2,000 queries ({base:.2f} s), ten times the", end=" ")
    print(
        f"queries: {best(100_000, 20_000) / base:.1f}x; "
        f"references: {best(1_000_000, 2000) / base:.1f}x"
    )


def interrupts(rows):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for algorithm in ("auto", "portable"):
        model, waits = (
            ka.NearestNeighbors(algorithm=algorithm, progress=False).fit(
                np.array(rows[:1_000_000])
            ),
            [],
        )
        for delay in (0.3, 1.1, 1.7, 2.3):
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            started = time.perf_counter()
            try:
                model.kneighbors(rows)
            except KeyboardInterrupt:
                waits.append(time.perf_counter() - started - delay)
        print(
            f"Ctrl-C with 1,000,000 references, algorithm={algorithm!r}: "
            f"stopped within {max(waits):.2f} s"
        )


def dask_rate(rows):
    import dask.array as da
    from distributed import Client, LocalCluster

    references, queries, labels = (
        np.array(rows[:200_000]),
        np.array(rows[-60_000:]),
        np.arange(200_000) % 10,
    )
    model = ka.KNeighborsClassifier(n_jobs=2, progress=False)
    local, expected = timed(lambda: model.fit(references, labels).predict(queries))
    print(f"200,000 references and 60,000 queries on two threads: {local:.1f} s")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        warm_up = ka.KNeighborsClassifier(algorithm="tuned").fit(
            references[:20_000], labels[:20_000]
        )
        client.run(warm_up.predict, queries[:500])
        lazy, shards = (
            da.from_array(*given).persist()
            for given in ((queries, (2500, -1)), (references, (100_000, -1)))
        )
        client.compute([lazy.sum(), shards.sum()], sync=True)
        for name, X in (("Dask queries", references), ("sharded references too", shards)):
            seconds, predicted = timed(
                lambda X=X: ka.KNeighborsClassifier().fit(X, labels).predict(lazy).compute()
            )
            same = np.array_equal(predicted, expected)
            print(
                f"Two one-thread workers, {name}: {seconds:.1f} s, "
                f"{local / seconds:.0%} of that rate; same: {same}"
            )


def main():
    warnings.filterwarnings("ignore", "Sending large graph")
    with tempfile.TemporaryDirectory() as folder:
        path, rng = Path(folder) / "rows.npy", np.random.default_rng(0)
        rows = np.lib.format.open_memmap(path, "w+", np.uint8, (ROWS, WIDTH))
        for block in np.array_split(rows, 100):
            block[:] = rng.integers(0, 256, block.shape, np.uint8)
        rows.flush()
        rows = np.load(path, mmap_mode="r")
        for stage in (big_arrays, growth, interrupts, dask_rate):
            stage(rows)


if __name__ == "__main__":
    main()
