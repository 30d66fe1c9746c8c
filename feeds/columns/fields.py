"""One field for columns that differ by chance, and a column in another field."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa

from feeds.columns.arrays import Arrays, arrays_of, innermost
from feeds.columns.base import Column, Dense
from feeds.columns.logical import common_logical, with_logical
from feeds.columns.nullable import Nullable, reshaped, with_nulls
from feeds.columns.ragged import Ragged
from feeds.columns.sparse import Sparse
from feeds.columns.text import Text
from feeds.core.schema import Field, dtype_of, is_float, nested_shape
from feeds.order.arrays import offsets_of


def common_field(a: Field, b: Field) -> Field | None:
    """The field that holds the rows of both, or None.

    Rows of varying length may differ on further axes, and times in their unit.
    """
    logical = common_logical([a.logical, b.logical])
    if a.dtype == "int64" and logical is None and None not in (a.logical, b.logical):
        return None
    if a == b:
        return a if a.logical == logical else replace(a, logical=logical)
    if not (a.is_ragged and b.is_ragged) or (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)):
        return None
    shape = [ours if ours == its else None for ours, its in zip(a.shape, b.shape, strict=True)]
    return replace(a, shape=nested_shape(shape), logical=logical)


def field_for_all(parts: Sequence[Column]) -> Field | None:
    """The common field of the parts. One that has no values has no say."""
    fields: list[Field | None] = [part.field for part in parts if has_values(part)]
    # Among parts without values, float64 is what stands in for no type.
    guesses = (part.field for part in parts)
    fields = fields or [max(guesses, key=lambda f: (len(f.shape), f.dtype != "float64"))]
    return reduce(lambda a, b: a and b and common_field(a, b), fields)


def has_values(column: Column) -> bool:
    """False where there are only nulls and empty lists."""
    cells = innermost(column)
    if isinstance(cells, Text):
        return bool(cells.values.null_count < len(cells))
    if isinstance(cells, Nullable):
        return not cells.nulls.all()
    if not isinstance(cells, Dense) or not len(cells):
        return len(cells) > 0
    values = cells.values
    if not values.size or not is_float(values.dtype) or not np.isnan(values.flat[0]):
        return True
    return not np.isnan(values).all()


def in_field(column: Column, field: Field, subject: str) -> Column | None:
    """The same values as `field`; None if they are of another type or do not fit its shape."""
    own = column.field
    if own != field:
        if column.shaped_by_batch or field.problem:
            return None
        if own.dtype != field.dtype or own.shape != field.shape:
            if not has_values(column) and (blank := _blank(column, field)) is not None:
                column = blank
            elif own.dtype != field.dtype or (shaped := _in_shape(column, field.shape)) is None:
                return None
            else:
                column = shaped
        if column.field.sparse != field.sparse:
            column = _sparse(column) if field.sparse else column.expand()
    return with_logical(column, field.logical, subject)


def nulls_of(field: Field, count: int) -> Column:
    if field.is_ragged or (field.is_text and field.shape):
        return _empty_lists(field, count, np.ones(count, bool))
    if field.is_text:
        kind = pa.large_string() if field.dtype == "string" else pa.large_binary()
        return Text(pa.nulls(count, kind))
    shape = (count, *(size or 0 for size in field.shape))
    return with_nulls(np.zeros(shape, dtype_of(field.dtype)), np.ones(shape, bool))


def _empty_lists(field: Field, count: int, nulls: np.ndarray | None) -> Column:
    shape = nested_shape(field.shape)
    if field.is_text:
        return Ragged.of_lengths(nulls_of(_item(field), 0), np.zeros(count, np.int64), nulls)
    items = nulls_of(Field(field.dtype, shape[shape.count(None) :]), 0)
    return arrays_of(items, np.tile([size or 0 for size in shape], (count, 1)), nulls)


def _item(field: Field) -> Field:
    return Field(field.dtype, field.shape[1:])


def _blank(column: Column, field: Field) -> Column | None:
    """The same nulls and empty lists in another type."""
    if not isinstance(column, Ragged):
        fits = not len(column) or column.field.shape in ((), field.shape)
        return nulls_of(field, len(column)) if fits else None
    if not field.is_ragged:
        return None
    if len(column.field.shape) == len(field.shape) and column.field.dtype == field.dtype:
        shaped = _in_shape(column, field.shape)
        if shaped is not None:
            return shaped
    if not column.lengths().any():
        return _empty_lists(field, len(column), column.nulls)
    items = _blank(column.flat(), _item(field))
    return None if items is None else Ragged.of_lengths(items, column.lengths(), column.nulls)


def _in_shape(column: Column, shape: tuple[int | None, ...]) -> Column | None:
    own, nested = column.field.shape, nested_shape(shape)
    if len(own) != len(shape):
        return None
    if not isinstance(column, Ragged):
        column = column.expand()
    shapes = _shapes(column)
    cells, levels = column, []
    while isinstance(cells, Ragged):
        levels.append(cells)
        cells = cells.flat()
    for axis, size in enumerate(shape):
        found = levels[axis].lengths() if axis < len(levels) else np.array(own[axis])
        if size is not None and (found != size).any():
            return None
    if column.field.is_text:
        return column
    depth = nested.count(None)
    items: Column
    if depth > len(levels):
        assert isinstance(cells, Dense | Nullable)
        counts = np.cumprod([len(cells), *cells.values.shape[1:]])
        items = reshaped(cells, (int(counts[depth - len(levels)]), *nested[depth:]))
        for axis in reversed(range(depth - len(levels))):
            items = Ragged.of_lengths(items, np.full(counts[axis], cells.values.shape[axis + 1]))
    else:
        count = len(levels[depth]) if depth < len(levels) else len(cells)
        items = reshaped(cells.expand(), (count, *nested[depth:]))
    for lists in reversed(levels[:depth]):
        items = Ragged.of_lengths(items, lists.lengths(), lists.nulls)
    if shapes is None or depth < 2:
        return items
    assert isinstance(items, Ragged)
    return Arrays.over(items, shapes)


def _shapes(column: Column) -> np.ndarray | None:
    """Each row's shape, if each row is one array."""
    if isinstance(column, Arrays):
        return column.shapes
    if None in column.field.shape[1:]:
        return None
    shapes = np.tile([size or 0 for size in column.field.shape], (len(column), 1))
    if column.field.is_ragged:
        shapes[:, 0] = column.lengths()
    return shapes


def _sparse(column: Column) -> Column:
    cells = column.expand()
    if not isinstance(cells, Dense) or not cells.field.shape:
        return cells
    flat = cells.values.reshape(len(cells), int(np.prod(cells.values.shape[1:])))
    rows, places = np.nonzero(flat)
    offsets = offsets_of(np.bincount(rows, minlength=len(flat)))
    return Sparse.of(offsets, places, Dense(flat[rows, places]), cells.values.shape[1:])
