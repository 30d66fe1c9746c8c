"""Queries that give TileDB's buffers as they are.

TileDB-Py's indexers each lose something: null masks, negative coordinates or the choice of
attributes. They also make a Python object of every cell of varying length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import tiledb
import tiledb.libtiledb as lt
from tiledb.datatypes import DataType

from feeds.columns.memory import empty
from feeds.core.errors import DataError
from feeds.formats.tiledb.pinned import Box
from feeds.order.arrays import Array

SCAN_CELLS = 1 << 21  # coordinates in memory at once, where a pass has to count them
LARGER_BUFFERS = (256 << 20, 2 << 30)  # address space; only what is filled takes memory

_TEXT = {"STRING_UTF8": "string", "STRING_ASCII": "string"}
_BYTES = ("CHAR", "BLOB", "GEOM_WKB", "GEOM_WKT")


@dataclass(frozen=True)
class Stored:
    """How an attribute or a dimension is stored."""

    name: str
    dtype: str  # a numpy name, "string" or "bytes"; empty for a type that cannot be read
    values: int | None  # in a cell; None if that varies
    nullable: bool = False

    @classmethod
    def of(cls, item: Any) -> "Stored":
        """From a `tiledb.Attr` or a `tiledb.Dim`."""
        values = None if item.isvar else int(item._ncell)
        is_nullable = getattr(item, "isnullable", False)
        return cls(item._name, dtype_name(item._tiledb_dtype), values, is_nullable)

    @property
    def is_text(self) -> bool:
        return self.dtype in ("string", "bytes")

    @property
    def item(self) -> np.dtype:
        return np.dtype(np.uint8 if self.is_text else self.dtype)


class Cells(NamedTuple):
    values: Array  # flat; text is uint8
    offsets: Array | None  # int64 (cells + 1,) into the values, where their number varies
    valid: Array | None  # uint8 (cells,)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


def dtype_name(kind: Any) -> str:
    """What a TileDB type is in a batch. Times are int64."""
    if kind.name in _TEXT or kind.name in _BYTES:
        return _TEXT.get(kind.name, "bytes")
    try:
        dtype = DataType.from_tiledb(kind).np_dtype
    except KeyError:
        return ""
    return "int64" if dtype.kind in "mM" else str(dtype.name)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(last - first + 1 for first, last in box)


def read_dense(array: Any, box: Box, wanted: Sequence[Stored]) -> dict[str, Cells]:
    """The cells of a box, in row-major order."""
    fixed = [stored for stored in wanted if stored.values]
    found = _read_sized(array, box, fixed) if fixed else {}
    if varying := [stored for stored in wanted if not stored.values]:
        found |= _read_unsized(array, box, varying, lt.LayoutType.ROW_MAJOR)
    return found


def read_sparse(array: Any, box: Box, wanted: Sequence[Stored]) -> dict[str, Cells]:
    """The cells within ranges of the first dimensions, in storage order."""
    return _read_unsized(array, box, wanted, lt.LayoutType.UNORDERED)


def _subarray(array: Any, box: Box) -> Any:
    subarray = tiledb.Subarray(array, array.ctx)
    for axis, bounds in enumerate(box):
        subarray.add_dim_range(axis, bounds)
    return subarray


def _read_sized(array: Any, box: Box, wanted: Sequence[Stored]) -> dict[str, Cells]:
    """TileDB decodes straight into the arrays that the rows keep."""
    count = math.prod(box_shape(box))
    query = lt.Query(array.ctx, array.array)
    query.layout = lt.LayoutType.ROW_MAJOR
    query.set_subarray(_subarray(array, box))
    found = {}
    for stored in wanted:
        values = empty((count * (stored.values or 0),), stored.item)
        valid = np.empty(count, np.uint8) if stored.nullable else None
        query.set_data_buffer(stored.name, values, len(values))
        if valid is not None:
            query.set_validity_buffer(stored.name, valid, count)
        found[stored.name] = Cells(values, None, valid)
    query._submit()
    if query.is_complete():
        return found
    return _read_unsized(array, box, wanted, lt.LayoutType.ROW_MAJOR)  # a tight memory budget


def _results(array: Any, box: Box, names: list[str], order: Any) -> Any:
    """TileDB-Py may not grow a buffer for a cell over half its size, so this tries larger ones."""
    domain = array.schema.domain
    dimensions = tuple(name for name in names if domain.has_dim(name))
    attributes = tuple(name for name in names if name not in dimensions)
    for room in (None, *LARGER_BUFFERS):
        context = _with_buffers(array.ctx, room) if room else array.ctx
        query = tiledb.main.PyQuery(context, array, attributes, dimensions, order, False)
        query.set_subarray(_subarray(array, box))
        try:
            query.submit()
        except tiledb.TileDBError as error:
            if "max_incomplete_retries" not in str(error):
                raise
        else:
            return query.results()
    raise DataError(
        f"Cannot read {names} of {array.uri} from {box[0][0]!r} to {box[0][1]!r}: a cell is over "
        "2 GiB, or sm.mem.total_budget in config= is too small."
    )


@lru_cache(maxsize=16)
def _with_buffers(context: Any, nbytes: int) -> Any:
    retries = 100 if nbytes == LARGER_BUFFERS[-1] else 6
    larger = {"py.init_buffer_bytes": str(nbytes), "py.max_incomplete_retries": str(retries)}
    return tiledb.Ctx(tiledb.Config(context.config().dict() | larger))


def _read_unsized(array: Any, box: Box, wanted: Sequence[Stored], order: Any) -> dict[str, Cells]:
    results = _results(array, box, [stored.name for stored in wanted], order)
    found = {}
    for stored in wanted:
        data, starts, valid = results[stored.name]
        offsets = None
        if not stored.values:
            offsets = np.append(starts.view(np.int64), data.nbytes) // stored.item.itemsize
        found[stored.name] = Cells(
            data.view(stored.item), offsets, valid if stored.nullable else None
        )
    return found
