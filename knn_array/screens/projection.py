"""Spaces of few coordinates, in which no distance is longer than in the space they project."""

import math

import numpy as np

from ..core.rows import Rows
from ..devices.blas import matmul
from ..devices.device import Array
from ..devices.threads import split
from ..engines.host.arguments import PADDING
from ..engines.host.arithmetic import PRODUCTS, Products
from .bounds import FLOAT32, product_error, summed
from .spaces import SAMPLE, Space

# This share of a row's squared length joins the rest, whose square root is then well conditioned.
BALLAST = 2.0**-7
# One float32 product sums this many features. Shorter sums have a smaller worst-case error, which
# matters where there are many components.
SUMMED_AT_ONCE = 128


class Projection(Space):
    """Rows of `base` times a basis. Distances grow by `growth` at most, and rounding moves a row
    by at most `error` times its length. The rows are on the host."""

    lifts = loose = True
    growth = 1.0

    def __init__(
        self, base: Space, basis: Array, references: Rows, members: Array | None, tuned: bool = True
    ) -> None:
        self.base = base
        self.metric = base.metric
        self.device = base.device
        self.norm = base.norm
        width, kept = basis.shape
        self.pieces = split(width, SUMMED_AT_ONCE * max(1, 128 // kept))
        self.basis = np.ascontiguousarray(basis, np.float32)
        basis = self.basis.astype(np.float64)
        self.fused = None  # The kernel sums longer pieces, which round no more than `pieces` do.
        if tuned and width >= PADDING and not base.lifts:
            self.fused = Products(base.frame, basis.T, 7 * SUMMED_AT_ONCE)
        of_product = product_error(self.pieces[0].stop + len(self.pieces), FLOAT32)
        self.error = self._error(basis, of_product) + 4 * FLOAT32
        self._settle(self.lift(references.sample(SAMPLE, members), as_queries=False))
        self.magnification = self.scale

    def _error(self, basis: Array, of_product: float) -> float:
        raise NotImplementedError

    def _lengths(self, queries: Rows) -> Array:
        """Return the queries' lengths in the base space."""
        raise NotImplementedError

    def _products(self, rows: Rows, as_queries: bool) -> tuple[Array, Array]:
        """Return the rows' coordinates in the base times the basis, and their squared lengths."""
        device = self.device
        if self.fused is not None and PRODUCTS.entry is not None:
            return self.fused.of(rows)
        points = self.base.coordinates(rows, as_queries, dtype=np.float32)
        pieces = (device.product(points[:, piece], self.basis[piece, :]) for piece in self.pieces)
        return summed(pieces), device.squares(points)

    def allowance(self, queries: Rows) -> tuple[float, Array]:
        lengths = 1.01 * self._lengths(queries)
        stretch = self.growth + self.error
        return stretch * self.scale, (2.0 * self.error * lengths + 2.0**-40) * self.scale

    def reach(self, distances: Array, queries: Rows) -> Array:
        stretch, slack = self.allowance(queries)
        return self.base.reach(distances, queries) * stretch + slack


class ProjectedSpace(Projection):
    """Row y lifts to (y B, sqrt((1 + BALLAST) |y|^2 - |y B|^2)), for orthonormal B."""

    growth = math.sqrt(1 + BALLAST)

    def _error(self, basis: Array, of_product: float) -> float:
        width, kept = basis.shape
        if np.linalg.norm(matmul(basis.T, basis) - np.eye(kept)) > BALLAST / 16:
            raise np.linalg.LinAlgError("The basis is not orthonormal.")
        of_components = of_product * math.sqrt(kept)
        of_square = 2.1 * of_components + product_error(width + kept, FLOAT32)
        return of_components + of_square / math.sqrt(0.9 * BALLAST)

    def _lengths(self, queries: Rows) -> Array:
        if self.fused is not None and PRODUCTS.entry is not None:
            squares = self._products(queries, True)[1]
        else:
            squares = self.device.squares(self.base.coordinates(queries, True, dtype=np.float32))
        return self.device.xp.sqrt(self.device.widen(squares))

    def lift(self, rows: Rows, as_queries: bool) -> Rows:
        device = self.device
        xp = self.device.xp
        components, squares = self._products(rows, as_queries)
        rest = xp.sqrt(xp.abs(squares * (1 + BALLAST) - device.squares(components)))
        return Rows(device, xp.concat([components, rest[:, None]], axis=1))

    def hidden(self, lifted: Rows) -> Array:
        """Add up two remainders of about this length at right angles, and the slack of `reach`."""
        points = lifted.read() * self.scale
        return 2.0 * points[:, -1] ** 2 + 6 * self.error * self.device.squares(points)


class PooledSpace(Projection):
    """A projection for the 1-norm. Each feature is added to, or taken from, one of a few sums."""

    def _error(self, basis: Array, of_product: float) -> float:
        if np.abs(basis).sum(axis=1).max() > 1:
            raise np.linalg.LinAlgError("The basis counts a feature more than once.")
        return of_product

    def _lengths(self, queries: Rows) -> Array:
        points = self.base.coordinates(queries, True, dtype=np.float32)
        return self.device.widen(self.device.xp.sum(self.device.xp.abs(points), axis=1))

    def lift(self, rows: Rows, as_queries: bool) -> Rows:
        return Rows(self.device, self._products(rows, as_queries)[0])


def projection_of(base: Space, basis: Array, references: Rows, members: Array | None) -> Projection:
    """Return the projection of `base` on this basis that suits its norm."""
    return (PooledSpace if base.norm == 1 else ProjectedSpace)(base, basis, references, members)
