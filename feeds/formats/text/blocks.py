"""A text file as blocks of whole records. States count in chunks, so the cuts must never change."""

import re
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import pyarrow as pa

from feeds.core.errors import DataError
from feeds.formats.parquet.footer import one_line
from feeds.formats.text.dialect import Data, Dialect, Header
from feeds.storage.base import File, Opened
from feeds.storage.stores import Stores

CHUNK_BYTES = 4 << 20
OVERHANG_BYTES = 64 << 10  # fetched with a chunk, in the hope that its last line ends there
MAX_RECORD_BYTES = 256 << 20
MAX_COUNTED_BYTES = 1 << 30  # read again, to number a bad line
LINE_END = re.compile(b"\n")
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4"}


class TextChunk(NamedTuple):
    """The lines of a file that start at or after `start`, and before `stop`."""

    file: File
    start: int
    stop: int
    header: Header  # for all but the file's first block


class Block(NamedTuple):
    data: Data
    file: File
    start: int  # in the unpacked UTF-8 text
    header: Header


@dataclass(frozen=True)
class Blocks:
    dialect: Dialect
    stores: Stores

    def codec(self, file: File) -> str | None:
        return self.dialect.compression or CODECS.get(f".{file.path.rpartition('.')[2].lower()}")

    def is_stream(self, file: File) -> bool:
        """Whether it can only be read from its start."""
        return bool(self.codec(file)) or self.dialect.encoding != "utf-8"

    def chunks(self, file: File) -> list[TextChunk]:
        if self.is_stream(file) or file.size <= CHUNK_BYTES:
            return [TextChunk(file, 0, file.size, None)]
        with closing(self._stream(file)) as blocks:
            header = self._header(next(blocks))
            starts = list(range(0, file.size, CHUNK_BYTES))
            if self.dialect.records_span_lines:  # only the text before a line end tells what it is
                starts = [0, *(block.start for block in blocks)]
        stops = [*starts[1:], file.size]
        return [TextChunk(file, a, b, header) for a, b in zip(starts, stops, strict=True)]

    def start(self, chunk: TextChunk) -> Iterator[Block]:
        """The chunk's blocks. Unless it is a stream, its bytes are on their way from now on."""
        file = chunk.file
        if self.is_stream(file):
            return self._with_header(file)
        store, first = self.stores[file.path], max(chunk.start - 1, 0)
        wanted = (first, min(chunk.stop + OVERHANG_BYTES, file.size))
        opened = store.open(file, [[wanted]], streamed=False)

        def blocks() -> Iterator[Block]:
            data, last = _read(opened, *wanted), chunk.stop - 1 - first
            begin = _after_line(data[:last], 0) if chunk.start else 0
            if chunk.start and not begin:  # a long line passes through it
                return
            while not (end := _after_line(data, last)) and first + len(data) < file.size:
                _require_short(file, chunk.stop, len(data) - last)
                stop = min(first + 2 * len(data), file.size)
                more = store.fetch(file, first + len(data), stop, keep=True).result()
                data = memoryview(b"".join([data, more]))
            header = chunk.header if chunk.start else None
            yield Block(data[begin : end or None], file, first + begin, header)

        return blocks()

    def parsed(self, block: Block, parse: Callable[[Data, Header], pa.Table]) -> pa.Table:
        """The block's table, or an error that names the first bad line."""

        def failure(data: bytes) -> str | None:
            try:
                parse(data, block.header)
            except pa.ArrowException as error:
                is_early = "Empty CSV" in str(error) or "Could not skip" in str(error)
                return None if is_early else one_line(error)
            return None

        try:
            return parse(block.data, block.header)
        except pa.ArrowException as error:
            if isinstance(error, MemoryError):
                raise
            reason = one_line(error)
        text = bytes(block.data)
        ends = list(accumulate(len(line) + 1 for line in text.split(b"\n")))

        def records(end: int) -> bytes:
            return text[: self.dialect.whole_records(text[:end])]

        line = bisect_left(ends, True, key=lambda end: failure(records(end)) is not None)
        if line < len(ends):
            reason = failure(records(ends[line])) or reason
        else:
            line = text.count(b"\n", 0, self.dialect.whole_records(text))
        raise DataError(
            f"Cannot read {block.file.path}, {self._place(block, line + 1)}: "
            f"{_without_row(reason)}. {self.dialect.remedy(reason)}"
        )

    def _place(self, block: Block, line: int) -> str:
        if block.start > MAX_COUNTED_BYTES:
            return f"line {line:,} of those from byte {block.start:,} on"
        for earlier in self._stream(block.file) if block.start else ():
            if earlier.start >= block.start:
                break
            line += bytes(earlier.data).count(b"\n", 0, block.start - earlier.start)
        return f"line {line:,}"

    def _header(self, first: Block) -> Header:
        found: list[Header] = []
        self.parsed(first, lambda data, _: found.append(self.dialect.header(data)))
        return found[0]

    def _with_header(self, file: File) -> Iterator[Block]:
        first, header = None, None
        for block in self._stream(file):
            if first and header is None:
                header = self._header(first)
            first = first or block
            yield block._replace(header=header)

    def _stream(self, file: File) -> Generator[Block, None, None]:
        start, data = 0, b""
        with closing(
            self.stores[file.path].open(file, [[(0, file.size)]], streamed=True)
        ) as opened:
            try:
                stream = opened.source()
                if codec := self.codec(file):
                    stream = pa.CompressedInputStream(stream, codec)
                stream = pa.transcoding_input_stream(stream, self.dialect.encoding, "utf-8")
                while more := stream.read(max(CHUNK_BYTES, len(data))):
                    opened.check()
                    data += more
                    if end := self.dialect.whole_records(data):
                        yield Block(memoryview(data)[:end], file, start, None)
                        start, data = start + end, data[end:]
                    _require_short(file, start, len(data))
                opened.check()
            except (pa.ArrowException, OSError, UnicodeError) as error:
                opened.check(error)
                raise DataError(
                    f"Cannot read {file.path}: {one_line(error)}. It is cut short or damaged, or "
                    "needs another compression= or encoding=."
                ) from None
        if data:
            yield Block(data, file, start, None)


def _read(opened: Opened, start: int, stop: int) -> memoryview:
    """On the thread that parses. Each thread that read for it would keep memory of its own."""
    with closing(opened):
        try:
            (source := opened.source()).seek(start)
            data = source.read_buffer(stop - start)
        except (pa.ArrowException, OSError) as error:
            opened.check(error)
            raise
        opened.check()
    return memoryview(data).cast("B")


def _after_line(data: Data, place: int) -> int:
    """Where the line after the one at `place` starts; 0 if that one has no end."""
    found = LINE_END.search(data, place)
    return found.end() if found else 0


def _require_short(file: File, start: int, length: int) -> None:
    if length > MAX_RECORD_BYTES:
        raise DataError(
            f"{file.path} has a record of over {MAX_RECORD_BYTES >> 20} MB near byte {start:,}. "
            "Check that its lines end in a line feed, and that its quotes are closed."
        )


def _without_row(reason: str) -> str:
    """pyarrow counts rows from the start of the block."""
    return re.sub(r"Row #\d+: |\.? in row \d+$", "", reason)
