"""The arguments of the bit screen's kernel."""

from typing import Any, NamedTuple

GROUP = 64  # rows that are stored, and counted, side by side


class Table(NamedTuple):
    words: Any  # (group, word, row)
    ones: Any  # in each row
    count: Any  # of rows, without the padding
    bits: Any  # in a row


class Queries(NamedTuple):
    """Only their words that are not 0, end to end."""

    ends: Any
    positions: Any
    words: Any
    ones: Any


class Found(NamedTuple):
    """For each query, a heap of the k best so far with the worst on top, or all within a limit."""

    distances: Any
    ids: Any
    counts: Any
    limits: Any  # a row must be nearer than this
    k: Any
    keys: Any
