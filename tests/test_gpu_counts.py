"""The launches, waits, memory and tiles that the simulated device counts."""

import re
import subprocess
import sys

import pytest
from conftest import SIMULATED
from processes import PACKAGE

from benchmarks import gpu_counts

pytestmark = pytest.mark.skipif(not SIMULATED, reason="needs the simulator's counters")


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("k", "weights", "dtype"),
    [(1, "uniform", "f4"), (10, "distance", "f8"), (256, "softmax", "f4")],
)
def test_a_warm_predict(gpu, metric, k, weights, dtype):
    for queries, most in ((20, (40, 2)), (1, (20, 1))):
        launches, waits = gpu_counts.warm_predict(queries, k, metric, dtype, weights=weights)
        assert 0 < launches <= most[0]
        assert waits <= most[1]


@pytest.mark.parametrize("metric", gpu_counts.METRICS)
def test_other_metrics(gpu, metric):
    assert 0 < gpu_counts.warm_predict(20, metric=metric, **gpu_counts.METRICS[metric])[0] <= 80


@pytest.mark.parametrize(
    ("metric", "width"), [("euclidean", 32), ("manhattan", 32), ("euclidean", 3)]
)
def test_launches_for_one_batch(gpu, metric, width):
    assert 0 < gpu_counts.warm_predict(20, metric=metric, width=width)[0] <= 20


def test_a_first_call_compiles_few_kernels_and_says_so_once(gpu):
    code = (
        "import sys; sys.stderr.isatty = lambda: True\n"
        "from benchmarks.gpu_compiles import main; main()"
    )
    command = [sys.executable, "-c", code, "--int8"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent)
    assert done.stderr.count("is compiling") == 1, done.stderr
    assert 10 < int(re.search(r"(\d+) kernels", done.stdout)[1]) <= 32


def test_the_peak_of_fit_and_index(gpu):
    assert 1.5 < gpu_counts.peak_of_fit_and_index() <= 2.2


@pytest.mark.parametrize("width", [2, 3])
def test_few_features_do_not_mean_all_pairs(gpu, width):
    few, many = (gpu_counts.leaves_scanned(count, width) for count in (1500, 15_000))
    assert few < many <= 20 * few
