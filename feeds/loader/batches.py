"""Steps to the batches that a training loop gets."""

from collections.abc import Sequence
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


@dataclass(frozen=True)
class BatchMaker:
    target: Host
    as_tuple: tuple[str, ...] | None
    sparse: bool

    def __call__(self, steps: Steps) -> Ready:
        rows = steps.rows
        names = (self.as_tuple or tuple(rows.columns)) if steps.sizes else ()
        require_columns(rows.schema, names, "as_tuple")
        splitter = _Splitter(self.target, self.sparse)
        with self.target.making() as events:
            columns = [splitter.split(rows[name], steps.sizes) for name in names]
        batches: list[Any] = list(zip(*columns, strict=True))
        if not self.as_tuple:
            batches = [dict(zip(names, values, strict=False)) for values in batches]
        return Ready(steps.without_rows(), batches, splitter.tensors, events)


@dataclass
class _Splitter:
    target: Host
    sparse: bool
    tensors: list[torch.Tensor] = field(default_factory=list)

    def split(self, column: Column, sizes: list[int]) -> Sequence[Any]:
        """The column's values for consecutive runs of rows."""
        if isinstance(column, Text):
            strings = column.values.to_numpy(zero_copy_only=False).tolist()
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
        # Plain views share one version counter: writing to a batch would break another's backward.
        return [whole] if len(sizes) == 1 else whole.unsafe_split_with_sizes(sizes)

    def _sparse(self, column: Column) -> torch.Tensor:
        places, values = (self._tensor(Dense(array)) for array in column.coordinates())
        shape = (len(column), *(size or 0 for size in column.field.shape))
        return torch.sparse_coo_tensor(places, values, shape, check_invariants=False)

    def _tensor(self, column: Column) -> torch.Tensor:
        self.tensors.append(self.target.tensor(column))
        return self.tensors[-1]


def _bounds(sizes: list[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(sizes, initial=0)))
