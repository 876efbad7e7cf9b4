"""python -m benchmarks.threads: how the CPU's speed grows from one thread to all of them."""

import argparse
import os
import timeit

import numpy as np

import knn_array as ka

# The job has so many references and features, and so many queries for each core.
SHAPE = 100_000, 128
QUERIES_PER_CORE = 2000
REPEATS = 3


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    cores = os.process_cpu_count()
    rng = np.random.default_rng(0)
    references = rng.standard_normal(SHAPE, np.float32)
    queries = rng.standard_normal((QUERIES_PER_CORE * cores, SHAPE[1]), np.float32)
    model = ka.NearestNeighbors(10, algorithm="tuned", progress=False).fit(references)
    model.kneighbors(queries)
    print(f"Gaussian {SHAPE[0]:,} x {SHAPE[1]}, {len(queries):,} queries")
    print("| Threads | Seconds | Pairs/s | Times as fast as one |")
    times = []
    for threads in sorted({min(1 << power, cores) for power in range(cores.bit_length() + 1)}):
        model.set_params(n_jobs=threads)
        seconds = min(timeit.repeat(lambda: model.kneighbors(queries), number=1, repeat=REPEATS))
        times.append(seconds)
        rate = len(references) * len(queries) / seconds
        print(f"| {threads} | {seconds:.3g} | {rate:.2e} | {times[0] / seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
