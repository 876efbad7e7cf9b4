"""The compiler and the kernels' loader, in processes with unusual modules, settings and limits."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
import types
from unittest import mock

import numpy as np
import psutil
import pytest
from processes import PACKAGE, SEARCH, python, said

from knn_array import __main__ as command_line
from knn_array.devices.device import HOST
from knn_array.engines import engine_of
from knn_array.engines.engine import KernelError
from knn_array.engines.host import cache, compiler
from knn_array.engines.host.arguments import RECTANGLE, empty_results
from knn_array.engines.host.kernel import Kernel

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's own limits")
# search("auto") then wants its kernel, and the program prints each warning.
EAGER = """
import warnings
from knn_array.engines import engine, host
engine.WORTH_WAITING = host.engine.LOADER_SECONDS = 0
warnings.showwarning = lambda message, *_: print(message)
"""


@pytest.mark.parametrize("layout", ["checkout", "bundle"])
def test_the_compiler_imports_none_of_the_users_modules(tmp_path, layout):
    shutil.copytree(PACKAGE, tmp_path / "knn_array", ignore=shutil.ignore_patterns("__pycache__"))
    noting = f"open({str(tmp_path / 'imports')!r}, 'a').write(__name__ + ' ')\n"
    script = tmp_path / "coverage.py"
    script.write_text(noting + "assert __name__ == '__main__'" + SEARCH + "search()")
    if layout == "bundle":  # Packages were installed beside the script.
        (tmp_path / "package-1.dist-info").mkdir()
    else:
        (tmp_path / "yaml.py").write_text(noting)
    (tmp_path / "pdb.py").write_text(noting)
    path = os.pathsep.join([str(tmp_path), str(PACKAGE.parent)])
    assert said(script, tmp_path / "cache", PYTHONPATH=path) == ["True", "1"]
    assert (tmp_path / "imports").read_text() == "__main__ "


def test_the_users_settings_do_not_change_a_cached_kernel(tmp_path):
    settings = {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "1", "PYTHON_LAZY_IMPORTS": "all"}
    (tmp_path / ".numba_config.yaml").write_text("opt: 0")
    code = f"import os; os.chdir({str(tmp_path)!r})" + SEARCH + "search()\n"
    code += "print(len(ka.devices.device.HOST.overrides))"
    expected = ["True", "1", str(len(HOST.overrides))]
    assert said(code, tmp_path / "odd", **settings) == expected
    assert said(SEARCH + "search()", tmp_path / "plain") == expected[:2]
    odd, plain = (next(tmp_path.glob(f"{name}/*.kernel")) for name in ("odd", "plain"))
    assert odd.stat().st_size == pytest.approx(plain.stat().st_size, rel=0.05)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("importlib.metadata.version", lambda name: "0.99"),
        ("llvmlite.binding.get_process_triple", lambda: "x86_64-unknown-linux-musl"),
        ("importlib.machinery.EXTENSION_SUFFIXES", [".cpython-315t-x86_64-linux-gnu.so"]),
    ],
)
def test_the_key_covers_numba_the_system_and_python(monkeypatch, name, value):
    before = cache.digest()
    monkeypatch.setattr(name, value)
    assert cache.digest.__wrapped__() != before


def test_a_relative_cache_stays_where_it_was(tmp_path):
    (tmp_path / "later").mkdir()
    code = f"import os; os.chdir({str(tmp_path)!r})" + SEARCH + "os.chdir('later'); search()"
    assert said(code, "cache") == ["True", "1"]
    assert list(tmp_path.glob("cache/*.kernel"))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """A kernel that is built in this process, into an empty cache, and has no code."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    kernel = Kernel("tests.kernel", "", "")
    monkeypatch.setattr(kernel, "compiled", lambda: b"code")
    monkeypatch.setattr(kernel, "install", mock.Mock())
    monkeypatch.setattr(compiler, "kernel_at", lambda: kernel)
    return kernel


def build():
    compiler.main([[]], urgent=True, awaited=False)


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="users have no ids here")
def test_users_who_share_a_cache_never_write_to_each_others_files(kernel, tmp_path, monkeypatch):
    build()
    first_users = set(tmp_path.iterdir())
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    assert cache.read(kernel.name) == b"code"
    for path in first_users:  # Nobody, not even root, can now open or replace it as a file.
        path.unlink()
        path.mkdir()
    build()
    assert cache.read(kernel.name) == b"code"


@pytest.mark.parametrize("error", [MemoryError, OSError, RuntimeError])
def test_an_exception_in_a_self_test_is_not_remembered(kernel, error):
    failing = mock.patch.object(kernel, "passes_self_test", side_effect=error)
    with failing, pytest.raises(SystemExit, match=error.__name__):
        build()
    assert not kernel.load()
    build()
    assert cache.read(kernel.name) == b"code"


def test_a_wrong_answer_is_remembered_until_the_next_compile_command(kernel, monkeypatch):
    with mock.patch.object(kernel, "passes_self_test", return_value=False):
        build()
    with pytest.raises(KernelError, match=r"did not reproduce.*--compile"):
        kernel.load()
    monkeypatch.setattr(command_line, "every_kernel", lambda: (kernel,))
    monkeypatch.setattr(engine_of(HOST), "load", lambda kernels: build())
    assert command_line.main(["--compile"]) == 0
    assert cache.read(kernel.name) == b"code"


def test_a_numba_that_refuses_numpy_gives_the_cause_and_the_remedy(tmp_path):
    (tmp_path / "numba").mkdir()
    (tmp_path / "numba/__init__.py").write_text("raise ImportError('Got NumPy 2.6.')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + SEARCH + EAGER
    printed = " ".join(said(code + "search('auto'); search('auto')", tmp_path))
    assert printed.startswith("A CPU kernel is withdrawn")
    assert "Got NumPy 2.6" in printed
    assert printed.endswith('pip install numba "numpy<2.6". True 1 True 1')


@ON_LINUX
def test_a_process_that_may_not_execute_new_code(tmp_path):
    assert said(SEARCH + "search()", tmp_path) == ["True", "1"]
    deny = "import ctypes; ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) and print('unsupported')"
    printed = " ".join(said(deny + SEARCH + EAGER + "search('auto'); search('auto')", tmp_path))
    if printed.startswith("unsupported"):
        pytest.skip("this Linux cannot deny executable memory")
    assert printed.count("MemoryDenyWriteExecute") == 1
    assert printed.endswith("True 0 True 0")


@ON_LINUX
def test_the_loader_leaves_a_small_address_space_to_the_search(tmp_path):
    code = """
import psutil, resource
limit = psutil.Process().memory_info().vms + (260 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
search("auto")
print("llvmlite.binding" in sys.modules)
"""
    assert said(SEARCH + EAGER + code, tmp_path)[-5:] == ["ulimit", "-v", "True", "0", "False"]


@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_an_array_of_the_wrong_dtype_raises_in_a_process_without_numba(dtype):
    engine_of(HOST).load((RECTANGLE,))
    with pytest.raises(TypeError, match="int64"):
        RECTANGLE(empty_results(0, 1), np.empty((0, 1), dtype), np.empty((0, 0), "f4"))
    code = f"""
import sys, numpy as np
from knn_array.engines.host.arguments import RECTANGLE, empty_results
RECTANGLE.load()
try:
    RECTANGLE(empty_results(0, 1), np.empty((0, 1), {dtype!r}), np.empty((0, 0), "f4"))
except TypeError:
    print("numba" in sys.modules)
"""
    assert python(code).communicate()[0].split() == ["False"]


@pytest.mark.skipif(os.name == "nt", reason="there are no such signals here")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_no_awaited_compiler_outlives_its_program(tmp_path, ending):
    code = f"""
import os, signal, threading, time
from knn_array.devices.device import HOST
from knn_array.engines import engine_of
from knn_array.planning.planner import every_kernel
signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in range(4):
    threading.Thread(target=engine_of(HOST).load, args=[every_kernel()], daemon=True).start()
while not started:
    time.sleep(0.01)
time.sleep(0.2)
print(*(process.pid for process in started), flush=True)
os.kill(os.getpid(), signal.{ending})
"""
    (compiler_id,) = map(int, said(SEARCH + code, tmp_path))
    deadline = time.monotonic() + 20  # Compiling every kernel takes far longer.
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(compiler_id).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.parametrize("urgent", [False, True])
def test_on_windows_the_compiler_has_its_own_group_and_priority(monkeypatch, urgent):
    flags = {
        "CREATE_NEW_PROCESS_GROUP": 0x200,
        "CREATE_NO_WINDOW": 1 << 27,
        "IDLE_PRIORITY_CLASS": 0x40,
    }
    windows = mock.Mock(DEVNULL=subprocess.DEVNULL, **flags)
    monkeypatch.setattr(compiler, "subprocess", windows)
    monkeypatch.setattr(compiler, "sys", types.SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    compiler.Compile([RECTANGLE], urgent, awaited=False).log.close()
    assert windows.Popen.call_args.kwargs["creationflags"] & 0x240 == (0x200 if urgent else 0x240)
