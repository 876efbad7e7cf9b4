"""What only the machine code shows: tensor cores, spills, shared memory and fused sums."""

import re
import subprocess
from unittest import mock

import numpy as np
import pytest

import knn_array as ka
from knn_array.core.metrics import resolve_metric
from knn_array.core.rows import Rows
from knn_array.engines import engine_of
from knn_array.screens.spaces import Space

BLOCK_SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
OLDEST_SHARED_BYTES = 64 << 10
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
    from knn_array.engines.cuda.launches import CupyRuntime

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
def test_kernels_compile_to_the_right_instructions(gpu, launches, capability, driver):
    assert {it.program.__name__ for it in launches} > {"encode", "scan", "reopen", "walk", "exact"}
    for launch in launches:
        if launch.program.__name__ == "scan" and capability != engine_of(gpu.place).capability:
            continue  # Another GPU gets another shape, which a later test compiles.
        kernel = compiled(launch, capability, driver)
        ptx, usage, label = (
            kernel.asm["ptx"],
            dump(kernel, "-res-usage"),
            (kernel.name, launch.constants),
        )
        assert ptx_major(kernel) <= driver - 4, label  # CUDA 12 loads PTX 8, and 13 loads PTX 9.
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), (label, usage)
        if kernel.name == "exact":
            assert not re.search(r"\b(fma|mad)\.\S*f64|\.ftz|div\.(approx|full)", ptx), label


def scan_for(gpu, capability, in_bytes, width, filtered=False):
    """Return the launch that a GPU of that capability would make."""
    from knn_array.screens.gpu.tables import Keys, kind_of
    from knn_array.screens.gpu.tensor import TensorScreen, shape_for

    rows = Rows(gpu.place, gpu(np.eye(9, width)))
    space = Space(resolve_metric("euclidean", 2, None, width), rows)
    shape = shape_for(
        kind_of(2, in_bytes),
        width,
        capability,
        BLOCK_SHARED_BYTES.get(capability, OLDEST_SHARED_BYTES),
    )
    keys = gpu(np.zeros(1, np.int32))
    with mock.patch.object(engine_of(gpu.place), "launch") as launch:
        screen = TensorScreen(space, rows, None, in_bytes, shape, tested_groups=8)
        screen.scanned(screen.encoder.empty(shape.queries, 1), 1, Keys(keys, keys, int(filtered)))
    return launch.call_args.args[1]


@pytest.mark.parametrize("capability", BLOCK_SHARED_BYTES)
@pytest.mark.parametrize("width", [128, 768])
@pytest.mark.parametrize("in_bytes", [False, True])
def test_every_shape_fits_its_gpu_and_uses_tensor_cores(gpu, in_bytes, width, capability):
    kernel = compiled(scan_for(gpu, capability, in_bytes, width), capability)
    assert kernel.metadata.shared <= BLOCK_SHARED_BYTES[capability]
    assert re.search(r"mma.*(s8|i8)" if in_bytes else r"mma.*f16", kernel.asm["ptx"])
    assert ("wgmma" in kernel.asm["ptx"]) == (capability == 90)
    assert "STACK:0 " in dump(kernel, "-res-usage")


@pytest.mark.parametrize(("width", "filtered"), [(9, False), (768, True)])
def test_without_tensor_cores_the_scan_spills_nothing(gpu, width, filtered):
    kernel = compiled(scan_for(gpu, 75, False, width, filtered), 75)
    assert kernel.metadata.shared <= OLDEST_SHARED_BYTES
    assert "STACK:0 " in dump(kernel, "-res-usage")
    assert "mma" not in kernel.asm["ptx"]


def test_the_int8_scan_takes_few_instructions_for_each_pair(gpu):
    launch = scan_for(gpu, 90, True, 128)
    kernel = compiled(launch, 90)
    code = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", dump(kernel, "-sass"))
    jumps = ((address, re.search(r"BRA.*0x(\w+)", text)) for address, text in code)
    loop_bytes = max(int(address, 16) - int(jump[1], 16) for address, jump in jumps if jump)
    pairs = launch.constants["HIGH"] * launch.constants["PARTS"] * launch.constants["WIDE"]
    assert 0.5 < loop_bytes / 16 * 32 * launch.warps / pairs <= 2.5


@pytest.mark.parametrize("drivers", [(12, 13), (13, 12)])
def test_each_driver_gets_its_own_code_in_either_order(launches, drivers):
    from triton.backends.nvidia.compiler import get_ptxas

    launch, newest = next(iter(launches)), int(get_ptxas(100).version.partition(".")[0])
    for driver in drivers:
        assert ptx_major(compiled(launch, 100, driver)) == min(driver, newest) - 4
