"""The format of the arrays that `write_tiledb` makes.

Version 1 is a dense array with one dimension. A number or a text is a cell of its attribute. Any
other column is a cell of varying length, which holds the row's values flat, in row-major order:

- Lists of lists, and of texts, have a further attribute for each inner level, with its lengths.
- A sparse column holds only its stored values, and a further attribute has their flat places.

Version 2 adds bfloat16, and `logical` for times and long decimals. A decimal is its nearest
float64, and a further attribute has its digits, as Arrow stores them. An array that needs neither
is written as version 1.

The metadata has `feeds.layout`, as JSON, from the start, and `feeds.rows` once all rows are there.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column, Dense
from feeds.columns.decimals import Decimals
from feeds.columns.logical import with_logical
from feeds.columns.ragged import Ragged
from feeds.columns.sparse import Sparse, place_dtype
from feeds.core.errors import DataError
from feeds.core.schema import TEXT_TYPES, Field, Schema
from feeds.core.versions import readable_version
from feeds.formats.tiledb.attributes import Feature, free_name, numbers_column, text_column
from feeds.formats.tiledb.buffers import Buffers, CellType
from feeds.order.arrays import Array, offsets_of

VERSION = 2
LAYOUT_KEY = "feeds.layout"
ROWS_KEY = "feeds.rows"
DIMENSION = "row"
STORED_AS = {
    "float16": "float32",
    "bfloat16": "float32",
    "complex64": "float32",
    "complex128": "float64",
}
_NUMBERS = ("bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_DECIMALS = {"decimal64": pa.decimal64, "decimal128": pa.decimal128, "decimal256": pa.decimal256}
_DTYPES = (*_NUMBERS, "float32", "float64", *STORED_AS, *TEXT_TYPES)


@dataclass(frozen=True)
class Flattened:
    """One column of a written array."""

    cell: Field
    attributes: tuple[str, ...]  # of the values; of the places, or each level's lengths; of digits

    @staticmethod
    def parts(field: Field) -> list[str]:
        """What the names of a column's further attributes end with."""
        levels = field.shape.count(None) + field.is_text
        lengths = [f"lengths{level}" for level in range(1, levels)]
        return ["places"] if field.sparse else lengths + ["digits"] * _is_decimal(field)

    @property
    def has_digits(self) -> bool:
        return _is_decimal(self.cell)

    @property
    def inner_shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.cell.shape if size is not None)

    @property
    def is_single(self) -> bool:
        return not (self.cell.shape or self.cell.is_text or "complex" in self.cell.dtype)

    @property
    def stored(self) -> tuple[CellType, ...]:
        field, (values, *others) = self.cell, self.attributes
        is_nullable = not field.shape and (field.is_text or field.dtype in _NUMBERS)
        dtype = STORED_AS.get(field.dtype, field.dtype)
        index = place_dtype(self.inner_shape) if field.sparse else "int64"
        own = CellType(values, dtype, 1 if self.is_single else None, is_nullable)
        dtypes = [index] * (len(others) - self.has_digits) + ["uint8"] * self.has_digits
        return (own, *(CellType(n, dtype, None) for n, dtype in zip(others, dtypes, strict=True)))

    def decode(self, array: Any, cells: Mapping[str, Buffers]) -> Column:
        parts = [cells[name] for name in self.attributes]
        try:
            if self.has_digits:
                change = partial(
                    _with_digits, parts.pop().values, self.cell.logical, self.attributes[0]
                )
                return self._decode(array.uri, parts).map_cells(change)
            return with_logical(self._decode(array.uri, parts), self.cell.time, array.uri)
        except ValueError:
            raise DataError(
                f"attribute {self.attributes[0]!r} in {array.uri} has a cell that is no "
                f"{self.cell}, as its metadata says. Write the array again."
            ) from None

    def _decode(self, uri: str, parts: list[Buffers]) -> Column:
        field, (values, offsets, valid) = self.cell, parts[0]
        nulls = None if field.shape or valid is None or valid.all() else valid == 0
        if offsets is None:
            return numbers_column(values.astype(field.dtype, copy=False), nulls, uri)
        if "complex" in field.dtype:
            values, offsets = values.view(field.dtype), offsets // 2
        elif not field.is_text:
            values = values.astype(field.dtype, copy=False)
        if field.sparse:
            places = parts[1].values
            is_inside = not len(places) or 0 <= places.min() <= places.max() < self._size
            _require(is_inside and np.array_equal(parts[1].offsets, offsets))  # type: ignore[arg-type]
            return Sparse.of(offsets, places, Dense(values), self.inner_shape)
        if not field.is_ragged and not field.is_text:
            _require((np.diff(offsets) == self._size).all())
            return Dense(values.reshape(len(offsets) - 1, *self.inner_shape))
        size = 1 if field.is_text else self._size
        _require(not (offsets % size).any())
        levels = _levels(parts[1:], offsets // size)
        column: Column
        if field.is_text:
            subject = f"attribute {self.attributes[0]!r} in {uri}"
            column = text_column(values, levels.pop(), nulls, field.dtype, subject)
        else:
            column = Dense(values.reshape(-1, *self.inner_shape))
        for level in reversed(levels):
            column = Ragged(column, level)
        return column

    @property
    def _size(self) -> int:
        return math.prod(self.inner_shape)


@dataclass(frozen=True)
class WrittenColumns:
    dimension: str
    columns: dict[str, Flattened]

    @classmethod
    def of(cls, schema: Schema) -> "WrittenColumns":
        taken = set(schema)

        def claim(name: str) -> str:
            taken.add(name := free_name(name, taken))
            return name

        columns = {}
        for name, field in schema.items():
            # TileDB keeps names that start with two underscores for itself.
            own = name if name and not name.startswith("__") else claim(f"column{name}")
            others = (claim(f"{own}.{part}") for part in Flattened.parts(field))
            columns[name] = Flattened(field, (own, *others))
        return cls(claim(DIMENSION), columns)

    def to_json(self) -> str:
        columns = {
            name: {
                "dtype": one.cell.dtype,
                "shape": one.cell.shape,
                "sparse": one.cell.sparse,
                "attributes": one.attributes,
            }
            | ({} if one.cell.logical is None else {"logical": _described(one.cell.logical)})
            for name, one in self.columns.items()
        }
        is_plain = not any("logical" in c or c["dtype"] == "bfloat16" for c in columns.values())
        return json.dumps({"version": 1 if is_plain else VERSION, "columns": columns})


def stored_features(
    uri: str, metadata: Mapping[str, object], plain: Mapping[str, Feature]
) -> dict[str, Feature]:
    """The columns of a written array, with any attributes that were added to it since."""
    try:
        layout = json.loads(str(metadata[LAYOUT_KEY]))
        readable_version(layout["version"], VERSION, uri, DataError)
        columns = {name: _parsed(entry) for name, entry in layout["columns"].items()}
        present = {stored for feature in plain.values() for stored in feature.stored}
        kept = {n: c for n, c in columns.items() if c.attributes[0] in plain}
        _require(all(stored in present for one in kept.values() for stored in one.stored))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DataError(
            f"The metadata {LAYOUT_KEY!r} of {uri} is damaged, or does not fit its attributes. "
            "Write the array again."
        ) from None
    if ROWS_KEY not in metadata:
        raise unfinished(uri)
    used = {name for one in columns.values() for name in one.attributes} | kept.keys()
    return {**kept, **{name: one for name, one in plain.items() if name not in used}}


def unfinished(uri: str) -> DataError:
    return DataError(
        f"{uri} is incomplete: write_tiledb was interrupted, or is still running, or not all of "
        "the array was copied. Wait for it, or write it again with overwrite=True."
    )


def _parsed(entry: Mapping[str, Any]) -> Flattened:
    logical = _arrow_type(entry["logical"]) if "logical" in entry else None
    field = Field(entry["dtype"], tuple(entry["shape"]), bool(entry["sparse"]), logical=logical)
    _require(logical is None or field.dtype == ("float64" if _is_decimal(field) else "int64"))
    fixed = field.shape[field.shape.count(None) :]
    _require(field.dtype in _DTYPES and all(type(size) is int and size >= 0 for size in fixed))
    _require(len(entry["attributes"]) == 1 + len(Flattened.parts(field)))
    return Flattened(field, tuple(map(str, entry["attributes"])))


def _is_decimal(field: Field) -> bool:
    return field.logical is not None and bool(pa.types.is_decimal(field.logical))


def _described(kind: pa.DataType) -> dict[str, object]:
    if pa.types.is_decimal(kind):
        return {
            "type": f"decimal{kind.bit_width}",
            "precision": kind.precision,
            "scale": kind.scale,
        }
    if pa.types.is_timestamp(kind):
        return {"type": "timestamp", "unit": kind.unit, "zone": kind.tz}
    return {"type": str(kind)}


def _arrow_type(entry: Mapping[str, Any]) -> pa.DataType:
    if decimal := _DECIMALS.get(entry["type"]):
        return decimal(entry["precision"], entry["scale"])
    if entry["type"] == "timestamp":
        return pa.timestamp(entry["unit"], entry["zone"])
    kind = pa.type_for_alias(entry["type"])
    _require(pa.types.is_temporal(kind))
    return kind


def _with_digits(digits: Array, kind: pa.DataType, name: str, cells: Column) -> Column:
    floats = cells.array()
    return Decimals(floats, digits.view(f"V{kind.byte_width}").reshape(floats.shape), kind, name)


def _levels(lengths: list[Buffers], offsets: Array) -> list[Array]:
    """The offsets of each level of lists, from the rows inwards. `offsets` are the rows' items."""
    if not lengths:
        return [offsets]
    starts = [part.offsets for part in lengths if part.offsets is not None]
    levels = [starts[0], *(offsets_of(part.values) for part in lengths)]
    _require(all(not len(part.values) or part.values.min() >= 0 for part in lengths))
    for level, own, inner in zip(levels[1:], starts, [*starts[1:], offsets], strict=True):
        _require(np.array_equal(level[own], inner))
    return levels


def _require(condition: object) -> None:
    if not condition:
        raise ValueError
