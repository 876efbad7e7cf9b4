"""The named keys that a model stores with its rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.containers import as_narwhals, is_frame
from ..core.keys import Keys, Ranking, check_zones, places_among, read_keys
from ..core.labels import concatenated
from ..core.validation import check_lengths
from ..devices.device import Array
from ..search.segments import append_and_join


class _Chunk(NamedTuple):
    """The keys of successive rows."""

    values: Array

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.values)


def _joined(first: _Chunk, second: _Chunk) -> _Chunk:
    return _Chunk(concatenated(first.values, second.values))


class KeyColumn:
    """The keys of one name. They are ranked when a condition first needs them.

    `latest` has the newest rows' keys, and `known` ranks some of the first rows.
    """

    def __init__(
        self, chunks: Sequence[_Chunk], latest: Keys, known: Ranking | None = None
    ) -> None:
        self.chunks = chunks
        self.latest = latest._replace(values=latest.values[:1].copy())
        self.known = known
        self.count = sum(chunk.count for chunk in chunks)

    @classmethod
    def of(cls, keys: Keys) -> KeyColumn:
        return cls([_Chunk(keys.values)], keys)

    def extended(self, more: Keys, name: str) -> KeyColumn:
        """Return these keys and then `more`, which errors call `name`, if they are comparable."""
        if not self.count:
            return KeyColumn.of(more)
        check_zones(self.latest, more)
        for chunk in self.chunks:
            values = chunk.values
            # A finer unit of time must hold the extreme keys too.
            is_recast = values.dtype.kind in "mM" and values.dtype != more.values.dtype
            some = np.array([values.min(), values.max()]) if is_recast else values[:1]
            concatenated(some, more.values, name, "the stored keys")
        categories = self.latest.categories
        if more.categories is None:
            more = more._replace(categories=categories)
        if more.categories is not None:
            places_among(more.categories, more.values, name)
            earlier = self.whole().values if categories is None else categories
            places_among(more.categories, earlier, f"The stored {name}")
        chunks = append_and_join(self.chunks, _Chunk(more.values), _joined)
        return KeyColumn(chunks, more, self.known)

    def at(self, positions: Array) -> Keys:
        """Return the keys of the rows at these positions, of which there may be any shape."""
        flat = positions.ravel()
        parts, slots = [], []
        first = 0
        for chunk in self.chunks:
            slots.append(np.flatnonzero((flat >= first) & (flat < first + chunk.count)))
            parts.append(chunk.values[flat[slots[-1]] - first])
            first += chunk.count
        joined = parts[0]
        for part in parts[1:]:
            joined = concatenated(joined, part)
        values = np.empty_like(joined)
        values[np.concatenate(slots)] = joined
        return self.latest._replace(values=values.reshape(positions.shape))

    def whole(self) -> Keys:
        """Return every row's key."""
        return self.at(np.arange(self.count))

    def ranking(self) -> Ranking:
        """Return the ranking of every row's key."""
        known = self.known
        if known is None:
            known = self.known = Ranking.of(self.whole())
        elif len(known.ranks) < self.count:
            known = self.known = known.extended(self.at(np.arange(len(known.ranks), self.count)))
        return known


type StoredKeys = Mapping[str, KeyColumn]


def read_named_keys(given: Any, count: int) -> dict[str, Keys]:
    """Check the `keys` argument of a fit on `count` rows, and return a copy of each name's keys."""
    if given is None:
        return {}
    if is_frame(given):
        given = {it.name: it.to_native() for it in as_narwhals(given).iter_columns()}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(
            'keys must give a name to each set of keys; pass a dict such as {"tenant": tenants}, '
            "or a DataFrame whose column names are strings."
        )
    named = {}
    for name, column in given.items():
        keys = read_keys(column, label := f"keys[{name!r}]")
        if keys.values.ndim != 1:
            raise ValueError(f"{label} has shape {keys.values.shape}; pass one key for each row.")
        check_lengths(count, len(keys.values), label)
        named[name] = keys._replace(values=keys.values.copy())
    return named


def stored(named: Mapping[str, Keys]) -> StoredKeys:
    """Return the keys of a new model."""
    return {name: KeyColumn.of(keys) for name, keys in named.items()}


def extended(old: StoredKeys, more: Mapping[str, Keys]) -> StoredKeys:
    """Return the stored keys and then those of more rows, which must have the same names."""
    if old.keys() != more.keys():
        raise ValueError(
            f"The model stores the keys {list(old)}, and these rows come with {list(more)}; pass "
            "keys= with the same names in every call."
        )
    return {name: column.extended(more[name], f"keys[{name!r}]") for name, column in old.items()}


def kept(old: StoredKeys, mask: Array) -> StoredKeys:
    """Return the keys of the marked rows. Nothing of the others' keys is left."""
    return stored({name: column.at(np.flatnonzero(mask)) for name, column in old.items()})
