"""Columns to the numpy arrays that users' functions see, and back."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.columns.arrow import rows_from_arrow, schema_from_arrow
from feeds.columns.base import Column, Dense
from feeds.columns.nullable import with_nulls
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.core.errors import DataError
from feeds.order.arrays import Array


def rows_to_numpy(rows: Rows) -> dict[str, Array]:
    """Arrays that the caller may write to. Text and ragged rows are object arrays."""
    rows.check()
    return {name: _to_numpy(column) for name, column in rows.columns.items()}


def rows_from_user(data: object, origin: str = "") -> Rows:
    """Rows from a dict of arrays or lists, an Arrow table or a DataFrame."""
    if type(data).__name__ == "DataFrame":
        data = _frame_columns(data)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return _checked_table(data, origin)
    if not isinstance(data, Mapping):
        raise DataError(
            f"expected a dict of columns, an Arrow table or a DataFrame, not {type(data).__name__}."
        )
    columns: dict[str, Column] = {}
    for name, values in data.items():
        if not isinstance(name, str):
            raise DataError(f"a column's name must be a string, not {name!r}.")
        try:
            columns |= _from_values(name, values, origin)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise DataError(
                f"column {name!r} must hold numbers, text, or lists of one of them: {error}."
            ) from None
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) != 1:
        raise DataError(f"expected columns with equally many rows, not {counts or 'no columns'}.")
    return Rows(columns, next(iter(counts.values())), (origin,) if origin else ())


def _to_numpy(column: Column) -> Array:
    if not column.field.is_ragged and not column.field.is_text:
        return column.array(copy=True)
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
    return {str(name): frame[name] for name in frame.columns}


def _checked_table(table: pa.Table, origin: str) -> Rows:
    for field in schema_from_arrow(table.schema, origin).values():
        if field.problem:
            raise DataError(field.problem)
    return rows_from_arrow(table, origin)


def _from_values(name: str, values: Any, origin: str) -> dict[str, Column]:
    if type(values).__name__ == "Tensor":
        values = values.detach().cpu().numpy()
    if isinstance(values, str | bytes) or np.isscalar(values) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"it is the single value {values!r}, not one value a row")
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufcmM":
        return {name: _from_numbers(values, origin)}
    if isinstance(values, np.ndarray) and values.ndim > 1:
        values = values.tolist()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        if isinstance(next(iter(values), None), np.ndarray) and (lists := _from_arrays(values)):
            return {name: lists}
        values = pa.array(values)
    return _checked_table(pa.table({name: values}), origin).columns


def _from_numbers(values: Array, origin: str) -> Column:
    nulls = np.ma.getmaskarray(values) if np.ma.isMaskedArray(values) else np.False_
    values = np.asarray(values, values.dtype.newbyteorder("="))
    if values.dtype.kind in "mM":
        nulls, values = nulls | np.isnat(values), values.view(np.int64)
    return with_nulls(values, np.asarray(nulls), origin)


def _from_arrays(arrays: Any) -> Ragged | None:
    """Rows that are each an array of numbers, of any rank. Arrow takes only one axis."""
    rows = list(arrays)
    if not all(isinstance(row, np.ndarray) and row.dtype.kind in "biufc" for row in rows):
        return None
    filled = [row for row in rows if len(row)] or rows[:1]  # an empty row's dtype is an accident
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if len({row.shape[1:] for row in filled}) == 1:
        return Ragged.of_lengths(Dense(np.concatenate(filled)), lengths)
    inner = _from_arrays([line for row in filled for line in row])
    return Ragged.of_lengths(inner, lengths) if inner is not None else None
