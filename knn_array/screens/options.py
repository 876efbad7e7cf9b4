"""What the planner tells a screen about a job, and the options that the screen answers with."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..core.metrics import Metric
from ..core.rows import Rows
from ..devices.device import Array
from ..engines.engine import Kernels, Machine
from .profile import Resolution
from .screen import Screen
from .spaces import Space, has_sure_reach, screen_norm

# With fewer queries than this in a batch, too few of them share each read of the references.
EFFICIENT_BATCH = 1280
# A term with a division or a branch takes this many times as long as a Euclidean one.
BRANCHING_EFFORT = 3.0
# A term that needs `pow` takes this many times as long.
POWER_EFFORT = 10.0
# A term in a Python function takes this many times as long.
CALLABLE_EFFORT = 1000.0
# Sums of byte products must fit 32 bits, and float32 bounds must stay meaningful.
WIDEST_SCREEN = 1 << 16
# The screens number their padded rows in 31 bits.
MOST_SCREENED_ROWS = 1 << 30
# Off a CPU, below this many pairs times features, one tile beats a screen's launches.
SMALL_ON_DEVICE = 1 << 16
# Until the rows have been probed, they are assumed to have at most this effective dimension.
ASSUMED_DIMENSION = 64
NANOSECOND = 1e-9


class Cost(NamedTuple):
    """The seconds to build a screen, to start a call, and to answer one query."""

    build: float
    call: float
    query: float

    @classmethod
    def of(cls, build: float, call: float, query: float) -> Cost:
        """Make a cost from nanoseconds."""
        return cls(build * NANOSECOND, call * NANOSECOND, query * NANOSECOND)

    def plus(self, other: Cost) -> Cost:
        return Cost(self.build + other.build, self.call + other.call, self.query + other.query)


class ComponentChoice(NamedTuple):
    """A number of principal components, and the candidates per neighbour of a scan on them."""

    components: int
    candidates_per_neighbour: float


class ScreenInput(NamedTuple):
    """What a screen is built from."""

    space: Space  # Only dense rows have a space.
    rows: Rows
    members: Array | None  # The screen holds the rows at these positions. None stands for all.
    max_bytes: float  # The screen may keep this much.


class Fallback(NamedTuple):
    """A finer screen, which build(source, queries) makes for the unproved queries.

    It is kept under its `key`. With no key, it suits only those queries and is not kept.
    """

    key: Hashable
    build: Callable[..., Screen]


# A screen's own retries are given its input, a batch of queries, and the marks of those that are
# proved so far. They yield other screens, each with the marks of the queries that it is for.
type OwnRetries = Callable[[ScreenInput, Rows, Array], Iterator[tuple[Screen, Array]]]


class PlanOption(NamedTuple):
    """One way to search, and its cost. With no `build`, every pair is measured."""

    name: str
    cost: Cost
    kernels: Kernels = ()  # These CPU kernels must be loaded first.
    build: Callable[[ScreenInput], Screen] | None = None
    key: Hashable = None  # Options with equal keys build the same screen.
    nbytes: int = 0  # The screen takes this much memory.
    candidates_per_neighbour: float = 1.0
    has_kernels: bool = False  # The screen itself is a kernel, and not just the exact distance.
    is_coarse: bool = False  # It rounds more than float32 does.
    is_loose: bool = False  # Its space hides part of each distance.
    counts: bool = False  # Its screen has `count_within`, which gives a Counted.
    needs_resolution: bool = False  # Its cost depends on `Problem.resolution`.
    most_candidates: int | None = None  # A query holds this many, where that is not its capacity.
    batch: int = EFFICIENT_BATCH
    fallbacks: tuple[Fallback, ...] = ()  # The planner adds the portable screens to these.
    own_retries: OwnRetries | None = None


@dataclass(frozen=True)
class Problem:
    """All that the planner needs to know of one call's search of one segment."""

    metric: Metric
    references: int
    width: int  # A typical row stores this many values.
    queries: int  # The whole call has this many.
    k: int  # In a radius search, this is the number of neighbours expected.
    machine: Machine
    radius: float | None = None  # A radius search has a typical radius here.
    algorithm: str = "auto"
    metric_kernels: Kernels = ()  # These CPU kernels compute the metric.
    is_filtered: bool = False
    only_counts: bool = False  # A radius search needs only each query's number of neighbours.
    passing_share: float = 1.0  # This share of the rows pass a typical query's filter.
    equal_queries_agree: bool = True  # No query has a radius or a filter of its own.

    # These fields describe the segment's earlier searches.
    max_screen_bytes: float = math.inf
    earlier_queries: int = 0
    built: frozenset[Hashable] = frozenset()  # These are the keys of the screens that exist.
    distinct_references: int | None = None  # This is known once duplicates have been found.

    # The planner sets these fields from its probes.
    is_screenable: bool = True
    probed_resolution: Resolution | None = None
    refused_nearer: int = 0  # A query's filter refuses so many rows that are nearer than any other.
    projection: ComponentChoice | None = None  # A scan is to be priced on these components.

    @functools.cached_property
    def may_use_kernels(self) -> bool:
        is_allowed = self.algorithm != "portable" and self.metric.fold is not None
        return is_allowed and self.machine.has_kernels

    @property
    def exact_kernels(self) -> Kernels:
        """The CPU kernels that the refine may use."""
        return self.metric_kernels if self.may_use_kernels else ()

    @functools.cached_property
    def norm(self) -> float | None:
        """The norm of the metric's space, or None where no screen of dense rows can serve."""
        is_small = (
            self.queries * self.references * self.width < SMALL_ON_DEVICE
            and not self.machine.is_cpu
            and self.algorithm not in ("portable", "tuned")
        )
        is_too_large = self.width >= WIDEST_SCREEN or self.references >= MOST_SCREENED_ROWS
        if is_small or is_too_large or not self.is_screenable or self.radius == math.inf:
            return None
        if self.metric.layout != "dense" or self.metric.norm is None:
            return None
        return screen_norm(self.metric.norm)

    @property
    def resolution(self) -> Resolution:
        """How well each precision tells the rows apart, as probed or else as assumed."""
        return self.probed_resolution or Resolution(min(self.width, ASSUMED_DIMENSION))

    @property
    def can_count_boxes(self) -> bool:
        """Whether the rows of a box that is wholly within the radius can be counted together."""
        return self.only_counts and not self.is_filtered and has_sure_reach(self.metric)

    @property
    def probed_rank(self) -> int:
        """The rank among all the rows, with a margin, of the k-th row that passes the filter."""
        return self.k + 2 * self.refused_nearer

    @property
    def scan_width(self) -> int:
        """The coordinates that a scan reads for each row."""
        return self.width if self.projection is None else self.projection.components + 1

    @functools.cached_property
    def effort(self) -> float:
        """The time of one term of the metric, as a multiple of a Euclidean term's."""
        metric = self.metric
        if metric.fold is None:
            return CALLABLE_EFFORT
        if not metric.fold.compilable:
            return POWER_EFFORT
        return BRANCHING_EFFORT if metric.norm is None and metric.layout == "dense" else 1.0

    def rates[R](self, table: Mapping[str, R]) -> R:
        """Look up the rates for this machine, or for the layout of rows that are not dense."""
        layout = self.metric.layout
        return table.get(self.machine.family if layout == "dense" else layout, table["default"])

    def call_seconds(self, option: PlanOption) -> float:
        """Return the time of this call, once the screen is built."""
        return option.cost.call + self.queries * option.cost.query

    def build_seconds(self, option: PlanOption) -> float:
        """Return the time to build the option's screen, or 0 if it exists."""
        return 0.0 if option.key in self.built else option.cost.build

    def seconds(self, option: PlanOption) -> float:
        """Return the time to build, to answer this call, and to answer the calls likely to follow.

        As many queries are expected again as have come so far.
        """
        build, call, query = option.cost
        calls = 1 + self.earlier_queries / self.queries
        return build * (option.key not in self.built) + calls * (call + self.queries * query)

    def saving(self, option: PlanOption, instead_of: PlanOption) -> float:
        """Return the seconds on the clock that `option` saves in this call."""
        return (self.call_seconds(instead_of) - self.call_seconds(option)) / self.machine.threads
