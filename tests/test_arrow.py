"""Arrow tables, batches and arrays give the answers of their NumPy form."""

import datetime

import numpy as np
import oracle
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

import knn_array as ka

RNG = np.random.default_rng(0)
X, Q = (RNG.integers(0, 50, (count, 2)) for count in (120, 9))
Y = RNG.choice(["a", "b"], 120)
KINDS = pytest.mark.parametrize("kind", [pa.table, pa.record_batch])


def table(kind, rows):
    return kind({"age": rows[:, 0], "pay": pa.array(rows[:, 1] * 1.0, pa.float32())})


@KINDS
def test_searches_and_predictions(kind):
    references, queries = table(kind, X), table(kind, Q)
    oracle.assert_same(ka.kneighbors(references, queries, 4), oracle.kneighbors(X, Q, 4))
    for make in (ka.KNeighborsClassifier, lambda: ka.KNeighborsClassifierCV([1, 5])):
        model = make().fit(references, pa.chunked_array([Y]))
        np.testing.assert_array_equal(model.predict(queries), make().fit(X, Y).predict(Q))
        assert model.feature_names_in_.tolist() == ["age", "pay"]
        with pytest.raises(ValueError, match="same order"):
            model.predict(queries.select(["pay", "age"]))
    ax = ka.plot_decision_boundary(model, references, Y, ax=Figure().subplots(), resolution=5)
    assert ax.get_xlabel() == "age"


@KINDS
def test_nulls_are_imputed(kind):
    imputer = ka.KNNImputer(n_neighbors=1)
    filled = imputer.fit_transform(kind({"age": [1, None, 9], "pay": [1.0, 2.0, 9.0]}))
    assert filled[:, 0].tolist() == [1, 1, 9]
    assert imputer.get_feature_names_out().tolist() == ["age", "pay"]


@KINDS
@pytest.mark.parametrize(
    "bad",
    [
        ["x", "y"],
        [1.0, None],
        [datetime.date(2020, 1, 1)] * 2,
        pa.array(["x", "y"]).dictionary_encode(),
        pa.array([1, None]).dictionary_encode(),
    ],
    ids=["text", "null", "dates", "text categories", "null category"],
)
def test_an_error_names_its_column(kind, bad):
    with pytest.raises(ValueError, match="'city'"):
        ka.NearestNeighbors().fit(kind({"age": [1, 2], "city": bad}))


@pytest.mark.parametrize("wrap", [lambda keys: keys, lambda keys: pa.chunked_array([keys])])
def test_keys_keep_their_zone_and_order(wrap):
    ranks = X[:, 0] % 3
    times = wrap(pa.array(ranks * 3600, pa.timestamp("s", "Asia/Tokyo")))
    stages = wrap(pa.DictionaryArray.from_arrays(ranks, ["low", "mid", "high"], ordered=True))
    one_oclock = datetime.datetime(1970, 1, 1, 1, tzinfo=datetime.UTC)
    for where in (ka.earlier(times, one_oclock), ka.earlier(stages, "mid")):
        oracle.assert_same(ka.kneighbors(X, Q, 5, where=where), oracle.passing(X, Q, 5, ranks < 1))
    with pytest.raises(TypeError, match="time zone"):
        ka.kneighbors(X, Q, 5, where=ka.earlier(times, one_oclock.replace(tzinfo=None)))


def test_a_missing_category_is_not_a_label():
    labels = pa.chunked_array([pa.array(["a", None]).dictionary_encode()])
    with pytest.raises(ValueError, match="missing labels"):
        ka.KNeighborsClassifier(1).fit(X[:2], labels)
