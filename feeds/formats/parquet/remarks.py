"""What to tell a user about how the files are stored."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from feeds.formats.parquet.catalog import Catalog
from feeds.formats.parquet.columns import PANDAS_INDEX, UnitedColumn, type_name
from feeds.formats.parquet.file_schema import cell_type
from feeds.order.layout import HUGE_CHUNK_BYTES

TINY_CHUNK_BYTES = 64 << 10
MANY_CHUNKS = 1000
SHOWN = 5


def urgent_remarks(
    catalog: Catalog, chosen: Sequence[str] | None, names: Iterable[str]
) -> Iterator[str]:
    """Those that are worth a warning. `chosen` is `columns=`, and `names` are the feed's."""
    yield from catalog.warnings
    for name in names:
        yield from _zones(name, catalog.columns[name])
    if chosen is None:
        yield from _indexes(catalog)
    if packed := [path for path in catalog.foreign if ".parquet." in path.rpartition("/")[2]]:
        yield (
            f"Left out {_some(packed, SHOWN)}: Parquet is not read from inside an archive or a "
            "compressed file. Unpack first, or name a pattern such as *.parquet."
        )
    if catalog.bad:
        reasons = [f"{bad.path} ({bad.reason})" for bad in catalog.bad]
        yield f"Left out {len(reasons):,} unreadable file(s): {_some(reasons, 20)}."
    if len(catalog.chunks) and catalog.chunks[:, 3].max() > HUGE_CHUNK_BYTES:
        file, _, rows, nbytes = catalog.chunks[catalog.chunks[:, 3].argmax(), :4].tolist()
        yield (
            f"{catalog.files[file].file.path} has a row group of about {nbytes >> 20:,} MB. One "
            "task reads it, and shuffle mixes only nearby parts of it. For speed and a better "
            "shuffle, rewrite the data with feeds.read_parquet(old).write_parquet(new), or with "
            f"row_group_size={max(rows * (16 << 20) // nbytes, 1)} in pyarrow."
        )


def other_remarks(catalog: Catalog, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        column = catalog.columns[name]
        if column.problem:
            yield column.problem[0].upper() + column.problem[1:]
        elif len(column.stored_as) > 1:
            kinds = " and ".join(
                f"{type_name(k)} in {path}" for k, path in column.stored_as.items()
            )
            yield f"Column {name!r} is {kinds}. It is read as {type_name(column.kind)}."
        if column.absent_from and not column.problem:
            yield (
                f"Column {name!r} is absent from some files, such as {column.absent_from}. It is "
                "null there; fill_null gives it a value."
            )
    if catalog.foreign:
        yield f"Passed over files that are not Parquet: {_some(catalog.foreign, SHOWN)}."
    if len(catalog.chunks) > MANY_CHUNKS and np.median(catalog.chunks[:, 3]) < TINY_CHUNK_BYTES:
        yield (
            f"Most of the {len(catalog.chunks):,} row groups hold under 64 KB of these columns, "
            "which is slow to read. feeds.read_parquet(old).write_parquet(new) makes larger ones."
        )


def _zones(name: str, column: UnitedColumn) -> Iterator[str]:
    cells = {cell_type(kind): path for kind, path in column.stored_as.items()}
    paths = {cell.tz: path for cell, path in cells.items() if pa.types.is_timestamp(cell)}
    if None in paths and len(paths) > 1:
        zone = next(filter(None, paths))
        yield (
            f"Column {name!r} has the time zone {zone} in {paths[zone]}, and none in "
            f"{paths[None]}, whose times are taken to be in UTC. If they are local times, rewrite "
            "that file with their zone."
        )


def _indexes(catalog: Catalog) -> Iterator[str]:
    for name, path in catalog.lost_indexes.items():
        yield (
            f"{path} lacks its pandas index {name!r}: the range that it notes does not fit its "
            "rows. Write it again after reset_index(), or name the columns with columns=."
        )
    for name, column in catalog.columns.items():
        is_count = pa.types.is_integer(column.kind) or pa.types.is_null(column.kind)
        if PANDAS_INDEX.fullmatch(name) and not is_count:
            yield (
                f"Left out the unnamed pandas index, which holds {type_name(column.kind)}. To read "
                f"it, name {name!r} in columns=."
            )


def _some(items: list[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if items[most:] else "")
