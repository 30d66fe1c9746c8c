"""The cells of an array, as the flat buffers that TileDB reads and writes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import tiledb

from feeds.columns.memory import empty
from feeds.core.errors import DataError
from feeds.formats.tiledb import native
from feeds.formats.tiledb.coverage import Bounds, box_shape
from feeds.formats.tiledb.native import CellOrder, RawBuffers
from feeds.order.arrays import Array

SCAN_CELLS = 1 << 21  # coordinates in memory at once, where a pass has to count them
LARGER_BUFFERS = (256 << 20, 2 << 30)  # address space; only what is filled takes memory


@dataclass(frozen=True)
class CellType:
    """How an attribute or a dimension is stored."""

    name: str
    dtype: str  # a numpy name, "string" or "bytes"; empty for a type that cannot be read
    values: int | None  # in a cell; None if that varies
    nullable: bool = False
    time: str = ""  # such as "datetime64[s]", where int64 values count times

    @classmethod
    def of(cls, item: Any) -> "CellType":
        """From a `tiledb.Attr` or a `tiledb.Dim`."""
        return cls.counting(*native.cell_type(item), getattr(item, "isnullable", False))

    @classmethod
    def counting(
        cls, name: str, dtype: str, values: int | None, nullable: bool = False
    ) -> "CellType":
        """With times as counts of their unit."""
        time = dtype if dtype.startswith(("datetime64", "timedelta64")) else ""
        return cls(name, "int64" if time else dtype, values, nullable, time)

    @property
    def is_text(self) -> bool:
        return self.dtype in ("string", "bytes")

    @property
    def item(self) -> np.dtype:
        return np.dtype(np.uint8 if self.is_text else self.dtype)


class Buffers(NamedTuple):
    values: Array  # flat; text is uint8
    offsets: Array | None  # int64 (cells + 1,) into the values, where their number varies
    valid: Array | None  # uint8 (cells,)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


def read_dense(array: Any, box: Bounds, wanted: Sequence[CellType]) -> dict[str, Buffers]:
    """The cells of a box, in row-major order."""
    fixed = [stored for stored in wanted if stored.values]
    found = _read_sized(array, box, fixed) if fixed else {}
    if varying := [stored for stored in wanted if not stored.values]:
        found |= _read_unsized(array, box, varying, "ROW_MAJOR")
    return found


def read_sparse(array: Any, box: Bounds, wanted: Sequence[CellType]) -> dict[str, Buffers]:
    """The cells within ranges of the first dimensions, in storage order."""
    return _read_unsized(array, box, wanted, "UNORDERED")


def write_dense(array: Any, box: Bounds, cells: Iterable[tuple[CellType, Buffers]]) -> None:
    """One fragment."""
    raw = {}
    for stored, (values, offsets, valid) in cells:
        starts = None if offsets is None else (offsets[:-1] * values.itemsize).astype(np.uint64)
        if stored.nullable and valid is None:
            valid = np.ones(math.prod(box_shape(box)), np.uint8)
        raw[stored.name] = RawBuffers(np.ascontiguousarray(values), starts, valid)
    native.write(array, native.subarray(array, enumerate(box)), "ROW_MAJOR", raw)


def _read_sized(array: Any, box: Bounds, wanted: Sequence[CellType]) -> dict[str, Buffers]:
    """TileDB decodes straight into the arrays that the rows keep."""
    count = math.prod(box_shape(box))
    raw = {
        stored.name: RawBuffers(
            empty((count * (stored.values or 0),), stored.item),
            valid=np.empty(count, np.uint8) if stored.nullable else None,
        )
        for stored in wanted
    }
    if native.read_into(array, native.subarray(array, enumerate(box)), "ROW_MAJOR", raw):
        return {name: Buffers(one.data, None, one.valid) for name, one in raw.items()}
    return _read_unsized(array, box, wanted, "ROW_MAJOR")  # a tight memory budget


def _read_unsized(
    array: Any, box: Bounds, wanted: Sequence[CellType], order: CellOrder
) -> dict[str, Buffers]:
    raw = _read_growing(array, box, [stored.name for stored in wanted], order)
    found = {}
    for stored in wanted:
        data, starts, valid = raw[stored.name]
        offsets = None
        if starts is not None and not stored.values:
            offsets = np.append(starts.view(np.int64), data.nbytes) // stored.item.itemsize
        found[stored.name] = Buffers(
            data.view(stored.item), offsets, valid if stored.nullable else None
        )
    return found


def _read_growing(
    array: Any, box: Bounds, names: list[str], order: CellOrder
) -> dict[str, RawBuffers]:
    """TileDB-Py may not grow a buffer for a cell over half its size, so this tries larger ones."""
    for room in (None, *LARGER_BUFFERS):
        context = _with_buffers(array.ctx, room) if room else array.ctx
        where = native.subarray(array, enumerate(box))
        try:
            return native.read_growing(array, where, order, names, context)
        except tiledb.TileDBError as error:
            if "max_incomplete_retries" not in str(error):
                raise
    raise DataError(
        f"Cannot read {names} of {array.uri} from {box[0][0]!r} to {box[0][1]!r}: a cell is over "
        "2 GiB, or sm.mem.total_budget in config= is too small."
    )


@lru_cache(maxsize=16)
def _with_buffers(context: Any, nbytes: int) -> Any:
    retries = 100 if nbytes == LARGER_BUFFERS[-1] else 6
    larger = {"py.init_buffer_bytes": str(nbytes), "py.max_incomplete_retries": str(retries)}
    return tiledb.Ctx(tiledb.Config(context.config().dict() | larger))
