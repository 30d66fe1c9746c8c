"""What a column holds, apart from its values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feeds.core.errors import DataError, RecipeError, nearest_names

TEXT_TYPES = ("string", "bytes")


@dataclass(frozen=True)
class Field:
    """One column's type.

    `dtype` is a numpy name, "string" or "bytes". `shape` is that of one row, with None for an axis
    whose length varies. `problem` says why the column cannot be read; using it is then an error.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    sparse: bool = False
    problem: str | None = None

    @property
    def is_text(self) -> bool:
        return self.dtype in TEXT_TYPES

    @property
    def is_ragged(self) -> bool:
        return None in self.shape

    def __str__(self) -> str:
        if self.problem:
            return "unreadable"
        axes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return ("sparse " if self.sparse else "") + self.dtype + (f"[{axes}]" if axes else "")


Schema = dict[str, Field]


def fixed_bytes(field: Field) -> int:
    """The bytes of one expanded row; 0 where the type does not tell."""
    if field.is_text or field.is_ragged or field.problem:
        return 0
    return np.dtype(field.dtype).itemsize * math.prod(size or 0 for size in field.shape)


def column_names(columns: str | Iterable[str], call: str) -> tuple[str, ...]:
    """The `columns` argument of `call`, which is one name or several, as a tuple."""
    single = isinstance(columns, str) or not isinstance(columns, Iterable)
    names: tuple[Any, ...] = (columns,) if single else tuple(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise RecipeError(f"{call} takes a column name or a list of names, not {columns!r}.")
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise RecipeError(f"{call} names column {twice!r} twice.")
    return names


def field_named(schema: Schema, name: str, call: str) -> Field:
    """The field of a column whose values `call` uses."""
    require_columns(schema, [name], call)
    if problem := schema[name].problem:
        raise DataError(problem)
    return schema[name]


def require_columns(schema: Schema, names: Iterable[str], call: str) -> None:
    for name in names:
        if name not in schema:
            raise RecipeError(f"{call}: there is no column {name!r}. {nearest_names(name, schema)}")


def require_unused(taken: Iterable[str], names: Iterable[str], call: str) -> None:
    """Refuses new columns that would overwrite others."""
    used = set(taken)
    for name in names:
        if name in used:
            raise RecipeError(
                f"{call} would make a second column {name!r}. Rename one, or leave it out with "
                "select."
            )
        used.add(name)


def number_dtype(dtype: object, call: str) -> str:
    """The numpy name of a dtype that a user gave as a name, or as a numpy or torch type."""
    given: Any = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        found = np.dtype(given) if given is not None else None
    except TypeError:
        found = None
    if found is None or found.kind not in "biuf" or found.itemsize > 8:
        raise RecipeError(
            f"{call}: {dtype!r} is not a number type. Use bool, int8 to int64, uint8 to uint64, or "
            "float16 to float64."
        )
    return str(found.name)
