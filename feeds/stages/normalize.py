"""Channels brought to a given mean and spread."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feeds.columns.arrays import innermost
from feeds.columns.base import Column, Dense
from feeds.columns.derived import AsType, Derived
from feeds.columns.fields import in_field
from feeds.columns.framed import Framed
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, Schema, dtype_of, is_float, number_dtype
from feeds.order.arrays import Array
from feeds.stages.base import RowStage, Spec, in_place
from feeds.stages.cast import real_numbers


class Normalize(RowStage):
    """`(x - mean) / std`, with a number for each channel (the first axis), or one for all.

    uint8 counts from 0 to 1, as in torchvision, unless a mean or a std is above 1.
    """

    def __init__(
        self,
        column: str,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        *,
        dtype: Any = "float32",
    ) -> None:
        if not isinstance(column, str):
            raise RecipeError(f"normalize takes one column's name first, not {column!r:.80}.")
        self._column, self._dtype = column, number_dtype(dtype, "normalize")
        if not is_float(dtype_of(self._dtype)):
            raise RecipeError(f"normalize's dtype must be a float, not {self._dtype}.")
        try:
            both = np.array(np.broadcast_arrays(np.atleast_1d(mean), np.atleast_1d(std)), float)
        except (TypeError, ValueError):
            both = np.zeros(0)
        if both.ndim != 2 or not both.size or not np.isfinite(both).all() or (both[1] <= 0).any():
            raise RecipeError(
                "normalize takes a mean, and a std above 0, for each channel or for all; not "
                f"{mean!r} and {std!r}."
            )
        self._mean, self._std = both

    def spec(self, schema: Schema) -> Spec:
        return in_place(
            {self._column: self._result(real_numbers(schema, self._column, "normalize"))}
        )

    def apply(self, rows: Rows) -> Rows:
        if (column := rows.columns.get(self._column)) is None:
            return rows
        field, count = column.field, len(self._mean)
        unit = 255 if field.dtype == "uint8" and max(*self._mean, *self._std) <= 1 else 1
        is_wide = "float64" in (self._dtype, field.dtype) or field.dtype.endswith(
            ("int32", "int64")
        )
        formula = Standardized(
            tuple((self._mean * unit).tolist()),
            tuple((1 / (self._std * unit)).tolist()),
            "float64" if is_wide else "float32",
            self._dtype,
        )
        if count > 1 and field.shape[0] is None and (_channels(column) != count).any():
            raise DataError(f"{self._mismatch(field)[:-1]}{rows.where}.")
        made: Column
        if isinstance(column, Ragged):
            column.check(self._column)
            made = _of_lists(column, formula)
        else:
            made = _Normalized(formula, (column,), self._result(field))
        return rows.with_columns(rows.columns | {self._column: made})

    def _result(self, field: Field) -> Field:
        if (count := len(self._mean)) > 1 and field.shape[:1] not in ((count,), (None,)):
            raise RecipeError(self._mismatch(field))
        return Field(self._dtype, field.shape)

    def _mismatch(self, field: Field) -> str:
        return (
            f"normalize has {len(self._mean)} means, but that is not the length of the first axis "
            f"of column {self._column!r}, which holds {field}."
        )

    def __str__(self) -> str:
        mean, std = self._mean.tolist(), self._std.tolist()
        return f"normalize({self._column!r}, {mean}, {std}, dtype={self._dtype!r})"


@dataclass(frozen=True)
class Standardized:
    """The formula, for (rows, channels, ...). Arrays and tensors get the same bits."""

    means: tuple[float, ...]
    factors: tuple[float, ...]
    working: str
    dtype: str

    def __call__(self, values: Any) -> Any:
        shape = (-1, *[1] * (values.ndim - 2))
        if isinstance(values, np.ndarray):
            wide = AsType(self.working)(values)
            means, factors = np.array([self.means, self.factors], wide.dtype)
        else:
            wide = values.clone() if values.is_floating_point() else values
            wide = AsType(self.working)(wide)
            means, factors = wide.new_tensor([self.means, self.factors])
        wide -= means.reshape(shape)
        wide *= factors.reshape(shape)
        return wide if self.dtype == self.working else AsType(self.dtype)(wide)


class _Normalized(Derived):
    def expand(self) -> Column:
        """Padded rows may have an axis whose length only they know, which makes them lists."""
        plain = super().expand()
        return in_field(plain, self.field, "normalize") or plain


def _channels(column: Column) -> Array:
    return column.shapes[:, 0] if isinstance(column, Framed) else column.lengths()


def _of_lists(lists: Ragged, formula: Standardized) -> Column:
    """Rows of varying shape cannot wait for the device, unless one mean serves all their cells."""
    if len(formula.means) == 1:
        return lists.map_cells(
            lambda cells: Derived(formula, (cells,), Field(formula.dtype, cells.field.shape))
        )
    levels: list[Ragged] = [lists]
    channels = np.tile(np.arange(len(formula.means), dtype=np.int16), len(lists))
    while isinstance(inner := levels[-1].flat(), Ragged):
        levels.append(inner)
        channels = np.repeat(channels, inner.lengths())
    wide = AsType(formula.working)(innermost(lists).array())
    shape = (-1, *[1] * (wide.ndim - 1))
    wide -= np.array(formula.means, wide.dtype)[channels].reshape(shape)
    wide *= np.array(formula.factors, wide.dtype)[channels].reshape(shape)
    made: Column = Dense(wide.astype(dtype_of(formula.dtype), copy=False))
    for level in reversed(levels):
        made = level.with_items(made)
    return made
