"""Opening: from a listing to the row groups that a feed will read."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.core.errors import DataError, FeedError, RecipeError
from feeds.formats.parquet import pruning
from feeds.formats.parquet.chunk_records import check_records
from feeds.formats.parquet.clustering import RangeSample
from feeds.formats.parquet.columns import FileExample, UnitedColumn, is_chosen, unite
from feeds.formats.parquet.families import FileFamily
from feeds.formats.parquet.file_schema import FileSchema
from feeds.formats.parquet.filters import RowFilter, bind
from feeds.formats.parquet.footer import FORMAT_ERRORS, BadFile, Footer, one_line, read_footers
from feeds.formats.parquet.listing import Listing
from feeds.formats.parquet.partitions import Partitions, Values, find_partitions, typed
from feeds.formats.parquet.table_columns import TableColumns
from feeds.order.arrays import Array
from feeds.storage.base import File, Range
from feeds.storage.stores import Stores

FILTERED_ROWS = "filter="
FILTERED_FILES = "files that filter= ruled out"
BAD_FILES = "unreadable files"
MAX_SPREAD = 1.1


class CatalogFile(NamedTuple):
    """What a task needs to know of a file."""

    file: File
    footer_length: int
    digest: str
    partition: Values
    tail_checksum: int


@dataclass(frozen=True, kw_only=True)
class ParquetOptions:
    columns: tuple[str, ...] | None
    filter: pc.Expression | None
    skips_bad_files: bool = False
    sort_paths: bool = True
    partition_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    snapshot: str | None = None
    call: str = "read_parquet"
    table: TableColumns | None = None  # of the Delta Lake or Iceberg table that the files are of


@dataclass
class Catalog:
    files: list[CatalogFile] = field(default_factory=list)
    chunks: Array = field(default_factory=lambda: np.zeros((0, 6), np.int64))  # see _chunks_of
    columns: dict[str, UnitedColumn] = field(default_factory=dict)
    row_filter: RowFilter | None = None
    dropped: Counter[str] = field(default_factory=Counter)
    bad: list[BadFile] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)  # the paths of files that are not Parquet
    metadata: dict[str, str] = field(default_factory=dict)
    sorted_columns: list[str] = field(default_factory=list)
    lost_indexes: dict[str, str] = field(default_factory=dict)  # a file for each, by name
    warnings: list[str] = field(default_factory=list)  # about the paths and folders
    order_warning: str | None = None


def build_catalog(
    listing: Listing,
    stores: Stores,
    options: ParquetOptions,
    skipped: set[str],
    partitions: Partitions | None = None,
) -> Catalog:
    """`skipped` are the paths that an earlier opening found bad; they may be whole by now."""
    partitions = partitions or find_partitions(listing, stores, options.partition_types)
    files = [file for file in listing.files if file.path not in skipped]
    keys = list(partitions.types)
    while True:
        kept = files
        if options.filter is not None and keys:
            kept = _in_matching_folders(files, stores, options, partitions, keys)
        # With no folder left, a file still has to tell the columns.
        sample = [] if kept else [footer.file for footer in _first_footer(files, stores)]
        builder = _CatalogBuilder(listing, options, partitions, len(kept or sample))
        builder.read(kept or sample, stores)
        # A file's own column wins over its folder's, so those keys can rule nothing out.
        stored = [key for key in keys if key in builder.stored_names()]
        if not stored or len(kept) == len(files):
            break
        keys = [key for key in keys if key not in stored]
    catalog = builder.finish()
    if not kept:
        catalog.chunks, catalog.files = catalog.chunks[:0], []
        catalog.dropped.clear()
    catalog.bad += [BadFile(path, "it was bad when the snapshot was made") for path in skipped]
    catalog.dropped += Counter(
        {FILTERED_FILES: len(files) - len(kept), BAD_FILES: len(catalog.bad)}
    )
    return catalog


class _CatalogBuilder:
    """Keeps a few numbers of each footer, and not the footer."""

    def __init__(
        self, listing: Listing, options: ParquetOptions, partitions: Partitions, files: int
    ) -> None:
        self._listing, self._options, self._partitions = listing, options, partitions
        self._catalog = Catalog(warnings=[*listing.warnings], order_warning=listing.order_warning)
        self._ranges = RangeSample(files)
        self._chunks: list[Array] = []
        self._families: dict[tuple[FileSchema, tuple[str, ...]], FileFamily] = {}

    def read(self, files: Sequence[File], stores: Stores) -> None:
        catalog = self._catalog
        with closing(read_footers(files, stores)) as footers:
            for footer in footers:
                bad = footer if isinstance(footer, BadFile) else self._add(footer)
                if bad and self._options.table:
                    raise DataError(f"{bad} Restore it, or read another version of the table.")
                if bad and not bad.is_parquet and bad.path in self._listing.unsure:
                    catalog.foreign.append(bad.path)
                elif bad and self._options.skips_bad_files:
                    catalog.bad.append(bad)
                elif bad:
                    raise DataError(f'{bad} Replace it, or leave it out with on_bad_file="skip".')

    def stored_names(self) -> set[str]:
        return {name for schema, _ in self._families for name in schema.leaves}

    def finish(self) -> Catalog:
        catalog = self._catalog
        if not catalog.files:
            others = [*map(str, catalog.bad), *(f"{path} is not one." for path in catalog.foreign)]
            where = self._listing.root or "the paths given"
            raise DataError(f"There is no readable Parquet file in {where}. {' '.join(others[:3])}")
        examples = [family.example for family in self._families.values()]
        catalog.columns = unite([*_declared(self._options), *examples])
        catalog.chunks = np.concatenate(self._chunks)
        keys = self._partitions.types.keys() - self.stored_names()
        used = (catalog.files[number].partition for number in np.unique(catalog.chunks[:, 0]))
        catalog.sorted_columns = self._ranges.sorted_columns(used, keys)
        catalog.warnings += [
            text
            for key, text in self._partitions.warnings.items()
            if key in keys and is_chosen(key, [key], self._options.columns)
        ]
        if stored := self._options.partition_types.keys() & self.stored_names():
            raise RecipeError(
                f"partition_types names {min(stored)!r}, but the files store that column, and "
                "their type wins. Leave it out of partition_types, and use cast."
            )
        if self._options.filter is not None:
            catalog.row_filter = bind(
                self._options.filter,
                catalog.columns,
                self._partitions.other_type,
                self._options.call,
            )
            # Folders alone decide a filter that reads no stored column.
            paths = catalog.row_filter.paths.keys()
            if paths and not paths & self.stored_names() and self._folders_decide(catalog):
                catalog.row_filter = None
        return catalog

    def _folders_decide(self, catalog: Catalog) -> bool:
        assert catalog.row_filter
        try:
            arrays = {
                key: typed((entry.partition.get(key) for entry in catalog.files), kind)
                for key, kind in catalog.row_filter.kinds.items()
            }
            return len(catalog.row_filter.kept(arrays, len(catalog.files))) == len(catalog.files)
        except pa.ArrowException:
            return False

    def _add(self, footer: Footer) -> BadFile | None:
        catalog, partition = self._catalog, self._partitions.values[footer.file.path]
        footer = table.renamed(footer) if (table := self._options.table) else footer
        key = (footer.schema, tuple(partition))
        family = self._families.get(key) or FileFamily(
            footer, self._partitions, self._options.columns, self._options.filter
        )
        try:
            check_records(footer.metadata, footer.file.size, family.fetched_columns)
            chunks = _chunks_of(footer, len(catalog.files), family.read_columns)
            family.add(footer)
        except BadFile as bad:
            return bad
        except FORMAT_ERRORS as error:
            return BadFile(footer.file.path, f"its footer is unreadable ({one_line(error)})")
        if len(family.fetched_columns) > len(family.read_columns):
            chunks[:, 4:] = 0
        possible = family.may_match(footer, partition, chunks[:, 1].tolist())
        self._ranges.add(footer, chunks[possible, 1].tolist(), family.scalars)
        for name in footer.indexes:
            if name not in footer.schema.leaves and len(chunks):
                catalog.lost_indexes.setdefault(name, footer.file.path)
        catalog.dropped[FILTERED_ROWS] += int(chunks[~possible, 2].sum())
        if not catalog.files:
            catalog.metadata = _metadata(footer)
        self._families[key] = family
        self._chunks.append(chunks[possible])
        catalog.files.append(
            CatalogFile(footer.file, footer.length, footer.digest, partition, footer.tail_checksum)
        )
        return None


def _chunks_of(footer: Footer, file: int, columns: list[int]) -> Array:
    """(file, row group, rows, decoded bytes, start, stop) for each row group that has rows."""
    groups = (footer.group(number, columns) for number in range(footer.metadata.num_row_groups))
    chunks = [
        (file, number, group.rows, max(group.nbytes, group.rows), *_one_range(group.ranges))
        for number, group in enumerate(groups)
        if group.rows
    ]
    return np.array(chunks, np.int64).reshape(-1, 6)


def _one_range(ranges: list[Range]) -> Range:
    """A range that holds these and little else, or (0, 0)."""
    if not ranges:
        return 0, 0
    starts, stops = zip(*ranges, strict=True)
    is_tight = max(stops) - min(starts) <= MAX_SPREAD * (sum(stops) - sum(starts))
    return (min(starts), max(stops)) if is_tight else (0, 0)


def _in_matching_folders(
    files: list[File],
    stores: Stores,
    options: ParquetOptions,
    partitions: Partitions,
    keys: list[str],
) -> list[File]:
    guesses = _guessed_columns(files, stores, {key: partitions.types[key] for key in keys})
    for columns in [unite(_declared(options))] if options.table else guesses:
        with suppress(FeedError):
            row_filter = bind(options.filter, columns, partitions.other_type)
            folders = {id(values): values for values in partitions.values.values()}
            known = [pruning.folder_cases(row_filter, v, keys) for v in folders.values()]
            possible = dict(zip(folders, pruning.may_match(row_filter, known), strict=True))
            return [file for file in files if possible[id(partitions.values[file.path])]]
    return files


def _declared(options: ParquetOptions) -> list[FileExample]:
    """A table's own schema, which has the columns that no file holds yet."""
    return [FileExample(options.table.as_file(), {}, "its schema")] if options.table else []


def _guessed_columns(
    files: list[File], stores: Stores, keys: Mapping[str, pa.DataType]
) -> Iterator[dict[str, UnitedColumn]]:
    """The folders' columns; for a filter that needs more, with those of the last or first file."""
    own = {key: UnitedColumn((key,), kind, is_folder_key=True) for key, kind in keys.items()}
    yield own
    for order in (files[::-1], files):
        for footer in _first_footer(order, stores):
            yield unite([FileExample(footer.schema, {}, "")]) | own


def _first_footer(files: Sequence[File], stores: Stores) -> list[Footer]:
    with closing(read_footers(files, stores)) as footers:
        return next(([footer] for footer in footers if isinstance(footer, Footer)), [])


def _metadata(footer: Footer) -> dict[str, str]:
    pairs = (footer.metadata.metadata or {}).items()
    return {
        key.decode(errors="replace"): value.decode(errors="replace")
        for key, value in pairs
        if key != b"ARROW:schema"
    }
