"""Factors of a covariance, by elementwise steps: LAPACK's last bits change with the machine."""

import math

import numpy as np

from ..devices.places import Array

# What rounding may leave of a column that depends on others, as a share of its own diagonal.
OWN_NOISE = 1e-13
# What rounding may leave anywhere in a pseudo-inverse, as a share of the largest diagonal.
SHARED_NOISE = 1e-8


def not_positive_definite(name: str) -> ValueError:
    return ValueError(
        f"{name} is not positive definite; drop dependent columns, add to its diagonal, or pass "
        'metric_params={"VI": np.linalg.pinv(V)}.'
    )


def cholesky(matrix: Array, name: str) -> tuple[Array, list[int]]:
    """Rows R with R.T @ R equal to the matrix, as many as its rank, and each one's pivot."""
    rest, rows, pivots = matrix.copy(), list[Array](), list[int]()
    noise = OWN_NOISE * len(matrix) * np.abs(matrix.diagonal())
    open_columns = np.ones(len(matrix), bool)
    while (open_columns := open_columns & (rest.diagonal() > noise)).any():
        j = int(np.argmax(np.where(open_columns, rest.diagonal(), 0.0)))
        # No entry of a semidefinite matrix exceeds its largest diagonal, unless both are noise.
        column = np.where(np.abs(rest[j]) <= 2 * rest[j, j], rest[j], 0.0)
        column[pivots] = 0.0
        rows.append(column / math.sqrt(rest[j, j]))
        rest -= rows[-1][:, None] * rows[-1]
        pivots.append(j)
        open_columns[j] = False
    if np.abs(rest).max() > SHARED_NOISE * np.abs(matrix.diagonal()).max():
        raise not_positive_definite(name)
    return np.reshape(rows, (len(rows), len(matrix))), pivots


def whitening(covariance: Array, name: str) -> Array:
    """Rows that turn features into uncorrelated ones of variance 1. Dependent ones are left out."""
    rows, pivots = cholesky(covariance, name)
    lower, inverse = rows[:, pivots].T, np.eye(len(covariance))[pivots]
    for j in range(len(pivots)):
        inverse[j] /= lower[j, j]
        inverse[j + 1 :] -= lower[j + 1 :, j, None] * inverse[j]
    return inverse
