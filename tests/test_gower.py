"""The Gower distance on raw tables, and the other metrics that take weights by feature."""

import datetime
import pickle
import zoneinfo
from decimal import Decimal

import dask.array as da
import narwhals as nw
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from routes import forced, named
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.model_selection import KFold, LeaveOneOut, cross_val_score

import knn_array as ka
from knn_array.devices.origins import on_host

GOWER = {"metric": "gower"}
DAY = datetime.datetime(2024, 1, 1)
IS_NUMBER = [True, True, False, False, False, True, True]


def records(seed, count, gaps=0.15):
    """Rows of Python values: an age, a pay, a town, a grade, a flag, a time and a constant."""
    rng = np.random.default_rng(seed)
    rows = [
        [
            int(rng.integers(18, 40 + 20 * seed % 50)),
            float(rng.lognormal()),
            f"town {rng.integers(4 + seed % 3)}",
            "abc"[rng.integers(3)],
            bool(rng.integers(2)),
            DAY + datetime.timedelta(hours=int(rng.integers(500))),
            seed % 2,
        ]
        for _ in range(count)
    ]
    return [[None if rng.random() < gaps else cell for cell in row] for row in rows]


def by_hand(queries, references, weights=(1,) * 7):
    """The definition, on Python values."""
    columns = [[it for it in column if it is not None] for column in zip(*references, strict=True)]
    spans = [
        max(it) - min(it) if number else 0 for it, number in zip(columns, IS_NUMBER, strict=True)
    ]

    def distance(query, row):
        total = shared = 0.0
        for a, b, span, weight in zip(query, row, spans, weights, strict=True):
            if a is not None and b is not None:
                total += weight * (min(1.0, abs(a - b) / span) if span else float(a != b))
                shared += weight
        return total / shared if shared else np.inf

    return np.array([[distance(query, row) for row in references] for query in queries])


def named_columns(rows):
    return dict(
        zip(
            ["age", "pay", "town", "grade", "flag", "seen", "constant"],
            map(list, zip(*rows, strict=True)),
            strict=True,
        )
    )


def typed_pandas(rows):
    types = {"age": "Int64", "town": "string", "grade": "category", "flag": "boolean"}
    frame = pd.DataFrame(named_columns(rows)).astype(types)
    return frame.assign(seen=frame.seen.astype("M8[ns]"))


def arrow_with_dictionary(rows):
    table = pa.table(named_columns(rows))
    return table.set_column(3, "grade", table["grade"].dictionary_encode())


FORMS = {
    "lists": list,
    "objects": lambda rows: np.array(rows, object),
    "pandas": lambda rows: pd.DataFrame(named_columns(rows)),
    "pandas of objects": lambda rows: pd.DataFrame(named_columns(rows), dtype=object),
    "pandas with types": typed_pandas,
    "pandas on Arrow": lambda rows: pa.table(named_columns(rows)).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "polars": lambda rows: pl.DataFrame(named_columns(rows)),
    "polars with types": lambda rows: pl.DataFrame(named_columns(rows)).cast(
        {"town": pl.Categorical, "grade": pl.Enum(list("cba"))}
    ),
    "Arrow": arrow_with_dictionary,
    "Arrow batch": lambda rows: pa.record_batch(named_columns(rows)),
}
frame = FORMS["pandas"]
X, Q = [*records(0, 150), [None] * 7], [*records(5, 30), [None] * 7]
Y = np.arange(len(X)) % 3
MATRIX = by_hand(Q, X)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("many_rows", [0, 10**9])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table(monkeypatch, form, many_rows):
    monkeypatch.setattr("knn_array.core.cells.MANY_ROWS", many_rows)
    model = ka.NearestNeighbors(**GOWER).fit(FORMS[form](X))
    for other in FORMS.values():
        found = ka.pairwise_distances(other(Q), FORMS[form](X), **GOWER)
        np.testing.assert_array_equal(found, MATRIX)
        oracle.assert_same(model.kneighbors(other(Q)), oracle.ranked(MATRIX, 5))
    # In a table of one row, a column with only a gap may have any type.
    for row in (0, 1, 2, -1):
        found = model.kneighbors(pd.DataFrame(named_columns([Q[row]])))
        oracle.assert_same(found, oracle.ranked(MATRIX[[row]], 5))


def test_the_same_bits_on_every_device(way):
    weights = [0.3, 2, 0, 1, 1e-3, 7, 1]
    matrix = by_hand(Q, X, weights)
    options = {"device": way.device, "metric_params": {"w": weights}, **GOWER}
    np.testing.assert_array_equal(ka.pairwise_distances(frame(Q), frame(X), **options), matrix)
    found = ka.kneighbors(frame(X), frame(Q), 9, algorithm=way.algorithm, **options)
    oracle.assert_same(found, oracle.ranked(matrix, 9))


@pytest.mark.parametrize("most_unresolved", [0, np.inf], ids=["float32", "int16"])
@given(seed=st.integers(0, 2**32))
def test_the_screen_on_ties_gaps_and_extreme_weights(monkeypatch, most_unresolved, seed):
    monkeypatch.setattr("knn_array.screens.sparse.gower.MOST_UNRESOLVED", most_unresolved)
    rng = np.random.default_rng(seed)
    gaps = rng.choice([0, 0.2, 0.8])
    references, queries = (
        [*records(seed, 300, gaps), *records(seed, 1, 0)],
        records(seed + 1, 70, gaps),
    )
    weights = (
        rng.choice([0, 1, 0.7 if most_unresolved else 1e-9, 3.3], 7) + np.eye(7)[rng.integers(7)]
    )
    k = int(rng.choice([1, 5, 250]))
    with forced(named("Gower screen")):
        found = ka.kneighbors(references, queries, k, metric_params={"w": weights}, **GOWER)
    oracle.assert_same(found, oracle.ranked(by_hand(queries, references, weights), k))


def test_the_screen_on_more_categories_than_int16_has_steps(rng):
    rows = np.c_[rng.integers(0, 200_000, (900, 2)) // [1, 3000], rng.random(900)]
    matrix = (rows[:70, None, :2] != rows[:, :2]).sum(axis=2) + abs(rows[:70, 2:] - rows[:, 2])
    with forced(named("Gower screen")):
        found = ka.kneighbors(rows, rows[:70], 9, metric_params={"ranges": [0, 0, 1]}, **GOWER)
    oracle.assert_same(found, oracle.ranked(matrix / 3, 9))


def test_weights_by_name():
    expected = by_hand(Q, X, [1, 0, 3, 1, 1, 1, 1])
    for w in ({"town": 3, "pay": 0}, pd.Series({"town": 3, "pay": 0})):
        options = {"metric_params": {"w": w}, **GOWER}
        np.testing.assert_array_equal(
            ka.pairwise_distances(frame(Q), frame(X), **options), expected
        )
        model = ka.NearestNeighbors(**options).fit(frame(X))
        oracle.assert_same(model.kneighbors(frame(Q)), oracle.ranked(expected, 5))
    with pytest.raises(ValueError, match=r"w names \['twn'\]"):
        ka.NearestNeighbors(metric_params={"w": {"twn": 3}}, **GOWER).fit(frame(X))
    with pytest.raises(ValueError, match="w is all zero"):
        ka.NearestNeighbors(metric_params={"w": [0] * 7}, **GOWER).fit(frame(X))


@pytest.mark.parametrize(
    "values",
    [
        [datetime.date(2024, 1, day) for day in (1, 2, 5)],
        [datetime.timedelta(minutes=it) for it in (1, 2, 5)],
        [datetime.time(it) for it in (1, 2, 5)],
        [datetime.datetime(2024, 1, it, tzinfo=datetime.UTC) for it in (1, 2, 5)],
        [Decimal(it) for it in "125"],
    ],
    ids=lambda values: type(values[0]).__name__,
)
@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, pa.table])
def test_other_columns_that_have_a_range(form, values):
    table = form({"a": [*values, None]})
    found = ka.pairwise_distances(table, **GOWER)[0]
    np.testing.assert_array_equal(found, [0, 0.25, 1, np.inf])
    rows = ka.NearestNeighbors(1, **GOWER).fit(table).fitted_rows()[0]
    np.testing.assert_array_equal(ka.pairwise_distances(rows, table, **GOWER)[0], found)


def test_numbers_that_are_declared_as_categories_only_match_or_differ():
    codes = pd.DataFrame({"zip": pd.Categorical([1, 2, 9])})
    np.testing.assert_array_equal(
        ka.pairwise_distances([[2], [7]], codes, **GOWER), [[1, 0, 1], [1, 1, 1]]
    )
    np.testing.assert_array_equal(
        ka.pairwise_distances(codes, [[1], [5]], **GOWER)[1], [0.25, 0.75]
    )


def test_arrays_of_numbers(on, rng):
    rows = np.where(rng.random((60, 4)) < 0.2, np.nan, rng.integers(0, 3, (60, 4)) * 0.7)
    expected = oracle.kneighbors(rows[10:], rows[:10] * 2, 5, "gower")
    model = ka.NearestNeighbors(**GOWER).fit(on(rows[10:]))
    oracle.assert_same(on.found(model.kneighbors(on(rows[:10] * 2))), expected)
    oracle.assert_same(
        on.found(ka.kneighbors(on(rows[10:]), on(rows[:10] * 2), 5, **GOWER)), expected
    )
    for form in (scipy.sparse.csr_array, lambda it: da.from_array(it, chunks=20)):
        oracle.assert_same(model.fit(form(rows[10:])).kneighbors(rows[:10] * 2), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age": "old"}, "Column 'age' of X holds text, but the references have numbers"),
        ({"town": 3}, "Column 'town' of X holds numbers, but the references' values are text"),
        ({"seen": pd.Timestamp(DAY, tz="UTC")}, "holds times with a zone, but"),
        ({"pay": np.inf}, "Column 'pay' of X contains infinity"),
        ({"town": [[1]] * len(Q)}, "Column 'town' of X holds lists"),
    ],
)
def test_a_column_of_another_kind_is_refused(change, message):
    model = ka.NearestNeighbors(**GOWER).fit(frame(X))
    for call in (model.kneighbors, model.partial_fit):
        with pytest.raises((ValueError, TypeError), match=message):
            call(frame(Q).assign(**change))
    assert model.n_samples_fit_ == len(X)


def test_text_under_another_metric_points_to_gower():
    with pytest.raises(ValueError, match='metric="gower"'):
        ka.NearestNeighbors().fit(frame(X))


def test_added_rows_bring_categories_and_keep_the_ranges():
    model = ka.NearestNeighbors(3, **GOWER).fit([[0, "a"], [4, "b"]])
    model.partial_fit([[100, "secret"], [2, "new"], [3, "new"]])
    oracle.assert_same(model.kneighbors([[2, "new"]]), ([[0, 0.125, 0.75]], [[3, 4, 0]]))
    stored = pickle.dumps(model.remove([2]))
    assert b"secret" not in stored
    loaded = pickle.loads(stored)
    oracle.assert_same(loaded.kneighbors([[2, "new"]]), ([[0, 0.125, 0.75]], [[3, 4, 0]]))
    assert loaded.fitted_rows()[0].tolist() == [[0, "a"], [4, "b"], [2, "new"], [3, "new"]]


def test_the_other_estimators_and_graphs():
    table = frame(X[:-1])
    matrix, y = by_hand(X[:-1], X[:-1]), Y[:-1]
    for make in (
        ka.KNeighborsClassifier,
        ka.KNeighborsRegressor,
        lambda **it: ka.RadiusNeighborsClassifier(0.4, outlier_label=0, **it),
        lambda **it: ka.LocalOutlierFactor(novelty=True, **it),
    ):
        expected = (
            make(metric="precomputed").fit(np.minimum(matrix, 9), y).predict(np.minimum(matrix, 9))
        )
        np.testing.assert_array_equal(make(**GOWER).fit(table, y).predict(table), expected)
    expected = oracle.ranked(matrix, 4)[1].ravel()
    for source in (table, ka.NearestNeighbors(**GOWER).fit(table)):
        graph = ka.kneighbors_graph(source, 4, include_self=True, **GOWER)
        np.testing.assert_array_equal(graph.indices, expected)
    graph = ka.KNeighborsTransformer(symmetric="either", **GOWER).fit_transform(table)
    assert (graph != graph.T).nnz == 0
    assert ka.plot_decision_boundary(
        ka.KNeighborsClassifier(**GOWER).fit(table, y),
        table,
        y,
        features=("age", "pay"),
        resolution=9,
    ).images


@pytest.mark.parametrize("cv", [KFold(3), LeaveOneOut()])
@pytest.mark.parametrize("form", ["pandas", "polars", "Arrow", "lists"])
def test_each_fold_learns_its_own_ranges(cv, form):
    options = {"metric_params": {"w": np.arange(7)}, **GOWER}
    model = ka.KNeighborsClassifierCV([3], cv=cv, **options).fit(FORMS[form](X[:24]), Y[:24])
    scores = cross_val_score(ka.KNeighborsClassifier(3, **options), frame(X[:24]), Y[:24], cv=cv)
    assert model.best_score_ == pytest.approx(scores.mean(), abs=1e-15)


def test_imputing_takes_means_of_numbers_and_votes_on_categories():
    imputer = ka.KNNImputer(n_neighbors=3, **GOWER).set_output(transform="pandas")
    filled = imputer.fit(frame(X)).transform(frame(Q)).to_numpy()
    for query, row, distances in zip(Q[:-1], filled, MATRIX, strict=False):
        for j, (cell, ours) in enumerate(zip(query, row, strict=True)):
            donors = [X[i][j] for i in np.argsort(distances, stable=True) if X[i][j] is not None][
                :3
            ]
            if cell is not None:
                assert ours == cell
            elif j == 5:
                mean = DAY + sum((it - DAY for it in donors), datetime.timedelta()) / 3
                assert abs(ours - mean) <= datetime.timedelta(microseconds=1)
            elif IS_NUMBER[j]:
                assert ours == pytest.approx(np.mean(donors))
            else:
                assert ours == max(sorted(donors), key=donors.count)
    assert filled[-1, 2] == frame(X).town.mode()[0]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_weighted_hamming_and_nan_euclidean(way, rng, form):
    rows, w = (
        rng.integers(0, 3, (90, 12)) * (rng.random((90, 12)) < 0.3),
        rng.integers(0, 9, 12) / 4,
    )

    def check(metric, rows, expected):
        options = {"metric": metric, "metric_params": {"w": w}, "device": way.device}
        found = ka.kneighbors(form(rows), form(rows[:9]), 90, algorithm=way.algorithm, **options)
        found = np.take_along_axis(on_host(found[0]), np.argsort(on_host(found[1])), 1)
        np.testing.assert_allclose(found, expected, rtol=1e-14)

    for codes in (rows, rows > 0):
        check("hamming", codes, cdist(codes[:9], codes, "hamming", w=w))
    rows = np.where(rng.random(rows.shape) < 0.2, np.nan, rows)
    squares = (rows[:9, None] - rows) ** 2
    expected = np.sqrt(np.nansum(w * squares, 2) / (w * (squares >= 0)).sum(2) * w.sum())
    for scale in (1, 1e-200):
        check("nan_euclidean", rows * scale, expected * scale)


@pytest.mark.parametrize("library", [pd, pl])
def test_dates_and_numbers_that_a_csv_reader_left_as_text_are_refused(tmp_path, library):
    days = [str(DAY.date() + datetime.timedelta(it)) for it in range(40)]
    columns = {"day": days, "pay": ["?", *range(39)], "rate": ["n/a?", *np.arange(39) / 4]}
    pd.DataFrame(columns).to_csv(tmp_path / "table.csv", index=False)
    table = library.read_csv(tmp_path / "table.csv")
    for name, found in ("day", "dates"), ("pay", "numbers.* beside '[?]'"), ("rate", "numbers"):
        with pytest.raises(ValueError, match=f"'{name}' of X is text that holds {found}.*Parse"):
            ka.NearestNeighbors(**GOWER).fit(table[[name]])
    # Codes, and columns that are declared as categories, only match or differ.
    codes = pd.DataFrame({"zip": [f"{it:05}" for it in range(40)], "day": pd.Categorical(days)})
    np.testing.assert_array_equal(ka.pairwise_distances(codes, **GOWER), 1 - np.eye(40))


def zoned(hour, offset):
    return datetime.time(hour, tzinfo=datetime.timezone(datetime.timedelta(hours=offset)))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (pa.table({"a": pa.array([*"aab" * 99], pa.string_view())}), [0, 0, 1]),
        (pa.table({"a": [0, 2**59 + 1, 2**60 + 1, None]}), [0, 0.5, 1]),
        (pl.DataFrame({"a": [0, 2**99, 2**100]}, {"a": pl.Int128}), [0, 0.5, 1]),
        (pa.table({"a": pa.array(["a", "b", None]).dictionary_encode("encode")}), [0, 1, np.inf]),
        (pd.DataFrame({"a": pd.period_range("2020-01-01", periods=3, freq="W")}), [0, 0.5, 1]),
        (pd.DataFrame({"a": pd.arrays.SparseArray([0, 1, 2]), "b": list("xxy")}), [0, 0.25, 1]),
        (pl.DataFrame({"a": [[0, 1], [1, 1], [2, 3]]}), [0, 0.25, 1]),
        ([[zoned(12, 0)], [zoned(13, 1)], [zoned(13, 0)]], [0, 0, 1]),
        ([[np.datetime64(DAY)], [datetime.date(2024, 1, 2)], [DAY.replace(day=3)]], [0, 0.5, 1]),
        (np.ma.masked_equal([[0], [2], [9]], 9), [0, 1, np.inf]),
    ],
)
def test_less_usual_columns(table, expected):
    np.testing.assert_array_equal(ka.pairwise_distances(table, **GOWER)[0, :3], expected)


def test_declared_categories_survive_every_step():
    table = pd.DataFrame({"zip": pd.Categorical([2**60, 2**60 + 1, 7, None]), "x": [0, 0, 0, 0]})
    found = ka.pairwise_distances(pd.DataFrame({"zip": [2**60 + 1], "x": 0}), table, **GOWER)
    assert found.tolist() == [[0.5, 0, 0.5, 0]]
    model = ka.NearestNeighbors(1, **GOWER)
    for source in (ka.KNNImputer(**GOWER).fit_transform(table), clone(model).fit(table)):
        assert model.fit(source).effective_metric_params_["ranges"].tolist() == [0, 0]
    rows = ((1, "a"), (2, "b"), (100, "a"), (3, "a")) * 5
    model = ka.KNeighborsClassifierCV(**GOWER).fit(rows, [0, 1] * 10).best_estimator_
    assert model.effective_metric_params_["ranges"].tolist() == [99, 0]


def test_ranges_by_name_or_for_some_columns():
    table = pd.DataFrame({"a": [0, 1], "b": [0, 10]})
    for ranges in ({"b": 100}, pd.Series({"b": 100, "a": 1}), [None, 100]):
        assert ka.pairwise_distances(table, metric_params={"ranges": ranges}, **GOWER)[0, 1] == 0.55
    with pytest.raises(ValueError, match=r"w names \['aa'\]"):
        ka.pairwise_distances(table, metric_params={"w": pd.Series({"b": 0, "aa": 1})}, **GOWER)


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, pa.table])
def test_an_imputed_frame_keeps_its_library_and_its_kinds(form):
    oslo = zoneinfo.ZoneInfo("Europe/Oslo")
    columns = {
        "id": ["p", "q", "r"],
        "count": [1.0, 2.0, 3.0],
        "town": ["a", "a", "a"],
        "flag": [True, True, True],
        "day": [datetime.date(2024, 1, it) for it in (1, 2, 3)],
        "hour": [datetime.time(it) for it in (1, 2, 3)],
        "seen": [datetime.datetime(2024, 1, it, tzinfo=oslo) for it in (1, 2, 3)],
        "wait": [datetime.timedelta(it) for it in (1, 2, 3)],
    }
    gaps = {name: [it[0], it[1] if name == "id" else None, it[2]] for name, it in columns.items()}
    imputer = ka.KNNImputer(metric_params={"w": {"id": 0.5}}, **GOWER)
    filled = imputer.fit_transform(form(gaps | {"empty": [None] * 3}))
    assert type(filled) is type(form(columns))
    assert nw.from_native(filled).to_dict(as_series=False) == columns
    assert nw.from_native(filled).schema == nw.from_native(form(columns)).schema
    flagged = imputer.set_params(add_indicator=True).fit_transform(form(gaps))
    assert nw.from_native(flagged).columns == list(imputer.get_feature_names_out())
    rows = ka.KNNImputer(**GOWER).fit_transform(list(zip(*gaps.values(), strict=True)))
    assert rows[1].tolist() == [it[1] for it in columns.values()]


@pytest.mark.filterwarnings("error")
def test_a_row_of_gaps_is_an_outlier():
    rows = [[0, "a"], [1, "a"], [3, "b"], [7, "b"], [None, None]]
    assert ka.LocalOutlierFactor(2, **GOWER).fit_predict(rows).tolist() == [1, 1, 1, 1, -1]
