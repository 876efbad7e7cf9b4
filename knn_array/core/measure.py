"""A metric at work on one device: it prepares rows, and gives the contract's distances."""

from collections.abc import Callable

import numpy as np

from ..devices.context import FlagCheck, all_true
from ..devices.device import HOST, Array, Device
from ..devices.threads import stop_if_cancelled
from .distances import Arithmetic, BitArithmetic, PortableArithmetic
from .folds import Fold, fold_named
from .metrics import Metric
from .rows import Rows
from .selection import ABSENT
from .sparse import Entries, SparseArithmetic, SparseRows
from .underflow import SMALLEST, Underflow

type Backend = Callable[[Device, Fold, Array | None], Arithmetic]
# Rows shorter than this lose bits of their squares to underflow, so they are measured enlarged.
SHORTEST_PLAIN = 1e-140
# Such rows are multiplied by this power of two first.
ENLARGE = 2.0**600


class Measure:
    """A metric on one device. It prepares rows, and gives the contract's distances between them."""

    def __init__(self, metric: Metric, device: Device, backend: Backend | None = None) -> None:
        self.metric = metric
        self.device = device
        self.backend: Backend = backend or (
            SparseArithmetic if metric.layout == "sparse" else PortableArithmetic
        )
        if metric.fold is not None:
            self.arithmetic: Arithmetic = (
                BitArithmetic(device, metric.fold, metric.bits)
                if metric.layout == "bits"
                else self.backend(device, metric.fold, metric.parameters)
            )
            self.underflow = Underflow(metric, device)

    def prepare(self, values: Array, check_flags: FlagCheck = all_true) -> Rows:
        if self.metric.layout == "sparse":
            rows: Rows = SparseRows(self.device, Entries.of(values))
        else:
            rows = Rows(self.device, values)
        if not len(rows):
            return rows
        if self.metric.transform is not None:
            return Rows(self.device, self._by_block(rows, self._transformed))
        if self.metric.lift == "sphere":
            return Rows(self.device, self._by_block(rows, self._on_sphere))
        if self.metric.normalise is None:
            return rows
        rows.scaling = self._by_block(rows, self._scaling)
        return (
            rows
            if check_flags(rows.scaling[:, 1] >= SHORTEST_PLAIN)
            else self._with_short_rows(rows)
        ).settled()

    def mark_if_clear(self, rows: Rows, most: float, check_flags: FlagCheck = all_true) -> Rows:
        """Set `rows.is_clear` if no term can underflow, by reading at most `most` values."""
        rows.is_clear = self.metric.fold is None or self.underflow.is_clear(rows, most, check_flags)
        return rows

    def _transformed(self, rows: Rows) -> Array:
        transform = Rows(self.device, self.device.put(self.metric.transform))
        return self.backend(self.device, fold_named("inner_product"), None).dense(rows, transform)

    def _with_short_rows(self, rows: Rows) -> Rows:
        device = self.device
        xp = self.device.xp
        scaling = rows.scaling
        assert scaling is not None
        lengths = xp.asarray(scaling[:, 1], copy=True)
        faint = scaling[:, 1] < SHORTEST_PLAIN
        scaling[:, 1] = 1.0
        ids = xp.nonzero(faint)[0]

        def enlarged(block: slice) -> Array:
            return self._lengths(rows[ids[block]].times(ENLARGE))

        lengths[faint] = (
            xp.concat(device.map_blocks(enlarged, ids.shape[0], rows.stored_width)) / ENLARGE
        )
        is_zero = lengths == 0.0
        if xp.any(~is_zero & (lengths < SMALLEST)):
            raise ValueError(
                f"A row is shorter than 1e-308, where float64 cannot hold the direction that "
                f"{self.metric.name} needs; rescale the data, or set that row to 0."
            )
        scaling[:, 1] = xp.where(is_zero, 1.0, lengths)
        return type(rows)(device, rows.values, scaling, is_zero if xp.any(is_zero) else None)

    def _by_block(self, rows: Rows, function: Callable[[Rows], Array]) -> Array:
        blocks = self.device.map_blocks(lambda b: function(rows[b]), len(rows), rows.stored_width)
        return blocks[0] if len(blocks) == 1 else self.device.xp.concat(blocks)

    def _on_sphere(self, rows: Rows) -> Array:
        xp = self.device.xp
        angles = rows.read()
        sines, cosines = xp.sin(angles + 0.0), xp.cos(angles + 0.0)
        axes = cosines[:, 0] * cosines[:, 1], cosines[:, 0] * sines[:, 1], sines[:, 0]
        return xp.stack(axes, axis=1)

    def _against_constant(self, fold: str, value: float, rows: Rows) -> Array:
        return self.backend(self.device, fold_named(fold), None).dense(rows.constant(value), rows)[
            0, :
        ]

    def _lengths(self, rows: Rows) -> Array:
        if isinstance(rows, SparseRows):
            return rows.lengths()
        return self._against_constant("euclidean", 0.0, rows)

    def _scaling(self, rows: Rows) -> Array:
        device = self.device
        xp = self.device.xp
        scaling = device.full((len(rows), 2), 0.0)
        if self.metric.normalise == "mean_and_length":
            mean = self._against_constant("inner_product", -1.0, rows) / float(rows.width)
            # A constant row has no direction, even where its mean is rounded.
            values = rows.read()
            constant = xp.all(values == values[:, :1], axis=1)
            scaling[:, 0] = xp.where(constant, values[:, 0], mean)
            scaling[:, 1] = 1.0
            rows = Rows(device, rows.values, scaling)
        scaling[:, 1] = self._lengths(rows)
        return scaling

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        if self.metric.function is not None:
            return self._call_back(self.metric.function, queries, references)
        distances = self._outer(self.arithmetic.dense(queries, references, out))
        return self.underflow.mended(distances, queries, references, None, self._outer)

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        xp = self.device.xp
        distances = self._outer(self.arithmetic.pairs(queries, references, ids))
        if self.metric.lift == "sphere":
            distances = xp.where(ids == ABSENT, xp.inf, distances)
        return self.underflow.mended(distances, queries, references, ids, self._outer)

    def _outer(self, totals: Array) -> Array:
        """Apply a metric's last step, if it needs a function that is not correctly rounded."""
        xp = self.device.xp
        if self.metric.root is not None:
            return (totals + 0.0) ** (1 / self.metric.root)
        if self.metric.lift == "sphere":
            return 2.0 * xp.asin(xp.where(totals < 2.0, totals * 0.5, 1.0))
        return totals

    def _call_back(
        self, function: Callable[[Array, Array], float], queries: Rows, references: Rows
    ) -> Array:
        a, b = (np.array(HOST.put(rows.read())) for rows in (queries, references))
        distances = np.empty((len(a), len(b)))
        for position, query in enumerate(a):
            stop_if_cancelled()
            distances[position] = [function(query, reference) for reference in b]
        if np.isnan(distances).any():
            raise ValueError("The metric function returned NaN; make it return a number.")
        return self.device.put(distances)
