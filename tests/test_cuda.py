"""The CUDA kernels and their drivers, on a real or a simulated GPU."""

import numpy as np
import oracle
import pytest
from conftest import NO_GPU, Backend
from routes import forced, named

import knn_array as ka
from knn_array import engines
from knn_array.devices.device import HOST, widen_by_bits
from knn_array.engines import engine_of
from knn_array.engines.cuda.engine import CudaEngine
from knn_array.planning import planner
from knn_array.screens import gpu as gpu_options
from knn_array.search.cascade import Cascade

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
    assert model._fitted.index.segments[0].cache.retried_candidates < 4 * count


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
    model = ka.NearestNeighbors(device=away.device).fit(references)
    assert "in blocks" in model.explain(Q)
    expected = oracle.kneighbors(references, Q[:9], 5), oracle.within(references, Q[:9], 2.5)[1]
    references[:] = 0
    oracle.assert_same(model.kneighbors(Q[:9]), expected[0])
    oracle.assert_same(model.radius_neighbors(Q[:9], 2.5).indices, expected[1])


SPOILED = {"exact": 5, "scan": 5, "reopen": 11, "rank": 3}  # an argument of each


class Faulty:
    """The real runtime, with one kernel that crashes or writes nonsense."""

    def __init__(self, runtime, program, fault):
        self.runtime, self.program, self.fault = runtime, program, fault

    def launch(self, launch):
        if launch.program.__name__ == self.program and self.fault == "crash":
            raise OSError("no kernel image")
        self.runtime.launch(launch)
        if launch.program.__name__ == self.program:
            spoiled = launch.values[SPOILED[self.program]]
            spoiled[: 1 if self.program == "scan" else None] += 9


@pytest.mark.parametrize("fault", ["crash", "nonsense"])
@pytest.mark.parametrize("program", SPOILED)
def test_a_faulty_kernel_gives_one_warning_and_the_right_answer(gpu, monkeypatch, program, fault):
    def install():
        monkeypatch.setattr(
            gpu.place, "overrides", gpu.place.overrides
        )  # A new engine sets its own.
        monkeypatch.setitem(engines.ENGINES, gpu.place, engine := CudaEngine(gpu.place))
        engine.runtime = runtime

    runtime = Faulty(engine_of(gpu.place).runtime, program, fault)
    reason = "no kernel image" if fault == "crash" else "did not reproduce"
    install()
    with pytest.warns(UserWarning, match=reason) as warned:
        answers = [ka.kneighbors(X, Q, 5, device=gpu.device) for _ in range(2)]
    assert len(warned) == 1
    for found in answers:
        oracle.assert_same(found, EXPECTED)
    install()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=reason):
            ka.kneighbors(X, Q, 5, device=gpu.device, algorithm="tuned")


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
    monkeypatch.setattr(planner, "WORTH_PROBING", 0)
    monkeypatch.setattr(gpu_options, "BYTE_RATES", gpu_options.TensorRates(0, 0, 0, 0, 0, 0))
    rows = rng.standard_normal((3009, width))
    two_tight_clusters = rows + 300 * rng.choice([-1, 1], (len(rows), 1))
    for values, in_bytes in ((rows, True), (two_tight_clusters, False)):
        references, queries = values[:3000], values[3000:]
        model = ka.NearestNeighbors().fit(gpu(references))
        assert model.explain(gpu(queries)).startswith("GPU screen in int8") == in_bytes
        found = gpu.found(model.kneighbors(gpu(queries)))
        oracle.assert_same(found, oracle.kneighbors(references, queries, 5))


def test_queries_that_int8_cannot_settle_go_to_float16(gpu, monkeypatch, rng):
    rows = rng.standard_normal((6000, 64))
    rows[3000:] = 9 + rows[3000:] / 9  # A step of int8 is about as large as this cluster.
    queries = np.vstack([rows[:20], rows[-60:]]) + 0.01
    monkeypatch.delattr(Cascade, "_search_directly")
    with forced(named("GPU screen in int8")):
        model = ka.NearestNeighbors().fit(gpu(rows))
        found = gpu.found(model.kneighbors(gpu(queries)))
    oracle.assert_same(found, oracle.kneighbors(rows, queries, 5))
    assert (gpu_options.FLOAT16.key, None) in model._fitted.index.segments[0].cache.screens
