"""A digest of all the cells of a small array.

Once fragments are consolidated and vacuumed, no footer tells what went into the new one. Only the
cells can show that they are still the same.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.core.errors import DataError, StorageError
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.buffers import Buffers, CellType, read_dense, read_sparse
from feeds.formats.tiledb.coverage import Bounds, bounds, box_shape
from feeds.formats.tiledb.fragments import Fragment
from feeds.storage.base import AccessError

# States hold the digest, so neither these limits nor its arithmetic may change.
MAX_BYTES = 4 << 20
MAX_FILES = 256


def contents_if_small(address: Address, array: Any, fragments: Sequence[Fragment]) -> str:
    """Empty where reading all of it would add much to opening it."""
    box = bounds(fragment.box for fragment in fragments)
    if not box or not _is_small(address, array.schema, fragments, box):
        return ""
    try:
        with address.errors():
            return contents_of(array, box)
    except (AccessError, StorageError):
        raise
    except DataError:  # a damaged attribute is an error only for a feed that uses it
        return ""


def contents_of(array: Any, box: Bounds) -> str:
    is_sparse, types = array.schema.sparse, _types(array.schema)
    found = read_sparse(array, (), types) if is_sparse else read_dense(array, box, types)
    table = pa.table({one.name: _cells(found[one.name], one.values) for one in types})
    if is_sparse:  # its cells come in any order
        table = table.sort_by([(name, "ascending") for name in table.column_names])
    running = hashlib.sha256()
    for column in table.columns:
        running.update(pc.binary_length(column).fill_null(-1).to_numpy().tobytes())
        cells = column.drop_null().combine_chunks()
        whole = pa.LargeListArray.from_arrays([0, len(cells)], cells)
        running.update(pc.binary_join(whole, pa.scalar(b"", cells.type))[0].as_buffer())
    return running.hexdigest()[:24]


def _is_small(address: Address, schema: Any, fragments: Sequence[Fragment], box: Bounds) -> bool:
    types = _types(schema)
    cells = sum(one.cells for one in fragments) if schema.sparse else math.prod(box_shape(box))
    nbytes = cells * sum(one.item.itemsize * (one.values or 8) for one in types)
    if not types or nbytes > MAX_BYTES or len(fragments) * len(types) > MAX_FILES:
        return False
    is_sized = all(one.values for one in types)
    return is_sized or address.files().dir_size(f"{address.uri}/__fragments") <= MAX_BYTES


def _types(schema: Any) -> list[CellType]:
    items = [*map(schema.attr, range(schema.nattr)), *(schema.domain if schema.sparse else ())]
    return [one for one in map(CellType.of, items) if one.dtype]


def _cells(buffers: Buffers, values_in_cell: int | None) -> pa.Array:
    """Each cell's bytes."""
    values, offsets, valid = buffers
    if offsets is None:
        offsets = np.arange(0, len(values) + 1, values_in_cell)
    bits = None if valid is None else pa.py_buffer(np.packbits(valid != 0, bitorder="little"))
    parts = [bits, pa.py_buffer(offsets * values.itemsize), pa.py_buffer(values.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, parts)
