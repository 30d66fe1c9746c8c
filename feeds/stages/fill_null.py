"""Replacing nulls."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column, Dense
from feeds.columns.decimals import Decimals
from feeds.columns.exact import exact_value, python_value
from feeds.columns.nullable import Nullable
from feeds.columns.padded import Padded
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.core.errors import RecipeError
from feeds.core.schema import Field, Schema, by_member, field_named, is_float
from feeds.stages.base import RowStage, Spec, in_place
from feeds.stages.naming import NamingStage

Value = bool | int | float | str | bytes | np.generic


class FillNull(NamingStage, RowStage):
    """Replaces nulls, and NaN, by `{column: value}`. One value fills every column of its kind.

    A null list becomes an empty one.
    """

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

    @property
    def named(self) -> Collection[str]:
        return self._value if isinstance(self._value, dict) else ()

    def spec(self, schema: Schema) -> Spec:
        values = self._values(schema)
        for name, value in values.items() if isinstance(self._value, dict) else ():
            _typed(value, name, field_named(schema, name, "fill_null"))
        return in_place({name: _filled_field(schema[name], one) for name, one in values.items()})

    def apply(self, rows: Rows) -> Rows:
        filled = {
            name: _without_null_lists(rows[name].map_cells(partial(_filled, value, name)))
            for name, value in self._values(rows.schema).items()
            if name in rows.columns
        }
        return rows.with_columns(rows.columns | filled)

    def _values(self, schema: Schema) -> dict[str, object]:
        """By column. A struct's value fills those of its fields that are of its kind."""
        if not isinstance(given := self._value, dict):
            return {name: given for name, field in schema.items() if _is_kind(given, field)}
        values = by_member(schema, given).items()
        return {name: one for name, one in values if name in given or _is_kind(one, schema[name])}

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


def _as_decimal(value: object, kind: pa.DataType) -> pa.Scalar | None:
    try:
        return pa.scalar(Decimal(str(value)), kind)
    except (pa.ArrowException, TypeError, ArithmeticError):
        return None


def _filled_field(field: Field, value: object) -> Field:
    """Decimals become floats if the value is not one of them."""
    if field.logical is None or field.time or _as_decimal(value, field.logical) is not None:
        return field
    return replace(field, logical=None)


def _filled(value: object, name: str, cells: Column) -> Column:
    if isinstance(cells, Text):
        return Text(cells.values.fill_null(value))
    if isinstance(cells, Decimals):
        if (fill := _as_decimal(value, cells.kind)) is not None:
            return cells.with_exact(cells.exact().fill_null(fill))
        cells = cells.expand()
    if isinstance(cells, Nullable):
        values, nulls = cells.values, cells.nulls
    else:
        values = cells.array()
        has_nan = values.dtype.kind == "c" or is_float(values.dtype)
        if not has_nan or not (nulls := np.isnan(values)).any():
            return cells
    field = cells.field
    return Dense(np.where(nulls, np.asarray(_typed(value, name, field)), values), field.time)


def _without_null_lists(column: Column) -> Column:
    if isinstance(column, Padded):
        return replace(column, rows=replace(column.rows, nulls=None))
    if isinstance(column, Ragged):
        return replace(column, items=_without_null_lists(column.items), nulls=None)
    return column
