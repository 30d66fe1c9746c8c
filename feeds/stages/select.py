"""Choosing and naming columns."""

from collections.abc import Iterable, Mapping

from feeds.columns.rows import Rows
from feeds.core.errors import RecipeError
from feeds.core.schema import Schema, column_names, require_columns, require_unused
from feeds.stages.base import RowStage, Spec


class Select(RowStage):
    """Keeps `columns`, in that order."""

    only_drops = True

    def __init__(self, columns: str | Iterable[str]) -> None:
        self._columns = column_names(columns, "select")

    def spec(self, schema: Schema) -> Spec:
        require_columns(schema, self._columns, "select")
        return Spec(reads=(), writes={}, drops=schema.keys() - set(self._columns))

    def output_schema(self, schema: Schema) -> Schema:
        self.spec(schema)
        return {name: schema[name] for name in self._columns}

    def inputs(self, wanted: set[str] | None, schema: Schema | None) -> set[str]:
        return set(self._columns) if wanted is None or schema is None else wanted

    def apply(self, rows: Rows) -> Rows:
        return rows.with_columns({n: rows[n] for n in self._columns if n in rows.columns})

    def __str__(self) -> str:
        return f"select({list(self._columns)})"


class Rename(RowStage):
    """Renames columns by `{old: new}`."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        if not isinstance(mapping, Mapping) or not all(
            isinstance(name, str) for pair in mapping.items() for name in pair
        ):
            raise RecipeError(f"rename takes {{old name: new name}}, not {mapping!r}.")
        self._mapping = dict(mapping)

    def spec(self, schema: Schema) -> Spec:
        require_columns(schema, self._mapping, "rename")
        require_unused(schema.keys() - self._mapping.keys(), self._mapping.values(), "rename")
        return Spec(
            reads=list(self._mapping),
            writes={new: schema[old] for old, new in self._mapping.items()},
            drops=list(self._mapping),
            made_from={new: [old] for old, new in self._mapping.items()},
        )

    def output_schema(self, schema: Schema) -> Schema:
        self.spec(schema)
        return {self._mapping.get(name, name): field for name, field in schema.items()}

    def apply(self, rows: Rows) -> Rows:
        return rows.with_columns({self._mapping.get(n, n): c for n, c in rows.columns.items()})

    def __str__(self) -> str:
        return f"rename({self._mapping})"
