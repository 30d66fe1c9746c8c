"""A snapshot of an Iceberg table, from pyiceberg."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import pyarrow as pa

from feeds.core.errors import DataError, RecipeError, missing_extra
from feeds.formats.parquet.partitions import Values
from feeds.formats.parquet.patterns import natural_order
from feeds.formats.parquet.table_columns import FIELD_ID, OTHER_NAMES
from feeds.formats.tables.source import TableVersion, as_text, library_errors, s3_settings
from feeds.storage.places import full_path

S3_NAMES = {
    "key": "s3.access-key-id",
    "secret": "s3.secret-access-key",
    "token": "s3.session-token",
    "anon": "s3.anonymous",
    "endpoint_url": "s3.endpoint",
    "region_name": "s3.region",
}
REMEDY = (
    "Give a table from a pyiceberg catalog, the path of a .metadata.json file, or a folder that "
    "has metadata/version-hint.text."
)


def iceberg_version(
    table: Any, snapshot_id: int | None, storage_options: Mapping[str, Any] | None
) -> TableVersion:
    try:
        from pyiceberg.table import StaticTable, Table
    except ImportError:
        raise missing_extra("read_iceberg", "pyiceberg", "iceberg") from None
    if isinstance(table, str | PathLike):
        path = full_path(table, "read_iceberg")
        with library_errors(path, REMEDY):
            table = StaticTable.from_metadata(path, s3_settings(storage_options, S3_NAMES))
    if not isinstance(table, Table):
        raise RecipeError(f"read_iceberg cannot read {table!r:.80}. {REMEDY}")
    where = table.location()
    with library_errors(where, "Check the snapshot, and the catalog's credentials."):
        scan = table.scan(snapshot_id=snapshot_id)
        schema, snapshot = scan.projection(), scan.snapshot()
        tasks = sorted(scan.plan_files(), key=lambda task: natural_order(task.file.file_path))
        arrow = _with_other_names(schema.as_arrow(), table.name_mapping())
        fields = {own.field_id: field for own, field in zip(schema.fields, arrow, strict=True)}
        for name in (own.name for own in schema.fields if own.initial_default is not None):
            raise DataError(
                f"column {name!r} of {where} has a default for old rows, which feeds does not "
                "apply. Export the table to Parquet."
            )
        return TableVersion(
            call="read_iceberg",
            where=where,
            argument=f"snapshot_id={snapshot and snapshot.snapshot_id}",
            schema=arrow,
            files={_path(task, where): _partition(task.file, table, fields) for task in tasks},
        )


def _path(task: Any, where: str) -> str:
    path: str = task.file.file_path
    if task.delete_files:
        raise DataError(
            f"{where} has delete files, which feeds does not apply. Compact the table with "
            "rewrite_data_files, or read a snapshot that has none."
        )
    if task.file.file_format.name != "PARQUET":
        raise DataError(f"{path} of {where} is not Parquet. Rewrite the table's files as Parquet.")
    # Iceberg's locations look like URLs, but a % in them is a part of the name.
    return full_path(path.replace("%", "%25") if path.startswith("file:") else path, "read_iceberg")


def _partition(file: Any, table: Any, fields: Mapping[int, pa.Field]) -> Values:
    """The columns that the file is partitioned by as they are. An imported file may lack them."""
    values: Values = {}
    for place, key in enumerate(table.specs()[file.spec_id].fields):
        field = fields.get(key.source_id)
        if field is not None and str(key.transform) == "identity" and _has_text(field.type):
            (values[field.name],) = as_text(pa.array([file.partition[place]], field.type))
    return values


def _has_text(kind: pa.DataType) -> bool:
    is_bytes = "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType)
    return not is_bytes and not pa.types.is_time(kind)


def _with_other_names(schema: pa.Schema, mapping: Any) -> pa.Schema:
    """Imported files have no field ids, and the table's name mapping stands in for them."""
    names = {str(one.field_id).encode(): "\0".join(one.names) for one in mapping or ()}
    return pa.schema(
        f.with_metadata({**f.metadata, OTHER_NAMES: names.get(f.metadata[FIELD_ID], f.name)})
        for f in schema
    )
