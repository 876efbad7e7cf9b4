"""A fitted model, and the one path by which the functions and the estimators search it."""

import functools
from copy import replace
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from ..core.conditions import Exclusion, parts_of
from ..core.selection import Neighbors, count_neighbors
from ..core.tables import TableCoding
from ..core.validation import check_k, require_memory
from ..devices.context import Settings, call_context
from ..devices.device import HOST, Array, is_dask
from ..devices.origins import FROM_HOST, Origin
from ..screens.spaces import has_sure_reach
from ..search.index import Index, explain_search, search_in_batches
from ..search.params import ENTRY_BYTES, SearchParams
from ..search.results import Ragged, ResultArrays, ragged_neighbors
from ..search.segments import Segments
from . import stored_keys
from .row_ids import RowIds
from .stored_keys import StoredKeys
from .targets import Targets
from .where import WhereReader
lazy from ..search.shards import Reducer, Shards, compute_ragged, reduce_lazily

# A dataclass evaluates its annotations, so without this alias Model would import Dask.
type AnyIndex = Index | Shards


class Queries(NamedTuple):
    """A call's queries as a matrix, and the kind of array that its results go back as.

    With `values=None`, each fitted row is a query, and is left out of its own neighbours.
    """

    values: Any
    origin: Origin
    is_single: bool = False  # The user gave one 1-D query, so results lose their first axis.

    def give(self, result: Array) -> Array:
        """Return a result, which has a row for each query, as the user's kind of array."""
        if not self.is_single:
            return self.origin.give(result)
        if self.origin.wrap is None and hasattr(result, "item"):
            return self.origin.give(result)[0]
        return self.origin.give(result[0, ...])


@dataclass(frozen=True)
class Model:
    """Fitted rows and their targets. It is never changed, so no call can see half an update."""

    index: AnyIndex
    row_ids: RowIds
    targets: Targets | None = None
    origin: Origin = FROM_HOST  # The fitted rows came as this kind of array.

    # Only an estimator's model has the fields below.
    metric_options: tuple[Any, Any, Any] = (None, None, None)  # These are metric, p, metric_params.
    columns: list[Any] | None = None  # These are the names of the fitted columns.
    coding: TableCoding | None = None  # This encodes a table for the Gower distance.
    device_name: str = "cpu"  # A stored model is loaded onto these devices, if they are there.
    attributes: dict[str, Any] = field(default_factory=dict)  # These are the public attributes.
    keys: StoredKeys = field(default_factory=dict)

    # These two fields are caches.
    predictions: dict[Any, tuple[Any, Any]] = field(default_factory=dict, init=False)
    _compacted: list[Model] = field(default_factory=list, init=False)

    def rows(self) -> Any:
        """Return the rows that have not been removed. They may be the model's own array."""
        with call_context(self.index.device):
            return self.without_removed().index.rows()

    def without_removed(self, keep: bool = False) -> Model:
        """Return the same model with its removed rows deleted, which may take a copy.

        With `keep`, that copy and its screens are kept for later calls.
        """
        present = self.row_ids.present
        if present is None:
            return self
        if self._compacted:
            return self._compacted[0]
        assert isinstance(self.index, Segments)
        with call_context(self.index.device):
            targets = None if self.targets is None else self.targets.kept(present)
            index = self.index.kept(present)
        keys = stored_keys.kept(self.keys, present)
        row_ids = self.row_ids.compacted()
        compacted = replace(self, index=index, targets=targets, row_ids=row_ids, keys=keys)
        if keep:
            self._compacted[:] = [compacted]
        return compacted

    def count_queries(self, queries: Queries) -> int:
        """Return the number of queries in a call."""
        return int(self.index.count if queries.values is None else queries.values.shape[0])

    def context(self, queries: Queries, settings: Settings) -> call_context:
        """Return the context for a call that searches this model for these queries."""
        return call_context(self.index.device, queries.origin.device, settings)

    def _local_index(self, queries: Queries) -> Index | None:
        """Return the index, or None if the search must go through Dask."""
        is_local = isinstance(self.index, Index) and not is_dask(queries.values)
        return cast(Index, self.index) if is_local else None

    @functools.cached_property
    def where_reader(self) -> WhereReader:
        return WhereReader(self.row_ids, self.keys)

    def checked_k(self, k: Any, queries: Queries, may_pad: bool, name: str, rows: str) -> int:
        """Return a user's k as an int. Only if the result `may_pad` can it exceed the `rows`."""
        count = self.row_ids.count
        if may_pad:
            k = check_k(k, name=name)
            if k > count:
                require_memory(HOST, ENTRY_BYTES * k, f"The {k:,} neighbours", f"lower {name}")
            return int(k)
        if queries.values is None:
            return check_k(k, max(0, count - 1), name, f"other {rows} (n_samples = {count})")
        return check_k(k, count, name, f"{rows} (n_samples = {count})")

    def within_distance(self, params: SearchParams, queries: Queries, given: Any) -> SearchParams:
        """Add a user's radius or, in a search for k, any `max_distance`."""
        if given is None and params.k is not None:
            return params
        name = "radius" if params.k is None else "max_distance"
        return params.within(given, self.index.metric.name, self.count_queries(queries), name)

    def _restricted(self, queries: Queries, params: SearchParams, where: Any) -> SearchParams:
        """Restrict the search to rows that are not removed and that pass `where`."""
        present = self.row_ids.present
        if where is not None:
            params = self.where_reader.restrict(params, where, self.count_queries(queries))
        return params if present is None else params.masked(present)

    def answer(
        self,
        queries: Queries,
        params: SearchParams,
        reduce: Reducer,
        where: Any = None,
        query_bytes: int = 0,
    ) -> list[Array]:
        """Search, and return the arrays that reduce(targets, neighbours) makes batch by batch.

        The neighbours' indices are positions among the stored rows. `reduce` may use `query_bytes`
        of working memory for each query. The arrays are of the queries' kind.
        """
        params = self._restricted(queries, params, where)
        index = self._local_index(queries)
        if index is None:
            return reduce_lazily(
                self.index, self.targets, queries.values, queries.origin, params, reduce
            )
        source = queries.origin.device
        results = ResultArrays(
            functools.partial(reduce, self.targets),
            self.count_queries(queries),
            HOST if source.is_host else index.device,
        )
        with call_context(index.device, source, params.settings):
            search_in_batches(index, queries.values, params, results, query_bytes)
            return list(map(queries.give, results.finished()))

    def nearest(
        self, queries: Queries, params: SearchParams, where: Any, with_distances: bool = True
    ) -> list[Array]:
        """Return the k nearest rows' distances, if wanted, and numbers, padded with NO_ROW."""
        may_pad = params.has_radius or (params.k or 0) >= self.row_ids.count
        are_positions_numbers = where is None and not self.row_ids.gone and not may_pad
        row_ids = None if are_positions_numbers else self.row_ids
        reduce = functools.partial(_distances_and_numbers, row_ids, with_distances)
        return self.answer(queries, params, reduce, where)

    def count_within(self, queries: Queries, params: SearchParams, where: Any) -> Array:
        """Return the number of rows within the radius of each query."""
        metric = self.index.metric
        # A count can leave out the query's own row only if that is sure to be in it.
        finds_itself = where is None and has_sure_reach(metric) and metric.normalise is None
        has_lists = any(isinstance(it, Exclusion) for it in parts_of(where))
        if (
            self._local_index(queries)
            and not has_lists
            and (finds_itself or queries.values is not None)
        ):
            params = params._replace(only_counts=True)
        return self.answer(queries, params, _counts, where)[0]

    def within(self, queries: Queries, params: SearchParams, where: Any) -> list[Ragged]:
        """Return the rows within the radius, in a piece for each batch of queries.

        The distances and row numbers are of the queries' kind, and the counts are in NumPy.
        """
        params = self._restricted(queries, params, where)
        origin = queries.origin
        with self.context(queries, params.settings):
            if (index := self._local_index(queries)) is None:
                pieces = [compute_ragged(self.index, queries.values, params)]
            else:
                device = HOST if origin.device.is_host else index.device
                pieces = ragged_neighbors(index, queries.values, params, device)
            given = []
            for counts, distances, positions in pieces:
                numbers = self.row_ids.numbers_at(positions) if self.row_ids.gone else positions
                given.append(Ragged(HOST.put(counts), origin.give(distances), origin.give(numbers)))
            return given

    def explain(self, queries: Queries, params: SearchParams, where: Any) -> str:
        """Describe the route that a search would take, and change nothing."""
        if (index := self._local_index(queries)) is None:
            return "on Dask's workers: each plans for its own chunks."
        if not self.count_queries(queries):
            return "no search: there are no queries."
        with self.context(queries, params.settings):
            return explain_search(index, queries.values, self._restricted(queries, params, where))


def _distances_and_numbers(
    row_ids: RowIds | None, with_distances: bool, targets: None, found: Neighbors
) -> tuple[Array, ...]:
    """Reduce neighbours to their distances, if wanted, and their numbers by any `row_ids`."""
    numbers = found.indices if row_ids is None else row_ids.numbers_at(found.indices)
    return (found.distances, numbers) if with_distances else (numbers,)


def _counts(targets: None, found: Neighbors | Array) -> tuple[Array]:
    """Reduce neighbours to their count for each query, unless the search has counted them."""
    return (count_neighbors(found) if isinstance(found, Neighbors) else found,)
