"""Where one file keeps each column, and as what."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from feeds.columns.arrow import plain_type
from feeds.columns.leaves import LISTS, leaf_types
from feeds.formats.parquet import coarse_times

MAX_SCHEMAS = 256


class StoredLeaf(NamedTuple):
    path: tuple[str, ...]
    kind: pa.DataType
    plain: pa.DataType | None  # None if a batch cannot hold it
    columns: range  # Parquet's numbers for it; none for an index that pandas left in the metadata
    nesting: tuple[str, ...] = ()  # as in Field

    @property
    def is_scalar(self) -> bool:
        """Whether its statistics describe one value a row."""
        is_plain = self.plain is not None and not isinstance(self.plain, pa.BaseExtensionType)
        return is_plain and len(self.columns) == 1 and not pa.types.is_nested(self.plain)


@dataclass(frozen=True, eq=False)
class FileSchema:
    leaves: dict[str, StoredLeaf]
    repeated_names: frozenset[str]
    cell_bytes: list[int]  # of a decoded value of each Parquet column; 0 for text
    wholes: list[range]  # Parquet columns that Arrow can only read together
    tops: list[int]  # for each Parquet column, the number of the top-level field that it is in
    new_names: dict[str, str] | None = None  # of the leaves, by their stored names; in a table

    @cached_property
    def times(self) -> dict[int, str]:
        """The names of the leaves that hold timestamps, by Parquet column."""
        cells = {n: cell_type(f.plain) for n, f in self.leaves.items() if f.plain is not None}
        return {self.leaves[n].columns[0]: n for n, c in cells.items() if pa.types.is_timestamp(c)}

    def columns_for(self, names: Iterable[str]) -> list[int]:
        """The Parquet columns to read for these leaves."""
        columns = {index for name in names for index in self.leaves[name].columns}
        return sorted(columns.union(*(w for w in self.wholes if not columns.isdisjoint(w))))


_known: dict[tuple[bytes, tuple[str, ...]], FileSchema] = {}


def file_schema_of(schema: pa.Schema, indexes: tuple[str, ...]) -> FileSchema:
    """Files with one schema share the result, so work per column is not repeated per file."""
    key = (schema.remove_metadata().serialize().to_pybytes(), indexes)
    if (found := _known.get(key)) is None:
        if len(_known) >= MAX_SCHEMAS:
            _known.clear()
        found = _known[key] = _file_schema(schema, indexes)
    return found


def cell_type(kind: pa.DataType) -> pa.DataType:
    """The type inside all lists and extension types."""
    if isinstance(kind, pa.BaseExtensionType):
        return cell_type(kind.storage_type)
    return cell_type(kind.value_type) if isinstance(kind, LISTS) else kind


def _file_schema(schema: pa.Schema, indexes: tuple[str, ...]) -> FileSchema:
    leaves: dict[str, StoredLeaf] = {}
    repeated: set[str] = set()
    cell_bytes: list[int] = []
    coarse = [name for top in schema for name in coarse_times.noted_in(top)]
    columns = range(0)
    for leaf in (leaf for top in schema for leaf in leaf_types(top)):
        plain = plain_type(leaf.kind)
        columns = range(len(cell_bytes), len(cell_bytes) + leaf.width) or columns
        if plain is not None and leaf.name in coarse:
            plain = coarse_times.restored(plain)
        if leaf.name in leaves:
            repeated.add(leaf.name)
        leaves[leaf.name] = StoredLeaf(leaf.path, leaf.kind, plain, columns, leaf.nesting)
        cell = pa.null() if plain is None else cell_type(plain)
        if pa.types.is_struct(cell):  # Spark's vector
            cell_bytes += [_cell_bytes(cell_type(child.type)) for child in cell]
        else:
            cell_bytes += [_cell_bytes(cell)] * leaf.width
    for index in indexes:
        leaves.setdefault(index, StoredLeaf((index,), pa.int64(), pa.int64(), range(0)))
    tops = [
        n for n, top in enumerate(schema) for leaf in leaf_types(top) for _ in range(leaf.width)
    ]
    return FileSchema(leaves, frozenset(repeated), cell_bytes, list(_wholes(schema, 0)), tops)


def _wholes(fields: Iterable[pa.Field], first: int) -> Iterator[range]:
    """Maps, and types such as pandas' Interval, which a library may or may not have registered."""
    for field in fields:
        kind, width = field.type, sum(leaf.width for leaf in leaf_types(field))
        is_named = b"ARROW:extension:name" in (field.metadata or ())
        if width > 1 and (is_named or isinstance(kind, pa.MapType | pa.BaseExtensionType)):
            yield range(first, first + width)
        elif width > 1:
            yield from _wholes(map(kind.field, range(kind.num_fields)), first)
        first += width


def _cell_bytes(cell: pa.DataType) -> int:
    if cell in (pa.large_string(), pa.large_binary()):
        return 0
    return max(cell.bit_width // 8, 1) if not pa.types.is_null(cell) else 8
