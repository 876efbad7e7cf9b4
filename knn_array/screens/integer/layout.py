"""The shapes of the tiles, and the arguments of the integer screens' kernels."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...engines.host.cpu import families, target

# These are the positions of a row's stats, which encoding.py defines, and their number.
SCALE, SQUARE, RESIDUAL, STATS = range(4)
# These are the positions of a query's terms. OWN is its residual, LENGTH its squared length, and
# HIDDEN what guesses add to that.
GAIN, BASE, REACH, OWN, LENGTH, HIDDEN = range(6)
# A query's terms are padded to this number.
TERMS = 8
# The rows of a group, and the groups of a visit, are the bits of a word.
GROUP = 64
# A buffer has this many entries past its capacity, as a whole group may arrive at once.
SPARE = GROUP + 8
# Every row is within this horizon, whatever its distance. It is small enough to square.
EVERYTHING = 2.0**45
# A pruned scan starts a query in the nearest few neighbourhoods, each of 2 ** SHIFT blocks.
SHIFT = 2


@dataclass(frozen=True)
class Tile:
    """A tile scores `rows` queries against `vectors` vectors, `group` bytes of each at a step."""

    vector_bytes: int
    rows: int
    vectors: int
    group: int = 4
    bits: int = 8  # A code has this many bits.
    peak: int = 127  # This is the largest code.
    # This is added to references' codes, where the instruction wants them unsigned.
    offset: int = 0
    segment: int = 1 << 20  # Totals are widened after at most this many steps.
    halves: int = 1  # A step's codes are divided between this many totals.
    limit: float = 1e9  # The codes that meet in one total may be at most this long.

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.group

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def features(self) -> int:
        """The number of features in one step."""
        return 8 * self.group // self.bits

    @property
    def score_lanes(self) -> int:
        return max(8, self.vector_bytes // 4)


# AVX2 adds in 16 bits, and wraps. Codes up to 90 keep its pairs of products from saturating,
# and segments no longer than 181 keep a total below 2 ** 15 (Cauchy-Schwarz), so it is exact.
# Likewise, 16-bit codes no longer than 46,000 keep a total below 2 ** 31.
TILES = frozendict(
    {
        "avx512_dot": Tile(64, 8, 2, offset=128),
        "avxvnni_dot": Tile(32, 6, 2, offset=128),
        "avx2_dot": Tile(32, 6, 2, peak=90, offset=90, segment=32, halves=2, limit=181),
        "arm_dot": Tile(16, 4, 4),
        "avx512_words": Tile(64, 8, 2, bits=16, peak=32000, limit=46000),
        "avx2_words": Tile(32, 6, 2, bits=16, peak=32000, limit=46000),
        "avx512_gaps": Tile(64, 8, 2, group=8),
        "avx2_gaps": Tile(32, 6, 2, group=8),
        "arm_gaps": Tile(16, 4, 4),
    }
)


def runnable_tiles(operation: str) -> list[str]:
    """List the names of the tiles for "dot", "words" or "gaps" that this CPU runs, best first."""
    return [name for it in families(target()[1]) if (name := f"{it}_{operation}") in TILES]


@functools.cache
def tile_name(variant: str) -> str:
    """Return the tile for a variant, which is a tile's name or an operation's."""
    return variant if variant in TILES else runnable_tiles(variant)[0]


class Codes(NamedTuple):
    """Encoded rows: references in panels, or queries with a row each."""

    codes: Any
    stats: Any


class Pruning(NamedTuple):
    """What a BlockPruner tells a scan. With no boxes, every query visits every block."""

    boxes: Any
    blocks: Any  # These are the partition's points, where rows are worth testing one by one.
    starts: Any  # These are each leaf's first block of those points.
    points: Any  # These are the queries' points, with a row for each coordinate.
    homes: Any  # Each neighbourhood has marks for the queries that start there.
    stretch: Any  # A horizon times this, plus `slack`, is a distance in these coordinates.
    slack: Any


class QueryParams(NamedTuple):
    """What a scan is to find for each query."""

    ranks: Any  # Each query has k here, or 0 for a fixed horizon.
    horizons: Any
    hidden: Any  # These are guesses at the squared distances that the space hides.
    caution: Any  # A guess allows for this share of the residuals.
    keys: Any


class Buffers(NamedTuple):
    """A scan's working memory."""

    # These are the floors of each query's candidates, and the guesses at their distances.
    estimates: Any
    found: Any  # These are the candidates' positions in the panels.
    terms: Any
    totals: Any  # These are the totals of one visit by one tile of queries.
    # These are that visit's largest residuals and best scores by group, and one group's scores.
    runs: Any
    # These are the candidates held, those held at the last tightening, and the visiting queries.
    counters: Any
    visit_keys: Any  # These are the keys of that visit's rows, with a row for each condition.
