"""Reading a pool's row groups: bytes come in the background while this thread decodes."""

import threading
from collections import OrderedDict, deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feeds.columns.rows import Rows
from feeds.errors import DataError
from feeds.sources.parquet.catalog import FILTERED_ROWS, Pinned
from feeds.sources.parquet.decoding import Decoder, Wanted
from feeds.sources.parquet.footer import (
    FORMAT_ERRORS,
    Footer,
    Group,
    digest_of,
    one_line,
    open_reader,
    parse_footer,
)
from feeds.sources.parquet.layout import Layout
from feeds.storage.ahead import read_ahead
from feeds.storage.base import Opened, changed_error
from feeds.storage.places import Stores
from feeds.tally import Tally

JOINED_BYTES = 8 << 20  # small row groups of a file are decoded together, up to this
STREAMED_BYTES = 96 << 20  # a larger row group is decoded in pieces
PIECE_BYTES = 16 << 20
FEW_ROWS_BYTES = 8 << 20  # to get a few rows of a row group, up to this is fetched whole
BUFFER_BYTES = 64 << 10
AHEAD_BYTES, AHEAD_READS = 64 << 20, 48
KEPT_FOOTER_BYTES = 4 << 20  # as stored; parsed, they take some ten times as much


class Part(NamedTuple):
    """A span, as a row group of one of the reader's files."""

    file: int
    group: int
    limit: int | None


@dataclass
class _Read:
    """Row groups of one file that are decoded in one call, or one that is decoded in pieces."""

    pinned: Pinned
    footer: Footer
    decoder: Decoder
    first_span: int
    limit: int | None
    groups: dict[int, Group] = field(default_factory=dict)
    nbytes: int = 0
    stored_bytes: int = 0

    def add(self, number: int, group: Group) -> None:
        self.groups[number] = group
        self.nbytes += group.nbytes
        self.stored_bytes += sum(stop - start for start, stop in group.ranges)

    def has_room(self, part: Part, group: Group) -> bool:
        is_whole = self.limit is None and part.limit is None and part.group not in self.groups
        return is_whole and self.decoder.joins_groups and self.nbytes + group.nbytes <= JOINED_BYTES

    @property
    def is_huge(self) -> bool:
        return self.nbytes > STREAMED_BYTES

    @property
    def is_streamed(self) -> bool:
        return self.is_huge or (self.limit is not None and self.stored_bytes > FEW_ROWS_BYTES)


@dataclass(frozen=True, eq=False)
class PoolReader:
    files: list[Pinned]
    parts: list[Part]
    wanted: Wanted
    stores: Stores = field(repr=False)

    def __call__(self, tally: Tally) -> Iterator[tuple[int, Rows]]:
        started: deque[tuple[_Read, Opened]] = deque()
        try:
            with closing(self._reads()) as reads:
                for read in reads:
                    while started and _is_full(started, read):
                        yield from _finish(started, tally)
                    file, parts = read.pinned.file, [g.ranges for g in read.groups.values()]
                    opened = self.stores[file.path].open(file, parts, streamed=read.is_streamed)
                    started.append((read, opened))
            while started:
                yield from _finish(started, tally)
        finally:
            for _, opened in started:
                opened.close()

    def _reads(self) -> Generator[_Read, None, None]:
        decoders: dict[Layout, Decoder] = {}
        runs = [(self.files[n], list(run)) for n, run in groupby(self.parts, lambda p: p.file)]
        span = 0
        for (pinned, parts), found in read_ahead(runs, lambda run: self._start_footer(run[0])):
            footer = found if isinstance(found, Footer) else _FOOTERS.add(pinned, found)
            if (decoder := decoders.get(footer.layout)) is None:
                decoder = decoders[footer.layout] = Decoder(footer.layout, self.wanted)
            read = None
            for part in parts:
                group = footer.group(part.group, decoder.columns)
                if read and not read.has_room(part, group):
                    yield read
                    read = None
                read = read or _Read(pinned, footer, decoder, span, part.limit)
                read.add(part.group, group)
                span += 1
            if read:
                yield read

    def _start_footer(self, pinned: Pinned) -> Future[Any]:
        file = pinned.file
        if (footer := _FOOTERS.get(pinned)) is None:
            start = file.size - pinned.footer_length
            return self.stores[file.path].fetch(file, start, file.size, keep=True)
        known: Future[Footer] = Future()
        known.set_result(footer)
        return known


def _is_full(started: deque[tuple[_Read, Opened]], following: _Read) -> bool:
    reads = [*(read for read, _ in started), following]
    return len(reads) > AHEAD_READS or sum(read.stored_bytes for read in reads) > AHEAD_BYTES


def _finish(started: deque[tuple[_Read, Opened]], tally: Tally) -> Iterator[tuple[int, Rows]]:
    read, opened = started[0]
    decode = _in_pieces if read.is_huge or read.limit is not None else _at_once
    try:
        for piece in decode(read, opened, tally):
            opened.check()
            yield piece
        opened.check()
    except FORMAT_ERRORS as error:
        opened.check()
        if isinstance(error, MemoryError):
            raise
        raise DataError(
            f"Cannot read row group {' or '.join(map(str, list(read.groups)[:4]))}"
            f"{' or a later one' * (len(read.groups) > 4)} of {read.pinned.file.path}: "
            f"{one_line(error)}. The file is damaged or has encrypted columns; replace it."
        ) from None
    started.popleft()
    opened.close()


def _at_once(read: _Read, opened: Opened, tally: Tally) -> Iterator[tuple[int, Rows]]:
    bounds = np.cumsum([0, *(group.rows for group in read.groups.values())])
    count, table = int(bounds[-1]), None
    if read.decoder.columns:
        reader = open_reader(opened.source(), metadata=read.footer.metadata)
        table = reader.read_row_groups(list(read.groups), read.decoder.columns, use_threads=False)
        _require_rows(table.num_rows, count)
    rows, kept = read.decoder.rows(table, count, read.pinned)
    tally.bytes_read += read.stored_bytes
    tally.drop(FILTERED_ROWS, count - len(rows))
    cuts = bounds if kept is None else np.searchsorted(kept, bounds)
    for span, (start, stop) in enumerate(pairwise(cuts.tolist()), read.first_span):
        yield span, rows.take(slice(start, stop))


def _in_pieces(read: _Read, opened: Opened, tally: Tally) -> Iterator[tuple[int, Rows]]:
    ((number, group),) = read.groups.items()
    size = max(PIECE_BYTES * group.rows // max(group.nbytes, group.rows), 1)
    if read.limit is not None and not read.decoder.filters:
        size = max(min(size, read.limit), 1)
    seen = given = 0
    for table, count in _tables(read, opened, number, size):
        rows, _ = read.decoder.rows(table, count, read.pinned)
        before, seen, given = seen, seen + count, given + len(rows)
        tally.bytes_read += read.stored_bytes * seen // group.rows
        tally.bytes_read -= read.stored_bytes * before // group.rows
        tally.drop(FILTERED_ROWS, count - len(rows))
        yield read.first_span, rows
        if read.limit is not None and given >= read.limit:
            return
    _require_rows(seen, group.rows)


def _tables(read: _Read, opened: Opened, number: int, size: int) -> Iterator[tuple[Any, int]]:
    if not read.decoder.columns:
        rows = read.groups[number].rows
        return ((None, min(size, rows - start)) for start in range(0, rows, size))
    reader = open_reader(opened.source(), metadata=read.footer.metadata, buffer_size=BUFFER_BYTES)
    batches = reader.iter_batches(size, [number], read.decoder.columns, use_threads=False)
    return ((batch, batch.num_rows) for batch in batches)


def _require_rows(found: int, declared: int) -> None:
    if found != declared:
        raise pa.ArrowInvalid(f"it has {found:,} rows where the footer says {declared:,}")


class _Footers:
    """The footers that this process used last. A shuffle comes back to each file many times."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[Any, str], Footer] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, pinned: Pinned) -> Footer | None:
        with self._lock:
            if footer := self._kept.get(key := (pinned.file, pinned.digest)):
                self._kept.move_to_end(key)
            return footer

    def add(self, pinned: Pinned, data: Any) -> Footer:
        if digest_of(data) != pinned.digest:
            raise changed_error(pinned.file)
        footer = parse_footer(pinned.file, data)
        with self._lock:
            if self._kept.setdefault((pinned.file, pinned.digest), footer) is footer:
                self._bytes += footer.length
            while self._bytes > KEPT_FOOTER_BYTES and len(self._kept) > 1:
                self._bytes -= self._kept.popitem(last=False)[1].length
        return footer


_FOOTERS = _Footers()
