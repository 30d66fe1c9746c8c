"""Arrays of varying shape and their masks, padded on several axes only when they are expanded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from feeds.columns.base import Column, Dense, Index
from feeds.columns.fields import in_field
from feeds.columns.memory import empty
from feeds.columns.padded import Frame
from feeds.columns.ragged import Ragged
from feeds.core.errors import DataError
from feeds.core.schema import Field
from feeds.order.arrays import Array


@dataclass(frozen=True)
class Frames:
    """What becomes of each axis of a row."""

    shape: tuple[int | None, ...]  # as in the result's field
    axes: tuple[int, ...]  # that are padded, in rising order
    frames: tuple[Frame, ...]  # for each of those
    limits: tuple[int | None, ...]  # and the length to which it is cut
    cuts_start: bool
    name: str  # of the column, for errors

    def kept(self, shapes: Array) -> Array:
        """The shapes after cutting, (rows, axes)."""
        kept = shapes.copy()
        for axis, limit in zip(self.axes, self.limits, strict=True):
            if limit:
                kept[:, axis] = kept[:, axis].clip(max=limit)
        return kept

    def common(self, kept: Array) -> tuple[int, ...]:
        """The shape that these rows get together. An empty row fits any."""
        sizes = [size or int(kept[:, axis].max(initial=0)) for axis, size in enumerate(self.shape)]
        for axis, frame in zip(self.axes, self.frames, strict=True):
            sizes[axis] = frame.width_of(kept[:, axis])
        for axis in sorted(set(range(len(sizes))) - set(self.axes)):
            if len(found := np.unique(kept[kept.all(axis=1), axis])) > 1:
                raise DataError(
                    f"pad: column {self.name!r} has rows of {found[0]} and of {found[-1]} on axis "
                    f"{axis}, which is not padded. Add it to axes=."
                )
        return tuple(sizes)


@dataclass(frozen=True, eq=False)
class _ByFrames(Column):
    shapes: Array  # int64 (rows, axes), before cutting
    frames: Frames

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def shaped_by_batch(self) -> bool:
        return self.field.is_ragged

    def expand(self) -> Column:
        plain = Dense(self.array(), self.field.time)
        return in_field(plain, self.field, self.frames.name) or plain

    @property
    def expanded_bytes(self) -> int:
        largest = self.frames.kept(self.shapes).max(axis=0, initial=0).tolist()
        cells = math.prod(a or b for a, b in zip(self.frames.shape, largest, strict=True))
        return len(self) * cells * self._cell_bytes

    @property
    def _cell_bytes(self) -> int:
        return 1

    def lengths(self) -> Array:
        """On the first axis that is padded."""
        frames = self.frames
        return frames.frames[0].widths(frames.kept(self.shapes)[:, frames.axes[0]])


@dataclass(frozen=True, eq=False)
class Framed(_ByFrames):
    cells: Ragged  # each row's, along one axis
    fill: np.generic

    @property
    def field(self) -> Field:
        return self.cells.field.reshaped(self.frames.shape)

    @property
    def nbytes(self) -> int:
        return self.cells.nbytes + self.shapes.nbytes

    def take(self, index: Index) -> "Framed":
        return replace(self, shapes=self.shapes[index], cells=self.cells.take(index))

    def joins(self, other: Column) -> bool:
        return isinstance(other, Framed) and (
            (other.frames, other.fill.tobytes()) == (self.frames, self.fill.tobytes())
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Framed":
        shapes = np.concatenate([part.shapes for part in parts])
        return replace(parts[0], shapes=shapes, cells=Ragged.concat([p.cells for p in parts]))

    def compact(self) -> "Framed":
        return replace(self, shapes=np.ascontiguousarray(self.shapes), cells=self.cells.compact())

    def array(self, *, copy: bool = False) -> Array:
        frames, kept = self.frames, self.frames.kept(self.shapes)
        common = np.array(frames.common(kept))
        out = empty((len(self), *common.tolist()), self.fill.dtype)
        out.fill(self.fill)
        reads = self.shapes - kept if frames.cuts_start else np.zeros_like(kept)
        writes = common - kept if frames.frames[0].pads_left else np.zeros_like(kept)
        arrays = np.split(self.cells.flat().array(), self.cells.lengths().cumsum()[:-1])
        # One block copy for each row is quicker than any index of its cells.
        for row in np.flatnonzero(kept.all(axis=1)).tolist():
            source = tuple(map(slice, reads[row], reads[row] + kept[row]))
            target = tuple(map(slice, writes[row], writes[row] + kept[row]))
            out[row][target] = arrays[row].reshape(self.shapes[row])[source]
        return out

    def map_cells(self, change: Callable[[Column], Column]) -> "Framed":
        fill = change(Dense(np.array([self.fill]))).array()[0]
        return replace(self, cells=self.cells.map_cells(change), fill=fill)

    @property
    def _cell_bytes(self) -> int:
        return self.fill.itemsize


@dataclass(frozen=True, eq=False)
class FramedMask(_ByFrames):
    """Which places on the padded axes are the rows' own. It has those axes and no others."""

    @classmethod
    def of(cls, column: Framed) -> "FramedMask":
        frames = column.frames
        widths = tuple(frame.width for frame in frames.frames)
        own = replace(frames, shape=widths, axes=tuple(range(len(widths))))
        return cls(column.shapes[:, list(frames.axes)], own)

    @property
    def field(self) -> Field:
        return Field("bool", self.frames.shape)

    @property
    def nbytes(self) -> int:
        return self.shapes.nbytes

    def take(self, index: Index) -> "FramedMask":
        return FramedMask(self.shapes[index], self.frames)

    def joins(self, other: Column) -> bool:
        return isinstance(other, FramedMask) and other.frames == self.frames

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "FramedMask":
        return FramedMask(np.concatenate([part.shapes for part in parts]), parts[0].frames)

    def compact(self) -> "FramedMask":
        return FramedMask(np.ascontiguousarray(self.shapes), self.frames)

    def array(self, *, copy: bool = False) -> Array:
        mask = np.ones(len(self), bool)
        for lengths, frame in zip(self.frames.kept(self.shapes).T, self.frames.frames, strict=True):
            along = frame.mask(lengths)
            mask = mask[..., None] & np.expand_dims(along, tuple(range(1, mask.ndim)))
        return mask
