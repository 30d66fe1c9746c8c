"""Rows that are each one array, with several axes that vary, as images of any size are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from feeds.columns.base import Column, Dense, Index
from feeds.columns.ragged import Ragged
from feeds.order.arrays import Array, offsets_of


@dataclass(frozen=True, eq=False, kw_only=True)
class Arrays(Ragged):
    """Nested lists to a stage. A function and a batch get each row as one array."""

    shapes: Array  # int64 (rows, axes)

    @classmethod
    def over(cls, lists: Ragged, shapes: Array) -> "Arrays":
        return cls(lists.items, lists.offsets, lists.picks, lists.nulls, shapes=shapes)

    def cells(self) -> Column:
        """The cells of all rows along one axis. Row i has the next `shapes[i].prod()` of them."""
        return Dense(innermost(self).array().reshape(-1))

    def take(self, index: Index) -> "Arrays":
        return Arrays.over(super().take(index), self.shapes[index])

    def with_items(self, items: Column) -> "Arrays":
        return Arrays.over(super().with_items(items), self.shapes)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Ragged:
        lists = Ragged.concat(parts)
        if not all(isinstance(part, Arrays) for part in parts):
            return lists
        return Arrays.over(lists, np.concatenate([part.shapes for part in parts]))

    def compact(self) -> "Arrays":
        return Arrays.over(super().compact(), np.ascontiguousarray(self.shapes))


def arrays_of(items: Column, shapes: Array, nulls: Array | None = None) -> Ragged:
    """Rows of these `shapes`. `items` holds what lies below the axes that vary, row after row."""
    depth = shapes.shape[1] - len(items.field.shape)
    for axis in range(depth - 1, 0, -1):
        items = Ragged.of_lengths(items, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
    lists = Ragged.of_lengths(items, shapes[:, 0], nulls)
    return Arrays.over(lists, shapes) if depth > 1 else lists


def as_arrays(column: Column) -> Column:
    """Nested lists of numbers as one array a row, if every row is rectangular."""
    field = column.field
    if not isinstance(column, Ragged) or field.is_text or field.shape.count(None) < 2:
        return column
    shapes = np.tile([size or 0 for size in field.shape], (len(column), 1))
    level: Column = column
    for axis in range(field.shape.count(None)):
        if not isinstance(level, Ragged):
            return column
        lists, lengths = shapes[:, :axis].prod(axis=1), level.lengths()
        shapes[lists > 0, axis] = lengths[offsets_of(lists)[:-1][lists > 0]]
        if (lengths != np.repeat(shapes[:, axis], lists)).any():
            return column
        level = level.flat()
    return Arrays.over(column, shapes)


def innermost(column: Column) -> Column:
    """What lies below all lists, one row after another."""
    while isinstance(column, Ragged):
        column = column.flat()
    return column
