"""A filter's test, which a scan makes only of the rows that are near enough."""

from numba import types

from .layout import Keys
from .signatures import helper, reads, record

_RANKS = reads(types.int32, 1)
KEYS = record(Keys(_RANKS, _RANKS, _RANKS, types.int64))


@helper
def passes(keys: Keys, query: int, row: int) -> bool:
    key = keys.rows[row]
    return (key >= 0) & (
        ((key >= keys.lows[query]) & (key < keys.highs[query])) != (keys.outside != 0)
    )
