"""Replacing nulls."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.exact import exact_value, python_value
from feeds.columns.nullable import Nullable
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.core.errors import RecipeError
from feeds.core.schema import Field, Schema, field_named
from feeds.stages.base import RowStage, Spec, in_place

Value = bool | int | float | str | bytes | np.generic


class FillNull(RowStage):
    """Replaces nulls, and NaN, by `{column: value}`. One value fills every column of its kind."""

    def __init__(self, value: Value | Mapping[str, Value]) -> None:
        given = value.values() if isinstance(value, Mapping) else [value]
        if not all(isinstance(one, Value) for one in given):
            raise RecipeError(
                f"fill_null takes a number, text or {{column: value}}, not {value!r}."
            )
        self._value = (
            {name: python_value(one) for name, one in value.items()}
            if isinstance(value, Mapping)
            else python_value(value)
        )

    def spec(self, schema: Schema) -> Spec:
        if not isinstance(self._value, dict):
            return in_place({n: f for n, f in schema.items() if _is_kind(self._value, f)})
        for name, value in self._value.items():
            _typed(value, name, field_named(schema, name, "fill_null"))
        return in_place({name: schema[name] for name in self._value})

    def apply(self, rows: Rows) -> Rows:
        values = self._value
        if not isinstance(values, dict):
            values = {n: values for n, f in rows.schema.items() if _is_kind(values, f)}
        filled = {
            name: rows[name].map_cells(partial(_filled, value=value, name=name))
            for name, value in values.items()
            if name in rows.columns
        }
        return rows.with_columns(rows.columns | filled)

    def __str__(self) -> str:
        return f"fill_null({self._value!r})"


def _is_kind(value: object, field: Field) -> bool:
    if isinstance(value, str | bytes):
        return field.dtype == ("string" if isinstance(value, str) else "bytes")
    return not field.is_text


def _typed(value: object, name: str, field: Field) -> object:
    if not _is_kind(value, field):
        raise RecipeError(f"fill_null: column {name!r} is {field}, which cannot hold {value!r}.")
    return (
        value if field.is_text else exact_value(value, field.dtype, f"fill_null: column {name!r}")
    )


def _filled(cells: Column, value: object, name: str) -> Column:
    if isinstance(cells, Text):
        return Text(cells.values.fill_null(value))
    if isinstance(cells, Nullable):
        values, nulls = cells.values, cells.nulls
    else:
        values = cells.array()
        if values.dtype.kind not in "fc" or not (nulls := np.isnan(values)).any():
            return cells
    return Dense(np.where(nulls, np.asarray(_typed(value, name, cells.field)), values))
