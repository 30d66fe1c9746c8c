"""A table's columns in its files, which may hold them under older names, or hold dropped ones."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import pyarrow as pa

from feeds.columns.leaves import LISTS
from feeds.formats.parquet.file_schema import FileSchema, file_schema_of
from feeds.formats.parquet.footer import Footer

# Keys of a field's metadata.
FIELD_ID = b"PARQUET:field_id"
DELTA_ID, DELTA_NAME = b"delta.columnMapping.id", b"delta.columnMapping.physicalName"
OTHER_NAMES = b"feeds.other_names"  # joined by NUL


@dataclass(frozen=True, eq=False)
class TableColumns:
    schema: pa.Schema
    _known: dict[FileSchema, FileSchema] = field(default_factory=dict)

    def as_file(self) -> FileSchema:
        return file_schema_of(self.schema, ())

    def renamed(self, footer: Footer) -> Footer:
        """With the table's names, and without what the table has dropped."""
        if (own := footer.schema) not in self._known:
            stored, leaves, names = footer.metadata.schema.to_arrow_schema(), {}, {}
            for name, leaf in own.leaves.items():
                if leaf.columns and (path := _path_now(leaf.path, stored, self.schema)):
                    names[name] = ".".join(path)
                    leaves[names[name]] = leaf._replace(path=path)
            self._known[own] = replace(own, leaves=leaves, new_names=names)
        return replace(footer, schema=self._known[own], indexes={})

    def __reduce__(self) -> tuple[type, tuple[pa.Schema]]:
        return TableColumns, (self.schema,)


def _path_now(
    path: tuple[str, ...], stored: Iterable[pa.Field], table: Iterable[pa.Field]
) -> tuple[str, ...] | None:
    names = []
    for name in path:
        old = next(one for one in stored if one.name == name)
        if (new := next((one for one in table if _is_same(old, one)), None)) is None:
            return None
        names.append(new.name)
        stored, table = _members(old.type), _members(new.type)
    return tuple(names)


def _is_same(stored: pa.Field, column: pa.Field) -> bool:
    marks, number = column.metadata or {}, (stored.metadata or {}).get(FIELD_ID)
    if number and (own := marks.get(FIELD_ID) or marks.get(DELTA_ID)):
        return bool(number == own)
    names = marks.get(DELTA_NAME) or marks.get(OTHER_NAMES) or column.name.encode()
    return stored.name.encode() in names.split(b"\0")


def _members(kind: pa.DataType) -> list[pa.Field]:
    if isinstance(kind, pa.BaseExtensionType):
        return _members(kind.storage_type)
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    if isinstance(kind, LISTS):
        return _members(kind.value_type)
    return list(kind) if pa.types.is_struct(kind) else []
