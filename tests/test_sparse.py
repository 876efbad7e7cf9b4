"""Sparse and binary rows give the bits of their dense form."""

import pickle

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
import scipy.sparse
from allocations import peak_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from routes import forced, named
from scipy.spatial.distance import cdist
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import knn_array as ka
from knn_array.core.metrics import BOOLEAN
from knn_array.devices.origins import on_host

RNG = np.random.default_rng(0)
ROWS = (
    RNG.integers(-3, 9, (330, 200))
    * (RNG.random((330, 200)) < RNG.choice([0, 0.02, 0.1], (330, 1)))
    / 7
)
X, Q, Y = ROWS[:300], ROWS[300:], RNG.integers(0, 3, 300)
csr = scipy.sparse.csr_array
METRICS = [
    *(
        (name, {})
        for name in (
            "euclidean",
            "sqeuclidean",
            "manhattan",
            "chebyshev",
            "cosine",
            "correlation",
            "inner_product",
        )
    ),
    *(
        (name, {})
        for name in ("canberra", "braycurtis", "nan_euclidean", "hamming", "jaccard", "yule")
    ),
    *(("minkowski", {"p": p, "w": RNG.random(200)}) for p in (1, 2, 2.5, 3)),
    ("mahalanobis", {"VI": np.eye(200) + 0.1}),
    (lambda a, b: np.abs(a - b).sum(), {}),
]


@pytest.mark.parametrize("algorithm", ["auto", "tuned"])
@pytest.mark.parametrize(("metric", "params"), METRICS, ids=[str(it[0])[:14] for it in METRICS])
def test_every_metric(metric, params, algorithm):
    options = {"metric": metric, "metric_params": params}
    references = np.where(X > 1, np.nan, X) if metric == "nan_euclidean" else X
    matrix = ka.pairwise_distances(Q, references, **options)
    for a, b in ((csr, csr), (csr, np.array), (np.array, csr)):
        model = ka.NearestNeighbors(
            algorithm="auto" if callable(metric) else algorithm, **options
        ).fit(a(references))
        oracle.assert_same(model.kneighbors(b(Q)), oracle.ranked(matrix, 5))
        np.testing.assert_array_equal(ka.pairwise_distances(b(Q), a(references), **options), matrix)
        radii = np.sort(matrix)[:, 7]
        assert list(map(len, model.radius_neighbors(b(Q), radii)[1])) == list(
            (matrix <= radii[:, None]).sum(axis=1)
        )


def untidy(rows):
    """Repeated entries, unsorted columns and stored zeros, with wide indices."""
    data, columns = np.hstack([rows[:, ::-1] / 2, rows / 2]), np.r_[199:-1:-1, 0:200]
    keep = (data != 0) | (columns == 3)
    return csr(
        (data[keep], columns[np.nonzero(keep)[1]], np.cumsum([0, *keep.sum(axis=1)])), rows.shape
    )


FORMS = {
    **{
        f"{name}_{kind}": getattr(scipy.sparse, f"{name}_{kind}")
        for name in ("csr", "csc", "coo", "lil", "dok", "bsr")
        for kind in ("matrix", "array")
    },
    "untidy": untidy,
    "pandas": lambda rows: pd.DataFrame(rows).astype(pd.SparseDtype(float, 0)),
    "pandas, mixed": lambda rows: pd.DataFrame(rows).astype(
        {**dict.fromkeys(range(2, 200), pd.SparseDtype(float, 0)), 1: pd.SparseDtype(float)}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_read_and_left_as_it_was(form):
    references, queries = FORMS[form](X), FORMS[form](Q)
    before = pickle.dumps([references, queries])
    oracle.assert_same(ka.kneighbors(references, queries, 4), oracle.kneighbors(X, Q, 4))
    oracle.assert_same(
        ka.kneighbors(references, None, 4, metric="cosine"), oracle.kneighbors(X, None, 4, "cosine")
    )
    assert pickle.dumps([references, queries]) == before


def test_one_sparse_query_and_none():
    assert (
        ka.kneighbors(csr(X), scipy.sparse.coo_array(Q[1]), 3).indices.tolist()
        == oracle.kneighbors(X, Q, 3)[1][1].tolist()
    )
    assert ka.kneighbors(csr(X), csr(Q[:0]), 3).indices.shape == (0, 3)
    assert ka.kneighbors(csr((9, 999)), csr((1, 999)), 2, algorithm="tuned").indices.tolist() == [
        [0, 1]
    ]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "jaccard", "seuclidean"])
def test_the_estimators(on, metric):
    def answers(form):
        model = ka.KNeighborsClassifier(metric=metric, weights="distance", device=on.device)
        given = form(X[:280])
        model.fit(given, Y[:280]).partial_fit(X[280:290], Y[280:290]).partial_fit(
            form(X[290:]), Y[290:]
        )
        (given.data if form is csr else given)[...] = 0
        chosen = ka.KNeighborsClassifierCV([1, 3], cv=2, metric=metric).fit(form(X), Y)
        return (
            pickle.loads(pickle.dumps(model)).predict_proba(form(Q)),
            model.predict(None),
            chosen.cv_results_["mean_test_score"],
        )

    oracle.assert_same(answers(csr), answers(np.array))


@pytest.mark.parametrize("metric", ["euclidean", "hamming"])
def test_dask_chunks(metric):
    rows = X if metric == "euclidean" else (X != 0).astype(float)
    shards = da.from_array(rows, (90, 200)).map_blocks(scipy.sparse.csr_matrix)
    model = ka.NearestNeighbors(metric=metric).fit(shards)
    oracle.assert_same(
        model.kneighbors(csr(rows[:9])), ka.kneighbors(rows, rows[:9], 5, metric=metric)
    )
    for found in (da.compute(*model.kneighbors()), pickle.loads(pickle.dumps(model)).kneighbors()):
        oracle.assert_same(found, ka.kneighbors(rows, None, 5, metric=metric))


def hashed(rows):
    matrix = csr(rows)
    return csr(
        (matrix.data, matrix.indices.astype(int) * 5_000_000, matrix.indptr), (len(rows), 2**30)
    )


@pytest.mark.parametrize("algorithm", ["auto", "tuned"])
@pytest.mark.parametrize(
    "metric", ["euclidean", "cosine", "manhattan", "inner_product", "chebyshev"]
)
def test_a_billion_hashed_columns(metric, algorithm):
    def search():
        return ka.kneighbors(hashed(X), hashed(Q), 4, metric=metric, algorithm=algorithm)

    oracle.assert_same(search(), oracle.kneighbors(X, Q, 4, metric))
    assert peak_bytes(search) < 30e6


def test_a_metric_that_needs_dense_rows_takes_blocks_or_refuses():
    model = ka.NearestNeighbors(metric="correlation", working_memory=0.3).fit(csr(X))
    assert "dense blocks" in model.explain(Q)
    oracle.assert_same(model.kneighbors(csr(Q)), ka.kneighbors(X, Q, 5, metric="correlation"))
    with pytest.raises(ValueError, match="needs dense rows"):
        ka.kneighbors(hashed(X), hashed(Q), 1, metric="correlation")


@pytest.mark.parametrize(("form", "route"), [(csr, "dense blocks"), (hashed, "on the host")])
def test_sparse_rows_and_a_gpu(cuda, form, route):
    import cupyx.scipy.sparse

    model, expected = ka.NearestNeighbors(device="cuda").fit(form(X)), oracle.kneighbors(X, Q, 5)
    assert route in model.explain(form(Q))
    oracle.assert_same(model.kneighbors(form(Q)), expected)
    given = [  # of CuPy's formats, only COO can be made without cuSPARSE
        cupyx.scipy.sparse.coo_matrix((cuda(m.data), (cuda(m.row), cuda(m.col))), m.shape)
        for m in (form(X).tocoo(), form(Q).tocoo())
    ]
    oracle.assert_same(cuda.found(ka.kneighbors(*given, 5)), expected)
    predicted = ka.KNeighborsClassifier().fit(given[0], cuda(Y)).predict(given[1])
    np.testing.assert_array_equal(cuda.host(predicted), ka.knn_classify(X, Y, Q, 5))


@pytest.mark.parametrize("levels", [3, 90])
def test_a_default_one_hot_pipeline(rng, levels):
    table = pd.DataFrame({"town": rng.integers(0, levels, 300).astype(str), "age": rng.random(300)})
    columns = ColumnTransformer([("town", OneHotEncoder(), ["town"])], remainder="passthrough")
    assert make_pipeline(columns, ka.KNeighborsClassifier(1)).fit(table, Y).score(table, Y) == 1


@pytest.mark.parametrize("metric", [*BOOLEAN, "tanimoto"])
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32))
def test_boolean_metrics_are_scipys(way, metric, seed):
    rng = np.random.default_rng(seed)
    rows = rng.random((220, int(rng.choice([1, 8, 13, 72, 300])))) < rng.choice(
        [0, 0.05, 0.5, 1], (220, 1)
    )
    (references, queries), options = (rows[:200], rows[200:]), {"metric": metric}
    with np.errstate(all="ignore"):
        expected = np.nan_to_num(
            cdist(queries, references, "jaccard" if metric == "tanimoto" else metric)
        )
    matrix = way.host(ka.pairwise_distances(way(queries), way(references), **options))
    np.testing.assert_allclose(matrix, expected, rtol=1e-15)
    forms = [(way, {}), (lambda a: way(a * 1.0), {}), (csr, {})]
    forms += [(lambda a: way(np.packbits(a, axis=1)), {"packed": True})] * (rows.shape[1] % 8 == 0)
    for form, params in forms:
        model = ka.NearestNeighbors(
            7, algorithm=way.algorithm, metric_params=params, **options
        ).fit(form(references))
        oracle.assert_same(map(on_host, model.kneighbors(form(queries))), oracle.ranked(matrix, 7))
        counts = [
            ids.shape[0] for ids in model.radius_neighbors(form(queries), matrix[0, 0]).indices
        ]
        assert counts == list((matrix <= matrix[0, 0]).sum(axis=1))


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_rows_are_held_as_bits_until_another_value_comes(metric):
    flags, options = (X != 0).astype(float), {"metric": metric, "algorithm": "tuned"}
    model = ka.NearestNeighbors(**options).fit(flags)
    assert model._fitted.index.segments[0].values.nbytes == flags.size // 8
    assert model.explain(flags).startswith("bit screen")
    matrix = cdist(
        Q != 0 if metric == "jaccard" else Q,
        np.vstack([flags, X]) != 0 if metric == "jaccard" else np.vstack([flags, X]),
        metric,
    )
    np.testing.assert_array_equal(model.kneighbors(Q).indices, oracle.ranked(matrix[:, :300], 5)[1])
    oracle.assert_same(pickle.loads(pickle.dumps(model)).kneighbors(), model.kneighbors())
    np.testing.assert_array_equal(
        model.partial_fit(X).kneighbors(Q).indices, oracle.ranked(matrix, 5)[1]
    )


def test_packed_rows_must_be_bytes():
    with pytest.raises(ValueError, match="packbits"):
        ka.kneighbors([[256]], [[1]], 1, metric="hamming", metric_params={"packed": True})


@pytest.mark.parametrize("form", ["tocsr", "tocsc", "tocoo"])
def test_many_repeated_entries_add_up_as_in_the_dense_form(rng, form):
    rows = scipy.sparse.csr_array(
        (rng.normal(size=400), rng.integers(0, 3, 400), [0, 400]), (1, 300)
    )
    rows = getattr(rows, form)()
    assert not ka.pairwise_distances(rows, rows.toarray(), metric="chebyshev").any()


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
def test_queries_that_share_few_columns_need_no_direct_search(monkeypatch, rng, metric, algorithm):
    rows = rng.normal(size=(3030, 900)) * (rng.random((3030, 900)) < 0.001)
    rows = rows[rows.any(axis=1)]
    references, queries = rows[30:], rows[:30]
    monkeypatch.setattr("knn_array.search.cascade.search_directly", None)
    with forced(named("sparse screen")):
        found = ka.kneighbors(
            *map(scipy.sparse.csr_array, (references, queries)),
            9,
            metric=metric,
            algorithm=algorithm,
        )
    oracle.assert_same(found, oracle.kneighbors(references, queries, 9, metric))


@pytest.mark.parametrize("entries", [1, 3, 40, 400])
@pytest.mark.parametrize("noise", [1e-9, 1e-4, 1e-2, 1])
def test_int16_ranks_rows_closer_than_its_steps(rng, entries, noise):
    centres = np.zeros((4, 3000))
    for row in centres:
        row[rng.choice(3000, entries, replace=False)] = rng.standard_normal(entries)
    rows = centres[rng.integers(0, 4, 320)] * (1 + noise * rng.standard_normal((320, 3000)))
    expected = oracle.kneighbors(rows[20:], rows[:20], 7, "cosine")
    with forced(named("sparse screen in int16")):
        found = ka.kneighbors(csr(rows[20:]), csr(rows[:20]), 7, metric="cosine")
    oracle.assert_same(found, expected)
