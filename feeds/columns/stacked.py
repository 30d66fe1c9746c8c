"""Columns side by side, not yet interleaved, so that joining pieces takes no further copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from feeds.columns.base import Column, Dense, Index, Permutation
from feeds.columns.compiled import kernels_for
from feeds.columns.memory import empty
from feeds.core.schema import Field
from feeds.order.arrays import Array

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

    @property
    def is_plain(self) -> bool:
        """Whether a compiled loop can read it."""
        return all(map(_is_plain, self.layers))

    def __len__(self) -> int:
        return len(self.layers[0])

    def take(self, index: Index) -> Column:
        if isinstance(index, slice) or len(index) < len(self) // 4:
            return Stacked(tuple(layer[index] for layer in self.layers))
        return Dense(self.array()).take(index)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Dense:
        first = parts[0].layers
        out = empty((sum(map(len, parts)), *first[0].shape[1:], len(first)), first[0].dtype)
        by_layer, before = np.moveaxis(out, -1, 0), 0
        for part in parts:
            step = max(BLOCK_BYTES * len(part) // max(part.nbytes, 1), 1)
            for start in range(0, len(part), step):
                block = np.array([layer[start : start + step] for layer in part.layers])
                by_layer[:, before : before + block.shape[1]] = block
                before += block.shape[1]
        return Dense(out)

    @classmethod
    def permute(cls, parts: Sequence[Self], order: Permutation) -> Dense:
        is_plain = all(part.is_plain for part in parts)
        if not is_plain or not (kernels := kernels_for(len(order.destinations))):
            return Dense.permute([cls.concat(parts)], order)
        first, before = parts[0].layers, 0
        out = empty((len(order.destinations), len(first)), first[0].dtype)
        for part in parts:
            destinations = order.destinations[before : (before := before + len(part))]
            kernels.scatter_layers(out, destinations, part.layers)
        return Dense(out)

    def compact(self) -> Dense:
        return Stacked.concat([self])

    def array(self, *, copy: bool = False) -> Array:
        return self.compact().values


def _is_plain(layer: Array) -> bool:
    return (
        layer.ndim == 1 and layer.itemsize <= 8 and layer.flags.c_contiguous and layer.flags.aligned
    )
