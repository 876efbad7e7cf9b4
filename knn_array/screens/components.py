"""Find principal components in a sample, and predict how many candidates each choice leaves."""

import math
from typing import NamedTuple

import numpy as np

from ..core.rows import Rows
from ..devices.blas import matmul, one_thread
from ..devices.places import Array
from ..devices.threads import parallel_map, spans
from .spaces import Space

# Enough to sort rows into blocks by, and the most that a screen works on.
GUIDE_COMPONENTS, MOST_COMPONENTS = 15, 191
ROWS_PER_COMPONENT = 10
WIDEST_ROTATION = 4096  # its matrix is square
FIRST_ROWS = 64
POOLING_ROUNDS = 5
# Rows whose largest coordinate is this many times their typical one round badly to bytes.
SPIKY = 8.0
# A screen's rounding error, as a share of an evenly spread row's length.
EVEN_LOSS = 0.012


class Choice(NamedTuple):
    kept: int | None  # components; None for the space as it is
    surplus: float  # candidates for each neighbour


def _on_host(space: Space, rows: Rows, as_queries: bool) -> Array:
    return space.coordinates(rows, as_queries, dtype=np.float32)


def _lengths(points: Array) -> Array:
    return np.sqrt(np.vecdot(points, points).astype(np.float64)) + 1e-30


def kth_distances(near: Array, rank: float, width: int) -> tuple[Array, float]:
    """From each query's 2nd and 16th distances, those at another rank, and the dimension.

    The rows within r are taken to grow as r ** dimension.
    """
    growth = max(1e-6, float(np.mean(np.log(near[:, 1] / near[:, 0]))))
    dimension = min(width, math.log(8) / growth)
    return near[:, 0] * (rank / 2) ** (1 / dimension), dimension


class Components:
    """There are no choices where a few rows show that the data is already even and spread out."""

    def __init__(
        self, space: Space, references: Rows, members: Array | None, queries: Rows, most: int
    ) -> None:
        self.width, self.count = space.width, len(references)
        self.most, self.sizes = 0, list[int]()
        few = _on_host(space, references.sample(FIRST_ROWS, members), False)
        few = few / _lengths(few)[:, None]
        crest = float(np.median(np.abs(few).max(axis=1))) * math.sqrt(self.width)
        cosines = matmul(few, few.T)[np.triu_indices(len(few), 1)]
        concentrated = cosines.var() > 4 / self.width
        most = min(most, max(8, self.width // 32 * 8) - 1)
        if not (concentrated or crest > SPIKY):
            return
        sample = references.sample(ROWS_PER_COMPONENT * max(most, 64), members)
        self.sample, self.queries = _on_host(space, sample, False), _on_host(space, queries, True)
        with one_thread():
            self.basis = self._leading(max(most, 23))[:, :most] if concentrated else few[:0].T
        self.crest, self.most = crest, self.basis.shape[1]
        fewer = {
            int((self.most + 1) * share) // 4 * 4 - 1 for share in (1 / 8, 1 / 4, 1 / 2, 3 / 4)
        }
        whole = self.width if self.width <= WIDEST_ROTATION else 0
        self.sizes = sorted(size for size in {*fewer, self.most, whole} if size > 0)

    def _leading(self, most: int) -> Array:
        """One step of subspace iteration, from some of the rows, with outliers shortened."""
        lengths = _lengths(self.sample)
        rows = self.sample / np.maximum(lengths, 2 * np.median(lengths))[:, None].astype(np.float32)
        start, halves = rows[:most].T, spans(len(rows), -(-len(rows) // 2))

        def step(half: slice) -> tuple[Array, Array]:
            scores = rows[half] @ start
            return rows[half].T @ scores, scores.T.astype(np.float64) @ scores

        both = zip(*parallel_map(step, halves), strict=True)
        spanning, gram = (np.sum(parts, axis=0) for parts in both)
        gram += np.eye(len(gram)) * (1e-12 * np.trace(gram) + 1e-300)
        spanning = spanning @ np.linalg.inv(np.linalg.cholesky(gram)).T
        values, vectors = np.linalg.eigh(spanning.T @ spanning)
        sound = np.flatnonzero(values > 1e-9 * values[-1])[::-1]
        return spanning @ (vectors[:, sound] / np.sqrt(values[sound]))

    def predict(self, k: int) -> list[Choice]:
        if not self.sizes:
            return []
        basis = self.basis.astype(np.float32)
        rows, queries = matmul(self.sample, basis), matmul(self.queries, basis)
        uneven = max(EVEN_LOSS, self.crest / 90 / math.sqrt(12))
        whole = self._near(self.sample, self.queries)
        choices = [Choice(None, self._surplus(whole, 0.0, uneven, k))]
        for size in self.sizes:
            if size == self.width:
                choices.append(Choice(size, self._surplus(whole, 0.0, EVEN_LOSS, k)))
                continue
            rests = np.abs(_lengths(self.queries) ** 2 - _lengths(queries[:, :size]) ** 2)
            near = self._near(rows[:, :size], queries[:, :size])
            choices.append(Choice(size, self._surplus(near, rests, EVEN_LOSS, k)))
        return choices

    def pooled(self) -> Array:
        """A basis that adds up features which rise and fall together, each in one sum only."""
        scores = matmul(self.sample, self.basis.astype(np.float32))
        loadings = matmul(self.sample.T, scores / _lengths(scores.T).astype(np.float32))
        strongest = np.argsort(-_lengths(loadings))[: max(self.most + 1, self.width // 2)]
        pools = loadings[strongest[:: len(strongest) // (self.most + 1)][: self.most + 1]]
        for _ in range(POOLING_ROUNDS):
            fits = matmul(loadings, (pools / _lengths(pools)[:, None]).T)
            best = np.abs(fits).argmax(axis=1)[:, None] == np.arange(len(pools))
            basis = np.where(best, np.sign(fits), 0.0)
            pools = matmul(basis.T, loadings)
        return basis

    @staticmethod
    def _near(rows: Array, queries: Array) -> Array:
        """Each query's 2nd and 16th distances. The first may be to itself."""
        squares = (
            np.vecdot(rows, rows)
            - 2 * matmul(queries, rows.T)
            + np.vecdot(queries, queries)[:, None]
        )
        return np.sqrt(np.abs(np.sort(squares, axis=1)[:, [1, 15]]).astype(np.float64)) + 1e-20

    def _surplus(self, near: Array, rests: Array | float, loss: float, k: int) -> float:
        kth, dimension = kth_distances(near, k * len(self.sample) / self.count, self.width)
        horizon = np.sqrt(kth**2 + rests) + 2.4 * loss * _lengths(self.queries)
        typical = float(np.exp(min(dimension * np.median(np.log(horizon / kth)), 30)))
        return float(min(typical**1.9, 9 * typical))  # a few queries have far more

    def rotated(self, kept: int) -> Array:
        """The first components, mixed so that each coordinate is about as large as any other."""
        i = np.arange(kept)
        angles = 2 * np.pi / kept * (np.outer(i, i) % kept)  # the Hartley transform is orthogonal
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (kept, 1))
        mixing = signs * (np.cos(angles) + np.sin(angles)) / math.sqrt(kept)
        return mixing if kept == self.width else matmul(self.basis[:, :kept], mixing)
