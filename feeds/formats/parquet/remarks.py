"""What to tell a user about how the files are stored."""

from collections.abc import Iterable, Iterator

import numpy as np

from feeds.formats.parquet.catalog import Catalog
from feeds.formats.parquet.columns import type_name
from feeds.order.pools import HUGE_CHUNK_BYTES

TINY_CHUNK_BYTES = 64 << 10
MANY_CHUNKS = 1000
SHOWN = 5


def urgent_remarks(catalog: Catalog) -> Iterator[str]:
    """Those that are worth a warning."""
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


def _some(items: list[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if items[most:] else "")
