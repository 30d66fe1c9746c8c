"""Columns as the buffers of a TileDB write. `feeds.formats.tiledb.flattened` has the format."""

import numpy as np

from feeds.columns.arrays import innermost
from feeds.columns.base import Column, Dense
from feeds.columns.decimals import Decimals
from feeds.columns.nullable import Nullable
from feeds.columns.ragged import Ragged
from feeds.columns.text import Text, text_buffers
from feeds.core.errors import DataError
from feeds.formats.tiledb.buffers import Buffers, CellType
from feeds.formats.tiledb.flattened import Flattened
from feeds.order.arrays import Array, offsets_of


def encode(column: Column, feature: Flattened, name: str) -> list[Buffers]:
    """The buffers of each of the feature's attributes."""
    if not feature.has_digits:
        return _values(column, feature, name)
    cells = innermost(column)
    assert isinstance(cells, Decimals)
    floats = _values(column.map_cells(lambda _: Dense(cells.floats)), feature, name)
    starts = np.arange(len(column) + 1) if floats[0].offsets is None else floats[0].offsets
    digits = np.ascontiguousarray(cells.digits).reshape(-1).view(np.uint8)
    return [*floats, Buffers(digits, starts * cells.digits.itemsize, None)]


def _values(column: Column, feature: Flattened, name: str) -> list[Buffers]:
    own = feature.stored[0]
    if feature.cell.sparse:
        column.check(name)
        (rows, *axes), values = column.coordinates()
        offsets = np.searchsorted(rows, np.arange(len(column) + 1))
        places = np.ravel_multi_index(axes, feature.inner_shape).astype(feature.stored[1].item)
        return [_numbers(values, offsets, own), Buffers(places, offsets, None)]
    column = column.expand()
    if feature.is_single:
        if isinstance(column, Nullable):
            return [Buffers(_flat(column.values, own), None, (~column.nulls).view(np.uint8))]
        return [Buffers(_flat(column.array(), own), None, None)]
    column.check(name)
    offsets, lengths = np.arange(len(column) + 1), []  # offsets: each row's items at this level
    while isinstance(column, Ragged):
        lengths.append(Buffers(column.lengths(), offsets, None))
        offsets, column = offsets_of(column.lengths())[offsets], column.flat()
    if not isinstance(column, Text):
        return [_numbers(column.array(), offsets, own), *lengths[1:]]
    if lengths and column.values.null_count:
        raise DataError(
            f"column {name!r} has nulls inside its lists, which TileDB cannot hold. Add "
            f'.fill_null({{"{name}": ""}}).'
        )
    data, ends = text_buffers(column.values)
    lengths.append(Buffers(np.diff(ends), offsets, None))
    valid = column.values.is_valid().to_numpy(zero_copy_only=False).view(np.uint8)
    return [Buffers(data, ends[offsets], None if feature.cell.shape else valid), *lengths[1:]]


def _numbers(items: Array, offsets: Array, stored: CellType) -> Buffers:
    values = _flat(items, stored)
    return Buffers(values, offsets * (len(values) // max(len(items), 1)), None)


def _flat(values: Array, stored: CellType) -> Array:
    flat = np.ascontiguousarray(values).reshape(-1)
    return flat.view(stored.item) if flat.dtype.kind == "c" else np.asarray(flat, stored.item)
