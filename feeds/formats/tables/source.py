"""One version of a table, as Parquet files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from feeds.columns.arrow import plain_type
from feeds.core.errors import DataError, FeedError, StorageError
from feeds.formats.parquet.catalog import Catalog, ParquetOptions, build_catalog
from feeds.formats.parquet.footer import one_line
from feeds.formats.parquet.listing import Listing
from feeds.formats.parquet.partitions import Partitions, Values
from feeds.formats.parquet.source import ParquetSource
from feeds.formats.parquet.table_columns import TableColumns
from feeds.storage.ahead import read_ahead
from feeds.storage.stores import Stores


@dataclass(frozen=True, kw_only=True)
class TableVersion:
    call: str
    where: str
    argument: str  # that chooses this version, such as "version=3"
    schema: pa.Schema  # with the marks that TableColumns goes by
    files: dict[str, Values]  # in the order of reading, with their partition values as text


class TableSource(ParquetSource):
    def __init__(self, version: TableVersion, stores: Stores, options: ParquetOptions) -> None:
        self._version = version
        options = replace(options, table=TableColumns(version.schema))
        super().__init__([version.where], stores, options)
        arguments = filter(None, [repr(version.where), version.argument, self.selection])
        self.label = f"{version.call}({', '.join(arguments)})"
        self.changed_remedy = (
            f"The table has changed. Pass the {version.argument.partition('=')[0]}= that the first "
            "run read; printing a feed shows it."
        )

    def _open(self, paths: Any) -> tuple[Catalog, int]:
        version, stores, files = self._version, self._stores, []
        if not version.files:
            raise DataError(f"{version.where} has no rows at {version.argument}.")
        for path, file in read_ahead(version.files, lambda path: stores[path].stat(path)):
            if file is None:
                raise DataError(
                    f"{version.where} needs {path} at {version.argument}, and it is gone. If old "
                    "files were cleaned up, read a newer version."
                )
            files.append(file)
        # A key that only some files are partitioned by is stored in them all.
        keys = [n for n in version.schema.names if all(n in v for v in version.files.values())]
        partitions = Partitions(
            {key: plain_type(version.schema.field(key).type) for key in keys},
            {path: {key: values[key] for key in keys} for path, values in version.files.items()},
            {},
        )
        order = (
            f"{version.where} is a table, whose files have no order of their own. Where the order "
            "of rows matters, export them sorted, and read that with read_parquet."
        )
        listing = Listing(version.where, files, set(), True, [], order if files[1:] else None)
        catalog = build_catalog(listing, stores, self._options, set(), partitions)
        for column in catalog.columns.values():  # the table says what its files' types mean
            column.stored_as.clear()
        return catalog, 0


def as_text(values: pa.Array) -> list[Any]:
    """Partition values, in the form that folders' names have."""
    texts: list[Any] = values.cast(pa.string()).to_pylist()
    return texts


def s3_settings(options: Mapping[str, Any] | None, names: Mapping[str, str]) -> dict[str, str]:
    """Those of s3fs's options that a table's library has `names` for."""
    given = {**(options or {}).get("client_kwargs", {}), **(options or {})}
    return {name: str(given[own]) for own, name in names.items() if given.get(own)}


@contextmanager
def library_errors(where: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except FeedError:
        raise
    except Exception as error:
        kind = StorageError if isinstance(error, ConnectionError | TimeoutError) else DataError
        raise kind(f"Cannot open the table {where}: {one_line(error)}. {remedy}") from error
