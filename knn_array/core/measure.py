"""A metric at work on one device: it prepares rows, and gives the contract's distances."""

from collections.abc import Callable

import numpy as np

from ..devices.hoping import Test, holds
from ..devices.places import HOST, Array, Place
from ..devices.threads import checkpoint
from .bits import BitArithmetic
from .distances import Arithmetic, PortableArithmetic
from .folds import Fold, fold_named
from .metrics import Metric
from .rows import Rows
from .selection import ABSENT
from .sparse import Entries, SparseArithmetic, SparseRows
from .underflow import SMALLEST, Underflow

type Backend = Callable[[Place, Fold, Array | None], Arithmetic]
# Rows shorter than this lose bits of their squares to underflow, so they are measured enlarged.
FAINT = 1e-140
ENLARGE = 2.0**600


class Measure:
    def __init__(self, metric: Metric, place: Place, backend: Backend | None = None) -> None:
        self.metric, self.place = metric, place
        self.backend: Backend = backend or (
            SparseArithmetic if metric.form == "sparse" else PortableArithmetic
        )
        if metric.fold is not None:
            self.arithmetic: Arithmetic = (
                BitArithmetic(place, metric.fold, metric.bits)
                if metric.form == "bits"
                else self.backend(place, metric.fold, metric.weights)
            )
            self.underflow = Underflow(metric, place)

    def prepare(self, values: Array, test: Test = holds) -> Rows:
        if self.metric.form == "sparse":
            rows: Rows = SparseRows(self.place, Entries.of(values))
        else:
            rows = Rows(self.place, values)
        if not len(rows):
            return rows
        if self.metric.transform is not None:
            return Rows(self.place, self._by_block(rows, self._transformed))
        if self.metric.lift == "sphere":
            return Rows(self.place, self._by_block(rows, self._on_sphere))
        if self.metric.normalise is None:
            return rows
        rows.scaling = self._by_block(rows, self._scaling)
        return (
            rows if test(rows.scaling[:, 1] >= FAINT) else self._with_short_rows(rows)
        ).settled()

    def cleared(self, rows: Rows, most: float, test: Test = holds) -> Rows:
        """The rows, marked if no term can underflow, as reading at most so many values shows."""
        rows.is_clear = self.metric.fold is None or self.underflow.is_clear(rows, most, test)
        return rows

    def _transformed(self, rows: Rows) -> Array:
        transform = Rows(self.place, self.place.put(self.metric.transform))
        return self.backend(self.place, fold_named("inner_product"), None).dense(rows, transform)

    def _with_short_rows(self, rows: Rows) -> Rows:
        place, xp, scaling = self.place, self.place.xp, rows.scaling
        assert scaling is not None
        lengths, faint = xp.asarray(scaling[:, 1], copy=True), scaling[:, 1] < FAINT
        scaling[:, 1], ids = 1.0, xp.nonzero(faint)[0]

        def enlarged(block: slice) -> Array:
            return self._against_constant("euclidean", 0.0, rows[ids[block]].times(ENLARGE))

        lengths[faint] = (
            xp.concat(place.map_blocks(enlarged, ids.shape[0], rows.stored_width)) / ENLARGE
        )
        blank = lengths == 0.0
        if xp.any(~blank & (lengths < SMALLEST)):
            raise ValueError(
                f"A row is shorter than 1e-308, where float64 cannot hold the direction that "
                f"{self.metric.name} needs; rescale the data, or set that row to 0."
            )
        scaling[:, 1] = xp.where(blank, 1.0, lengths)
        return type(rows)(place, rows.values, scaling, blank if xp.any(blank) else None)

    def _by_block(self, rows: Rows, function: Callable[[Rows], Array]) -> Array:
        blocks = self.place.map_blocks(lambda b: function(rows[b]), len(rows), rows.stored_width)
        return blocks[0] if len(blocks) == 1 else self.place.xp.concat(blocks)

    def _on_sphere(self, rows: Rows) -> Array:
        xp, angles = self.place.xp, rows.read()
        sines, cosines = xp.sin(angles + 0.0), xp.cos(angles + 0.0)
        axes = cosines[:, 0] * cosines[:, 1], cosines[:, 0] * sines[:, 1], sines[:, 0]
        return xp.stack(axes, axis=1)

    def _against_constant(self, fold: str, value: float, rows: Rows) -> Array:
        return self.backend(self.place, fold_named(fold), None).dense(rows.constant(value), rows)[
            0, :
        ]

    def _scaling(self, rows: Rows) -> Array:
        place, xp = self.place, self.place.xp
        scaling = place.full((len(rows), 2), 0.0)
        if self.metric.normalise == "mean_and_length":
            mean = self._against_constant("inner_product", -1.0, rows) / float(rows.width)
            # A constant row has no direction, even where its mean is rounded.
            values = rows.read()
            constant = xp.all(values == values[:, :1], axis=1)
            scaling[:, 0] = xp.where(constant, values[:, 0], mean)
            scaling[:, 1] = 1.0
            rows = Rows(place, rows.values, scaling)
        scaling[:, 1] = self._against_constant("euclidean", 0.0, rows)
        return scaling

    def dense(self, queries: Rows, references: Rows, out: Array | None = None) -> Array:
        if self.metric.function is not None:
            return self._call_back(self.metric.function, queries, references)
        distances = self._outer(self.arithmetic.dense(queries, references, out))
        return self.underflow.mended(distances, queries, references, None, self._outer)

    def pairs(self, queries: Rows, references: Rows, ids: Array) -> Array:
        xp = self.place.xp
        distances = self._outer(self.arithmetic.pairs(queries, references, ids))
        if self.metric.lift == "sphere":
            distances = xp.where(ids == ABSENT, xp.inf, distances)
        return self.underflow.mended(distances, queries, references, ids, self._outer)

    def _outer(self, totals: Array) -> Array:
        """The last step of the metrics that need a function which is not correctly rounded."""
        xp = self.place.xp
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
            checkpoint()
            distances[position] = [function(query, reference) for reference in b]
        if np.isnan(distances).any():
            raise ValueError("The metric function returned NaN; make it return a number.")
        return self.place.put(distances)
