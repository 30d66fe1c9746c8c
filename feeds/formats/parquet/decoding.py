"""From the Arrow table that one file gave to a feed's rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import pyarrow as pa

from feeds.columns.arrow import column_from_arrow, one_array, plain_type
from feeds.columns.leaves import SPARK_VECTOR, leaf_arrays, leaf_types
from feeds.columns.rows import Rows
from feeds.columns.vectors import warn_of_sparse_values
from feeds.core.errors import DataError
from feeds.formats.parquet.catalog import CatalogFile
from feeds.formats.parquet.columns import type_name
from feeds.formats.parquet.file_schema import FileSchema, cell_type
from feeds.formats.parquet.filters import RowFilter
from feeds.formats.parquet.footer import one_line
from feeds.formats.parquet.partitions import typed
from feeds.formats.parquet.spelling import spelled
from feeds.formats.parquet.table_columns import TableColumns
from feeds.formats.parquet.widening import widened
from feeds.order.arrays import Array


@dataclass(frozen=True, eq=False)
class WantedColumns:
    names: tuple[str, ...]
    kinds: Mapping[str, pa.DataType]  # of those, and of the columns that only the filter reads
    row_filter: RowFilter | None
    nesting: dict[str, tuple[str, ...]]  # of the fields of structs and maps, as in Field
    table: TableColumns | None = None


class Decoder:
    """Decides once per schema what each column needs, so that most need nothing per file."""

    def __init__(self, schema: FileSchema, wanted: WantedColumns) -> None:
        self._wanted, self._new_names = wanted, schema.new_names
        leaves = {name: leaf for name, leaf in schema.leaves.items() if name in wanted.kinds}
        filtered = wanted.row_filter.kinds if wanted.row_filter else {}
        self.filters = wanted.row_filter is not None
        self.columns = schema.columns_for(leaves)
        self.fields = [list(own) for _, own in groupby(self.columns, schema.tops.__getitem__)]
        self.indexes = [name for name, leaf in leaves.items() if not leaf.columns]
        self._is_flat = not any(
            pa.types.is_nested(leaf.kind) or leaf.path[1:] for leaf in leaves.values()
        )
        self._is_flat &= not any(isinstance(f.kind, pa.BaseExtensionType) for f in leaves.values())
        self._absent = [name for name in wanted.kinds if name not in leaves]
        self._widened = [
            n for n, f in leaves.items() if plain_type(f.kind) != wanted.kinds[n] or n in filtered
        ]
        vectors = (name for name, leaf in schema.leaves.items() if leaf.kind == SPARK_VECTOR)
        self._taken_apart = [name for name in vectors if f"{name}.values" in wanted.names]
        self._filtered_keys = {n: k for n, k in filtered.items() if k != wanted.kinds[n]}
        cells = {name: cell_type(leaf.plain) for name, leaf in leaves.items()}
        self._strings = [name for name, cell in cells.items() if cell == pa.large_string()]
        # Arrow cannot put the dictionaries of several row groups inside one list or struct.
        self.joins_groups = not any(
            pa.types.is_dictionary(cell_type(leaf.kind))
            and (leaf.path[1:] or not pa.types.is_dictionary(leaf.kind))
            for leaf in leaves.values()
        )

    def rows(
        self, table: pa.Table | None, count: int, entry: CatalogFile, indexes: dict[str, pa.Array]
    ) -> tuple[Rows, Array | None]:
        """The rows that the filter keeps, and their numbers if there is a filter."""
        wanted, path = self._wanted, entry.file.path
        arrays = dict(() if table is None else self._leaves(table)) | indexes
        if (names := self._new_names) is not None:
            arrays = {names[name]: values for name, values in arrays.items() if name in names}
        for name in self._taken_apart:
            warn_of_sparse_values(name, arrays[f"{name}.type"], f"{name}.indices" in wanted.names)
        try:
            for name in self._strings:
                arrays[name].validate(full=True)
            for name in self._absent:
                arrays[name] = _repeated(entry.partition.get(name), wanted.kinds[name], count)
            for name in self._widened:
                arrays[name] = widened(arrays[name], wanted.kinds[name], name)
        except pa.ArrowException as error:
            raise DataError(
                f"column {name!r} in {path} holds a value that is not a valid "
                f"{type_name(wanted.kinds[name])}, its type over all files ({one_line(error)}). "
                "Rewrite the file, or leave the column out with select."
            ) from None
        keys = self._filtered_keys.items()
        as_filtered = {n: _repeated(entry.partition.get(n), kind, count) for n, kind in keys}
        kept = self._kept(arrays | as_filtered, count, path)
        if kept is not None and len(kept) < count:
            count = len(kept)
            arrays = {name: arrays[name].take(kept) for name in wanted.names}
        columns = {name: column_from_arrow(arrays[name], path, name) for name in wanted.names}
        return Rows(columns, count, (path,), wanted.nesting), kept

    def _leaves(self, table: pa.Table) -> Iterator[tuple[str, pa.Array]]:
        arrays = map(one_array, table.columns)
        if self._is_flat:
            yield from zip(table.schema.names, arrays, strict=True)
            return
        for top, values in zip(table.schema, arrays, strict=True):
            names = (leaf.name for leaf in leaf_types(top))
            yield from zip(names, leaf_arrays(top, values), strict=True)

    def _kept(self, arrays: Mapping[str, pa.Array], count: int, path: str) -> Array | None:
        if (row_filter := self._wanted.row_filter) is None:
            return None
        try:
            return row_filter.kept(arrays, count)
        except pa.ArrowException as error:
            raise DataError(
                f"filter={spelled(row_filter.expression)} fails on the rows of {path}: "
                f"{one_line(error)}."
            ) from None


def _repeated(value: str | int | None, kind: pa.DataType, count: int) -> pa.Array:
    """A folder's value for each row."""
    return pa.nulls(count, kind) if value is None else pa.repeat(typed([value], kind)[0], count)
