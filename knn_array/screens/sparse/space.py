"""The coordinates of sparse rows, and their bound, which docs/bounds.md derives."""

import math
from typing import Any

import numpy as np

from ...core.metrics import Metric
from ...core.rows import Rows
from ...core.sparse import Entries
from ...devices.device import Array
from ..bounds import UNDERFLOW
from ..spaces import BOX, SHORTEST, radius_of

# A sample of this many entries sets the scale.
SAMPLE = 1024
# A limit allows for this many times the error, so that it covers the k-th row's own distance.
MARGINS = 8
# In fixed point, a value from -1 to 1 is a whole multiple of this.
VALUE_STEP = 2.0**-15
# A product keeps its upper 16 bits, and adds that many times this to a floor.
PRODUCT_STEP = 2.0**-13


class SparseSpace:
    """Floors and horizons are squared for the 2-norm. For the inner product they are
    1 - q.x / (|q| * the longest |x|). Nothing is centred, so zeros stay zeros."""

    def __init__(self, metric: Metric, entries: Entries, dtype: Any) -> None:
        assert metric.norm is not None
        self.metric = metric
        self.dtype = dtype
        self.is_inner = metric.lift == "inner_product"
        self.kind = "gaps" if metric.norm == 1 else "products"
        self.longest = int(entries.lengths.max())
        self.factors = None if metric.weights is None else metric.weights ** (1 / metric.norm)
        # Rounding can move a floor by this share of the sizes of a row and a query.
        self.error = 2.5 * (self.longest + 16) * float(np.finfo(dtype).eps) / 2
        data = np.abs(self._weighted(entries, slice(None, None, 1 + len(entries.data) // SAMPLE)))
        typical = float(np.median(data[data > 0])) if data.any() else 1.0
        self.scale = 2.0 ** min(max(-math.frexp(typical)[1], -500), 500)
        if self.is_inner:
            self.scale = 1 / self._lengths(entries).max()

    def _weighted(self, entries: Entries, which: slice = slice(None)) -> Array:
        data = entries.data[which]
        return data if self.factors is None else data * self.factors[entries.columns[which]]

    @staticmethod
    def _lengths(entries: Entries) -> Array:
        return np.maximum(np.sqrt(entries.row_sums(entries.data**2)), SHORTEST)

    def coordinates(self, entries: Entries, as_queries: bool) -> tuple[Array, Array, Array]:
        """Return the data that a scan multiplies, and each row's base and margin.

        The entries must be compact. A query's limit is its k-th floor plus its margin.
        """
        count = len(entries.starts)
        if self.is_inner:
            factor = (
                np.repeat(-1 / self._lengths(entries), entries.lengths)
                if as_queries
                else self.scale
            )
            bases = np.full(count, 0.5 - self.error, self.dtype)
            return (
                (entries.data * factor).astype(self.dtype),
                bases,
                np.full(count, MARGINS * self.error),
            )
        data = np.empty(len(entries.data), self.dtype)
        with np.errstate(over="ignore"):
            np.multiply(self._weighted(entries), self.scale, out=data, casting="same_kind")
        data.clip(-BOX, BOX, out=data)
        sizes = entries.row_sums(np.abs(data) if self.kind == "gaps" else data * data)
        errors = self.error + entries.lengths * 2.0**-52  # The sizes are float64 sums.
        # A sum of gaps counts a reference's own size as it goes.
        bases = sizes * (int(as_queries or self.kind == "products") - errors) - UNDERFLOW
        return (
            data * -2 if as_queries and self.kind == "products" else data,
            bases.astype(self.dtype),
            MARGINS * self.error * sizes + 4 * UNDERFLOW,
        )

    def reach(self, distances: Array, queries: Rows) -> Array:
        entries = queries.values.compact()
        terms = self.longest + entries.lengths
        if self.is_inner:
            return 1 + distances / self._lengths(entries) * self.scale + (terms + 8) * 2.0**-47
        with np.errstate(over="ignore"):
            radius = radius_of(np, self.metric, distances, int(terms.max()) + 1) * self.scale
            return radius if self.kind == "gaps" else radius * radius * (1 + 1e-12)


class FixedPointSpace(SparseSpace):
    """Rows of length 1 as int16, which a scan reads twice as fast as float32."""

    def __init__(self, metric: Metric, entries: Entries, dtype: Any) -> None:
        super().__init__(metric, entries, np.float32)
        self.scale = 1.0

    def coordinates(self, entries: Entries, as_queries: bool) -> tuple[Array, Array, Array]:
        data = np.empty(len(entries.data), np.int16)
        # The cast rounds towards 0, and the factor keeps a value of 1 within range.
        factor = (-1 if as_queries else 1) * (1 - 2.0**-30) / VALUE_STEP
        np.multiply(entries.data, factor, out=data, casting="unsafe")
        shared = np.minimum(entries.lengths, self.longest)
        losses = 2.01 * VALUE_STEP * np.sqrt(shared) + 2.0**-20
        return data, (1 - losses).astype(np.float32), 0.6 * PRODUCT_STEP * shared + 3 * losses
