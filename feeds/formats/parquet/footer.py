"""A file's footer: fetching it, and what it says about columns and row groups."""

import hashlib
import zlib
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from feeds.core.errors import DataError
from feeds.formats.parquet.chunk_records import statistics_of
from feeds.formats.parquet.file_schema import FileSchema, file_schema_of
from feeds.formats.parquet.pandas_index import named_ranges
from feeds.storage.ahead import read_ahead
from feeds.storage.base import File, Range
from feeds.storage.stores import Stores

MAGIC, ENCRYPTED_MAGIC = b"PAR1", b"PARE"
TRAILER = 8  # the footer's length and the magic
TAIL_BYTES = 4 << 10  # before the footer; they come with it, and go into the checksum
FIRST_GUESS, LARGEST_GUESS = 8 << 10, 2 << 20
MAX_FOOTER_BYTES = 256 << 20
MAX_DEPTH = 64
MAX_GROUP_ROWS = 2**31 - 1
MAX_GROUP_BYTES = 1 << 40
# What pyarrow and the extension types that it calls raise for a file's contents.
FORMAT_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError, IndexError)
# Older releases of pyarrow have no such limit.
_DEPTH_LIMIT = {"schema_depth_limit": MAX_DEPTH}
if "schema_depth_limit" not in pq.ParquetReader.open.__doc__:
    _DEPTH_LIMIT = {}


class BadFile(DataError):
    """The file's contents are at fault."""

    def __init__(self, path: str, reason: str, *, is_parquet: bool = True) -> None:
        super().__init__(path, reason)
        self.path, self.reason, self.is_parquet = path, reason, is_parquet

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}."


class RowGroup(NamedTuple):
    """Some columns of a row group."""

    rows: int
    nbytes: int  # about the decoded size
    ranges: list[Range]


@dataclass(frozen=True, eq=False)
class Footer:
    file: File
    length: int  # with the trailer
    digest: str
    metadata: pq.FileMetaData
    schema: FileSchema
    indexes: dict[str, range]  # as pandas noted them, whether or not they fit the rows
    tail_checksum: int

    @cached_property
    def first_rows(self) -> list[int]:
        """Where each row group starts in the file."""
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        return [0, *accumulate(group.num_rows for group in groups)]

    @cached_property
    def fine_times(self) -> list[int]:
        """The INT96 columns that may hold nanoseconds. Spark's never do."""
        if not self.schema.times or b"org.apache.spark.version" in (self.metadata.metadata or ()):
            return []
        stored = self.metadata.schema
        alone = (n for n in self.schema.times if not any(n in w for w in self.schema.wholes))
        return [n for n in alone if stored.column(n).physical_type == "INT96"]

    def group(self, number: int, columns: Iterable[int]) -> RowGroup:
        """Raises BadFile where the sizes cannot be true. `check_records` must have passed."""
        group = self.metadata.row_group(number)
        rows, nbytes, ranges = group.num_rows, 0, []
        if not 0 <= rows <= MAX_GROUP_ROWS or group.num_columns != len(self.schema.cell_bytes):
            raise self._absurd(number, f"{rows:,} rows in {group.num_columns} columns")
        for index in columns if rows else ():
            column = group.column(index)
            start, cells = column.data_page_offset, column.num_values
            if 0 < (dictionary := column.dictionary_page_offset or 0) < start:
                start = dictionary
            stop = start + column.total_compressed_size
            if not 0 <= start <= stop <= self.file.size:
                raise self._absurd(number, f"bytes {start:,} to {stop:,} of {self.file.size:,}")
            if cells < rows:
                raise self._absurd(number, f"{rows:,} rows for {cells:,} values")
            ranges.append((start, stop))
            nbytes += cells * self.schema.cell_bytes[index] or self._text_bytes(index, column)
        if nbytes > MAX_GROUP_BYTES:
            raise self._absurd(number, f"{nbytes:,} bytes")
        return RowGroup(rows, nbytes, ranges)

    def _text_bytes(self, index: int, column: pq.ColumnChunkMetaData) -> int:
        # A dictionary hides how long the values are; the least and the greatest give a hint.
        stats = statistics_of(self.metadata, index, column) if column.has_dictionary_page else None
        typical = min(len(stats.min_raw), len(stats.max_raw)) if stats and stats.has_min_max else 0
        cells: int = column.num_values
        return max(int(column.total_uncompressed_size), cells * typical) + 8 * cells

    def _absurd(self, number: int, claim: str) -> BadFile:
        return BadFile(self.file.path, f"its footer is damaged: row group {number} claims {claim}")


def open_reader(source: Any, int96_unit: str = "us", **options: Any) -> pq.ParquetReader:
    reader = pq.ParquetReader()
    reader.open(
        source,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,  # nanoseconds wrap around outside 1677 to 2262
        page_checksum_verification=True,
        **_DEPTH_LIMIT,
        **options,
    )
    return reader


def digest_of(footer: Any) -> str:
    return hashlib.sha256(footer).hexdigest()[:24]


def parse_footer(file: File, data: Any, tail: Any = b"") -> Footer:
    """`data` is the footer and the trailer, and `tail` what comes before them."""
    try:
        reader = open_reader(pa.BufferReader(data))
        metadata = reader.metadata
        if not _DEPTH_LIMIT and max(map(len, reader.column_paths), default=0) >= MAX_DEPTH:
            raise ValueError("its schema is nested too deeply")
        indexes = named_ranges((metadata.metadata or {}).get(b"pandas", b""))
        # Arrow keeps pandas' note on a table whose rows it has cut or joined.
        names = tuple(n for n, values in indexes.items() if len(values) == metadata.num_rows)
        schema = file_schema_of(reader.schema_arrow, names)
        if len(schema.cell_bytes) != metadata.num_columns:
            raise ValueError("its two schemas differ")
    except FORMAT_ERRORS as error:
        raise BadFile(file.path, f"its footer is unreadable ({one_line(error)})") from None
    return Footer(file, len(data), digest_of(data), metadata, schema, indexes, zlib.crc32(tail))


def read_footers(files: Sequence[File], stores: Stores) -> Generator[Footer | BadFile, None, None]:
    """In order. Each takes one request once the first has shown how long footers are."""
    guess = FIRST_GUESS

    def tail(file: File) -> Future[Any]:
        return stores[file.path].fetch(file, max(file.size - guess - TAIL_BYTES, 0), file.size)

    for some in (files[:1], files[1:]):
        for file, data in read_ahead(some, tail):
            try:
                length = _footer_length(file, data, stores)
                if (wanted := min(length + TAIL_BYTES, file.size)) > len(data):
                    rest = stores[file.path].fetch(file, file.size - wanted, file.size - len(data))
                    data = b"".join([rest.result(), data])
                guess = max(guess, min(length + length // 4, LARGEST_GUESS))
                view = memoryview(data)
                yield parse_footer(file, view[-length:], view[-wanted:-length])
            except BadFile as bad:
                yield bad


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())[:300].rstrip(".")
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _footer_length(file: File, tail: Any, stores: Stores) -> int:
    trailer = bytes(tail[-TRAILER:])
    if trailer.endswith(ENCRYPTED_MAGIC):
        raise BadFile(file.path, "it is encrypted")
    if not trailer.endswith(MAGIC) or file.size < TRAILER + len(MAGIC):
        if bytes(stores[file.path].fetch(file, 0, min(file.size, 4)).result()) == MAGIC:
            raise BadFile(file.path, "it is cut short, or still being written")
        reason = "it is not a Parquet file" if file.size else "it is empty"
        raise BadFile(file.path, reason, is_parquet=False)
    length = int.from_bytes(trailer[:4], "little") + TRAILER
    if length > min(file.size, MAX_FOOTER_BYTES):
        raise BadFile(
            file.path,
            f"it has {file.size:,} bytes and claims a footer of {length:,}, where the limit is "
            f"{MAX_FOOTER_BYTES >> 20} MB",
        )
    return length
