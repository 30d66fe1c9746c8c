"""Changing the type of numbers."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.derived import widened
from feeds.columns.exact import would_change
from feeds.columns.nullable import Nullable, with_nulls
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, Schema, field_named, number_dtype
from feeds.order.arrays import Array
from feeds.stages.base import RowStage, Spec, in_place


class Cast(RowStage):
    """Casts by `{column: dtype}`. To a float it rounds; to an integer, no value may change."""

    def __init__(self, mapping: Mapping[str, object]) -> None:
        if not isinstance(mapping, Mapping):
            raise RecipeError(f"cast takes {{column: dtype}}, not {mapping!r}.")
        self._dtypes = {name: number_dtype(dtype, "cast") for name, dtype in mapping.items()}

    def spec(self, schema: Schema) -> Spec:
        return in_place(
            {
                name: replace(real_numbers(schema, name, "cast"), dtype=dtype)
                for name, dtype in self._dtypes.items()
            }
        )

    def apply(self, rows: Rows) -> Rows:
        changed = {
            name: cast_column(rows[name], dtype, f"column {name!r}{rows.where}")
            for name, dtype in self._dtypes.items()
            if name in rows.columns
        }
        return rows.with_columns(rows.columns | changed)

    def __str__(self) -> str:
        return f"cast({self._dtypes})"


def real_numbers(schema: Schema, name: str, call: str) -> Field:
    field = field_named(schema, name, call)
    if field.is_text or field.dtype.startswith("complex"):
        raise RecipeError(
            f"{call}: column {name!r} holds {field}, not real numbers. Convert it first, with "
            "fit_categories, tokenize or map."
        )
    return field


def cast_column(column: Column, dtype: str, subject: str) -> Column:
    """`column` as `dtype`. A cast that cannot fail and takes more room waits for the loader."""
    field = column.field
    if field.dtype == dtype:
        return column
    is_array = not (field.is_ragged or field.sparse)
    if is_array and np.can_cast(field.dtype, dtype) and not _has_nulls(column):
        return widened(column, dtype)
    return column.map_cells(lambda cells: _cast_cells(cells, dtype, subject))


def _has_nulls(column: Column) -> bool:
    try:
        column.check("")
    except DataError:
        return True
    return False


def _cast_cells(cells: Column, dtype: str, subject: str) -> Column:
    if isinstance(cells, Nullable):
        values = np.where(cells.nulls, cells.values.dtype.type(0), cells.values)
        return with_nulls(_cast_values(values, dtype, subject), cells.nulls, cells.origin)
    if np.can_cast(cells.field.dtype, dtype):
        return widened(cells, dtype)
    return Dense(_cast_values(cells.array(), dtype, subject))


def _cast_values(values: Array, dtype: str, subject: str) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype)
    if result.dtype.kind != "f" and (changed := would_change(values, result.dtype)).any():
        value = values[changed][0].item()
        remedy = "Add fill_null before it" if value != value else "Use a type that can, or a map"
        raise DataError(f"{subject} holds {value!r}, which {dtype} cannot hold. {remedy}.")
    return result
