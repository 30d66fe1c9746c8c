"""Rows without their first or their last cell."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense, Device
from feeds.columns.derived import AsType, Derived
from feeds.columns.nullable import Nullable, with_nulls
from feeds.columns.padded import lists_cut_to
from feeds.columns.ragged import Ragged
from feeds.core.schema import Field
from feeds.order.arrays import Array


@dataclass(frozen=True, eq=False)
class Shifted(Derived):
    """One cell narrower than its first input, whose cells it shows."""

    def lengths(self) -> Array:
        widths: Array = np.maximum(self.inputs[0].lengths() - 1, 0)
        return widths

    def on_device(self, device: Device) -> Any:
        lacking = {"uint16", "uint32", "uint64"} & {column.field.dtype for column in self.inputs}
        if not lacking or self.formula in (without_last, without_first):
            return super().on_device(device)
        # torch can neither compare nor multiply these types.
        wide = (AsType("int64")(column.on_device(device)) for column in self.inputs)
        return AsType(self.result.dtype)(self.formula(*wide)).contiguous()

    def map_cells(self, change: Callable[[Column], Column]) -> "Shifted":
        changed = self.inputs[0].map_cells(change)
        result = replace(self.result, dtype=changed.field.dtype, logical=changed.field.time)
        return Shifted(self.formula, (changed, *self.inputs[1:]), result)


def shifted_field(field: Field) -> Field:
    size, *cell = field.shape
    return field.reshaped((size and size - 1, *cell))


def without_last(values: Any) -> Any:
    return values[:, :-1]


def without_first(values: Any) -> Any:
    return values[:, 1:]


def shifted(column: Column, trim: Callable[[Any], Any]) -> Column:
    """`column`, trimmed by `without_last` or `without_first`. An empty row stays empty."""
    if isinstance(column, Nullable):
        return with_nulls(trim(column.values), trim(column.nulls), column.origin, column.time)
    if not is_unpadded(column):
        return Shifted(trim, (column,), shifted_field(column.field))
    lists = column if isinstance(column, Ragged) else column.expand()
    assert isinstance(lists, Ragged)
    return lists_cut_to(lists, np.maximum(lists.lengths() - 1, 0), at_start=trim is without_first)


def target_mask(mask: Column, segments: Column | None, positions: Column | None) -> Column:
    """True where both an input and its target are real, and of one sequence."""
    formula: Callable[..., Any]
    if segments is not None:
        formula, inputs = _in_one_segment, [mask, segments]
    elif positions is not None:
        formula, inputs = _at_next_position, [mask, positions]
    else:
        formula, inputs = _both_real, [mask]
    if not is_unpadded(mask):
        return Shifted(formula, tuple(inputs), shifted_field(mask.field))
    # All lists as one long row, of which each list's last pair reaches into the next list.
    lists = [column.expand() for column in inputs]
    flat = [column.items.array()[None] for column in lists if isinstance(column, Ragged)]
    pairs = np.concatenate([formula(*flat)[0], flat[0][0, :1]])
    return shifted(Ragged.of_lengths(Dense(pairs), mask.lengths()), without_last)


def is_unpadded(column: Column) -> bool:
    return column.field.is_ragged and not column.shaped_by_batch


def _both_real(mask: Any) -> Any:
    return mask[:, 1:] * (mask[:, :-1] != 0)


def _in_one_segment(mask: Any, segments: Any) -> Any:
    return _both_real(mask) * (segments[:, 1:] == segments[:, :-1])


def _at_next_position(mask: Any, positions: Any) -> Any:
    return _both_real(mask) * (positions[:, 1:] > positions[:, :-1])
