"""Where the sequences lie in packed rows, held as their lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from feeds.columns.base import Column, Device, Index
from feeds.columns.ragged import Ragged
from feeds.core.schema import Field
from feeds.order.arrays import Array, offsets_of, ranges


@dataclass(frozen=True, eq=False)
class Segments(Column):
    sizes: Ragged  # for each row, the lengths of its sequences
    width: int
    shows: Literal["mask", "segment", "position"]

    @property
    def field(self) -> Field:
        return Field("bool" if self.shows == "mask" else "int64", (self.width,))

    @property
    def nbytes(self) -> int:
        return self.sizes.nbytes

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, index: Index) -> "Segments":
        return replace(self, sizes=self.sizes.take(index))

    def joins(self, other: Column) -> bool:
        return isinstance(other, Segments) and other.shows == self.shows

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Segments":
        return replace(parts[0], sizes=Ragged.concat([part.sizes for part in parts]))

    def compact(self) -> "Segments":
        return replace(self, sizes=self.sizes.compact())

    def array(self, *, copy: bool = False) -> Array:
        values, lengths = self._runs()
        cells = np.repeat(values, lengths).reshape(len(self), self.width)
        if self.shows == "position":
            cells += np.arange(self.width)
            np.maximum(cells, 0, out=cells)
        return cells

    def on_device(self, device: Device) -> Any:
        values, lengths = map(device.upload, self._runs())
        # Told its size, a GPU need not report back.
        cells = values.repeat_interleave(lengths, output_size=len(self) * self.width)
        cells = cells.reshape(len(self), self.width)
        if self.shows == "position":
            return cells.add_(device.arange(self.width)).clamp_(min=0)
        return cells

    def _runs(self) -> tuple[Array, Array]:
        """A value and a length for each sequence, and for the padding that ends each row.

        For positions, the value is what to add to a cell's place in its row.
        """
        sizes, counts = self.sizes.flat().array(), self.sizes.lengths()
        bounds = offsets_of(counts)
        padding = self.width - np.diff(offsets_of(sizes)[bounds])
        lengths = np.insert(sizes, bounds[1:], padding)
        if self.shows == "position":
            values, of_padding = -(offsets_of(lengths)[:-1] % self.width), -self.width
        else:
            values, of_padding = ranges(np.ones_like(counts), counts + 1), 0
        values[bounds[1:] + np.arange(len(self))] = of_padding
        return values.astype(self.field.dtype, copy=False), lengths
