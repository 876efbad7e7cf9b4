"""Back ends. KNN_ARRAY_BACKENDS names those that must run: a missing one fails, not skips."""

import importlib.util
import os

import hypothesis
import numpy as np
import pytest

ASKED = os.environ.get("KNN_ARRAY_BACKENDS", "")
BACKENDS = ASKED.split(",") if ASKED else ["numpy", "strict", "interpreter", "cupy"]

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True,
    phases=[hypothesis.Phase.generate],  # examples come from seeds, which do not shrink
 database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)  # fmt: skip
hypothesis.settings.load_profile("quick")


def _why_no_gpu():
    from knn_array.comparison import available_devices

    return available_devices()[1]


NO_GPU = _why_no_gpu()
if NO_GPU:  # Triton reads this once, so a process either interprets kernels or runs them
    os.environ["TRITON_INTERPRET"] = "1"


class Backend:
    """Makes arrays on one device, and checks that results come back there."""

    def __init__(self, name, algorithm="auto"):
        from knn_array.core.devices import named_place

        self.name, self.algorithm = name, algorithm
        missing = None
        if name == "cupy":
            missing = NO_GPU
        elif name == "interpreter":
            missing = None if NO_GPU else "the kernels run on the GPU instead"
            missing = missing if importlib.util.find_spec("triton") else "Triton is not installed"
        if missing:
            (pytest.fail if name in ASKED.split(",") else pytest.skip)(missing)
        if name in ("strict", "interpreter"):
            import array_api_strict

            self.device = array_api_strict.Device("device1" if name == "strict" else "device2")
        else:
            self.device = "cpu" if name == "numpy" else "cuda"
        self.place = named_place(self.device)
        if name == "interpreter":
            import interpreter

            interpreter.install(self.place)

    def __call__(self, values):
        return self.place.put(np.asarray(values))

    def host(self, array, dtype=None):
        from knn_array.core.devices import HOST, place_of

        assert place_of(array) == self.place
        result = HOST.put(array)
        assert dtype is None or result.dtype == dtype
        return result

    def found(self, neighbours):
        return self.host(neighbours[0], np.float64), self.host(neighbours[1], np.int64)


ALGORITHMS = {
    "numpy": ["auto", "portable", "tuned"],
    "strict": ["auto", "portable"],
    "interpreter": ["tuned"],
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


@pytest.fixture(params=[name for name in BACKENDS if name in ("interpreter", "cupy")])
def gpu(request):
    """Each back end that runs the Triton kernels."""
    return Backend(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
