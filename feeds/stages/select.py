"""Choosing and naming columns."""

from collections.abc import Collection, Iterable, Mapping

from feeds.columns.rows import POSITIONS, Rows
from feeds.core.errors import RecipeError
from feeds.core.schema import (
    Schema,
    by_member,
    column_names,
    require_columns,
    require_unused,
    with_members,
)
from feeds.stages.base import RowStage, Spec
from feeds.stages.naming import NamingStage


class Select(RowStage):
    """Keeps `columns`, in that order."""

    only_drops = True

    def __init__(self, columns: str | Iterable[str]) -> None:
        self._columns = column_names(columns, "select")

    def spec(self, schema: Schema) -> Spec:
        kept = with_members(schema, self._columns)
        require_columns(schema, kept, "select")
        return Spec(reads=(), writes={}, drops=schema.keys() - set(kept))

    def output_schema(self, schema: Schema) -> Schema:
        self.spec(schema)
        return {name: schema[name] for name in with_members(schema, self._columns)}

    def inputs(self, wanted: set[str] | None, schema: Schema | None) -> set[str]:
        if wanted is None or schema is None:
            return set(with_members(schema or (), self._columns))
        return wanted

    def apply(self, rows: Rows) -> Rows:
        kept = [*with_members(rows.columns, self._columns), POSITIONS]
        return rows.with_columns({name: rows[name] for name in kept if name in rows.columns})

    def __str__(self) -> str:
        return f"select({list(self._columns)})"


class Rename(NamingStage, RowStage):
    """Renames columns by `{old: new}`."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        if not isinstance(mapping, Mapping) or not all(
            isinstance(name, str) for pair in mapping.items() for name in pair
        ):
            raise RecipeError(f"rename takes {{old name: new name}}, not {mapping!r}.")
        self._mapping = dict(mapping)

    @property
    def named(self) -> Collection[str]:
        return self._mapping

    def spec(self, schema: Schema) -> Spec:
        names = self._names(schema)
        require_columns(schema, names, "rename")
        require_unused(schema.keys() - names.keys(), names.values(), "rename")
        return Spec(
            reads=list(names),
            writes={new: schema[old] for old, new in names.items()},
            drops=list(names),
            made_from={new: [old] for old, new in names.items()},
        )

    def output_schema(self, schema: Schema) -> Schema:
        self.spec(schema)
        names = self._names(schema)
        return {names.get(name, name): field for name, field in schema.items()}

    def apply(self, rows: Rows) -> Rows:
        names = self._names(rows.columns)
        columns = {names.get(name, name): column for name, column in rows.columns.items()}
        nesting = {names.get(name, name): levels for name, levels in rows.nesting.items()}
        return Rows(columns, len(rows), rows.origins, nesting)

    def _names(self, columns: Collection[str]) -> dict[str, str]:
        """`{old: new}` for columns. A struct's fields keep their own part of the name."""
        named = by_member(columns, {name: name for name in self._mapping})
        return {old: self._mapping[name] + old[len(name) :] for old, name in named.items()}

    def __str__(self) -> str:
        return f"rename({self._mapping})"
