"""All the distances, and the best of each row of values."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

lazy from array_api_compat import array_namespace

from ..core.inputs import as_numbers
from ..core.selection import smallest
from ..core.validation import Count, check_k, check_option
from ..devices.choosing import working_devices
from ..devices.context import call_context
from ..devices.device import Array
from ..devices.origins import computed, has_ml_dtype
from ..docstrings import documented
from ..engines import engine_of
from ..models.model import Queries
from ..search.ingest import ingest
from ..search.pairwise import all_distances
from .searches import read_queries, read_references


class TopK(NamedTuple):
    """The best values, and their indices."""

    values: Array
    indices: Array


@documented()
def pairwise_distances(
    A: Any,
    B: Any = None,
    *,
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: Mapping[str, Any] | None = None,
    device: Any = None,
) -> Array:
    """Return the float64 distances, with shape (len(A), len(B)). Without B, B is A.

    The work happens on `device`, or else where B is. The result has A's array type and device.

    >>> ka.pairwise_distances([[0, 0]], [[3, 4], [0, 1]])
    array([[5., 1.]])
    """
    if isinstance(B, str):
        raise TypeError(f"B={B!r} is not rows; pass metric={B!r}.")
    given, name = (A, "A") if B is None else (B, "B")
    known = read_references(given, name, metric, p, metric_params, may_be_empty=True)
    b, home, bound = known.values, known.origin, known.metric
    a = Queries(b, home) if B is None else read_queries(A, "A", known)
    # Making the engine registers the overrides that check the rows.
    working = engine_of(working_devices(device, home.device)[0]).device

    def ready(values: Array, name: str) -> Array:
        return ingest(working, values, functools.partial(bound.check, name=name), copy=False)

    with call_context(working, a.origin.device):
        left = ready(a.values, "A")
        return a.give(all_distances(left, left if B is None else ready(b, "B"), bound, working))


@documented()
def top_k(values: Any, k: Count, *, largest: bool = False) -> TopK:
    """Return the k smallest or largest values on the last axis and their int64 indices, best first.

    The lower index wins a tie. Values keep their dtype.

    >>> ka.top_k([7, 2, 9, 2], 2).indices
    array([1, 3])
    """
    values = computed(values)
    array, origin = as_numbers(values, "values")
    working = engine_of(origin.device).device
    xp = origin.device.xp  # Making the engine registers its overrides.
    if not array.ndim:
        raise ValueError("values is a single number; pass an array with at least one axis.")
    check_option(largest, "largest", (True, False))
    *leading, length = array.shape
    k = check_k(k, length, what="values on the last axis")
    floating = xp.isdtype(array.dtype, "real floating")

    def select(block: slice) -> Array:
        keys = rows[block, :]
        if floating and xp.any(xp.isnan(keys)):
            raise ValueError("values contains NaN, which has no rank; replace it, say by infinity.")
        if keys.dtype == xp.bool:
            keys = xp.astype(keys, xp.uint8)
        elif floating and working.is_cuda:
            keys = working.widen(keys) + 0.0  # CuPy's sort tells -0.0 from 0.0.
        if largest:
            keys = -keys if floating else ~keys  # Negation would overflow integers.
        return smallest(working, keys, k).indices

    with call_context(working):
        rows = xp.reshape(array, (math.prod(leading), length))
        blocks = working.map_blocks(select, rows.shape[0], length)
        indices = xp.concat(blocks) if blocks else working.full((0, k), 0, xp.int64)
        results = working.pick(rows, indices), indices
        best, indices = (origin.give(xp.reshape(result, (*leading, k))) for result in results)
        if has_ml_dtype(values):  # They were ranked as float32.
            best = array_namespace(best).astype(best, values.dtype)
        return TopK(best, indices)
