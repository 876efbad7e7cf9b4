"""Seeded data: ordinary distributions, and the kinds that defeat a naive screen."""

from typing import NamedTuple

import numpy as np


class Data(NamedTuple):
    references: np.ndarray
    queries: np.ndarray
    labels: np.ndarray


def labelled(rows, references):
    labels = np.random.default_rng(1).integers(0, 10, references)
    return Data(rows[:references], rows[references:], labels)


def gaussian(rng, count, width):
    return rng.standard_normal((count, width))


def uniform(rng, count, width):
    return rng.random((count, width))


def binary(rng, count, width):
    return (rng.random((count, width)) < 0.3).astype(float)


def counts(rng, count, width):
    return rng.poisson(rng.uniform(0.5, 30, width), (count, width)).astype(float)


def gappy(rng, count, width):
    return np.where(rng.random((count, width)) < 0.1, np.nan, gaussian(rng, count, width))


def clusters(rng, count, width):
    return 100 * gaussian(rng, 50, width)[rng.integers(0, 50, count)] + gaussian(rng, count, width)


def bursts(rng, count, width):
    """Unix times in three spells of ten seconds, months apart."""
    return 1.7e9 + 8e6 * rng.integers(0, 3, (count, width)) + 10 * uniform(rng, count, width)


def low_rank(rng, count, width):
    rank = 1 + width // 16
    return gaussian(rng, count, rank) @ gaussian(rng, rank, width) + 0.1 * gaussian(
        rng, count, width
    )


def table(rng, count, width):
    """Skewed amounts, counts, and the one-hot flags of a category."""
    amounts, tallies = max(1, width // 5), width // 4
    flags = width - amounts - tallies
    return np.hstack(
        [
            np.round(rng.lognormal(rng.uniform(2, 9, amounts), 1, (count, amounts)), 2),
            counts(rng, count, tallies),
            rng.integers(0, max(1, flags), count)[:, None] == np.arange(flags),
        ]
    )


HARD_CASES = (
    "30% zero rows",
    "all rows equal",
    "sparse binary",
    "one-hot",
    "one cell of 9999",
    "one row a million times larger",
    "time column, a tenth stored as 0",
    "queries 100 deviations away",
    "nearest references last",
)


def hard_case(name, references, queries, width=64):
    rng, count = np.random.default_rng(0), references + queries
    rows = gaussian(rng, count, width).astype(np.float32)
    match HARD_CASES.index(name):
        case 0:
            rows[rng.random(count) < 0.3] = 0
        case 1:
            rows[:] = rows[0]
        case 2:
            rows = (rng.random(rows.shape) < 0.03).astype(np.float32)
        case 3:
            rows = np.eye(width, dtype=np.float32)[rng.integers(0, width, count)]
        case 4:
            rows[7, 3] = 9999
        case 5:
            rows[7] *= 1e6
        case 6:
            rows = rows.astype(np.float64)
            rows[:, 0] = np.where(rng.random(count) < 0.1, 0, 1.7e9 + rng.integers(0, 3e7, count))
        case 7:
            rows[references:] += 100
        case 8:
            rows[references:] *= 0.1
            rows[:references] = rows[np.argsort(-np.linalg.norm(rows[:references], axis=1))]
    return labelled(rows, references)
