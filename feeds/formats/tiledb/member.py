"""The contract of one array in a source, whether it is read alone or joined to others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.core.schema import Schema
from feeds.core.tally import Tally
from feeds.formats.tiledb.attributes import Attribute, Feature
from feeds.formats.tiledb.cells import Stored
from feeds.formats.tiledb.cutting import Chunk, Grid, chunk_rows, cut_runs
from feeds.formats.tiledb.pinned import Snapshot, plain_coordinate
from feeds.formats.tiledb.written import Run, length
from feeds.order.arrays import Array

# Gives a chunk's coordinates on the first dimension, and its other columns. It is picklable.
ChunkReader = Callable[[Any, Chunk, Tally], tuple[Column, dict[str, Column]]]


class Member(ABC):
    """Made from an open array, of which it keeps nothing that cannot be pickled."""

    schema: Schema  # without the first dimension
    runs: list[Run] | None  # its rows; None unless each is one integer coordinate
    grid: Grid
    widths: dict[str, int]  # about the bytes of a row in each column, but for sparse ones

    def __init__(self, snapshot: Snapshot, array: Any) -> None:
        first = array.schema.domain.dim(0)
        self.pinned = snapshot.pinned
        self.uri = snapshot.pinned.uri
        self.identity = snapshot.identity
        self.key = Attribute.of(array, first)
        self.dropped: dict[str, int] = {}
        self.remarks: list[str] = []

    @abstractmethod
    def reader(self, columns: Sequence[str]) -> ChunkReader: ...

    @property
    def row_bytes(self) -> int:
        return sum(self.widths.values())

    @property
    def extent(self) -> str:
        """Its rows, for errors."""
        runs = self.runs or []
        shown = ", ".join(f"{first} to {last}" for first, last in runs[:3])
        return f"{length(runs):,} rows ({shown or 'none'}{', ...' if runs[3:] else ''})"

    def chunks(self, row_bytes: int) -> list[Chunk]:
        """The cut, when a row takes `row_bytes` together with those that it is joined to."""
        assert self.runs is not None
        step = chunk_rows(length(self.runs), row_bytes, self.grid.tile)
        return cut_runs(self.runs, self.grid, step)

    def refined(self, chunks: list[Chunk]) -> list[Chunk]:
        """The cut with any further borders that this array needs."""
        return chunks

    def nbytes(self, chunks: Sequence[Chunk], columns: Sequence[str]) -> Array:
        rows = np.array([chunk.rows for chunk in chunks], np.int64)
        return rows * sum(self.widths[name] for name in columns)


def counted_keys(chunk: Chunk, key: Stored) -> Column:
    """The coordinates of a chunk that has a row for each."""
    return Dense(np.arange(chunk.rows).astype(key.item) + key.item.type(chunk.first))


def grid_of(dimension: Any) -> Grid:
    first, last = map(plain_coordinate, dimension.domain)
    tile = dimension._tile
    return Grid(first, last - first + 1 if tile is None else max(int(plain_coordinate(tile)), 1))


def chosen(features: Mapping[str, Feature], columns: Sequence[str]) -> dict[str, Feature]:
    return {name: features[name] for name in columns}
