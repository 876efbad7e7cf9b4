"""A column of vectors is a matrix."""

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import knn_array as ka

X, Q = np.split(np.random.default_rng(0).standard_normal((60, 6), np.float32), [50])
FORMS = {
    "pandas arrays": lambda rows: pd.Series(list(rows), [f"doc {i}" for i in range(len(rows))]),
    "pandas lists": lambda rows: pd.Series([it if it is None else list(it) for it in rows]),
    "pandas on Arrow": lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(list(rows)))),
    "pandas frame": lambda rows: pd.DataFrame({"vector": list(rows)}),
    "polars List": lambda rows: pl.Series(pa.array(list(rows))),
    "polars frame": lambda rows: pl.DataFrame(pa.table({"vector": list(rows)})),
    "Arrow list": lambda rows: pa.array([rows[0], *rows])[1:],
    "Arrow chunks": lambda rows: pa.chunked_array([list(rows[:2]), list(rows[2:])]),
    "Arrow table": lambda rows: pa.table({"vector": list(rows)}),
    "list": list,
}
FIXED_FORMS = {
    "polars Array": pl.Series,
    "polars frame of Arrays": lambda rows: pl.DataFrame({"vector": rows}),
    "Arrow fixed list": lambda rows: pa.FixedSizeListArray.from_arrays(rows.ravel(), 6),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMS | FIXED_FORMS)
def test_every_form(name):
    form, y = (FORMS | FIXED_FORMS)[name], np.arange(50) % 2
    expected = oracle.kneighbors(X, Q, 5)
    oracle.assert_same(ka.kneighbors(form(X), form(Q), 5), expected)
    for model in (ka.KNeighborsClassifier(), ka.KNeighborsClassifierCV([5])):
        model.fit(form(X), y)
        assert model.n_features_in_ == 6
        oracle.assert_same(model.kneighbors(form(Q)), expected)
        oracle.assert_same(model.kneighbors(Q), expected)
    model = ka.NearestNeighbors().fit(X[:40]).partial_fit(form(X[40:]))
    oracle.assert_same(model.kneighbors(form(Q)), expected)
    assert model.kneighbors(form(Q)[:0]).indices.shape == (0, 5)
    assert ka.NearestNeighbors().fit(form(X)).fitted_rows()[0].dtype == np.float32
    np.testing.assert_array_equal(ka.KNNImputer().fit_transform(form(X)), X)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("position", [0, 7])
def test_the_first_odd_row_is_named(name, position):
    rows = list(X)
    rows[position] = rows[30] = X[0, :4]
    with pytest.raises(ValueError, match=f"row {position} has 4 values, and most have 6"):
        ka.NearestNeighbors().fit(FORMS[name](rows))
    rows[position] = None
    with pytest.raises(ValueError, match=f"row {position} is missing"):
        ka.kneighbors(X, FORMS[name](rows), 1)


@pytest.mark.parametrize("form", [pd.DataFrame, pa.table, lambda it: pl.DataFrame(pa.table(it))])
def test_vectors_beside_other_columns_are_refused(form):
    with pytest.raises(ValueError, match="Column 'vector' of X holds vectors; pass that column"):
        ka.NearestNeighbors().fit(form({"id": range(50), "vector": list(X)}))
