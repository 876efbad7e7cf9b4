"""What a search is asked for, and the settings that it runs under."""

import functools
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.filters import Filter
from ..core.inputs import as_numbers
from ..core.validation import check_lengths, check_number, check_option
from ..devices.boundary import Boundary
from ..devices.origins import on_host
from ..devices.places import Array, Place

ALGORITHMS = ("auto", "portable", "tuned", "brute", "kd_tree", "ball_tree")
# Working bytes for each distance that is selected from, or kept.
ENTRY_BYTES = 64
# The same for a neighbour within a radius, with its part in a vote.
VOTED_ENTRY_BYTES = 128


class Want(NamedTuple):
    """The k nearest or, where k is None, everything within the radius."""

    k: int | None
    radius: Any = 0.0  # a number, or a column with one for each query
    among: Array | None = None  # a NumPy mask of the rows that may be found
    filter: Filter | None = None

    @property
    def has_one_radius(self) -> bool:
        return isinstance(self.radius, float)

    @property
    def is_shared(self) -> bool:
        """Whether every query wants the same."""
        return self.has_one_radius and (self.filter is None or self.filter.lows is None)

    def of(self, place: Place, which: slice | Array) -> Want:
        """For some of the queries."""
        if self.is_shared:
            return self
        radius = self.radius
        if not self.has_one_radius:
            radius = (
                place.put(radius[which, :])
                if isinstance(which, slice)
                else place.gather(radius, which)
            )
        return self._replace(radius=radius, filter=self.filter and self.filter.of(place, which))

    def for_rows(self, rows: slice) -> Want:
        """For a run of the references."""
        among, filter = None if self.among is None else self.among[rows], self.filter
        return self._replace(among=among, filter=filter and filter._replace(keys=filter.keys[rows]))

    def restricted(self, mask: Array | None) -> Want:
        if mask is None:
            return self
        return self._replace(among=mask if self.among is None else mask & self.among)

    def with_self(self) -> Want:
        """For fitted rows as queries, each of which is then left out."""
        return self if self.k is None else self._replace(k=self.k + 1)

    def at_most(self, count: int) -> Want:
        return self if self.k is None or self.k <= count else self._replace(k=count)

    def check_width(self, count: int, width: int, memory: int) -> None:
        """Only a radius can find more neighbours than the batch was sized for."""
        if self.k is None and count > 1 and count * width * VOTED_ENTRY_BYTES > memory:
            raise TooWideError


class TooWideError(Exception):
    """A batch's neighbours within a radius do not fit the working memory. Split it."""


@dataclass(frozen=True, slots=True)
class Settings:
    """Choices that change time and memory, and never an answer."""

    algorithm: str = "auto"
    n_jobs: int | None = None
    working_memory: float | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_option(self.algorithm, "algorithm", ALGORITHMS)
        check_option(self.progress, "progress", (True, False))
        if self.working_memory is not None:
            check_number(self.working_memory, "working_memory", unit="of MiB ")
        n_jobs: Any = self.n_jobs
        if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
            raise ValueError(
                f"n_jobs={n_jobs!r} is not valid; pass a count, or None for all cores."
            )

    def boundary(self, place: Place, source: Place) -> Boundary:
        return Boundary(place, source, self.n_jobs, self.working_memory, self.algorithm)


_known = functools.lru_cache(maxsize=64, typed=True)(Settings)


def checked_settings(*given: Any) -> Settings:
    try:
        return _known(*given)
    except TypeError:  # one cannot be hashed, and the checks will say which
        return Settings(*given)


def check_radius(radius: Any, metric: Any) -> float:
    if metric == "inner_product" and isinstance(radius, numbers.Real) and radius < 0:
        return float(radius)  # its distances are negated products
    return check_number(radius, "radius", may_be_zero=True)


def as_radius(radius: Any, metric: Any, queries: int) -> Any:
    """A number, or a column with one for each query."""
    if isinstance(radius, numbers.Real) or np.ndim(radius := on_host(radius)) == 0:
        return check_radius(radius[()] if isinstance(radius, np.ndarray) else radius, metric)
    radii = as_numbers(radius, "radius")[0].astype(np.float64).reshape(-1, 1)
    check_lengths(queries, len(radii), "radius")
    check_radius(float(radii.min(initial=0.0)), metric)
    return radii
