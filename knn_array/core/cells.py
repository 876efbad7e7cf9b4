"""Read the columns of a user's table, each as numbers, times or categories."""

import datetime
import numbers
import re
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import narwhals as nw

from ..devices.device import HOST, Array, is_dask, is_sparse
from ..devices.origins import on_host
from .containers import as_narwhals, is_frame, is_vector
from .inputs import check_shape, is_missing
from .keys import read_keys
from .labels import encode

type Kind = Literal["numbers", "categories", "times", "times with a zone", "spans of time"]

# From this many rows on, a frame's own library finds the categories sooner than Python does.
MANY_ROWS = 256
# Text with fewer distinct values than this is taken for categories, whatever it looks like.
FEWEST_UNPARSED = 20
# About this many distinct values show whether text holds numbers or dates.
TEXT_SAMPLE = 200
NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
DATE = re.compile(r"\s*(\d{4}-\d\d-\d\d|\d\d?([./])\d\d?\2\d{4})([ T]\d\d?:.*)?\s*")


class Cells(NamedTuple):
    """One column as it was given. Its `kind` is None if it has only gaps."""

    kind: Kind | None
    values: Array  # These are float64, with times in microseconds, and NaN for gaps.
    categories: Array | None = None  # With these, the values are positions among them.


def columns_of(table: Any, name: str) -> tuple[list[Any], tuple[int, ...]]:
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
    if array.ndim < 2 and any(isinstance(it, dict) for it in array.flat):
        raise TypeError(f"{name} holds dicts; pass a DataFrame that is made from them.")
    if array.ndim == 1 and any(map(is_vector, array)):
        raise ValueError(
            f"The rows of {name} differ in length; give each a value, or None, for every column."
        )
    rows = array.reshape(1, -1) if array.ndim == 1 else array
    check_shape(rows.shape, name, may_be_empty=True)
    if np.ma.isMaskedArray(rows):
        rows = np.where(np.ma.getmaskarray(rows), np.array(None), np.asarray(rows, object))
    return list(rows.T), array.shape


def as_objects(column: Any) -> Array:
    """Return a narwhals series or a NumPy column as a new array of objects."""
    return np.fromiter(column if isinstance(column, np.ndarray) else column.to_list(), object)


def read_cells(column: Any, name: str, as_categories: bool = False) -> Cells:
    """Read a narwhals series or a NumPy column, by its type or else `as_categories`."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "iuf" and not as_categories:
            return Cells("numbers", column.astype(np.float64))
        return from_objects(as_objects(column), name, as_categories)
    dtype = column.dtype
    if dtype in (nw.Categorical, nw.Enum) or (dtype == nw.String and len(column) >= MANY_ROWS):
        return _from_categories(column, name)
    if as_categories or not (
        dtype.is_integer() or dtype.is_float() or dtype in (nw.Datetime, nw.Date, nw.Duration)
    ):
        return from_objects(as_objects(column), name, as_categories)
    if dtype in (nw.Int128, nw.UInt128):  # NumPy has no such integers.
        column = column.cast(nw.Float64)
    if dtype.is_temporal():
        return _from_times(column.drop_nulls().to_native(), ~column.is_null().to_numpy(), name)
    values = np.asarray(column.to_numpy(), np.float64)
    return Cells(None if np.isnan(values).all() else "numbers", values)


def _from_categories(column: Any, name: str) -> Cells:
    """Read a narwhals series as categories, without making an object for each row."""
    native = column.to_native()
    if hasattr(native, "factorize"):  # Narwhals would take five times as long over pandas' text.
        positions, distinct = native.factorize()
    else:
        # Arrow cannot search its string views.
        column = column.cast(nw.String) if column.dtype == nw.String else column
        distinct = [it for it in column.unique().to_list() if it is not None]
        positions = np.full(len(column), -1)
        if distinct:
            places = range(len(distinct))
            positions = column.replace_strict(distinct, places, default=-1, return_dtype=nw.Int64)
    cells = from_objects(np.fromiter(distinct, object), name, as_categories=True)
    return cells._replace(values=looked_up(cells.values, np.asarray(positions)))


def from_objects(objects: Array, name: str, as_categories: bool = False) -> Cells:
    """Read a NumPy array of objects, by their types or else `as_categories`."""
    is_present = ~np.fromiter(map(is_missing, objects), bool, len(objects))
    present = objects[is_present]
    values = np.full(len(objects), np.nan)
    types = set(map(type, present))

    def are_all(*bases: type) -> bool:
        return not as_categories and all(issubclass(it, bases) for it in types)

    if not types:
        return Cells(None, values)
    if any(issubclass(it, complex | np.complexfloating) for it in types):
        raise ValueError(f"{name} holds complex numbers; pass their two parts as columns.")
    if are_all(object) and all(hasattr(it, "start_time") for it in types):  # These are periods.
        return _from_times([it.start_time for it in present], is_present, name)
    if are_all(datetime.time):
        return _from_times(list(map(_since_midnight, present)), is_present, name)
    if are_all(datetime.date, np.datetime64) or are_all(datetime.timedelta, np.timedelta64):
        if len(types) > 1:
            present = [_as_python(it) if isinstance(it, np.generic) else it for it in present]
        return _from_times(list(present), is_present, name)
    if are_all(numbers.Real, Decimal, np.bool_) and not are_all(bool, np.bool_):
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


def _as_python(time: Any) -> Any:
    return time.astype(f"{time.dtype.kind}8[us]").item()


def _since_midnight(time: datetime.time) -> datetime.timedelta:
    local = datetime.datetime.combine(datetime.date.min, time, None) - datetime.datetime.min
    return local - (time.utcoffset() or datetime.timedelta())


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


def refuse_unparsed(column: Any, cells: Cells, name: str) -> None:
    """Refuse a frame's text that holds dates or numbers, as a CSV reader may leave them.

    As categories, near values would be as far apart as any. Whole numbers may be codes, so they
    are refused only beside a word, which then marks the gaps.
    """
    if cells.categories is None or len(cells.categories) < FEWEST_UNPARSED:
        return
    if isinstance(column, np.ndarray) or column.dtype not in (nw.String, nw.Object):
        return
    # The categories are sorted, so any words are at the ends.
    every = cells.categories
    texts = list(map(str, {*every[:: 1 + len(every) // TEXT_SAMPLE], *every[:3], *every[-3:]}))
    words = [it for it in texts if not re.search(r"\d", it)]
    others = [it for it in texts if it not in words]
    if len(words) > min(5, len(texts) // 10):
        return
    are_numbers = all(map(NUMBER.fullmatch, others)) and (
        words or any(re.search(r"[.,]", it) for it in others)
    )
    if are_numbers or all(map(DATE.fullmatch, others)):
        beside = f", beside {min(words)!r}" if words else ""
        raise ValueError(
            f"{name} is text that holds {'numbers' if are_numbers else 'dates'}, such as "
            f"{min(others)!r}{beside}. Parse it, as with parse_dates= or na_values= in read_csv. "
            "If its values are only to match or differ, make it a categorical column."
        )


def looked_up(table: Any, positions: Array) -> Array:
    """Return the table's entries at these positions, with NaN for a position of NaN or -1."""
    return np.append(table, np.nan).take(np.fmax(positions, -1).astype(np.int64, copy=False))
