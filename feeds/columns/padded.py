"""Ragged rows and their masks, padded only when they are expanded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from feeds.columns.base import Column, Dense, Device, Index, Runs, as_bits
from feeds.columns.derived import AsType, Derived, widened
from feeds.columns.nullable import Nullable
from feeds.columns.ragged import Ragged
from feeds.columns.spans import spans
from feeds.columns.streamed import streamed
from feeds.core.schema import Field
from feeds.order.arrays import Array, offsets_of


@dataclass(frozen=True)
class Frame:
    """How wide rows become, and where their cells go."""

    width: int | None  # None for the longest of the rows that are expanded together
    multiple_of: int = 1
    pads_left: bool = False

    def widths(self, lengths: Array) -> Array:
        """The least width that each row can be given."""
        if self.width is not None:
            return np.full(len(lengths), self.width)
        rounded: Array = lengths + -lengths % self.multiple_of
        return rounded

    def width_of(self, lengths: Array) -> int:
        if self.width is not None:
            return self.width
        longest = int(lengths.max(initial=0))
        return longest + -longest % self.multiple_of

    def mask(self, lengths: Array) -> Array:
        """(rows, width): true in the rows' own cells."""
        if not (width := self.width_of(lengths)):
            return np.zeros((len(lengths), 0), bool)
        masks = _all_masks(width, starts_true=not self.pads_left)
        picked: Array = masks[lengths if self.pads_left else width - lengths]
        return picked.view(bool).reshape(len(lengths), width)

    def mask_on_device(self, lengths: Array, device: Device) -> Any:
        places = device.arange(width := self.width_of(lengths))
        if self.pads_left:
            return places >= device.upload(width - lengths)[:, None]
        return places < device.upload(lengths)[:, None]


@dataclass(frozen=True, eq=False)
class Padded(Column):
    rows: Ragged  # of numbers, and none longer than the frame
    fill: np.generic
    frame: Frame

    @property
    def field(self) -> Field:
        cell = self.rows.items.field
        return cell.reshaped((self.frame.width, *cell.shape))

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: Index) -> "Padded":
        return Padded(self.rows.take(index), self.fill, self.frame)

    def joins(self, other: Column) -> bool:
        return isinstance(other, Padded) and (
            (other.frame, other.fill.tobytes()) == (self.frame, self.fill.tobytes())
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Padded":
        return replace(parts[0], rows=Ragged.concat([part.rows for part in parts]))

    def compact(self) -> "Padded":
        return replace(self, rows=self.rows.compact())

    def expand(self) -> Column:
        if (late := self._cast_last()) is not None:
            return late.expand()
        rows = self.rows if isinstance(self.rows.items, Dense) else self.rows.expand()
        if not isinstance(cells := rows.items, Nullable):
            return Dense(self._spread(rows, cells.array(), self.fill), cells.field.time)
        nulls = self._spread(rows, cells.nulls, np.False_)
        values = self._spread(rows, cells.values, self.fill)
        return Nullable(values, nulls, cells.origin, cells.time)

    def array(self, *, copy: bool = False) -> Array:
        made = streamed(self) if copy else None
        return self.expand().array() if made is None else made

    def in_memory(self) -> Runs | None:
        if not isinstance(cells := self.rows.items, Dense):
            return None
        return Runs(cells.values, *self.rows.bounds(), self.fill, self.frame.pads_left)

    def on_device(self, device: Device) -> Any:
        if (late := self._cast_last()) is not None:
            return late.on_device(device)
        cells, lengths = self.rows.flat().array(), self.rows.lengths()
        # A row is the full width of cells from its first on, or up to its last; then it is masked.
        width, offsets = self.frame.width_of(lengths), offsets_of(lengths)
        margin = np.zeros((width, *cells.shape[1:]), cells.dtype)
        parts, starts = (
            ([margin, cells], offsets[1:])
            if self.frame.pads_left
            else ([cells, margin], offsets[:-1])
        )
        out = device.spans(device.upload_bits(np.concatenate(parts)), width, starts)
        is_padding = self.frame.mask_on_device(lengths, device).logical_not_()
        fill = as_bits(np.array(self.fill, cells.dtype))
        out.masked_fill_(is_padding.view(*is_padding.shape, *[1] * (cells.ndim - 1)), fill.item())
        return device.view(out, cells.dtype.name)

    def map_cells(self, change: Callable[[Column], Column]) -> "Padded":
        fill = change(Dense(np.array([self.fill]))).array()[0]
        return Padded(self.rows.map_cells(change), fill, self.frame)

    @property
    def expanded_bytes(self) -> int:
        cell = math.prod(size or 0 for size in self.rows.items.field.shape) * self.fill.itemsize
        return cell * int(self.lengths().sum())

    @property
    def shaped_by_batch(self) -> bool:
        return self.frame.width is None

    def lengths(self) -> Array:
        return self.frame.widths(self.rows.lengths())

    def check(self, name: str) -> None:
        self.rows.check(name)

    def _cast_last(self) -> Column | None:
        """If the items wait for a cast, the same rows with the padding done first, while narrow."""
        items = self.rows.items
        if not isinstance(items, Derived) or not isinstance(items.formula, AsType):
            return None
        with np.errstate(all="ignore"):
            fill = self.fill.astype(items.inputs[0].field.dtype)
        if fill.astype(self.fill.dtype).tobytes() != self.fill.tobytes():
            return None
        narrow = Padded(replace(self.rows, items=items.inputs[0]), fill, self.frame)
        return widened(narrow, items.formula.dtype)

    def _spread(self, rows: Ragged, cells: Array, fill: np.generic) -> Array:
        """`rows`, with `cells` as their items, written over a block of padding."""
        starts, lengths = rows.bounds()
        width = self.frame.width_of(lengths)
        shape = (len(lengths) * width, *cells.shape[1:])
        out = np.full(shape, fill) if any(fill.tobytes()) else np.zeros(shape, fill.dtype)
        if out.size:
            places = np.arange(0, len(out), width)
            if self.frame.pads_left:
                places += width - lengths
            copy_runs(out, places, cells, starts, lengths)
        return out.reshape(len(lengths), width, *cells.shape[1:])


@dataclass(frozen=True, eq=False)
class Mask(Column):
    """Which cells of padded rows are their own."""

    sizes: Array  # (rows,)
    frame: Frame

    @property
    def field(self) -> Field:
        return Field("bool", (self.frame.width,))

    @property
    def nbytes(self) -> int:
        return self.sizes.nbytes

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, index: Index) -> "Mask":
        return Mask(self.sizes[index], self.frame)

    def joins(self, other: Column) -> bool:
        return isinstance(other, Mask) and other.frame == self.frame

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Mask":
        return Mask(np.concatenate([part.sizes for part in parts]), parts[0].frame)

    def compact(self) -> "Mask":
        return Mask(np.ascontiguousarray(self.sizes), self.frame)

    def array(self, *, copy: bool = False) -> Array:
        made = streamed(self) if copy else None
        return self.frame.mask(self.sizes) if made is None else made

    def in_memory(self) -> Runs:
        width, pads_left = self.frame.width_of(self.sizes), self.frame.pads_left
        starts = self.sizes if pads_left else width - self.sizes
        return Runs(np.repeat([not pads_left, pads_left], width), starts, width)

    def on_device(self, device: Device) -> Any:
        return self.frame.mask_on_device(self.sizes, device)

    def map_cells(self, change: Callable[[Column], Column]) -> Column:
        changed = change(Dense(np.array([False, True]))).array()
        if changed.tolist() == [0, 1]:
            return widened(self, changed.dtype.name)
        return super().map_cells(change)

    @property
    def expanded_bytes(self) -> int:
        return int(self.lengths().sum())

    @property
    def shaped_by_batch(self) -> bool:
        return self.frame.width is None

    def lengths(self) -> Array:
        return self.frame.widths(self.sizes)


def lists_cut_to(lists: Ragged, kept: Array, *, at_start: bool) -> Ragged:
    """The lists with only `kept` items each, cut at their start or at their end."""
    # Each list becomes two, the part that stays and the part that goes, so no item need move.
    lost = lists.lengths() - kept
    parts = np.stack([lost, kept] if at_start else [kept, lost], axis=1).ravel()
    cut = Ragged.of_lengths(lists.flat(), parts).take(slice(int(at_start), None, 2))
    return replace(cut, nulls=lists.nulls)


def copy_runs(out: Array, places: Array, cells: Array, starts: Array, lengths: Array) -> None:
    """`out[place : place + length] = cells[start : start + length]` for each triple.

    Two spans of n cells, one from each end, cover any run of n to 2n. So a few sizes of span serve
    all runs, and no index of single cells is built.
    """
    order = np.argsort(lengths)
    places, starts, lengths = places[order], starts[order], lengths[order]
    cells, first = np.ascontiguousarray(cells), lengths.searchsorted(1)
    while first < len(lengths):
        size = int(lengths[first])
        runs = slice(first, first := lengths.searchsorted(2 * size, "right"))
        target, source = spans(out, size), spans(cells, size)
        target[places[runs]] = source[starts[runs]]
        if lengths[first - 1] > size:
            rest = lengths[runs] - size
            target[places[runs] + rest] = source[starts[runs] + rest]


@lru_cache(1024)
def _all_masks(width: int, *, starts_true: bool) -> Array:
    """Item i is a mask that keeps its first value for `width - i` cells."""
    return spans(np.repeat([starts_true, not starts_true], width), width)
