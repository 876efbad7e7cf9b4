"""The arguments of the sparse scan's kernel, and its call."""

from typing import Any, NamedTuple

import numpy as np

from ...devices.device import Array
from ...engines.host.arguments import aligned, as_rectangles, empty_results
from ...engines.host.kernel import Kernel

# This many queries share one pass over the entries. It is also the number of bits in a word.
TILE = 64
SPARE = 40  # A buffer has this many entries past its capacity, which ranking may read.


class SparseTable(NamedTuple):
    """Rows end to end. A floor is a row's base, the query's, and a term for each entry."""

    ends: Any
    columns: Any  # These are positions among the columns that any reference uses.
    data: Any
    bases: Any


class QueryParams(NamedTuple):
    """What a scan is to find for each query."""

    limits: Any  # This is the highest floor wanted, or infinity where the scan is to find one.
    margins: Any  # A limit is `growth` times the k-th floor, plus this margin.
    growth: Any
    k: Any
    keys: Any


class SparseScratch(NamedTuple):
    """The scan's working memory."""

    # Each column has a row of `values`. Row 0 holds zeros, for those that the tile lacks.
    slots: Any
    values: Any
    lanes: Any  # These are the tile's bases and limits, and one row's floors.
    counts: Any  # These are the candidates held, and the counts at which limits are next tightened.
    floors: Any
    found: Any


def scan_by_kernel(
    kernel: Kernel,
    table: SparseTable,
    ids: Array,
    width: int,
    queries: SparseTable,
    params: QueryParams,
    capacity: int,
) -> Array:
    """Return each query's padded candidates, among rows with these `ids` and so many columns."""
    count = len(queries.bases)
    capacity += SPARE
    most = np.diff(queries.ends[[*range(0, count, TILE), count]]).max()
    values = aligned((1 + min(most, width), TILE), queries.data.dtype)
    values[0] = 0
    scratch = SparseScratch(
        np.zeros(width, np.int32),
        values,
        aligned((3, TILE), queries.bases.dtype),
        np.empty((2, TILE), np.int64),
        np.empty((min(count, TILE), capacity), np.float32),
        np.empty((min(count, TILE), capacity), np.int32),
    )
    results = empty_results(count, capacity)
    kernel(table, ids, queries, params, scratch, results)
    return as_rectangles(results)[0]


def horizons_of(limits: Array) -> Array:
    """Return the horizons of a scan that has ended with these limits."""
    return np.where(limits > 0, limits * (1 - 2.0**-21), -np.inf)
