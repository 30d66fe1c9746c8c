"""Times in the units that Parquet lacks: seconds, and dates that count milliseconds.

Arrow stores them in another unit and reads them back in that one, which changes every number. So
`write_parquet` names such columns in their field's metadata, as a JSON list.
"""

import json

import pyarrow as pa

from feeds.columns.leaves import LISTS, leaf_types

KEY = b"feeds.coarse_times"


def noted(field: pa.Field) -> pa.Field:
    names = [leaf.name for leaf in leaf_types(field) if _is_coarse(leaf.kind)]
    return field.with_metadata({KEY: json.dumps(names)}) if names else field


def noted_in(field: pa.Field) -> list[str]:
    names = json.loads((field.metadata or {}).get(KEY, b"[]"))
    return names if isinstance(names, list) else []


def restored(plain: pa.DataType) -> pa.DataType:
    """The type that was written, for the one that Arrow reads."""
    if isinstance(plain, LISTS):
        inner, size = restored(plain.value_type), getattr(plain, "list_size", None)
        return pa.large_list(inner) if size is None else pa.list_(inner, size)
    if pa.types.is_timestamp(plain):
        return pa.timestamp("s", plain.tz)
    return {pa.date32(): pa.date64(), pa.time32("ms"): pa.time32("s")}.get(plain, plain)


def _is_coarse(kind: pa.DataType) -> bool:
    if isinstance(kind, LISTS):
        return _is_coarse(kind.value_type)
    return kind == pa.date64() or (getattr(kind, "unit", "") == "s" and kind != pa.duration("s"))
