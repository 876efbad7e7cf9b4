"""The coordinates that screens work in: centred, scaled and clipped to suit low precision."""

import copy
import math
from typing import Any

import numpy as np

from ..core.metrics import Metric
from ..core.rows import Rows
from ..devices.device import HOST, Array
from ..engines.host.arguments import Frame

# Coordinates are clipped to this box, so that float32 holds their squares. Clipping never
# lengthens a distance, so lower bounds stay true.
BOX = 2.0**32
# This many rows place the centre and the scale. Neither has to be accurate.
SAMPLE = 108
# Lengths are raised to this before they divide, because shorter ones may have underflowed.
SHORTEST = 1e-140


def sample_rows(rows: Rows) -> int:
    """Return the size of a sample of these rows. It is smaller for wide ones, to stay cheap."""
    return min(SAMPLE, max(36 if rows.width < 8192 else 12, 256 * SAMPLE // rows.width))


def screen_norm(p: float) -> float:
    """Return the norm, of the three that screens know, that bounds the p-norm best."""
    return p if p in (1.0, math.inf) else 1.0 if p < 1 else 2.0


def has_sure_reach(metric: Metric) -> bool:
    """Return whether the metric is a rising function of the distance in its space."""
    is_own_norm = metric.norm is not None and screen_norm(metric.norm) == metric.norm
    return is_own_norm and metric.lift in (None, "sphere")


def _middle(points: Array) -> Array:
    """Return a centre that outliers do not move: the mean of repeated medians of three."""
    while (third := len(points) // 3) >= 3:
        a, b, c = (points[i * third : (i + 1) * third] for i in range(3))
        points = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return points.mean(axis=0)


class Space:
    """Row x sits at clip((lift(x) - centre) * factors), and distances there use `norm`.

    `reach` is the link to the metric: a row at metric distance d or less from a query is at
    reach(d) or less from it in the space. Unless it is `loose`, the converse nearly holds too.
    """

    lifts = False  # This says whether `lift` changes the rows.
    magnification = 1.0  # `reach` is at least this many times that of the space it derives from.
    loose = False  # This says whether the space hides part of each distance.

    def __init__(self, metric: Metric, references: Rows, members: Array | None = None) -> None:
        assert metric.norm is not None
        self.metric = metric
        self.device = references.device
        self.features = references.width
        p = metric.norm
        self.norm = screen_norm(p)
        self.stretch = self.features ** (1 / self.norm - 1 / p) if p > self.norm else 1.0
        self._settle(
            self.lift(references.sample(sample_rows(references), members), as_queries=False)
        )

    def _settle(self, sample: Rows) -> None:
        """Set the centre and the factors from a sample. The host does it, and compiles nothing."""
        metric = self.metric
        assert metric.norm is not None
        points = sample.on(HOST).read()
        count, self.width = points.shape
        centre = _middle(points)
        weights = np.ones(self.width)
        if metric.weights is not None and not self.lifts:
            weights = metric.weights ** (1.0 if math.isinf(metric.norm) else 1 / metric.norm)
        gaps = points - centre
        if metric.weights is not None:
            gaps *= weights
        extents = np.sort(np.maximum(gaps.max(axis=1), -gaps.min(axis=1)))
        typical = float(extents[count // 2] or extents[-1] or 1.0)
        self.scale = 2.0 ** min(max(-math.frexp(typical)[1], -500), 500)
        # With a float32 centre, and factors that are a power of two, float32 rounds only once.
        plain = metric.weights is None and abs(math.log2(self.scale)) < 60
        self.single = (
            plain and bool(np.abs(centre).max() * self.scale < 2.0**12) and self.device.is_host
        )
        if self.single:
            centre = centre.astype(np.float32).astype(np.float64)
        self.centre = self.device.put(centre)
        self.factors = self.device.put(weights * self.scale)

    @property
    def frame(self) -> Frame:
        """The centre and the factors, as the CPU's kernels take them."""
        return Frame(self.centre, self.factors, -BOX, BOX)

    def centred_on(self, queries: Rows) -> Space:
        """Return the same space centred on these queries, near which rounding is then finest."""
        moved = copy.copy(self)
        moved._settle(self.lift(queries.sample(SAMPLE), as_queries=True))
        return moved

    def lift(self, rows: Rows, as_queries: bool) -> Rows:
        return rows

    def hidden(self, lifted: Rows) -> Array:
        """Guess the part of each lifted query's squared distance to a neighbour that is hidden."""
        return self.device.full(len(lifted), 0.0)

    def allowance(self, queries: Rows) -> tuple[float, Array]:
        """Return (a, b) such that rows within r in the base space are within a * r + b here."""
        return 1.0, self.device.full(len(queries), 0.0)

    def coordinates(
        self, rows: Rows, as_queries: bool, box: float = BOX, dtype: Any = None
    ) -> Array:
        return self.framed(self.lift(rows, as_queries), box, dtype)

    def framed(self, lifted: Rows, box: float = BOX, dtype: Any = None) -> Array:
        """Return the coordinates of lifted rows, as float64 or rounded once to `dtype`."""
        fits = (
            self.single and lifted.scaling is None and np.can_cast(lifted.values.dtype, np.float32)
        )
        with np.errstate(over="ignore"):
            if fits and dtype is np.float32:
                points = lifted.values - self.centre.astype(dtype)
                points *= dtype(self.scale)
            else:
                points = lifted.read() - self.centre
                points *= self.factors
                points = (
                    points if dtype is None else self.device.xp.astype(points, dtype, copy=False)
                )
        return self.device.clip(points, -box, box)

    def reach(self, distances: Array, queries: Rows) -> Array:
        with np.errstate(over="ignore"):
            return self.device.elementwise(self._scaled, self._plain(distances, queries))

    def sure_reach(self, distances: Array, queries: Rows) -> Array:
        """Return how near in the space a row must be to be surely within each distance.

        It holds only where `has_sure_reach` does, and for rows that are not clipped.
        """
        if self.metric.lift == "sphere":
            distances = np.minimum(distances, 3.0)
        at_zero = self.reach(np.zeros_like(distances), queries)
        return (self.reach(distances, queries) - 2 * at_zero) * (1 - 2.0**-20)

    def _plain(self, distances: Array, queries: Rows) -> Array:
        xp = self.device.xp
        if self.metric.lift == "sphere":
            return xp.where(distances < 3.14, 2.0 * xp.sin(xp.minimum(distances, 4.0) / 2), 4.0)
        return distances

    def _scaled(self, xp: Any, distances: Array) -> Array:
        return self._radius(xp, distances) * (self.stretch * self.scale)

    def _radius(self, xp: Any, distances: Array) -> Array:
        return radius_of(xp, self.metric, distances, self.features)


def radius_of(xp: Any, metric: Metric, distances: Array, terms: int) -> Array:
    """Return the largest norm of a difference that a distance allows, after the contract's
    rounding.
    """
    assert metric.norm is not None
    if metric.exponent == 2.0:
        distances = xp.sqrt(distances / metric.unit)
    power = 1.0 if math.isinf(metric.norm) else metric.norm
    heaviest = 1.0 if metric.weights is None else max(1.0, float(metric.weights.max()))
    rounding = (1e-12 + terms * 2.0**-50) / min(1.0, power)
    underflow = (terms * heaviest * 2.0**-1020) ** (1 / power)
    return distances * (1 + rounding) + underflow


class InnerProductSpace(Space):
    """One more coordinate puts every reference on the unit sphere, and queries are put there too.

    The squared distance is then 2 - 2 q.x / (|q| * longest): the largest product is the nearest.
    """

    lifts = True

    def __init__(self, metric: Metric, references: Rows, members: Array | None = None) -> None:
        device = references.device

        def longest(block: slice) -> float:
            return float(device.xp.max(_lengths(references[block])))

        self.longest = max(device.map_blocks(longest, len(references), references.width))
        super().__init__(metric, references, members)

    def lift(self, rows: Rows, as_queries: bool) -> Rows:
        xp = self.device.xp
        if as_queries:
            points = rows.read() / _lengths(rows)[:, None]
            rest = self.device.full(len(rows), 0.0)
        else:
            points = rows.read() / self.longest
            rest = xp.sqrt(xp.abs(1.0 - self.device.squares(points)))
        return Rows(self.device, xp.concat([points, rest[:, None]], axis=1))

    def _plain(self, distances: Array, queries: Rows) -> Array:
        return distances / _lengths(queries)

    def _radius(self, xp: Any, distances: Array) -> Array:
        cosines = distances / self.longest
        return xp.sqrt(xp.abs(2.0 + 2.0 * cosines) + (self.features + 8) * 2.0**-47)


def _lengths(rows: Rows) -> Array:
    xp = rows.device.xp
    return xp.maximum(xp.sqrt(rows.device.squares(rows.read())), SHORTEST)


class BinarySpace(Space):
    """The space of the Hamming distance. Values clipped to [0, 1] differ by at most 1."""

    lifts = True

    def lift(self, rows: Rows, as_queries: bool) -> Rows:
        return Rows(self.device, self.device.clip(rows.read() + 0.0, 0.0, 1.0))

    def _radius(self, xp: Any, distances: Array) -> Array:
        return xp.sqrt(distances * float(self.features)) * (1 + 1e-12)


def space_for(metric: Metric, references: Rows, members: Array | None) -> Space | None:
    """Return the space for a metric, or None where none bounds it usefully."""
    if metric.norm is None:
        return None
    if metric.lift == "inner_product":
        return InnerProductSpace(metric, references, members)
    if metric.lift == "binary":
        sample = references.sample(SAMPLE).read()
        binary = references.device.xp.all((sample == 0.0) | (sample == 1.0))
        return BinarySpace(metric, references, members) if binary else None
    return Space(metric, references, members)
