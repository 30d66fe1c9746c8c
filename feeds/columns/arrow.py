"""Arrow types and arrays to columns, and back."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.base import Array, Column, Dense
from feeds.columns.nullable import Nullable, with_nulls
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.errors import DataError, RecipeError
from feeds.schema import Field, Schema

types = pa.types


def schema_from_arrow(schema: pa.Schema, origin: str = "") -> Schema:
    """One field per leaf of `schema`. A type that no batch can hold gives a field with a problem."""
    found: Schema = {}
    where = f" in {origin}" if origin else ""
    for top in schema:
        for name, kind in _leaf_types(top.name, top.type):
            field = _field(kind)
            if name in found:
                field = Field("", problem=f"there are two columns {name!r}{where}. Rename one.")
            found[name] = field or Field(
                "",
                problem=f"column {name!r}{where} has type {kind}, which a batch cannot hold. "
                "Leave it out with select.",
            )
    return found


def rows_from_arrow(table: pa.Table | pa.RecordBatch, origin: str = "") -> Rows:
    """The table's rows, without a copy where the layout allows it. Unreadable leaves are left out."""
    columns: dict[str, Column] = {}
    for top, values in zip(table.schema.names, table.columns, strict=True):
        if isinstance(values, pa.ChunkedArray):
            values = _one_array(values)
        for name, leaf in _leaves(top, values):
            if _field(leaf.type):
                columns[name] = _column(leaf, origin)
    return Rows(columns, table.num_rows, (origin,) if origin else ())


def rows_to_arrow(rows: Rows) -> pa.Table:
    """A table that `rows_from_arrow` turns into the same rows. Nulls stay nulls."""
    for name, column in rows.columns.items():
        if column.shaped_by_batch:
            raise RecipeError(f"column {name!r} is padded to its batch. Give pad a length.")
        if column.field.dtype.startswith("complex"):
            raise DataError(f"column {name!r} is complex, which Arrow cannot hold. Leave it out.")
    return pa.table({name: _arrow(column.expand()) for name, column in rows.columns.items()})


def _one_array(values: pa.ChunkedArray) -> pa.Array:
    if values.num_chunks == 1:
        return values.chunk(0)
    if types.is_string(values.type) or types.is_binary(values.type):  # may pass 2 GB when joined
        values = values.cast(_text_type(values.type))
    return values.combine_chunks()


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType)


def _holds_struct(kind: pa.DataType) -> bool:
    if types.is_map(kind):
        return False
    if _is_list(kind) or types.is_fixed_size_list(kind):
        return _holds_struct(kind.value_type)
    return bool(types.is_struct(kind))


def _leaf_types(name: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    if not _holds_struct(kind):
        yield name, kind
    elif types.is_struct(kind):
        for child in kind:
            yield from _leaf_types(f"{name}.{child.name}", child.type)
    else:
        for leaf, inner in _leaf_types(name, kind.value_type):
            yield leaf, pa.large_list(inner)


def _leaves(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if not _holds_struct(values.type):
        yield name, values
    elif types.is_struct(values.type):
        for child, inner in zip(values.type, values.flatten(), strict=True):
            yield from _leaves(f"{name}.{child.name}", inner)
    else:
        offsets = np.concatenate([[0], np.cumsum(_lengths(values))])
        for leaf, inner in _leaves(name, values.flatten()):
            yield leaf, pa.LargeListArray.from_arrays(offsets, inner)


def _text_type(kind: pa.DataType) -> pa.DataType | None:
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return pa.large_binary()
    return pa.large_binary() if types.is_fixed_size_binary(kind) else None


def _tensor_shape(kind: pa.DataType) -> tuple[int, ...] | None:
    """The shape of Arrow's or Ray's fixed-shape tensor type."""
    shape = getattr(kind, "shape", None) if isinstance(kind, pa.BaseExtensionType) else None
    return None if shape is None or None in shape else tuple(shape)


def _field(kind: pa.DataType) -> Field | None:
    if (shape := _tensor_shape(kind)) is not None:
        cell = _field(kind.storage_type.value_type)
        order = getattr(kind, "permutation", None) or range(len(shape))
        return (
            Field(cell.dtype, tuple(shape[i] for i in order)) if cell and not cell.is_text else None
        )
    if isinstance(kind, pa.Bool8Type):
        return Field("bool")
    if isinstance(kind, pa.BaseExtensionType):
        return _field(kind.storage_type)
    if types.is_dictionary(kind):
        return _field(kind.value_type)
    if types.is_map(kind):
        return None
    if _is_list(kind) or types.is_fixed_size_list(kind):
        inner = _field(kind.value_type)
        if inner is None:
            return None
        fixed = types.is_fixed_size_list(kind) and not inner.is_text and not inner.is_ragged
        return replace(inner, shape=(kind.list_size if fixed else None, *inner.shape))
    if text := _text_type(kind):
        return Field("string" if text == pa.large_string() else "bytes")
    if types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind):
        return Field(np.dtype(kind.to_pandas_dtype()).name)
    if types.is_decimal(kind) or types.is_null(kind):
        return Field("float64")
    return Field("int64") if types.is_temporal(kind) and not types.is_interval(kind) else None


def _lengths(lists: pa.Array) -> Array:
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths


def _column(values: pa.Array, origin: str) -> Column:
    kind = values.type
    if (shape := _tensor_shape(kind)) is not None:
        order = getattr(kind, "permutation", None) or range(len(shape))
        return _fixed(values.storage, shape, origin, axes=(0, *(axis + 1 for axis in order)))
    if isinstance(kind, pa.Bool8Type):
        return _column(values.storage.cast(pa.bool_()), origin)
    if isinstance(kind, pa.BaseExtensionType):
        return _column(values.storage, origin)
    if types.is_dictionary(kind):
        text = _text_type(kind.value_type)
        entries = values.dictionary.cast(text) if text else values.dictionary
        return _column(entries.take(values.indices), origin)
    if types.is_fixed_size_list(kind) and (field := _field(kind)) and not field.is_ragged:
        return _fixed(values, (kind.list_size,), origin)
    if _is_list(kind) or types.is_fixed_size_list(kind):
        return Ragged.of_lengths(_column(values.flatten(), origin), _lengths(values))
    if text := _text_type(kind):
        return Text(values.cast(text))
    return _numbers(values, origin)


def _numbers(values: pa.Array, origin: str) -> Column:
    kind = values.type
    if types.is_decimal(kind):
        # Through text, because Arrow's direct cast does not give the nearest float.
        values = values.cast(pa.string()).cast(pa.float64())
    elif types.is_null(kind):
        values = values.cast(pa.float64())
    elif types.is_temporal(kind):
        values = values.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
    if not values.null_count or types.is_floating(values.type):
        return Dense(values.to_numpy(zero_copy_only=False))
    filled = values.fill_null(False if types.is_boolean(kind) else 0)
    nulls = values.is_null().to_numpy(zero_copy_only=False)
    return Nullable(filled.to_numpy(zero_copy_only=False), nulls, origin)


def _fixed(
    lists: pa.Array, shape: tuple[int, ...], origin: str, axes: tuple[int, ...] | None = None
) -> Column:
    """Lists of one size as an array. Every cell of a null list is null."""
    cells = _column(lists.flatten(), origin)
    assert isinstance(cells, Dense | Nullable)
    full = (len(lists) - lists.null_count, *shape, *cells.values.shape[1:])
    values = cells.values.reshape(full)
    if isinstance(cells, Dense) and not lists.null_count:
        return Dense(values.transpose(axes) if axes else values)
    present = lists.is_valid().to_numpy(zero_copy_only=False)
    spread = np.zeros((len(lists), *full[1:]), values.dtype)
    nulls = np.ones(spread.shape, bool)
    spread[present] = values
    nulls[present] = cells.nulls.reshape(full) if isinstance(cells, Nullable) else False
    if axes:
        spread, nulls = spread.transpose(axes), nulls.transpose(axes)
    return with_nulls(spread, nulls, origin)


def _arrow(column: Column) -> pa.Array:
    if isinstance(column, Text):
        return column.values
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(column.offsets, _arrow(column.items))
    assert isinstance(column, Dense | Nullable)
    shape = column.values.shape
    nulls = column.nulls.reshape(-1) if isinstance(column, Nullable) else None
    cells = pa.array(np.ascontiguousarray(column.values).reshape(-1), mask=nulls)
    for axis in range(len(shape) - 1, 0, -1):
        kind = pa.list_(cells.type, shape[axis])
        cells = pa.Array.from_buffers(kind, math.prod(shape[:axis]), [None], children=[cells])
    return cells
