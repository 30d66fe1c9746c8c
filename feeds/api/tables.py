"""Feeds of Delta Lake and Iceberg tables."""

from collections.abc import Iterable, Mapping
from typing import Any

from feeds.api.feed import Feed
from feeds.api.parquet import Path, feed_of
from feeds.core.errors import whole_number
from feeds.core.schema import column_names
from feeds.formats.parquet.catalog import ParquetOptions
from feeds.formats.parquet.filters import as_expression
from feeds.formats.tables.delta import delta_version
from feeds.formats.tables.iceberg import iceberg_version
from feeds.formats.tables.source import TableSource
from feeds.storage.places import full_path
from feeds.storage.stores import Stores


def read_delta(
    uri: Path,
    *,
    version: int | None = None,
    columns: str | Iterable[str] | None = None,
    filter: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    log_options: Mapping[str, str] | None = None,
) -> Feed:
    """A feed of one version of a Delta Lake table; by default, of the newest one now.

    `columns`, `filter` and `storage_options` are as in `read_parquet`. `log_options` go to
    deltalake, which reads the log.
    """
    options, stores = _options("read_delta", columns, filter), Stores(storage_options)
    number = None if version is None else whole_number("version", version, least=0)
    found = delta_version(full_path(uri, "read_delta"), number, storage_options, log_options)
    return feed_of(TableSource(found, stores, options))


def read_iceberg(
    table: Any,
    *,
    snapshot_id: int | None = None,
    columns: str | Iterable[str] | None = None,
    filter: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Feed:
    """A feed of one snapshot of an Iceberg table; by default, of the current one now.

    `table` is pyiceberg's, or the path of a `.metadata.json` file. The other arguments are as in
    `read_parquet`.
    """
    options, stores = _options("read_iceberg", columns, filter), Stores(storage_options)
    return feed_of(
        TableSource(iceberg_version(table, snapshot_id, storage_options), stores, options)
    )


def _options(call: str, columns: Any, filter: Any) -> ParquetOptions:
    return ParquetOptions(
        call=call,
        columns=None if columns is None else column_names(columns, call),
        filter=as_expression(filter, call),
    )
