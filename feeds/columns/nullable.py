"""Integers or booleans of which some are null. A float null is NaN, and needs no mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from feeds.columns.base import Column, Dense, Index
from feeds.core.errors import DataError
from feeds.core.schema import Field
from feeds.order.arrays import Array


@dataclass(frozen=True, eq=False)
class Nullable(Column):
    values: Array  # (rows, ...)
    nulls: Array  # bool, the shape of values
    origin: str = ""  # where the nulls were read, for errors

    @property
    def field(self) -> Field:
        return Field(self.values.dtype.name, self.values.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.nulls.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def take(self, index: Index) -> Column:
        return with_nulls(self.values[index], self.nulls[index], self.origin)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Column:
        origins = list(dict.fromkeys(part.origin for part in parts if part.origin))
        return Nullable(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.nulls for part in parts]),
            origins[0] + (" and elsewhere" if origins[1:] else "") if origins else "",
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


def with_nulls(values: Array, nulls: Array, origin: str = "") -> Column:
    """The column for `values` of which those marked in `nulls` are missing."""
    if not nulls.any():
        return Dense(values)
    if values.dtype.kind in "fc":
        return Dense(np.where(nulls, values.dtype.type("nan"), values))
    return Nullable(values, nulls, origin)
