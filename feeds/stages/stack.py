"""Many columns as one."""

from collections.abc import Iterable

import numpy as np

from feeds.columns.base import Column
from feeds.columns.derived import widened
from feeds.columns.nullable import Nullable
from feeds.columns.rows import Rows
from feeds.columns.stacked import Stacked
from feeds.core.errors import RecipeError
from feeds.core.schema import Field, Schema, column_names, number_dtype, require_unused
from feeds.stages.base import RowStage, Spec
from feeds.stages.cast import cast_column, real_numbers


class Stack(RowStage):
    """Replaces n columns of one shape by the column `name`, with a last axis of n."""

    def __init__(self, name: str, columns: str | Iterable[str], *, dtype: object = None) -> None:
        if not isinstance(name, str):
            raise RecipeError(f"stack takes the new column's name first, not {name!r}.")
        self._name = name
        self._columns = column_names(columns, "stack")
        self._dtype = None if dtype is None else number_dtype(dtype, "stack")

    def spec(self, schema: Schema) -> Spec:
        fields = [real_numbers(schema, name, "stack") for name in self._columns]
        for name, field in zip(self._columns, fields, strict=True):
            if field.is_ragged or field.shape != fields[0].shape:
                raise RecipeError(
                    f"stack needs columns of one fixed shape, but {self._columns[0]!r} is "
                    f"{fields[0]} and {name!r} is {field}."
                )
        rest = {name: field for name, field in schema.items() if name not in self._columns}
        require_unused(rest, [self._name], "stack")
        stacked = Field(self._result(fields), (*fields[0].shape, len(fields)))
        return Spec(reads=self._columns, writes={self._name: stacked}, drops=self._columns)

    @property
    def description(self) -> str:
        return f"stack({self._name!r}, {list(self._columns)}, dtype={self._dtype!r})"

    def apply(self, rows: Rows) -> Rows:
        if self._columns[0] not in rows.columns:
            return rows
        rest = {name: c for name, c in rows.columns.items() if name not in self._columns}
        return rows.with_columns(rest | {self._name: self._stacked(rows)})

    def _result(self, fields: list[Field]) -> str:
        common = np.result_type(*{field.dtype for field in fields})
        if not self._dtype and common.kind == "f" and not any("float" in f.dtype for f in fields):
            raise RecipeError("stack: no integer type holds both int and uint64. Give dtype=.")
        return self._dtype or common.name

    def _stacked(self, rows: Rows) -> Column:
        fields = [rows[name].field for name in self._columns]
        dtype = self._result(fields)
        common = np.result_type(*{field.dtype for field in fields})
        has_nulls = any(isinstance(rows[name], Nullable) for name in self._columns)
        is_narrower = np.can_cast(common, dtype) and common.itemsize < np.dtype(dtype).itemsize
        narrow = common.name if is_narrower and not has_nulls else dtype
        parts = {
            name: cast_column(rows[name], narrow, f"column {name!r}{rows.where}").expand()
            for name in self._columns
        }
        if any(isinstance(part, Nullable) for part in parts.values()):
            return _with_nulls(parts)
        return widened(Stacked(tuple(part.array() for part in parts.values())), dtype)

    def __str__(self) -> str:
        return f"stack({self._name!r}, {len(self._columns)} columns)"


def _with_nulls(parts: dict[str, Column]) -> Nullable:
    values = [p.values if isinstance(p, Nullable) else p.array() for p in parts.values()]
    none = np.zeros(values[0].shape, bool)
    nulls = [p.nulls if isinstance(p, Nullable) else none for p in parts.values()]
    name, first = next((n, p) for n, p in parts.items() if isinstance(p, Nullable))
    origin = f"{first.origin or 'the data'} (stacked from {name!r})"
    return Nullable(np.stack(values, axis=-1), np.stack(nulls, axis=-1), origin)
