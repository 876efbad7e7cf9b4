"""Input as users have it gives the clean answer, or an error with the cause and the remedy."""

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import knn_array as ka

ROWS = np.random.default_rng(0).integers(0, 100, (300, 9))
X, Y, Q = ROWS[:, :3].astype(float), ROWS[:, 3] % 3, ROWS[:7, 4:7].astype(float)


def mapped(rows, folder):
    path = folder / f"{len(rows)}.npy"
    np.save(path, rows.astype(">f4"))
    return np.load(path, mmap_mode="r")


def unaligned(rows):
    return np.frombuffer(b"\0" + rows.astype(float).tobytes(), float, offset=1).reshape(rows.shape)


FORMS = {
    **{
        dtype: lambda rows, _, dtype=dtype: rows.astype(dtype)
        for dtype in ("i1", "u1", "i2", "u4", "u8", "f2", "f4", ">f8", ">i4", "longdouble", "O")
    },
    "fortran": lambda rows, _: np.asfortranarray(rows, float),
    "strided": lambda rows, _: np.repeat(rows.astype("f4"), 2, axis=1)[:, ::2],
    "reversed": lambda rows, _: rows[::-1].astype("f4")[::-1],
    "unaligned": lambda rows, _: unaligned(rows),
    "list": lambda rows, _: rows.tolist(),
    "list of rows": lambda rows, _: list(rows),
    "unmasked": lambda rows, _: np.ma.array(rows),
    "pandas": lambda rows, _: pd.DataFrame(rows).astype({0: "Int64", 1: "float32", 2: "category"}),
    "polars": lambda rows, _: pl.DataFrame(rows),
    "memory map": mapped,
}


@pytest.mark.parametrize("algorithm", ["portable", "tuned"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_answer(form, algorithm, tmp_path):
    for width, metric in ((3, "euclidean"), (9, "cosine"), (9, "manhattan")):
        references, queries = ROWS[:280, :width], ROWS[280:, :width]
        given = [FORMS[form](rows, tmp_path) for rows in (references, queries)]
        expected = oracle.kneighbors(references, queries, 4, metric)
        oracle.assert_same(ka.kneighbors(*given, 4, metric=metric, algorithm=algorithm), expected)
        model = ka.NearestNeighbors(4, metric=metric, algorithm=algorithm).fit(given[0])
        oracle.assert_same(model.kneighbors(given[1]), expected)


@pytest.mark.parametrize("dtype", ["f2", ">f8", "u2", "bool"])
def test_host_dtypes_reach_a_device(away, dtype):
    references, queries = (X % 7).astype(dtype), (Q % 7).astype(dtype)
    found = ka.kneighbors(references, queries, 4, device=away.device)
    oracle.assert_same(found, oracle.kneighbors(references, queries, 4))


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_and_jax(library, dtype):
    xp = pytest.importorskip(library)
    references, queries = (xp.asarray(rows, dtype=getattr(xp, dtype)) for rows in (X, Q))
    if library == "torch":
        references.requires_grad_()
    found = ka.kneighbors(references, queries, 4)
    assert {type(array) for array in found} == {type(queries)}
    oracle.assert_same([a.tolist() for a in found], oracle.kneighbors(X, Q, 4))
    model = ka.KNeighborsClassifier().fit(references, xp.asarray(Y))
    assert type(model.predict(queries)) is type(queries)
    assert model.predict(queries).tolist() == ka.knn_classify(X, Y, Q, 5).tolist()
    assert ka.knn_classify(references, Y, queries[0], 5).shape == ()
    assert type(model.kneighbors().indices) is type(queries)


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["b", "a", "ü"]),
        np.array([b"x", b"y", b"z"]),
        np.array([-(2**62), 5, 2**62 + 1]),
        np.array([2**63 + 1, 5, 2**63 + 2], np.uint64),
        np.array([1.0, -2.0, 7.0], np.float32),
        np.array([True, False, True]),
        np.array(["2020-01-01", "1999-05-05", "2021-01-01"], "datetime64[D]"),
        np.array([1, "1", (1, 2)], object),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_come_back_unchanged(on, classes):
    labels = classes[Y]
    model = ka.KNeighborsClassifier(1, device=on.device).fit(ROWS, labels)
    for predicted in (
        model.predict(ROWS),
        ka.knn_classify(ROWS, labels, ROWS, 1, device=on.device),
    ):
        assert predicted.dtype == labels.dtype
        assert predicted.tolist() == labels.tolist()
    assert model.score(ROWS, labels) == 1


@pytest.mark.parametrize(
    "wrap", [list, pd.Series, pd.Categorical, pl.Series, lambda y: pd.array(y, "string")]
)
def test_label_containers(wrap):
    labels = [f"class {y}" for y in Y]
    assert ka.KNeighborsClassifier(1).fit(ROWS, wrap(labels)).predict(ROWS).tolist() == labels


def test_a_mixed_list_of_labels_is_not_turned_into_text():
    assert ka.knn_classify([[0], [1]], [1, "a"], [[0], [1]], 1).tolist() == [1, "a"]


def spoiled(value, dtype=float):
    rows = X.astype(dtype)
    rows[-1, -1] = value
    return rows


BAD_ROWS = {
    "NaN or missing": [
        spoiled(np.nan),
        spoiled(None, object),
        pd.DataFrame(spoiled(np.nan)).astype("Int64"),
    ],
    "infinity": [scipy.sparse.csr_array(spoiled(np.inf)), spoiled(-np.inf), spoiled(np.inf, "f2")],
    "overflow.*rescale": [spoiled(1e200)],
    "masked.*fill": [np.ma.masked_equal(X, X[0, 0])],
    "Complex": [X + 0j, spoiled(1j, object)],
    "text.*encode": [X.astype(str), spoiled("3", object)],
    "(time|date).*encode": [
        X.astype(int).astype("datetime64[s]"),
        pd.DataFrame(X).astype({0: "datetime64[s]"}),
    ],
    "2-D.*[Rr]eshape": [X[:, :, None], 5.0],
    "differ in length": [[[1, 2, 3], [1, 2]]],
    "feature": [X[:, :0]],
}


@pytest.mark.parametrize(
    ("message", "rows"), [(m, rows) for m, many in BAD_ROWS.items() for rows in many]
)
def test_bad_rows_are_refused_and_leave_the_model_as_it_was(message, rows):
    model = ka.KNeighborsClassifier().fit(X, Y)
    before = model.predict_proba(Q)
    for call in (
        lambda: model.fit(rows, Y),
        lambda: model.partial_fit(rows, Y),
        lambda: model.predict(rows),
        lambda: ka.kneighbors(rows, Q, 1),
        lambda: ka.kneighbors(X, rows, 1),
        lambda: ka.pairwise_distances(rows, X),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    np.testing.assert_array_equal(model.predict_proba(Q), before)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
def test_bad_values_are_refused_on_every_device(on, value):
    for references, queries in ((spoiled(value), Q), (X, spoiled(value))):
        with pytest.raises(ValueError, match=r"NaN|infinity|overflow"):
            ka.kneighbors(on(references), on(queries), 1)


@pytest.mark.parametrize(
    ("message", "y"),
    [
        ("missing labels", np.where(Y == 0, np.nan, Y)),
        ("missing labels", [None, *"ab" * 149, "c"]),
        ("missing labels", [float("nan"), *"ab" * 149, "c"]),
        ("missing labels", pd.array([None, *"ab" * 149, "c"], "string")),
        ("missing labels", np.ma.masked_equal(Y, 0)),
        ("300 rows, but 299", Y[1:]),
        ("regressor", Y + 0.5),
        ("requires y", None),
    ],
)
def test_bad_labels_are_refused(message, y):
    model = ka.KNeighborsClassifier().fit(Q, range(7))
    with pytest.raises(ValueError, match=message):
        model.fit(pd.DataFrame(X, columns=list("abc")), y)
    assert model.n_samples_fit_ == 7
    assert not hasattr(model, "feature_names_in_")


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("below 1", {"n_neighbors": 0}),
        ("not an integer", {"n_neighbors": 2.5}),
        ("not an integer", {"n_neighbors": True}),
        ("301 exceeds the 300 fitted rows.*lower", {"n_neighbors": 301}),
        ("weights='near' is unknown; choose from", {"weights": "near"}),
        ("metric='euclid' is unknown", {"metric": "euclid"}),
        ("algorithm='fast' is unknown", {"algorithm": "fast"}),
        ("tie_break", {"tie_break": "random"}),
        ("device='gpu' is unknown", {"device": "gpu"}),
        ("p=0 is out of range", {"p": 0}),
        ("p=nan is out of range", {"p": np.nan}),
        ("temperature", {"temperature": 0}),
        ("n_jobs", {"n_jobs": 0}),
        ("working_memory", {"working_memory": -1}),
        ("overflow", {"p": 200}),
        ("overflow", {"p": 0.001}),
        ("takes p, w", {"metric_params": {"V": 1}}),
        ("negative", {"metric_params": {"w": [1, -1, 1]}}),
        ("negative", {"class_weight": {0: -1}}),
        ("negative", {"weights": lambda d: -d}),
        ("one weight for each", {"weights": lambda d: d[:, 0]}),
        ("does not hold", {"class_weight": {"0": 2}}),
        ("softmax", {"metric": "inner_product", "weights": "distance"}),
        ("variance of 0", {"metric": "seuclidean", "metric_params": {"V": [1, 0, 1]}}),
        ("positive definite", {"metric": "mahalanobis", "metric_params": {"V": np.ones((3, 3))}}),
        ("latitude", {"metric": "haversine"}),
        ("square", {"metric": "precomputed"}),
    ],
)
def test_bad_options_are_refused(message, options):
    with pytest.raises((ValueError, TypeError), match=message):
        ka.KNeighborsClassifier(**options).fit(X, Y).predict(Q)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("2 features, but the references have 3", lambda: ka.kneighbors(X, Q[:, :2], 1)),
        ("300 exceeds the 299 other", lambda: ka.kneighbors(X, None, 300)),
        ("0 sample", lambda: ka.kneighbors(X[:0], Q, 1)),
        ("NaN", lambda: ka.top_k([1, np.nan], 1)),
        ("3 exceeds the 2", lambda: ka.top_k([1, 2], 3)),
        ("pass them too", lambda: ka.vote([[1]], weights="distance")),
        ("one for each label", lambda: ka.vote([[1]], [[1, 2]])),
        ("negative", lambda: ka.vote([[1]], [[-1]], weights="distance")),
        ("negative", lambda: ka.KNeighborsClassifier().fit(X, Y, sample_weight=-Y)),
        ("radius=-1", lambda: ka.NearestNeighbors(radius=-1).fit(X)),
        ("not fitted", lambda: ka.KNeighborsClassifier().predict(Q)),
    ],
)
def test_bad_calls_are_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("columns", [list("abc"), [0, 1, 2]])
def test_columns_in_another_order_are_refused(columns):
    frame = pd.DataFrame(X, columns=columns)
    model, swapped = ka.KNeighborsClassifier().fit(frame, Y), frame[columns[::-1]]
    for call in (
        lambda: model.predict(swapped),
        lambda: ka.kneighbors(frame, swapped, 1),
        lambda: ka.kneighbors(frame, swapped.iloc[0], 1),
    ):
        with pytest.raises(ValueError, match="same order"):
            call()


def test_arrays_on_a_device_without_float64_are_searched_on_the_host():
    import array_api_strict as xp

    device = xp.Device("no_float64")
    rows = X.astype("f4")
    given = xp.asarray(rows, device=device)
    for found in (ka.kneighbors(given, given, 2), ka.kneighbors(rows, rows, 2, device=device)):
        assert type(found.distances) is np.ndarray
        oracle.assert_same(found, oracle.kneighbors(rows, rows, 2))


@pytest.mark.parametrize("layout", ["C", "F", "strided"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_bad_value_is_found_anywhere_in_a_large_block(rng, layout, dtype):
    for cell in ((0, 0), (200, 30), (400, 60), (400, 0)):
        rows = np.asarray(rng.random((401, 99)), dtype, "F" if layout == "F" else "C")
        rows = rows[:, :61] if layout == "strided" else rows[:, :61].copy("K")
        rows[cell] = np.nan
        with pytest.raises(ValueError, match="NaN"):
            ka.NearestNeighbors(copy=False).fit(rows)
