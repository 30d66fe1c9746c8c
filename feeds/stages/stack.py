"""Many columns as one."""

from collections.abc import Iterable

import numpy as np

from feeds.columns.base import Column
from feeds.columns.casting import cast_column
from feeds.columns.decimals import Decimals
from feeds.columns.derived import widened
from feeds.columns.exact import warn_of_rounding
from feeds.columns.logical import with_logical
from feeds.columns.nullable import Nullable
from feeds.columns.rows import Rows
from feeds.columns.stacked import Stacked
from feeds.core.errors import RecipeError
from feeds.core.schema import (
    Field,
    Schema,
    column_names,
    common_dtype,
    dtype_of,
    number_dtype,
    require_unused,
    with_members,
)
from feeds.core.warning import warn
from feeds.stages.base import RowStage, Spec
from feeds.stages.cast import real_numbers
from feeds.stages.naming import NamingStage


class Stack(NamingStage, RowStage):
    """Replaces n columns of one shape by the column `name`, with a last axis of n."""

    def __init__(self, name: str, columns: str | Iterable[str], *, dtype: object = None) -> None:
        if not isinstance(name, str):
            raise RecipeError(f"stack takes the new column's name first, not {name!r}.")
        self._name = name
        self._columns = column_names(columns, "stack")
        self._dtype = None if dtype is None else number_dtype(dtype, "stack")

    @property
    def named(self) -> tuple[str, ...]:
        return self._columns

    def spec(self, schema: Schema) -> Spec:
        names = with_members(schema, self._columns)
        fields = [real_numbers(schema, name, "stack") for name in names]
        for name, field in zip(names, fields, strict=True):
            if field.is_ragged or field.shape != fields[0].shape:
                raise RecipeError(
                    f"stack needs columns of one fixed shape, but {names[0]!r} is {fields[0]} and "
                    f"{name!r} is {field}."
                )
        require_unused(schema.keys() - set(names), [self._name], "stack")
        shape = (*fields[0].shape, len(fields))
        stacked = Field(self._result(fields), shape, logical=self._time(fields))
        return Spec(reads=names, writes={self._name: stacked}, drops=names)

    @property
    def description(self) -> str:
        return f"stack({self._name!r}, {list(self._columns)}, dtype={self._dtype!r})"

    def apply(self, rows: Rows) -> Rows:
        names = with_members(rows.columns, self._columns)
        if not all(name in rows.columns for name in names):
            return rows
        rest = dict(rows.columns)
        stacked = self._stacked({name: rest.pop(name) for name in names}, rows.where)
        return rows.with_columns(rest | {self._name: stacked})

    def _result(self, fields: list[Field]) -> str:
        common = common_dtype({field.dtype for field in fields})
        if not self._dtype and common.kind == "f" and not any("float" in f.dtype for f in fields):
            raise RecipeError("stack: no integer type holds both int and uint64. Give dtype=.")
        return self._dtype or common.name

    def _time(self, fields: list[Field]) -> object:
        """Times of one type stay times."""
        time = None if self._dtype else fields[0].time
        return time if time is not None and all(field.time == time for field in fields) else None

    def _stacked(self, columns: dict[str, Column], where: str) -> Column:
        fields = [column.field for column in columns.values()]
        dtype, dtypes = self._result(fields), {field.dtype for field in fields}
        common, is_plain = common_dtype(dtypes), all(field.logical is None for field in fields)
        if not self._dtype and (len(dtypes) > 1 or not is_plain):
            _warn_of_losses(columns, fields, common)
        has_nulls = any(isinstance(column, Nullable) for column in columns.values())
        is_narrower = (
            np.can_cast(common, dtype_of(dtype)) and common.itemsize < np.dtype(dtype).itemsize
        )
        narrow = common.name if is_narrower and not has_nulls else dtype
        parts = {
            name: column.expand()
            if is_plain and field.dtype == narrow
            else cast_column(column, narrow, f"column {name!r}{where}").expand()
            for (name, column), field in zip(columns.items(), fields, strict=True)
        }
        if any(isinstance(part, Nullable) for part in parts.values()):
            stacked: Column = _with_nulls(parts)
        else:
            stacked = widened(Stacked(tuple(part.array() for part in parts.values())), dtype)
        return with_logical(stacked, self._time(fields), "stack")

    def __str__(self) -> str:
        return f"stack({self._name!r}, {len(self._columns)} columns)"


def _warn_of_losses(columns: dict[str, Column], fields: list[Field], common: np.dtype) -> None:
    """Of what the common type changes, as the user did not choose it."""
    remedy = f'Leave it out of the stack, or accept that with dtype="{common}"'
    for (name, column), field in zip(columns.items(), fields, strict=True):
        if isinstance(column, Decimals):
            column.check(name)
        elif common.kind == "f" and field.dtype in ("int64", "uint64"):
            cells = column.expand()
            values = cells.values[~cells.nulls] if isinstance(cells, Nullable) else cells.array()
            warn_of_rounding(values, common, f"stack: column {name!r}", remedy)
    times = {name: f.time for name, f in zip(columns, fields, strict=True) if f.time is not None}
    if len({getattr(time, "unit", time) for time in times.values()}) > 1:
        units = ", ".join(f"{name!r} is {time}" for name, time in times.items())
        warn(
            f"stack puts times of different units side by side, as they are counted: {units}. "
            f'Convert them in a map, or accept that with dtype="{common}".'
        )


def _with_nulls(parts: dict[str, Column]) -> Nullable:
    values = [p.values if isinstance(p, Nullable) else p.array() for p in parts.values()]
    none = np.zeros(values[0].shape, bool)
    nulls = [p.nulls if isinstance(p, Nullable) else none for p in parts.values()]
    name, first = next((n, p) for n, p in parts.items() if isinstance(p, Nullable))
    origin = f"{first.origin or 'the data'} (stacked from {name!r})"
    return Nullable(np.stack(values, axis=-1), np.stack(nulls, axis=-1), origin)
