"""What only the machine code shows: tensor cores, spills, shared memory and fused sums."""

import itertools
import re
import subprocess

import numpy as np
import pytest

import knn_array as ka
from knn_array.core.metrics import resolve_metric
from knn_array.core.rows import Rows
from knn_array.engines import engine_of
from knn_array.screens.spaces import Space

SM_SHARED_BYTES = {80: 164 << 10, 90: 228 << 10}
BLOCK_SHARED_BYTES = {86: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}  # 8.0 has 163 KB
SEARCHES = [
    ("euclidean", "f4", 2100, 128),
    ("euclidean", "f8", 2100, 768),
    ("cosine", "f4", 300, 200),
    ("manhattan", "u1", 2100, 33),
    ("chebyshev", "i8", 300, 3),
    ("inner_product", "bool", 2100, 9),
]


@pytest.fixture
def launches(gpu, monkeypatch, rng):
    from knn_array.engines.cuda.runtime import CupyRuntime

    seen, launch = {}, CupyRuntime.launch
    monkeypatch.setattr(
        CupyRuntime, "launch", lambda self, it: launch(self, seen.setdefault(it.variant, it) and it)
    )
    for metric, dtype, count, width in SEARCHES:
        rows = gpu(rng.integers(0, 99, (count, width)).astype(dtype))
        ka.kneighbors(rows, rows[:3], 1, metric=metric, algorithm="tuned")
    return seen.values()


def dump(kernel, flag):
    import triton

    from knn_array.engines.cuda.launches import cubin_path

    tool = triton.knobs.nvidia.cuobjdump.path
    return subprocess.check_output([tool, flag, cubin_path(kernel)], text=True)


def ptx_major(kernel):
    return int(re.search(r"^.version (\d+)", kernel.asm["ptx"], re.MULTILINE)[1])


def compiled(launch, capability, driver=12):
    from knn_array.engines.cuda import launches

    return launches.compiled(launch, capability, driver).kernel


@pytest.mark.parametrize(("capability", "driver"), [(80, 12), (90, 12), (90, 13)])
def test_kernels_compile_to_the_right_instructions(launches, capability, driver):
    assert {it.program.__name__ for it in launches} > {"encode", "scan", "reopen", "walk", "exact"}
    for launch in launches:
        kernel = compiled(launch, capability, driver)
        ptx, usage, label = (
            kernel.asm["ptx"],
            dump(kernel, "-res-usage"),
            (kernel.name, launch.constants),
        )
        assert ptx_major(kernel) <= driver - 4, label  # CUDA 12 loads PTX 8, and 13 loads PTX 9.
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), (label, usage)
        if kernel.name == "scan" and launch.constants["KIND"] == 0:
            assert ("HGMMA" if capability == 90 else "HMMA") in dump(kernel, "-sass"), label
            registers = int(re.search(r"REG:(\d+)", usage)[1]) * 32 * launch.warps
            assert 2 * registers <= 65536, label  # two blocks fit one SM
            assert 2 * (kernel.metadata.shared + 1024) <= SM_SHARED_BYTES[capability], label
        if kernel.name == "exact":
            assert not re.search(r"\b(fma|mad)\.\S*f64|\.ftz|div\.(approx|full)", ptx), label


@pytest.mark.parametrize("width", [128, 768])
def test_every_shape_fits_the_smallest_shared_memory(gpu, monkeypatch, width):
    from knn_array.screens.tensor.screen import DeviceScreen
    from knn_array.screens.tensor.tables import Keys
    from knn_array.screens.tensor.tuning import SHAPES

    rows, scans = Rows(gpu.place, gpu(np.eye(9, width))), []
    space = Space(resolve_metric("euclidean", 2, None, width), rows)
    screens = [DeviceScreen(space, rows, None, shape, on_trial=True) for shape in SHAPES]
    monkeypatch.setattr(engine_of(gpu.place), "launch", scans.append)
    for screen in screens:
        screen.scanned(screen.encoder.empty(128), 1, Keys.of(None, screen.members, 0, 0, 0))
    for (shape, scan), capability in itertools.product(
        zip(SHAPES, scans, strict=True), BLOCK_SHARED_BYTES
    ):
        kernel = compiled(scan, capability)
        assert kernel.metadata.shared <= BLOCK_SHARED_BYTES[capability], (shape, capability)
        assert not shape.in_bytes or re.search(r"mma.*(s8|i8)", kernel.asm["ptx"]), (
            shape,
            capability,
        )


@pytest.mark.parametrize("drivers", [(12, 13), (13, 12)])
def test_each_driver_gets_its_own_code_in_either_order(launches, drivers):
    from triton.backends.nvidia.compiler import get_ptxas

    launch, newest = next(iter(launches)), int(get_ptxas(100).version.partition(".")[0])
    for driver in drivers:
        assert ptx_major(compiled(launch, 100, driver)) == min(driver, newest) - 4
