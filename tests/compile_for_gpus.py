"""Compiles every kind of launch that the drivers make, for sm_80 and sm_90, and inspects the code.

It runs in a process of its own, because Triton cannot compile where it interprets.
"""

import re
import subprocess
import sys
import tempfile

import array_api_strict
import numpy as np
import triton

from knn_array.core.devices import named_place
from knn_array.core.folds import fold_named
from knn_array.core.metrics import resolve_metric
from knn_array.core.rows import Rows
from knn_array.kernels.cuda import arithmetic, launches, screens, trust
from knn_array.kernels.protocol import Request
from knn_array.kernels.spaces import Space

# Shared memory that one block may have, on the smallest GPU of each generation.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}


class Recorder(dict):
    def launch(self, launch):
        self[launch.variant] = launch


def record():
    place, recorder = named_place(array_api_strict.Device("device2")), Recorder()
    trust.DEVICES[place] = trust.Kernels(recorder)
    first, *others = screens.GROUPINGS
    shapes = [
        (2, 128, first),
        (2, 768, first),
        (2, 5, others[1]),
        (2, 64, others[2]),
        (2, 200, others[3]),
        (1, 33, first),
        (np.inf, 7, others[2]),
    ]
    for p, width, grouping in shapes:
        rows = Rows(place, place.put(np.eye(40, width)))
        screen = screens.DeviceScreen(
            Space(resolve_metric("p", p, None, width), rows), rows, None, grouping
        )
        one = place.arange(0, 1)
        chunk = next(screen.scan(rows, Request(1, None, 9, 1 << 24), 0)[1])
        for buffer in list(recorder.values())[-1].arguments[3:5]:
            buffer.array[...] = 0.0
        chunk.open(one, one, place.full(1, 1.0, place.xp.float32))
    for fold, dtype, scaled, tile in (
        ("euclidean", "float32", False, arithmetic.PAIR_TILE),
        ("euclidean", "float64", False, arithmetic.DENSE_TILE),
        ("half_squares", "float32", True, arithmetic.PAIR_TILE),
        ("weighted_manhattan", "uint8", False, arithmetic.DENSE_TILE),
        ("chebyshev", "int64", False, arithmetic.PAIR_TILE),
        ("inner_product", "bool", False, arithmetic.ROW_TILE),
    ):
        with np.errstate(all="ignore"):
            arithmetic.DeviceArithmetic(place, fold_named(fold), np.ones(7))._matches(
                dtype, scaled, tile
            )
    return recorder.values()


def inspect(launch, capability):
    kernel, name = (
        launches.compiled(launch, capability),
        launch.program.__name__,
    )  # checks the signature
    ptx, label = kernel.asm["ptx"], (name, launch.constants, capability)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage, sass = (
            subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True
            )
            for flag in ("-res-usage", "-sass")
        )
    assert re.search(r"STACK:0 .*LOCAL:0 ", usage), (label, usage)
    assert kernel.metadata.shared <= SHARED_BYTES[capability], label
    assert not re.search(r"\batom\.", ptx), label
    if name == "group_minima" and launch.constants["KIND"] == 0:
        assert ("HGMMA" if capability == 90 else "HMMA") in sass, label
    if name == "exact":
        assert not re.search(r"\b(fma|mad)\.\S*f64|\.ftz|div\.(approx|full)", ptx), label
        assert launch.constants["SCALED"] or "DFMA" not in sass, (
            label
        )  # a division is built of them
    print(*label, re.search(r"REG:\d+", usage)[0], kernel.metadata.shared)


if __name__ == "__main__":
    for recorded in record():
        inspect(recorded, int(sys.argv[1]))
