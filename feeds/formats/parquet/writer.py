"""Writing a feed's rows to a folder of Parquet files.

Every try of a task writes parts under names of its own. They count only once the marker lists
them, so one write of the marker takes readers from the old rows, or from none, to the new.
"""

import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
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
from feeds.formats.parquet import coarse_times, listing, marker, patterns, receipts, table_logs
from feeds.formats.parquet.footer import MAGIC
from feeds.formats.parquet.marker import Marker
from feeds.formats.parquet.receipts import Sizes, Unfinished
from feeds.storage.base import AccessError, File, Store
from feeds.storage.places import full_path, joined
from feeds.storage.stores import Stores

GROUP_BYTES = 16 << 20  # decoded; a shuffle mixes whole row groups, so it wants many
GROUPS_PER_FILE = 8
GIVEN_UP = Marker(complete=False)


def write_parquet(
    scan: Scan,
    path: str | PathLike[str],
    *,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    resume: bool = False,
    recipe: Sequence[str] = (),
) -> None:
    """`recipe` is text that differs wherever the rows or their parts may."""
    folder = full_path(path, "write_parquet")
    overwrite, resume = flag("overwrite", overwrite), flag("resume", resume)
    stores = Stores(storage_options)
    store, schema = stores[folder], scan.schema
    empty = _arrow_schema(schema).empty_table()
    lines = [*recipe, *(f"column {name!r}: {field.described}" for name, field in schema.items())]
    write = Unfinished(secrets.token_hex(8), lines)
    digest = hashlib.sha256(json.dumps(lines).encode()).hexdigest()[:24]
    claim = write.writer
    try:
        listed = _listed(stores, folder)
        if resume and not overwrite and (whole := _whole(store, folder, listed, digest)):
            _clean_up(store, folder, listed, whole)
            return
        earlier = _resumable(store, folder, lines, overwrite) if resume else None
        old = _claim(store, folder, listed, claim, overwrite=overwrite, resume=resume)
        done = earlier.finished(store, listed) if earlier else {}
        write = earlier or write
        write.save(store, folder)
        job = partial(_write_pool, store, folder, schema, write.writer, frozenset(done))
        parts = (done.get(part, sizes) for part, sizes in scan.map(job, "Writing"))
        files = {name: size for sizes in parts for name, size in sizes.items()}
        files = files or dict([_write_part(store, folder, 0, 0, iter([empty]))])
        replaced = frozenset(old).difference(files)
        _commit(store, folder, Marker(complete=True, files=files, replaced=replaced, writer=digest))
    except (StorageError, AccessError):
        with suppress(DataError):
            _give_up(store, joined(folder, marker.NAME), claim)
        raise


def _listed(stores: Stores, folder: str) -> dict[str, File]:
    store = stores[folder]
    if (file := store.stat(folder).result()) and (file.size or not store.has_folder(folder)):
        raise RecipeError(
            f"write_parquet writes a folder, but {folder} is a file. Delete it first."
        )
    listed = listing.walk(store, folder)
    table_logs.refuse_writing(folder, listed, stores)
    return listed


def _whole(store: Store, folder: str, listed: dict[str, File], digest: str) -> Marker | None:
    """The marker, if the same recipe has been written to its end."""
    found = marker.read_marker(store, joined(folder, marker.NAME))
    is_same = found and found.complete and found.writer == digest
    return found if found and is_same and found.files.keys() <= listed.keys() else None


def _resumable(store: Store, folder: str, recipe: list[str], overwrite: bool) -> Unfinished | None:
    earlier = receipts.read_unfinished(store, folder)
    if earlier is None or (difference := earlier.difference(recipe)) is None:
        return earlier
    if overwrite:
        return None
    raise RecipeError(
        f"{folder} holds an interrupted write of another recipe or other data: {difference}. Pass "
        "overwrite=True to start afresh, or name another folder."
    )


def _claim(
    store: Store,
    folder: str,
    listed: dict[str, File],
    writer: str,
    *,
    overwrite: bool,
    resume: bool,
) -> list[str]:
    """Marks the folder as being written, and returns the names of the files to replace."""
    old = [name for name, file in listing.data_files(listed).items() if _is_parquet(store, file)]
    taken = RecipeError(
        f"{folder} already holds Parquet files, or is being written. Pass overwrite=True to "
        "replace them, or name another folder."
        + " resume=True goes on after an interrupted write."
        * (not resume)
    )
    path = joined(folder, marker.NAME)
    if not overwrite and marker.NAME in listed:
        found = marker.read_marker(store, path)
        is_free = found == GIVEN_UP or (resume and found and not found.complete)
        if not is_free or not all(map(marker.PART.fullmatch, old)):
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


def _commit(store: Store, folder: str, whole: Marker) -> None:
    listed = listing.walk(store, folder)
    if lost := [name for name in whole.files if name not in listed]:
        raise DataError(
            f"{joined(folder, lost[0])} was written, and is not there. On a cluster, write to "
            "a bucket or a disk that every node shares, and let one job at a time write a folder."
        )
    store.write(joined(folder, marker.NAME), whole.to_bytes())
    _clean_up(store, folder, listed, whole)


def _clean_up(store: Store, folder: str, listed: dict[str, File], whole: Marker) -> None:
    """Deletes what the marker hides, and what a write needs only until it is whole."""
    hidden = dict.fromkeys([*whole.replaced, *filter(whole.hides, listed)])
    store.delete([joined(folder, name) for name in hidden])
    if whole.replaced:
        store.write(joined(folder, marker.NAME), replace(whole, replaced=frozenset()).to_bytes())
    notes = [receipts.NAME, *filter(receipts.RECEIPT.fullmatch, listed)]
    store.delete([joined(folder, name) for name in notes])


def _is_parquet(store: Store, file: File) -> bool:
    if patterns.is_named_parquet(file.path):
        return True
    return bytes(store.fetch(file, 0, min(file.size, len(MAGIC))).result()) == MAGIC


def _write_pool(
    store: Store,
    folder: str,
    schema: Schema,
    writer: str,
    done: frozenset[int],
    pool: int,
    pieces: Iterator[Rows],
) -> tuple[int, Sizes]:
    parts: Sizes = {}
    if pool in done:  # `pieces` is lazy, so no function runs
        return pool, parts
    # Rows of one schema may need several Arrow types, as when an axis only now begins to vary.
    numbered = enumerate(_row_groups(pieces, schema))
    for _, some in groupby(numbered, lambda pair: (pair[0] // GROUPS_PER_FILE, pair[1].schema)):
        name, parts[name] = _write_part(store, folder, pool, len(parts), (t for _, t in some))
    receipts.write_receipt(store, folder, writer, pool, parts)
    return pool, parts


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
