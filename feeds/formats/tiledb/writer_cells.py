"""Columns as the buffers of a TileDB write. `feeds.formats.tiledb.layout` has the format."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tiledb
import tiledb.libtiledb as lt

from feeds.columns.base import Column
from feeds.columns.nullable import Nullable
from feeds.columns.ragged import Ragged
from feeds.columns.text import Text, text_buffers
from feeds.core.errors import DataError
from feeds.formats.tiledb.cells import Cells, Stored
from feeds.formats.tiledb.layout import Flattened
from feeds.order.arrays import Array, offsets_of


def encode(column: Column, feature: Flattened, name: str) -> list[Cells]:
    """The buffers of each of the feature's attributes."""
    own = feature.stored[0]
    if feature.cell.sparse:
        column.check(name)
        (rows, *axes), values = column.coordinates()
        offsets = np.searchsorted(rows, np.arange(len(column) + 1))
        places = np.ravel_multi_index(axes, feature.inner_shape).astype(feature.stored[1].item)
        return [_numbers(values, offsets, own), Cells(places, offsets, None)]
    column = column.expand()
    if feature.is_single:
        if isinstance(column, Nullable):
            return [Cells(_flat(column.values, own), None, (~column.nulls).view(np.uint8))]
        return [Cells(_flat(column.array(), own), None, None)]
    column.check(name)
    offsets, lengths = np.arange(len(column) + 1), []  # offsets: each row's items at this level
    while isinstance(column, Ragged):
        lengths.append(Cells(column.lengths(), offsets, None))
        offsets, column = offsets_of(column.lengths())[offsets], column.flat()
    if not isinstance(column, Text):
        return [_numbers(column.array(), offsets, own), *lengths[1:]]
    if lengths and column.values.null_count:
        raise DataError(
            f"column {name!r} has nulls inside its lists, which TileDB cannot hold. Add "
            f'.fill_null({{"{name}": ""}}).'
        )
    data, ends = text_buffers(column.values)
    lengths.append(Cells(np.diff(ends), offsets, None))
    valid = column.values.is_valid().to_numpy(zero_copy_only=False).view(np.uint8)
    return [Cells(data, ends[offsets], None if feature.cell.shape else valid), *lengths[1:]]


def write_cells(array: Any, first: int, count: int, cells: Sequence[tuple[Stored, Cells]]) -> None:
    """One fragment of a 1-D dense array."""
    subarray = tiledb.Subarray(array, array.ctx)
    subarray.add_dim_range(0, (first, first + count - 1))
    query = lt.Query(array.ctx, array.array)
    query.layout = lt.LayoutType.ROW_MAJOR
    query.set_subarray(subarray)
    held = []  # the query has only pointers
    for stored, (values, offsets, valid) in cells:
        held.append(np.ascontiguousarray(values) if len(values) else np.zeros(1, values.dtype))
        query.set_data_buffer(stored.name, held[-1], len(values))
        if offsets is not None:
            held.append((offsets[:-1] * values.itemsize).astype(np.uint64))
            query.set_offsets_buffer(stored.name, held[-1], count)
        if stored.nullable:
            held.append(np.ones(count, np.uint8) if valid is None else np.ascontiguousarray(valid))
            query.set_validity_buffer(stored.name, held[-1], count)
    query._submit()
    query.finalize()


def _numbers(items: Array, offsets: Array, stored: Stored) -> Cells:
    values = _flat(items, stored)
    return Cells(values, offsets * (len(values) // max(len(items), 1)), None)


def _flat(values: Array, stored: Stored) -> Array:
    flat = np.ascontiguousarray(values).reshape(-1)
    return flat.view(stored.item) if flat.dtype.kind == "c" else np.asarray(flat, stored.item)
