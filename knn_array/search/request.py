"""What a search is asked for, and the settings that it runs under."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.validation import check_number, check_option
from ..devices.boundary import Boundary
from ..devices.places import Place

ALGORITHMS = ("auto", "portable", "tuned", "brute", "kd_tree", "ball_tree")
# Working bytes for each distance that is selected from, or kept.
ENTRY_BYTES = 64


class Want(NamedTuple):
    """The k nearest or, where k is None, everything within the radius.

    With `as_set`, the k may come in any order, and their distances mean nothing.
    """

    k: int | None
    radius: float = 0.0
    as_set: bool = False

    def check_width(self, count: int, width: int, memory: int) -> None:
        """Only a radius can find more neighbours than the batch was sized for."""
        if self.k is None and count > 1 and count * width * ENTRY_BYTES > memory:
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
            check_number(self.working_memory, "working_memory")
        n_jobs: Any = self.n_jobs
        if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
            raise ValueError(
                f"n_jobs={n_jobs!r} is not valid; pass a count, or None for all cores."
            )

    def boundary(self, place: Place, source: Place) -> Boundary:
        return Boundary(place, source, self.n_jobs, self.working_memory)
