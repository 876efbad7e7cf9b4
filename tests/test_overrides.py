"""Each engine's faster form of a primitive gives the bits of its standard definition."""

import numpy as np
import pytest
from conftest import BACKENDS, Backend
from hypothesis import given, settings
from hypothesis import strategies as st

from knn_array.core.selection import ABSENT, Neighbors, all_padding
from knn_array.devices.device import HOST, standard
from knn_array.devices.origins import on_host
from knn_array.engines import engine_of


def size(rng, most):
    return int(np.exp(rng.uniform(0, np.log(most + 1))))


def table(rng, most=600):
    """Few or many ties, both signs, infinities, and sometimes rows already in order."""
    shape = size(rng, 40), size(rng, most)
    values = rng.integers(-rng.integers(2), rng.choice([3, 10**9]), shape) / 7 + rng.choice(
        [0, 1e-13]
    ) * rng.random(shape)
    values[rng.random(shape) < rng.choice([0, 0.2])] = np.inf
    return np.sort(values) if rng.random() < 0.3 else values


def whole(rng, *shape):
    """Their sums are exact, in any order."""
    return np.asarray(
        rng.integers(-9, 9, shape), rng.choice(["f4", "f8"]), order=rng.choice(["C", "F"])
    )


def ordered(rng):
    values = table(rng)
    ids = rng.permuted(np.indices(values.shape)[1] * 1000, axis=1)
    return (
        values,
        np.where(np.isinf(values) & (rng.random(values.shape) < 0.7), ABSENT, ids),
        size(rng, values.shape[1] + 2),
    )


def every_function(xp, a, b):
    sizes = xp.sqrt(xp.abs(a)) * 0.1 + xp.square(b) / 3.0 - 1.0 / b
    return xp.where((a < b) ^ (a >= 1.0), xp.maximum(sizes, b), -xp.minimum(a, 0.5)), (a != b) & (
        a > 0.0
    )


def votes(rng, least=0):
    weights, count = np.abs(table(rng, 200)).clip(0, 1e9), size(rng, 40)
    weights[:, -1] += least
    return rng.integers(0, count, weights.shape), weights if rng.random() < 0.7 else None, count


def limited(rng):
    values = whole(rng, size(rng, 400), size(rng, 200)).astype(rng.choice(["f2", "f4", "f8"]))
    values[-1, -1] = rng.choice([0, np.nan, -np.inf, 500, -500])
    return values, float(rng.choice([9, 499, 500, 1e150]))


def written(rng):
    values = table(rng, 9)
    ids = rng.integers(0, 99, values.shape)
    positions = np.sort(rng.permutation(50)[: len(values)])
    return (
        all_padding(HOST, 50, values.shape[1] + rng.integers(2)),
        positions,
        Neighbors(values, ids),
    )


ARGUMENTS = {
    "pick": lambda rng: (whole(rng, 5, 30), rng.integers(0, 30, (5, size(rng, 9)))),
    "read": lambda rng: (
        (whole(rng, 9, 7) * 1e-41).astype(rng.choice(["f4", "f8"])),
        rng.random((9, 2)) if rng.random() < 0.5 else None,
    ),
    "elementwise": lambda rng: (
        every_function,
        values := table(rng).clip(-9, 1e12),
        rng.random((len(values), 1)),
    ),
    "winners": lambda rng: (*votes(rng, least=0.1), str(rng.choice(["smallest", "nearest"]))),
    "unpacked": lambda rng: (rng.integers(0, 256, (3, 4, size(rng, 20)), np.uint8),),
    "ones_in": lambda rng: (rng.integers(0, 256, (3, 4, size(rng, 20)), np.uint8),),
    "clip": lambda rng: (table(rng), 0.1, 5.0),
    "squares": lambda rng: (whole(rng, 9, size(rng, 99)),),
    "left_to_right": lambda rng: (table(rng, 40),),
    "numbered": lambda rng: (
        rng.integers(rng.choice([0, -3]), size(rng, 120), size(rng, 3000)).astype(
            rng.choice(["i1", "u2", "i8", "f4", "?"])
        ),
    ),
    "by_hash": lambda rng: (rng.integers(-9, 9, size(rng, 500)) / 7,),
    "unsorted": lambda rng: (rng.random(50), rng.permutation(50)),
    "is_within": limited,
    "partition_smallest": lambda rng: (values := table(rng), size(rng, values.shape[1] + 2)),
    "smallest": lambda rng: (values := table(rng), size(rng, values.shape[1])),
    "sort_neighbors": ordered,
    "write_queries": written,
    "inverse_distances": lambda rng: (np.abs(table(rng, 20)) * rng.choice([1, 1e-310]),),
    "add_by_code": votes,
}
# What a primitive promises, where that is less than every bit in its place.
PROMISED = {
    "partition_smallest": lambda values: [np.sort(values), values[:, -1]],
    "is_within": lambda flags: [np.all(flags)],
    "by_hash": lambda order, keys: [sorted(order[keys == key].tolist() for key in set(keys))],
}


@pytest.mark.parametrize("name", BACKENDS)
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_every_override_agrees_with_its_definition(name, seed):
    on = Backend(name)
    engine_of(on.place)
    for primitive, faster in on.place.overrides.items():

        def results(function, name=primitive.__name__):
            arguments = ARGUMENTS[name](np.random.default_rng(seed))
            found = function(
                on.place, *(on(a) if isinstance(a, np.ndarray) else a for a in arguments)
            )
            found = [on_host(array) for array in (found if isinstance(found, tuple) else [found])]
            return PROMISED.get(name, lambda *all: all)(*found)

        np.testing.assert_equal(results(faster), results(standard(primitive)), primitive.__name__)
