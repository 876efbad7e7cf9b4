"""Facts about the data that its shape cannot tell, each probed when it is first asked for."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..core.measure import Measure
from ..core.rows import Rows
from ..devices.blas import matmul
from ..devices.places import HOST, Array
from .bounds import LONGEST_SUM
from .spaces import Space, sample_rows, space_for

SAMPLE_ELEMENTS = 1 << 16
PROBE_QUERIES, REPEAT_ROWS = 32, 256
# Bytes, and words, cannot rank rows whose squared distance is below this share of their squared
# lengths. For float32 products, the share is this much for each feature.
BYTE_BLUR, WORD_BLUR, FLOAT_BLUR = 1e-3, 2e-5, 2e-6


class Prepared(Protocol):
    def measure(self) -> Measure: ...
    def rows(self) -> Rows: ...
    def directed(self) -> Array | None:
        """The rows that are not blank, where None stands for all."""


class Profile:
    """`draw(n)` gives up to n of the queries. Facts are kept in `known`, for later jobs."""

    def __init__(self, data: Prepared, draw: Callable[[int], Array], known: dict[Hashable, Any]):
        self.data, self.draw, self.known = data, draw, known

    def fact[T](self, probe: Callable[..., T], *arguments: Hashable) -> T:
        """probe(self, *arguments), which is called once."""
        if (probe, arguments) not in self.known:
            found = probe(self, *arguments)
            self.rows.place.wait()  # another thread may use it at once, on another stream
            self.known.setdefault((probe, arguments), found)
        result: T = self.known[probe, arguments]
        return result

    @property
    def rows(self) -> Rows:
        return self.data.rows()

    @property
    def screened(self) -> int:
        """The number of rows that a screen would hold."""
        members = self.data.directed()
        return len(self.rows) if members is None else int(members.shape[0])

    def sample(self, count: int) -> Rows:
        return self.rows.sample(count, self.data.directed())

    @functools.cached_property
    def queries(self) -> Rows:
        return self.data.measure().prepare(self.draw(PROBE_QUERIES))

    @property
    def has_space(self) -> bool:
        return self.fact(_space) is not None

    @property
    def space(self) -> Space:
        space = self.fact(_space)
        assert space is not None
        return space

    def expected_within(self, radius: float) -> int:
        rows = self.rows
        sample = rows.sample(max(256, min(len(rows) // 16, 4 * SAMPLE_ELEMENTS // rows.width)))
        within = self.data.measure().dense(self.queries, sample) <= radius
        return int(rows.place.xp.count_nonzero(within)) * len(rows) // int(within.size)

    @property
    def equal_references(self) -> float:
        """The share of their pairs that are equal."""
        return self.fact(_equal_references)

    @property
    def equal_queries(self) -> float:
        return _equal_share(self.draw(REPEAT_ROWS))


def _space(profile: Profile) -> Space | None:
    metric, members = profile.data.measure().metric, profile.data.directed()
    return space_for(metric, profile.rows, members) if profile.screened else None


def _equal_references(profile: Profile) -> float:
    return _equal_share(profile.rows.sample(REPEAT_ROWS).values)


def _equal_share(rows: Array) -> float:
    """As far as some of the columns show."""
    narrowed = np.ascontiguousarray(HOST.put(rows)[:, :: 1 + rows.shape[1] // 64])
    copies = np.unique_counts(narrowed.view(f"V{narrowed[0].nbytes}")).counts
    return float(np.vecdot(copies, copies - 1)) / len(narrowed) ** 2


class Blur(NamedTuple):
    """How well each precision can tell the rows apart."""

    dimension: float  # as the angles between rows suggest
    byte_twins: float = 0.0  # the share of pairs so close that bytes cannot rank them
    word_twins: float = 0.0  # the same for 16-bit codes
    float_twins: float = 0.0  # the same for float32 products


def blur_of(profile: Profile) -> Blur:
    space = profile.space
    points = space.coordinates(profile.sample(max(24, sample_rows(profile.rows) // 2)), False)
    products, pairs = matmul(points, points.T), np.tri(len(points), k=-1, dtype=bool)
    squares = products.diagonal() + 1e-100
    sums = squares + squares[:, None]
    gaps = (1 - 2 * products / sums)[pairs]
    cosines = products / np.sqrt(squares * squares[:, None])
    means = cosines.mean(axis=0)  # which come of the centre's own error
    cosines = (cosines - means - means[:, None])[pairs]
    if len(gaps) < 2:
        return Blur(1.0)
    blurs = BYTE_BLUR, WORD_BLUR, FLOAT_BLUR * min(space.width, LONGEST_SUM)
    shares = (np.count_nonzero((gaps > 1e-14) & (gaps < blur)) / len(gaps) for blur in blurs)
    return Blur(min(space.width, 1 / (cosines.var() + 1e-100)), *shares)
