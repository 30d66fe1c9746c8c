"""Columns side by side, not yet interleaved, so that a shuffle can do both in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from feeds.columns.base import Array, Column, Dense, Index, Permutation, scatter_rows
from feeds.schema import Field

BLOCK_BYTES = 256 << 10  # a block and its transpose stay in the CPU's cache


@dataclass(frozen=True, eq=False)
class Stacked(Column):
    layers: tuple[Array, ...]  # of one shape and dtype; they form the last axis

    @property
    def field(self) -> Field:
        return Field(self.layers[0].dtype.name, (*self.layers[0].shape[1:], len(self.layers)))

    @property
    def nbytes(self) -> int:
        return self.layers[0].nbytes * len(self.layers)

    def __len__(self) -> int:
        return len(self.layers[0])

    def take(self, index: Index) -> Column:
        if isinstance(index, slice):
            return Stacked(tuple(layer[index] for layer in self.layers))
        return Dense(self.array()).take(index)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Dense:
        out = parts[0]._empty(sum(map(len, parts)))
        for rows, block in _blocks(parts):
            out[rows] = block
        return Dense(out)

    @classmethod
    def permute(cls, parts: Sequence[Self], order: Permutation) -> Dense:
        out = parts[0]._empty(len(order.destinations))
        for rows, block in _blocks(parts):
            scatter_rows(out, order.destinations[rows], np.ascontiguousarray(block))
        return Dense(out)

    def compact(self) -> Dense:
        return Stacked.concat([self])

    def array(self, *, copy: bool = False) -> Array:
        return self.compact().values

    def _empty(self, rows: int) -> Array:
        first = self.layers[0]
        return np.empty((rows, *first.shape[1:], len(self.layers)), first.dtype)


def _blocks(parts: Sequence[Stacked]) -> Iterator[tuple[slice, Array]]:
    """A few rows at a time, as a strided view, with their place among all the parts' rows."""
    before = 0
    for part in parts:
        step = max(BLOCK_BYTES * len(part) // max(part.nbytes, 1), 1)
        for start in range(0, len(part), step):
            block = np.array([layer[start : start + step] for layer in part.layers])
            yield slice(before + start, before + start + block.shape[1]), np.moveaxis(block, 0, -1)
        before += len(part)
