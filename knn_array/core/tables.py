"""Tables of mixed columns as float64 rows, which the Gower distance compares.

A number stays as it is, a time becomes microseconds, a category becomes its code, and a gap
becomes NaN.
"""

import datetime
import numbers
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import narwhals as nw

from ..devices.device import HOST, Array, is_array, is_dask, is_sparse
from ..devices.origins import on_host, unwrap
from .containers import as_narwhals, column_names, has_sparse_columns, is_frame
from .inputs import check_shape, is_missing
from .keys import read_keys
from .labels import check_comparable, encode

type Kind = Literal["numbers", "categories", "times", "times with a zone", "spans of time"]

# This is the code of a category that the references do not have.
UNSEEN = -1.0
# From this many rows on, a frame's own library finds the categories sooner than Python does.
MANY_ROWS = 256


class Cells(NamedTuple):
    """One column as it was given. Its `kind` is None if it has only gaps."""

    kind: Kind | None
    values: Array  # These are float64, with NaN for gaps.
    categories: Array | None = None  # With these, the values are positions among them.


class Column(NamedTuple):
    """How one fitted column is encoded. A category's code is its position in `categories`."""

    kind: Kind | None
    categories: Sequence[Any] = ()

    def extended(self, cells: Cells) -> Column:
        """Return the column with a code for each new category of the cells."""
        kind = self.kind or cells.kind
        if kind != "categories":
            return Column(kind)
        return Column(kind, list(dict.fromkeys([*self.categories, *_as_categories(cells)[0]])))

    def encoded(self, cells: Cells, name: str) -> Array:
        """Return the cells as float64, or refuse those of another kind."""
        if self.kind is None or cells.kind is None:
            return cells.values
        if self.kind == "categories":
            categories, positions = _as_categories(cells)
            known = np.fromiter(self.categories, object, len(self.categories))
            check_comparable(known, categories, name, "the references' values")
            code_of = {category: code for code, category in enumerate(self.categories)}
            return _looked_up([code_of.get(it, UNSEEN) for it in categories], positions)
        if cells.categories is not None:  # Numbers or times may have been given as categories.
            plain = _from_objects(cells.categories, name, booleans="numbers")
            cells = plain._replace(values=_looked_up(plain.values, cells.values))
        if cells.kind != self.kind:
            raise ValueError(
                f"{name} holds {cells.kind}, but the references have {self.kind} there; "
                "give both the same type."
            )
        return cells.values

    def decoded(self, values: Array) -> Array:
        """Return encoded values as objects, with None for gaps."""
        objects = np.full(len(values), None)
        is_present = ~np.isnan(values)
        present = values[is_present]
        if self.kind == "categories":
            objects[is_present] = np.fromiter(self.categories, object)[present.astype(np.int64)]
        elif self.kind in ("numbers", None):
            objects[is_present] = present
        else:
            dtype = "m8[us]" if self.kind == "spans of time" else "M8[us]"
            times = np.rint(present).astype(np.int64).astype(dtype).tolist()
            is_zoned = self.kind == "times with a zone"
            objects[is_present] = [
                it.replace(tzinfo=datetime.UTC) if is_zoned else it for it in times
            ]
        return objects


class TableCoding(NamedTuple):
    """How each column of the fitted table is encoded."""

    columns: Sequence[Column]

    @property
    def is_categorical(self) -> Array:
        return np.array([column.kind == "categories" for column in self.columns])

    def decoded(self, rows: Array) -> Array:
        """Return encoded NumPy rows as objects."""
        pairs = zip(self.columns, rows.T, strict=True)
        return np.stack([column.decoded(values) for column, values in pairs], axis=1)

    def compacted(self, rows: Array) -> tuple[TableCoding, Array]:
        """Return a coding with only the categories that these NumPy rows have, and the rows."""
        columns, rows = list(self.columns), rows.astype(np.float64)
        for j in np.flatnonzero(self.is_categorical):
            is_present = ~np.isnan(rows[:, j])
            used, rows[is_present, j] = np.unique_inverse(rows[is_present, j].astype(np.int64))
            columns[j] = Column("categories", [columns[j].categories[it] for it in used])
        return TableCoding(columns), rows


def encode_table(
    table: Any, name: str, coding: TableCoding | None = None, *, learns: bool = True
) -> tuple[Any, TableCoding | None]:
    """Return a user's table as rows of numbers, and its coding, which starts from any `coding`.

    Unless it `learns`, a new category gets the code UNSEEN. An array of numbers is returned as it
    is, and needs no coding, unless the references have columns of another kind.
    """
    has_only_numbers = coding is None or all(it.kind == "numbers" for it in coding.columns)
    if has_only_numbers and _is_array_of_numbers(table):
        return table, coding
    if isinstance(table, list) and not table and coding is not None:
        return np.empty((0, len(coding.columns))), coding
    names = column_names(table)
    given, shape = _columns_of(table, name)
    if coding is None:
        # Rows that were fitted without a coding are numbers.
        coding = TableCoding([Column(None if learns else "numbers")] * len(given))
    if len(given) != len(coding.columns):
        raise ValueError(
            f"{name} has {len(given)} features, but the references have {len(coding.columns)}; "
            "pass the same columns."
        )
    by_column = np.empty((len(given), len(given[0])))

    def encode_column(j: int) -> Column:
        label = f"Column {j if names is None else names[j]!r} of {name}"
        cells = _read_cells(given[j], label)
        if np.isinf(cells.values).any():
            raise ValueError(f"{label} contains infinity; replace it, or make it a missing value.")
        column = coding.columns[j].extended(cells) if learns else coding.columns[j]
        by_column[j] = column.encoded(cells, label)
        return column

    columns = [encode_column(j) for j in range(len(given))]
    return np.ascontiguousarray(by_column.T).reshape(shape), TableCoding(columns)


def as_objects(table: Any) -> Array:
    """Return a user's table as a new array of objects."""
    columns = _columns_of(table, "X")[0]
    lists = (it if isinstance(it, np.ndarray) else it.to_list() for it in columns)
    return np.stack([np.fromiter(it, object) for it in lists], axis=1)


def _is_array_of_numbers(table: Any) -> bool:
    if is_sparse(table) or has_sparse_columns(table) or is_dask(table):
        return True
    array = unwrap(table)[0]
    return is_array(array) and getattr(array.dtype, "kind", "f") in "biufc"


def _columns_of(table: Any, name: str) -> tuple[list[Any], tuple[int, ...]]:
    """Return the columns as narwhals series or NumPy arrays, and the shape. One row may be 1-D."""
    if is_frame(table):
        frame = as_narwhals(table)
        check_shape(frame.shape, name, may_be_empty=True)
        return list(frame.iter_columns()), frame.shape
    if is_sparse(table) or is_dask(table) or hasattr(table, "collect"):
        raise TypeError(f"{name} is a {type(table).__name__}; pass a DataFrame, or a list of rows.")
    table = on_host(table)
    array = table if isinstance(table, np.ndarray) else np.array(table, object)
    if array.dtype.names:  # Each field of a structured array is a column.
        return [array[it].ravel() for it in array.dtype.names], (array.size, -1)
    rows = array.reshape(1, -1) if array.ndim == 1 else array
    check_shape(rows.shape, name, may_be_empty=True)
    if np.ma.isMaskedArray(rows):
        rows = np.where(np.ma.getmaskarray(rows), np.array(None), np.asarray(rows, object))
    return list(rows.T), array.shape


def _read_cells(column: Any, name: str) -> Cells:
    """Read a narwhals series or a NumPy array."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "iuf":
            return Cells("numbers", column.astype(np.float64))
        return _from_objects(column if column.dtype.kind in "mM" else column.astype(object), name)
    dtype = column.dtype
    if dtype.is_integer() or dtype.is_float():
        values = np.asarray(column.cast(nw.Float64).to_numpy(), np.float64)
        return Cells(None if np.isnan(values).all() else "numbers", values)
    if dtype in (nw.Datetime, nw.Date, nw.Duration):
        is_present = ~column.is_null().to_numpy()
        return _from_times(column.drop_nulls().to_native(), is_present, name)
    if dtype in (nw.Categorical, nw.Enum) or (dtype == nw.String and len(column) >= MANY_ROWS):
        return _from_categories(column, name)
    return _from_objects(np.fromiter(column.to_list(), object), name)


def _from_categories(column: Any, name: str) -> Cells:
    """Read a narwhals series as categories, without making an object for each row."""
    native = column.to_native()
    if hasattr(native, "factorize"):  # Narwhals would take five times as long over pandas' text.
        positions, distinct = native.factorize()
        distinct = list(distinct)
    else:
        distinct = column.unique().drop_nulls().to_list()
        places = range(len(distinct))
        positions = (
            column.replace_strict(distinct, places, default=-1, return_dtype=nw.Int64)
            if distinct
            else -1
        )
    if not distinct:
        return Cells(None, np.full(len(column), np.nan))
    classes, codes = encode(np.fromiter(distinct, object), HOST)
    return Cells("categories", _looked_up(codes, np.asarray(positions)), classes.values)


def _from_objects(objects: Array, name: str, booleans: Kind = "categories") -> Cells:
    """Read a NumPy array of objects or of times. Their types decide the kind."""
    if objects.dtype.kind == "O":
        is_present = ~np.fromiter(map(is_missing, objects), bool, len(objects))
    else:
        is_present = ~np.isnat(objects)
    present = objects[is_present]
    values = np.full(len(objects), np.nan)
    types = set(map(type, present))

    def are_all(*bases: type) -> bool:
        return all(issubclass(it, bases) for it in types)

    if not types:
        return Cells(None, values)
    if are_all(datetime.time):
        spans = [datetime.datetime.combine(datetime.date.min, it) for it in present]
        return _from_times(
            [it - it.replace(hour=0, minute=0, second=0, microsecond=0) for it in spans],
            is_present,
            name,
        )
    if are_all(datetime.date, np.datetime64) or are_all(datetime.timedelta, np.timedelta64):
        return _from_times(list(present), is_present, name)
    kind = booleans if are_all(bool, np.bool_) else "numbers"
    if kind == "numbers" and are_all(numbers.Real, Decimal, np.bool_):
        values[is_present] = present
        return Cells("numbers", values)
    try:
        classes, values[is_present] = encode(present, HOST)
    except TypeError as error:
        raise TypeError(
            f"{name} holds lists or other objects that are neither numbers nor categories; drop "
            "it, or expand it into columns."
        ) from error
    return Cells("categories", values, classes.values)


def _from_times(present: Any, is_present: Array, name: str) -> Cells:
    """Read the times, or the spans of time, of the marked rows."""
    values = np.full(len(is_present), np.nan)
    if not is_present.any():
        return Cells(None, values)
    times, is_zoned, _ = read_keys(present, name)
    kind: Kind = "spans of time"
    if times.dtype.kind == "M":
        kind = "times with a zone" if is_zoned else "times"
    whole = times.astype(f"{times.dtype.kind}8[us]")
    values[is_present] = whole.astype(np.int64)
    if np.datetime_data(times.dtype)[0] == "ns":
        values[is_present] += (times - whole).astype(np.int64) / 1000
    return Cells(kind, values)


def _as_categories(cells: Cells) -> tuple[Array, Array]:
    """Return the distinct values of a column of any kind as objects, and each row's position."""
    if cells.categories is not None:
        return cells.categories, cells.values
    distinct = np.unique(cells.values[~np.isnan(cells.values)])
    positions = np.where(np.isnan(cells.values), np.nan, distinct.searchsorted(cells.values))
    return Column(cells.kind).decoded(distinct), positions


def _looked_up(table: Sequence[float] | Array, positions: Array) -> Array:
    """Return the table's entries at these positions, with NaN for a position of NaN or -1."""
    return np.append(table, np.nan).take(np.fmax(positions, -1).astype(np.int64, copy=False))
