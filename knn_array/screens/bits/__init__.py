"""The bit screen. Its counts are exact, so it keeps just the k nearest, with ties by index."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.distances import EXACT_COUNT, ones_in
from ...core.measure import Measure
from ...core.metrics import BIT_METRICS, Metric, resolve_metric
from ...core.rows import Rows
from ...core.selection import ABSENT, renumber, smallest
from ...devices.device import HOST, Array
from ...engines.engine import Kernels
from ...engines.host.arguments import aligned, keys_of
from ...engines.host.kernel import Kernel, kernel_at
from .. import costs
from ..options import Cost, PlanOption, Problem
from ..screen import Candidates, OwnDistances, ScreenRequest

GROUP = 64  # This many rows are stored, and counted, side by side.


class BitTable(NamedTuple):
    """The references, as the kernel takes them."""

    words: Any  # The shape is (groups, words, GROUP).
    ones: Any  # Each row has this many bits set.
    count: Any  # There are this many rows, without the padding.
    bits: Any  # A row has this many bits.


class BitQueries(NamedTuple):
    """The queries, as the kernel takes them: only their words that are not 0, end to end."""

    ends: Any
    positions: Any
    words: Any
    ones: Any


class Found(NamedTuple):
    """Each query's heap of the k best so far with the worst on top, or all rows within a limit."""

    distances: Any
    ids: Any
    counts: Any
    limits: Any  # A row must be nearer than this.
    k: Any
    keys: Any


def bit_kernel(fold: str) -> Kernel:
    """Return the kernel that scans bits by the named fold."""
    return kernel_at("screens.bits.kernels:scan_kernel", fold, "screens.bits:self_test")


def _words(packed: Array, count: int) -> Array:
    """Return packed rows as `count` rows of int32, padded with zeros."""
    padded = np.zeros((count, -(-packed.shape[1] // 4) * 4), np.uint8)
    padded[: len(packed), : packed.shape[1]] = packed
    return padded.view(np.int32)


class BitScreen:
    """Counts the bits that each query shares with each row."""

    def __init__(self, metric: Metric, references: Rows, members: Array | None) -> None:
        self.space = OwnDistances
        self.members = members
        self.kernel = bit_kernel(metric.name)
        packed = references.among(members, slice(None)).values
        words = _words(packed, -(-len(packed) // GROUP) * GROUP)
        turned = aligned((len(words) // GROUP, words.shape[1], GROUP), np.int32)
        turned[...] = words.reshape(-1, GROUP, words.shape[1]).swapaxes(1, 2)
        ones = ones_in(HOST, words.view(np.uint8)).astype(np.float32)
        self.table = BitTable(turned, ones, len(packed), metric.bits)
        self.nbytes = turned.nbytes + ones.nbytes

    def candidates(self, queries: Rows, request: ScreenRequest) -> Candidates:
        count = len(queries)
        k = request.k
        words = _words(queries.values, len(queries))
        owners, positions = np.nonzero(words)
        ones = ones_in(HOST, queries.values).astype(np.float32)
        asked = BitQueries(
            np.searchsorted(owners, np.arange(count + 1)),
            positions.copy(),
            words[owners, positions],
            ones,
        )
        limits = (
            np.full(count, np.inf)
            if k or request.reach is None
            else np.nextafter(request.reach, np.inf)
        )
        ids = np.full((count, k or request.capacity), ABSENT)
        found = Found(
            np.full((count, k), np.inf),
            ids,
            np.zeros(count, np.int64),
            limits,
            k,
            keys_of(request.filter, count, self.members),
        )
        self.kernel(self.table, asked, found, np.empty(GROUP))
        ids = ids if k else ids[:, : max(1, found.counts.max())]
        horizon = np.where(limits == -np.inf, -np.inf, np.inf)
        return Candidates(
            ids if self.members is None else renumber(HOST, ids, self.members), horizon
        )


def self_test(name: str) -> bool:
    """Return whether the kernel finds the standard neighbours under the named metric."""
    rng = np.random.default_rng(0)
    metric = resolve_metric(name, 2, {"packed": True}, 9)
    rows = Rows(HOST, np.packbits(rng.random((333, 72)) < rng.random((333, 1)), axis=1))
    ids = BitScreen(metric, rows, None).candidates(rows[:20], ScreenRequest(5, None, 0, 0)).ids
    expected = smallest(HOST, Measure(metric, HOST).dense(rows[:20], rows), 5).indices
    return np.array_equal(np.sort(ids), np.sort(expected))


class BitRates(NamedTuple):
    """The rates of the bit screen, in nanoseconds."""

    build: float = 100e3
    build_byte: float = 1.0
    call: float = 150e3
    byte: float = 0.01
    row: float = 0.2
    neighbour: float = 400


BIT_RATES = {"default": BitRates()}


def options(problem: Problem) -> Iterator[PlanOption]:
    """Yield the bit screen, for rows that are held as bits on a CPU."""
    metric = problem.metric
    can_run = problem.machine.is_cpu and problem.may_use_kernels
    if not (can_run and metric.layout == "bits" and metric.bits < EXACT_COUNT):
        return
    rates = problem.rates(BIT_RATES)
    scan = problem.references * (problem.width * rates.byte + rates.row)
    query = scan + problem.k * rates.neighbour + costs.refine(problem, False, problem.k)
    build = rates.build + problem.references * problem.width * rates.build_byte
    yield PlanOption(
        "bit screen",
        Cost.of(build, rates.call, query),
        kernels=(bit_kernel(metric.name),),
        build=lambda source: BitScreen(metric, source.rows, source.members),
        key="bits",
        has_kernels=True,
        most_candidates=problem.k,
    )


def all_kernels() -> Kernels:
    """List the kernels that the bit screen may need."""
    return tuple(map(bit_kernel, BIT_METRICS))
