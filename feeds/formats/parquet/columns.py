"""One set of columns for files that differ."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from feeds.columns.arrow import field_of, twice_problem, type_problem
from feeds.columns.leaves import SPARK_VECTOR
from feeds.core.errors import DataError
from feeds.core.schema import Field, Schema, require_columns
from feeds.formats.parquet.file_schema import FileSchema, StoredLeaf
from feeds.formats.parquet.widening import wider

PANDAS_INDEX = re.compile(r"__index_level_\d+__")


@dataclass
class UnitedColumn:
    """A column over all files."""

    path: tuple[str, ...]
    kind: pa.DataType = field(default_factory=pa.null)  # plain, and wide enough for every file
    problem: str | None = None
    stored_as: dict[pa.DataType, str] = field(default_factory=dict)  # with a file for each type
    absent_from: str | None = None
    nesting: tuple[str, ...] = ()
    is_folder_key: bool = False  # and stored in no file

    def add(self, kind: pa.DataType, file: str, *, all_null: bool = False) -> None:
        if kind in self.stored_as:
            return
        if (widest := wider(self.kind, kind)) is not None:
            self.kind = widest
        elif all_null:  # writers guess the type of a column that has no values
            return
        elif not self.problem:
            others = self.stored_as
            other = next((k for k in others if wider(k, kind) is None), next(iter(others)))
            self.problem = (
                f"column {'.'.join(self.path)!r} is {type_name(other)} in {others[other]} and "
                f"{type_name(kind)} in {file}. Rewrite one of them, or leave the column out with "
                "select."
            )
        self.stored_as[kind] = file


class FileExample(NamedTuple):
    """Stands for all files with this schema and these folder keys."""

    schema: FileSchema
    keys: Mapping[str, pa.DataType]
    path: str
    has_rows: bool = True
    all_null: frozenset[str] = frozenset()


def unite(examples: Sequence[FileExample]) -> dict[str, UnitedColumn]:
    """The columns of all the files. Those with no rows decide only what no other file does."""
    stored: dict[str, list[tuple[FileExample, StoredLeaf]]] = {}
    for example in examples:
        for name, leaf in example.schema.leaves.items():
            stored.setdefault(name, []).append((example, leaf))
    columns = {name: _united(name, places) for name, places in stored.items()}
    for example in examples:
        for name in (name for name in example.keys if name not in example.schema.leaves):
            column = columns.setdefault(name, UnitedColumn((name,), is_folder_key=True))
            column.add(example.keys[name], example.path)
    for example in (example for example in examples if example.has_rows):
        for name in columns.keys() - example.schema.leaves.keys() - example.keys.keys():
            columns[name].absent_from = columns[name].absent_from or example.path
    # Where a struct meets a plain column of its name, a side with no values gives way.
    guessed = {
        name
        for name, places in stored.items()
        if all(not e.has_rows or name in e.all_null for e, _ in places) or _is_null(columns[name])
    }
    above = {
        n: {".".join(c.path[:end]) for end in range(1, len(c.path))} for n, c in columns.items()
    }
    structs = set().union(*above.values())
    plain = columns.keys() - guessed
    return {
        n: c for n, c in columns.items() if n in plain or not (n in structs or above[n] & plain)
    }


def is_chosen(name: str, path: Sequence[str], chosen: Sequence[str] | None) -> bool:
    if chosen is None:
        return not PANDAS_INDEX.fullmatch(name)
    return any(".".join(path[:end]) in chosen for end in range(1, len(path) + 1))


def chosen_schema(
    columns: dict[str, UnitedColumn], chosen: Sequence[str] | None, call: str = "read_parquet"
) -> Schema:
    """In the order of `chosen`, where a struct's name stands for its fields."""
    fields = {
        name: Field("", problem=column.problem)
        if column.problem
        else replace(field_of(column.kind), nesting=column.nesting)
        for name, column in columns.items()
    }
    if chosen is None:
        return {n: f for n, f in fields.items() if is_chosen(n, columns[n].path, None)}
    schema: Schema = {}
    for wanted in chosen:
        if wanted in fields and columns[wanted].kind != SPARK_VECTOR:
            names = [wanted]
        else:
            names = [n for n, column in columns.items() if is_chosen(n, column.path, [wanted])]
        require_columns(fields, names or [wanted], call)
        schema |= {name: fields[name] for name in names}
    for found in schema.values():
        if found.problem:
            raise DataError(found.problem)
    return schema


def type_name(plain: pa.DataType) -> str:
    return str(plain).replace("large_", "").replace("item: ", "")


def _united(name: str, places: list[tuple[FileExample, StoredLeaf]]) -> UnitedColumn:
    column = UnitedColumn(places[0][1].path, nesting=places[0][1].nesting)
    places.sort(key=lambda place: (not place[0].has_rows, name in place[0].all_null))
    for example, leaf in places:
        if not example.has_rows and not _is_null(column):
            break
        if name in example.schema.repeated_names:
            column.problem = column.problem or twice_problem(name, example.path)
        elif leaf.plain is None:
            column.problem = column.problem or type_problem(name, leaf.kind, example.path)
        else:
            column.add(leaf.plain, example.path, all_null=name in example.all_null)
    return column


def _is_null(column: UnitedColumn) -> bool:
    kind = column.kind
    while pa.types.is_large_list(kind):
        kind = kind.value_type
    return not column.problem and bool(pa.types.is_null(kind))
