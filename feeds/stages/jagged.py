"""Many features of several ids each, as two columns."""

from collections.abc import Collection, Iterable

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.derived import AsType, Derived
from feeds.columns.jagged import JaggedLengths, JaggedValues
from feeds.columns.nullable import Nullable
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.core.errors import RecipeError
from feeds.core.schema import (
    Field,
    Schema,
    column_names,
    common_dtype,
    dtype_of,
    field_named,
    is_float,
    require_unused,
    with_members,
)
from feeds.stages.base import RowStage, Spec
from feeds.stages.naming import NamingStage
from feeds.stages.pad import as_ragged


class Jagged(NamingStage, RowStage):
    """Replaces lists by `<name>_values` and `<name>_lengths`, which a batch has key by key."""

    def __init__(self, name: str, columns: str | Iterable[str]) -> None:
        if not isinstance(name, str):
            raise RecipeError(f"jagged takes a name for its result first, not {name!r}.")
        self._name, self._columns = name, column_names(columns, "jagged")
        self._values, self._lengths = f"{name}_values", f"{name}_lengths"

    @property
    def pads_to_batch(self) -> bool:
        return True

    @property
    def named(self) -> tuple[str, ...]:
        return self._columns

    def spec(self, schema: Schema) -> Spec:
        names = with_members(schema, self._columns)
        fields = {name: field_named(schema, name, "jagged") for name in names}
        for name, field in fields.items():
            if field.is_text:
                raise RecipeError(f"jagged: column {name!r} holds {field}. Call hash first.")
            if field.shape[1:] or field.sparse:
                raise RecipeError(
                    f"jagged: column {name!r} holds {field}, not a number or a list of numbers."
                )
        require_unused(schema.keys() - set(names), [self._values, self._lengths], "jagged")
        writes = {
            self._values: Field(_common({field.dtype for field in fields.values()}), (None,)),
            self._lengths: Field("int32", (len(names),)),
        }
        return Spec(reads=names, writes=writes, drops=names)

    def apply(self, rows: Rows) -> Rows:
        columns, names = dict(rows.columns), with_members(rows.columns, self._columns)
        given = {name: columns.pop(name) for name in names if name in columns}
        if len(given) == len(names):  # or else nothing uses the result
            keys = [_lists(column, name) for name, column in given.items()]
            dtype = _common({column.field.dtype for column in given.values()})
            columns[self._values] = values = JaggedValues.narrowed(keys, dtype)
            columns[self._lengths] = JaggedLengths(values.counts)
        return rows.with_columns(columns)

    def __str__(self) -> str:
        return f"jagged({self._name!r}, {list(self._columns)})"


def _common(dtypes: Collection[str]) -> str:
    common = common_dtype(dtypes)
    if is_float(common) and not all(is_float(dtype_of(one)) for one in dtypes):
        raise RecipeError(
            f"jagged: columns of {' and '.join(sorted(dtypes))} would become {common}, which does "
            "not keep ids. Cast them to one type, or give each kind a jagged of its own."
        )
    return str(common.name)


def _lists(column: Column, name: str) -> Ragged:
    """With its items in their narrow form. A single id is a list of one, and a null one of none."""
    if column.field.shape:
        lists = as_ragged(column, name, "jagged")
    elif isinstance(column, Nullable):
        lists = Ragged.of_lengths(Dense(column.values[~column.nulls]), ~column.nulls)
    else:
        lists = Ragged(column, np.arange(len(column) + 1))
    lists.check(name)
    items = lists.items
    if isinstance(items, Derived) and isinstance(items.formula, AsType):
        narrow = items.inputs[0]
        if np.can_cast(dtype_of(narrow.field.dtype), dtype_of(items.field.dtype)):
            items = narrow
    return Ragged(items, lists.offsets, lists.picks)
