"""The CUDA kernels and their drivers, on a real or a simulated GPU."""

import sys
import types
from unittest import mock

import numpy as np
import oracle
import pytest
from conftest import NO_GPU, Backend
from routes import forced, named

import knn_array as ka
from knn_array import engines
from knn_array.devices import device as device_module
from knn_array.devices.context import Settings, call_context
from knn_array.devices.device import HOST, widen_by_bits
from knn_array.engines import engine_of
from knn_array.engines.cuda.engine import CudaEngine
from knn_array.engines.engine import KernelError
from knn_array.planning import planner
from knn_array.screens import costs
from knn_array.screens import gpu as gpu_options
from knn_array.search.cascade import Cascade
from knn_array.search.params import SearchParams

RNG = np.random.default_rng(0)
X, Q = RNG.integers(0, 5, (3000, 9)).astype("f4"), RNG.integers(0, 5, (150, 9)).astype("f4")
EXPECTED = oracle.kneighbors(X, Q, 5)


@pytest.mark.parametrize(
    ("count", "width", "k"),
    [(33_001, 9, 1), (4200, 130, 1), (2100, 128, 2), (257, 33, 2), (9000, 9, 300), (40_000, 2, 40)],
)
def test_ragged_edges(gpu, rng, count, width, k):
    references, queries = rng.standard_normal((count, width)), rng.standard_normal((129, width))
    model = ka.NearestNeighbors(k, algorithm="tuned").fit(gpu(references))
    assert ("GPU screen" if width > 3 else "GPU box screen") in model.explain(gpu(queries))
    oracle.assert_same(
        gpu.found(model.kneighbors(gpu(queries))), oracle.kneighbors(references, queries, k)
    )
    assert model._fitted.index.segments[0].cache.duplicates.retried_candidates < 4 * count


def test_host_queries_stream_through_the_device(away, monkeypatch, tmp_path):
    uploads, upload = [], away.place.upload
    monkeypatch.setattr(
        away.place, "upload", lambda rows: uploads.append(len(rows)) or upload(rows)
    )
    np.save(tmp_path / "queries.npy", Q.astype(">f2"))
    model = ka.NearestNeighbors(device=away.device, working_memory=1).fit(X)
    found = model.kneighbors(np.load(tmp_path / "queries.npy", mmap_mode="r"))
    assert type(found.indices) is np.ndarray
    oracle.assert_same(found, EXPECTED)
    assert sum(uploads) == len(Q) > max(uploads)


def test_references_larger_than_the_device_are_searched_in_blocks(away, monkeypatch):
    monkeypatch.setattr(away.place, "free_bytes", lambda: 2_000_000)
    references = np.vstack([X, X, X, X])
    with pytest.warns(UserWarning, match="in blocks.*narrower dtype") as warned:
        model, _ = (ka.NearestNeighbors(device=away.device).fit(references) for _ in range(2))
    assert len(warned) == 1
    assert "in blocks" in model.explain(Q)
    expected = oracle.kneighbors(references, Q[:9], 5), oracle.within(references, Q[:9], 2.5)[1]
    references[:] = 0
    oracle.assert_same(model.kneighbors(Q[:9]), expected[0])
    oracle.assert_same(model.radius_neighbors(Q[:9], 2.5).indices, expected[1])


# A spoiled kernel adds nonsense to this one of its arguments.
SPOILED = {"exact": 5, "scan": 5, "reopen": 11, "rank": 3, "read": 2, "walk": 9}


class Faulty:
    """The real runtime, with one kernel that crashes or writes nonsense."""

    def __init__(self, runtime, program, fault):
        self.runtime, self.program, self.fault = runtime, program, fault
        self.launched = set()

    def launch(self, launch):
        self.launched.add(launch.program.__name__)
        if launch.program.__name__ == self.program and self.fault == "crash":
            raise OSError("no kernel image")
        self.runtime.launch(launch)
        if launch.program.__name__ == self.program:
            spoiled = launch.values[SPOILED[self.program]]
            spoiled[: 1 if self.program == "scan" else None] += 9


def new_engine(place, monkeypatch, runtime=None):
    """Give the device an engine that has verified nothing and withdrawn nothing."""
    runtime = runtime or engine_of(place).runtime
    monkeypatch.setattr(place, "overrides", place.overrides)  # A new engine sets its own.
    monkeypatch.setitem(engines.ENGINES, place, engine := CudaEngine(place))
    engine.runtime = runtime
    return engine


@pytest.mark.parametrize("fault", ["crash", "nonsense"])
@pytest.mark.parametrize("program", SPOILED)
def test_a_faulty_kernel_is_withdrawn_alone_with_one_warning(gpu, monkeypatch, program, fault):
    runtime = Faulty(engine_of(gpu.place).runtime, program, fault)
    reason = "no kernel image" if fault == "crash" else "did not reproduce"
    references, queries = (rows[:, : 3 if program == "walk" else None] for rows in (X, Q))
    new_engine(gpu.place, monkeypatch, runtime)
    with pytest.warns(UserWarning, match=f"{reason}.*Upgrade Triton") as warned:
        first = ka.kneighbors(references, queries, 5, device=gpu.device)
    runtime.launched.clear()
    for found in (first, ka.kneighbors(references, queries, 5, device=gpu.device)):
        oracle.assert_same(found, oracle.kneighbors(references, queries, 5))
    assert len(warned) == 1
    assert runtime.launched & {program, "exact", "rank"} == {"exact", "rank"} - {program}

    new_engine(gpu.place, monkeypatch, runtime)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=reason):
            ka.kneighbors(references, queries, 5, device=gpu.device, algorithm="tuned")


@pytest.mark.parametrize("hidden", ["a later tile", "the filter", "the dtype"])
def test_the_self_test_finds_a_fault_that_only_some_jobs_meet(gpu, monkeypatch, hidden):
    class Subtle(Faulty):
        def launch(self, launch):
            name, values = launch.program.__name__, list(launch.arguments)
            if hidden == "the filter" and name == "reopen":
                launch = launch._replace(constants=launch.constants | {"FILTER": 0})
            self.runtime.launch(launch)
            if hidden == "the dtype" and name == "encode" and values[0].dtype == np.uint8:
                values[4].array[...] = 0
            if hidden == "a later tile" and name == "scan":
                tiles = values[5].array[2].view(np.int32)
                tiles[tiles % values[-1] > 4] = 0

    new_engine(gpu.place, monkeypatch, Subtle(engine_of(gpu.place).runtime, None, None))
    passes = np.arange(len(X)) % 9 > 0
    with pytest.warns(UserWarning, match="float16 screen, and it did not reproduce"):
        found = ka.kneighbors(X.astype("u1"), Q[:40], 5, device=gpu.device, where=passes)
    oracle.assert_same(found, oracle.passing(X, Q[:40], 5, np.tile(passes, (40, 1)), "euclidean"))


def test_int8_runs_on_when_float16_is_withdrawn(gpu, monkeypatch, rng):
    engine = new_engine(gpu.place, monkeypatch)
    if not engine.machine().has_tensor_cores:
        pytest.skip("int8 needs tensor cores")
    engine.withdrawn["the float16 screen"] = KernelError("it is broken")
    monkeypatch.setattr(gpu_options, "probe_byte_candidates", lambda profile, k: 1.0)
    rows = rng.standard_normal((3000, 64))
    rows[1500:] = 9 + rows[1500:] / 20
    with forced(named("GPU screen in int8")):
        found = ka.kneighbors(rows, rows[-60:] + 0.01, 5, device=gpu.device)
    oracle.assert_same(found, oracle.kneighbors(rows, rows[-60:] + 0.01, 5))


def test_one_query_is_screened_once_a_table_exists(gpu, monkeypatch):
    """The rates are those of references a thousand times as large."""
    rates = costs.COMPILED["cuda"]
    monkeypatch.setitem(costs.COMPILED, "cuda", rates._replace(pair=100))
    monkeypatch.setattr("knn_array.screens.options.SMALL_ON_DEVICE", 0)
    model = ka.NearestNeighbors().fit(gpu(X))
    assert model.explain(Q[:1]).startswith("direct distances")
    model.kneighbors(Q)
    assert model.explain(Q[:1]).startswith("GPU screen")
    oracle.assert_same(model.kneighbors(Q[:1]), oracle.kneighbors(X, Q[:1], 5))


def test_a_million_points_make_few_batches(gpu, rng):
    points = gpu(rng.random((5000, 3)))
    index = ka.NearestNeighbors().fit(points)._fitted.index
    params = SearchParams(10, Settings(working_memory=8192), total_queries=1_000_000)
    with call_context(gpu.place, settings=params.settings):
        assert index.prepare(lambda most: points[:most], params, 0).size >= 250_000


def test_large_results_come_back_in_pieces_through_pinned_memory(cuda, monkeypatch):
    monkeypatch.setattr(device_module, "FEWEST_PINNED_BYTES", 1000)
    monkeypatch.setattr(device_module, "MOST_PINNED_BYTES", 20_000)
    labels = np.arange(len(X)) % 99
    expected = ka.KNeighborsClassifier().fit(X, labels).predict_proba(Q)
    for working_memory in (None, 1):
        model = ka.KNeighborsClassifier(device=cuda.device, working_memory=working_memory)
        with mock.patch.object(cuda.place, "download_all", wraps=cuda.place.download_all) as pinned:
            np.testing.assert_array_equal(model.fit(X, labels).predict_proba(Q), expected)
        sizes = [call.args[0][0].nbytes for call in pinned.call_args_list]
        assert max(sizes) <= 20_000
        assert sum(sizes) >= expected.nbytes


def test_what_pytorch_has_only_cached_does_not_push_references_into_blocks(cuda, monkeypatch):
    """PyTorch's CUDA build needs hardware, so a stand-in holds the memory."""
    held = [cuda.place.free_bytes() - 100_000]
    torch = types.SimpleNamespace(cuda=types.SimpleNamespace(empty_cache=held.clear))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(vars(device_module), "torch", torch)
    free_bytes = cuda.place.free_bytes
    monkeypatch.setattr(cuda.place, "free_bytes", lambda: free_bytes() - sum(held))
    model = ka.NearestNeighbors(device=cuda.device, working_memory=8).fit(X)
    assert "in blocks" not in model.explain(Q)


def test_tuned_raises_where_there_are_no_kernels():
    with pytest.raises(RuntimeError, match="no kernels for array_api_strict"):
        ka.NearestNeighbors(algorithm="tuned").fit(Backend("strict")(X))


def test_asking_for_a_missing_gpu_says_what_to_do():
    with pytest.raises(
        RuntimeError,
        match=r"(pip install|nvidia-smi).*device=.cpu" if NO_GPU else "choose from cuda:0",
    ):
        ka.kneighbors(X, Q, 1, device="cuda:99")


def test_widening_by_bits_keeps_every_float32(rng):
    values = (
        np.concatenate([rng.integers(0, 0x7F800000, 999), [0, 1, 0x7FFFFF, 0x800000]])
        .astype("u4")
        .view("f4")
    )
    for signed in (values, -values):
        np.testing.assert_array_equal(widen_by_bits(np, signed), signed.astype("f8"))


def test_an_old_triton_gives_one_warning_with_the_remedy(gpu, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.2.0")
    monkeypatch.setattr(engines, "ENGINES", {HOST: engine_of(HOST)})
    with pytest.warns(UserWarning, match=r"3.2.0 is too old; pip install") as warned:
        answers = [ka.kneighbors(X, Q, 5, device="cuda") for _ in range(2)]
    assert len(warned) == 1
    oracle.assert_same(answers[1], EXPECTED)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("spoil", [np.nan, 0.0, 1e-200])
def test_a_batch_whose_assumptions_fail_runs_again(gpu, metric, spoil):
    queries = Q.astype("f8") + 1
    queries[77] = spoil
    model = ka.NearestNeighbors(metric=metric).fit(gpu(X - 1))
    if np.isnan(spoil):
        with pytest.raises(ValueError, match="NaN"):
            model.kneighbors(gpu(queries))
    else:
        expected = ka.kneighbors(X - 1, queries, 5, metric=metric)
        oracle.assert_same(gpu.found(model.kneighbors(gpu(queries))), expected)


@pytest.mark.parametrize("width", [64, 130])
def test_int8_is_chosen_where_a_sample_shows_a_tight_bound(gpu, monkeypatch, rng, width):
    has_tensor_cores = engine_of(gpu.place).machine().has_tensor_cores
    monkeypatch.setattr(planner, "WORTH_PROBING", 0)
    monkeypatch.setattr(gpu_options, "BYTE_RATES", gpu_options.TensorRates(0, 0, 0, 0, 0, 0))
    rows = rng.standard_normal((3009, width))
    two_tight_clusters = rows + 300 * rng.choice([-1, 1], (len(rows), 1))
    for values, in_bytes in ((rows, has_tensor_cores), (two_tight_clusters, False)):
        references, queries = values[:3000], values[3000:]
        model = ka.NearestNeighbors().fit(gpu(references))
        assert model.explain(gpu(queries)).startswith("GPU screen in int8") == in_bytes
        found = gpu.found(model.kneighbors(gpu(queries)))
        oracle.assert_same(found, oracle.kneighbors(references, queries, 5))


def test_queries_that_int8_cannot_settle_go_to_float16(gpu, monkeypatch, rng):
    if not engine_of(gpu.place).machine().has_tensor_cores:
        pytest.skip("int8 needs tensor cores")
    rows = rng.standard_normal((6000, 64))
    rows[3000:] = 9 + rows[3000:] / 20  # A step of int8 is about as large as this cluster.
    queries = np.vstack([rows[:20], rows[-60:]]) + 0.01
    monkeypatch.delattr(Cascade, "_search_directly")
    monkeypatch.setattr(gpu_options, "probe_byte_candidates", lambda profile, k: 1.0)
    with forced(named("GPU screen in int8")):
        model = ka.NearestNeighbors().fit(gpu(rows))
        found = gpu.found(model.kneighbors(gpu(queries)))
    oracle.assert_same(found, oracle.kneighbors(rows, queries, 5))
    assert (gpu_options.FLOAT16.key, None) in model._fitted.index.segments[0].cache.screens
