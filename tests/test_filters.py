"""`where=`: the answer is that of searching only the rows that pass, under their own numbers."""

import datetime
from unittest import mock

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from allocations import peak_bytes
from routes import FILTER_WAYS, filtered_by, forced, named
from scipy.spatial.distance import cdist

import knn_array as ka
from knn_array.core.measure import Measure

RNG = np.random.default_rng(0)
X, Q = (RNG.integers(0, 6, (count, 7)).astype(np.float32) for count in (400, 40))
Y, KEYS, OWN = RNG.integers(0, 3, 400), RNG.integers(0, 12, 400), RNG.integers(0, 13, 40)
KEYS[:3] = 12  # so few pass that there is padding


def conditions(own):
    asked, column = own, (KEYS if own is None else own)[:, None]
    seen = (KEYS + np.arange(400)) % 13 < column
    return {
        "mask": (KEYS % 3 == 1, KEYS % 3 == 1),
        "nobody": (KEYS < 0, KEYS < 0),
        "same": (ka.same(KEYS, asked), column == KEYS),
        "different": (ka.different(KEYS, asked), column != KEYS),
        "earlier": (ka.earlier(KEYS, asked), column > KEYS),
        "apart": (ka.apart(KEYS, asked, 4), abs(KEYS - column) > 4),
        "later": (ka.later(KEYS, asked), column < KEYS),
        "between": (ka.between(KEYS, 3, column[:, 0]), (KEYS >= 3) & (column > KEYS)),
        "excluding": (ka.excluding(list(map(np.flatnonzero, seen))), ~seen),
        "combined": (
            (Y > 0)
            & ka.different(Y, column[:, 0] % 3)
            & ka.excluding(scipy.sparse.csr_array(seen))
            & ka.later(KEYS, asked),
            (Y > 0) & (column % 3 != Y) & ~seen & (column < KEYS),
        ),
    }


KINDS = pytest.mark.parametrize("kind", conditions(OWN))


@KINDS
def test_neighbours(way, kind):
    (where, passes), model = (
        conditions(OWN)[kind],
        ka.NearestNeighbors(n_neighbors=6, algorithm=way.algorithm),
    )
    expected = oracle.passing(X, Q, 6, passes)
    oracle.assert_same(way.found(model.fit(way(X)).kneighbors(way(Q), where=where)), expected)
    graph = model.kneighbors_graph(Q, mode="distance", where=where)
    oracle.assert_same((graph.data, graph.indices), (a[expected[1] < 400] for a in expected))


@KINDS
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "inner_product"])
def test_fitted_rows_as_queries(kind, metric):
    where, passes = conditions(None)[kind]
    rows = X * (np.arange(400) % 50 > 0)[:, None]
    found = ka.kneighbors(rows, None, 4, metric=metric, where=where)
    oracle.assert_same(found, oracle.passing(rows, None, 4, passes, metric))


@KINDS
def test_within_a_radius(on, kind):
    where, passes = conditions(OWN)[kind]
    distances, indices = oracle.passing(X, Q, 400, passes)
    counts = ka.radius_neighbors(on(X), on(Q), 4.0, where=where, count_only=True)
    np.testing.assert_array_equal(on.host(counts, np.int64), (distances <= 4).sum(axis=1))
    found = ka.radius_neighbors(on(X), on(Q), 4.0, where=where)
    for ours, theirs in zip(found, (distances, indices), strict=True):
        np.testing.assert_array_equal(
            np.concatenate([on.host(a) for a in ours]), theirs[distances <= 4]
        )


@KINDS
@pytest.mark.parametrize(
    "form", ["parts", "blocks", "sparse", "bits", "shards", "lazy", "precomputed"]
)
def test_every_form_of_references(kind, form, warm):
    (where, passes), rows, queries = conditions(OWN)[kind], X, Q
    model, metric = ka.NearestNeighbors(n_neighbors=6), "euclidean"
    if form in ("sparse", "bits"):
        rows, queries = (np.hstack([a > 3, np.zeros((len(a), 80))]) for a in (X, Q))
    distances, indices = oracle.passing(rows, queries, 6, passes, metric)
    if form == "parts":
        model.fit(rows[:330]).partial_fit(rows[330:])
    elif form == "blocks":
        model.set_params(working_memory=0.02).fit(rows)
    elif form == "sparse":
        model.fit(scipy.sparse.csr_array(rows))
    elif form == "bits":
        model.set_params(metric="hamming").fit(rows > 0)
        distances = np.round(distances**2) / rows.shape[1]
    elif form == "precomputed":
        model.set_params(metric="precomputed").fit(np.zeros((400, 400)))
        queries = oracle.distances(Q, X)
    else:
        model.fit(da.from_array(rows, (150, 7)) if form == "shards" else rows)
        queries = da.from_array(queries, (17, 7))
    oracle.assert_same(model.kneighbors(queries, where=where), (distances, indices))


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: 1 / (1 + d)])
def test_only_rows_that_pass_vote(on, weights):
    classifier = ka.KNeighborsClassifier(6, weights=weights).fit(on(X), on(Y))
    regressor = ka.KNeighborsRegressor(6, weights=weights).fit(on(X), on(Y * 1.5))
    where = ka.same(KEYS, OWN)
    shares, means = (
        on.host(classifier.predict_proba(on(Q), where=where)),
        on.host(regressor.predict(on(Q), where=where)),
    )
    for key in np.unique(OWN):
        rows, k = key == KEYS, min(6, np.count_nonzero(key == KEYS))
        alone = ka.KNeighborsRegressor(k, weights=weights).fit(X[rows], np.eye(3)[Y[rows]])
        expected = alone.predict(Q[key == OWN])
        np.testing.assert_allclose(shares[key == OWN], expected, atol=1e-14)
        np.testing.assert_allclose(means[key == OWN], expected @ [0, 1.5, 3], atol=1e-14)
    predicted = ka.knn_classify(on(X), on(Y), on(Q), 6, weights=weights, where=where)
    np.testing.assert_array_equal(on.host(predicted), shares.argmax(axis=1))


def test_a_query_that_nobody_may_vote_for_is_named():
    own = np.where(np.arange(40) == 31, 99, OWN)
    with pytest.raises(ValueError, match=r"query 31.*where.*outlier_label"):
        ka.KNeighborsClassifier().fit(X, Y).predict(Q, where=ka.same(KEYS, own))


DAYS = np.datetime64("2024-01-01") + np.concatenate([KEYS, OWN])


@pytest.mark.parametrize(
    ("keys", "gap"),
    [
        (DAYS, np.timedelta64(4, "D")),
        (pd.Series(DAYS).dt.tz_localize("Europe/Paris"), pd.Timedelta(hours=96)),
        (DAYS.tolist(), np.timedelta64(4, "D").item()),
        (np.concatenate([KEYS, OWN]) + 2**62, 4),
        ((np.concatenate([KEYS, OWN]) * 20 - 120).astype(np.int8), 80),
        (np.concatenate([KEYS, OWN]) / 4, 1.0),
        ([f"{key:02}" for key in [*KEYS, *OWN]], None),
        (pd.Series([f"{key:02}" for key in [*KEYS, *OWN]], dtype="category"), None),
    ],
)
def test_keys_as_users_have_them(keys, gap):
    rows, own = keys[:400], keys[400:]
    made = {
        kind: getattr(ka, kind)(rows, own) for kind in ("same", "different", "earlier", "later")
    }
    for kind, where in (
        made if gap is None else made | {"apart": ka.apart(rows, own, gap)}
    ).items():
        expected = oracle.passing(X, Q, 5, conditions(OWN)[kind][1])
        oracle.assert_same(ka.kneighbors(X, Q, 5, where=where), expected)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (np.arange(400), "must be a boolean"),
        (np.ones(399, bool), "has 399 values"),
        (ka.same(KEYS[1:], OWN), "has 399 values"),
        (ka.same(KEYS), "no query_keys.*each of 40 queries"),
        ([ka.same(KEYS, OWN), KEYS > 3], "combine them with &"),
        (pd.array([True, None] * 200), "fillna"),
        (ka.same(pd.Series(DAYS[:400]).dt.tz_localize("UTC"), DAYS[0]), "time zone"),
        (ka.same(KEYS, OWN.astype(str)), "use one type"),
        (ka.earlier(np.where(KEYS == 3, np.nan, KEYS), OWN), "missing"),
        (ka.apart(DAYS[:400], DAYS[400:], 3), "not a timedelta"),
        (ka.earlier(DAYS[:400].astype("M8[ns]"), np.datetime64("9999")), "coarser unit"),
        (ka.apart(DAYS[:400].astype("M8[ns]"), DAYS[0], np.timedelta64(10**6, "D")), "coarser"),
        (ka.earlier(DAYS[:400].astype("M8[ns]"), np.datetime64("9999-01-01")), "coarser unit"),
        (
            ka.same(DAYS[:400], [np.datetime64(0, "ns"), np.datetime64("9999", "us")] * 20),
            "coarser",
        ),
        (ka.same(DAYS[:400], [pd.Timestamp(1), datetime.datetime.max] * 20), "coarser"),
        (ka.apart(DAYS[:400], DAYS[0], datetime.timedelta.max), "coarser"),
        (ka.apart(np.array(["1680", "2260"] * 200, "M8[ns]"), DAYS[0], pd.Timedelta(1)), "coarser"),
        (ka.same("tenant", "ann"), r"names the keys 'tenant'.*pass keys="),
        (ka.between(KEYS, OWN[1:], 5), r"low of shape \(39,\)"),
        (ka.excluding([[1], [2]]), "2 lists.*each of 40 queries"),
        (ka.excluding(np.arange(40)), r"pass \[numbers\]"),
        (ka.excluding([[400]]), "from 0 to 399"),
        (ka.excluding(np.full((40, 2), -1)), "NO_ROW for any padding"),
        (ka.excluding([[0.5]]), "row numbers, not float64"),
        (ka.excluding([[1], None] * 20), r"write \[\]"),
        (ka.excluding(7), "lists of row numbers"),
        (ka.apart(KEYS, OWN, -1), "0 or more"),
        (ka.apart(KEYS.astype(str), OWN.astype(str), 1), "numbers or times"),
    ],
)
def test_bad_filters_are_refused(where, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ka.kneighbors(X, Q, 5, where=where)


def test_a_mask_that_is_changed_between_calls(warm):
    model, mask = ka.NearestNeighbors().fit(X), KEYS == 0
    for _ in range(2):
        oracle.assert_same(model.kneighbors(Q, where=mask), oracle.passing(X, Q, 5, mask))
        mask[:] = KEYS == 1


def test_a_function_as_the_metric():
    found = ka.kneighbors(X, Q[:3], 2, metric=lambda a, b: abs(a - b).sum(), where=ka.same(KEYS, 4))
    np.testing.assert_array_equal(
        found.distances, np.sort(cdist(Q[:3], X[KEYS == 4], "cityblock"))[:, :2]
    )


def test_shares_stack_under_given_classes(on):
    shares = ka.vote_proba(on([[3, 3, 7, 3]]), classes=[7, 5, 3])
    np.testing.assert_array_equal(
        on.host(shares[1] if isinstance(shares, tuple) else shares), [[0.25, 0, 0.75]]
    )
    with pytest.raises(ValueError, match=r"lacks \[7\]"):
        ka.vote_proba([[3, 7]], classes=[3])


def test_times_of_different_kinds_match():
    days = pd.Series(DAYS[:400])
    zoned = pl.Series(DAYS[:400].astype("M8[us]")).dt.replace_time_zone("Asia/Tokyo")
    for rows, key in (
        (zoned, zoned[5]),
        (zoned, days.dt.tz_localize("Asia/Tokyo")[5].tz_convert("UTC")),
        (days, days[5].date()),
        (days.dt.date, days[5]),
    ):
        for condition, passes in ((ka.same, KEYS[5] == KEYS), (ka.earlier, KEYS[5] > KEYS)):
            found = ka.kneighbors(X, Q, 5, where=condition(rows, key))
            oracle.assert_same(found, oracle.passing(X, Q, 5, passes))


def test_earlier_follows_declared_categories():
    stages = ["low", "mid", "high"]
    names = [stages[i] for i in Y]
    for rows in (
        pd.Series(pd.Categorical(names, stages, True)),
        pl.Series(names, dtype=pl.Enum(stages)),
    ):
        found = ka.kneighbors(X, Q, 5, where=ka.earlier(rows, "mid"))
        oracle.assert_same(found, oracle.passing(X, Q, 5, Y == 0))
        with pytest.raises(ValueError, match="outside the ordered categories"):
            ka.kneighbors(X, Q, 5, where=ka.earlier(rows, "top"))


def test_a_zero_query_that_few_rows_pass(rng):
    rows, order = rng.standard_normal((900, 4)) * (np.arange(900) > 0)[:, None], np.arange(900)
    found = ka.kneighbors(
        rows, None, 2, metric="cosine", where=ka.earlier(order), algorithm="tuned"
    )
    oracle.assert_same(found, oracle.passing(rows, None, 2, order < order[:, None], "cosine"))


@pytest.mark.parametrize("scoring", [None, "f1_micro"])
def test_a_cross_validated_model_scores_under_a_filter(scoring):
    model = ka.KNeighborsClassifierCV([3], scoring=scoring).fit(X, Y)
    assert model.score(Q, Y[:40], where=ka.same(Y, Y[:40])) == 1 > model.score(Q, Y[:40])


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("key", [0.1, 0.7, 1, np.float64(0.7), np.float32(0.7), 1e30])
def test_floats_compare_as_in_numpy(dtype, key):
    keys = (KEYS / 10).astype(dtype)
    with np.errstate(over="ignore"):
        expected = keys == key, keys != key, keys < key, abs(keys - key) > 0.3
    made = (
        ka.same(keys, key),
        ka.different(keys, key),
        ka.earlier(keys, key),
        ka.apart(keys, key, 0.3),
    )
    for where, passes in zip(made, expected, strict=True):
        counts = ka.radius_neighbors(X, Q[0], np.inf, where=where, count_only=True)
        assert counts == passes.sum(), where.kind


@pytest.mark.parametrize("form", [list, np.array, pd.Series, da.from_array])
def test_a_mask_combines_from_either_side(form):
    mask, condition = form((Y > 0).tolist()), ka.same(KEYS, OWN)
    expected = oracle.passing(X, Q, 5, (Y > 0) & (OWN[:, None] == KEYS))
    for where in (mask & condition, condition & mask):
        oracle.assert_same(ka.kneighbors(X, Q, 5, where=where), expected)


@pytest.mark.parametrize("misuse", [lambda a, b: a | b, lambda a, b: a and b, lambda a, b: ~a])
def test_conditions_combine_only_with_and(misuse):
    with pytest.raises(TypeError, match="with &"):
        misuse(ka.same(KEYS, OWN), ka.later(Y, 0))


@pytest.mark.parametrize(
    ("low", "high"), [(3, 7), (2.5, 7.5), (None, 4), (4, None), (-np.inf, 4), (7, 3), (99, np.inf)]
)
def test_the_bounds_of_between(low, high):
    passes = ((-1 if low is None else low) <= KEYS) & ((99 if high is None else high) > KEYS)
    found = ka.kneighbors(X, Q, 5, where=ka.between(KEYS, low, high))
    oracle.assert_same(found, oracle.passing(X, Q, 5, passes))


def test_lists_of_excluded_rows_as_users_have_them():
    model = ka.NearestNeighbors().fit(X)
    first = model.kneighbors(Q, 3, max_distance=3).indices
    assert ka.NO_ROW in first
    lists = [row[row != ka.NO_ROW].tolist() for row in first]
    seen = (first[:, :, None] == np.arange(400)).any(axis=1)
    forms = first, lists, list(map(set, lists)), pd.Series(lists), pl.Series(lists), pa.array(lists)
    for given in (*forms, scipy.sparse.coo_matrix(seen)):
        oracle.assert_same(
            model.kneighbors(Q, where=ka.excluding(given)), oracle.passing(X, Q, 5, ~seen)
        )
    for queries in (Q[:1], Q):
        expected = oracle.passing(X, queries, 5, ~np.isin(np.arange(400), first[:, 0]))
        found = model.kneighbors(queries, where=ka.excluding(set(first[:, 0])))
        oracle.assert_same(found, expected)
    model.remove(range(0, 400, 3))  # A list may name removed rows.
    expected = oracle.passing(X, Q, 5, ~seen & (np.arange(400) % 3 > 0))
    oracle.assert_same(model.kneighbors(Q, where=ka.excluding(lists)), expected)


@pytest.mark.parametrize("way", FILTER_WAYS)
@pytest.mark.parametrize("kind", ["same", "apart", "combined"])
def test_each_way_to_serve_a_filter(on, way, kind):
    where, passes = conditions(OWN)[kind]
    passes = passes & (np.arange(400) % 9 > 0)
    model = ka.NearestNeighbors(6, algorithm=on.algorithm).fit(on(X[:330])).partial_fit(on(X[330:]))
    model.remove(range(0, 400, 9))
    with filtered_by(way):
        for _ in range(3):  # The second call keeps its buckets, and the third finds them.
            found = on.found(model.kneighbors(on(Q), where=where))
            oracle.assert_same(found, oracle.passing(X, Q, 6, passes))


@pytest.mark.parametrize(("width", "groups"), [(3, 20), (100, 10)])
def test_the_planner_searches_groups_apart(warm, rng, width, groups):
    rows = rng.standard_normal((40_000, width), np.float32)
    keys = rng.zipf(1.3, len(rows)) % groups
    model, where = ka.NearestNeighbors().fit(rows), ka.same(keys)
    assert "buckets by key" in model.explain(rows, where=where)
    found = [array[::400] for array in model.kneighbors(rows, where=where)]
    oracle.assert_same(found, oracle.passing(rows, rows[::400], 5, keys[::400, None] == keys))
    assert model.explain(rows, where=ka.same(np.arange(len(rows)) // 8)).startswith(
        "the rows that pass"
    )


@pytest.mark.parametrize("where", [None, "same", "different"])
def test_copies_stand_in_for_each_other_after_a_removal(warm, rng, where):
    rows, keys = rng.integers(0, 4, (60_000, 2)), rng.integers(0, 3, 60_000)
    queries, own = rng.random((2000, 2)) * 3, rng.integers(0, 3, 2000)
    model, is_left = ka.NearestNeighbors().fit(rows), np.arange(len(rows)) >= 100
    model.remove(range(100))
    passes = {None: True, "same": own[:40, None] == keys, "different": own[:40, None] != keys}[
        where
    ]
    measured = []
    pairs = Measure.pairs

    def counted(self, queries, references, ids):
        measured.append(ids.size)
        return pairs(self, queries, references, ids)

    with mock.patch.object(Measure, "pairs", counted):
        found = model.kneighbors(queries, where=where and getattr(ka, where)(keys, own))
    oracle.assert_same(
        [it[:40] for it in found], oracle.passing(rows, queries[:40], 5, passes & is_left)
    )
    assert sum(measured) < 100 * len(queries)


@pytest.mark.parametrize("count", [1, 3000])
def test_a_tree_skips_the_region_that_a_filter_refuses(warm, rng, count):
    rows, queries = rng.random((50_000, 2)), rng.random((count, 2)) / 10
    is_left = rows[:, 0] > 0.2
    model = ka.NearestNeighbors().fit(rows).remove(np.flatnonzero(~is_left))
    with forced(named("k-d tree")):
        for _ in range(60 if count == 1 else 1):
            found = model.kneighbors(queries)
    oracle.assert_same([it[:20] for it in found], oracle.passing(rows, queries[:20], 5, is_left))
    (screen,) = model._fitted.index.segments[0].cache.screens.values()
    assert screen.key_ranges.ranges.size
    assert screen.key_ranges.refused < 2 * len(rows)


@pytest.mark.parametrize(
    "asked", ["a tenant with a long name", ["ann", "bo"] * 100_000], ids=["one", "many"]
)
def test_the_queries_keys_keep_to_the_working_memory(asked):
    queries, tenants = np.zeros((200_000, 1), np.float32), ["ann", "a tenant with a long name"] * 5
    model = ka.NearestNeighbors(1, working_memory=8).fit(X[:10, :1])
    where = ka.same(tenants, asked)
    peak = peak_bytes(lambda: model.kneighbors(queries, return_distance=False, where=where))
    assert peak < 12 * 2**20
