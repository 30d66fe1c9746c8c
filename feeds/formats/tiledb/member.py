"""The contract of one array in a source, whether it is read alone or joined to others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.core.schema import Schema
from feeds.core.tally import Tally
from feeds.formats.tiledb import native
from feeds.formats.tiledb.attributes import Attribute, Feature, lost_units
from feeds.formats.tiledb.coverage import Run, length
from feeds.formats.tiledb.cutting import KeyRange, Tiling, chunk_rows, cut_runs
from feeds.formats.tiledb.fragments import plain_coordinate
from feeds.formats.tiledb.version import ArrayVersion
from feeds.order.arrays import Array

# Gives a chunk's coordinates on the first dimension, and its other columns. It is picklable.
ChunkReader = Callable[[Any, KeyRange, Tally], tuple[Column, dict[str, Column]]]


class MemberArray(ABC):
    """Made from an open array, of which it keeps nothing that cannot be pickled."""

    schema: Schema  # without the first dimension
    runs: list[Run] | None  # its rows; None unless each is one integer coordinate
    tiling: Tiling
    widths: dict[str, int]  # about the bytes of a row in each column, but for sparse ones

    def __init__(self, version: ArrayVersion, array: Any, features: Mapping[str, Feature]) -> None:
        first = array.schema.domain.dim(0)
        self.pinned = version.pinned
        self.uri = version.pinned.uri
        self.identity, self.checksum = version.identity, version.checksum
        self.key = Attribute.of(array, first)
        self.lost_units = lost_units(self.uri, {self.key.own.name: self.key, **features})
        self.dropped: dict[str, int] = {}
        self.remarks: list[str] = []
        self.surprises: list[str] = []  # warned of when the source is opened
        self.is_key_a_label = False  # many rows share each coordinate of the first dimension

    @abstractmethod
    def reader(self, columns: Sequence[str]) -> ChunkReader: ...

    @property
    def row_bytes(self) -> int:
        return sum(self.widths.values())

    @property
    def tile_rows(self) -> int | None:
        """About how many rows are fetched together; None unless each is one integer coordinate."""
        return None if self.runs is None else self.tiling.tile

    @property
    def extent(self) -> str:
        """Its rows, for errors."""
        runs = self.runs or []
        shown = ", ".join(f"{first} to {last}" for first, last in runs[:3])
        return f"{length(runs):,} rows ({shown or 'none'}{', ...' if runs[3:] else ''})"

    def chunks(self, row_bytes: int) -> list[KeyRange]:
        """The cut, when a row takes `row_bytes` together with those that it is joined to."""
        assert self.runs is not None
        step = chunk_rows(length(self.runs), row_bytes, self.tiling.tile)
        return cut_runs(self.runs, self.tiling, step)

    def refined(self, chunks: list[KeyRange]) -> list[KeyRange]:
        """The cut with any further borders that this array needs."""
        return chunks

    def nbytes(self, chunks: Sequence[KeyRange], columns: Sequence[str]) -> Array:
        rows = np.array([chunk.rows for chunk in chunks], np.int64)
        return rows * sum(self.widths[name] for name in columns)


def counted_keys(chunk: KeyRange, key: Attribute) -> Column:
    """The coordinates of a chunk that has a row for each."""
    item = key.own.item
    return Dense(np.arange(chunk.rows).astype(item) + item.type(chunk.first), key.cell.time)


def tiling_of(dimension: Any) -> Tiling:
    first, last = map(plain_coordinate, dimension.domain)
    tile = native.tile_extent(dimension)
    return Tiling(first, last - first + 1 if tile is None else max(int(plain_coordinate(tile)), 1))


def chosen(features: Mapping[str, Feature], columns: Sequence[str]) -> dict[str, Feature]:
    return {name: features[name] for name in columns}
