"""Tables of mixed columns as float64 rows, which the Gower distance compares.

A number stays as it is, a time becomes microseconds, a category becomes its code, and a gap
becomes NaN.
"""

import datetime
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals as nw

from ..devices.device import Array, is_array, is_dask, is_sparse
from ..devices.origins import unwrap
from .cells import (
    Cells,
    Kind,
    as_objects,
    columns_of,
    from_objects,
    looked_up,
    read_cells,
    refuse_unparsed,
)
from .containers import as_narwhals, column_names, holds_vectors, is_frame
from .labels import check_comparable

# This is the code of a category that the references do not have.
UNSEEN = -1.0


class Column(NamedTuple):
    """How one fitted column is encoded. Its `kind` is None while it has had only gaps."""

    kind: Kind | None
    codes: Mapping[Any, int]  # The categories are here in the order of their codes.

    @classmethod
    def of(cls, kind: Kind | None, categories: Iterable[Any] = ()) -> Column:
        return cls(kind, dict(zip(categories, itertools.count())))

    def encoded(self, cells: Cells, name: str, learns: bool) -> tuple[Array, Column]:
        """Return the cells as float64, and the column, with any new categories if it `learns`."""
        if cells.kind is None or (self.kind is None and not learns):
            return cells.values, self
        column = self._replace(kind=self.kind or cells.kind)
        if cells.categories is None or column.kind != "categories":
            return column._with_ranges(cells, name), column
        new = [it for it in cells.categories if it not in self.codes]
        if len(new) == len(cells.categories):
            known = np.fromiter(itertools.islice(self.codes, 100), object)
            check_comparable(known, cells.categories, name, "the references' values")
        if new and learns:
            column = Column.of("categories", [*self.codes, *new])
        codes = [column.codes.get(it, UNSEEN) for it in cells.categories]
        return looked_up(codes, cells.values), column

    def _with_ranges(self, cells: Cells, name: str) -> Array:
        """Return the values for a column of numbers or times, or refuse another kind."""
        if cells.categories is not None:  # Numbers or times may have been given as categories.
            plain = [int(it) if isinstance(it, bool | np.bool_) else it for it in cells.categories]
            read = from_objects(np.fromiter(plain, object), name)
            cells = read._replace(values=looked_up(read.values, cells.values))
        if cells.kind != self.kind:
            found = "text" if cells.kind == "categories" else cells.kind
            raise ValueError(
                f"{name} holds {found}, but the references have {self.kind} there; parse or "
                "convert it to their type."
            )
        return cells.values

    def decoded(self, values: Array) -> Array:
        """Return encoded values as objects, with None for gaps."""
        objects = np.full(len(values), None)
        is_present = ~np.isnan(values)
        present = values[is_present]
        if self.kind == "categories":
            objects[is_present] = np.fromiter(self.codes, object)[present.astype(np.int64)]
        elif self.kind in ("numbers", None):
            objects[is_present] = present
        else:
            dtype = "m8[us]" if self.kind == "spans of time" else "M8[us]"
            times = np.rint(present).astype(np.int64).astype(dtype).tolist()
            if self.kind == "times with a zone":
                times = [it.replace(tzinfo=datetime.UTC) for it in times]
            objects[is_present] = times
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

    def stored(self, rows: Array) -> tuple[list[tuple[Kind | None, list[Any]]], Array]:
        """Return each column's kind and the categories that these NumPy rows have, and the rows."""
        columns, rows = [(it.kind, list(it.codes)) for it in self.columns], rows.astype(np.float64)
        for j in np.flatnonzero(self.is_categorical):
            is_present = ~np.isnan(rows[:, j])
            used, rows[is_present, j] = np.unique_inverse(rows[is_present, j].astype(np.int64))
            columns[j] = "categories", [columns[j][1][it] for it in used]
        return columns, rows


def encode_table(
    table: Any, name: str, coding: TableCoding | None = None, *, learns: bool = True
) -> tuple[Any, TableCoding | None]:
    """Return a user's table as rows of numbers, and its coding, which starts from any `coding`.

    Unless it `learns`, a new category gets the code UNSEEN. An array of numbers is returned as it
    is, and needs no coding, unless the references have columns of another kind.
    """
    has_only_numbers = coding is None or all(it.kind == "numbers" for it in coding.columns)
    if has_only_numbers and _is_matrix_of_numbers(table):
        return table, coding
    names = column_names(table)
    given, shape = columns_of(table, name)
    if coding is None:
        # Rows that were fitted without a coding are numbers.
        coding = TableCoding([Column.of(None if learns else "numbers")] * len(given))
    if len(given) != len(coding.columns):
        raise ValueError(
            f"{name} has {len(given)} features, but the references have {len(coding.columns)}; "
            "pass the same columns."
        )
    by_column = np.empty((len(given), len(given[0])))
    columns = list(coding.columns)
    for j, column in enumerate(columns):
        label = f"Column {j if names is None else names[j]!r} of {name}"
        cells = read_cells(given[j], label, as_categories=column.kind == "categories")
        if column.kind is None and learns:
            refuse_unparsed(given[j], cells, label)
        if np.isinf(cells.values).any():
            raise ValueError(f"{label} contains infinity; replace it, or make it a missing value.")
        by_column[j], columns[j] = column.encoded(cells, label, learns)
    return np.ascontiguousarray(by_column.T).reshape(shape), TableCoding(columns)


def _is_matrix_of_numbers(table: Any) -> bool:
    if is_sparse(table) or is_dask(table) or holds_vectors(table):
        return True
    array = unwrap(table)[0]
    is_plain = is_array(array) and not np.ma.isMaskedArray(array)
    return is_plain and getattr(array.dtype, "kind", "f") in "biufc"


def with_gaps_filled(table: Any, coding: TableCoding, rows: Array, were_gaps: Array) -> Any:
    """Return a copy of a user's table, with the marked cells taken from the encoded `rows`.

    A frame keeps its library, and the kind of each column. Any other table gives objects.
    """
    given = columns_of(table, "X")[0]
    if not is_frame(table):
        own = np.stack(list(map(as_objects, given)), axis=1)
        filled = coding.decoded(np.where(were_gaps, rows, np.nan))
        for j in np.flatnonzero(were_gaps.any(axis=0)).tolist():
            filled[:, j] = _like(filled[:, j], own[~were_gaps[:, j], j])
        return np.where(were_gaps, filled, own)
    frame = as_narwhals(table)
    replaced = []
    for j in np.flatnonzero(were_gaps.any(axis=0)).tolist():
        column, dtype = coding.columns[j], given[j].dtype
        values = _like(column.decoded(rows[:, j]), given[j].drop_nulls().head(1).to_list())
        series = nw.new_series(given[j].name, list(values), backend=frame.implementation)
        is_declared = dtype == nw.Categorical or (
            dtype == nw.Enum and set(values) <= set(dtype.categories)
        )
        if column.kind == "categories" and is_declared:
            series = series.cast(dtype)
        elif dtype == nw.Datetime and dtype.time_zone:
            series = series.dt.convert_time_zone(dtype.time_zone)
        replaced.append(series)
    return frame.with_columns(*replaced).to_native()


def _like(objects: Array, examples: Sequence[Any]) -> Array:
    """Return decoded times as dates, or as times of day, if a user's own `examples` are those."""
    own = type(examples[0]) if len(examples) else None
    if own not in (datetime.date, datetime.time):
        return objects

    def converted(it: Any) -> Any:
        if isinstance(it, datetime.timedelta):
            return (datetime.datetime(2000, 1, 1) + it).time()
        return (it + datetime.timedelta(hours=12)).date() if type(it) is datetime.datetime else it

    return np.fromiter(map(converted, objects), object)
