"""A handful of queries, on narrow and on very wide rows."""

import numpy as np
import oracle
import pytest
from routes import forced, named

import knn_array as ka
from knn_array.core.measure import Measure


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int16"])
@pytest.mark.parametrize("width", [16, 17, 47, 2049, 4100])
def test_every_tail_of_rows_features_and_queries(rng, dtype, width):
    rows = (100 * rng.random((210, width))).astype(dtype)
    for count, asked in ((1, 1), (6, 2), (203, 7)):
        references, queries, k = rows[:count], rows[-asked:], min(count, 3)
        with forced(named("direct")):
            found = ka.kneighbors(references, queries, k)
        oracle.assert_same(found, oracle.kneighbors(references, queries, k))


@pytest.mark.parametrize(
    ("bad", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "overflow")]
)
@pytest.mark.parametrize("cell", [(0, 0), (1500, 9), (2998, 36)])
def test_bad_references_are_refused(rng, bad, cause, cell):
    references = rng.random((2999, 37))
    queries, references[cell] = references[5:8].copy(), bad
    weights = {"w": 1.0 * (np.arange(37) != 9)}  # a column that counts for nothing is checked too
    for options in ({}, {"metric_params": weights}):
        with pytest.raises(ValueError, match=f"references .*{cause}"):
            ka.kneighbors(references, queries, 3, **options)
    with pytest.raises(ValueError, match=cause):
        ka.radius_neighbors(references, queries, 0.1)


def test_a_map_too_large_for_an_index_is_checked_block_by_block(rng, tmp_path):
    references = rng.random((20_000, 40))
    references[-2, 3] = np.nan
    np.save(tmp_path / "rows.npy", references)
    with pytest.raises(ValueError, match="NaN"):
        ka.kneighbors(np.load(tmp_path / "rows.npy", "r"), references[:2], 3, working_memory=1)


def test_very_wide_rows_need_no_retry(rng, monkeypatch):
    rows = rng.random((104, 50_000), np.float32)
    monkeypatch.setattr("knn_array.search.cascade.Cascade._retry", None)
    pairs, measured = Measure.pairs, []
    monkeypatch.setattr(Measure, "pairs", lambda *a: measured.append(a[-1].shape[1]) or pairs(*a))
    with forced(named("portable")):
        found = ka.kneighbors(rows[:100], rows[100:], 3)
    oracle.assert_same(found, oracle.kneighbors(rows[:100], rows[100:], 3))
    assert max(measured) < 50  # in one sum, all 100 pass


@pytest.mark.skipif(np.finfo(np.longdouble).max <= np.finfo(float).max, reason="no wider floats")
def test_a_value_beyond_float64_is_refused_without_a_warning():
    references = np.ones((5, 15), np.longdouble)
    references[4, 0] = np.longdouble("1e400")
    with pytest.raises(ValueError, match="references"):
        ka.kneighbors(references, np.ones((1, 15)), 1)
