"""Writing a feed's rows to a folder of Parquet files.

Every try of a task writes parts under names of its own. They count only once the marker lists
them, so one write of the marker takes readers from the old rows, or from none, to the new.
"""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, groupby
from os import PathLike
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feeds.columns.conforming import conform, undecided
from feeds.columns.rows import Rows, regrouped, require_same_schema
from feeds.columns.scan import Scan
from feeds.columns.stored import stored_schema, stored_table
from feeds.core.errors import DataError, RecipeError, StorageError, flag
from feeds.core.schema import Field, Schema
from feeds.formats.parquet import coarse_times, listing, marker, patterns, table_logs
from feeds.formats.parquet.footer import MAGIC
from feeds.formats.parquet.marker import Marker
from feeds.storage.base import AccessError, File, Store
from feeds.storage.places import Stores, full_path, joined

GROUP_BYTES = 16 << 20  # decoded; a shuffle mixes whole row groups, so it wants many
GROUPS_PER_FILE = 8
GIVEN_UP = Marker(complete=False)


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
    writer = secrets.token_hex(8)
    try:
        old = _claim(stores, folder, overwrite, writer)
        write = partial(_write_pool, store, folder, schema)
        files = {name: size for parts in scan.map(write, "Writing") for name, size in parts.items()}
        files = files or dict([_write_part(store, folder, 0, 0, iter([empty]))])
        _commit(store, folder, files, old)
    except (StorageError, AccessError):
        with suppress(DataError):
            _give_up(store, joined(folder, marker.NAME), writer)
        raise


def _claim(stores: Stores, folder: str, overwrite: bool, writer: str) -> list[str]:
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
    path = joined(folder, marker.NAME)
    if not overwrite and marker.NAME in listed:
        is_given_up = marker.read_marker(store, path) == GIVEN_UP
        if not is_given_up or not all(map(marker.PART.fullmatch, old)):
            raise taken
        store.write(path, Marker(complete=False, writer=writer).to_bytes())
    elif not overwrite and old:
        raise taken
    elif marker.NAME not in listed:
        # Files that are there stay the folder's rows until the new ones are whole.
        ours = {name: listed[name].size for name in old if marker.PART.fullmatch(name)}
        start = Marker(complete=bool(old), files=ours, writer=writer)
        if not store.write(path, start.to_bytes(), replace=False):
            raise taken
    inner_markers = [name for name in listed if name.endswith(f"/{marker.NAME}")]
    return old + inner_markers


def _give_up(store: Store, path: str, writer: str) -> None:
    """Lets the same call succeed once the storage works again. Readers still refuse the folder."""
    if marker.read_marker(store, path) == Marker(complete=False, writer=writer):
        store.write(path, GIVEN_UP.to_bytes())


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
    parts: dict[str, int] = {}
    # Rows of one schema may need several Arrow types, as when an axis only now begins to vary.
    numbered = enumerate(_row_groups(pieces, schema))
    for _, some in groupby(numbered, lambda pair: (pair[0] // GROUPS_PER_FILE, pair[1].schema)):
        name, parts[name] = _write_part(store, folder, pool, len(parts), (t for _, t in some))
    return parts


def _row_groups(pieces: Iterator[Rows], schema: Schema) -> Iterator[pa.Table]:
    typed = (conform(p, {n: schema[n] for n in undecided(p) & schema.keys()}) for p in pieces)
    for rows in regrouped(typed, GROUP_BYTES, lambda piece: piece.expanded_bytes):
        require_same_schema(_dense(schema), _dense(rows.schema), rows.where)
        yield stored_table(rows, schema)


def _write_part(
    store: Store, folder: str, pool: int, number: int, tables: Iterator[pa.Table]
) -> tuple[str, int]:
    first, sink = next(tables), pa.BufferOutputStream()
    schema = pa.schema(map(coarse_times.noted, first.schema))
    columns = [path for field in schema for path in _repeating(field.name, field.type)]
    with pq.ParquetWriter(sink, schema, use_dictionary=columns, write_page_checksum=True) as writer:
        for table in chain([first], tables):
            writer.write_table(table, row_group_size=max(table.num_rows, 1))
    name, data = marker.part_name(pool, number, secrets.token_hex(6)), sink.getvalue()
    store.write(joined(folder, name), data)
    return name, len(data)


def _repeating(path: str, kind: pa.DataType) -> Iterator[str]:
    """Parquet's paths for all but floats, whose dictionary would only slow writing and reading."""
    if isinstance(kind, pa.BaseExtensionType):
        yield from _repeating(path, kind.storage_type)
    elif pa.types.is_struct(kind):
        for child in kind:
            yield from _repeating(f"{path}.{child.name}", child.type)
    elif kind.num_fields:
        inner = "key_value" if pa.types.is_map(kind) else "list.element"
        yield from _repeating(f"{path}.{inner}", kind.field(0).type)
    elif not pa.types.is_floating(kind):
        yield path


def _dense(schema: Schema) -> Schema:
    return {name: Field(field.dtype, field.shape) for name, field in schema.items()}


def _arrow_schema(schema: Schema) -> pa.Schema:
    """Refuses what Parquet cannot hold, before anything is written."""
    for name, field in schema.items():
        if field.problem:
            raise DataError(field.problem)
        if field.dtype.startswith("complex") or 0 in field.shape:
            raise RecipeError(
                f"column {name!r} is {field}, which Parquet cannot hold. Leave it out with select."
            )
    return stored_schema(schema)
