"""Every call into TileDB-Py that is not part of its documented interface.

Its indexers each lose something: null masks, negative coordinates or the choice of attributes. They
also make a Python object of every cell of varying length. Check this file when TileDB-Py changes.
"""

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import tiledb
import tiledb.libtiledb as lt
from tiledb.datatypes import DataType

from feeds.order.arrays import Array

CellOrder = Literal["ROW_MAJOR", "GLOBAL_ORDER", "UNORDERED"]

_TEXT = {"STRING_UTF8": "string", "STRING_ASCII": "string"}
_BYTES = ("CHAR", "BLOB", "GEOM_WKB", "GEOM_WKT")
_NO_DATA = np.zeros(1, np.uint64)  # TileDB refuses a null pointer


class RawBuffers(NamedTuple):
    """What a query reads into, or writes from."""

    data: Array
    starts: Array | None = None  # uint64 (cells,), in bytes, where the cells vary in length
    valid: Array | None = None  # uint8 (cells,)


def cell_type(item: Any) -> tuple[str, str, int | None]:
    """The stored name, the dtype and the values in a cell of a `tiledb.Attr` or a `tiledb.Dim`."""
    return item._name, _dtype_name(item._tiledb_dtype), None if item.isvar else int(item._ncell)


def entry_type(enumeration: Any) -> tuple[str, int | None]:
    """The dtype of an enumeration, and the values in an entry."""
    values = enumeration.cell_val_num
    return _dtype_name(enumeration.type), None if values == lt.TILEDB_VAR_NUM() else values


def text_entries(enumeration: Any) -> Any:
    return enumeration.str_values()


def tile_extent(dimension: Any) -> Any:
    """As a plain number, also for times; None if the dimension has none."""
    return dimension._tile


def default_fill(array: Any, name: str) -> bytes | None:
    """The cell that TileDB gives where none was written, unless the schema chooses another."""
    attribute = array.schema.attr(name)
    plain = lt.Attribute(array.ctx, name, attribute._tiledb_dtype)
    plain._ncell = attribute._ncell
    fill: bytes = plain._fill.tobytes()
    return fill if fill == attribute._fill.tobytes() else None


def footers(uri: str, schema: Any, tiles: bool, context: Any) -> tuple[list[Any], list[str]]:
    """Each fragment's (URI, timestamps, bounds, cells, tiles' bounds, schema's name), and the URIs
    of those that await a vacuum.
    """
    # Given the real schema, it fails on times before 1970.
    dimensions = [
        SimpleNamespace(isvar=d.isvar, dtype=np.dtype("int64") if d.dtype.kind in "mM" else d.dtype)
        for d in schema.domain
    ]
    domain = SimpleNamespace(ndim=schema.ndim, dim=dimensions.__getitem__)
    info = tiledb.main.PyFragmentInfo(uri, SimpleNamespace(domain=domain), tiles, context)
    uris = info.get_uri()
    found = zip(
        uris,
        info.get_timestamp_range(),
        info.get_nonempty_domain(),
        info.get_cell_num(),
        info.get_mbrs() if tiles else [()] * len(uris),
        info.get_array_schema_name(),
        strict=True,
    )
    return list(found), list(info.get_to_vacuum())


def subarray(array: Any, ranges: Iterable[tuple[int, tuple[Any, Any]]]) -> Any:
    """From pairs of an axis, and a first and last coordinate on it."""
    where = tiledb.Subarray(array, array.ctx)
    for axis, bounds in ranges:
        where.add_dim_range(axis, bounds)
    return where


def read_into(array: Any, where: Any, order: CellOrder, buffers: Mapping[str, RawBuffers]) -> bool:
    """Whether all the cells fitted."""
    query = _query(array, where, order, buffers)
    query._submit()
    return bool(query.is_complete())


def read_growing(
    array: Any, where: Any, order: CellOrder, names: Sequence[str], context: Any
) -> dict[str, RawBuffers]:
    """Reads into bytes that TileDB-Py allots, as the `py.` settings of the context say."""
    dimensions = tuple(name for name in names if array.schema.domain.has_dim(name))
    attributes = tuple(name for name in names if name not in dimensions)
    layout = getattr(lt.LayoutType, order)
    query = tiledb.main.PyQuery(context, array, attributes, dimensions, layout, False)
    query.set_subarray(where)
    query.submit()
    results = query.results()
    return {name: RawBuffers(*results[name]) for name in names}


def write(array: Any, where: Any, order: CellOrder, buffers: Mapping[str, RawBuffers]) -> None:
    """One fragment. `where` is None for a sparse array."""
    query = _query(array, where, order, buffers)
    query._submit()
    query.finalize()


def _query(array: Any, where: Any, order: CellOrder, buffers: Mapping[str, RawBuffers]) -> Any:
    """It has only pointers to the buffers, which must be contiguous."""
    query = lt.Query(array.ctx, array.array)
    query.layout = getattr(lt.LayoutType, order)
    if where is not None:
        query.set_subarray(where)
    for name, (data, starts, valid) in buffers.items():
        query.set_data_buffer(name, data if len(data) else _NO_DATA, len(data))
        if starts is not None:
            query.set_offsets_buffer(name, starts, len(starts))
        if valid is not None:
            query.set_validity_buffer(name, valid, len(valid))
    return query


def _dtype_name(kind: Any) -> str:
    """A numpy name, "string" or "bytes"; empty for a type that cannot be read."""
    if kind.name in _TEXT or kind.name in _BYTES:
        return _TEXT.get(kind.name, "bytes")
    try:
        dtype = DataType.from_tiledb(kind).np_dtype
    except KeyError:
        return ""
    return str(dtype.name)
