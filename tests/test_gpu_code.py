"""What only the machine code shows: tensor cores, spills, shared memory and fused sums."""

import re
import subprocess

import pytest

import knn_array as ka

# Shared memory that one block may have, on the smallest GPU of each generation.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
SEARCHES = [
    ("euclidean", "f4", 33_000, 128),
    ("euclidean", "f8", 2100, 768),
    ("cosine", "f4", 300, 200),
    ("manhattan", "u1", 2100, 33),
    ("chebyshev", "i8", 300, 7),
    ("inner_product", "bool", 2100, 5),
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

    tool = triton.knobs.nvidia.cuobjdump.path
    return subprocess.check_output(
        [tool, flag, kernel.metadata_group[f"{kernel.name}.cubin"]], text=True
    )


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_to_the_right_instructions(launches, capability):
    from knn_array.engines.cuda.launches import compiled

    pytest.importorskip("triton", "3.4")
    assert {it.program.__name__ for it in launches} == {
        "narrow",
        "group_minima",
        "rescore",
        "exact",
    }
    for launch in launches:
        kernel = compiled(launch, capability, driver=12).kernel
        ptx, sass, label = kernel.asm["ptx"], dump(kernel, "-sass"), (kernel.name, launch.constants)
        assert re.search(r"^.version 8\.", ptx, re.MULTILINE), label  # a CUDA 12 driver loads it
        assert re.search(r"STACK:0 .*LOCAL:0 ", dump(kernel, "-res-usage")), label
        assert kernel.metadata.shared <= SHARED_BYTES[capability], label
        if kernel.name == "group_minima" and launch.constants["KIND"] == 0:
            assert ("HGMMA" if capability == 90 else "HMMA") in sass, label
        if kernel.name == "exact":
            assert not re.search(r"\b(fma|mad)\.\S*f64|\.ftz|div\.(approx|full)", ptx), label
            assert launch.constants["SCALED"] or "DFMA" not in sass, label  # a division uses them
