"""The cache of CPU kernels, the process that fills it, and the trial that each kernel passes."""

import itertools
import os
import shutil
import sys

import pytest
import routes
from processes import PACKAGE, SEARCH, python, said

import knn_array as ka
from knn_array.__main__ import main
from knn_array.core import folds
from knn_array.engines.host import cache
from knn_array.engines.host.cpu import family
from knn_array.engines.host.kernels.vectors import Value, Vectors
from knn_array.planning.planner import every_kernel


@pytest.mark.first
def test_the_compile_command_fills_the_cache(capsys):
    assert main(["--compile"]) == 0
    assert "They are ready" in capsys.readouterr().out
    assert all(cache.read(kernel.name) for kernel in every_kernel())


def test_processes_compile_at_once_and_the_next_loads_or_mends_the_file(tmp_path):
    for process in [python(SEARCH + "search()", NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]:
        assert process.communicate()[0].split()[0] == "True"
    assert said(SEARCH + "search()", tmp_path) == ["True", "0"]
    (stored,) = tmp_path.glob("*.kernel")
    stored.write_bytes(stored.read_bytes()[:999])
    assert said(SEARCH + "search()", tmp_path) == ["True", "1"]
    assert said(SEARCH + "search()", tmp_path) == ["True", "0"]


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert said(SEARCH + "search(); search()", tmp_path / "file" / "cache") == ["True", "1"] * 2


def test_importing_from_a_zip(tmp_path):
    archive = shutil.make_archive(str(tmp_path / "app"), "zip", PACKAGE.parent, "knn_array")
    code = (
        f"import sys; sys.path.insert(0, {archive!r})"
        + SEARCH
        + "search(); print('zip' in ka.__file__)"
    )
    assert said(code, tmp_path) == ["True", "1", "True"]


@pytest.mark.parametrize("delay", [0.003, 0.4])
def test_ctrl_c_during_the_first_search(tmp_path, delay):
    code = f"""
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, {delay})
    search()
except KeyboardInterrupt:
    search()
"""
    assert said(SEARCH + code, tmp_path)[0] == "True"


def test_ctrl_c_ends_the_compiler_that_a_call_waits_for(tmp_path):
    code = """
wait = Popen.wait
def interrupted(*_):
    Popen.wait = wait
    raise KeyboardInterrupt
Popen.wait = interrupted
try:
    search()
except KeyboardInterrupt:
    print(started[-1].wait() != 0)
"""
    assert said(SEARCH + code, tmp_path) == ["True"]
    assert not list(tmp_path.glob("*.kernel"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
@pytest.mark.parametrize("delay", [0.01, 0.4])
def test_a_fork_while_another_thread_compiles(tmp_path, delay):
    code = f"""
import os, threading, time
threading.Thread(target=search).start()
time.sleep({delay})
if not os.fork():
    search()
    os._exit(0)
os.wait()
"""
    assert said(SEARCH + code, tmp_path).count("True") == 2


@pytest.mark.skipif(family() == "standard", reason="this CPU has no byte kernel")
@pytest.mark.thorough
def test_a_tile_that_gives_wrong_totals_is_withdrawn_with_one_warning(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "knn_array", ignore=shutil.ignore_patterns("*.kernel"))
    tiles = tmp_path / "knn_array/screens/integer/tiles.py"
    tiles.write_text(
        tiles.read_text().replace("v.loop(first, stop) as", "v.loop(first, stop - 1) as")
    )
    code = f"""
import re, sys, warnings; sys.path.insert(0, {str(tmp_path)!r})
import numpy as np, knn_array as ka
from knn_array.engines import engine, host
engine.WORTH_WAITING = host.engine.LOADER_SECONDS = 0
X = np.random.default_rng(0).standard_normal((20_000, 64))
right = ka.kneighbors(X, X[:999] + 1, 5, metric="manhattan", algorithm="portable")
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    for _ in range(2):
        print(np.array_equal(right, ka.kneighbors(X, X[:999] + 1, 5, metric="manhattan")))
print(*(bool(re.match("A CPU kernel is.*did not reproduce", str(it.message))) for it in warned))
""".replace("X[:999]", "X[:200]")
    assert said(code, tmp_path / "cache") == ["True"] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the niceness of an ended process")
def test_a_background_compile_yields_until_much_is_lost_and_fills_the_cache(tmp_path):
    code = """
import os
from knn_array.core import folds
from knn_array.engines import engine_of
from knn_array.devices.device import HOST
engine = engine_of(HOST)
kernels = engine.exact_kernels([folds.fold_named("canberra")], "sparse")
for seconds in (0.01, 0.2, 0.2, 3, 3):
    engine.note_missing(kernels, seconds)
    print(len(engine.compiles))
idle = engine.compiles[0].process.pid
print(os.getsid(idle) == os.getsid(0), os.getpgid(idle) != os.getpgid(0))
os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)
print(os.getpriority(os.PRIO_PROCESS, idle))
engine.poll(wait=True)
"""
    printed = said(code, tmp_path)
    assert printed == ["0", "1", "1", "2", "2", "True", "True", "19"]
    assert said(SEARCH + "search()", tmp_path) == ["True", "0"]


def test_a_fold_fails_when_defined_if_no_kernel_could_run_it():
    with pytest.raises(TypeError, match="compilable=False"):
        folds.Fold("logs", lambda xp, a, b, w: (xp.log(a - b),))
    with pytest.raises(TypeError, match="compilable=False"):
        folds.Fold("cubes", lambda xp, a, b, w: ((a - b) ** 3,))
    assert folds.Fold("squares", lambda xp, a, b, w: (xp.square(a - b),)).compilable
    assert all(hasattr(Vectors, name) for name in folds.FUNCTIONS)
    assert all(f"__{name}__" in vars(Value) for name in folds.OPERATORS)


def test_compiling_ahead_covers_every_route_of_an_ordinary_job():
    needed = set()
    for metric, width, sparse in itertools.product(
        ("cosine", "manhattan", "chebyshev"), (2, 40), (False, True)
    ):
        case = routes.Case(0, 400, "low rank", metric, width, sparse)
        with routes.forced(
            lambda options: needed.update(*(it.kernels for it in options)) or options[0]
        ):
            ka.NearestNeighbors(case.k, metric=metric).fit(case.references).explain(case.queries)
    assert len(needed) > 15
    assert needed <= set(every_kernel())
