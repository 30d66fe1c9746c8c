"""The columns whose values say which series a row belongs to."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.arrow import Form, rows_to_arrow
from feeds.columns.rows import Rows
from feeds.core.errors import RecipeError
from feeds.core.schema import Schema, field_named
from feeds.order.arrays import Array

Keys = list[pa.Array]  # an array for each column


def require_key(schema: Schema, name: str, call: str) -> None:
    if (field := field_named(schema, name, call)).shape:
        raise RecipeError(f"{call} groups by one value a row, but {name!r} is {field}.")


def keys_of(rows: Rows, names: Sequence[str], form: Form = "typed") -> Keys:
    table = rows_to_arrow(rows.only(names), form)
    return [table[name].combine_chunks() for name in names]


def key_codes(keys: Keys, rows: int) -> Array:
    """Each row's series, numbered in the order in which they first come. Null is a value."""
    if not keys:
        return np.zeros(rows, np.int32)
    codes = _codes(keys[0])
    for column in keys[1:]:
        codes = _codes(pa.array(codes.astype(np.int64) * rows + _codes(column)))
    return codes


def key_text(keys: Keys, row: int) -> str:
    values = tuple(column[row].as_py() for column in keys)
    return repr(values[0] if len(values) == 1 else values)


def names_text(names: Sequence[str]) -> str:
    """As an argument. States hold this text."""
    return repr(list(names) if len(names) > 1 else next(iter(names), None))


def _codes(values: pa.Array) -> Array:
    codes: Array = pc.dictionary_encode(values, null_encoding="encode").indices.to_numpy()
    return codes
