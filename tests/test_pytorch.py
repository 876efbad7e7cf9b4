"""Tensors on a device that CuPy cannot serve. CPU tensors are sent down that same path."""

import pickle
import types

import numpy as np
import oracle
import pytest
from conftest import Backend

import knn_array as ka
from knn_array.devices import choosing
from knn_array.devices.device import HOST

torch = pytest.importorskip("torch")

RNG = np.random.default_rng(0)
X, Q = RNG.standard_normal((3000, 40)), RNG.standard_normal((60, 40))


@pytest.fixture
def on():
    return Backend("torch")


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float8_e4m3fn", "uint8", "uint16", "bool"]
)
def test_dtypes_that_numpy_lacks_or_pytorch_barely_has(on, dtype):
    given = [torch.asarray(abs(4 * it)).to(getattr(torch, dtype)) for it in (X, Q)]
    expected = oracle.kneighbors(*(it.double().numpy() for it in given), 5)
    model = ka.NearestNeighbors().fit(given[0])
    assert model._fitted.index.device is on.place
    oracle.assert_same(on.found(model.kneighbors(given[1])), expected)
    oracle.assert_same(on.found(pickle.loads(pickle.dumps(model)).kneighbors(given[1])), expected)


def test_a_tensor_that_needs_gradients_is_searched_without_them(on):
    found = ka.kneighbors(torch.asarray(X, requires_grad=True), on(Q), 5)
    assert not found.distances.requires_grad
    oracle.assert_same(on.found(found), oracle.kneighbors(X, Q, 5))


def test_a_tensor_without_values_is_refused():
    with pytest.raises(TypeError, match="meta device has no values"):
        ka.kneighbors(torch.empty((5, 2), device="meta"), Q, 1)


def test_settings_that_coarsen_products_change_no_answer(on, request):
    """All the references are nearly equally far, so a coarse product would pick wrong ones."""
    rows = X / np.linalg.norm(X, axis=1, keepdims=True) * (1 + 1e-3 * RNG.random((len(X), 1)))
    expected = oracle.kneighbors(rows, Q * 1e-4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        oracle.assert_same(on.found(ka.kneighbors(on(rows), on(Q * 1e-4), 5)), expected)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    oracle.assert_same(on.found(ka.kneighbors(on(rows), on(Q * 1e-4), 5)), expected)


def test_no_division_is_left_to_a_reciprocal(on):
    """On a GPU, PyTorch divides by a Python number as this mode does."""

    class ByReciprocal(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "div" in function.__name__ and isinstance(args[1], float):
                return args[0] * (1 / args[1])
            return function(*args, **kwargs or {})

    with ByReciprocal():
        assert (on([5.0]) / 49.0).item() != 5 / 49
        found = ka.pairwise_distances(on(np.tri(49)), metric="hamming")
    np.testing.assert_array_equal(on.host(found), abs(np.arange(49) - np.c_[:49]) / 49)


def test_tensors_on_a_device_without_float64_give_cpu_tensors(on, monkeypatch):
    monkeypatch.setattr(choosing, "has_exact_float64", lambda handle: False)
    model = ka.NearestNeighbors().fit(torch.asarray(X))
    assert model._fitted.index.device is HOST
    found = model.kneighbors(torch.asarray(Q))
    oracle.assert_same([it.numpy() for it in found], oracle.kneighbors(X, Q, 5))


def test_cuda_without_cupy_warns_once_and_uses_pytorch(on, monkeypatch):
    monkeypatch.setattr(choosing, "why_no_cupy", lambda: "install CuPy")
    monkeypatch.setattr(choosing, "has_exact_float64", lambda handle: True)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: torch.zeros(0))
    handle = types.SimpleNamespace(type="cuda", index=0)
    with pytest.warns(UserWarning, match="much slower: install CuPy") as warned:
        assert [choosing.device_for_tensors(handle) for _ in range(2)] == [on.place] * 2
    assert len(warned) == 1
