"""python -m benchmarks.gpu_compiles: what a first fit and predict compiles, with empty caches.

Triton, its assembler and NVRTC are the real ones, on a simulated GPU too.
"""

import argparse
import collections
import os
import re
import tempfile
from unittest import mock

import numpy as np


def cpu_seconds():
    """Return the CPU time of this process and of its finished children, such as the assembler."""
    return sum(os.times()[:4])


def first_call(width, metric, in_bytes, on_device):
    """Return the name and the CPU seconds of each compile, by compiler."""
    import cupy
    import triton
    from cupy.cuda import compiler

    import knn_array as ka
    from knn_array.screens import gpu

    from .gpu_kernels import PRECISIONS

    compiles = collections.defaultdict(list)

    def timing(owner, function, compiler_name, name_of):
        original = getattr(owner, function)

        def timed(*arguments, **options):
            started = cpu_seconds()
            result = original(*arguments, **options)
            compiles[compiler_name].append((name_of(arguments[0]), cpu_seconds() - started))
            return result

        return mock.patch.object(owner, function, timed)

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((count, width), np.float32) for count in (5000, 100)]
    arrays.append(rng.integers(0, 10, 5000))
    references, queries, labels = map(cupy.asarray, arrays) if on_device else arrays
    with (
        timing(triton, "compile", "Triton", lambda source: source.name),
        timing(compiler._NVRTCProgram, "compile", "NVRTC", _name_in_source),
        # This job is small enough to simulate, and takes the route of a long one.
        mock.patch.object(gpu, "BYTE_RATES", PRECISIONS["if possible" if in_bytes else "never"]),
        mock.patch("knn_array.planning.planner.WORTH_PROBING", 0),
    ):
        model = ka.KNeighborsClassifier(10, metric=metric, device="cuda")
        model.fit(references, labels).predict(queries)
    return compiles


def _name_in_source(program):
    return ["a probe", *re.findall(r"__global__\s+void\s+(\w+)", program.src)][-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--metric", default="euclidean")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--numpy", action="store_true", help="pass NumPy arrays, and not CuPy's")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TRITON_CACHE_DIR": folder, "CUPY_CACHE_DIR": folder}
        compiles = first_call(options.width, options.metric, options.int8, not options.numpy)
    for name, kernels in compiles.items():
        print(f"{name}:", ", ".join(f"{kernel} {seconds:.2f}" for kernel, seconds in kernels))
    times = [seconds for kernels in compiles.values() for _, seconds in kernels]
    print(f"{len(times)} kernels in {sum(times):.1f} CPU seconds")


if __name__ == "__main__":
    main()
