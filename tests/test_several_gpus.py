"""A model on several devices, as copies or as shards, gives the answers of a model on the host."""

import pickle

import numpy as np
import oracle
import pytest
from conftest import BACKENDS, NO_GPU, Backend

import knn_array as ka
from knn_array.devices.choosing import named_device
from knn_array.search.segment import Segment

RNG = np.random.default_rng(0)
X, Q = (RNG.integers(0, 6, (count, 10)).astype("f4") for count in (900, 21))
Y = RNG.integers(0, 4, len(X))
KEYS, QUERY_KEYS = np.arange(len(X)) // 300, np.arange(len(Q)) % 3


@pytest.fixture(params=[name for name in BACKENDS if name in ("strict", "cupy")])
def names(request):
    """Two devices of one library."""
    backend = Backend(request.param)
    if request.param == "strict":
        return [backend.device, type(backend.device)("device2")]
    if backend.place.xp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs a second GPU")
    return ["cuda:0", "cuda:1"]


@pytest.fixture(params=["a copy", "a shard"])
def layout(request, names, monkeypatch):
    """For shards, the first device has memory for 60% of X, and the second for 90%."""
    if request.param == "a shard":
        for name, share in zip(names, (0.6, 0.9), strict=True):
            free = int(share * len(X) * (8 * X.shape[1] + 64) / 0.6)
            monkeypatch.setattr(named_device(name), "free_bytes", lambda free=free: free)
    return request.param


def test_every_device_searches_its_share(names, layout, monkeypatch):
    work, search = {}, Segment.search

    def noting(segment, queries, params):
        work[segment.device] = segment.count, queries.shape[0]
        return search(segment, queries, params)

    monkeypatch.setattr(Segment, "search", noting)
    model = ka.NearestNeighbors(device=names, working_memory=64).fit(X)
    assert f"has {layout} of the rows" in model.explain(Q)
    oracle.assert_same(model.kneighbors(Q), oracle.kneighbors(X, Q, 5))
    shares = [(900, 11), (900, 10)] if layout == "a copy" else [(360, 21), (540, 21)]
    assert [work[named_device(name)] for name in names] == shares


def answers(**options):
    rows = X.copy()
    model = ka.KNeighborsClassifier(7, weights="distance", **options).fit(rows, Y)
    rows[:] = 0
    yield model.predict_proba(Q)
    yield from model.kneighbors(Q[:1])
    yield from model.kneighbors(Q, where=ka.same(KEYS, QUERY_KEYS))
    yield from model.kneighbors(Q, where=np.arange(len(X)) > 890)
    yield from model.partial_fit(Q, Y[: len(Q)]).remove([0, 400, 901]).kneighbors(Q)
    yield from pickle.loads(pickle.dumps(model)).kneighbors(Q)
    yield from model.remove(np.arange(1, 400)).kneighbors(Q)
    yield from model.remove(np.arange(401, 860)).kneighbors()
    radii = 4 + QUERY_KEYS
    yield from ka.NearestNeighbors(**options).fit(X).radius_neighbors(Q, radii).indices
    yield ka.knn_classify(X, Y, Q, 3, metric="cosine", **options)


@pytest.mark.parametrize("working_memory", [64, 0.2])
def test_the_answers_are_the_hosts(names, layout, working_memory):
    found = answers(device=names, working_memory=working_memory)
    for ours, theirs in zip(found, answers(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_results_go_to_the_queries_device(names, layout):
    first, second = map(named_device, names)
    model = ka.NearestNeighbors(device=names, working_memory=64).fit(first.put(X))
    found = model.kneighbors(second.put(Q))
    assert found.indices.device == second.handle
    np.testing.assert_array_equal(second.download(found.indices), oracle.kneighbors(X, Q, 5)[1])
    with pytest.raises(ValueError, match="NaN"):
        model.kneighbors(first.put(Q * np.nan))


def test_a_fitted_model_moves_onto_several_devices_and_back(names):
    model = ka.NearestNeighbors().fit(X)
    for device, is_spread in ((names, True), (names[1], False), (names, True), ("cpu", False)):
        assert ("Each of" in model.set_params(device=device).explain(Q)) == is_spread
        oracle.assert_same(model.kneighbors(Q), oracle.kneighbors(X, Q, 5))


def test_all_gpus_on_the_callers_own_streams(cuda):
    import cupy

    count = cupy.cuda.runtime.getDeviceCount()
    with cupy.cuda.Stream(non_blocking=True):
        model = ka.NearestNeighbors(device="cuda:all").fit(cupy.asarray(X).copy())
        found = cuda.found(model.kneighbors(cupy.asarray(Q).copy()))
    oracle.assert_same(found, oracle.kneighbors(X, Q, 5))
    assert len(pickle.loads(pickle.dumps(model))._fitted.index.devices) == count


def test_auto_takes_a_gpu_if_there_is_one(on):
    model = ka.NearestNeighbors(device="auto").fit(X)
    assert model._fitted.index.device.is_cuda == (not NO_GPU)
    oracle.assert_same(model.kneighbors(Q), oracle.kneighbors(X, Q, 5))


def test_a_model_stored_on_several_gpus_opens_anywhere():
    state = ka.NearestNeighbors().fit(X).__getstate__()
    for stored in ("cuda:all", "cuda:7,cuda:8", "xpu:0"):
        model = object.__new__(ka.NearestNeighbors)
        model.__setstate__(state | {"device": stored})
        oracle.assert_same(model.kneighbors(Q), oracle.kneighbors(X, Q, 5))


def test_an_empty_list_of_devices_is_refused():
    with pytest.raises(ValueError, match="only GPUs"):
        ka.kneighbors(X, Q, 1, device=[])
