"""Random problems, drawn from the kinds of data that break searches."""

import numpy as np
from hypothesis import strategies as st

KINDS = (
    "normal",
    "offset",
    "ties",
    "columns",
    "rows",
    "clusters",
    "copies",
    "tiny",
    "huge",
    "bytes",
    "faint columns",
    "lattice",
    "near ties",
    "heavy tails",
    "low rank",
    "far queries",
)
EXACT_METRICS = ("euclidean", "sqeuclidean", "cosine", "manhattan", "chebyshev", "inner_product")


def rows_of_kind(kind, rng, count, width):
    rows = rng.standard_normal((count, width))
    match kind:
        case "offset":
            return (rows + 1000).astype(np.float32)
        case "ties":
            return rng.integers(-1, 2, (count, width))
        case "columns":
            return rows * 10.0 ** rng.integers(-6, 7, width) + 1e9 * (rng.random(width) < 0.2)
        case "rows":
            return rows * 10.0 ** rng.integers(-12, 13, (count, 1))
        case "clusters":
            return rows + 1e5 * rng.standard_normal((3, width))[rng.integers(0, 3, count)]
        case "copies":
            return (rows * (rng.random((count, 1)) < 0.7))[
                rng.integers(0, max(1, count // 8), count)
            ]
        case "tiny":
            return (rows * 1e-41).astype(np.float32)
        case "huge":
            return rows * 1e140
        case "bytes":
            return rng.integers(0, 256, (count, width), np.uint8)
        case "faint columns":  # as PCA leaves data that lacks full rank
            faint = np.arange(width) >= rng.integers(1, width // 3 + 2)
            return rng.random((count, width)) * np.where(faint, 10.0 ** -rng.integers(3, 41), 1)
        case "lattice":
            return rng.integers(0, 5, (count, width)) * 0.1 + rng.choice([0, 1e6])
        case "near ties":
            return rng.integers(0, 2, (count, width)) + rows * 10.0 ** -rng.integers(4, 17)
        case "heavy tails":
            return rng.standard_cauchy((count, width)) ** rng.choice([1, 3])
        case "low rank":
            rank = rng.integers(1, width // 4 + 2)
            return rows[:, :rank] @ rng.standard_normal(
                (min(rank, width), width)
            ) + rows * rng.choice([0, 1e-3])
        case "far queries":  # the last rows are the queries
            rows[-8:] += 10.0 ** rng.integers(1, 16, (len(rows[-8:]), 1))
    return rows


@st.composite
def problems(draw, most_rows=400, widest=40):
    """(references, queries, k). Sizes come from the seed, so that they are not mostly tiny."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count, asked = int(rng.integers(1, most_rows)), int(rng.integers(1, 20))
    width = int(np.exp(rng.uniform(0, np.log(widest + 1))))
    rows = rows_of_kind(draw(st.sampled_from(KINDS)), rng, count + asked, width)
    k = int(np.exp(rng.uniform(0, np.log(count + 1))))
    return rows[:count], rows[count - min(count, 2) :], k
