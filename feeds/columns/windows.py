"""Windows over consecutive rows, held as one series and the windows' starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from feeds.columns.base import Column, Dense, Device, Index, Runs
from feeds.columns.joining import concat
from feeds.columns.nullable import Nullable, with_nulls
from feeds.columns.spans import gather_spans
from feeds.columns.streamed import streamed
from feeds.core.schema import Field
from feeds.order.arrays import Array, offsets_of, ranges


@dataclass(frozen=True, eq=False)
class Windows(Column):
    series: Column  # a row for each step: contiguous Dense, or Nullable
    starts: Array  # (rows,)
    size: int

    @property
    def field(self) -> Field:
        step = self.series.field
        return step.reshaped((self.size, *step.shape))

    @property
    def nbytes(self) -> int:
        return min(self._trimmed().series.nbytes + self.starts.nbytes, self.expanded_bytes)

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, index: Index) -> "Windows":
        return Windows(self.series, self.starts[index], self.size)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Windows":
        small = [part.compact() for part in parts]
        before = np.cumsum([0, *(len(part.series) for part in small[:-1])])
        return Windows(
            concat([part.series for part in small]),
            np.concatenate([part.starts + at for part, at in zip(small, before, strict=True)]),
            parts[0].size,
        )

    def compact(self) -> "Windows":
        trimmed = self._trimmed()
        is_sparse = len(trimmed.series) > len(self) * self.size
        return trimmed._without_gaps() if is_sparse else trimmed

    def expand(self) -> Column:
        if not isinstance(series := self.series, Nullable):
            return Dense(self._gathered(series.array()), series.field.time)
        values, nulls = self._gathered(series.values), self._gathered(series.nulls)
        return with_nulls(values, nulls, series.origin, series.time)

    def array(self, *, copy: bool = False) -> Array:
        made = streamed(self) if copy else None
        return self.expand().array() if made is None else made

    def in_memory(self) -> Runs | None:
        series = self.series
        return Runs(series.values, self.starts, self.size) if isinstance(series, Dense) else None

    def on_device(self, device: Device) -> Any:
        if isinstance(self.series, Nullable):  # in steps that no window holds
            return super().on_device(device)
        reuse = device.should_keep(self.series.array(), self.expanded_bytes)
        used = self if reuse else self.compact()
        series = device.upload_bits(used.series.array(), reuse=reuse)
        return device.view(device.spans(series, self.size, used.starts), self.field.dtype)

    def map_cells(self, change: Callable[[Column], Column]) -> "Windows":
        used = self._trimmed()._without_gaps()
        return Windows(change(used.series).expand().compact(), used.starts, self.size)

    def check(self, name: str) -> None:
        if isinstance(self.series, Nullable):
            self._trimmed()._without_gaps().series.check(name)

    def _gathered(self, series: Array) -> Array:
        shape = (len(self), self.size, *series.shape[1:])
        if not len(self) or not series.size:
            return np.empty(shape, series.dtype)
        return gather_spans(np.ascontiguousarray(series), self.size, self.starts).reshape(shape)

    def _trimmed(self) -> "Windows":
        """Without the steps before the first window and after the last."""
        if not len(self):
            return Windows(self.series.take(slice(0)), self.starts, self.size)
        first, last = int(self.starts.min()), int(self.starts.max())
        steps = self.series.take(slice(first, last + self.size))
        return Windows(steps, self.starts - first, self.size)

    def _without_gaps(self) -> "Windows":
        """Without the steps between windows."""
        starts, rank = np.unique(self.starts, return_inverse=True)
        lengths = np.minimum(np.diff(starts, append=len(self.series)), self.size)
        if lengths.sum() == len(self.series):
            return self
        steps = self.series.take(ranges(starts, lengths))
        return Windows(steps, offsets_of(lengths)[rank], self.size)
