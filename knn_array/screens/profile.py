"""Facts about the data that its shape cannot tell. Each is probed when it is first asked for."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.filters import Filter
from ..core.measure import Measure
from ..core.rows import Rows, scattered
from ..devices.blas import matmul
from ..devices.device import HOST, Array, size_of
from .bounds import LONGEST_SUM
from .spaces import Space, sample_rows, space_for

# A probe's sample of the references has about this many values.
SAMPLE_ELEMENTS = 1 << 16
# A probe looks at this many queries.
PROBED_QUERIES = 32
# The rows that a filter refuses are counted in a sample of this many.
FILTER_SAMPLE = 512
# Duplicates are looked for in a sample of this many rows.
DUPLICATE_SAMPLE = 256
# Bytes cannot rank two rows whose squared distance is below this share of their squared lengths.
BYTE_RESOLUTION = 1e-3
# For 16-bit codes, the share is this.
WORD_RESOLUTION = 2e-5
# For float32 products, the share is this much for each feature.
FLOAT_RESOLUTION = 2e-6


@dataclass
class Profile:
    """A segment's rows and a call's queries, and the results of the probes made on them."""

    measure: Measure
    rows: Rows
    members: Array | None  # These rows are not zero rows. None stands for all.
    draw_queries: Callable[[int], Array]  # It returns up to so many of the queries.
    facts: dict[Hashable, Any]
    # This returns the filter of those queries, if the call has one.
    draw_filter: Callable[[int], Filter] | None = None

    def fact[T](self, probe: Callable[..., T], *arguments: Hashable) -> T:
        """Return probe(self, *arguments), which is called only if its result is not known."""
        if (probe, arguments) not in self.facts:
            self.facts[probe, arguments] = probe(self, *arguments)
        result: T = self.facts[probe, arguments]
        return result

    @property
    def screened(self) -> int:
        """The number of rows that a screen would hold."""
        return len(self.rows) if self.members is None else int(self.members.shape[0])

    def sample(self, count: int) -> Rows:
        """Return up to `count` of the rows that a screen would hold."""
        return self.rows.sample(count, self.members)

    @functools.cached_property
    def queries(self) -> Rows:
        """A few of the queries."""
        return self.measure.prepare(self.draw_queries(PROBED_QUERIES))

    @property
    def space(self) -> Any:
        """The Space of the rows, or None if they have none."""
        return self.fact(_probe_space)

    def expected_within(self, radius: float) -> int:
        """Estimate how many rows are within `radius` of a query."""
        rows = self.rows
        sample = rows.sample(max(256, min(len(rows) // 16, 4 * SAMPLE_ELEMENTS // rows.width)))
        within = self.measure.dense(self.queries, sample) <= radius
        return int(rows.device.xp.count_nonzero(within)) * len(rows) // size_of(within)

    def refused_nearer(self) -> int:
        """Estimate how many rows are nearer to a query than any that passes its filter."""
        if self.draw_filter is None:
            return 0
        total = len(self.rows)
        positions = scattered(HOST, min(FILTER_SAMPLE, total), total)
        distances = self.measure.dense(self.queries, self.rows[positions])
        passes = self.draw_filter(len(distances)).passes(positions)
        nearest = np.where(passes, distances, np.inf).min(axis=1, keepdims=True)
        return int(np.count_nonzero(distances < nearest)) * total // distances.size

    @property
    def equal_references(self) -> float:
        """The share of the pairs of references that are equal."""
        return self.fact(_probe_equal_references)

    @property
    def equal_queries(self) -> float:
        """The share of the pairs of queries that are equal."""
        return _equal_share(self.draw_queries(DUPLICATE_SAMPLE))


def _probe_space(profile: Profile) -> Space | None:
    metric = profile.measure.metric
    if metric.layout != "dense" or not profile.screened:
        return None
    return space_for(metric, profile.rows, profile.members)


def _probe_equal_references(profile: Profile) -> float:
    return _equal_share(profile.rows.values)


def _equal_share(rows: Array) -> float:
    """Return the share of the pairs of rows that are equal in up to 64 of their columns.

    Only DUPLICATE_SAMPLE of the NumPy rows are read.
    """
    sampled = scattered(HOST, min(DUPLICATE_SAMPLE, len(rows)), len(rows))
    narrowed = np.ascontiguousarray(rows[sampled, :: 1 + rows.shape[1] // 64])
    copies = np.unique_counts(narrowed.view(f"V{narrowed[0].nbytes}")).counts
    return float(np.vecdot(copies, copies - 1)) / len(narrowed) ** 2


class Resolution(NamedTuple):
    """How much quantisation error matters to these rows.

    Each `ties` field is the share of the pairs that are too close for that precision to rank.
    """

    dimension: float  # The angles between the rows suggest this effective dimension.
    byte_ties: float = 0.0
    word_ties: float = 0.0
    float_ties: float = 0.0
    # Rows with a few large coordinates give bytes at least this many candidates per neighbour.
    fewest_byte_candidates: float = 0.0


def probe_resolution(profile: Profile) -> Resolution:
    """Measure the effective dimension and the near ties of a sample of the rows."""
    space = profile.space
    points = space.coordinates(profile.sample(max(24, sample_rows(profile.rows) // 2)), False)
    products = matmul(points, points.T)
    pairs = np.tri(len(points), k=-1, dtype=bool)
    squares = products.diagonal() + 1e-100
    gaps = (1 - 2 * products / (squares + squares[:, None]))[pairs]
    if len(gaps) < 2:
        return Resolution(1.0)
    cosines = products / np.sqrt(squares * squares[:, None])
    means = cosines.mean(axis=0)  # The error of the space's centre causes these.
    cosines = (cosines - means - means[:, None])[pairs]
    limits = BYTE_RESOLUTION, WORD_RESOLUTION, FLOAT_RESOLUTION * min(space.width, LONGEST_SUM)
    ties = (np.count_nonzero((gaps > 1e-14) & (gaps < limit)) / len(gaps) for limit in limits)
    return Resolution(min(space.width, 1 / (cosines.var() + 1e-100)), *ties)


def known_space(facts: dict[Hashable, Any]) -> Any:
    """Return the Space among a Profile's facts. Planning a dense screen always probes it."""
    return facts.get((_probe_space, ()))
