"""A fitted model, and one call's questions to it."""

import functools
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core.conditions import resolved
from ..devices.boundary import Boundary
from ..devices.origins import FROM_HOST, Origin
from ..devices.places import Array, is_dask
from ..search.ragged import Ragged
from ..search.references import References
from ..search.request import Settings, Want
from ..search.searcher import Searcher
from .roster import Roster
from .targets import Targets
lazy from ..search.shards import Shards, answer_lazily, gather_within

# A dataclass evaluates its annotations, so without this alias Fitted would import Dask.
type AnySearcher = Searcher | Shards
type Reducer = Callable[[Any, Any], tuple[Array, ...]]


@dataclass(frozen=True)
class Fitted:
    """Replaced whole, so that a failed call, or another thread, never sees half a model."""

    searcher: AnySearcher
    targets: Targets | None
    metric: tuple[Any, Any, Any]  # metric, p and metric_params, as they were at fit
    columns: list[Any] | None
    device: str  # where the model belongs, though it may be loaded where that is missing
    roster: Roster
    origin: Origin = FROM_HOST  # of the fitted rows, whose kind results have when X is None
    attributes: dict[str, Any] = field(default_factory=dict)  # the estimator's public ones
    predictions: dict[Any, tuple[Any, Any]] = field(default_factory=dict, init=False)  # a cache
    _compacted: list[Fitted] = field(default_factory=list, init=False)  # a cache of one

    def rows(self) -> Any:
        with Boundary(self.searcher.place):
            return self.without_removed().searcher.values

    @property
    def compacted(self) -> Fitted:
        """Like `without_removed`, and the copy is kept with its index, for later searches."""
        if self.roster.present is not None and not self._compacted:
            self._compacted[:] = [self.without_removed()]
        return self.without_removed()

    def without_removed(self) -> Fitted:
        """Return the same model with nothing left of its removed rows, which may take a copy."""
        if self.roster.present is None:
            return self
        if self._compacted:
            return self._compacted[0]
        assert isinstance(self.searcher, References)
        with Boundary(self.searcher.place):
            targets = self.targets and self.targets.kept(self.roster.present)
            searcher = self.searcher.kept(self.roster.present)
        return replace(self, searcher=searcher, targets=targets, roster=self.roster.compacted())


class Call(NamedTuple):
    """A method reads the model once, into this. With no `queries`, the fitted rows ask."""

    model: Fitted
    queries: Any
    origin: Origin
    settings: Settings
    where: Any = None

    @property
    def local(self) -> Searcher | None:
        """The references, unless the search goes through Dask."""
        searcher = self.model.searcher
        return searcher if isinstance(searcher, Searcher) and not is_dask(self.queries) else None

    @property
    def size(self) -> int:
        """The number of queries."""
        return int(self.model.searcher.count if self.queries is None else self.queries.shape[0])

    @property
    def targets(self) -> Targets:
        assert self.model.targets is not None
        return self.model.targets

    def narrowed(self, want: Want) -> Want:
        """To the rows that are left, and that pass."""
        roster = self.model.roster
        if self.where is None:
            return want.restricted(roster.present)
        mask, filter = resolved(self.where, self.size, roster.by_position, roster.present)
        return want._replace(filter=filter).restricted(roster.present).restricted(mask)

    def boundary(self) -> Boundary:
        return self.settings.boundary(self.model.searcher.place, self.origin.place)

    def answer(self, want: Want, reduce: Reducer, row_bytes: int = 0) -> list[Array]:
        """Search, reduce each batch of neighbours, and return arrays of the queries' kind."""
        (model, queries, origin, settings, _), want = self, self.narrowed(want)
        if (local := self.local) is None:
            return answer_lazily(
                model.searcher, model.targets, queries, origin, want, settings, reduce
            )
        reducer = functools.partial(reduce, model.targets)
        with self.boundary():
            found = local.collect(queries, want, settings, reducer, origin.place, row_bytes)
            return [origin.give(result) for result in found]

    def within(self, want: Want, origin: Origin) -> list[Ragged]:
        """Flat neighbours, of that kind, in pieces."""
        want, roster = self.narrowed(want), self.model.roster
        with self.boundary():
            if (local := self.local) is None:
                pieces = [gather_within(self.model.searcher, self.queries, want, self.settings)]
            else:
                pieces = local.collect_ragged(self.queries, want, self.settings, origin.place)
            if roster.gone:
                pieces = [
                    piece._replace(indices=roster.numbered(piece.indices)) for piece in pieces
                ]
            return [piece.given(origin) for piece in pieces]
