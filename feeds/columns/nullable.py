"""Integers or booleans of which some are null. A float null is NaN, and needs no mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from feeds.columns.base import Column, Dense, Index
from feeds.core.errors import DataError
from feeds.core.schema import Field, is_float
from feeds.order.arrays import Array


@dataclass(frozen=True, eq=False)
class Nullable(Column):
    values: Array  # (rows, ...)
    nulls: Array  # bool, the shape of values
    origin: str = ""  # where the nulls were read, for errors
    time: Any = None  # as in Dense

    @property
    def field(self) -> Field:
        return Field(self.values.dtype.name, self.values.shape[1:], logical=self.time)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.nulls.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def take(self, index: Index) -> Column:
        return with_nulls(self.values[index], self.nulls[index], self.origin, self.time)

    def joins(self, other: Column) -> bool:
        return isinstance(other, Nullable) and other.time == self.time

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Column:
        origins = list(dict.fromkeys(part.origin for part in parts if part.origin))
        return Nullable(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.nulls for part in parts]),
            origins[0] + (" and elsewhere" if origins[1:] else "") if origins else "",
            parts[0].time,
        )

    def expand(self) -> Column:
        return self

    def array(self, *, copy: bool = False) -> Array:
        raise DataError(f"has {self.nulls.sum()} nulls. Add fill_null first.")

    def check(self, name: str) -> None:
        fill = False if self.values.dtype == np.bool_ else 0
        where = f" in {self.origin}" if self.origin else ""
        raise DataError(
            f"column {name!r}{where} has {self.nulls.sum()} nulls, which {self.values.dtype} "
            f'cannot hold. Add .fill_null({{"{name}": {fill}}}), or .cast({{"{name}": "float32"}}) '
            "to get NaN."
        )


def with_nulls(values: Array, nulls: Array, origin: str = "", time: Any = None) -> Column:
    """The column for `values` of which those marked in `nulls` are missing."""
    if not nulls.any():
        return Dense(values, time)
    if values.dtype.kind == "c" or is_float(values.dtype):
        return Dense(np.where(nulls, values.dtype.type(np.nan), values))
    return Nullable(values, nulls, origin, time)


def reshaped(cells: Column, shape: tuple[Any, ...]) -> Dense | Nullable:
    """The cells of a Dense or Nullable column in another shape, whose first axis is the rows."""
    if isinstance(cells, Nullable):
        values, nulls = cells.values.reshape(shape), cells.nulls.reshape(shape)
        return Nullable(values, nulls, cells.origin, cells.time)
    return Dense(cells.array().reshape(shape), cells.field.time)
