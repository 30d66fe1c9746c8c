"""Columns computed from others as late as possible, on the device where there is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feeds.columns.base import Column, Dense, Device, Index, Permutation
from feeds.columns.joining import concat, permute
from feeds.columns.memory import copy_of
from feeds.core.schema import Field, dtype_of
from feeds.order.arrays import Array


@dataclass(frozen=True, eq=False)
class Derived(Column):
    """`formula(*inputs)`, which keeps the rows and works on numpy arrays and torch tensors alike.

    Columns with equal formulas are joined unexpanded, so use a module's function or a frozen value.
    """

    formula: Callable[..., Any]
    inputs: tuple[Column, ...]
    result: Field

    @property
    def field(self) -> Field:
        return self.result

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.inputs)

    def __len__(self) -> int:
        return len(self.inputs[0])

    def take(self, index: Index) -> "Derived":
        return replace(self, inputs=tuple(column.take(index) for column in self.inputs))

    def joins(self, other: Column) -> bool:
        return (
            isinstance(other, Derived)
            and other.formula == self.formula
            and [c.field for c in other.inputs] == [c.field for c in self.inputs]
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Derived":
        inputs = zip(*(part.inputs for part in parts), strict=True)
        return replace(parts[0], inputs=tuple(concat(same) for same in inputs))

    @classmethod
    def permute(cls, parts: Sequence[Self], order: Permutation) -> "Derived":
        inputs = zip(*(part.inputs for part in parts), strict=True)
        return replace(parts[0], inputs=tuple(permute(same, order) for same in inputs))

    def compact(self) -> "Derived":
        return replace(self, inputs=tuple(column.compact() for column in self.inputs))

    def array(self, *, copy: bool = False) -> Array:
        if isinstance(self.formula, AsType):
            return self.inputs[0].array_as(dtype_of(self.formula.dtype))
        arrays = [column.array() for column in self.inputs]
        result: Array = self.formula(*arrays)
        if copy and any(np.may_share_memory(result, array) for array in arrays):
            return np.array(result, order="C")
        return np.ascontiguousarray(result) if copy else result

    def on_device(self, device: Device) -> Any:
        return self.formula(*(column.on_device(device) for column in self.inputs)).contiguous()

    def map_cells(self, change: Callable[[Column], Column]) -> Column:
        if not isinstance(cast := self.formula, AsType):
            return super().map_cells(change)
        return self.inputs[0].map_cells(lambda cells: change(Dense(cast(cells.array()))))

    @property
    def expanded_bytes(self) -> int:
        return max(super().expanded_bytes, self.inputs[0].expanded_bytes)

    @property
    def shaped_by_batch(self) -> bool:
        return any(column.shaped_by_batch for column in self.inputs)

    def lengths(self) -> Array:
        return self.inputs[0].lengths() if self.shaped_by_batch else super().lengths()

    def check(self, name: str) -> None:
        for column in self.inputs:
            column.check(name)


@dataclass(frozen=True)
class AsType:
    """The formula of a cast."""

    dtype: str

    def __call__(self, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return copy_of(values, dtype_of(self.dtype))
        import torch  # only a process that already holds a tensor comes here

        return values.to(getattr(torch, self.dtype))


def widened(column: Column, dtype: str) -> Column:
    """`column` as `dtype`, which the caller knows can hold it. It travels in its narrow form."""
    if column.field.dtype == dtype:
        return column
    return Derived(AsType(dtype), (column,), replace(column.field, dtype=dtype, logical=None))
