"""Back ends. KNN_ARRAY_BACKENDS names those that must run: a missing one fails, not skips."""

import importlib.util
import os

import hypothesis
import numpy as np
import pytest

from knn_array.comparison import available_devices
from knn_array.devices.places import HOST, named_place, place_of

ASKED = os.environ.get("KNN_ARRAY_BACKENDS", "")
BACKENDS = ASKED.split(",") if ASKED else ["numpy", "strict", "cupy"]

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True,
    phases=[hypothesis.Phase.generate],  # examples come from seeds, which do not shrink
 database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)  # fmt: skip
hypothesis.settings.load_profile("quick")


NO_GPU = available_devices()[1]
SIMULATED = importlib.util.find_spec("simgpu") is not None


class Backend:
    """Makes arrays on one device, and checks that results come back there."""

    def __init__(self, name, algorithm="auto"):
        self.name, self.algorithm = name, algorithm
        if name == "cupy" and NO_GPU:
            (pytest.fail if name in ASKED.split(",") else pytest.skip)(NO_GPU)
        if name == "strict":
            import array_api_strict

            self.device = array_api_strict.Device("device1")
        else:
            self.device = "cpu" if name == "numpy" else "cuda"
        self.place = named_place(self.device)
        if name == "cupy" and algorithm == "tuned" and not self.has_kernels:
            pytest.skip("this GPU is too old for the kernels")

    @property
    def has_kernels(self):
        return int(self.place.device.compute_capability) >= 80

    def __call__(self, values):
        return self.place.put(np.asarray(values))

    def host(self, array, dtype=None):
        assert place_of(array) == self.place
        result = HOST.put(array)
        assert dtype is None or result.dtype == dtype
        return result

    def found(self, neighbours):
        return self.host(neighbours[0], np.float64), self.host(neighbours[1], np.int64)


ALGORITHMS = {
    "numpy": ["auto", "portable", "tuned"],
    "strict": ["auto", "portable"],
    "cupy": ["auto", "portable", "tuned"],
}


@pytest.fixture(params=BACKENDS)
def on(request):
    """Each back end."""
    return Backend(request.param)


@pytest.fixture(params=[(b, a) for b in BACKENDS for a in ALGORITHMS[b]], ids="-".join)
def way(request):
    """Each back end with each of its algorithms."""
    return Backend(*request.param)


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
