"""Rows of several pools, merged only in the copy that a batch takes anyway."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feeds.columns.base import Column, Dense, Device, Index, scatter_rows
from feeds.columns.compiled import MIN_ROWS, kernels_for_batches
from feeds.columns.derived import Derived
from feeds.columns.memory import copy_of, empty
from feeds.columns.merge_order import MergeOrder
from feeds.columns.pieces import Pieces
from feeds.columns.rows import Rows, joined_rows, permute
from feeds.columns.spans import gather_spans_of
from feeds.columns.streamed import MIN_ROW_BYTES, WIDE_ROW_BYTES, Located, locate
from feeds.columns.windows import Windows
from feeds.core.once import once
from feeds.core.schema import Field, dtype_of, fixed_bytes
from feeds.order.arrays import Array, offsets_of


def merge_rows(parts: Sequence[Rows], order: MergeOrder) -> Rows:
    """`permute_rows`, for rows that only become tensors."""
    return joined_rows(parts, lambda columns: _merged(columns, order))


def _merged(parts: Sequence[Column], order: MergeOrder) -> Column:
    first = parts[0]
    field = first.field
    if not all(map(first.joins, parts)) or field.is_ragged or field.is_text or field.sparse:
        return permute(parts, order)
    if first.shaped_by_batch:  # only the column itself knows how a batch lays it out
        return permute(parts, order)
    if isinstance(first, Derived):
        inputs = zip(*(part.inputs for part in parts if isinstance(part, Derived)), strict=True)
        return replace(first, inputs=tuple(_merged(same, order) for same in inputs))
    return Merged(tuple(parts), order)


@dataclass(frozen=True, eq=False)
class Merged(Column):
    parts: tuple[Column, ...]  # of one kind and one fixed shape
    order: MergeOrder

    @property
    def field(self) -> Field:
        return self.parts[0].field

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __len__(self) -> int:
        return self._count

    @once
    def _count(self) -> int:
        return sum(map(len, self.parts))

    def take(self, index: Index) -> Column:
        if isinstance(index, slice) and (rows := range(len(self))[index]) and rows.step == 1:
            return MergedRun(self, rows)
        return permute(self.parts, self.order).take(index)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Dense:
        return Dense.concat([Dense(part.array()) for part in parts])

    @once
    def located(self) -> Located | None:
        return locate(self.parts, self.order)

    @once
    def narrow(self) -> Array | None:
        """All the rows, where they are too small to be worth merging a few at a time."""
        return self.array() if fixed_bytes(self.field) < MIN_ROW_BYTES else None

    def array_as(self, dtype: np.dtype) -> Array:
        made = self.located.write(dtype=dtype) if self.located else None
        return super().array_as(dtype) if made is None else made

    def array(self, *, copy: bool = False) -> Array:
        if self.located and (made := self.located.write()) is not None:
            return made
        if not isinstance(self.parts[0], Dense | Windows | Pieces):
            return permute(self.parts, self.order).array(copy=copy)
        shape = (len(self), *(size or 0 for size in self.field.shape))
        windows = [p for p in self.parts if isinstance(p, Windows) and isinstance(p.series, Dense)]
        if len(windows) == len(self.parts) and all(shape):
            parts = [(np.ascontiguousarray(part.series.array()), part.starts) for part in windows]
            return gather_spans_of(parts, shape[1], self.order.sources).reshape(shape)
        out, start = empty(shape, dtype_of(self.field.dtype)), 0
        is_narrow = out.nbytes < WIDE_ROW_BYTES * len(out)
        kernels = kernels_for_batches() if is_narrow and len(out) >= MIN_ROWS else None
        if is_narrow and not kernels:
            joined = Dense.concat([Dense(part.array()) for part in self.parts]).values
            return joined.take(self.order.sources, axis=0, out=out, mode="clip")
        if kernels and out.ndim == 1 and out.itemsize <= 8:
            cells = [np.ascontiguousarray(part.array(), out.dtype) for part in self.parts]
            if self.order.merge_into(out, cells, kernels):
                return out
        for part in self.parts:
            places = self.order.destinations[start : (start := start + len(part))]
            scatter_rows(out, places, part.array(), kernels)
        return out

    def on_device(self, device: Device) -> Any:
        if not isinstance(self.parts[0], Windows | Pieces):  # which share their cells
            return permute(self.parts, self.order).on_device(device)
        bounds = offsets_of(np.array([len(part) for part in self.parts])).tolist()
        places, out = device.upload(self.order.destinations), None
        for part, start, stop in zip(self.parts, bounds, bounds[1:], strict=False):
            # Every torch kernel can move signed integers.
            bits = device.view(made := part.on_device(device), f"int{8 * min(made.itemsize, 8)}")
            out = bits.new_empty((len(self), *bits.shape[1:])) if out is None else out
            out[places[start:stop]] = bits
        return device.view(out, self.field.dtype)


@dataclass(frozen=True, eq=False)
class MergedRun(Column):
    """Consecutive rows of a merged column. Its runs share the work of finding their rows."""

    whole: Merged
    rows: range

    @property
    def field(self) -> Field:
        return self.whole.field

    @property
    def nbytes(self) -> int:
        return self.whole.nbytes * len(self) // len(self.whole)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: Index) -> Column:
        return self._alone().take(index)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Dense:
        return Dense.concat([Dense(part.array()) for part in parts])

    def array_as(self, dtype: np.dtype) -> Array:
        rows, whole = slice(self.rows.start, self.rows.stop), self.whole
        if whole.narrow is not None:
            return copy_of(whole.narrow[rows], dtype)
        if whole.located and (made := whole.located.write(rows, dtype)) is not None:
            return made
        alone = self._alone()
        return alone.array() if dtype == dtype_of(self.field.dtype) else alone.array_as(dtype)

    def array(self, *, copy: bool = False) -> Array:
        return self.array_as(dtype_of(self.field.dtype))

    def on_device(self, device: Device) -> Any:
        return self._alone().on_device(device)

    def _alone(self) -> Merged:
        start, stop, order = self.rows.start, self.rows.stop, self.whole.order
        parts, bounds = iter(self.whole.parts), offsets_of(order.sizes).tolist()
        kept, places, sizes = [], [], np.zeros_like(order.sizes)
        for number in np.flatnonzero(order.sizes).tolist():
            part, own = next(parts), order.destinations[bounds[number] : bounds[number + 1]]
            first, last = own.searchsorted([start, stop]).tolist()
            if last > first:
                kept.append(part.take(slice(first, last)))
                places.append(own[first:last])
                sizes[number] = last - first
        run = MergeOrder(sizes, lambda: order.turns[start:stop], np.concatenate(places) - start)
        return Merged(tuple(kept), run)
