"""Rows whose first axis varies in length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column, Dense, Index
from feeds.columns.joining import concat
from feeds.columns.text import binary_array
from feeds.core.schema import Field
from feeds.core.warning import warn
from feeds.order.arrays import Array, offsets_of, ranges


@dataclass(frozen=True, eq=False)
class Ragged(Column):
    """List i is `items[offsets[i]:offsets[i + 1]]`. Taking rows moves no items until `flat()`."""

    items: Column
    offsets: Array  # int64 (lists + 1,)
    picks: Array | None = None  # the list that each row is; None for all of them, in order
    nulls: Array | None = None  # bool (rows,): the empty rows that were stored as null

    @classmethod
    def of_lengths(cls, items: Column, lengths: Array, nulls: Array | None = None) -> "Ragged":
        return Ragged(items, offsets_of(lengths), None, nulls)

    @property
    def field(self) -> Field:
        inner = self.items.field
        return replace(inner, shape=(None, *inner.shape))

    @property
    def nbytes(self) -> int:
        share = int(self.lengths().sum()) / max(len(self.items), 1)
        return int(self.items.nbytes * share) + 8 * len(self)

    def __len__(self) -> int:
        return len(self.offsets) - 1 if self.picks is None else len(self.picks)

    def lengths(self) -> Array:
        if self.picks is None:
            return np.diff(self.offsets)
        lengths: Array = self.offsets[1:][self.picks] - self.offsets[self.picks]
        return lengths

    def bounds(self) -> tuple[Array, Array]:
        """Where each row's items start, and how many they are."""
        starts = self.offsets[:-1] if self.picks is None else self.offsets[self.picks]
        return starts, self.lengths()

    def take(self, index: Index) -> "Ragged":
        nulls = None if self.nulls is None else self.nulls[index]
        if self.picks is not None:
            return Ragged(self.items, self.offsets, self.picks[index], nulls)
        if not isinstance(index, slice):
            return Ragged(self.items, self.offsets, index, nulls)
        start, stop, step = index.indices(len(self))
        if step == 1:
            return Ragged(self.items, self.offsets[start : max(start, stop) + 1], None, nulls)
        return Ragged(self.items, self.offsets, np.arange(start, stop, step), nulls)

    def flat(self) -> Column:
        """The items of all rows, one row after another."""
        if self.picks is None:
            return self.items.take(slice(int(self.offsets[0]), int(self.offsets[-1])))
        if isinstance(self.items, Dense) and self.items.values.size:
            return Dense(
                _picked_lists(self.items.values, self.offsets, self.picks), self.items.time
            )
        return self.items.take(ranges(self.offsets[self.picks], self.lengths()))

    def with_items(self, items: Column) -> "Ragged":
        """These rows, with `items` in place of `flat()`."""
        return Ragged.of_lengths(items, self.lengths(), self.nulls)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Ragged":
        lengths = np.concatenate([part.lengths() for part in parts])
        nulls = None
        if any(part.nulls is not None for part in parts):
            masks = [np.zeros(len(p), bool) if p.nulls is None else p.nulls for p in parts]
            nulls = np.concatenate(masks)
        return Ragged.of_lengths(concat([part.flat() for part in parts]), lengths, nulls)

    def compact(self) -> "Ragged":
        if self.lengths().sum() >= len(self.items):
            picks = None if self.picks is None else np.ascontiguousarray(self.picks)
            return Ragged(self.items.compact(), self.offsets, picks, self.nulls)
        return self.with_items(self.flat().compact())

    def expand(self) -> "Ragged":
        return self.with_items(self.flat().expand())

    def map_cells(self, change: Callable[[Column], Column]) -> "Ragged":
        return self.with_items(self.flat().map_cells(change))

    def check(self, name: str) -> None:
        self.warn_of_nulls(name)
        items = self.items
        while isinstance(items, Ragged) and items.nulls is None:
            items = items.items
        if not isinstance(items, Dense):
            self.flat().check(name)

    def warn_of_nulls(self, name: str) -> None:
        if self.nulls is not None and self.nulls.any():
            fill = {"string": '""', "bytes": 'b""'}.get(self.field.dtype, "0")
            warn(
                f"column {name!r} has null lists, which are taken as empty. Add "
                f'.fill_null({{"{name}": {fill}}}) to accept that, or leave those rows out with '
                "the source's filter=."
            )


def _picked_lists(items: Array, offsets: Array, picks: Array) -> Array:
    # Seen as binary values, Arrow moves each list with one memcpy and builds no index of items.
    items = np.ascontiguousarray(items)
    if len(picks) < len(offsets) // 4 and items[0].nbytes > 1:
        return _picked_few(items, offsets, picks)
    return _take_binary(items, offsets * items[0].nbytes, picks)


def _picked_few(items: Array, offsets: Array, picks: Array) -> Array:
    """The same, at a cost that follows the picked lists alone."""
    ordered, rank = np.unique(picks, return_inverse=True)
    bounds = np.stack([offsets[ordered], offsets[ordered + 1]], axis=1).ravel()
    return _take_binary(items, bounds * items[0].nbytes, 2 * rank)


def _take_binary(items: Array, byte_offsets: Array, picks: Array) -> Array:
    if not len(picks):
        return items[:0]
    lists = binary_array(items.reshape(-1).view(np.uint8), byte_offsets)
    numbers = [None, pa.py_buffer(np.ascontiguousarray(picks, np.int64))]  # pa.array loads pandas
    taken = lists.take(pa.Array.from_buffers(pa.int64(), len(picks), numbers))
    _, ends, data = taken.buffers()
    size = int(np.frombuffer(ends, np.int64)[len(picks)])
    flat = np.frombuffer(data, items.dtype, size // items.itemsize)
    return flat.reshape(-1, *items.shape[1:])
