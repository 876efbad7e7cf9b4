"""What a screen tells the planner, and what it is told."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

from ..core.metrics import Metric
from ..core.rows import Rows
from ..devices.places import Array
from ..engines.engine import Machine, Needs
from .costs import Cost, Job
from .profile import Blur, Profile
from .protocol import Screen
from .spaces import Space

# Fewer queries than this share each read of the references too little.
EFFICIENT_BATCH = 1280


class Material(NamedTuple):
    """What a screen is built from."""

    space: Space  # of dense rows
    rows: Rows
    members: Array | None  # the rows that it holds, where None stands for all
    allowance: float  # bytes that it may keep
    guide: Space | None = None  # coordinates in which to skip far blocks


class Fallback(NamedTuple):
    """A finer screen, for the queries that are left. With no `key`, it suits only those."""

    key: Hashable
    build: Callable[..., Screen]  # from a Material, and those `queries`


class Offer(NamedTuple):
    """A route and its price. With no `build`, every pair is measured."""

    name: str
    cost: Cost
    needs: Needs = ()
    build: Callable[[Material], Screen] | None = None
    key: Hashable = None  # offers with equal keys build the same screen
    nbytes: int = 0  # that the screen keeps
    surplus: float = 1.0  # candidates for each neighbour
    has_kernels: bool = False  # of its own, beyond the exact distance
    loose: bool = False  # whether its space hides part of each distance
    held: int | None = None  # candidates for each query, where it returns fewer than its room
    batch: int = EFFICIENT_BATCH
    fallbacks: tuple[Fallback, ...] = ()
    recentres: bool = False  # whether it is cheap enough to build again about a crowd of queries
    # A scan of every row can be offered again, over so many coordinates, or over its own with
    # None, and with that surplus.
    rescan: Callable[[int | None, float], Offer] | None = None
    blurred: bool = False  # whether its surplus depends on how alike the rows are
    coarse: bool = False  # whether it rounds to bytes, which uneven rows make costly
    # A scan that can skip blocks gives the bytes of a row, and a query's seconds in the pass.
    skippable: tuple[int, float] | None = None


class Situation(NamedTuple):
    job: Job
    metric: Metric
    algorithm: str
    machine: Machine
    profile: Profile
    norm: float | None  # of the metric's space, or None where no screen of dense rows can serve it
    tunable: bool  # whether kernels may be used
    exact: Needs  # the kernels of the exact distance
    blur: Blur
    allowance: float  # bytes that a screen may keep
    served: int  # queries so far
    built: frozenset[Hashable]  # keys of the screens that exist

    def call_seconds(self, offer: Offer) -> float:
        return offer.cost.call + self.job.queries * offer.cost.query

    def build_seconds(self, offer: Offer) -> float:
        return 0.0 if offer.key in self.built else offer.cost.build

    def seconds(self, offer: Offer) -> float:
        """This call, and as many queries again as have come so far: more are likely to follow."""
        calls = 1 + self.served / self.job.queries
        return self.build_seconds(offer) + calls * self.call_seconds(offer)

    def choose(self, offers: Sequence[Offer]) -> Offer:
        """The cheapest whose kernels are at hand, or worth waiting for."""
        offers, would_obtain = sorted(offers, key=self.seconds), self.machine.would_obtain
        if self.algorithm == "tuned":  # kernels, however small the job
            offers.sort(key=lambda offer: (not offer.has_kernels, not offer.needs))
            return next(offer for offer in offers if would_obtain(offer.needs, math.inf))
        ready = next(offer for offer in offers if would_obtain(offer.needs, -math.inf))
        return next(o for o in offers if o is ready or would_obtain(o.needs, self.saving(o, ready)))

    def saving(self, offer: Offer, instead: Offer) -> float:
        """Seconds on the clock, in this call."""
        return (self.call_seconds(instead) - self.call_seconds(offer)) / self.machine.threads


class Supplier(Protocol):
    """A screen's `offer` module."""

    def offers(self, situation: Situation, rival: Offer | None) -> Iterable[Offer]:
        """From the job's shape. A long job asks again with the best so far, and then a screen
        may also probe the data, if that could lead to a better offer."""

    def kernels(self) -> Needs:
        """The CPU kernels that it may need on this machine, to compile them ahead of time."""
