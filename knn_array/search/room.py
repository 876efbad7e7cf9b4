"""Refuse neighbours within a radius that cannot fit in memory, long before it runs out."""

from collections.abc import Callable

import numpy as np

from ..core.rows import scattered
from ..core.validation import require_room
from ..devices.places import HOST, Array, Place
from ..devices.threads import HOST_MEMORY
from .request import Want

# A distance and an index, in their batch and again when the batches are joined.
NEIGHBOUR_BYTES = 32
SAMPLE = 128


class RadiusWatch:
    """`found_for(positions)` counts the neighbours of those queries."""

    def __init__(self, place: Place, count: int, want: Want, found_for: Callable[[Array], int]):
        self.place, self.count, self.want, self.found_for = place, count, want, found_for
        self.queries = self.found = self.checked = 0
        self.sampled = False

    def note(self, queries: int, found: int) -> None:
        self.queries, self.found = self.queries + queries, self.found + found
        held = NEIGHBOUR_BYTES * self.found
        projected = held * self.count / max(1, self.queries)
        if projected > HOST_MEMORY and not self.sampled and held > 2 * self.checked:
            self.checked = held
            if projected > self.place.room():  # the first queries may not be typical
                self.sampled = True
                self.sample()
        if held > max(HOST_MEMORY, 1.25 * self.checked):
            self.checked = held
            self._require(held / 2)

    def sample(self) -> None:
        positions = scattered(HOST, min(SAMPLE, self.count), self.count)
        self._require(NEIGHBOUR_BYTES * self.found_for(positions) * self.count / len(positions))

    def _require(self, size: float) -> None:
        what = (
            f"The neighbours within radius {np.max(self.want.radius):g} of {self.count:,} queries"
        )
        require_room(self.place, size, what, "lower the radius, or pass fewer queries at a time")
