"""TileDB's attributes as columns."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column, Dense
from feeds.columns.logical import with_logical
from feeds.columns.nullable import Nullable, reshaped, with_nulls
from feeds.columns.ragged import Ragged
from feeds.columns.text import Text
from feeds.columns.times import time_of
from feeds.core.errors import DataError
from feeds.core.schema import Field, fixed_bytes
from feeds.core.tally import Tally
from feeds.formats.tiledb import native
from feeds.formats.tiledb.buffers import Buffers, CellType, read_dense
from feeds.formats.tiledb.coverage import Bounds, box_shape
from feeds.formats.tiledb.cutting import rounded
from feeds.formats.tiledb.fills import warn_of_fill_values
from feeds.order.arrays import Array, offsets_of

UNNAMED = "data"


class Feature(Protocol):
    """What one column is made of. It is small and picklable."""

    @property
    def stored(self) -> tuple[CellType, ...]: ...

    @property
    def cell(self) -> Field: ...

    def decode(self, array: Any, cells: Mapping[str, Buffers]) -> Column:
        """A row for each cell that was read."""


@dataclass(frozen=True)
class Attribute:
    """An attribute or a dimension, read as it is stored."""

    own: CellType
    cell: Field
    enumeration: str | None = None
    lost_unit: str = ""  # the type of times that Arrow has none for, which come as plain counts

    @classmethod
    def of(cls, array: Any, item: Any) -> "Attribute":
        own = kind = CellType.of(item)
        if label := getattr(item, "enum_label", None):
            kind = CellType.counting(label, *native.entry_type(array.enum(label)))
        if not kind.dtype or (label and not kind.is_text and kind.values != 1):
            problem = (
                f"attribute {own.name!r} in {array.uri} has a type that a batch cannot hold. Leave "
                "it out with select."
            )
            return cls(own, Field("", problem=problem))
        is_single = kind.is_text or kind.values == 1
        time = time_of(np.dtype(kind.time)) if kind.time else None
        cell = Field(kind.dtype, () if is_single else (kind.values,), logical=time)
        return cls(own, cell, label, kind.time if time is None else "")

    @property
    def stored(self) -> tuple[CellType, ...]:
        return (self.own,)

    def decode(self, array: Any, cells: Mapping[str, Buffers]) -> Column:
        return with_logical(self._plain(array, cells), self.cell.logical, self.own.name)

    def _plain(self, array: Any, cells: Mapping[str, Buffers]) -> Column:
        values, offsets, valid = cells[self.own.name]
        nulls = None if valid is None or valid.all() else valid == 0
        subject = f"attribute {self.own.name!r} in {array.uri}"
        if self.enumeration:
            return _looked_up(array, self, values, nulls, subject)
        if self.own.is_text:
            if offsets is None:
                values, offsets = _without_padding(values.reshape(-1, self.own.values or 1))
            return text_column(values, offsets, nulls, self.own.dtype, subject)
        if offsets is not None:
            if nulls is not None:  # a null list is empty
                lengths = np.diff(offsets)
                values, offsets = values[np.repeat(~nulls, lengths)], offsets_of(lengths * ~nulls)
            return Ragged(Dense(values), offsets, nulls=nulls)
        return numbers_column(values.reshape(-1, *self.cell.shape), nulls, array.uri)


def attributes_of(array: Any) -> dict[str, Feature]:
    """An open array's attributes, by their names as columns."""
    schema = array.schema
    items = [schema.attr(index) for index in range(schema.nattr)]
    taken = {item.name for item in items} | {dimension.name for dimension in schema.domain}
    unnamed = free_name(UNNAMED, taken)
    return {item.name or unnamed: Attribute.of(array, item) for item in items}


def lost_units(uri: str, features: Mapping[str, Feature]) -> dict[str, str]:
    """A warning for each column of times in a unit that a feed cannot keep."""
    return {
        name: f"{name!r} in {uri} is {one.lost_unit}, and comes as int64 counts with no unit, so "
        "neither a mix nor a writer knows them for times. Store days, or s, ms, us or ns."
        for name, one in features.items()
        if isinstance(one, Attribute) and one.lost_unit
    }


def free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


def row_field(cell: Field, shape: tuple[int, ...]) -> Field:
    """The field of rows that hold `shape` cells. Several texts or lists are nested lists."""
    if cell.problem or not shape:
        return cell
    is_nested = cell.is_text or cell.is_ragged
    return cell.reshaped((*((None,) * len(shape) if is_nested else shape), *cell.shape))


def read_rows(
    array: Any, box: Bounds, features: Mapping[str, Feature], is_consolidated: bool, tally: Tally
) -> dict[str, Column]:
    """A box of a dense array, with a row for each coordinate of the first dimension."""
    wanted = [stored for feature in features.values() for stored in feature.stored]
    cells = read_dense(array, box, wanted)
    tally.bytes_read += sum(one.nbytes for one in cells.values())
    shape = box_shape(box)
    if is_consolidated:
        warn_of_fill_values(array, wanted, cells, shape[0], tally)
    return {name: _grouped(one.decode(array, cells), shape) for name, one in features.items()}


def cell_widths(
    features: Mapping[str, Feature], sample: Callable[[list[CellType]], list[dict[str, Buffers]]]
) -> dict[str, int]:
    """About the bytes of a cell. `sample` reads a few cells of the attributes where that varies."""
    stored = [one for f in features.values() if not f.cell.problem for one in f.stored]
    widths = {one.name: one.item.itemsize * one.values for one in stored if one.values}
    varying = [one for one in stored if not one.values]
    samples = sample(varying) if varying else []
    for one in varying:
        cells = [found[one.name] for found in samples]
        count = sum(len(c.offsets) - 1 for c in cells if c.offsets is not None)
        widths[one.name] = rounded(sum(c.nbytes for c in cells) / max(count, 1))
    known = {name: fixed_bytes(f.cell) for name, f in features.items() if not f.cell.sparse}
    return {
        name: known.get(name) or sum(widths.get(one.name, 0) for one in feature.stored)
        for name, feature in features.items()
    }


def numbers_column(values: Array, nulls: Array | None, origin: str) -> Column:
    """Numbers with a null mark for each row."""
    if nulls is None:
        return Dense(values)
    spread = np.broadcast_to(nulls.reshape(-1, *(1,) * (values.ndim - 1)), values.shape)
    return with_nulls(values, np.ascontiguousarray(spread), origin)


def text_column(data: Array, offsets: Array, nulls: Array | None, dtype: str, subject: str) -> Text:
    bits = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    buffers = [bits, pa.py_buffer(offsets), pa.py_buffer(data)]
    values = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    try:
        return Text(values.cast(pa.large_string()) if dtype == "string" else values)
    except pa.ArrowInvalid:
        raise DataError(
            f"{subject} is declared as text, but holds bytes that are not UTF-8. Leave it out with "
            "select, or store it as bytes."
        ) from None


def _grouped(cells: Column, shape: tuple[int, ...]) -> Column:
    if len(shape) == 1:
        return cells
    if isinstance(cells, Dense | Nullable):
        return reshaped(cells, (*shape, *cells.values.shape[1:]))
    for axis in range(len(shape) - 1, 0, -1):
        cells = Ragged(cells, np.arange(math.prod(shape[:axis]) + 1) * shape[axis])
    return cells


def _without_padding(cells: Array) -> tuple[Array, Array]:
    """Text of one width without its trailing zero bytes, as numpy reads it."""
    kept = np.logical_or.accumulate(cells[:, ::-1] != 0, axis=1)[:, ::-1]
    return cells[kept], offsets_of(kept.sum(axis=1))


def _looked_up(
    array: Any, attribute: Attribute, codes: Array, nulls: Array | None, subject: str
) -> Column:
    enumeration = array.enum(attribute.enumeration)
    cell = attribute.cell
    entries = native.text_entries(enumeration) if cell.is_text else enumeration.values()
    used = codes if nulls is None else codes[~nulls]
    if len(wrong := used[(used < 0) | (used >= len(entries))]):
        raise DataError(
            f"{subject} holds the code {wrong[0]}, but its enumeration has {len(entries)} values. "
            "Extend the enumeration, or leave the column out with select."
        )
    if cell.is_text:
        texts = pa.array(
            entries, pa.large_string() if cell.dtype == "string" else pa.large_binary()
        )
        return Text(texts.take(pa.array(codes, mask=nulls)))
    table = np.append(entries.view(cell.dtype), np.zeros(1, cell.dtype))  # a last entry for nulls
    codes = codes if nulls is None else np.where(nulls, -1, codes.astype(np.int64))
    return numbers_column(table[codes], nulls, array.uri)
