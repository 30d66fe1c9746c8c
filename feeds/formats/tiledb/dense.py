"""A dense array: a row is all that was written at one coordinate of the first dimension."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from feeds.columns.base import Column
from feeds.core.errors import DataError
from feeds.core.tally import Tally
from feeds.formats.tiledb.attributes import Attribute, Feature, cell_widths, read_rows, row_field
from feeds.formats.tiledb.buffers import Buffers, CellType, read_dense
from feeds.formats.tiledb.coverage import (
    NEVER_WRITTEN,
    Bounds,
    box_shape,
    length,
    merged,
    whole_rows,
)
from feeds.formats.tiledb.cutting import MAX_CHUNK_BYTES, KeyRange
from feeds.formats.tiledb.member import ChunkReader, MemberArray, chosen, counted_keys, tiling_of
from feeds.formats.tiledb.version import ArrayVersion

PARTLY_WRITTEN = "partly written"
SAMPLE_CELLS = 16
SMALL_TILE_BYTES = 4 << 10
MAX_ROW_BYTES = 2 << 30


class DenseArray(MemberArray):
    def __init__(self, version: ArrayVersion, array: Any, features: Mapping[str, Feature]) -> None:
        super().__init__(version, array, features)
        tilings = [tiling_of(dimension) for dimension in array.schema.domain]
        box = version.box or tuple((tiling.origin, tiling.origin - 1) for tiling in tilings)
        self._features, self._row = features, box[1:]
        self._is_consolidated = version.is_consolidated
        self._whole = whole_rows([fragment.box for fragment in version.fragments], self._row)
        self.runs, self.tiling = self._whole, tilings[0]
        touched = length(merged(fragment.box[0] for fragment in version.fragments))
        left_out = {
            NEVER_WRITTEN: length(box[:1]) - touched,
            PARTLY_WRITTEN: touched - length(self._whole),
        }
        self.dropped = {reason: rows for reason, rows in left_out.items() if rows}
        shape = box_shape(self._row)
        if touched and not self._whole:
            raise DataError(
                f"{self.uri} has no whole row: its writes span cells {list(self._row)} of the "
                "other dimensions, and no row has all. Write whole rows, or use a sparse array."
            )
        self.schema = {name: row_field(one.cell, shape) for name, one in features.items()}
        widths = cell_widths(features, partial(self._sample, array))
        self.widths = {name: width * math.prod(shape) for name, width in widths.items()}
        if self.row_bytes > MAX_ROW_BYTES:
            raise DataError(
                f"A row of {self.uri} has shape {shape} and takes {self.row_bytes:,} bytes; the "
                "limit is 2 GiB. Read it in parts with read_tiledb_windows."
            )
        tile_cells = math.prod(map(min, (tiling.tile for tiling in tilings), box_shape(box)))
        self._remark(tile_cells * max(widths.values(), default=0))

    def reader(self, columns: Sequence[str]) -> ChunkReader:
        features = chosen(self._features, columns)
        return _DenseReader(self.key, self._row, features, self._is_consolidated)

    def _sample(self, array: Any, wanted: list[CellType]) -> list[dict[str, Buffers]]:
        if not self._whole:
            return []
        corner = tuple((first, min(last, first + 3)) for first, last in self._row)
        (first, stop), (start, last) = self._whole[0], self._whole[-1]
        ends = [(first, min(stop, first + SAMPLE_CELLS)), (max(start, last - SAMPLE_CELLS), last)]
        return [read_dense(array, (rows, *corner), wanted) for rows in ends]

    def _remark(self, tile_bytes: int) -> None:
        rows = length(self._whole)
        band = min(self.tiling.tile, rows)
        retile = "Copy it with write_tiledb, or give it tiles of whole rows and about 1 MB."
        if band * self.row_bytes > MAX_CHUNK_BYTES and band > 1:
            times = -(-band * self.row_bytes // MAX_CHUNK_BYTES)
            self.remarks.append(
                f"The tiles of {self.uri} cut across {band:,} rows, so each is decoded {times} "
                f"times an epoch and shuffling is coarse. {retile}"
            )
        elif tile_bytes < SMALL_TILE_BYTES and rows * self.row_bytes > MAX_CHUNK_BYTES:
            self.remarks.append(
                f"The tiles of {self.uri} hold only {tile_bytes:,} bytes, which is slow. {retile}"
            )
        if partly := self.dropped.get(PARTLY_WRITTEN):
            self.surprises.append(
                f"{partly:,} rows of {self.uri} lack cells that other rows have, and are left out. "
                "Write whole rows, or use a sparse array."
            )
        if never := self.dropped.get(NEVER_WRITTEN):
            self.surprises.append(
                f"{never:,} rows of {self.uri} lie between its writes, and are left out. If a "
                "writer failed, write them."
            )
        self.remarks += [
            f"{count:,} rows of {self.uri} were {reason}, and are left out. Write them to get them."
            for reason, count in self.dropped.items()
        ]
        if self._is_consolidated:
            self.remarks.append(
                f"{self.uri} was consolidated, so cells that were never written cannot be told "
                "from data. If it had any, filter out the rows that hold fill values."
            )


@dataclass(frozen=True)
class _DenseReader:
    key: Attribute
    row: Bounds
    features: Mapping[str, Feature]
    is_consolidated: bool

    def __call__(
        self, array: Any, chunk: KeyRange, tally: Tally
    ) -> tuple[Column, dict[str, Column]]:
        box = ((chunk.first, chunk.last), *self.row)
        columns = read_rows(array, box, self.features, self.is_consolidated, tally)
        return counted_keys(chunk, self.key), columns
