"""The main job, on the tuned CUDA path."""

import numpy as np
import oracle
import pytest
from conftest import SIMULATED

import knn_array as ka
from benchmarks import datasets
from knn_array.search.cascade import Cascade


@pytest.mark.skipif(not datasets.DEBIAN_FASHION.exists(), reason="needs dataset-fashion-mnist")
@pytest.mark.parametrize("given", ["CuPy arrays", "device"])
def test_a_gpu_gives_the_cpus_bits(gpu, monkeypatch, given):
    train, labels, test, truth = datasets.fashion_mnist()
    train, test = train.astype("f4"), test[: 500 if SIMULATED else None].astype("f4")
    on_cpu = ka.KNeighborsClassifier().fit(train, labels)
    expected = on_cpu.predict(test), *on_cpu.kneighbors(test)
    oracle.assert_same((a[:3] for a in expected[1:]), oracle.kneighbors(train, test[:3], 5))
    assert np.mean(expected[0] == truth[: len(test)]) > 0.8

    monkeypatch.delattr(Cascade, "_search_directly")
    monkeypatch.delattr("knn_array.screens.portable.PortableScreen.scan")
    moved, read, device = (
        (np.asarray, np.asarray, "cuda") if given == "device" else (gpu, gpu.host, None)
    )
    model, queries = (
        ka.KNeighborsClassifier(device=device).fit(moved(train), moved(labels)),
        moved(test),
    )
    assert "GPU screen" in model.explain(queries).partition(":")[0]
    oracle.assert_same(map(read, (model.predict(queries), *model.kneighbors(queries))), expected)
