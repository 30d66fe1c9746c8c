"""The source itself. A chunk is a row group that has rows."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from feeds.core.errors import DataError
from feeds.formats.parquet import remarks
from feeds.formats.parquet.catalog import Catalog, ParquetOptions, build_catalog
from feeds.formats.parquet.checksums import checksum
from feeds.formats.parquet.chunk_records import null_count
from feeds.formats.parquet.columns import chosen_schema, type_name
from feeds.formats.parquet.decoding import WantedColumns
from feeds.formats.parquet.footer import BadFile, Footer, RowGroup, read_footers
from feeds.formats.parquet.listing import Listing, list_files
from feeds.formats.parquet.reader import GroupSpan, RowGroupReader
from feeds.formats.parquet.snapshot import BAD, Snapshot, load_snapshot
from feeds.formats.parquet.spelling import spelled, spelled_in_version_1
from feeds.formats.source import ListedSource, Manifest, Reader, Span
from feeds.storage.base import revision_of
from feeds.storage.places import is_url
from feeds.storage.stores import Stores


class ParquetSource(ListedSource):
    def __init__(self, paths: Sequence[str], stores: Stores, options: ParquetOptions) -> None:
        self._stores, self._options, snapshot = stores, options, options.snapshot
        self._catalog, self._newer_files = self._open(paths)
        self.schema = chosen_schema(self._catalog.columns, options.columns, options.call)
        self.manifest = _manifest(self._catalog)
        self.is_quick_to_read = not any(is_url(entry.file.path) for entry in self._catalog.files)
        shown = repr(paths[0]) if len(paths) == 1 else f"[{paths[0]!r} and {len(paths) - 1:,} more]"
        choices = [] if options.filter is None else [f"filter={spelled(options.filter)}"]
        if kinds := {key: type_name(kind) for key, kind in sorted(options.partition_types.items())}:
            choices.append(f"partition_types={kinds}")
        self.selection = ", ".join(choices)
        self.label = f"read_parquet({', '.join([shown, *choices])})"
        self.changed_remedy = (
            f"Check that the snapshot {snapshot} is the one that the first run made."
            if snapshot
            else f"If files were added to {shown}, pass snapshot= to read_parquet from the first "
            "run on, so that every run sees the same files."
        )

    def _open(self, paths: Sequence[str]) -> tuple[Catalog, int]:
        return _open(paths, self._stores, self._options)

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        catalog = self._catalog
        needed = [*columns, *(catalog.row_filter.paths if catalog.row_filter else ())]
        for name in needed:
            if problem := catalog.columns[name].problem:
                raise DataError(problem)
        places: dict[int, int] = {}
        reads_all = self.schema.keys() <= set(needed)
        chunks, groups = catalog.chunks[[span.chunk for span in spans]].tolist(), []
        for span, (file, number, rows, nbytes, start, stop) in zip(spans, chunks, strict=True):
            known = RowGroup(rows, nbytes, [(start, stop)]) if reads_all and stop else None
            groups.append(
                GroupSpan(places.setdefault(file, len(places)), number, span.limit, known)
            )
        kinds = {name: catalog.columns[name].kind for name in needed}
        nesting = {name: marks for name in columns if (marks := catalog.columns[name].nesting)}
        wanted = WantedColumns(
            tuple(columns), kinds, catalog.row_filter, nesting, self._options.table
        )
        return RowGroupReader(
            [catalog.files[file] for file in places], groups, wanted, self._stores
        )

    @property
    def selection_in_version_1(self) -> str:
        expression = self._options.filter
        return "" if expression is None else f"filter={spelled_in_version_1(expression)}"

    def checksum(self, chunks: Sequence[int]) -> str:
        return checksum(self._catalog, chunks, self._stores)

    @property
    def revision(self) -> str:
        return revision_of(entry.file for entry in self._catalog.files)

    def sorted_columns(self) -> list[str]:
        return [name for name in self._catalog.sorted_columns if name in self.schema]

    def order_warning(self) -> str | None:
        return self._catalog.order_warning

    @property
    def metadata(self) -> Mapping[str, object]:
        """That of the first file."""
        return self._catalog.metadata

    def warnings(self) -> list[str]:
        return list(remarks.urgent_remarks(self._catalog, self._options.columns, self.schema))

    def remarks(self) -> list[str]:
        found = [*self.warnings(), *remarks.other_remarks(self._catalog, self.schema)]
        found += filter(None, [self.order_warning()])
        if self._newer_files:
            found.append(
                f"The snapshot leaves out {self._newer_files:,} file(s). A new one would hold them."
            )
        return found

    def null_counts(self) -> Mapping[str, int]:
        """From the footers' statistics, which are read again: few feeds ever ask."""
        catalog = self._catalog
        if catalog.row_filter:
            return {}
        counts = Counter({n: 0 for n, f in self.schema.items() if not f.shape and not f.problem})
        footers = read_footers([entry.file for entry in catalog.files], self._stores)
        for entry, footer in zip(catalog.files, footers, strict=True):
            if isinstance(footer, BadFile):
                raise DataError(str(footer))
            footer = table.renamed(footer) if (table := self._options.table) else footer
            for name in list(counts):
                nulls = _nulls(footer, name, entry.partition.get(name) is None)
                if nulls is None:
                    del counts[name]
                else:
                    counts[name] += nulls
        return dict(counts)


def _open(paths: Sequence[str], stores: Stores, options: ParquetOptions) -> tuple[Catalog, int]:
    """The catalog, and how many files the snapshot leaves out."""
    snapshot = options.snapshot
    saved = load_snapshot(stores[snapshot], snapshot) if snapshot else None
    if saved is None:
        listing = list_files(paths, stores, sort_paths=options.sort_paths)
        catalog = build_catalog(listing, stores, options, set())
        chosen_schema(catalog.columns, options.columns)  # a call that fails leaves no snapshot
        if not snapshot or _snapshot(snapshot, listing, catalog).save(stores[snapshot]):
            return catalog, 0
        if (saved := load_snapshot(stores[snapshot], snapshot)) is None:
            raise DataError(f"Cannot write the snapshot {snapshot}: something else has its name.")
    listing = list_files(paths, stores, sort_paths=options.sort_paths, for_snapshot=True)
    kept, digests = saved.restrict(listing)
    skipped = {path for path, digest in digests.items() if digest == BAD}
    catalog = build_catalog(kept, stores, options, skipped)
    now = {bad.path: BAD for bad in catalog.bad} | {f.file.path: f.digest for f in catalog.files}
    for path, digest in now.items():
        if digests[path] not in (None, digest):
            raise saved.mismatch(path, "has changed")
    return catalog, sum(
        f.path not in digests and f.path not in listing.unsure for f in listing.files
    )


def _snapshot(path: str, listing: Listing, catalog: Catalog) -> Snapshot:
    digests = {bad.path: BAD for bad in catalog.bad} | {
        f.file.path: f.digest for f in catalog.files
    }
    foreign = set(catalog.foreign)
    files = (file for file in listing.files if file.path not in foreign)
    entries = {listing.name(file.path): (file.size, digests.get(file.path)) for file in files}
    return Snapshot(path, listing.root, entries)


def _manifest(catalog: Catalog) -> Manifest:
    used, numbers = np.unique(catalog.chunks[:, 0], return_inverse=True)
    digest = hashlib.sha256(np.c_[numbers, catalog.chunks[:, 1:3]].astype("<i8").tobytes())
    for entry in (catalog.files[number] for number in used):
        digest.update(json.dumps([entry.file.size, entry.digest, entry.partition]).encode())
    rows = catalog.chunks[:, 2].copy()
    return Manifest(
        rows=rows,
        nbytes=catalog.chunks[:, 3].copy(),
        identity=digest.hexdigest()[:24],
        summary=f"{len(used):,} file{'s' * (len(used) != 1)}, {rows.sum():,} rows",
        exact=catalog.row_filter is None,
        dropped=dict(+catalog.dropped),
    )


def _nulls(footer: Footer, name: str, folder_is_null: bool) -> int | None:
    leaf, rows = footer.schema.leaves.get(name), footer.first_rows[-1]
    if leaf is None:
        return rows * folder_is_null
    if pa.types.is_null(leaf.kind):
        return rows
    return null_count(footer.metadata, leaf.columns[0]) if leaf.columns else 0
