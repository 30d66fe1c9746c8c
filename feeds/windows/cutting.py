"""Cutting many arrays, of equal or differing shapes, into a lazy column of pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.pieces import Cells, Pieces, as_cells, strides_of
from feeds.columns.ragged import Ragged
from feeds.core.errors import DataError
from feeds.core.schema import Field, nested_shape
from feeds.order.arrays import Array, offsets_of, ranges
from feeds.order.windows import mirrored
from feeds.windows.arrays import fill_value
from feeds.windows.sliding import SlidingWindow, kept_axes, rules_of

Shape = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Wholes:
    """Contiguous arrays, one after another."""

    cells: Cells
    shapes: Array  # int64 (arrays, axes)

    @classmethod
    def of(cls, column: Column, subject: str) -> "Wholes":
        """The rows of a column. Nested lists must be rectangular."""
        shapes = np.zeros((len(column), len(column.field.shape)), np.int64)
        lists = np.ones(len(column), np.int64)  # that each row has at this depth
        depth, column = 0, column.expand()
        while isinstance(column, Ragged):
            lengths = column.lengths()
            shapes[lists > 0, depth] = lengths[offsets_of(lists)[:-1][lists > 0]]
            expected = np.repeat(shapes[:, depth], lists)
            if (odd := np.flatnonzero(lengths != expected)).size:
                raise DataError(
                    f"{subject} has a row that is not rectangular: its axis {depth} is both "
                    f"{expected[odd[0]]} and {lengths[odd[0]]} long. Even it out in a map first."
                )
            lists, depth, column = lists * shapes[:, depth], depth + 1, column.flat()
        shapes[:, depth:] = np.array(column.field.shape, np.int64)
        return cls(as_cells(column), shapes)

    def filled_to(self, ends: Array, window: SlidingWindow) -> "Wholes":
        """Every array grown to at least its shape in `ends`, as the window's edge says."""
        wholes = self
        for axis in reversed(range(ends.shape[1])):
            extra = np.maximum(ends[:, axis] - self.shapes[:, axis], 0)
            if extra.any():
                wholes = wholes._grown(axis, extra, window)
        return wholes

    def pieces(
        self, owners: Array, origins: Array, ends: Array, kept: Sequence[int], shape: Shape
    ) -> Pieces:
        """The box from `origins[i]` to `ends[i]` of array `owners[i]`, with the `kept` axes."""
        strides = self._strides[owners]
        starts = self._firsts[owners] + (origins * strides).sum(axis=1)
        lengths = (ends - origins)[:, kept[: shape.count(None)]]
        tail = tuple(size for size in shape if size is not None)
        return Pieces(self.cells, starts, strides[:, kept], lengths, tail)

    @cached_property
    def _strides(self) -> Array:
        return strides_of(self.shapes)

    @cached_property
    def _firsts(self) -> Array:
        return offsets_of(self.shapes.prod(axis=1))

    def _grown(self, axis: int, extra: Array, window: SlidingWindow) -> "Wholes":
        # A stretch is what one coordinate on the axes before this one holds. Each gets more steps.
        stretches = self.shapes[:, :axis].prod(axis=1)
        steps, added, step_cells = (
            np.repeat(values, stretches)
            for values in (self.shapes[:, axis], extra, self._strides[:, axis])
        )
        runs = np.stack([steps * step_cells, added * step_cells], axis=1)
        is_old = np.repeat(np.tile([True, False], len(runs)), runs.ravel())
        sources = None
        if window.edge == "mirror":
            stretch = np.repeat(np.arange(len(runs)), added)
            shown = mirrored(ranges(steps, added), steps[stretch]) * step_cells[stretch]
            sources = ranges(offsets_of(runs[:, 0])[stretch] + shown, step_cells[stretch])

        def grow(old: Array, value: float) -> Array:
            new = np.empty(len(is_old), old.dtype)
            new[is_old] = old
            is_constant = sources is None
            new[~is_old] = fill_value(value, old.dtype.name, "it") if is_constant else old[sources]
            return new

        shapes = self.shapes.copy()
        shapes[:, axis] += extra
        values = grow(self.cells.values, window.value)
        if isinstance(self.cells, Dense):
            return Wholes(replace(self.cells, values=values), shapes)
        nulls = grow(self.cells.nulls, False)
        return Wholes(replace(self.cells, values=values, nulls=nulls), shapes)


def piece_field(window: SlidingWindow, field: Field, subject: str) -> Field:
    """The type of a piece. The field's axes beyond the window's stay as they are."""
    if window.edge == "constant":
        fill_value(window.value, field.dtype, subject)
    rules = rules_of(window)
    shape = [rules[axis].piece_size(field.shape[axis]) for axis in kept_axes(window)]
    shape += field.shape[len(rules) :]
    return field.reshaped(nested_shape(shape))
