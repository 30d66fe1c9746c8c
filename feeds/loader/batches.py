"""Steps to the batches that a training loop gets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch

from feeds.columns.arrays import Arrays
from feeds.columns.base import Column, Dense
from feeds.columns.jagged import KeyByKey
from feeds.columns.ragged import Ragged
from feeds.columns.text import Text
from feeds.core.schema import require_columns
from feeds.loader.devices import Host
from feeds.loader.steps import Steps


@dataclass(frozen=True, eq=False)
class Ready:
    steps: Steps
    batches: list[Any]
    tensors: list[torch.Tensor]  # those that the batches are parts of
    events: list[torch.cuda.Event]


@dataclass(frozen=True, eq=False)
class Unsplit:
    """The tensors of some steps, not yet cut into batches."""

    steps: Steps
    columns: list[Iterable[Any]]  # each has a value for each batch
    names: tuple[str, ...] | None  # of the columns, unless a batch is a tuple
    tensors: list[torch.Tensor]
    events: list[torch.cuda.Event]

    def split(self) -> Ready:
        rows, names = zip(*self.columns, strict=True), self.names
        batches = list(rows) if names is None else [dict(zip(names, r, strict=False)) for r in rows]
        return Ready(self.steps, batches, self.tensors, self.events)


@dataclass(frozen=True)
class BatchMaker:
    target: Host
    as_tuple: tuple[str, ...] | None
    sparse: bool

    def __call__(self, steps: Steps) -> Unsplit:
        rows = steps.rows
        names = (self.as_tuple or tuple(rows.columns)) if steps.sizes else ()
        require_columns(rows.schema, names, "as_tuple")
        splitter = _Splitter(self.target, self.sparse)
        with self.target.making() as events:
            columns = [splitter.split(rows[name], steps.sizes) for name in names]
        keys = None if self.as_tuple else names
        return Unsplit(steps.without_rows(), columns, keys, splitter.tensors, events)


@dataclass(frozen=True, eq=False)
class _Parts:
    whole: torch.Tensor
    sizes: list[int]

    def __iter__(self) -> Iterator[torch.Tensor]:
        # Plain views share one version counter: writing to a batch would break another's backward.
        return iter(self.whole.unsafe_split_with_sizes(self.sizes))


@dataclass
class _Splitter:
    target: Host
    sparse: bool
    tensors: list[torch.Tensor] = field(default_factory=list)

    def split(self, column: Column, sizes: list[int]) -> Iterable[Any]:
        """The column's values for consecutive runs of rows."""
        if isinstance(column, Text):
            strings = column.to_list()
            return [strings[start:stop] for start, stop in _bounds(sizes)]
        if isinstance(column, Arrays):
            flat = self.split(column.cells(), column.shapes.prod(axis=1).tolist())
            arrays = [t.view(shape) for t, shape in zip(flat, column.shapes.tolist(), strict=True)]
            return [arrays[start:stop] for start, stop in _bounds(sizes)]
        if isinstance(column, Ragged):
            lists = list(self.split(column.flat(), column.lengths().tolist()))
            return [lists[start:stop] for start, stop in _bounds(sizes)]
        if isinstance(column, KeyByKey):
            return self.split(*column.in_batches(_bounds(sizes)))
        if self.sparse and column.field.sparse:
            return [self._sparse(column.take(slice(*bounds))) for bounds in _bounds(sizes)]
        if column.shaped_by_batch:
            return [self._tensor(column.take(slice(*bounds))) for bounds in _bounds(sizes)]
        if column.field.is_ragged:
            return self.split(column.expand(), sizes)
        whole = self._tensor(column)
        return [whole] if len(sizes) == 1 else _Parts(whole, sizes)

    def _sparse(self, column: Column) -> torch.Tensor:
        places, values = (self._tensor(Dense(array)) for array in column.coordinates())
        shape = (len(column), *(size or 0 for size in column.field.shape))
        return torch.sparse_coo_tensor(places, values, shape, check_invariants=False)

    def _tensor(self, column: Column) -> torch.Tensor:
        self.tensors.append(self.target.tensor(column))
        return self.tensors[-1]


def _bounds(sizes: list[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(sizes, initial=0)))
