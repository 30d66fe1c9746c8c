"""One flat row as several shaped columns."""

import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.nullable import Nullable, with_nulls
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Schema, column_names, field_named, require_unused
from feeds.stages.base import RowStage, Spec

Shape = tuple[int, ...]
MAX_AXES = 32


class Unflatten(RowStage):
    """Replaces a flat row by `{name: shape}`, in that order. The new columns are views of it.

    Given only names, it takes the shapes from `shape_1`, `shape_2`, ... of `metadata`.
    """

    def __init__(
        self,
        column: str,
        shapes: Mapping[str, Sequence[int] | int] | Sequence[str],
        *,
        metadata: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(column, str):
            raise RecipeError(f"unflatten takes a column's name first, not {column!r}.")
        names = column_names(shapes, "unflatten")
        given = shapes.values() if isinstance(shapes, Mapping) else _stored(names, metadata or {})
        self._column = column
        self._shapes = {name: _shape(name, one) for name, one in zip(names, given, strict=True)}
        self._size = sum(map(math.prod, self._shapes.values()))

    def spec(self, schema: Schema) -> Spec:
        field = field_named(schema, self._column, "unflatten")
        if field.is_text or None in field.shape[1:]:
            raise RecipeError(f"unflatten needs rows of numbers, but {self._column!r} is {field}.")
        if not field.is_ragged and (size := math.prod(n or 0 for n in field.shape)) != self._size:
            raise RecipeError(self._mismatch(size, ""))
        rest = {name: other for name, other in schema.items() if name != self._column}
        require_unused(rest, self._shapes, "unflatten")
        writes = {name: field.reshaped(shape) for name, shape in self._shapes.items()}
        return Spec(reads=[self._column], writes=writes, drops=[self._column])

    def apply(self, rows: Rows) -> Rows:
        if self._column not in rows.columns:
            return rows
        flat = self._flat(rows)
        columns = {name: c for name, c in rows.columns.items() if name != self._column}
        start = 0
        for name, shape in self._shapes.items():
            cells = slice(start, start := start + math.prod(shape))
            values = flat.values.reshape(len(rows), self._size)[:, cells].reshape(len(rows), *shape)
            if isinstance(flat, Nullable):
                nulls = flat.nulls.reshape(len(rows), self._size)[:, cells].reshape(values.shape)
                columns[name] = with_nulls(values, nulls, flat.origin, flat.time)
            else:
                columns[name] = Dense(values, flat.time)
        return rows.with_columns(columns)

    def _flat(self, rows: Rows) -> Dense | Nullable:
        column: Column = rows[self._column].expand()
        if isinstance(column, Ragged):  # as a Parquet list is, even if all rows are as long
            sizes = column.lengths() * math.prod(n or 0 for n in column.field.shape[1:])
            if len(wrong := sizes[sizes != self._size]):
                raise DataError(self._mismatch(int(wrong[0]), rows.where))
            column = column.items
        if isinstance(column, Nullable):
            return column
        return Dense(column.array().reshape(len(rows), self._size), column.field.time)

    def _mismatch(self, size: int, where: str) -> str:
        return (
            f"unflatten: a row of {self._column!r}{where} has {size} cells, but the shapes "
            f"{self._shapes} add up to {self._size}. Give a shape for every part of the row."
        )

    def __str__(self) -> str:
        return f"unflatten({self._column!r}, {self._shapes})"


def _stored(names: Sequence[str], metadata: Mapping[str, object]) -> list[object]:
    """The shapes in the metadata: a key for each, or all in one JSON object."""
    found: Mapping[str, object] = metadata
    if "shape_1" not in found:
        objects = filter(None, map(_json_object, metadata.values()))
        found = next((one for one in objects if "shape_1" in one), {})
    count = next(n for n in range(len(found) + 1) if f"shape_{n + 1}" not in found)
    if count != len(names):
        raise RecipeError(
            f"unflatten got {len(names)} names, but the metadata has {count} shapes (shape_1, "
            "shape_2, ...). Give a name for each, or give {name: shape}."
        )
    return [found[f"shape_{n + 1}"] for n in range(count)]


def _json_object(value: object) -> dict[str, Any] | None:
    try:
        parsed = json.loads(value) if isinstance(value, str | bytes) else None
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _shape(name: str, given: Any) -> Shape:
    sizes = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(sizes, bytes):
        sizes = sizes.decode(errors="replace")
    if isinstance(sizes, str):  # "[3, 224]", or Python's "(3, 224)"
        words = sizes.strip(" \t\r\n\ufeff()[]").replace(",", " ").split()
        sizes = [int(word) if re.fullmatch(r"[0-9]{1,18}", word) else word for word in words]
    sizes = list(sizes) if isinstance(sizes, Iterable) else [sizes]  # TileDB gives (512,) as 512
    if len(sizes) > MAX_AXES or not all(map(_is_size, sizes)):
        raise RecipeError(
            f"unflatten: the shape of {name!r} must be up to {MAX_AXES} whole numbers of at least "
            f"1, not {given!r:.200}."
        )
    return tuple(map(int, sizes))


def _is_size(size: Any) -> bool:
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    return bool(is_number and 1 <= size < 2**62 and size == int(size))
