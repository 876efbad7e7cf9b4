"""The shapes of the tiles, and the arguments of the integer screens' kernels."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....engines.host.cpu import families, target

SCALE, SQUARE, RESIDUAL, STATS = 0, 1, 2, 3  # what is kept for each row
# A query's terms. The last three are its residual, squared length, and what guesses add to that.
GAIN, BASE, REACH, OWN, LENGTH, HIDDEN, TERMS = 0, 1, 2, 3, 4, 5, 8
# The rows of a group, and the groups of a visit, are the bits of a word.
GROUP = 64
# Entries past a buffer's room: a whole group may arrive before the next review.
SPARE = GROUP + 8
# A horizon that every row is within, whatever its distance. It is small enough to square.
EVERYTHING = 2.0**45
# A guide's queries start in the nearest few neighbourhoods, each of 2 ** SHIFT blocks.
SHIFT = 2


@dataclass(frozen=True)
class Tile:
    """`rows` queries against a panel of `vectors` vectors, `group` bytes of each at a step."""

    vector_bytes: int
    rows: int
    vectors: int
    group: int = 4
    bits: int = 8  # of a code
    peak: int = 127  # the largest code
    offset: int = 0  # added to references' codes, where the instruction wants them unsigned
    segment: int = 1 << 20  # the most steps before totals are widened
    halves: int = 1  # totals that a step's codes are divided between
    limit: float = 1e9  # on the length of the codes that meet in one total

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.group

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def features(self) -> int:
        """In one step."""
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
    """The names of the tiles for "dot", "words" or "gaps" that this CPU runs, best first."""
    return [name for it in families(target()[1]) if (name := f"{it}_{operation}") in TILES]


@functools.cache
def tile_name(variant: str) -> str:
    """A variant is a tile's name, or an operation, which stands for its best tile here."""
    return variant if variant in TILES else runnable_tiles(variant)[0]


class Codes(NamedTuple):
    """Encoded rows: references in panels, or queries with a row each."""

    codes: Any
    stats: Any


class Signposts(NamedTuple):
    """What a guide tells a scan. With no boxes, every query visits every block."""

    boxes: Any
    blocks: Any  # the tree's points, where rows are worth testing one by one
    starts: Any  # each leaf's first block of them
    points: Any  # the queries', with a row for each coordinate
    homes: Any  # for each neighbourhood, the queries that start there
    stretch: Any  # horizon * stretch + slack is a distance in these coordinates
    slack: Any


class Aims(NamedTuple):
    ranks: Any  # for each query, k, or 0 for a fixed horizon
    horizons: Any
    hidden: Any  # a guess at each squared distance that the space does not show
    caution: Any  # the share of the residuals that a guess allows for
    keys: Any


class Buffers(NamedTuple):
    estimates: Any  # each query's candidates' floors, and guesses
    found: Any  # their positions in the panels
    terms: Any
    totals: Any  # of one visit by one tile of queries
    runs: Any  # its groups' largest residuals and best scores, and one group's scores
    counters: Any  # candidates held, those held at the last review, and the visiting queries
