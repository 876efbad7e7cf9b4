"""The queries and the metric, as the functions take them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core.frames import check_same_columns, column_names
from ..core.inputs import (
    as_rows,
    check_shape,
)
from ..core.metrics import resolve_metric, unused_p
from ..devices.origins import Origin
from ..devices.places import Array, is_sparse


class Queries(NamedTuple):
    """Queries as a matrix, and how to hand their results back."""

    values: Array
    origin: Origin
    single: bool

    def give(self, result: Array) -> Array:
        if self.single and self.origin.wrap is None and hasattr(result, "item"):
            return self.origin.give(result)[0]
        return self.origin.give(result[0, ...] if self.single else result)


def as_queries(
    given: Any, name: str, references: Any, width: int, metric: Any, packed: bool
) -> Queries:
    check_same_columns(column_names(references), given)
    values, origin = as_rows(given, name, metric, packed)
    single = (values.ndim == 1 and values.shape[0] > 0) or (is_sparse(given) and given.ndim == 1)
    if values.ndim == 1:
        values = origin.place.xp.reshape(values, (1, -1) if single else (0, width))
    check_shape(values.shape, name, may_be_empty=True)
    if values.shape[1] != width:
        raise ValueError(
            f"{name} has {values.shape[1]} features, but the references have {width}; "
            "pass the same columns, with one row for each query."
        )
    return Queries(values, origin, single)


def metric_for(metric: Any, p: float, params: Mapping[str, Any] | None, references: Array) -> Any:
    if isinstance(metric, str) and metric == "precomputed":
        raise ValueError('metric="precomputed" is for estimators; use top_k on your distances.')
    if reason := unused_p(metric, p, params):
        raise ValueError(reason)
    return resolve_metric(metric, p, params, references.shape[1]).for_references(references)
