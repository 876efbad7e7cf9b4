"""The candidates of every row among the others, from one product for each pair.

The rows are cut into blocks, which meet as in a round-robin tournament. A block has one partner in
each round, so threads share no buffer, and all rows have seen the same share of the others.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core.measure import Measure
from ...core.rows import Rows
from ...devices.places import HOST, Array
from ...devices.threads import parallel_map, thread_count
from ...engines.host.buffers import aligned, as_rectangles, keys_of
from ...engines.host.kernel import Kernel, kernel_at
from ...engines.host.kernels.layout import COUNTED, LANES, Results
from ..protocol import Candidates, Recall, Recalled, Request
from ..trial import hard_problem, holds_the_nearest
from .kernels.layout import EVERYTHING, GROUP, TERMS, Aims, Buffers, Codes
from .screen import IntegerScreen
from .visits import VISIT_ROWS, in_turn, likely_rank

# Two blocks' buffers should stay in the cache, and their meeting outlast its call by far.
BLOCK_ROWS = 2048
# For each row, beyond its codes and its candidates; and for each of those.
ROW_BYTES, CANDIDATE_BYTES = 80 + 12 * LANES, 12


def pair_kernel(variant: str) -> Kernel:
    return kernel_at(
        "screens.integer.kernels.pairing:pair_kernel", variant, "screens.integer.pairs:trial"
    )


def trial(variant: str) -> bool:
    space, rows, _ = hard_problem(HOST, 1 if "gaps" in variant else 2, 21, 300)
    recall = paired(
        IntegerScreen(space, rows, None, variant), rows, Request(3, None, 40, 0), lambda _: None
    )
    screen = recall(np.arange(len(rows)))
    return holds_the_nearest(screen, rows, Measure(space.metric, HOST).dense(rows, rows))


def rounds(blocks: int) -> Iterator[list[tuple[int, int]]]:
    """An even number of blocks each meet themselves, and then each other one once."""
    yield [(block, block) for block in range(blocks)]
    last = blocks - 1
    for turn in range(last):
        around = (((turn + i) % last, (turn - i) % last) for i in range(1, blocks // 2))
        yield [(turn, last), *around]


def _query_codes(screen: IntegerScreen, rows: Rows) -> Array:
    """Of every position in the panels."""
    codes = np.empty((len(screen.ids), screen.steps + screen.segments, screen.tile.group), np.uint8)

    def encode(part: slice) -> None:
        chosen = rows[np.maximum(screen.ids[part], 0)]
        codes[part] = screen.encode_queries(chosen)[0][: len(chosen)]

    HOST.map_blocks(encode, len(codes), rows.width)
    return codes


def paired(screen: Any, rows: Rows, request: Request, advance: Callable[[float], None]) -> Recall:
    """For an IntegerScreen with no guide, whose space lifts nothing: a row has the same codes as a
    query. `advance` is told of each share of the work that is done."""
    ids, tile, k, count = screen.ids, screen.tile, request.k, len(screen.ids)
    length, pair = max(request.room, COUNTED) + LANES, pair_kernel(screen.variant)
    horizons, keys = np.where(ids < 0, -1.0, EVERYTHING), keys_of(request.filter, len(rows))
    found, counters = np.empty((count, length), np.int32), np.empty((2, count), np.int64)
    estimates, terms = (
        np.empty((2, count, length), np.float32),
        np.empty((count, TERMS), np.float32),
    )
    queries, mirror = Codes(_query_codes(screen, rows), screen.stats), np.empty_like(screen.stats)

    panels, even = len(screen.codes), 2 * thread_count()
    blocks = min(even * -(-count // (even * BLOCK_ROWS)), max(1, panels // 2 * 2))
    edges = list(itertools.pairwise((np.arange(blocks + 1) * panels // blocks).tolist()))
    visits = [in_turn(screen.codes.shape, *ends, 0, False) for ends in edges]

    def meet(aims: Aims, closing: bool, blocks: tuple[int, int]) -> None:
        first, stop = (panel * tile.panel for panel in edges[blocks[0]])
        chosen = np.minimum(np.arange(first, stop + tile.rows), stop - 1)
        totals = aligned((tile.rows * VISIT_ROWS,), np.int32)
        runs = np.empty((4, (GROUP + 1) * tile.score_lanes), np.float32)
        pair(
            Codes(screen.codes, screen.stats), ids, queries, aims, visits[blocks[1]],
            Buffers(estimates, found, terms, totals, runs, counters), mirror, chosen,
            np.zeros((1, TERMS), np.float32), closing,
        )  # fmt: skip

    for done, meetings in enumerate(rounds(blocks), 1):
        rank = 1 + likely_rank(k - 1, done / blocks)  # a row meets itself in the first round
        aims = Aims(np.full(1, rank), horizons, np.empty(0), screen.caution, keys)
        parallel_map(
            functools.partial(meet, aims, done == blocks or done.bit_count() == 1), meetings
        )
        advance(1 / blocks)

    positions = np.full(len(rows) + 1, count)  # the last is for padding; `count` means nowhere
    positions[ids] = np.arange(count)
    counts, reached = np.append(counters[0], 0), np.append(screen.in_space(horizons), -np.inf)

    def recall(numbers: Array) -> Recalled:
        own = positions[numbers]
        spans = np.column_stack([own * length, counts[own]])
        results = Results(spans, found.ravel(), np.empty((0, 0), np.float32))
        return Recalled(screen.space, Candidates(as_rectangles(results)[0], reached[own]))

    return recall
