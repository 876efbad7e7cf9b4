"""Turn a user's `where` into a search's mask, filter and excluded rows."""

import itertools
import math
import operator
import sys
from typing import Any

import numpy as np
lazy import scipy.sparse

from ..core.conditions import Comparison, Condition, Exclusion, parts_of
from ..core.containers import canonical
from ..core.filters import Filter
from ..core.inputs import is_missing
from ..core.keys import Keys, Ranking, check_zones, places_among, read_keys
from ..core.selection import NO_ROW
from ..devices.context import Settings
from ..devices.device import Array, is_sparse
from ..devices.origins import computed, on_host
from ..devices.threads import split
from ..search.params import SearchParams
from .row_ids import RowIds
from .stored_keys import StoredKeys

# With this many queries, a condition that is the same for all of them is applied as a mask.
WORTH_MASKING = 16
# The queries' keys are read and ranked this many at a time.
QUERY_BLOCK = 1 << 15


class WhereReader:
    """Reads `where` for one state of a model, whose rows have these numbers and stored keys."""

    def __init__(self, row_ids: RowIds, stored: StoredKeys) -> None:
        self.row_ids = row_ids
        self.stored = stored
        # These are the stored keys' ranks that were last used together, and their stack.
        self.latest_stack: tuple[list[Array], Array] = [], None

    def restrict(self, params: SearchParams, where: Any, queries: int) -> SearchParams:
        """Return the parameters of so many queries, with only the rows that pass `where`."""
        ranks, intervals = [], []
        are_all_stored = True
        for part in parts_of(where):
            if isinstance(part, Exclusion):
                params = self._excluding(params, part.row_numbers, queries)
            elif not isinstance(part, Comparison):
                params = params.masked(self._mask(part))
            else:
                own_ranks, own_intervals = self._compare(part, queries)
                is_stored = isinstance(part.row_keys, str)
                if len(own_intervals) == 1 and (queries >= WORTH_MASKING or not is_stored):
                    shared = Filter(own_ranks[None], own_intervals[None])
                    params = params.masked(shared.passes(slice(None))[0])
                else:
                    ranks.append(own_ranks)
                    intervals.append(own_intervals)
                    are_all_stored &= is_stored
        if not ranks or not queries:
            return params
        stacked = np.empty((max(map(len, intervals)), len(intervals), 2), np.int32)
        for condition, own_intervals in enumerate(intervals):
            stacked[:, condition] = own_intervals
        keys = self._stack(ranks) if are_all_stored else np.stack(ranks)
        return params._replace(filter=Filter(keys, stacked))

    def shared_mask(self, where: Any) -> Array:
        """Return the stored rows that pass, for outlier factors, where no query has a filter."""
        parts = parts_of(where)
        asked = [
            it for part in parts if isinstance(part, Comparison) for it in part.query_keys.values()
        ]
        listed = [it for part in parts if isinstance(part, Exclusion) for it in part.row_numbers]
        if any(it is None or _is_many(it) for it in (*asked, *listed)):
            raise TypeError(
                "Outlier factors take only a mask as where, or conditions with one key for all "
                "the queries; score each group in turn."
            )
        return self.restrict(SearchParams(None, Settings()), where, sys.maxsize).mask

    def _stack(self, ranks: list[Array]) -> Array:
        """Stack stored keys' ranks. A segment knows the same stack when it comes again."""
        latest, stack = self.latest_stack
        if len(latest) != len(ranks) or not all(map(operator.is_, latest, ranks)):
            stack = np.stack(ranks) if len(ranks) > 1 else ranks[0][None]
            self.latest_stack = ranks, stack
        return stack

    def _mask(self, given: Any) -> Array:
        """Check a user's mask, and return a copy with an entry for each stored row."""
        given = on_host(given.compute() if hasattr(given, "compute") else given)
        if isinstance(given, list | tuple) and any(isinstance(it, Condition) for it in given):
            raise TypeError("where is a list of conditions; combine them with &.")
        mask = np.asarray(given)
        if np.ma.is_masked(given) or (mask.dtype.kind == "O" and any(map(is_missing, mask.flat))):
            raise ValueError("where has missing values; decide them, as with fillna(False).")
        if (mask.size and mask.dtype.kind != "b") or mask.ndim != 1:
            raise TypeError(
                "where must be a boolean for each fitted row, or a condition such as same(); got "
                f"{mask.dtype} values of shape {mask.shape}."
            )
        return self.row_ids.by_position(mask.astype(bool), "where")

    def _ranking(self, comparison: Comparison) -> Ranking:
        """Return the ranking of a comparison's row keys, which may be by row number."""
        name = comparison.row_keys
        if isinstance(name, str):
            if name not in self.stored:
                raise ValueError(
                    f"{comparison.kind}() names the keys {name!r}, and those stored are "
                    f"{list(self.stored)}; pass keys= to an estimator's fit, or a key for each row."
                )
            return self.stored[name].ranking()
        keys = read_keys(comparison.row_keys, "row_keys")
        if keys.values.ndim != 1:
            raise ValueError(
                f"{comparison.kind}() got row_keys of shape {keys.values.shape}; pass one key for "
                "each fitted row."
            )
        return Ranking.of(keys)

    def _compare(self, comparison: Comparison, queries: int) -> tuple[Array, Array]:
        """Return the stored rows' ranks, and an interval for each query or one for all."""
        natural = ranking = self._ranking(comparison)
        categories = natural.distinct.categories if comparison.follows_categories else None
        if categories is not None:
            ranking = natural.by_category
        ranks = ranking.ranks
        if not isinstance(comparison.row_keys, str):
            ranks = self.row_ids.by_position(ranks, "row_keys")
        if not len(ranks) or not queries:
            return ranks, np.zeros((1, 2), np.int32)

        if comparison.query_keys.get("query_keys", ()) is None:
            distinct = comparison.intervals(ranking, [ranking.distinct.values])
            return ranks, distinct[self._own_ranks(comparison, ranking.ranks, ranks, queries)]

        def intervals_of(block: slice) -> Array:
            asked = []
            for name, given in comparison.query_keys.items():
                keys = _query_keys(comparison.kind, name, given, natural.distinct, queries, block)
                asked.append(keys if categories is None else places_among(categories, keys, name))
            return comparison.intervals(ranking, asked)

        if queries <= QUERY_BLOCK or not any(map(_is_many, comparison.query_keys.values())):
            return ranks, intervals_of(slice(0, queries))
        intervals = np.empty((queries, 2), np.int32)
        for block in split(queries, max(QUERY_BLOCK, len(natural.distinct.values))):
            intervals[block] = intervals_of(block)
        return ranks, intervals

    def _own_ranks(self, comparison: Comparison, given: Array, ranks: Array, queries: int) -> Array:
        """Return the queries' ranks where they have the rows' keys, as `given` or as stored."""
        present = self.row_ids.present
        left = ranks if present is None else ranks[present]
        for own in (left, given):
            if len(own) == queries:
                return own
        raise ValueError(
            f"{comparison.kind}() got keys for {len(given)} rows and no query_keys; pass one for "
            f"each of {queries} queries."
        )

    def _excluding(self, params: SearchParams, given: Any, queries: int) -> SearchParams:
        """Return the parameters without the rows that a user has listed for each query."""
        lengths, numbers = _row_lists(given, queries)
        row_ids = self.row_ids
        is_unknown = (numbers < 0) | ((numbers >= row_ids.end) & (numbers != NO_ROW))
        if is_unknown.any():
            raise ValueError(
                f"excluding() got {numbers[is_unknown][:5].tolist()}, and the rows are numbered "
                f"from 0 to {row_ids.end - 1}; pass row numbers, with NO_ROW for any padding."
            )
        positions, is_stored = row_ids.find(numbers.astype(np.int64))
        if len(lengths) != queries:
            mask = np.ones(row_ids.stored, bool)
            mask[positions[is_stored]] = False
            return params.masked(mask)
        ends = np.cumulative_sum(lengths, include_initial=True)
        ends = np.cumulative_sum(is_stored, include_initial=True)[ends]
        entries = np.ones(ends[-1], bool), positions[is_stored], ends
        excluded = scipy.sparse.csr_array(entries, (queries, row_ids.stored))
        excluded.sum_duplicates()
        if params.excluded is not None:
            excluded += params.excluded
        return params._replace(excluded=excluded)


def _is_many(keys: Any) -> bool:
    """Return whether a user's query keys are a sequence, and not one key."""
    is_sized = hasattr(keys, "__len__") and not isinstance(keys, str | bytes)
    return is_sized and getattr(keys, "ndim", 1) > 0


def _query_keys(kind: str, name: str, given: Any, rows: Keys, queries: int, block: slice) -> Array:
    """Return the keys that the argument `name` has for a block of the queries, or its one key."""
    is_many = _is_many(given)
    if type(given) is float and math.isinf(given) and kind == "between":
        return np.array(given)
    if is_many and len(given) == queries > block.stop - block.start:
        keys = read_keys(getattr(given, "iloc", given)[block], name)
        queries = block.stop - block.start
    else:
        keys = read_keys(given, name)
    check_zones(rows, keys)
    values = keys.values
    if values.shape != ((queries,) if is_many else ()):
        raise ValueError(
            f"{kind}() got {name} of shape {values.shape}; pass one key for all, or one for each "
            f"of {queries} queries."
        )
    if type(given) in (int, float) and rows.values.dtype.kind == "f":
        # As in NumPy, a Python number is rounded to the rows' dtype, so that 0.1 matches.
        with np.errstate(over="ignore"):
            rounded = values.astype(rows.values.dtype)
        values = rounded if np.isfinite(rounded) else values
    return values


def _row_lists(given: Any, queries: int) -> tuple[Array, Array]:
    """Return the length of each list that was given to `excluding`, and their numbers end to end.

    There is a list for each of so many queries, or one for all.
    """
    if is_sparse(given):
        matrix = canonical(given)[0]
        owners, numbers = matrix.nonzero()
        lengths = np.bincount(owners, minlength=matrix.shape[0])
    elif type(given := on_host(computed(given))) is np.ndarray and given.ndim == 2:
        lengths, numbers = np.full(len(given), given.shape[1]), given.ravel()
    elif not np.iterable(given) or isinstance(given, str | dict):
        raise TypeError("excluding() takes lists of row numbers; pass one list for each query.")
    else:
        lists = given.to_pylist() if hasattr(given, "to_pylist") else list(given)
        if not any(map(_is_many, lists)):
            if len(lists) == queries > 1:
                raise ValueError(
                    f"excluding() got {queries} numbers for as many queries; pass [numbers] to "
                    "exclude them all from every query, or a list for each query."
                )
            lists = [lists]
        if not all(map(_is_many, lists)):
            raise TypeError("excluding() got a mix of lists and others; write [] for no rows.")
        lists = [on_host(it) for it in lists]
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        numbers = np.array(list(itertools.chain.from_iterable(lists)))
    if len(lengths) not in (1, queries):
        raise ValueError(
            f"excluding() got {len(lengths)} lists; pass one for each of {queries} queries."
        )
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise TypeError(
            f"excluding() takes row numbers, not {numbers.dtype} values; "
            "for a mask, pass where=~mask."
        )
    return lengths, numbers
