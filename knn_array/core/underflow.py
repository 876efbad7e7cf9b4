"""Pairs of rows so close that the terms of their distance underflow.

They are measured again with their gaps enlarged. Where the distance itself is too small for
float64, they are refused.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..devices.context import FlagCheck, all_true, assume_all_true
from ..devices.device import Array, Device, size_of
from ..devices.threads import split
from .distances import PortableArithmetic
from .folds import fold_named
from .metrics import Metric
from .rows import Rows

# This is the smallest normal float64.
SMALLEST = sys.float_info.min
# No narrower dtype holds a value other than 0 below this.
SMALLEST_NARROW = 2.0**-149
# Reading this many values of the references once is worth it, to rule out underflow.
CHEAP_VALUES = 1 << 18
# Reading this many values of the queries is worth it in any call.
FEW_VALUES = 1 << 10


def _is_ordinary(bound: float, xp: Any, values: Array) -> Array:
    return (xp.abs(values) >= bound) | (values == 0.0) | (values != values)


class Underflow:
    """Finds the distances of one metric whose terms underflowed, and measures them again."""

    def __init__(self, metric: Metric, device: Device) -> None:
        assert metric.fold is not None
        self.metric = metric
        self.device = device
        self.power = metric.norm or (2.0 if metric.name == "nan_euclidean" else 1.0)
        self.applies = 1 < self.power < float("inf") and not (
            metric.normalise or metric.lift == "binary"
        )
        self.has_root = metric.name not in ("sqeuclidean", "inner_product")
        self.least = SMALLEST ** (1 / self.power if self.has_root else 1)
        weights = metric.weights if self.applies else None
        self.factors = None if weights is None else weights ** (1 / self.power)
        lightest = (
            1.0 if self.factors is None else float(self.factors[self.factors > 0].min(initial=1.0))
        )
        # The term of a gap up to this may underflow.
        self.gap = SMALLEST ** (1 / self.power) / lightest
        self.is_ordinary = functools.partial(_is_ordinary, 2.0**53 * self.gap)

    def _is_narrow(self, rows: Rows) -> bool:
        return (
            self.gap < SMALLEST_NARROW
            and rows.values.dtype != self.device.xp.float64
            and getattr(rows.values, "itemsize", 4) <= 8
        )

    def is_clear(self, rows: Rows, most: float, check_flags: FlagCheck = all_true) -> bool:
        """Return whether reading at most `most` values shows that none is tiny, apart from 0."""
        if rows.is_clear or not self.applies or self._is_narrow(rows):
            return True
        if size_of(rows.values) > most:
            return False
        blocks = split(len(rows), self.device.block_elements() // rows.stored_width)
        parts = (rows,) if len(blocks) == 1 else (rows[block] for block in blocks)
        return all(
            check_flags(self.device.elementwise(self.is_ordinary, part.stored())) for part in parts
        )

    def mended(
        self,
        distances: Array,
        queries: Rows,
        references: Rows,
        ids: Array | None,
        outer: Callable[[Array], Array],
    ) -> Array:
        """Correct the distances whose terms underflowed.

        They are to the rows `ids`, or with None to all. `outer` is the metric's last step.
        """
        device = self.device
        xp = self.device.xp
        if self.is_clear(references, 0) and self.is_clear(
            queries, max(size_of(distances), FEW_VALUES), assume_all_true
        ):
            return distances
        faint = (distances if self.has_root else xp.abs(distances)) < self.least
        count = int(xp.count_nonzero(faint))
        if not count or all(
            self.is_clear(rows, 8 * count * rows.stored_width) for rows in (queries, references)
        ):
            return distances
        cells = xp.nonzero(xp.reshape(faint, (-1,)))[0]
        owners, columns = cells // faint.shape[1], cells % faint.shape[1]
        chosen = columns if ids is None else ids[faint]
        values = []
        for part in split(count, max(16, device.block_elements() // queries.width)):
            a, b, features = queries[owners[part]].beside(references[chosen[part]])
            if self.has_root:
                values.append(self._enlarged(a - b, features, outer))
            else:
                self._refuse(a, b)
        if self.has_root:
            distances[faint] = xp.concat(values)
        return distances

    def _enlarged(
        self, gaps: Array, features: Array | slice, outer: Callable[[Array], Array]
    ) -> Array:
        device = self.device
        xp = self.device.xp
        fold: Any = self.metric.fold
        weights = None
        if self.factors is not None and self.metric.allows_nan:  # Its weights also count the gaps.
            weights = self.metric.parameters
            gaps = gaps * device.put(np.sign(self.factors))
        elif self.factors is not None:
            fold = fold_named(fold.name.removeprefix("weighted_"))
            gaps = gaps * device.put(self.factors[features])
        largest = xp.max(xp.where(xp.isnan(gaps), 0.0, xp.abs(gaps)), axis=1)
        ratios = Rows(device, gaps / xp.where(largest > 0.0, largest, 1.0)[:, None])
        origin = Rows(device, device.full((1, ratios.width), 0.0))
        lengths = PortableArithmetic(device, fold, weights).dense(origin, ratios)[0, :]
        return largest * (lengths if self.metric.root is None else outer(lengths))

    def _refuse(self, a: Array, b: Array) -> None:
        xp = self.device.xp
        a, b = (a, b) if self.metric.name == "inner_product" else (a - b, a - b)
        first, second = (xp.max(xp.abs(rows), axis=1) for rows in (a, b))
        if xp.any((first > 0.0) & (second > 0.0) & (first * second < SMALLEST)):
            raise ValueError(
                f"Some {self.metric.name} distances are below 1e-308, where float64 cannot rank "
                "them; rescale the data."
            )
