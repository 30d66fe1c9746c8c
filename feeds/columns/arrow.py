"""Arrow types and arrays to columns, and back."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa

from feeds.columns.arrays import Arrays, as_arrays
from feeds.columns.base import Column, Dense
from feeds.columns.decimals import Decimals, is_long_decimal
from feeds.columns.decimals import decimals_as_floats as decimals_as_floats
from feeds.columns.leaves import LISTS, SPARK_VECTOR, leaf_arrays, leaf_types, list_lengths
from feeds.columns.nullable import Nullable, with_nulls
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.columns.times import as_counts, as_times
from feeds.columns.vectors import Vectors
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, Schema, dtype_of, is_bfloat16
from feeds.order.arrays import Array, offsets_of

types = pa.types
Form = Literal["numbers", "typed", "stored"]

# Arrow has no bfloat16. float32 holds each value exactly, and is what other readers see.
ARROW_BFLOAT16 = pa.opaque(pa.float32(), "bfloat16", "feeds")
_ONE_ARRAY_A_ROW = {b"feeds.rows": b"arrays"}  # on a field, which a function passes on

_NUMBERS = {
    pa.from_numpy_dtype(dtype).id: dtype
    for dtype in map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
}


def schema_from_arrow(schema: pa.Schema, origin: str = "") -> Schema:
    """A field per leaf of `schema`. A type that no batch can hold gives one with a problem."""
    found: Schema = {}
    for leaf in (leaf for top in schema for leaf in leaf_types(top)):
        plain = plain_type(leaf.kind)
        if leaf.name in found:
            found[leaf.name] = Field("", problem=twice_problem(leaf.name, origin))
        elif plain is None:
            found[leaf.name] = Field("", problem=type_problem(leaf.name, leaf.kind, origin))
        else:
            found[leaf.name] = replace(field_of(plain), nesting=leaf.nesting)
    return found


def twice_problem(name: str, origin: str) -> str:
    return f"there are two columns {name!r}{f' in {origin}' if origin else ''}. Rename one."


def type_problem(name: str, kind: pa.DataType, origin: str) -> str:
    return (
        f"column {name!r}{f' in {origin}' if origin else ''} has type {kind}, which a batch cannot "
        "hold. Leave it out with select."
    )


def rows_from_arrow(table: pa.Table | pa.RecordBatch, origin: str = "") -> Rows:
    """The table's readable leaves, without a copy where the layout allows it."""
    columns: dict[str, Column] = {}
    nesting: dict[str, tuple[str, ...]] = {}
    for top, values in zip(table.schema, table.columns, strict=True):
        if top.type.id in _NUMBERS:
            columns[top.name] = column_from_arrow(one_array(values), origin)
            continue
        values = one_array(values)
        top = top.with_type(values.type)
        for leaf, cells in zip(leaf_types(top), leaf_arrays(top, values), strict=True):
            if plain_type(leaf.kind) is not None:
                columns[leaf.name] = column_from_arrow(cells, origin, leaf.name)
                nesting |= {leaf.name: leaf.nesting} if leaf.parents else {}
        if top.metadata == _ONE_ARRAY_A_ROW and top.name in columns:
            columns[top.name] = as_arrays(columns[top.name])
    return Rows(columns, table.num_rows, (origin,) if origin else (), nesting)


def rows_to_arrow(rows: Rows, form: Form = "numbers") -> pa.Table:
    """A flat table that `rows_from_arrow` turns into the same rows. Null cells stay null.

    As "numbers", times are int64, decimals float64 and bfloat16 is float32. "typed" keeps the types
    of times, long whole decimals and bfloat16. "stored" keeps all long decimals and null lists too.
    """
    for name, column in rows.columns.items():
        if column.shaped_by_batch:
            raise RecipeError(f"column {name!r} is padded to its batch. Give pad a length.")
        if column.field.dtype.startswith("complex"):
            raise DataError(f"column {name!r} is complex, which Arrow cannot hold. Leave it out.")
    arrays = [column_to_arrow(column, form) for column in rows.columns.values()]
    fields = (
        pa.field(name, values.type, metadata=_ONE_ARRAY_A_ROW if isinstance(c, Arrays) else None)
        for (name, c), values in zip(rows.columns.items(), arrays, strict=True)
    )
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def one_array(values: pa.ChunkedArray | pa.Array) -> pa.Array:
    if not isinstance(values, pa.ChunkedArray):
        return values
    if values.num_chunks == 1:
        return values.chunk(0)
    if types.is_dictionary(values.type) and values.num_chunks:  # joined codes may overflow
        return pa.concat_arrays([decoded(chunk) for chunk in values.chunks])
    if types.is_string(values.type) or types.is_binary(values.type):  # may pass 2 GB when joined
        values = values.cast(_text_type(values.type))
    return values.combine_chunks()


def decoded(values: pa.DictionaryArray) -> pa.Array:
    text = _text_type(values.type.value_type)
    return (values.dictionary.cast(text) if text else values.dictionary).take(values.indices)


def plain_type(kind: pa.DataType) -> pa.DataType | None:
    """The one type for all the ways to store a leaf's values; None if a batch cannot hold them."""
    if kind.id in _NUMBERS or kind in (ARROW_BFLOAT16, SPARK_VECTOR):
        return kind
    if isinstance(kind, pa.FixedShapeTensorType):
        plain = plain_type(kind.value_type)
        if plain is None or field_of(plain).is_text or field_of(plain).shape:
            return None
        for axis in reversed(_tensor_axes(kind)):
            plain = pa.list_(plain, kind.shape[axis])
        return plain
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, pa.OpaqueType) or types.is_map(kind) or types.is_interval(kind):
        return None
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, LISTS):
        if (inner := plain_type(kind.value_type)) is None:
            return None
        cell = field_of(inner)
        is_fixed = types.is_fixed_size_list(kind) and not cell.is_text and not cell.is_ragged
        return pa.list_(inner, kind.list_size) if is_fixed else pa.large_list(inner)
    scalars = (types.is_boolean, types.is_decimal, types.is_null, types.is_temporal)
    return kind if any(test(kind) for test in scalars) else _text_type(kind)


def field_of(plain: pa.DataType) -> Field:
    """The field for a result of `plain_type`."""
    if plain.id in _NUMBERS:
        return Field(_NUMBERS[plain.id].name)
    if isinstance(plain, LISTS):
        inner = field_of(plain.value_type)
        return replace(inner, shape=(getattr(plain, "list_size", None), *inner.shape))
    if _text_type(plain):
        return Field("string" if types.is_large_string(plain) else "bytes")
    if types.is_boolean(plain):
        return Field("bool")
    if isinstance(plain, pa.OpaqueType):
        return Field("bfloat16") if plain == ARROW_BFLOAT16 else Field("float64", (None,))
    if types.is_temporal(plain):
        return Field("int64", logical=plain)
    return Field("float64", logical=plain if is_long_decimal(plain) else None)


def column_from_arrow(values: pa.Array, origin: str = "", name: str = "") -> Column:
    """The column for a leaf that has a plain type. `origin` and `name` are for messages."""
    kind = values.type
    if (dtype := _NUMBERS.get(kind.id)) is not None and not values.null_count and len(values):
        start = values.offset * dtype.itemsize
        data = memoryview(values.buffers()[1]).toreadonly()
        return Dense(np.frombuffer(data, dtype, len(values), start))
    if isinstance(kind, pa.FixedShapeTensorType):
        axes = (0, *(axis + 1 for axis in _tensor_axes(kind)))
        return _fixed(values.storage, tuple(kind.shape), origin, name, axes)
    if isinstance(kind, pa.Bool8Type):
        return column_from_arrow(values.storage.cast(pa.bool_()), origin)
    if isinstance(kind, pa.BaseExtensionType):
        if kind == SPARK_VECTOR:
            return Vectors.of(values.storage, f"column {name!r}{f' in {origin}' if origin else ''}")
        storage = column_from_arrow(values.storage, origin, name)
        if kind == ARROW_BFLOAT16:
            return Dense(storage.array().astype(dtype_of("bfloat16")))
        return storage
    if types.is_dictionary(kind):
        return column_from_arrow(decoded(values), origin, name)
    if types.is_fixed_size_list(kind) and types.is_fixed_size_list(plain_type(kind)):
        return _fixed(values, (kind.list_size,), origin, name)
    if isinstance(kind, LISTS):
        items = column_from_arrow(values.flatten(), origin, name)
        if isinstance(values, pa.ListArray) and len(values) and not values.null_count:
            offsets = values.offsets.to_numpy()
            return Ragged(items, np.subtract(offsets, offsets[0], dtype=np.int64))
        nulls = values.is_null().to_numpy(zero_copy_only=False) if values.null_count else None
        return Ragged.of_lengths(items, list_lengths(values), nulls)
    if text := _text_type(kind):
        return Text(values.cast(text))
    return Decimals.of(values, name) if is_long_decimal(kind) else _numbers(values, origin)


def column_to_arrow(column: Column, form: Form = "numbers") -> pa.Array:
    """As in `rows_to_arrow`."""
    plain, stored = form == "numbers", form == "stored"
    if isinstance(column, Decimals) and (stored or not (plain or column.kind.scale)):
        return _shaped(column.exact(), column.floats.shape)
    if not isinstance(column, Ragged):
        column = column.expand()
    if isinstance(column, Text):
        return column.values
    if isinstance(column, Ragged):
        items = column_to_arrow(column.flat(), form)
        mask = pa.array(column.nulls) if stored and column.nulls is not None else None
        return pa.LargeListArray.from_arrays(offsets_of(column.lengths()), items, mask=mask)
    assert isinstance(column, Dense | Nullable)
    values = np.ascontiguousarray(column.values).reshape(-1)
    if is_bfloat16(values.dtype):
        cells = pa.array(values.astype(np.float32))
        return _shaped(cells if plain else ARROW_BFLOAT16.wrap_array(cells), column.values.shape)
    cells = pa.array(values, mask=column.nulls.ravel() if isinstance(column, Nullable) else None)
    if column.time is not None and not plain:
        cells = as_times(cells, column.time)
    return _shaped(cells, column.values.shape)


def _shaped(cells: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    for axis in range(len(shape) - 1, 0, -1):
        kind = pa.list_(cells.type, shape[axis])
        cells = pa.Array.from_buffers(kind, math.prod(shape[:axis]), [None], children=[cells])
    return cells


def _text_type(kind: pa.DataType) -> pa.DataType | None:
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return pa.large_binary()
    return pa.large_binary() if types.is_fixed_size_binary(kind) else None


def _tensor_axes(kind: pa.FixedShapeTensorType) -> list[int]:
    """The stored axis behind each axis of the tensor."""
    return list(kind.permutation or range(len(kind.shape)))


def _numbers(values: pa.Array, origin: str) -> Column:
    kind, time = values.type, None
    if types.is_decimal(kind):
        values = decimals_as_floats(values)
    elif types.is_null(kind):
        values = values.cast(pa.float64())
    elif types.is_temporal(kind):
        values, time = as_counts(values), kind
    if not values.null_count or types.is_floating(values.type):
        return Dense(values.to_numpy(zero_copy_only=False), time)
    filled = values.fill_null(False if types.is_boolean(kind) else 0)
    nulls = values.is_null().to_numpy(zero_copy_only=False)
    return Nullable(filled.to_numpy(zero_copy_only=False), nulls, origin, time)


def _fixed(
    lists: pa.Array, shape: tuple[int, ...], origin: str, name: str, axes: tuple[int, ...] = ()
) -> Column:
    """Lists of one size as an array. Every cell of a null list is null."""
    cells = column_from_arrow(lists.flatten(), origin, name)
    present = lists.is_valid().to_numpy(zero_copy_only=False) if lists.null_count else None

    def as_rows(values: Array, missing: object = 0) -> Array:
        rows = values.reshape(len(lists) - lists.null_count, *shape, *values.shape[1:])
        if present is not None:
            rows, found = np.full((len(lists), *rows.shape[1:]), missing, rows.dtype), rows
            rows[present] = found
        return rows.transpose(axes) if axes else rows

    if isinstance(cells, Decimals):
        digits = as_rows(cells.digits, bytes(cells.digits.itemsize))
        return replace(cells, floats=as_rows(cells.floats, np.nan), digits=digits)
    assert isinstance(cells, Dense | Nullable)
    if isinstance(cells, Dense) and present is None:
        return Dense(as_rows(cells.values), cells.time)
    nulls = cells.nulls if isinstance(cells, Nullable) else np.zeros(cells.values.shape, bool)
    return with_nulls(as_rows(cells.values), as_rows(nulls, True), origin, cells.time)
