"""Where one file keeps each column, and as what."""

from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from feeds.columns.arrow import plain_type
from feeds.columns.leaves import LISTS, leaf_types

MAX_SCHEMAS = 256


class StoredLeaf(NamedTuple):
    path: tuple[str, ...]
    kind: pa.DataType
    plain: pa.DataType | None  # None if a batch cannot hold it
    columns: range  # Parquet's numbers for it


@dataclass(frozen=True, eq=False)
class FileSchema:
    leaves: dict[str, StoredLeaf]
    repeated_names: frozenset[str]
    cell_bytes: list[int]  # of a decoded value of each Parquet column; 0 for text


_known: dict[bytes, FileSchema] = {}


def file_schema_of(schema: pa.Schema) -> FileSchema:
    """Files with one schema share one, so work per column is not repeated per file."""
    key = schema.remove_metadata().serialize().to_pybytes()
    if (stored := _known.get(key)) is None:
        if len(_known) >= MAX_SCHEMAS:
            _known.clear()
        stored = _known[key] = _file_schema(schema)
    return stored


def cell_type(kind: pa.DataType) -> pa.DataType:
    """The type inside all lists and extension types."""
    if isinstance(kind, pa.BaseExtensionType):
        return cell_type(kind.storage_type)
    return cell_type(kind.value_type) if isinstance(kind, LISTS) else kind


def _file_schema(schema: pa.Schema) -> FileSchema:
    leaves: dict[str, StoredLeaf] = {}
    repeated: set[str] = set()
    cell_bytes: list[int] = []
    for leaf in (leaf for top in schema for leaf in leaf_types(top)):
        plain, first = plain_type(leaf.kind), len(cell_bytes)
        if leaf.name in leaves:
            repeated.add(leaf.name)
        leaves[leaf.name] = StoredLeaf(
            leaf.path, leaf.kind, plain, range(first, first + leaf.width)
        )
        cell_bytes += [8 if plain is None else _cell_bytes(cell_type(plain))] * leaf.width
    return FileSchema(leaves, frozenset(repeated), cell_bytes)


def _cell_bytes(cell: pa.DataType) -> int:
    if cell in (pa.large_string(), pa.large_binary()):
        return 0
    return max(cell.bit_width // 8, 1) if not pa.types.is_null(cell) else 8
