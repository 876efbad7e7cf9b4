"""Number types that NumPy lacks, and hashes packed in integers of any size."""

import pickle

import dask.array as da
import ml_dtypes
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import knn_array as ka

RNG = np.random.default_rng(0)
X, Q = (RNG.integers(0, 8, (count, 20)).astype(float) for count in (400, 9))
Y = RNG.integers(0, 3, 400)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
PACKED = {"metric": "hamming", "metric_params": {"packed": True}}


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_numpy_arrays_of_ml_dtypes(dtype, algorithm):
    references, queries, labels = (a.astype(getattr(ml_dtypes, dtype)) for a in (X, Q, Y))
    for metric in ("euclidean", "cosine", "manhattan"):
        found = ka.kneighbors(references, queries, 4, metric=metric, algorithm=algorithm)
        oracle.assert_same(found, oracle.kneighbors(X, Q, 4, metric))
    for kind in (ka.KNeighborsClassifier, ka.KNeighborsRegressor):
        ours = kind(algorithm=algorithm).fit(references, labels, references[:, 0])
        plain = kind().fit(X, Y, X[:, 0])
        np.testing.assert_array_equal(ours.predict(queries), plain.predict(Q))
        assert ours.score(queries, labels[:9]) == plain.score(Q, Y[:9])


def test_bfloat16_beside_other_forms():
    references, expected = X.astype(BFLOAT16), oracle.kneighbors(X, Q, 5)
    wide = scipy.sparse.csr_array(np.hstack([X, np.zeros((400, 900))]))
    padded = np.hstack([Q, np.zeros((9, 900))]).astype(BFLOAT16)
    oracle.assert_same(ka.kneighbors(wide, padded, 5), expected)
    oracle.assert_same(ka.kneighbors(list(references), Q, 5), expected)
    grown = ka.NearestNeighbors().fit(references[:99]).partial_fit(X[99:])
    oracle.assert_same(grown.kneighbors(Q), expected)
    assert grown.fitted_rows()[0].dtype == BFLOAT16
    gaps = np.where(np.eye(400, 20), np.nan, X)
    filled = ka.KNNImputer().fit_transform(gaps.astype(BFLOAT16))
    np.testing.assert_array_equal(filled, ka.KNNImputer().fit_transform(gaps.astype("f4")))


@pytest.mark.parametrize("count", [3, 400])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_bad_bfloat16_values_are_refused(count, value, cause):
    rows = X[:count].astype(BFLOAT16)
    rows[-1, -1] = value
    with pytest.raises(ValueError, match=cause):
        ka.NearestNeighbors().fit(rows)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_bfloat16_keeps_its_dtype(library):
    xp = pytest.importorskip(library)
    dtype = getattr(xp, "bfloat16", BFLOAT16)
    rows = xp.asarray(X, dtype=dtype)
    model = ka.NearestNeighbors().fit(rows)
    assert model.fitted_rows()[0].dtype == BFLOAT16
    stored = pickle.dumps(model)
    assert len(stored) < 1.1 * 2 * X.size
    oracle.assert_same(pickle.loads(stored).kneighbors(Q), oracle.kneighbors(X, Q, 5))
    best = ka.top_k(rows, 3).values
    assert (type(best), best.dtype) == (type(rows), dtype)
    assert best.tolist() == np.sort(X)[:, :3].tolist()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_bfloat16_on_another_device(away, metric):
    references, queries = (a * 2.0**-130 for a in (X, Q))  # Most are subnormal.
    model = ka.NearestNeighbors(metric=metric, device=away.device).fit(references.astype(BFLOAT16))
    expected = oracle.kneighbors(references, queries, 5, metric)
    oracle.assert_same(model.kneighbors(queries.astype(BFLOAT16)), expected)
    assert away.name != "cupy" or model.fitted_rows()[0].dtype == BFLOAT16


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_polars_128_bit_integers(dtype):
    references, queries = (pl.DataFrame(a).cast(dtype) for a in (X, Q))
    oracle.assert_same(ka.kneighbors(references, queries, 4), oracle.kneighbors(X, Q, 4))
    ids = pl.Series([2**100 + int(label) for label in Y], dtype=dtype)
    model = ka.KNeighborsClassifier(1).fit(references, ids, pl.Series([2] * 400, dtype=dtype))
    assert model.predict(references).tolist() == ids.to_list()
    outputs = ka.KNeighborsClassifier(1).fit(X, pl.DataFrame({"id": ids, "small": Y})).predict(X)
    assert outputs[:, 0].tolist() == ids.to_list()
    found = ka.kneighbors(X, Q, 4, where=ka.same(ids, 2**100 + 1))
    oracle.assert_same(found, oracle.passing(X, Q, 4, Y == 1))
    assert model.remove(pl.Series([3], dtype=dtype)).n_samples_fit_ == 399


BITS = RNG.random((310, 128)) < 0.5
BYTES = np.packbits(BITS, axis=1)
DISTANCES = cdist(BITS, BITS[:300], "hamming")


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "uint64"])
def test_hashes_in_integers_of_any_size(on, dtype):
    hashes = BYTES.view(dtype)
    references, queries = on(hashes[:300].copy()), on(hashes[300:])
    matrix = ka.pairwise_distances(queries, references, **PACKED)
    np.testing.assert_array_equal(on.host(matrix), DISTANCES[300:])
    expected = oracle.ranked(DISTANCES[300:], 5)
    oracle.assert_same(on.found(ka.kneighbors(references, queries, 5, **PACKED)), expected)
    model = ka.NearestNeighbors(**PACKED).fit(references[:280, :]).partial_fit(references[280:, :])
    references[...] = 0
    for fitted in (model, pickle.loads(pickle.dumps(model))):
        assert fitted.n_features_in_ == hashes.shape[1]
        oracle.assert_same(on.found(fitted.kneighbors(queries)), expected)
    others = np.where(np.eye(300), np.inf, DISTANCES[:300])
    oracle.assert_same(on.found(model.kneighbors()), oracle.ranked(others, 5))


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, pd.DataFrame, lambda a: a.astype(">u8"), lambda a: da.from_array(a, 99)],
)
def test_64_bit_hashes_as_users_have_them(form):
    hashes = BYTES.view(np.uint64)
    model = ka.NearestNeighbors(algorithm="tuned", **PACKED).fit(form(hashes[:300]))
    for queries in (hashes[300:], hashes[300:].view(np.int64)):
        oracle.assert_same(model.kneighbors(queries), oracle.ranked(DISTANCES[300:], 5))


def test_the_advice_for_other_hashes_works():
    hashes = BYTES.view(np.uint64)
    for given, advice, mend in (
        (hashes.view("i8"), r"view\(np.uint64\)", lambda a: np.asarray(a).view(np.uint64)),
        (hashes.view("i4"), r"view\(np.uint32\)", lambda a: np.asarray(a).view(np.uint32)),
        (hashes.tolist(), r"np.array\(X, dtype=np.uint64\)", lambda a: np.array(a, np.uint64)),
    ):
        with pytest.raises(ValueError, match=advice):
            ka.pairwise_distances(given, **PACKED)
        matrix = ka.pairwise_distances(mend(given), **PACKED)
        np.testing.assert_array_equal(matrix[:, :300], DISTANCES)
    as_list = ka.pairwise_distances(BYTES.tolist(), **PACKED)
    np.testing.assert_array_equal(as_list[:, :300], DISTANCES)
