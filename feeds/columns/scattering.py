"""A shuffle that moves each piece's numbers to their places as soon as the piece comes.

The next piece is then decoded into the same memory, which is still mapped and partly cached.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feeds.columns.base import Column, Dense, Index, Permutation, scatter_rows
from feeds.columns.compiled import kernels_for
from feeds.columns.derived import AsType, Derived
from feeds.columns.memory import empty
from feeds.columns.rows import Rows, permute_rows
from feeds.columns.stacked import Stacked
from feeds.columns.streamed import WIDE_ROW_BYTES
from feeds.core.schema import Field
from feeds.order.arrays import Array


def permute_as_they_come(pieces: Iterator[Rows], order: Permutation) -> Rows | list[Rows]:
    """`permute_rows`. If they are not as many rows as `order` has, or not alike, all the pieces."""
    count, done = len(order.destinations), 0
    parts: list[Rows] = []
    targets: dict[str, _Target] = {}
    for rows in pieces:
        if not parts:
            kinds = _kinds(rows)
            if len(rows) < count:
                targets = {name: _Target.like(_cells(rows[name]), count) for name in kinds}
        if done + len(rows) > count or _kinds(rows) != kinds:
            return [*(part.each(_taken_back) for part in parts), rows, *pieces]
        places = order.destinations[done : (done := done + len(rows))]
        moved = {name: target.put(rows[name], places) for name, target in targets.items()}
        parts.append(rows.with_columns(rows.columns | moved))
        del rows
    if not parts or done < count:
        return [part.each(_taken_back) for part in parts]
    return permute_rows(parts, order)


def first_after_permuting(pieces: Iterator[Rows], order: Permutation, count: int) -> Rows:
    """The first `count` rows of `permute_rows`. It keeps no others."""
    parts, destinations, done = [], [], 0
    for rows in pieces:
        places = order.destinations[done : (done := done + len(rows))]
        kept = np.flatnonzero(places < count)
        parts.append(rows.take(kept).compact())
        destinations.append(places[kept])
        del rows
    return permute_rows(parts, Permutation(np.concatenate(destinations)))


def _kinds(rows: Rows) -> dict[str, tuple[object, ...]]:
    """Of the columns that can move early."""
    return {
        name: (type(cells), cells.field, cells.field.logical, column.field, cells is column)
        for name, column in rows.columns.items()
        if type(cells := _cells(column)) in (Dense, Stacked)
    }


def _cells(column: Column) -> Column:
    """The narrow form of a widened column."""
    if isinstance(column, Derived) and isinstance(column.formula, AsType):
        return column.inputs[0]
    return column


def _with_cells(column: Column, cells: Column) -> Column:
    return replace(column, inputs=(cells,)) if isinstance(column, Derived) else cells


def _taken_back(column: Column) -> Column:
    if isinstance(cells := _cells(column), _Moved):
        return _with_cells(column, cells.take(slice(None)))
    return column


@dataclass(frozen=True, eq=False)
class _Target:
    whole: Dense
    kernels: Any

    @classmethod
    def like(cls, cells: Column, count: int) -> Self:
        if isinstance(cells, Dense):
            values = empty((count, *cells.values.shape[1:]), cells.values.dtype)
            is_narrow = values[:1].nbytes < WIDE_ROW_BYTES  # numpy copies wide rows as quickly
            kernels = kernels_for(count, is_slight=values.ndim == 1) if is_narrow else None
            return cls(Dense(values, cells.time), kernels)
        assert isinstance(cells, Stacked)
        first = cells.layers[0]
        values = empty((count, *first.shape[1:], len(cells.layers)), first.dtype)
        return cls(Dense(values), kernels_for(count))

    def put(self, column: Column, places: Array) -> Column:
        cells, out = _cells(column), self.whole.values
        if self.kernels and isinstance(cells, Stacked) and cells.is_plain:
            self.kernels.scatter_layers(out, places, cells.layers)
        else:
            scatter_rows(out, places, cells.array(), self.kernels)
        return _with_cells(column, _Moved(self.whole, places))


@dataclass(frozen=True, eq=False)
class _Moved(Column):
    """Rows that are in their places. It never leaves this module."""

    whole: Dense
    places: Array

    @property
    def field(self) -> Field:
        return self.whole.field

    @property
    def nbytes(self) -> int:
        return self.whole.nbytes * len(self) // len(self.whole)

    def __len__(self) -> int:
        return len(self.places)

    def take(self, index: Index) -> Dense:
        return self.whole.take(self.places[index])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Dense:
        return Dense.concat([part.take(slice(None)) for part in parts])

    @classmethod
    def permute(cls, parts: Sequence[Self], order: Permutation) -> Dense:
        return parts[0].whole
