"""The bit screen. Counts are exact, so it keeps just the k nearest, with ties by index."""

import numpy as np

from ...core.bits import ones_in
from ...core.measure import Measure
from ...core.metrics import Metric, resolve_metric
from ...core.rows import Rows
from ...core.selection import ABSENT, renumbered, smallest
from ...devices.places import HOST, Array
from ...engines.host.buffers import aligned, keys_of
from ...engines.host.kernel import Kernel, kernel_at
from ..protocol import Candidates, Request
from .kernels.layout import GROUP, Found, Queries, Table


def scan_kernel(fold: str) -> Kernel:
    return kernel_at("screens.bits.kernels.scanning:scan_kernel", fold, "screens.bits.screen:trial")


def _words(packed: Array, count: int) -> Array:
    """As `count` rows of int32, padded with zeros."""
    padded = np.zeros((count, -(-packed.shape[1] // 4) * 4), np.uint8)
    padded[: len(packed), : packed.shape[1]] = packed
    return padded.view(np.int32)


class Distances:
    """A horizon here is the metric's own distance."""

    @staticmethod
    def reach(distances: Array, queries: Rows) -> Array:
        return distances


class BitScreen:
    def __init__(self, metric: Metric, references: Rows, members: Array | None) -> None:
        self.space, self.members, self.kernel = Distances, members, scan_kernel(metric.name)
        packed = references.among(members, slice(None)).values
        words = _words(packed, -(-len(packed) // GROUP) * GROUP)
        turned = aligned((len(words) // GROUP, words.shape[1], GROUP), np.int32)
        turned[...] = words.reshape(-1, GROUP, words.shape[1]).swapaxes(1, 2)
        ones = ones_in(HOST, words.view(np.uint8)).astype(np.float32)
        self.table, self.nbytes = (
            Table(turned, ones, len(packed), metric.bits),
            turned.nbytes + ones.nbytes,
        )

    def candidates(self, queries: Rows, request: Request) -> Candidates:
        count, k, words = len(queries), request.k, _words(queries.values, len(queries))
        owners, positions = np.nonzero(words)
        ones = ones_in(HOST, queries.values).astype(np.float32)
        asked = Queries(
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
        ids = np.full((count, k or request.room), ABSENT)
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
            ids if self.members is None else renumbered(HOST, ids, self.members), horizon
        )


def trial(name: str) -> bool:
    rng, metric = np.random.default_rng(0), resolve_metric(name, 2, {"packed": True}, 9)
    rows = Rows(HOST, np.packbits(rng.random((333, 72)) < rng.random((333, 1)), axis=1))
    ids = BitScreen(metric, rows, None).candidates(rows[:20], Request(5, None, 0, 0)).ids
    expected = smallest(HOST, Measure(metric, HOST).dense(rows[:20], rows), 5).indices
    return np.array_equal(np.sort(ids), np.sort(expected))
