"""Naming the positions that rows have carried from their source."""

from collections.abc import Iterable

from feeds.columns.rows import POSITIONS, Rows
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, Schema, require_unused
from feeds.stages.base import NativeStage, RowStage, Spec


class RowIds(RowStage):
    """With this stage in a recipe, the source adds `POSITIONS`, which no function sees."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise RecipeError(f"with_row_ids takes a column's name, not {name!r}.")
        self.name = name

    def spec(self, schema: Schema) -> Spec:
        require_unused(schema, [self.name], "with_row_ids")
        return Spec(reads=(), writes={self.name: Field("int64")})

    def apply(self, rows: Rows) -> Rows:
        if POSITIONS not in rows.columns:
            raise DataError(f"{self}: a stage before it has made new rows. Call it earlier.")
        return rows.with_columns(rows.without([POSITIONS]).columns | {self.name: rows[POSITIONS]})

    def __str__(self) -> str:
        return f"with_row_ids({self.name!r})"


def id_columns(stages: Iterable[NativeStage]) -> frozenset[str]:
    return frozenset(stage.name for stage in stages if isinstance(stage, RowIds))
