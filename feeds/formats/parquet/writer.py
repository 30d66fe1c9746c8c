"""Writing a feed's rows to a folder of Parquet files.

Every try of a task writes parts under names of its own. They count only once the marker lists
them, so one write of the marker takes readers from the old rows, or from none, to the new.
"""

import secrets
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, count, islice
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.rows import Rows, regrouped, require_same_schema
from feeds.columns.scan import Scan
from feeds.core.errors import DataError, RecipeError, flag
from feeds.core.schema import Field, Schema
from feeds.formats.parquet import listing, marker, patterns, table_logs
from feeds.formats.parquet.file_schema import cell_type
from feeds.formats.parquet.footer import MAGIC
from feeds.formats.parquet.marker import Marker
from feeds.storage.base import File, Store
from feeds.storage.places import Stores, full_path, joined

GROUP_BYTES = 16 << 20  # decoded; a shuffle mixes whole row groups, so it wants many
GROUPS_PER_FILE = 8


def write_parquet(
    scan: Scan,
    path: str | PathLike[str],
    *,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
) -> None:
    folder = full_path(path, "write_parquet")
    overwrite, stores = flag("overwrite", overwrite), Stores(storage_options)
    store, schema = stores[folder], scan.schema
    empty = _arrow_schema(schema).empty_table()
    old = _claim(stores, folder, overwrite)
    write = partial(_write_pool, store, folder, schema)
    files = {name: size for parts in scan.map(write, "Writing") for name, size in parts.items()}
    files = files or dict([_write_part(store, folder, 0, 0, iter([empty]))])
    _commit(store, folder, files, old)


def _claim(stores: Stores, folder: str, overwrite: bool) -> list[str]:
    """Marks the folder as being written, and returns the names of the files to replace."""
    store = stores[folder]
    if (file := store.stat(folder).result()) and (file.size or not store.has_folder(folder)):
        raise RecipeError(
            f"write_parquet writes a folder, but {folder} is a file. Delete it first."
        )
    listed = listing.walk(store, folder)
    old = [name for name, file in listing.data_files(listed).items() if _is_parquet(store, file)]
    table_logs.refuse_writing(folder, listed, stores)
    taken = RecipeError(
        f"{folder} already holds Parquet files, or is being written. Pass overwrite=True to "
        "replace them, or name another folder."
    )
    if not overwrite and (old or marker.NAME in listed):
        raise taken
    if marker.NAME not in listed:
        # Files that are there stay the folder's rows until the new ones are whole.
        ours = {name: listed[name].size for name in old if marker.PART.fullmatch(name)}
        start = Marker(complete=bool(old), files=ours, writer=secrets.token_hex(8))
        if not store.write(joined(folder, marker.NAME), start.to_bytes(), replace=False):
            raise taken
    inner_markers = [name for name in listed if name.endswith(f"/{marker.NAME}")]
    return old + inner_markers


def _commit(store: Store, folder: str, files: dict[str, int], old: list[str]) -> None:
    path = joined(folder, marker.NAME)
    listed = listing.walk(store, folder)
    if lost := [name for name in files if name not in listed]:
        raise DataError(
            f"{joined(folder, lost[0])} was written, and is not there. On a cluster, write to "
            "gs:// or to a disk that every node shares, and let one job at a time write a folder."
        )
    store.write(path, Marker(complete=True, files=files, replaced=frozenset(old)).to_bytes())
    strays = [name for name in listed if marker.PART.fullmatch(name) and name not in files]
    store.delete([joined(folder, name) for name in dict.fromkeys([*old, *strays])])
    if old:
        store.write(path, Marker(complete=True, files=files).to_bytes())


def _is_parquet(store: Store, file: File) -> bool:
    if patterns.is_named_parquet(file.path):
        return True
    return bytes(store.fetch(file, 0, min(file.size, len(MAGIC))).result()) == MAGIC


def _write_pool(
    store: Store, folder: str, schema: Schema, pool: int, pieces: Iterator[Rows]
) -> dict[str, int]:
    tables, parts = _row_groups(pieces, schema), {}
    for number in count():
        if (first := next(tables, None)) is None:
            break
        some = chain([first], islice(tables, GROUPS_PER_FILE - 1))
        name, parts[name] = _write_part(store, folder, pool, number, some)
    return parts


def _row_groups(pieces: Iterator[Rows], schema: Schema) -> Iterator[pa.Table]:
    for rows in regrouped(pieces, GROUP_BYTES, lambda piece: piece.expanded_bytes):
        require_same_schema(_dense(schema), _dense(rows.schema), rows.where)
        yield rows_to_arrow(rows)


def _write_part(
    store: Store, folder: str, pool: int, number: int, tables: Iterator[pa.Table]
) -> tuple[str, int]:
    first, sink = next(tables), pa.BufferOutputStream()
    # Floats seldom repeat, and a dictionary of them only slows both writing and reading.
    repeating = [f.name for f in first.schema if not pa.types.is_floating(cell_type(f.type))]
    columns = [name + ".list.element" * _depth(first.schema.field(name).type) for name in repeating]
    with pq.ParquetWriter(
        sink, first.schema, use_dictionary=columns, write_page_checksum=True
    ) as writer:
        for table in chain([first], tables):
            writer.write_table(table, row_group_size=max(table.num_rows, 1))
    name, data = marker.part_name(pool, number, secrets.token_hex(6)), sink.getvalue()
    store.write(joined(folder, name), data)
    return name, len(data)


def _depth(kind: pa.DataType) -> int:
    return 1 + _depth(kind.value_type) if kind.num_fields else 0


def _dense(schema: Schema) -> Schema:
    return {name: Field(field.dtype, field.shape) for name, field in schema.items()}


def _arrow_schema(schema: Schema) -> pa.Schema:
    """Refuses what Parquet cannot hold, before anything is written."""
    fields = []
    for name, field in schema.items():
        if field.problem:
            raise DataError(field.problem)
        if field.dtype.startswith("complex") or 0 in field.shape:
            raise RecipeError(
                f"column {name!r} is {field}, which Parquet cannot hold. Leave it out with select."
            )
        texts = {"string": pa.large_string(), "bytes": pa.large_binary()}
        kind = texts[field.dtype] if field.is_text else pa.from_numpy_dtype(np.dtype(field.dtype))
        for size in reversed(field.shape):
            kind = pa.large_list(kind) if size is None else pa.list_(kind, size)
        fields.append(pa.field(name, kind))
    return pa.schema(fields)
