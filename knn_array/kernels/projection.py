"""A space of few, evenly sized coordinates: rotated principal components, and the rest's length."""

from __future__ import annotations

import math

import numpy as np

from ..core.devices import Array
from ..core.rows import Rows
from ..core.threads import matmul, spans
from .bounds import FLOAT32, FLOAT64, product_error
from .spaces import SAMPLE, Space

# This share of a row's squared length joins the rest, whose square root is then well conditioned.
BALLAST = 2.0**-7
# Features in one float32 product. Shorter sums have a smaller worst-case error, which
# matters where there are many components.
SUMMED_AT_ONCE = 128


class ProjectedSpace(Space):
    """Row y of `base` lifts to (y B, sqrt((1 + BALLAST) |y|^2 - |y B|^2)), for orthonormal B."""

    lifts = loose = True

    def __init__(self, base: Space, basis: Array, references: Rows, members: Array | None) -> None:
        self.base, self.metric, self.place, self.norm = base, base.metric, base.place, 2.0
        xp, (width, kept) = self.place.xp, basis.shape
        # Off the host, a float32 product may be rounded to TF32.
        self.dtype = xp.float32 if self.place.is_host else xp.float64
        self.pieces = spans(
            width, SUMMED_AT_ONCE * max(1, 64 // kept) if self.place.is_host else width
        )
        basis = basis.astype(np.float32).astype(np.float64)
        if np.linalg.norm(matmul(basis.T, basis) - np.eye(kept)) > BALLAST / 16:
            raise np.linalg.LinAlgError("The basis is not orthonormal.")
        self.basis = xp.astype(self.place.put(np.ascontiguousarray(basis)), self.dtype)

        rounding = FLOAT32 if self.place.is_host else FLOAT64
        terms = self.pieces[0].stop + len(self.pieces)
        of_components = product_error(terms, rounding) * math.sqrt(kept)
        of_square = 2.1 * of_components + product_error(width + kept, rounding)
        self.error = of_components + of_square / math.sqrt(0.9 * BALLAST) + 4 * rounding
        self._frame(self.lift(references.sample(SAMPLE, members), as_queries=False))
        self.magnification = self.scale

    def lift(self, rows: Rows, as_queries: bool) -> Rows:
        place, xp = self.place, self.place.xp
        points = self.base.coordinates(rows, as_queries, dtype=self.dtype)
        products = (matmul(points[:, piece], self.basis[piece, :]) for piece in self.pieces)
        components = next(products)
        for product in products:
            components += product
        rest = xp.sqrt(xp.abs(place.squares(points) * (1 + BALLAST) - place.squares(components)))
        return Rows(place, xp.concat([components, rest[:, None]], axis=1))

    def hidden(self, lifted: Rows) -> Array:
        """Two rests of about this length, at about right angles, and what `reach` allows for."""
        points = lifted.read() * self.scale
        return 2.0 * points[:, -1] ** 2 + 6 * self.error * self.place.squares(points)

    def allowance(self, queries: Rows) -> tuple[float, Array]:
        """(a, b) such that rows within r in the base space are within a * r + b here."""
        squares = self.place.squares(self.base.coordinates(queries, True, dtype=self.dtype))
        lengths = 1.01 * self.place.xp.sqrt(self.place.widen(squares))
        stretch = math.sqrt(1 + BALLAST) + self.error
        return stretch * self.scale, (2.0 * self.error * lengths + 2.0**-40) * self.scale

    def reach(self, distances: Array, queries: Rows) -> Array:
        stretch, slack = self.allowance(queries)
        return self.base.reach(distances, queries) * stretch + slack
