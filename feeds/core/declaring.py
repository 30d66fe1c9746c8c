"""A schema as a user declares it."""

from collections.abc import Mapping
from dataclasses import replace

from feeds.core.errors import RecipeError, whole_number
from feeds.core.schema import TEXT_TYPES, Field, Schema, number_dtype


def declared_schema(given: object, what: str) -> Schema:
    """From `{name: Field}`, where a dtype stands for a field of single values."""
    if not isinstance(given, Mapping) or not given or not all(isinstance(n, str) for n in given):
        raise RecipeError(f"{what} must be {{name: feeds.Field}}, not {given!r:.200}.")
    return {name: _field(field, f"{what}, for {name!r}") for name, field in given.items()}


def _field(given: object, what: str) -> Field:
    field = given if isinstance(given, Field) else Field(given)  # type: ignore[arg-type]
    if not isinstance(field.shape, tuple | list):
        raise RecipeError(f"{what}: a shape is a tuple, such as (3,), not {field.shape!r}.")
    is_text = isinstance(field.dtype, str) and field.dtype in TEXT_TYPES
    return replace(
        field,
        dtype=field.dtype if is_text else number_dtype(field.dtype, what),
        shape=tuple(n if n is None else whole_number(what, n, least=0) for n in field.shape),
    )
