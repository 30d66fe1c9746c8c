"""Pieces of larger arrays, held as the arrays once and each piece's place in them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feeds.columns.base import Column, Dense, Device, Index
from feeds.columns.joining import concat
from feeds.columns.nullable import Nullable, reshaped, with_nulls
from feeds.columns.ragged import Ragged
from feeds.columns.spans import gather_spans
from feeds.core.errors import DataError
from feeds.core.schema import Field
from feeds.order.arrays import Array, offsets_of, ranges

Cells = Dense | Nullable  # of one axis, contiguous


@dataclass(frozen=True, eq=False)
class Pieces(Column):
    """Cell (i, j, ...) of row r is `cells[starts[r] + (i, j, ...) @ strides[r]]`."""

    cells: Cells
    starts: Array  # int64 (rows,)
    strides: Array  # int64 (rows, axes)
    lengths_of_ragged: Array  # int64 (rows, ragged axes)
    tail: tuple[int, ...]  # the shape after the ragged axes

    @property
    def field(self) -> Field:
        ragged = (None,) * self.lengths_of_ragged.shape[1]
        return self.cells.field.reshaped((*ragged, *self.tail))

    @property
    def nbytes(self) -> int:
        low, high = self._used_range()
        held = min((high - low) * self.cells.values.itemsize, self.expanded_bytes)
        return held + self.starts.nbytes + self.strides.nbytes + self.lengths_of_ragged.nbytes

    @property
    def expanded_bytes(self) -> int:
        items = int(self.lengths_of_ragged.prod(axis=1).sum())
        return items * math.prod(self.tail) * self.cells.values.itemsize

    def __len__(self) -> int:
        return len(self.starts)

    def lengths(self) -> Array:
        return self.lengths_of_ragged[:, 0] if self.field.is_ragged else super().lengths()

    def take(self, index: Index) -> "Pieces":
        lengths = self.lengths_of_ragged[index]
        return Pieces(self.cells, self.starts[index], self.strides[index], lengths, self.tail)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Pieces":
        runs: list[list[Pieces]] = []  # of parts that share their cells, which then stay shared
        for part in parts:
            if runs and part.cells is runs[-1][0].cells:
                runs[-1].append(part)
            else:
                runs.append([part])
        if len(runs) == 1:
            return _over(parts[0].cells, parts, [0] * len(parts))
        small = [Pieces.concat(run).compact() for run in runs]
        before = offsets_of(np.array([len(part.cells) for part in small]))
        return _over(as_cells(concat([part.cells for part in small])), small, before[:-1].tolist())

    def compact(self) -> "Pieces":
        low, high = self._used_range()
        if (high - low) * self.cells.values.itemsize > self.expanded_bytes:
            return self._apart()
        whole = high - low == len(self.cells)
        return Pieces(
            self.cells if whole else as_cells(self.cells.take(slice(low, high))),
            self.starts - low,
            np.ascontiguousarray(self.strides),
            np.ascontiguousarray(self.lengths_of_ragged),
            self.tail,
        )

    def expand(self) -> Column:
        column, levels = self._items()
        for lengths in reversed(levels):
            column = Ragged.of_lengths(column, lengths)
        return column

    def array(self, *, copy: bool = False) -> Array:
        return self.expand().array()

    def on_device(self, device: Device) -> Any:
        if isinstance(self.cells, Nullable) or not self.expanded_bytes:
            return super().on_device(device)
        reuse = device.should_keep(self.cells.values, self.expanded_bytes)
        used = self if reuse else self.compact()
        values = used.cells.values
        starts, run = _runs(used.starts, used.strides, self.tail)
        runs = device.upload_bits(values, reuse=reuse).unfold(0, run, 1)[device.upload(starts)]
        return device.view(runs.reshape(len(self), *self.tail).contiguous(), values.dtype.name)

    def map_cells(self, change: Callable[[Column], Column]) -> "Pieces":
        used = self.compact()
        try:
            return replace(used, cells=as_cells(change(used.cells)))
        except DataError:  # perhaps only about a cell that lies between the pieces
            used = self._apart()
        return replace(used, cells=as_cells(change(used.cells)))

    def check(self, name: str) -> None:
        if isinstance(self.cells, Nullable):
            self._items()[0].check(name)

    def _shapes(self) -> Array:
        tail = np.broadcast_to(np.array(self.tail, np.int64), (len(self), len(self.tail)))
        return np.concatenate([self.lengths_of_ragged, tail], axis=1)

    def _used_range(self) -> tuple[int, int]:
        shapes = self._shapes()
        filled = shapes.all(axis=1)
        if not filled.any():
            return 0, 0
        lasts = self.starts + ((shapes - 1) * self.strides).sum(axis=1)
        return int(self.starts[filled].min()), int(lasts[filled].max()) + 1

    def _items(self) -> tuple[Column, list[Array]]:
        """What lies below the ragged axes, and the lengths of the lists at each of those."""
        starts, rows, levels = self.starts, np.arange(len(self)), []
        for axis in range(depth := self.lengths_of_ragged.shape[1]):
            levels.append(lengths := self.lengths_of_ragged[rows, axis])
            rows = np.repeat(rows, lengths)
            steps = ranges(np.zeros_like(lengths), lengths) * self.strides[rows, axis]
            starts = np.repeat(starts, lengths) + steps
        place = (starts, self.strides[:, depth:][rows], self.tail)
        values = _gathered(self.cells.values, *place)
        if isinstance(self.cells, Dense):
            return Dense(values, self.cells.time), levels
        nulls = _gathered(self.cells.nulls, *place)
        return with_nulls(values, nulls, self.cells.origin, self.cells.time), levels

    def _apart(self) -> "Pieces":
        """Each row with cells of its own. It stays this kind, so that joins expand no others."""
        shapes = self._shapes()
        starts = offsets_of(shapes.prod(axis=1))[:-1]
        lengths = np.ascontiguousarray(self.lengths_of_ragged)
        return Pieces(as_cells(self._items()[0]), starts, strides_of(shapes), lengths, self.tail)


def as_cells(column: Column) -> Cells:
    """All cells of a column of one shape, along one axis."""
    flat = reshaped(column, (-1,))
    return replace(flat, values=np.ascontiguousarray(flat.values))


def strides_of(shapes: Array) -> Array:
    """The strides, in cells, of contiguous arrays of these `shapes` (arrays, axes)."""
    strides = np.ones_like(shapes)
    strides[:, :-1] = np.cumprod(shapes[:, :0:-1], axis=1)[:, ::-1]
    return strides


def _over(cells: Cells, parts: Sequence[Pieces], before: Sequence[int]) -> Pieces:
    return Pieces(
        cells,
        np.concatenate([part.starts + at for part, at in zip(parts, before, strict=True)]),
        np.concatenate([part.strides for part in parts]),
        np.concatenate([part.lengths_of_ragged for part in parts]),
        parts[0].tail,
    )


def _runs(starts: Array, strides: Array, shape: tuple[int, ...]) -> tuple[Array, int]:
    """The rows as runs of neighbouring cells: where each run starts, and the length of all."""
    run, axes = 1, len(shape)
    while axes and (shape[axes - 1] == 1 or (strides[:, axes - 1] == run).all()):
        axes -= 1
        run *= shape[axes]
    places = starts[:, None]  # (rows, runs)
    for axis in range(axes):
        steps = strides[:, axis, None] * np.arange(shape[axis])
        places = (places[:, :, None] + steps[:, None, :]).reshape(len(starts), -1)
    return places.ravel(), run


def _gathered(cells: Array, starts: Array, strides: Array, shape: tuple[int, ...]) -> Array:
    if not len(starts) or not math.prod(shape):
        return np.empty((len(starts), *shape), cells.dtype)
    places, run = _runs(starts, strides, shape)
    gathered: Array = gather_spans(cells, run, places) if run > 1 else cells[places]
    return gathered.reshape(len(starts), *shape)
