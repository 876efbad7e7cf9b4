"""What the user asked a search for."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from ..core.filters import Filter, select_rows
from ..core.inputs import as_numbers
from ..core.validation import check_lengths, check_number, check_option
from ..devices.context import Settings
from ..devices.device import HOST, Array, Device
from ..devices.origins import on_host

ALGORITHMS = ("auto", "portable", "tuned", "brute", "kd_tree", "ball_tree")
# Each distance that is selected from, or kept, takes this many bytes of working memory.
ENTRY_BYTES = 64
# A neighbour within a radius takes this many, with its part in a vote.
RADIUS_ENTRY_BYTES = 128


class BatchTooLargeError(Exception):
    """The neighbours within a radius of one batch do not fit the working memory."""


class SearchParams(NamedTuple):
    """Find each query's k nearest rows within a radius or, where `k` is None, all those."""

    k: int | None
    settings: Settings
    radius: float = math.inf  # This is the radius of every query, or else the median of `radii`.
    radii: Array | None = None  # These are each query's own radius, with shape (queries, 1).
    mask: Array | None = None  # This NumPy array marks the rows that may be found.
    filter: Filter | None = None
    # This SciPy CSR array of shape (queries, rows) marks the rows that each query may not find.
    excluded: Any = None
    spare: int = 0  # So many of the k are sought only in case they are among the `excluded`.
    only_counts: bool = False  # A radius search gives only each query's number of neighbours.
    total_queries: int = 1  # The whole call has this many, and a batch may have fewer.

    def within(self, radius: Any, metric: Any, queries: int, name: str = "radius") -> SearchParams:
        """Check and add a user's radius, which is one number or one for each of the `queries`."""
        if isinstance(radius, numbers.Real) or np.ndim(radius := on_host(radius)) == 0:
            number = radius[()] if isinstance(radius, np.ndarray) else radius
            return self._replace(radius=check_radius(number, metric, name))
        radii = as_numbers(radius, name)[0].astype(np.float64).reshape(-1, 1)
        check_lengths(queries, len(radii), name)
        check_radius(float(radii.min(initial=0.0)), metric, name)
        median = float(np.sort(radii, axis=None)[queries // 2]) if queries else 0.0
        return self._replace(radius=median, radii=radii)

    @property
    def has_radius(self) -> bool:
        """Whether any row could be too far to be found."""
        return self.radius < math.inf or self.radii is not None

    @property
    def edge(self) -> Any:
        """The radius as a number or a column, to compare with (queries, rows) distances."""
        return self.radius if self.radii is None else self.radii

    @property
    def is_same_for_all(self) -> bool:
        """Whether no query has a radius or a filter of its own."""
        filter = self.filter
        return self.radii is None and (filter is None or filter.intervals.shape[0] == 1)

    def for_queries(self, device: Device, which: slice | Array) -> SearchParams:
        """Return the parameters of the queries in a slice, or at positions, for use on `device`."""
        if self.is_same_for_all and self.excluded is None:
            return self
        radii = None if self.radii is None else device.put(select_rows(self.radii, which))
        filter = None if self.filter is None else self.filter.for_queries(which)
        excluded = self.excluded
        if excluded is not None:
            excluded = excluded[which if isinstance(which, slice) else HOST.put(which)]
        return self._replace(radii=radii, filter=filter, excluded=excluded)

    def for_rows(self, rows: slice) -> SearchParams:
        """Return the parameters for a slice of the references, whose rows then count from 0."""
        mask = None if self.mask is None else self.mask[rows]
        filter = self.filter and self.filter._replace(keys=self.filter.keys[:, rows])
        excluded = None if self.excluded is None else self.excluded[:, rows]
        return self._replace(mask=mask, filter=filter, excluded=excluded)

    def masked(self, mask: Array | None) -> SearchParams:
        """Return the parameters with only the rows in `mask` allowed, besides any earlier mask."""
        if mask is None:
            return self
        return self._replace(mask=mask if self.mask is None else mask & self.mask)

    def with_one_more(self) -> SearchParams:
        """Return the parameters with k + 1, for queries that find themselves and are left out."""
        return self if self.k is None else self._replace(k=self.k + 1)

    def at_most(self, count: int) -> SearchParams:
        """Return the parameters with k lowered to `count`, if it is above that."""
        return self if self.k is None or self.k <= count else self._replace(k=count)

    def check_batch(self, queries: int, width: int, memory: int) -> None:
        """Raise BatchTooLargeError if (queries, width) neighbours exceed `memory` bytes.

        Only a radius search can find more neighbours than its batch was sized for.
        """
        if self.k is None and queries > 1 and queries * width * RADIUS_ENTRY_BYTES > memory:
            raise BatchTooLargeError


def check_radius(radius: Any, metric: Any, name: str = "radius") -> float:
    """Return a user's radius as a float, or raise if it is out of range for the named metric."""
    if metric == "inner_product" and isinstance(radius, numbers.Real) and radius < 0:
        return float(radius)  # That metric's distances are negated products.
    return check_number(radius, name, may_be_zero=True)


def checked_settings(algorithm: Any, n_jobs: Any, working_memory: Any, progress: Any) -> Settings:
    """Return a user's settings, or raise an error that names the one which is not valid."""
    check_option(algorithm, "algorithm", ALGORITHMS)
    check_option(progress, "progress", (True, False))
    if working_memory is not None:
        check_number(working_memory, "working_memory", unit="of MiB ")
    if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs={n_jobs!r} is not valid; pass a count, or None for all cores.")
    return Settings(algorithm, None if n_jobs is None else int(n_jobs), working_memory, progress)
