"""Reading a pool's row groups: bytes come in the background while this thread decodes."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feeds.columns.rows import Rows
from feeds.core.errors import DataError
from feeds.core.tally import Tally
from feeds.formats.parquet.catalog import FILTERED_ROWS, CatalogFile
from feeds.formats.parquet.decoding import Decoder, WantedColumns
from feeds.formats.parquet.file_schema import FileSchema
from feeds.formats.parquet.footer import (
    FORMAT_ERRORS,
    Footer,
    RowGroup,
    one_line,
    open_reader,
)
from feeds.formats.parquet.footer_cache import FOOTERS
from feeds.formats.parquet.int96 import warn_of_nanoseconds
from feeds.formats.parquet.table_columns import TableColumns
from feeds.storage.ahead import made_ahead
from feeds.storage.base import Opened
from feeds.storage.stores import Stores

JOINED_BYTES = 8 << 20  # small row groups of a file are decoded together, up to this
STREAMED_BYTES = 96 << 20  # a larger row group is decoded in pieces
CALL_BYTES = 1 << 20  # of columns that are decoded together
PIECE_BYTES = 16 << 20
FEW_ROWS_BYTES = 8 << 20  # to get a few rows of a row group, up to this is fetched whole
BUFFER_BYTES = 64 << 10
AHEAD_BYTES, AHEAD_READS = 64 << 20, 48


class GroupSpan(NamedTuple):
    """A span, as a row group of one of the reader's files."""

    file: int
    group: int
    limit: int | None
    known: RowGroup | None  # if the manifest tells the bytes, they need not wait for the footer


class _PendingFile:
    """A file whose footer is on its way."""

    def __init__(
        self,
        entry: CatalogFile,
        stores: Stores,
        decoder_for: Callable[[FileSchema], Decoder],
        table: TableColumns | None,
    ) -> None:
        self.entry, self._decoder_for, self._table = entry, decoder_for, table
        file = entry.file
        start = file.size - entry.footer_length
        self._found: Footer | Future[Any] = FOOTERS.get(entry) or stores[file.path].fetch(
            file, start, file.size, keep=True
        )

    @cached_property
    def footer(self) -> Footer:
        if isinstance(self._found, Future):
            self._found = FOOTERS.add(self.entry, self._found.result())
        return self._table.renamed(self._found) if self._table else self._found

    @property
    def decoder(self) -> Decoder:
        return self._decoder_for(self.footer.schema)

    def indexes(self, groups: list[int], rows: slice = slice(None)) -> dict[str, pa.Array]:
        """These rows of each row group, in the wanted ones of pandas' range indexes."""
        found = {}
        for name in self.decoder.indexes:
            firsts, values = self.footer.first_rows, self.footer.indexes[name]
            runs = [values[firsts[number] : firsts[number + 1]][rows] for number in groups]
            found[name] = pa.array(
                np.concatenate([r.start + r.step * np.arange(len(r)) for r in runs])
            )
        return found

    def group(self, span: GroupSpan) -> RowGroup:
        if span.known and span.limit is None and span.known.nbytes <= STREAMED_BYTES:
            return span.known
        return self.footer.group(span.group, self.decoder.columns)


@dataclass
class _FileRead:
    """Row groups of one file that are decoded in one call, or one that is decoded in pieces."""

    file: _PendingFile
    first_span: int
    limit: int | None
    groups: dict[int, RowGroup] = field(default_factory=dict)
    nbytes: int = 0
    stored_bytes: int = 0

    def add(self, number: int, group: RowGroup) -> None:
        self.groups[number] = group
        self.nbytes += group.nbytes
        self.stored_bytes += sum(stop - start for start, stop in group.ranges)

    def has_room(self, span: GroupSpan, group: RowGroup) -> bool:
        is_whole = self.limit is None and span.limit is None and span.group not in self.groups
        return is_whole and self.nbytes + group.nbytes <= JOINED_BYTES

    @property
    def is_huge(self) -> bool:
        return self.nbytes > STREAMED_BYTES

    @property
    def is_streamed(self) -> bool:
        return self.is_huge or (self.limit is not None and self.stored_bytes > FEW_ROWS_BYTES)


@dataclass(frozen=True, eq=False)
class RowGroupReader:
    files: list[CatalogFile]
    spans: list[GroupSpan]
    wanted: WantedColumns
    stores: Stores = field(repr=False)

    def __call__(self, tally: Tally) -> Iterator[tuple[int, Rows]]:
        started: deque[tuple[_FileRead, Opened]] = deque()
        try:
            for read in self._reads():
                while started and _is_full(started, read):
                    yield from _finish(started, tally)
                file, ranges = read.file.entry.file, [g.ranges for g in read.groups.values()]
                opened = self.stores[file.path].open(file, ranges, streamed=read.is_streamed)
                started.append((read, opened))
            while started:
                yield from _finish(started, tally)
        finally:
            for _, opened in started:
                opened.close()

    def _reads(self) -> Iterator[_FileRead]:
        decoder_for = cache(lambda schema: Decoder(schema, self.wanted))
        runs = (
            (_PendingFile(self.files[n], self.stores, decoder_for, self.wanted.table), list(run))
            for n, run in groupby(enumerate(self.spans), lambda pair: pair[1].file)
        )
        for file, run in made_ahead(runs):
            read = None
            for index, span in run:
                group = file.group(span)
                if read and not read.has_room(span, group):
                    yield read
                    read = None
                read = read or _FileRead(file, index, span.limit)
                read.add(span.group, group)
            if read:
                yield read


def _is_full(started: deque[tuple[_FileRead, Opened]], following: _FileRead) -> bool:
    reads = [*(read for read, _ in started), following]
    return len(reads) > AHEAD_READS or sum(read.stored_bytes for read in reads) > AHEAD_BYTES


def _finish(started: deque[tuple[_FileRead, Opened]], tally: Tally) -> Iterator[tuple[int, Rows]]:
    read, opened = started[0]
    decode = _in_pieces if read.is_huge or read.limit is not None else _at_once
    try:
        for piece in decode(read, opened, tally):
            opened.check()
            yield piece
        opened.check()
    except FORMAT_ERRORS as error:
        opened.check(error)
        if isinstance(error, MemoryError):
            raise
        raise DataError(
            f"Cannot read row group {' or '.join(map(str, list(read.groups)[:4]))}"
            f"{' or a later one' * (len(read.groups) > 4)} of {read.file.entry.file.path}: "
            f"{one_line(error)}. The file is damaged or has encrypted columns; replace it."
        ) from None
    started.popleft()
    opened.close()


def _at_once(read: _FileRead, opened: Opened, tally: Tally) -> Iterator[tuple[int, Rows]]:
    tally.bytes_read += read.stored_bytes
    numbers = list(read.groups)
    step = len(numbers) if read.file.decoder.joins_groups else 1
    for start in range(0, len(numbers), step):
        pieces = _decoded(read, opened, numbers[start : start + step], tally)
        yield from enumerate(pieces, read.first_span + start)


def _decoded(read: _FileRead, opened: Opened, numbers: list[int], tally: Tally) -> Iterator[Rows]:
    """A piece for each of the row groups."""
    bounds = np.cumsum([0, *(read.groups[number].rows for number in numbers)])
    count, table = int(bounds[-1]), None
    if read.file.decoder.columns:
        reader = open_reader(opened.source(), metadata=read.file.footer.metadata)
        nbytes = sum(read.groups[number].nbytes for number in numbers)
        table = _table(reader, numbers, read.file.decoder.fields, count, nbytes)
        warn_of_nanoseconds(read.file.footer, opened, numbers[0], read.file.decoder.columns, tally)
    rows, kept = read.file.decoder.rows(table, count, read.file.entry, read.file.indexes(numbers))
    tally.drop(FILTERED_ROWS, count - len(rows))
    cuts = bounds if kept is None else np.searchsorted(kept, bounds)
    return (rows.take(slice(start, stop)) for start, stop in pairwise(cuts.tolist()))


def _table(reader: Any, groups: list[int], fields: list[list[int]], count: int, nbytes: int) -> Any:
    """A few fields at a time, so that each call reuses scratch memory that the CPU has cached."""
    step, parts = max(len(fields) * CALL_BYTES // max(nbytes, 1), 1), []
    for start in range(0, len(fields), step):
        columns = list(chain.from_iterable(fields[start : start + step]))
        parts.append(reader.read_row_groups(groups, columns, use_threads=False))
        _require_rows(parts[-1].num_rows, count)
    if len(parts) == 1:
        return parts[0]
    schema = pa.schema([top for part in parts for top in part.schema])
    return pa.Table.from_arrays([own for part in parts for own in part.columns], schema=schema)


def _in_pieces(read: _FileRead, opened: Opened, tally: Tally) -> Iterator[tuple[int, Rows]]:
    ((number, group),) = read.groups.items()
    size = max(PIECE_BYTES * group.rows // max(group.nbytes, group.rows), 1)
    if read.limit is not None and not read.file.decoder.filters:
        size = max(min(size, read.limit), 1)
    seen = given = 0
    for table, count in _tables(read, opened, number, size):
        indexes = read.file.indexes([number], slice(seen, seen + count))
        rows, _ = read.file.decoder.rows(table, count, read.file.entry, indexes)
        before, seen, given = seen, seen + count, given + len(rows)
        tally.bytes_read += read.stored_bytes * seen // group.rows
        tally.bytes_read -= read.stored_bytes * before // group.rows
        tally.drop(FILTERED_ROWS, count - len(rows))
        yield read.first_span, rows
        if read.limit is not None and given >= read.limit:
            return
    _require_rows(seen, group.rows)


def _tables(read: _FileRead, opened: Opened, number: int, size: int) -> Iterator[tuple[Any, int]]:
    if not read.file.decoder.columns:
        rows = read.groups[number].rows
        return ((None, min(size, rows - start)) for start in range(0, rows, size))
    reader = open_reader(
        opened.source(), metadata=read.file.footer.metadata, buffer_size=BUFFER_BYTES
    )
    batches = reader.iter_batches(size, [number], read.file.decoder.columns, use_threads=False)
    return ((batch, batch.num_rows) for batch in batches)


def _require_rows(found: int, declared: int) -> None:
    if found != declared:
        raise pa.ArrowInvalid(f"it has {found:,} rows where the footer says {declared:,}")
