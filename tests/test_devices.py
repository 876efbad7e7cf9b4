"""Every public call, with its arguments on every device, under streams and threads.

These run unchanged on real GPUs, where a race is lost sometimes, and on a simulated one, where
it always is.
"""

import contextlib
import functools
import itertools
import os
import pickle
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
import scipy.sparse
from conftest import SIMULATED
from ml_dtypes import bfloat16

import knn_array as ka
from knn_array.devices import choosing, origins

RNG = np.random.default_rng(0)
X, Q = (RNG.integers(0, 9, (count, 8)).astype("f4") for count in (280, 32))
Y, W = RNG.integers(0, 4, 280).astype("f8"), RNG.integers(1, 4, 280).astype("f8")
HOMES = ("cpu", "cuda:0", "cuda:1")


class Machine:
    """The GPUs, each with the stream that the caller uses on it."""

    def __init__(self, own_streams, *homes):
        self.cupy = cupy = pytest.importorskip("cupy")
        count = min(2, cupy.cuda.runtime.getDeviceCount())
        if "cuda:1" in homes and count < 2:
            pytest.skip("needs a second GPU")
        self.stack = contextlib.ExitStack()
        for number in range(count if own_streams else 0):
            with cupy.cuda.Device(number):
                stream = cupy.cuda.Stream(non_blocking=True)
                stream.use()
            self.stack.callback(self._restore, number)

    def _restore(self, number):
        with self.cupy.cuda.Device(number):
            self.cupy.cuda.get_current_stream().synchronize()
            self.cupy.cuda.Stream.null.use()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stack.close()

    def late(self, values, home, order="C"):
        """An array whose values are still on their way, on its device's current stream."""
        if home == "cpu":
            return np.array(values, order=order)
        with self.cupy.cuda.Device(int(home[-1])):
            if not SIMULATED:
                self.cupy.ones(1 << 25).cumsum()  # keeps the stream busy
            return self.cupy.asarray(values).copy(order)

    def read(self, result, home):
        """On a stream of its own, which sees only finished work."""
        if isinstance(result, tuple | list) or getattr(result, "dtype", None) == np.dtype("O"):
            return [self.read(part, home) for part in result]
        if scipy.sparse.issparse(result):
            return result.toarray().tolist()
        if isinstance(result, float | str):
            return result
        if home == "cpu":
            assert isinstance(result, np.ndarray | np.generic)
            return result.tolist()
        assert result.device.id == int(home[-1])
        with result.device, self.cupy.cuda.Stream(non_blocking=True):
            return result.get().tolist()


def searches(x, q, y, w, **options):
    """(name, result) for each call whose results follow the queries. x() gives new references."""
    device = options.get("device")
    yield "pairwise", ka.pairwise_distances(q(), x(), device=device)
    yield "kneighbors", ka.kneighbors(x(), q(), 3, **options)
    yield "classify", ka.knn_classify(x(), y(), q(), 3, weights="distance", **options)
    voter = ka.KNeighborsClassifier(3, class_weight="balanced", **options).fit(x(), y(), w())
    yield "predict", voter.predict(q())
    voter.partial_fit(x()[:9], y()[:9], classes=y(), sample_weight=w()[:9])
    yield "proba", voter.predict_proba(q())
    yield "score", voter.score(q(), y()[: len(Q)], w()[: len(Q)])
    yield "graph", voter.kneighbors_graph(q(), mode="distance")
    yield "stored", pickle.loads(pickle.dumps(voter)).kneighbors(q())
    assert voter.explain(q())
    mean = ka.RadiusNeighborsRegressor(9, **options).fit(x(), y(), w())
    yield "mean", mean.predict(q())
    yield "within", mean.radius_neighbors(q(), 6)
    yield "radius graph", mean.radius_neighbors_graph(q(), 6)


def other_calls(x, q, y, w, **options):
    for kind in (ka.KNeighborsClassifierCV, ka.KNeighborsRegressorCV):
        chosen = kind([1, 4], cv=2, **options).fit(x(), y(), sample_weight=w())
        yield "chosen", chosen.predict(q())
        yield "chosen score", chosen.score(q(), y()[: len(Q)])
    mean = ka.KNeighborsRegressor(3, metric="cosine", **options).fit(x(), y())
    yield "r2", mean.partial_fit(q(), y()[: len(Q)]).score(q(), y()[: len(Q)], w()[: len(Q)])
    for device in ("cuda:0", "cpu"):
        yield "moved", mean.set_params(device=device).predict(q())
    voter = ka.RadiusNeighborsClassifier(5, outlier_label="most_frequent", **options)
    yield "outliers", voter.fit(x(), y()).predict(q())
    yield "transform", ka.KNeighborsTransformer(**options).fit(x()).transform(q())
    yield "own graph", ka.kneighbors_graph(x()[:50], 2, **options)
    yield "own radius graph", ka.radius_neighbors_graph(x()[:50], 7, include_self=True, **options)
    given = ka.NearestNeighbors(2, metric="precomputed", **options).fit(x()[:8])
    yield "precomputed", given.kneighbors(q())
    scaled = {"metric": "seuclidean", "metric_params": {"V": w()[:8]}}
    yield "parameters", ka.kneighbors(x(), q(), 2, **scaled, **options)
    yield "top_k", ka.top_k(q(), 3)
    yield "vote", ka.vote(q(), x()[: len(Q)], weights="distance")
    yield "vote_proba", ka.vote_proba(q(), x()[: len(Q)], weights=lambda d: d + 1)


def answers(calls, machine, references, queries, labels, order="C", **options):
    homes = zip((X, Q, Y, W), (references, queries, labels, labels), strict=True)
    makers = (functools.partial(machine.late, array, home, order) for array, home in homes)
    return [(name, machine.read(found, queries)) for name, found in calls(*makers, **options)]


@functools.cache
def expected(calls):
    return answers(calls, Machine(False), "cpu", "cpu", "cpu")


def test_the_expected_answers_are_the_oracles(cuda):
    assert dict(expected(searches))["kneighbors"] == [
        a.tolist() for a in oracle.kneighbors(X, Q, 3)
    ]


@pytest.mark.parametrize("own_streams", [False, True], ids=["default stream", "own streams"])
@pytest.mark.parametrize("device", [None, *HOMES])
@pytest.mark.parametrize("homes", list(itertools.product(HOMES, repeat=3)), ids="-".join)
def test_every_placement(cuda, homes, device, own_streams):
    with Machine(own_streams, *homes, device) as machine:
        for calls in (searches, other_calls):
            assert answers(calls, machine, *homes, device=device) == expected(calls)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("homes", list(itertools.product(HOMES, repeat=2)), ids="-".join)
def test_several_batches(cuda, homes, order):
    with Machine(True, *homes) as machine:
        found = answers(searches, machine, *homes, homes[1], order, working_memory=0.15)
    assert found == expected(searches)


@pytest.mark.parametrize("home", HOMES[1:])
def test_threads_on_the_host_search_for_queries_on_a_gpu(cuda, rng, home):
    references, queries = rng.random((4000, 30)), rng.random((4000, 30))
    with Machine(True, home) as machine:
        found = ka.kneighbors(references, machine.late(queries, home), 3, working_memory=4)
        indices = machine.read(found.indices, home)
    assert indices[::20] == oracle.kneighbors(references, queries[::20], 3)[1].tolist()


@pytest.mark.parametrize("homes", list(itertools.product(HOMES, repeat=2)), ids="-".join)
def test_strided_arrays_move(cuda, homes):
    with Machine(True, *homes) as machine:
        references, queries = (machine.late(a, homes[0])[::-2, ::2] for a in (X, Q))
        found = ka.NearestNeighbors(3, device=homes[1]).fit(references).kneighbors(queries)
        right = oracle.kneighbors(X[::-2, ::2], Q[::-2, ::2], 3)
        oracle.assert_same(machine.read(found, homes[0]), right)


@pytest.mark.parametrize("home", HOMES)
def test_threads_share_a_new_model_across_streams_and_devices(cuda, home):
    with Machine(True, home) as machine:
        model = ka.KNeighborsClassifier(3, metric="cosine")
        model.fit(*(machine.late(array, home) for array in (X, Y, W)))
    right = ka.KNeighborsClassifier(3, metric="cosine").fit(X, Y, W).predict_proba(Q).tolist()
    count = machine.cupy.cuda.runtime.getDeviceCount()

    def ask(number):
        source = f"cuda:{number % min(2, count)}"
        with Machine(True) as own, own.cupy.cuda.Device(int(source[-1])):
            return own.read(model.predict_proba(own.late(Q, source)), source)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(8))) == [right] * 8


def test_threads_use_one_models_labels_on_two_devices(cuda):
    import dask.array as da

    machine = Machine(False, "cuda:1")
    model = ka.KNeighborsClassifier(3).fit(da.from_array(X, (150, 8)), Y)
    right = ka.knn_classify(X, Y, Q, 3).tolist()

    def ask(home):
        return machine.read(model.predict(machine.late(Q, home)), home)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, HOMES[1:] * 6)) == [right] * 12


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_pinned_input_may_be_overwritten_after_fit(cuda, method):
    import cupyx

    pinned = [cupyx.empty_like_pinned(array) for array in (X, Y, W)]
    for target, array in zip(pinned, (X, Y, W), strict=True):
        target[...] = array
    with Machine(True):
        model = getattr(ka.KNeighborsRegressor(3, device="cuda"), method)(*pinned)
        for target in pinned:
            target[...] = 1
        predicted = model.predict(Q)
    np.testing.assert_array_equal(predicted, ka.KNeighborsRegressor(3).fit(X, Y, W).predict(Q))


def test_bfloat16(cuda):
    references, queries = (a * 2.0**-130 for a in (X, Q))  # some are subnormal
    given = [Machine(False).cupy.asarray(a.astype(bfloat16)) for a in (references, queries)]
    oracle.assert_same(
        cuda.found(ka.kneighbors(*given, 3)), oracle.kneighbors(references, queries, 3)
    )


def run(code):
    environment = os.environ | {"SIMGPU_MEMORY_MB": "520"}  # filling a larger one takes time
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    return done.stdout, done.stderr


SMALL_DEVICE = """
import cupy, numpy as np, knn_array as ka
taken = cupy.empty(cupy.cuda.Device().mem_info[0] - ({megabytes} << 20), "u1")
X = np.random.default_rng(0).standard_normal((125_000, 128), np.float32)
model = ka.NearestNeighbors(3, device="cuda").fit(X)
print(all(map(np.array_equal, model.kneighbors(X[:9] + 1), ka.kneighbors(X, X[:9] + 1, 3))))
print("in blocks" in model.explain(X[:9]))
"""


@pytest.mark.alone
@pytest.mark.parametrize(("megabytes", "in_blocks"), [(512, False), (100, True)])
def test_64_megabytes_on_a_small_device(cuda, megabytes, in_blocks):
    output, errors = run(SMALL_DEVICE.format(megabytes=megabytes))
    assert output.split() == ["True", str(in_blocks)], errors


@pytest.mark.parametrize(("dtype", "gibibytes", "card"), [("f4", 4.8, 23), ("u1", 3.6, 79)])
def test_references_that_fit_stay_on_the_device(cuda, monkeypatch, dtype, gibibytes, card):
    references = np.random.default_rng(0).integers(0, 9, (2000, 128)).astype(dtype)
    monkeypatch.setattr(cuda.place, "free_bytes", lambda: int(references.nbytes * card / gibibytes))
    model = ka.NearestNeighbors(device="cuda").fit(references)
    assert "in blocks" not in model.explain(references[:9])


FAULT = """
import warnings, cupy, numpy as np, knn_array as ka
from {runtime} import CupyRuntime
warnings.simplefilter("error")
stray = cupy.RawKernel('extern "C" __global__ void stray(int *x) {{ *x = 1; }}', "stray")
CupyRuntime.launch = lambda self, launch: stray((1,), (1,), (np.uint64(64),))
for _ in range(2):
    try:
        ka.kneighbors(np.eye(99), np.eye(99), 1, device="cuda")
    except RuntimeError as error:
        print("Restart it" in str(error))
"""


def test_a_fault_says_that_the_process_must_restart(gpu):
    output, errors = run(FAULT.format(runtime="knn_array.engines.cuda.launches"))
    assert output.split() == ["True", "True"], errors


def test_a_missing_library_is_named(cuda, monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError

    def refuse(*_):
        raise DynamicLibNotFoundError('Failure finding "libcublas.so"')

    monkeypatch.setattr(type(cuda.place), "product", refuse)
    with pytest.raises(RuntimeError, match=r"libcublas.*pip install cupy-cuda1[23]x"):
        ka.kneighbors(X, Q, 1, device="cuda", algorithm="portable")


def test_a_tensor_is_exported_from_pytorchs_own_current_device(cuda, monkeypatch):
    """PyTorch's CUDA build needs hardware, so a stand-in keeps its rule for exports."""
    current = [0]

    class Tensor:
        layout = None

        def __init__(self, array):
            self.array = array
            self.device = types.SimpleNamespace(type="cuda", index=array.device.id)
            self.__dlpack_device__ = array.__dlpack_device__

        detach = resolve_conj = resolve_neg = lambda self: self

        def is_floating_point(self):
            return False

        def __dlpack__(self, **options):
            if current[-1] != self.array.device.id:
                raise BufferError("Can't export tensors on a different CUDA device index.")
            return self.array.__dlpack__(**options)

    @contextlib.contextmanager
    def device_of(tensor):
        current.append(tensor.array.device.id)
        yield
        current.pop()

    torch = types.SimpleNamespace(
        Tensor=Tensor,
        strided=None,
        version=types.SimpleNamespace(hip=None),
        from_dlpack=Tensor,
        cuda=types.SimpleNamespace(device_of=device_of),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    for module in (origins, choosing):
        monkeypatch.setitem(vars(module), "torch", torch)
    with Machine(False, "cuda:1") as machine:
        found = ka.kneighbors(*(Tensor(machine.late(a, "cuda:1")) for a in (X, Q)), 3)
        assert machine.read(found.indices.array, "cuda:1") == oracle.kneighbors(X, Q, 3)[1].tolist()
