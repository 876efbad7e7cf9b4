"""Find principal components in a sample, and predict how many candidates each choice leaves."""

import math
from typing import NamedTuple

import numpy as np

from ..core.rows import Rows
from ..devices.blas import matmul, one_thread
from ..devices.device import Array
from ..devices.threads import parallel_map, split
from .options import ComponentChoice, Cost, PlanOption, Problem
from .profile import Profile
from .spaces import Space

# This many components are enough to sort rows into blocks by.
PRUNING_COMPONENTS = 15
# A scan works on at most this many components.
MOST_COMPONENTS = 191
# The sample has this many rows for each component.
ROWS_PER_COMPONENT = 10
# The matrix that rotates whole rows is square, so they may be only this wide.
WIDEST_ROTATION = 4096
# This many rows show whether components are worth finding.
FIRST_ROWS = 64
# Features are assigned to their sums in this many rounds.
POOLING_ROUNDS = 5
# Rows whose largest coordinate is this many times their typical one round badly to bytes.
SPIKY = 8.0
# A screen's rounding error is this share of the length of an evenly spread row.
EVEN_LOSS = 0.012


class ProjectionRates(NamedTuple):
    """The rates of finding components and of projecting rows onto them, in nanoseconds."""

    finding: float = 2e6
    finding_value: float = 40  # Each value of the sample takes this long.
    value: float = 1.2  # Each value of a projected row takes this long.
    product: float = 0.025
    call: float = 200e3
    round_call: float = 100e3  # This and the next two are for the refine's second round.
    round_query: float = 2500
    round_candidate: float = 40


PROJECTION_RATES = {
    "default": ProjectionRates(),
    "avx512": ProjectionRates(940e3, 19, 0.63, 0.012, 110e3, 12e3, 690, 9.7),
}
# A query is projected for its codes, and then twice more for its reach.
PROJECTIONS_PER_QUERY = 3
# Finding components is priced for a sample of this many rows for each.
PRICED_ROWS_PER_COMPONENT = 8
# That sample is priced for at most this many rows.
MOST_PRICED_ROWS = 768


def _on_host(space: Space, rows: Rows, as_queries: bool) -> Array:
    return space.coordinates(rows, as_queries, dtype=np.float32)


def _lengths(points: Array) -> Array:
    return np.sqrt(np.vecdot(points, points).astype(np.float64)) + 1e-30


def kth_distances(near: Array, rank: float, width: int) -> tuple[Array, float]:
    """From each query's 2nd and 16th distances, estimate those at `rank`, and the dimension.

    The rows within r are taken to grow as r ** dimension.
    """
    growth = max(1e-6, float(np.mean(np.log(near[:, 1] / near[:, 0]))))
    dimension = min(width, math.log(8) / growth)
    return near[:, 0] * (rank / 2) ** (1 / dimension), dimension


class Components:
    """Up to `most` principal components of a sample, and the numbers of them worth a scan.

    There are none where a few rows show that the data is already even and spread out.
    """

    def __init__(
        self, space: Space, references: Rows, members: Array | None, queries: Rows, most: int
    ) -> None:
        self.width = space.width
        self.count = len(references)
        self.most = 0
        self.sizes = list[int]()
        few = _on_host(space, references.sample(FIRST_ROWS, members), False)
        few = few / _lengths(few)[:, None]
        crest = float(np.median(np.abs(few).max(axis=1))) * math.sqrt(self.width)
        cosines = matmul(few, few.T)[np.triu_indices(len(few), 1)]
        concentrated = cosines.var() > 4 / self.width
        most = min(most, max(8, self.width // 32 * 8) - 1)
        if not (concentrated or crest > SPIKY):
            return
        sample = references.sample(ROWS_PER_COMPONENT * max(most, 64), members)
        self.sample = _on_host(space, sample, False)
        self.queries = _on_host(space, queries, True)
        with one_thread():
            self.basis = self._leading(max(most, 23))[:, :most] if concentrated else few[:0].T
        self.crest = crest
        self.most = self.basis.shape[1]
        fewer = {
            int((self.most + 1) * share) // 4 * 4 - 1 for share in (1 / 8, 1 / 4, 1 / 2, 3 / 4)
        }
        whole = self.width if self.width <= WIDEST_ROTATION else 0
        self.sizes = sorted(size for size in {*fewer, self.most, whole} if size > 0)

    def _leading(self, most: int) -> Array:
        """Find the leading components by one step of subspace iteration on clipped rows."""
        lengths = _lengths(self.sample)
        rows = self.sample / np.maximum(lengths, 2 * np.median(lengths))[:, None].astype(np.float32)
        start = rows[:most].T
        halves = split(len(rows), -(-len(rows) // 2))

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

    def predict(self, k: int) -> tuple[float, list[ComponentChoice]]:
        """Return the candidates per neighbour of bytes on the plain rows, and of each choice."""
        basis = self.basis.astype(np.float32)
        rows = matmul(self.sample, basis)
        queries = matmul(self.queries, basis)
        uneven = max(EVEN_LOSS, self.crest / 90 / math.sqrt(12))
        whole = self._near(self.sample, self.queries)
        choices = []
        for size in self.sizes:
            if size == self.width:
                choices.append(ComponentChoice(size, self._candidates(whole, 0.0, EVEN_LOSS, k)))
                continue
            rests = np.abs(_lengths(self.queries) ** 2 - _lengths(queries[:, :size]) ** 2)
            near = self._near(rows[:, :size], queries[:, :size])
            choices.append(ComponentChoice(size, self._candidates(near, rests, EVEN_LOSS, k)))
        return self._candidates(whole, 0.0, uneven, k), choices

    def pooled(self) -> Array:
        """Return a basis that adds up features which vary together, each in one sum only."""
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
        """Return each query's 2nd and 16th distances. The first may be to itself."""
        squares = (
            np.vecdot(rows, rows)
            - 2 * matmul(queries, rows.T)
            + np.vecdot(queries, queries)[:, None]
        )
        return np.sqrt(np.abs(np.sort(squares, axis=1)[:, [1, 15]]).astype(np.float64)) + 1e-20

    def _candidates(self, near: Array, rests: Array | float, loss: float, k: int) -> float:
        kth, dimension = kth_distances(near, k * len(self.sample) / self.count, self.width)
        horizon = np.sqrt(kth**2 + rests) + 2.4 * loss * _lengths(self.queries)
        typical = float(np.exp(min(dimension * np.median(np.log(horizon / kth)), 30)))
        # A few queries have far more than a typical one.
        return float(min(typical**1.9, 9 * typical))

    def rotated(self, kept: int) -> Array:
        """Return the first components, mixed so that every coordinate is about equally large."""
        i = np.arange(kept)
        angles = 2 * np.pi / kept * (np.outer(i, i) % kept)  # The Hartley transform is orthogonal.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (kept, 1))
        mixing = signs * (np.cos(angles) + np.sin(angles)) / math.sqrt(kept)
        return mixing if kept == self.width else matmul(self.basis[:, :kept], mixing)


def probe_components(profile: Profile, most: int) -> Components:
    """Find up to `most` principal components of the profile's rows."""
    return Components(profile.space, profile.rows, profile.members, profile.queries, most)


def predict_candidates(profile: Profile, k: int) -> tuple[float, list[ComponentChoice]]:
    """Return `Components.predict` for the profile's rows."""
    return profile.fact(probe_components, MOST_COMPONENTS).predict(k)


def projection_cost(problem: Problem, components: int) -> Cost:
    """Return the cost of finding so many components, and of projecting rows and queries on them."""
    rates = problem.rates(PROJECTION_RATES)
    row = problem.width * (components * rates.product + rates.value)
    sampled = min(PRICED_ROWS_PER_COMPONENT * components, MOST_PRICED_ROWS)
    finding = rates.finding + problem.width * sampled * rates.finding_value
    return Cost.of(finding + problem.references * row, rates.call, PROJECTIONS_PER_QUERY * row)


def is_worth_projecting(
    problem: Problem, rival: PlanOption, components: int, margin: float
) -> bool:
    """Return whether `rival` takes `margin` times as long as projecting the rows would."""
    seconds = margin * projection_cost(problem, components).build
    return problem.max_screen_bytes == math.inf and seconds < problem.seconds(rival)
