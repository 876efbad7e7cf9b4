"""Back ends. KNN_ARRAY_BACKENDS names those that must run: a missing one then fails."""

import importlib.util
import os
import re
import sys

import hypothesis
import numpy as np
import pytest
from routes import EVERY_NAME

from knn_array.comparison import available_devices
from knn_array.devices import choosing
from knn_array.devices.choosing import named_device
from knn_array.devices.context import warn_once
from knn_array.devices.device import HOST, device_of
from knn_array.engines import engine_of

ASKED = os.environ.get("KNN_ARRAY_BACKENDS", "")
BACKENDS = ASKED.split(",") if ASKED else ["numpy", "strict", "torch", "cupy"]

hypothesis.settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    phases=[hypothesis.Phase.generate],  # Examples come from seeds, which do not shrink.
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


NO_GPU = available_devices()[1]
NO_TORCH = importlib.util.find_spec("torch") is None
SIMULATED = importlib.util.find_spec("simgpu") is not None

# These files need few kernels, so one worker runs them while another compiles.
EARLY_FILES = [
    "arrow",
    "compiler_isolation",
    "cross_validation",
    "dask",
    "outliers_and_imputation",
    "hard_cases",
    "docstrings",
    "metadata_routing",
    "scikit_learn_usage",
    "overrides",
    "padding",
    "plotting",
    "removing",
    "lossy_input",
    "storage",
]


def pytest_configure():
    """xdist's workers inherit these. Threads that spin would take the other workers' cores."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_modifyitems(config, items):
    """Leave out the tests whose back end is absent, and put those that wait for kernels last."""

    def is_left_out(item):
        """A fixture with none of its back ends among those asked for has the id NOTSET."""
        ids = getattr(getattr(item, "callspec", None), "id", "").split("-")
        if ASKED:
            return "NOTSET" in ids
        return (bool(NO_GPU) and "cupy" in ids) or (NO_TORCH and "torch" in ids)

    def turn(item):
        if item.get_closest_marker("first"):
            return 0
        is_early = item.path.stem.removeprefix("test_") in EARLY_FILES
        return 1 if is_early and not re.search("tuned|warm", item.name) else 2

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]
    items.sort(key=turn)


def pytest_terminal_summary(terminalreporter):
    if NO_GPU and not ASKED:
        terminalreporter.write_line(
            "There is no GPU that CuPy can use, so its tests were left out."
        )
    if NO_TORCH and not ASKED:
        terminalreporter.write_line("PyTorch is not installed, so its tests were left out.")


class Backend:
    """Makes arrays on one device, and checks that results come back there."""

    def __init__(self, name, algorithm="auto"):
        self.name, self.algorithm = name, algorithm
        if name == "cupy" and NO_GPU:
            (pytest.fail if name in ASKED.split(",") else pytest.skip)(NO_GPU)
        if name == "strict":
            import array_api_strict

            self.device = array_api_strict.Device("device1")
        elif name == "torch":
            import array_api_compat.torch
            import torch

            # CPU tensors then take the path of those on a GPU that CuPy cannot serve.
            choosing.VIEWED_BY_NUMPY = ()
            # A GPU rounds square roots correctly. The CPU's build, which uses MKL, does not.
            array_api_compat.torch.sqrt = lambda x: torch.asarray(np.sqrt(x.numpy()))
            self.device = torch.device("cpu")
        else:
            self.device = "cpu" if name == "numpy" else "cuda"
        self.place = named_device(self.device)
        assert self.place.is_host == (name == "numpy")
        if name == "cupy" and algorithm == "tuned" and not self.has_kernels:
            pytest.skip("this GPU is too old for the kernels")

    @property
    def has_kernels(self):
        return int(self.place.handle.compute_capability) >= 75

    def __call__(self, values):
        return self.place.put(np.asarray(values))

    def host(self, array, dtype=None):
        assert device_of(array) == self.place
        result = HOST.put(array)
        assert dtype is None or result.dtype == dtype
        return result

    def found(self, neighbours):
        return self.host(neighbours[0], np.float64), self.host(neighbours[1], np.int64)


ALGORITHMS = {
    "numpy": ["auto", "warm", "portable", "bare", "tuned"],
    "strict": ["auto", "portable"],
    "torch": ["auto", "portable"],
    "cupy": ["auto", "bare", "tuned"],
}


def _backend(request, name, algorithm="auto"):
    """With "bare", no primitive is overridden."""
    backend = Backend(name, algorithm if algorithm in ("portable", "tuned") else "auto")
    if algorithm == "warm":
        request.getfixturevalue("warm")
    if algorithm == "bare":
        engine_of(backend.place)  # which registers them
        request.getfixturevalue("monkeypatch").setattr(backend.place, "overrides", {})
        backend.algorithm = "portable"
    return backend


@pytest.fixture(
    params=[
        *((b, "auto") for b in BACKENDS),
        *((b, "bare") for b in BACKENDS if b in ("numpy", "cupy")),
    ],
    ids="-".join,
)
def on(request):
    """Each back end."""
    return _backend(request, *request.param)


@pytest.fixture(params=[(b, a) for b in BACKENDS for a in ALGORITHMS[b]], ids="-".join)
def way(request):
    """Each back end with each of its algorithms. "warm" is "auto" with every kernel at hand."""
    return _backend(request, *request.param)


@pytest.fixture(autouse=True)
def _cold(monkeypatch):
    """No route depends on earlier tests, or on the cache: only "tuned" gets CPU kernels."""
    engine = engine_of(HOST)
    _offer_kernels(monkeypatch, frozenset())
    monkeypatch.setattr("knn_array.engines.engine.WORTH_WAITING", sys.float_info.max / 1000)
    monkeypatch.setattr(engine, "look_in_cache", lambda saving: None)
    monkeypatch.setattr(engine, "note_missing", lambda kernels, saving: None)
    monkeypatch.setattr(engine, "withdrawn", {})


@pytest.fixture(autouse=True)
def _devices_as_usual(monkeypatch):
    """No test inherits a warning already given, or the setting that the torch back end changes."""
    warn_once.cache_clear()
    monkeypatch.setattr(choosing, "VIEWED_BY_NUMPY", choosing.VIEWED_BY_NUMPY)


def _offer_kernels(monkeypatch, names):
    engine = engine_of(HOST)
    monkeypatch.setattr(
        engine, "machine", lambda: type(engine).machine(engine)._replace(available=names)
    )


@pytest.fixture
def warm(monkeypatch, _cold):
    """Every kernel counts as cached, and is compiled when a plan takes it."""
    _offer_kernels(monkeypatch, EVERY_NAME)


@pytest.fixture(params=[name for name in BACKENDS if name != "numpy"])
def away(request):
    """Each back end that is not the host."""
    return Backend(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name == "cupy"])
def cuda(request):
    """Any GPU."""
    return Backend(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name == "cupy"])
def gpu(request):
    """A GPU that runs the Triton kernels."""
    return Backend(request.param, "tuned")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
