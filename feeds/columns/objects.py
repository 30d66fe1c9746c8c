"""Columns to the arrays that users' functions see, and back."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.columns.arrays import Arrays, innermost
from feeds.columns.arrow import rows_from_arrow, schema_from_arrow
from feeds.columns.base import Column, Dense
from feeds.columns.conforming import conform
from feeds.columns.fields import has_values, in_field
from feeds.columns.inference import column_of
from feeds.columns.logical import with_logical
from feeds.columns.matrices import to_matrix
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.core.errors import DataError
from feeds.core.schema import Field, Schema
from feeds.core.warning import warn
from feeds.order.arrays import Array, offsets_of


def rows_to_numpy(rows: Rows, sparse: bool = False) -> dict[str, Any]:
    """Arrays that the caller may write to. Text and ragged rows are object arrays.

    With `sparse`, a sparse column is one of scipy's arrays.
    """
    rows.check()
    return {
        name: to_matrix(column) if sparse and column.field.sparse else _to_numpy(column)
        for name, column in rows.columns.items()
    }


def rows_from_user(
    data: object, origin: str = "", *, like: Schema | None = None, declared: Schema | None = None
) -> Rows:
    """Rows from a dict of arrays or lists, an Arrow table or a DataFrame.

    Lists that hold no values take their type from `like`. The `declared` columns are conformed,
    and there Python's numbers take any dtype that holds them.
    """
    declared = declared or {}
    like = (like or {}) | declared
    if type(data).__name__ == "DataFrame":
        data = _frame_columns(data)
    if isinstance(data, pa.Table | pa.RecordBatch):
        parts = [_checked_table(data, origin)]
    elif isinstance(data, Mapping):
        parts = [_named(n, v, origin, like.get(n), declared.get(n)) for n, v in data.items()]
    else:
        raise DataError(
            f"expected a dict of columns, an Arrow table or a DataFrame, not {type(data).__name__}."
        )
    columns = {name: column for part in parts for name, column in part.columns.items()}
    if len({len(part) for part in parts}) != 1:
        counts = {name: len(column) for name, column in columns.items()}
        raise DataError(f"expected columns with equally many rows, not {counts or 'no columns'}.")
    if len(columns) < len(names := [name for part in parts for name in part.columns]):
        raise DataError(f"there are two columns {max(names, key=names.count)!r}. Rename one.")
    nesting = {name: like[name].nesting for name in columns if name in like and like[name].nesting}
    nesting |= {name: levels for part in parts for name, levels in part.nesting.items()}
    rows = Rows(columns, len(parts[0]), (origin,) if origin else (), nesting)
    return conform(rows, declared) if declared else rows


def with_times_of(given: Rows, made: Rows) -> Rows:
    """A function sees times as int64. They stay times where it only passed them on, or picked
    among them under the same name. Any other result may count something else.
    """
    times = {n: c for n, c in given.columns.items() if c.field.time is not None}
    columns = dict(made.columns)
    for name, column in made.columns.items() if times else ():
        if column.field.dtype != "int64" or column.field.time is not None:
            continue
        if (counts := _counts(column)) is None:
            continue
        for other in [name] if name in times else times:
            if (known := _counts(times[other])) is None or not len(known):
                continue
            is_picked = other == name and np.isin(counts[:1], known).all()
            if np.array_equal(counts, known) or (is_picked and np.isin(counts, known).all()):
                columns[name] = with_logical(column, times[other].field.time, name)
                break
    return made.with_columns(columns)


def _counts(column: Column) -> Array | None:
    cells = innermost(column.expand()) if not column.field.sparse else None
    return cells.values.ravel() if isinstance(cells, Dense) else None


def _to_numpy(column: Column) -> Array:
    if not column.field.is_ragged and not column.field.is_text:
        return column.array(copy=True)
    if isinstance(column, Arrays):
        cells, bounds = column.cells().array(copy=True), offsets_of(column.shapes.prod(axis=1))
        places = zip(pairwise(bounds.tolist()), column.shapes.tolist(), strict=True)
        arrays = (cells[start:stop].reshape(shape) for (start, stop), shape in places)
        return np.fromiter(arrays, object, len(column))
    plain = column.expand()
    if isinstance(plain, Text):
        strings: Array = plain.values.to_numpy(zero_copy_only=False)
        return strings
    assert isinstance(plain, Ragged)
    items = _to_numpy(plain.items)
    lists = (items[start:stop] for start, stop in pairwise(plain.offsets.tolist()))
    return np.fromiter(lists, object, len(plain))


def _frame_columns(frame: Any) -> object:
    if hasattr(frame, "to_arrow"):  # Polars
        return frame.to_arrow()
    if frame.columns.has_duplicates:
        raise DataError(f"there are two columns {frame.columns[frame.columns.duplicated()][0]!r}.")
    columns = {str(name): frame[name] for name in frame.columns}
    for level, name in enumerate(frame.index.names):
        if name is None:
            continue
        values = frame.index.get_level_values(level).to_series()
        if str(name) not in columns:
            columns[str(name)] = values
        elif not values.array.equals(columns[str(name)].array):
            warn(f"The index {name!r} is left out, as a column has its name. Rename one of them.")
    return columns


def _checked_table(table: pa.Table, origin: str) -> Rows:
    for field in schema_from_arrow(table.schema, origin).values():
        if field.problem:
            raise DataError(field.problem)
    return rows_from_arrow(table, origin)


def _named(
    name: object, values: Any, origin: str, like: Field | None, declared: Field | None
) -> Rows:
    if not isinstance(name, str):
        raise DataError(f"a column's name must be a string, not {name!r}.")
    try:
        found = column_of(values, name, origin, declared)
        if isinstance(found, Column):
            rows = Rows({name: found}, len(found))
        else:
            rows = _checked_table(pa.table({name: found}), origin)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise DataError(
            f"column {name!r} must hold numbers, text, or lists of one of them: {error}."
        ) from None
    column = rows.columns.get(name)
    if like is None or column is None or not _is_guess(values, column, like):
        return rows
    guess = in_field(column, replace(like, sparse=False), name)
    return rows if guess is None else rows.with_columns({name: guess})


def _is_guess(values: Any, column: Column, like: Field) -> bool:
    """Whether the column is float64 only for want of values. NaN stands for null text alone."""
    field = column.field
    if (
        field.dtype != "float64"
        or like == field
        or str(getattr(values, "dtype", "object")) != "object"
    ):
        return False
    return not has_values(column) and (like.is_text or field.is_ragged or like.is_ragged)
