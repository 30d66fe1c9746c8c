"""Windows over consecutive rows, held as one series and the windows' starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feeds.columns.base import Array, Column, Dense, Device, Index
from feeds.schema import Field


@dataclass(frozen=True, eq=False)
class Windows(Column):
    series: Array  # (steps, ...), contiguous
    starts: Array  # (rows,)
    size: int

    @property
    def field(self) -> Field:
        return Field(self.series.dtype.name, (self.size, *self.series.shape[1:]))

    @property
    def nbytes(self) -> int:
        return min(self._used().series.nbytes + self.starts.nbytes, self.expanded_bytes)

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, index: Index) -> "Windows":
        return Windows(self.series, self.starts[index], self.size)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Windows":
        small = [part.compact() for part in parts]
        before = np.cumsum([0, *(len(part.series) for part in small[:-1])])
        return Windows(
            np.concatenate([part.series for part in small]),
            np.concatenate([part.starts + at for part, at in zip(small, before, strict=True)]),
            parts[0].size,
        )

    def compact(self) -> "Windows":
        used = self._used()
        if len(used.series) <= len(self) * self.size:
            return used
        apart = self.array().reshape(-1, *self.series.shape[1:])
        return Windows(apart, np.arange(len(self)) * self.size, self.size)

    def array(self, *, copy: bool = False) -> Array:
        shape = (len(self), self.size, *self.series.shape[1:])
        if not len(self) or not self.series.size:
            return np.empty(shape, self.series.dtype)
        # Each window as one opaque item, so that it moves with one memcpy.
        step = self.series[:1].nbytes
        windows = sliding_window_view(self.series.reshape(-1).view(np.uint8), self.size * step)
        items = windows[::step].view(np.dtype((np.void, self.size * step)))[:, 0]
        gathered: Array = items[self.starts].view(self.series.dtype).reshape(shape)
        return gathered

    def on_device(self, device: Device) -> Any:
        series = device.upload_bits(self.series, reuse=True)
        steps = device.upload(self.starts)[:, None] + device.arange(self.size)  # (rows, size)
        return device.view(series[steps], self.series.dtype.name)

    def map_cells(self, change: Callable[[Column], Column]) -> "Windows":
        used = self.compact()
        return Windows(change(Dense(used.series)).array(), used.starts, self.size)

    def _used(self) -> "Windows":
        """Without the steps before the first window and after the last."""
        if not len(self):
            return Windows(self.series[:0], self.starts, self.size)
        first, last = int(self.starts.min()), int(self.starts.max())
        return Windows(self.series[first : last + self.size], self.starts - first, self.size)
