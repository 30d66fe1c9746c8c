"""A version of a Delta Lake table, from deltalake."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from feeds.core.errors import DataError, missing_extra
from feeds.formats.parquet.partitions import Values
from feeds.formats.tables.source import TableVersion, as_text, library_errors, s3_settings
from feeds.storage.places import full_path, is_url, joined

KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint"),
    *("vacuumProtocolCheck", "variantType"),
}
S3_NAMES = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "anon": "aws_skip_signature",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
}


def delta_version(
    uri: str,
    version: int | None,
    storage_options: Mapping[str, Any] | None,
    log_options: Mapping[str, str] | None,
) -> TableVersion:
    try:
        from deltalake import DeltaTable
    except ImportError:
        raise missing_extra("read_delta", "deltalake", "delta") from None
    settings = s3_settings(storage_options, S3_NAMES) if uri.startswith("s3") else {}
    if settings.get("aws_endpoint_url", "").startswith("http://"):
        settings["allow_http"] = "true"
    with library_errors(uri, "Check the path and the version; log_options= go to deltalake."):
        table = DeltaTable(uri, version, storage_options={**settings, **(log_options or {})})
        _require_readable(table, uri)
        keys = table.metadata().partition_columns
        added = pa.table(table.get_add_actions(flatten=True))
        added = added.sort_by([("modification_time", "ascending"), ("path", "ascending")])
        values = {key: as_text(added[f"partition.{key}"]) for key in keys} if len(added) else {}
        files: dict[str, Values] = {
            _place(uri, path): {key: values[key][number] for key in keys}
            for number, path in enumerate(added["path"].to_pylist())
        }
        return TableVersion(
            call="read_delta",
            where=uri,
            argument=f"version={table.version()}",
            schema=pa.schema(table.schema().to_arrow()),
            files=files,
        )


def _require_readable(table: Any, uri: str) -> None:
    features = set(table.protocol().reader_features or ())
    if unknown := features - KNOWN_FEATURES:
        raise DataError(
            f"{uri} uses the Delta feature {min(unknown)}, which feeds cannot read. Export the "
            "table to Parquet."
        )
    if "deletionVectors" in features and any(map(len, pa.table(table.deletion_vectors()).columns)):
        raise DataError(
            f"{uri} has deletion vectors, which feeds does not apply. Rewrite its files with "
            "REORG TABLE ... APPLY (PURGE), or read a version that has none."
        )


def _place(uri: str, path: str) -> str:
    """The log holds URLs: relative ones, or whole ones in a shallow clone."""
    if not is_url(path):
        return joined(uri, unquote(path))
    return full_path(path if path.startswith("file:") else unquote(path), "read_delta")
