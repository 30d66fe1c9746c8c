"""Rows as JSON and flat buffers, from which they come back in the same narrow form, uncopied.

A column is recorded as its class's name and its fields. Only the classes in KINDS are ever made.
"""

import base64
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.columns.arrays import Arrays
from feeds.columns.base import Column, Dense
from feeds.columns.decimals import Decimals
from feeds.columns.derived import AsType, Derived
from feeds.columns.framed import Framed, FramedMask, Frames
from feeds.columns.jagged import JaggedLengths, JaggedValues
from feeds.columns.nullable import Nullable
from feeds.columns.padded import Frame, Mask, Padded
from feeds.columns.pieces import Pieces
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.sparse import Sparse
from feeds.columns.text import Text
from feeds.columns.vectors import Vectors
from feeds.columns.windows import Windows
from feeds.core.schema import Field, dtype_of, is_bfloat16

KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Dense, Nullable, Decimals, Text, Ragged, Arrays, Sparse, Vectors),
        *(Derived, AsType, Field, Windows, Pieces, JaggedValues, JaggedLengths),
        *(Padded, Mask, Frame, Framed, FramedMask, Frames),
    )
}
Add = Callable[[memoryview], int]  # stores a buffer, and returns its number


class Unrecordable(Exception):
    pass


def recordable(rows: Rows) -> Rows:
    """Compact, and with the lazy kinds that are not in KINDS expanded where they can be."""
    return rows.compact().each(_recordable)


def recorded(rows: Rows, add: Add) -> dict[str, Any]:
    columns = {name: _record(one, add) for name, one in rows.columns.items()}
    nesting = dict(rows.nesting)
    return {"columns": columns, "count": len(rows), "origins": rows.origins, "nesting": nesting}


def restored(record: dict[str, Any], buffers: Sequence[pa.Buffer]) -> Rows:
    columns = {name: _restore(one, buffers) for name, one in record["columns"].items()}
    nesting = {name: tuple(levels) for name, levels in record["nesting"].items()}
    return Rows(columns, record["count"], tuple(record["origins"]), nesting)


def _recordable(column: Column) -> Column:
    try:
        _record(column, lambda data: 0)
    except Unrecordable:
        return column if column.shaped_by_batch else column.expand()
    return column


def _record(value: Any, add: Add) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        dtype = "bfloat16" if is_bfloat16(value.dtype) else value.dtype.str
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return {"array" if np.ndim(value) else "scalar": [add(data), dtype, value.shape]}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple):
        return [_record(item, add) for item in value]
    if isinstance(value, pa.DataType):
        return {"type": base64.b64encode(pa.schema({"": value}).serialize()).decode()}
    if isinstance(value, pa.Array):  # of text
        numbers = [None if one is None else add(memoryview(one)) for one in value.buffers()]
        return {"text": [str(value.type), len(value), value.offset, numbers]}
    if KINDS.get(kind := type(value).__name__) is not type(value):
        raise Unrecordable(
            "a column is padded to its batch, and then changed. Call cache before pad"
        )
    names = (field.name for field in dataclasses.fields(KINDS[kind]))
    return {kind: {name: _record(getattr(value, name), add) for name in names}}


def _restore(record: Any, buffers: Sequence[pa.Buffer]) -> Any:
    if isinstance(record, list):
        return tuple(_restore(item, buffers) for item in record)
    if not isinstance(record, dict):
        return record
    ((kind, parts),) = record.items()
    if kind in ("array", "scalar"):
        number, dtype, shape = parts
        values = np.frombuffer(buffers[number], np.uint8).view(dtype_of(dtype)).reshape(shape)
        return values if kind == "array" else values[()]
    if kind == "type":
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(parts))).types[0]
    if kind == "text":
        alias, count, offset, numbers = parts
        own = [None if number is None else buffers[number] for number in numbers]
        return pa.Array.from_buffers(pa.type_for_alias(alias), count, own, offset=offset)
    fields = {name: _restore(part, buffers) for name, part in parts.items()}
    try:
        return KINDS[kind](**fields)
    except (KeyError, TypeError):
        raise Unrecordable(f"this release has no such {kind}") from None
