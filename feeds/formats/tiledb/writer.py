"""A feed's rows as one TileDB array, with an attribute for each column."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tiledb

from feeds.columns.conforming import conform
from feeds.columns.rows import Rows, regrouped, require_same_schema
from feeds.columns.scan import Scan
from feeds.core.errors import DataError, RecipeError, flag
from feeds.core.schema import Field, field_named, fixed_bytes
from feeds.formats.tiledb.address import Address, twice
from feeds.formats.tiledb.buffers import CellType, write_dense
from feeds.formats.tiledb.cutting import MIN_CHUNKS
from feeds.formats.tiledb.encoding import encode
from feeds.formats.tiledb.flattened import LAYOUT_KEY, ROWS_KEY, WrittenColumns
from feeds.formats.tiledb.replacing import occupant, replacing
from feeds.formats.tiledb.version import now
from feeds.order.arrays import Array, offsets_of
from feeds.storage.base import AccessError

TILE_BYTES = 1 << 20
MAX_TILE_ROWS = 1 << 16
FRAGMENT_BYTES = 64 << 20
# Not "S" for bytes: TileDB 2.30 can crash when it writes empty cells of that type.
_TYPES = {"string": "U", "bytes": "blob"}


def write_tiledb(scan: Scan, uri: object, *, overwrite: bool, config: object) -> None:
    """An array that is overwritten stays as it is until all the new rows are stored."""
    target = Address.of(uri, config, "write_tiledb")
    overwrite = flag("write_tiledb's overwrite", overwrite)
    _require_free(target, overwrite)
    layout = WrittenColumns.of({name: _storable(scan, name) for name in scan.schema})
    starts = offsets_of(scan.pool_rows())
    rows = int(starts[-1])
    tile = _tile_rows(scan, rows)
    _require_free(target, overwrite)  # again, as counting the rows may have taken long
    with replacing(target) as place:
        _create(place.for_bookkeeping(), layout, rows, tile)
        # One timestamp for all tasks, so that no node's clock can date rows after the end.
        for _ in scan.map(_PoolWriter(place, layout, starts, now()), "Writing") if rows else ():
            pass
        _put(place.for_bookkeeping(), ROWS_KEY, rows)


@dataclass(frozen=True, eq=False)
class _PoolWriter:
    """A second run writes the same cells again, which changes nothing."""

    address: Address
    layout: WrittenColumns
    starts: Array  # (pools + 1,)
    timestamp: int

    def __call__(self, pool: int, pieces: Iterator[Rows]) -> int:
        first, stop = self.starts[pool : pool + 2].tolist()
        for rows in regrouped(pieces, FRAGMENT_BYTES, _stored_bytes):
            if first + len(rows) <= stop:
                twice(partial(self._write, first, rows), AccessError)
            first += len(rows)
        if first != stop:
            raise DataError(
                "write_tiledb counts the rows and then writes them, and got other rows the second "
                "time. A function given to filter or flat_map must give the same rows for the same "
                "input; for random choices, use random_map."
            )
        return pool

    def _write(self, first: int, rows: Rows) -> None:
        features = self.layout.columns
        schema = {name: one.cell for name, one in features.items()}
        rows = conform(rows, schema)
        require_same_schema(schema, rows.schema)
        cells = [
            pair
            for name, feature in features.items()
            for pair in zip(feature.stored, encode(rows[name], feature, name), strict=True)
        ]
        with self.address.errors("write"), self.address.open("w", self.timestamp) as array:
            write_dense(array, ((first, first + len(rows) - 1),), cells)


def _require_free(target: Address, overwrite: bool) -> None:
    found = occupant(target)
    if found == "other files":
        raise RecipeError(
            f"write_tiledb: {target.uri} holds something that is not an array, and only an array "
            "is ever overwritten. Give another URI, or remove it."
        )
    if found in ("an array", "a damaged array") and not overwrite:
        raise RecipeError(
            f"write_tiledb: there is already {found} at {target.uri}. Give another URI, or "
            "overwrite=True to replace it."
        )


def _storable(scan: Scan, name: str) -> Field:
    field = field_named(scan.schema, name, "write_tiledb")
    if "\0" in name or 0 in field.shape or None in field.shape[field.shape.count(None) :]:
        raise RecipeError(
            f"write_tiledb cannot store column {name!r}, which is {field}. Rename it, or leave it "
            "out with select."
        )
    return field


def _tile_rows(scan: Scan, rows: int) -> int:
    """Where the types do not tell the size of a row, the first rows do."""
    sizes = [0 if field.sparse else fixed_bytes(field) for field in scan.schema.values()]
    row_bytes = sum(sizes)
    if rows and not all(sizes):
        row_bytes = next(filter(None, scan.map(_first_row_bytes, "Sampling")), row_bytes)
    return max(min(TILE_BYTES // max(row_bytes, 1), MAX_TILE_ROWS, rows // MIN_CHUNKS), 1)


def _first_row_bytes(pool: int, pieces: Iterator[Rows]) -> int:
    rows = next(filter(len, pieces), None)
    return -(-_stored_bytes(rows) // len(rows)) if rows else 0


def _stored_bytes(rows: Rows) -> int:
    for name, column in rows.columns.items():
        if column.shaped_by_batch:
            raise RecipeError(f"column {name!r} is padded to its batch. Give pad a length.")
    return sum(c.nbytes if c.field.sparse else c.expanded_bytes for c in rows.columns.values())


def _create(address: Address, layout: WrittenColumns, rows: int, tile: int) -> None:
    context = address.context()
    with address.errors("create"):
        bounds = (0, max(rows - 1, 0))
        dimension = tiledb.Dim(layout.dimension, bounds, tile, dtype=np.int64, ctx=context)
        attributes = [_attribute(s, context) for c in layout.columns.values() for s in c.stored]
        domain = tiledb.Domain(dimension, ctx=context)
        schema = tiledb.ArraySchema(domain=domain, attrs=attributes, ctx=context)
        tiledb.Array.create(address.uri, schema, ctx=context)
    _put(address, LAYOUT_KEY, layout.to_json())


def _attribute(stored: CellType, context: Any) -> Any:
    return tiledb.Attr(
        stored.name,
        _TYPES.get(stored.dtype, stored.dtype),
        var=stored.values is None,
        nullable=stored.nullable,
        filters=tiledb.FilterList([tiledb.ZstdFilter(1, ctx=context)], ctx=context),
        ctx=context,
    )


def _put(address: Address, key: str, value: object) -> None:
    with address.errors("write"), address.open("w") as array:
        array.meta[key] = value
