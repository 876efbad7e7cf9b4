"""Named keys stay with their rows, through every change to a model."""

import pickle

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import knn_array as ka
from knn_array.core.keys import Ranking

RNG = np.random.default_rng(0)
X, Q = RNG.random((200, 3)), RNG.random((20, 3))
TENANTS = RNG.choice(["ann", "bo", "cy"], 200)
DAYS = np.datetime64("2024-01-01", "ms") + RNG.integers(0, 50, 200) * np.timedelta64(1, "D")
TABLE = {"tenant": TENANTS, "day": DAYS}


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_a_name_stands_for_stored_keys(on, form):
    model = ka.NearestNeighbors().fit(on(X), keys=form(TABLE))
    for count in (1, 5, 20):
        where = ka.same("tenant", "bo") & ka.between(
            "day", DAYS[0], DAYS[:count] + np.timedelta64(11, "D")
        )
        passes = (
            (TENANTS == "bo")
            & (DAYS[0] <= DAYS)
            & (DAYS[:count, None] + np.timedelta64(11, "D") > DAYS)
        )
        found = on.found(model.kneighbors(on(Q[:count]), where=where))
        oracle.assert_same(found, oracle.passing(X, Q[:count], 5, passes))
    found = on.found(model.kneighbors(where=ka.different("tenant") & ka.earlier("day")))
    passes = (TENANTS[:, None] != TENANTS) & (DAYS[:, None] > DAYS)
    oracle.assert_same(found, oracle.passing(X, None, 5, passes))


KINDS = {
    "integers": lambda rng, n: rng.integers(-3, rng.choice([4, 99]), n).astype(
        rng.choice(["i1", "i8", "f4"])
    ),
    "text": lambda rng, n: np.array(
        ["x" * i for i in rng.integers(1, 9, n)], rng.choice(["U", "O", "T"])
    ),
    "times": lambda rng, n: (
        rng.integers(0, 9, n).astype("M8[D]").astype(rng.choice(["M8[D]", "M8[s]"]))
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32))
def test_keys_follow_any_sequence_of_changes(kind, seed):
    rng = np.random.default_rng(seed)
    model, rows, keys, is_left = ka.NearestNeighbors(3), X[:0], [], np.zeros(0, bool)
    for _ in range(10):
        added, more = rng.random((count := rng.integers(1, 12), 3)), KINDS[kind](rng, count)
        model.partial_fit(added, keys={"key": more, "id": np.arange(count) + len(rows)})
        rows, is_left = np.vstack([rows, added]), np.append(is_left, np.ones(count, bool))
        keys += list(more)
        gone = np.flatnonzero(is_left & (rng.random(len(rows)) < 0.1))
        is_left[gone] = False
        model.remove(gone)
        if rng.random() < 0.2:
            model = pickle.loads(pickle.dumps(model))
        asked = KINDS[kind](rng, 1)[0]
        for condition, passes in (
            (ka.same, [key == asked for key in keys]),
            (ka.later, [key > asked for key in keys]),
        ):
            found = model.kneighbors(Q[:1], min(3, len(rows)), where=condition("key", asked))
            oracle.assert_same(found, oracle.passing(rows, Q[:1], 3, is_left & passes))
        stored = model.fitted_keys()
        assert (
            stored["id"].tolist() == model.row_numbers_.tolist() == np.flatnonzero(is_left).tolist()
        )
        assert list(stored["key"]) == [keys[i] for i in stored["id"]]


def test_keys_are_ranked_once(monkeypatch):
    model = ka.NearestNeighbors().fit(X, keys=TABLE)
    sizes, rank = [], Ranking.of
    monkeypatch.setattr(Ranking, "of", lambda keys: sizes.append(len(keys.values)) or rank(keys))
    for tenant in ("ann", "al", "bo"):
        model.kneighbors(Q, where=ka.same("tenant", tenant))
        model.remove(model.row_numbers_[0]).partial_fit(
            X[:1], keys={"tenant": [tenant], "day": DAYS[:1]}
        )
    assert sizes == [200, 1, 1]


def test_a_service_reads_its_ids_back():
    ids = np.array([f"document {i}" for i in range(200)])
    model = ka.KNeighborsRegressor().fit(X, X[:, 0], keys={"id": (given := ids.copy())})
    given[:] = "overwritten"
    indices = model.remove([0, 1]).kneighbors(Q).indices
    np.testing.assert_array_equal(model.fitted_keys(indices)["id"], ids[indices])
    assert model.fitted_keys(7) == {"id": "document 7"}
    for numbers, message in ([1], "no row"), ([5, ka.NO_ROW], "padding"), ([True], "not bool"):
        with pytest.raises((ValueError, TypeError), match=message):
            model.fitted_keys(numbers)


@pytest.mark.parametrize("form", [np.array, lambda keys: pd.Series(keys, dtype="category")])
def test_a_removed_rows_keys_leave_the_pickle(form):
    secret = "ann's secret"
    model = ka.NearestNeighbors().fit(X, keys={"id": form([secret, *TENANTS[1:]])})
    model.kneighbors(Q, where=ka.same("id", secret))
    spellings = secret.encode(), secret.encode("utf-32-le")
    assert any(it in pickle.dumps(model) for it in spellings)
    model.remove(0)
    assert not any(it in pickle.dumps(model) for it in spellings)


def test_zones_and_declared_orders_are_stored():
    stages = pd.Categorical(TENANTS, ["cy", "ann", "bo"], ordered=True)
    times = pd.Series(DAYS).dt.tz_localize("Asia/Tokyo")
    model = ka.NearestNeighbors().fit(X[:150], keys={"stage": stages[:150], "time": times[:150]})
    model.partial_fit(
        X[150:], keys={"stage": TENANTS[150:], "time": times[150:].dt.tz_convert("UTC")}
    )
    model = pickle.loads(pickle.dumps(model))
    found = model.kneighbors(Q, where=ka.earlier("stage", "bo") & ka.later("time", times[0]))
    oracle.assert_same(found, oracle.passing(X, Q, 5, (TENANTS != "bo") & (DAYS[0] < DAYS)))
    with pytest.raises(TypeError, match="time zone"):
        model.kneighbors(Q, where=ka.later("time", DAYS[0]))
    with pytest.raises(ValueError, match="outside the ordered categories"):
        model.partial_fit(X[:1], keys={"stage": ["di"], "time": times[:1]})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (None, "same names in every call"),
        (TABLE | {"more": TENANTS}, "same names in every call"),
        (TABLE | {"tenant": np.arange(200)}, r"keys\['tenant'\] holds numbers"),
        (TABLE | {"tenant": TENANTS[1:]}, r"199 in keys\['tenant'\]"),
        (TABLE | {"tenant": [None] * 200}, "missing"),
        (TABLE | {"tenant": "ann"}, "one key for each row"),
        (TABLE | {"day": pd.Series(DAYS).dt.tz_localize("UTC")}, "time zone"),
        (TENANTS, "pass a dict"),
    ],
)
def test_bad_keys_leave_the_model_as_it_was(keys, message):
    model = ka.NearestNeighbors().fit(X, keys=TABLE)
    with pytest.raises((ValueError, TypeError), match=message):
        model.partial_fit(X, keys=keys)
    assert model.n_samples_fit_ == len(model.fitted_keys()["day"]) == 200


def test_keys_reach_every_kind_of_model():
    y, where = np.arange(200) % 3, ka.same("tenant", "cy")
    expected = ka.knn_classify(X, y, Q, 5, where=TENANTS == "cy")
    pipeline = make_pipeline(FunctionTransformer(), ka.KNeighborsClassifier())
    for model in (
        pipeline.fit(X, y, kneighborsclassifier__keys=TABLE),
        ka.KNeighborsClassifierCV([5]).fit(X, y, keys=TABLE),
        ka.KNeighborsClassifier().fit(da.from_array(X, (70, 3)), y, keys=TABLE),
    ):
        np.testing.assert_array_equal(model.predict(Q, where=where), expected)
    outliers = ka.LocalOutlierFactor(novelty=True).fit(X, keys=TABLE)
    alone = ka.LocalOutlierFactor(novelty=True).fit(X[TENANTS == "cy"])
    np.testing.assert_array_equal(outliers.score_samples(Q, where=where), alone.score_samples(Q))
