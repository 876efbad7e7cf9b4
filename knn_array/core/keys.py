"""The keys that conditions compare: numbers, text or times, read from users and ranked."""

import datetime
import functools
from typing import Any, NamedTuple

import numpy as np

from ..devices.device import HOST, Array, is_from
from ..devices.origins import on_host
from .labels import TimeOverflowError, as_labels, check_comparable, concatenated, encode

_ROW_KEYS = "the rows' keys"


class Keys(NamedTuple):
    """A user's keys in NumPy."""

    values: Array
    is_zoned: bool = False  # The keys were times with a zone, and are now in UTC.
    categories: Array | None = None  # The user declared this order for the keys.


def read_keys(given: Any, name: str) -> Keys:
    """Read one key or many, which errors call `name`. The values may be the user's own array."""
    if type(given) in (str, int) or (type(given) is np.datetime64 and given == given):
        return Keys(np.array(given))
    dtype: Any = getattr(given, "dtype", getattr(given, "type", None))  # Arrow calls it a type.
    categories = _declared_order(given, dtype, name)
    is_zoned = bool(getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None))
    if is_zoned and hasattr(dtype, "unit"):  # Otherwise pandas would give objects.
        given = np.asarray(given, f"datetime64[{dtype.unit}]")
    try:
        keys = as_labels(on_host(given.compute() if hasattr(given, "compute") else given), name)
    except TimeOverflowError:
        raise
    except ValueError as error:
        raise ValueError(f"{name} has missing or infinite keys; give every row a key.") from error
    times = datetime.date | datetime.timedelta
    if keys.dtype.kind != "O" or not keys.size or not all(isinstance(k, times) for k in keys.flat):
        return Keys(keys, is_zoned, categories)
    zones = {getattr(key, "tzinfo", None) is not None for key in keys.flat}
    if len(zones) > 1:
        raise TypeError(f"Only some of {name} have a time zone; give one to all, or to none.")
    converted = as_labels([as_numpy_time(key) for key in keys.flat], name)
    return Keys(converted.reshape(keys.shape), zones.pop(), categories)


def as_numpy_time(key: Any) -> Any:
    """Return a time or a span of Python or pandas as NumPy's, in UTC if it has a zone."""
    if hasattr(key, "to_numpy"):  # The times of pandas have nanoseconds.
        return key.to_numpy()
    if getattr(key, "tzinfo", None) is not None:
        key = key.astimezone(datetime.UTC).replace(tzinfo=None)
    if not isinstance(key, datetime.timedelta):
        return np.datetime64(key)
    if np.timedelta64(key).item() != key:
        raise TimeOverflowError(f"Spans such as {key}")
    return np.timedelta64(key)


def _declared_order(keys: Any, dtype: Any, name: str) -> Array | None:
    """Return the categories of an ordered Categorical, Enum or Arrow dictionary, if it is one."""
    if not (getattr(dtype, "ordered", False) or is_from(dtype, "polars", "Enum")):
        return None
    if is_from(dtype, "pyarrow", "DictionaryType"):
        whole = keys.combine_chunks() if hasattr(keys, "chunks") else keys
        return read_keys(whole.dictionary, name).values
    return read_keys(dtype.categories, name).values


def check_zones(first: Keys, second: Keys) -> None:
    """Refuse two sets of times of which only one has a zone."""
    if first.is_zoned != second.is_zoned and first.values.dtype.kind == second.values.dtype.kind:
        raise TypeError("Only some of the keys have a time zone; give one to all, or to none.")


def places_among(categories: Array, values: Array, name: str) -> Array:
    """Return the place of each value, which errors call `name`, among the ordered categories."""
    codes = encode(concatenated(categories, values.reshape(-1), name, "the categories"), HOST)[1]
    if codes.size and codes.max() >= len(categories):
        raise ValueError(f"{name} has a value outside the ordered categories; add it to them.")
    return np.argsort(codes[: len(categories)])[codes[len(categories) :]].reshape(values.shape)


class Ranking:
    """The rows' distinct keys in rising order, and each row's rank among them as int32."""

    def __init__(self, distinct: Keys, ranks: Array) -> None:
        self.distinct = distinct
        self.ranks = ranks

    @classmethod
    def of(cls, keys: Keys) -> Ranking:
        distinct, ranks = encode(keys.values, HOST)
        return cls(keys._replace(values=distinct.values), ranks.astype(np.int32))

    @functools.cached_property
    def by_category(self) -> Ranking:
        """The ranking of the keys' places among their declared categories."""
        values, _, categories = self.distinct
        assert categories is not None
        places = places_among(categories, values, "row_keys").astype(np.int32)
        return Ranking(Keys(np.arange(len(categories))), places[self.ranks])

    @functools.cached_property
    def _why_unordered(self) -> TypeError | None:
        values = self.distinct.values
        try:
            np.less(values[:-1], values[1:])
        except TypeError as error:
            return error
        return None

    @functools.cached_property
    def _rank_of(self) -> dict[Any, int]:
        return {key: rank for rank, key in enumerate(self.distinct.values.tolist())}

    def comparable(self, asked: Array, name: str) -> tuple[Array, Array]:
        """Return the distinct keys and those `asked` about, in a dtype that keeps their values."""
        values = self.distinct.values
        kinds = values.dtype.kind + asked.dtype.kind
        if kinds == "UU" or (values.dtype == asked.dtype and kinds != "OO"):
            return values, asked
        if kinds[0] == "O":
            check_comparable(values if self._why_unordered else values[:1], asked, name, _ROW_KEYS)
            return values, asked.astype(object)
        # Usually the others fit the rows' dtype, and then the many distinct keys need no copy.
        first = values[:1]
        joined = concatenated(first, asked.reshape(-1), name, _ROW_KEYS)
        if joined.dtype != values.dtype:
            first = values
            joined = concatenated(values, asked.reshape(-1), name, _ROW_KEYS)
            values = joined[: len(values)]
        return values, joined[len(first) :].reshape(asked.shape)

    def count_below(self, asked: Array, name: str, or_equal: bool = False) -> Array:
        """Return how many distinct keys are below each of those `asked` about."""
        values, asked = self.comparable(asked, name)
        try:
            if self._why_unordered is not None:
                raise self._why_unordered
            return values.searchsorted(asked, "right" if or_equal else "left")
        except TypeError as error:
            raise TypeError(f"The keys cannot be put in order ({error}); use one type.") from error

    def equal_to(self, asked: Array, name: str) -> tuple[Array, Array]:
        """Return the interval of the ranks that equal each key. It is empty if no row has that."""
        values, asked = self.comparable(asked, name)
        if values.dtype.kind != "O":
            return values.searchsorted(asked), values.searchsorted(asked, "right")
        found = [self._rank_of.get(key, -1) for key in asked.flat]
        ranks = np.array(found, np.int64).reshape(asked.shape)
        return np.maximum(ranks, 0), ranks + 1

    def extended(self, more: Keys) -> Ranking:
        """Return the ranking with more rows, without sorting the others' keys again."""
        added = Ranking.of(more)
        values, new = self.comparable(added.distinct.values, "keys")
        try:
            places = self.count_below(new, "keys")
            is_new = places == self.count_below(new, "keys", or_equal=True)
        except TypeError:  # The keys are of mixed types.
            every = concatenated(values[self.ranks], new[added.ranks])
            return Ranking.of(more._replace(values=every))
        ranks = self.ranks
        if is_new.any():
            inserted = places[is_new]
            if inserted[0] < len(values):
                old = np.arange(len(values), dtype=np.int32)
                ranks = (old + inserted.searchsorted(old, "right").astype(np.int32))[ranks]
            values = np.insert(values.astype(np.result_type(values, new)), inserted, new[is_new])
            places += np.cumsum(is_new) - is_new
        ranks = np.concatenate([ranks, places[added.ranks]], dtype=np.int32)
        return Ranking(more._replace(values=values), ranks)
