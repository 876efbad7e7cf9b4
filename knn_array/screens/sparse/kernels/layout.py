"""The arguments of the sparse screen's kernel."""

from typing import Any, NamedTuple

TILE = 64  # queries that share one pass over the entries, and the bits of a word
SPARE = 40  # entries past a buffer's room, which ranking may read


class Table(NamedTuple):
    """Rows end to end. A floor is a row's base, the query's, and a term for each entry."""

    ends: Any
    columns: Any  # as positions among those that any reference uses
    data: Any
    bases: Any


class Aims(NamedTuple):
    limits: Any  # the highest floor wanted, or infinity where the scan is to find one
    margins: Any  # a limit is growth * the k-th floor + margin
    growth: Any
    k: Any
    keys: Any


class Scratch(NamedTuple):
    slots: Any  # for each column, its row of `values`; 0, which holds zeros, if the tile lacks it
    values: Any
    lanes: Any  # the tile's bases and limits, and one row's floors
    counts: Any  # candidates held, and the count at which each buffer is next reviewed
    floors: Any
    found: Any
