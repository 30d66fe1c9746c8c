"""Changing the type of numbers."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from feeds.columns.casting import cast_column
from feeds.columns.rows import Rows
from feeds.core.errors import RecipeError
from feeds.core.schema import Field, Schema, by_member, field_named, number_dtype
from feeds.stages.base import RowStage, Spec, in_place
from feeds.stages.naming import NamingStage


class Cast(NamingStage, RowStage):
    """Casts by `{column: dtype}`. To a float it rounds; to an integer, no value may change."""

    def __init__(self, mapping: Mapping[str, object]) -> None:
        if not isinstance(mapping, Mapping):
            raise RecipeError(f"cast takes {{column: dtype}}, not {mapping!r}.")
        self._dtypes = {name: number_dtype(dtype, "cast") for name, dtype in mapping.items()}

    @property
    def named(self) -> Collection[str]:
        return self._dtypes

    def spec(self, schema: Schema) -> Spec:
        return in_place(
            {
                name: replace(real_numbers(schema, name, "cast"), dtype=dtype, logical=None)
                for name, dtype in by_member(schema, self._dtypes).items()
            }
        )

    def apply(self, rows: Rows) -> Rows:
        changed = {
            name: cast_column(rows[name], dtype, f"column {name!r}{rows.where}")
            for name, dtype in by_member(rows.columns, self._dtypes).items()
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
