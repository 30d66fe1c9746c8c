"""Columns that are already in memory."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.nullable import Nullable
from feeds.columns.objects import rows_from_user
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.sparse import Sparse
from feeds.columns.text import Text, text_buffers
from feeds.columns.vectors import Vectors
from feeds.core.errors import DataError, RecipeError
from feeds.core.tally import Tally
from feeds.formats.source import ListedSource, Manifest, Reader, Span

# Saved states count in chunks, so these never change.
CHUNKS = 64
MAX_CHUNK_BYTES = 8 << 20


class MemorySource(ListedSource):
    def __init__(self, data: object) -> None:
        try:
            rows = rows_from_user(data)
        except DataError as error:
            raise RecipeError(f"from_columns: {error}") from None
        self._rows = rows.each(lambda column: column.map_cells(_own_copy))
        row_bytes = max(self._rows.nbytes // max(len(rows), 1), 1)
        self._chunk_rows = max(min(-(-len(rows) // CHUNKS), MAX_CHUNK_BYTES // row_bytes), 1)
        counts = np.diff([*range(0, len(rows), self._chunk_rows), len(rows)]).astype(np.int64)
        self.schema = rows.schema
        self.label = f"from_columns({len(rows):,} rows)"
        self.manifest = Manifest(
            rows=counts,
            nbytes=counts * row_bytes,
            identity=_digest(self._rows.only(rows.columns.keys() - _index_names(data))),
            summary=f"{len(rows):,} rows in memory",
        )

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        rows = self._rows.with_columns({name: self._rows[name] for name in columns})
        starts = (span.chunk * self._chunk_rows for span in spans)
        chunks = [rows.take(slice(start, start + self._chunk_rows)).compact() for start in starts]
        return partial(_read, chunks)

    @cached_property
    def revision(self) -> str:
        """With a DataFrame's index."""
        return _digest(self._rows)


def _read(chunks: list[Rows], tally: Tally) -> Iterator[tuple[int, Rows]]:
    tally.bytes_read += sum(rows.nbytes for rows in chunks)
    return enumerate(chunks)


def _own_copy(column: Column) -> Column:
    """A feed is a snapshot, so it shares no array that the caller could change."""
    if isinstance(column, Nullable):
        return replace(column, values=column.values.copy(), nulls=column.nulls.copy())
    return Dense(column.array(copy=True), column.time) if isinstance(column, Dense) else column


def _index_names(data: Any) -> set[str]:
    """A DataFrame's index is a column, but none of those that states know it by."""
    index = getattr(data, "index", None)
    return {str(name) for name in getattr(index, "names", ()) if name not in data.columns}


def _digest(rows: Rows) -> str:
    digest = hashlib.sha256()
    for name in sorted(rows.columns):
        digest.update(f"{name!r} {rows[name].field}".encode())
        for values in _contents(rows[name]):
            digest.update(values.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:24]


def _contents(column: Column) -> Iterator[np.ndarray]:
    if isinstance(column, Sparse | Vectors):
        yield from _contents(column.places)
        yield from _contents(column.cells)
    elif isinstance(column, Ragged):
        yield column.lengths()
        yield from _contents(column.flat())
    elif isinstance(column, Text):
        yield from reversed(text_buffers(column.values))
    elif isinstance(column, Nullable):
        yield from (np.where(column.nulls, 0, column.values), column.nulls)
    else:
        yield column.array()
