"""The lists of several keys, which a batch holds key by key and not row by row."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from feeds.columns.base import Column, Dense, Index, Permutation
from feeds.columns.derived import widened
from feeds.columns.memory import copy_of, empty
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
        """The cells of consecutive runs of rows from the first on, and how many each run has."""


@dataclass(frozen=True, eq=False)
class JaggedValues(KeyByKey):
    """All keys share two narrow arrays, as each array and each byte costs on the way to a rank."""

    cells: Array  # of numbers that `dtype` can hold
    counts: Array  # (keys, rows)
    runs: Array  # (keys, 2): where the cells of each key start and stop
    dtype: str
    order: Permutation | None = None  # left to the threads that make batches, or to `compact`

    @classmethod
    def of(cls, flats: Sequence[Array], counts: Array, dtype: str) -> "JaggedValues":
        """From the cells of each key."""
        return cls(_joined(flats), counts, _runs(list(map(len, flats))), dtype)

    @classmethod
    def narrowed(cls, keys: Sequence[Ragged], dtype: str) -> "JaggedValues":
        """Most ids fit in half of an int64, and most lengths in a byte."""
        flats, lengths = [key.flat().array() for key in keys], [key.lengths() for key in keys]
        longest = max(int(own.max(initial=0)) for own in lengths)
        kind = np.min_scalar_type(longest) if longest < 2**16 else np.dtype(np.int32)
        counts = _joined(lengths, kind).reshape(len(keys), -1)
        is_wide = common_dtype({flat.dtype for flat in flats}) == np.int64
        fits = is_wide and all(map(_fits_int32, flats))
        cells = _joined(flats, np.dtype(np.int32) if fits else None)
        return cls(cells, counts, _runs(list(map(len, flats))), dtype)

    @property
    def field(self) -> Field:
        return Field(self.dtype, (None,))

    @property
    def nbytes(self) -> int:
        return self._size * self.cells.itemsize + self.counts.nbytes

    @property
    def expanded_bytes(self) -> int:
        return self._size * dtype_of(self.dtype).itemsize

    def __len__(self) -> int:
        return int(self.counts.shape[1])

    def take(self, index: Index) -> "JaggedValues":
        if self.order:
            return self._unordered.take(self.order.sources[index])
        if not isinstance(index, slice) or index.step not in (None, 1):
            flats = [key.take(index).flat().array() for key in self._keys]
            return JaggedValues.of(flats, _taken(self.counts, index), self.dtype)
        starts = self.runs[:, 0] + _sums(self.counts[:, : index.indices(len(self))[0]])
        counts = self.counts[:, index]
        return replace(self, counts=counts, runs=np.stack([starts, starts + _sums(counts)], axis=1))

    @classmethod
    def concat(cls, parts: Sequence["JaggedValues"]) -> "JaggedValues":
        parts = [part.compact() if part.order else part for part in parts]
        by_key = list(zip(*(part._flats() for part in parts), strict=True))
        return JaggedValues(
            _joined([flat for same in by_key for flat in same]),
            np.concatenate([part.counts for part in parts], axis=1),
            _runs([sum(map(len, same)) for same in by_key]),
            parts[0].dtype,
        )

    @classmethod
    def permute(cls, parts: Sequence[Self], order: Permutation) -> "JaggedValues":
        return replace(cls.concat(parts), order=order)

    def compact(self) -> "JaggedValues":
        if self.order:
            return self.take(slice(None))
        if self._size == len(self.cells):
            return replace(self, counts=np.ascontiguousarray(self.counts))
        return JaggedValues.of(self._flats(), np.ascontiguousarray(self.counts), self.dtype)

    def expand(self) -> Ragged:
        whole = self.compact()
        lists = Ragged.of_lengths(Dense(whole.cells), whole.counts.ravel())
        cells = lists.take(np.arange(len(lists)).reshape(self.counts.shape).T.ravel()).flat()
        return Ragged.of_lengths(widened(cells, self.dtype).expand(), self.lengths())

    def map_cells(self, change: Callable[[Column], Column]) -> "JaggedValues":
        whole = self.compact()
        cells = widened(Dense(whole.cells), self.dtype).map_cells(change).array()
        return replace(whole, cells=cells, dtype=cells.dtype.name)

    def lengths(self) -> Array:
        lengths = _sums(self.counts.T)
        return lengths[self.order.sources] if self.order else lengths

    def in_batches(self, bounds: Bounds) -> tuple[Column, list[int]]:
        if self.order:
            return self.compact().in_batches(bounds)
        sizes = np.stack([_sums(self.counts[:, a:b]) for a, b in bounds])  # (batches, keys)
        stops = self.runs[:, 0] + sizes.cumsum(axis=0)
        cuts = zip((stops - sizes).ravel().tolist(), stops.ravel().tolist(), strict=True)
        cells = _joined([self.cells[start:stop] for start, stop in cuts])
        return widened(Dense(cells), self.dtype), sizes.sum(axis=1).tolist()

    @property
    def _size(self) -> int:
        return int(np.diff(self.runs).sum())

    def _flats(self) -> list[Array]:
        return [self.cells[start:stop] for start, stop in self.runs.tolist()]

    @cached_property
    def _unordered(self) -> "JaggedValues":
        return replace(self, order=None)

    @cached_property
    def _keys(self) -> list[Ragged]:
        """Kept, as a rank picks rows from one block many times."""
        pairs = zip(self._flats(), self.counts, strict=True)
        return [Ragged.of_lengths(Dense(flat), counts) for flat, counts in pairs]


@dataclass(frozen=True, eq=False)
class JaggedLengths(KeyByKey):
    counts: Array  # (keys, rows), of numbers that `dtype` can hold
    dtype: str = "int32"

    @property
    def field(self) -> Field:
        return Field(self.dtype, (len(self.counts),))

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes

    def __len__(self) -> int:
        return int(self.counts.shape[1])

    def take(self, index: Index) -> "JaggedLengths":
        return replace(self, counts=_taken(self.counts, index))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "JaggedLengths":
        return replace(parts[0], counts=np.concatenate([part.counts for part in parts], axis=1))

    def compact(self) -> "JaggedLengths":
        return replace(self, counts=np.ascontiguousarray(self.counts))

    def array(self, *, copy: bool = False) -> Array:
        return copy_of(self.counts.T, dtype_of(self.dtype))

    def map_cells(self, change: Callable[[Column], Column]) -> "JaggedLengths":
        changed = change(Dense(self.array())).array()
        return JaggedLengths(changed.T, changed.dtype.name)

    def in_batches(self, bounds: Bounds) -> tuple[Column, list[int]]:
        runs = [self.counts[:, start:stop].ravel() for start, stop in bounds]
        return widened(Dense(_joined(runs)), self.dtype), list(map(len, runs))


def _joined(arrays: Sequence[Array], dtype: np.dtype | None = None) -> Array:
    """By default, in the narrowest type that holds them all."""
    kind = common_dtype({one.dtype for one in arrays}) if dtype is None else dtype
    out = empty((sum(map(len, arrays)),), kind)
    return np.concatenate(arrays, out=out, casting="unsafe")


def _runs(sizes: list[int]) -> Array:
    return np.array(list(pairwise(offsets_of(np.array(sizes)))))


def _sums(counts: Array) -> Array:
    sums: Array = counts.sum(axis=1, dtype=np.int64)
    return sums


def _taken(counts: Array, index: Index) -> Array:
    return counts[:, index] if isinstance(index, slice) else counts.take(index, axis=1)


def _fits_int32(ids: Array) -> bool:
    """In one pass: as unsigned, a negative id is a large one."""
    return ids.itemsize < 4 or bool(ids.view(f"u{ids.itemsize}").max(initial=0) < 2**31)
