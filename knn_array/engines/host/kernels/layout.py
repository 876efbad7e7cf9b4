"""The arguments that many kernels share."""

from typing import Any, NamedTuple

LANES = 8  # rows that are read side by side, and entries of a run that are written at once
COUNTED = 32  # ranking reads a run up to this long whole
# A tile of float32 products. Coordinates are padded with zeros to a multiple of the last number,
# and a row has at least that many.
ROWS, VECTORS, PADDING = 4, 3, 16


class Source(NamedTuple):
    """Float32, float64 or uint8 rows, read in place."""

    values: Any  # as bytes
    itemsize: Any
    scaling: Any  # Rows.scaling, with no rows if there is none


class Frame(NamedTuple):
    """A coordinate is (value - centre) * factor, clipped."""

    centre: Any
    factors: Any
    lowest: Any
    highest: Any


class Results(NamedTuple):
    """Candidates end to end, since a kernel cannot know the longest row."""

    spans: Any  # each query's (start, count)
    ids: Any
    floors: Any  # These are empty where they are not wanted.


class Sparse(NamedTuple):
    """Row i is columns[starts[i]:stops[i]], and their data."""

    starts: Any
    stops: Any
    columns: Any
    data: Any


class Keys(NamedTuple):
    """A filter. With no `rows`, every row passes."""

    rows: Any  # each row's key
    lows: Any  # each query's interval
    highs: Any
    outside: Any
