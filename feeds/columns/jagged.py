"""The lists of several keys, which a batch holds key by key and not row by row."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from feeds.columns.base import Column, Dense, Index
from feeds.columns.derived import widened
from feeds.columns.memory import empty
from feeds.columns.ragged import Ragged
from feeds.core.schema import Field, common_dtype, dtype_of
from feeds.order.arrays import Array, offsets_of

Bounds = Sequence[tuple[int, int]]


class KeyByKey(Column):
    """Its rows are what `expand` shows. Only a batch has them in another order, along one axis."""

    @property
    def shaped_by_batch(self) -> bool:
        return True

    @abstractmethod
    def in_batches(self, bounds: Bounds) -> tuple[Column, list[int]]:
        """The cells of these runs of rows, one run after another, and how many each run has."""


@dataclass(frozen=True, eq=False)
class JaggedValues(KeyByKey):
    keys: tuple[Ragged, ...]  # of numbers that `dtype` can hold
    dtype: str

    @property
    def field(self) -> Field:
        return Field(self.dtype, (None,))

    @property
    def nbytes(self) -> int:
        return sum(key.nbytes for key in self.keys)

    def __len__(self) -> int:
        return len(self.keys[0])

    def take(self, index: Index) -> "JaggedValues":
        return replace(self, keys=tuple(key.take(index) for key in self.keys))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "JaggedValues":
        keys = zip(*(part.keys for part in parts), strict=True)
        return replace(parts[0], keys=tuple(_joined(same, parts[0].dtype) for same in keys))

    def compact(self) -> "JaggedValues":
        return replace(self, keys=tuple(key.compact() for key in self.keys))

    def expand(self) -> Ragged:
        by_row = np.arange(len(self.keys) * len(self)).reshape(len(self.keys), -1).T.ravel()
        cells = _joined(self.keys, self.dtype).take(by_row).flat()
        return Ragged.of_lengths(widened(cells, self.dtype).expand(), self.lengths())

    def map_cells(self, change: Callable[[Column], Column]) -> "JaggedValues":
        keys = [key.with_items(widened(key.flat(), self.dtype)) for key in self.keys]
        changed = tuple(key.map_cells(change) for key in keys)
        return JaggedValues(changed, changed[0].field.dtype)

    def lengths(self) -> Array:
        return np.asarray(sum(key.lengths() for key in self.keys))

    def in_batches(self, bounds: Bounds) -> tuple[Column, list[int]]:
        flats = [key.flat().array() for key in self.keys]
        cuts = np.stack([offsets_of(key.lengths())[np.array(bounds)] for key in self.keys], axis=1)
        counts = (cuts[..., 1] - cuts[..., 0]).sum(axis=1)  # cuts is (batches, keys, 2)
        runs = [flat[a:b] for own in cuts.tolist() for flat, (a, b) in zip(flats, own, strict=True)]
        out = empty((int(counts.sum()),), common_dtype([flat.dtype for flat in flats]))
        return widened(Dense(np.concatenate(runs, out=out)), self.dtype), counts.tolist()


@dataclass(frozen=True, eq=False)
class JaggedLengths(KeyByKey):
    counts: Dense  # int32 (rows, keys)

    @property
    def field(self) -> Field:
        return self.counts.field

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes

    def __len__(self) -> int:
        return len(self.counts)

    def take(self, index: Index) -> "JaggedLengths":
        return JaggedLengths(self.counts.take(index))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "JaggedLengths":
        return JaggedLengths(Dense.concat([part.counts for part in parts]))

    def compact(self) -> "JaggedLengths":
        return JaggedLengths(self.counts.compact())

    def array(self, *, copy: bool = False) -> Array:
        return self.counts.array(copy=copy)

    def map_cells(self, change: Callable[[Column], Column]) -> "JaggedLengths":
        return JaggedLengths(Dense(change(self.counts).array()))

    def in_batches(self, bounds: Bounds) -> tuple[Column, list[int]]:
        runs = [self.counts.values[start:stop].T.ravel() for start, stop in bounds]
        return Dense(np.concatenate(runs)), list(map(len, runs))


def _joined(lists: Sequence[Ragged], dtype: str) -> Ragged:
    """They stay narrow if they are all alike."""
    if len({one.field.dtype for one in lists}) > 1:
        kind = dtype_of(dtype)
        lists = [one.with_items(Dense(one.flat().array().astype(kind))) for one in lists]
    return Ragged.concat(lists)
