"""`remove`: other rows keep their numbers, and nothing is left of those that go."""

import pickle
import threading

import hypothesis
import hypothesis.strategies as st
import numpy as np
import oracle
import pytest
import scipy.sparse

import knn_array as ka

RNG = np.random.default_rng(0)
X, Q, Y = RNG.standard_normal((300, 5)), RNG.standard_normal((9, 5)), RNG.integers(0, 3, 300)


def check(model, given, left):
    distances, indices = oracle.passing(X[:given], Q, 3, left[:given])
    oracle.assert_same(model.kneighbors(Q), (distances, indices))
    np.testing.assert_array_equal(model.predict(Q), oracle.vote(Y[indices], distances))
    assert model.kneighbors_graph(Q).shape == (9, given)
    numbers = np.flatnonzero(left[:given])
    oracle.assert_same(model.fitted_rows(), (X[numbers], numbers))
    assert model.n_samples_fit_ == len(numbers)
    own = oracle.passing(X[:given], None, 3, left[:given])
    oracle.assert_same(model.kneighbors(), (array[numbers] for array in own))
    expected = oracle.passing(X[:given], Q, 3, (left & (Y != 1))[:given])
    alike = oracle.passing(X[:given], None, 3, left[:given] & (Y[:given, None] == Y[:given]))
    for keys in (Y[:given], Y[numbers]):  # for each number given out, or each row that is left
        oracle.assert_same(model.kneighbors(Q, where=ka.different(keys, 1)), expected)
        oracle.assert_same(model.kneighbors(where=ka.same(keys)), (a[numbers] for a in alike))


@hypothesis.settings(max_examples=3)
@hypothesis.given(seed=st.integers(0, 2**32))
def test_any_history(on, seed):
    rng, given, left = np.random.default_rng(seed), 100, np.ones(300, bool)
    model = ka.KNeighborsClassifier(3, device=on.device).fit(X[:100], Y[:100])
    for _ in range(5):
        going = rng.choice(np.flatnonzero(left[:given]), rng.integers(0, 20))
        left[going], more = False, slice(given, given := given + int(rng.integers(1, 20)))
        model.remove(going).partial_fit(X[more], Y[more])
        model = pickle.loads(pickle.dumps(model)) if rng.random() < 0.3 else model
        check(model, given, left)


@pytest.mark.parametrize("numbers", [[5, 300], [5, -1], [5, 7], [5.0], np.arange(300) == 5, ["5"]])
def test_unknown_numbers_change_nothing(numbers):
    model = ka.KNeighborsClassifier(3).fit(X, Y).remove(7)
    with pytest.raises((ValueError, TypeError), match="row_numbers_"):
        model.remove(numbers)
    check(model, 300, np.arange(300) != 7)


@pytest.mark.parametrize(
    "kind", [ka.KNeighborsClassifier, ka.KNeighborsRegressor, ka.LocalOutlierFactor]
)
def test_a_pickle_holds_nothing_of_a_removed_row(kind):
    y = np.where(np.arange(300) == 7, 123456789, Y)
    model = kind().fit(X, y)
    secrets = X[7, :1].tobytes(), y[7:8].tobytes(), (1.0 * y[7:8]).tobytes()
    assert secrets[0] in pickle.dumps(model)
    stored = pickle.dumps(model.remove([7]))
    assert not any(secret in stored for secret in secrets)


def test_memory_is_reclaimed():
    model = ka.NearestNeighbors().fit(X[:100])
    for row in range(100, 300):
        model.remove(row - 100).partial_fit(X[row : row + 1])
        assert model._fitted.index.count <= 135


def test_every_row_can_go_and_others_come():
    model = ka.KNeighborsClassifier(3).fit(X[:50], Y[:50]).remove(range(50))
    radial = (
        ka.RadiusNeighborsClassifier(outlier_label="most_frequent").fit(X, Y).remove(range(300))
    )
    for empty in (model, radial):
        with pytest.raises(ValueError, match="no rows left"):
            empty.predict(Q)
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[50:], Y[50:])
    check(model, 300, np.arange(300) >= 50)


@pytest.mark.parametrize("going", [range(3), range(150)], ids=["hidden", "compacted"])
def test_sparse_rows_radii_and_balanced_classes(going):
    rows, first = scipy.sparse.hstack([X, scipy.sparse.csr_array((300, 90))], "csr"), len(going)
    make = ka.RadiusNeighborsClassifier(2.5, class_weight="balanced", outlier_label="most_frequent")
    expected = make.fit(rows[first:], Y[first:]).predict_proba(rows[:9])
    graph = make.radius_neighbors_graph(rows[:9])
    model = make.fit(rows, Y).remove(going)
    np.testing.assert_array_equal(model.predict_proba(rows[:9]), expected)
    np.testing.assert_array_equal(
        model.radius_neighbors_graph(rows[:9]).indices, graph.indices + first
    )


def test_beside_readers_and_other_writers():
    model, faults = ka.KNeighborsRegressor(1).fit(X, np.arange(300.0)), []

    def write(first):
        for row in range(first, 200, 2):
            model.remove([row])

    def read():
        while any(writer.is_alive() for writer in writers):
            if not np.array_equal(model.predict(X[200:]), np.arange(200, 300)):
                faults.append("a row lost its target")
            if not np.array_equal(model.kneighbors(X[200:])[1][:, 0], np.arange(200, 300)):
                faults.append("a row lost its number")

    writers = [threading.Thread(target=write, args=(first,)) for first in (0, 1)]
    for thread in (threads := [*writers, threading.Thread(target=read)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert not faults
    assert model.row_numbers_.tolist() == list(range(200, 300))


def test_a_class_goes_with_its_last_row():
    labels = np.array(["ann", "bo", "cy"])[np.where(np.arange(300) < 2, 0, 1 + Y % 2)]
    model = ka.KNeighborsClassifier().partial_fit(X, labels, classes=["al", "ann", "bo", "cy"])
    assert model.remove(0).classes_.tolist() == ["al", "ann", "bo", "cy"]
    assert model.remove(1).classes_.tolist() == ["al", "bo", "cy"]
    expected = ka.KNeighborsClassifier().fit(X[2:], labels[2:]).predict_proba(Q)
    np.testing.assert_array_equal(model.set_params(device="cpu").predict_proba(Q)[:, 1:], expected)


@pytest.mark.parametrize("going", [[3], range(100)], ids=["hidden", "compacted"])
def test_a_graph_of_the_rows_that_are_left_under_their_own_keys(going):
    model, left = ka.NearestNeighbors().fit(X).remove(going), ~np.isin(np.arange(300), going)
    expected = oracle.passing(X, X[left], 2, left & (Y[left, None] == Y))[1]
    for keys in (Y, Y[left]):
        graph = ka.kneighbors_graph(model, 2, include_self=True, where=ka.same(keys))
        np.testing.assert_array_equal(graph.indices, expected.ravel())
        graph = ka.radius_neighbors_graph(model, 0, include_self=True, where=ka.same(keys))
        np.testing.assert_array_equal(graph.indices, np.flatnonzero(left))


@pytest.mark.parametrize("first_to_go", [0, 49])
def test_every_row_of_a_memory_map_can_go(tmp_path, first_to_go):
    np.save(tmp_path / "rows.npy", X[:50])
    model = ka.KNeighborsClassifier(3).fit(np.load(tmp_path / "rows.npy", "r"), Y[:50])
    model.remove(range(first_to_go)).remove(range(first_to_go, 50)).partial_fit(X[50:], Y[50:])
    check(model, 300, np.arange(300) >= 50)
