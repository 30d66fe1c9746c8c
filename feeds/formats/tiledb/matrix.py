"""A sparse array of two or more integer dimensions: a row is a sparse tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.nullable import Nullable, with_nulls
from feeds.columns.sparse import Sparse, place_dtype
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, fixed_bytes
from feeds.core.tally import Tally
from feeds.formats.tiledb.attributes import Attribute, Feature
from feeds.formats.tiledb.buffers import SCAN_CELLS, Buffers, CellType, read_sparse
from feeds.formats.tiledb.coverage import Bounds, Run, bounds, box_shape
from feeds.formats.tiledb.cutting import CHUNK_BYTES, KeyRange, Load, Tiling, split_heavy
from feeds.formats.tiledb.fragments import plain_coordinate
from feeds.formats.tiledb.member import ChunkReader, MemberArray, chosen, counted_keys, tiling_of
from feeds.formats.tiledb.version import ArrayVersion
from feeds.order.arrays import Array

Shape = tuple[int | None, ...]

NEAR = 1 << 24  # an axis starts with its domain if fewer empty places than this come first
MAX_ROW_CELLS = 1 << 38  # so that a place in a chunk fits int64
MAX_EMPTY_ROWS = 1 << 30
READ_BYTES = 16  # of a cell's coordinates, which a task holds while it reads
PANDAS_KEY = "__pandas_index_dims"  # in the metadata that from_pandas and from_csv write
SOMA_KEY = "soma_object_type"
AS_CELLS = 'read_tiledb(uri, shape="cells") gives a row for each cell'


class SparseMatrix(MemberArray):
    def __init__(
        self,
        version: ArrayVersion,
        array: Any,
        features: Mapping[str, Feature],
        shape: Shape | None,
    ) -> None:
        super().__init__(version, array, features)
        self._features = features
        self._dimensions = tuple(CellType.of(dimension) for dimension in array.schema.domain)
        self._written, cells = _written(version, array, self._dimensions)
        self._box = _extent(array, self._written, shape)
        rows, *row = box_shape(self._box)
        if rows > cells + MAX_EMPTY_ROWS or math.prod(row) > MAX_ROW_CELLS:
            raise DataError(
                f"{self.uri} has {cells:,} cells in a shape of {(rows, *row)}; the limits are "
                f"2**30 empty rows and 2**38 places in a row. Give a smaller shape=; {AS_CELLS}."
            )
        self.runs = [self._box[0]] if rows else []
        self.schema = {name: self._field(name, one.cell, row) for name, one in features.items()}
        place = np.dtype(place_dtype(row)).itemsize
        self._cell_bytes = {
            name: 0 if self.schema[name].problem else place + fixed_bytes(one.cell)
            for name, one in features.items()
        }
        self._weight = READ_BYTES + sum(self._cell_bytes.values())
        self.widths = {"": 8 + cells * self._weight // max(rows, 1)}
        self._load = Load(
            [
                (tile[0], fragment.cells * self._weight / len(fragment.tiles))
                for fragment in version.fragments
                for tile in fragment.tiles or ()
            ]
        )
        # Within a space tile, cells in row-major order can be read from any row on.
        tiling = tiling_of(array.schema.domain.dim(0))
        is_small = tiling.tile * self.row_bytes <= 4 * CHUNK_BYTES and tiling.tile < rows
        self.tiling = tiling if is_small else Tiling(self._box[0][0], 1)
        spans = [tile[0][1] - tile[0][0] + 1 for f in version.fragments for tile in f.tiles]
        self._tile_rows = sum(spans) // len(spans) if spans else 1
        self._remark(spans)
        if shape is None:
            self._doubt(version, array)

    @property
    def tile_rows(self) -> int:
        return self._tile_rows

    def refined(self, chunks: list[KeyRange]) -> list[KeyRange]:
        return split_heavy(chunks, self._load, self.row_bytes)

    def nbytes(self, chunks: Sequence[KeyRange], columns: Sequence[str]) -> Array:
        rows = np.array([chunk.rows for chunk in chunks], np.int64)
        cell_bytes = sum(self._cell_bytes[name] for name in columns)
        cells: Array = self._load.of(chunks) * cell_bytes // self._weight
        return cells + 16 * len(columns) * rows

    def reader(self, columns: Sequence[str]) -> ChunkReader:
        features = chosen(self._features, columns)
        return _MatrixReader(self.key, self._dimensions, self._box[1:], self._written, features)

    def _field(self, name: str, cell: Field, row: list[int]) -> Field:
        if cell.is_text or cell.is_ragged:
            return Field(
                "",
                problem=f"attribute {name!r} in {self.uri} holds {cell}, which a sparse tensor "
                f"cannot. Leave it out with select; {AS_CELLS}.",
            )
        return cell if cell.problem else replace(cell, shape=(*row, *cell.shape), sparse=True)

    def _doubt(self, version: ArrayVersion, array: Any) -> None:
        """Warns where the array says that it is a table, or its cells alone place an axis."""
        metadata = version.metadata
        if PANDAS_KEY in metadata or "DataFrame" in str(metadata.get(SOMA_KEY)):
            self.surprises.append(
                f"{self.uri} was written from a data frame, but is read as a matrix of shape "
                f"{box_shape(self._box)}, with zeros where it has no cell. For the frame's own "
                f"rows, {AS_CELLS}. To keep the matrix, give its shape=."
            )
            return
        for dimension, (first, _) in list(zip(array.schema.domain, self._box, strict=True))[1:]:
            start = plain_coordinate(dimension.domain[0])
            if first not in (start, 0) and array.schema.current_domain.is_empty:
                self.surprises.append(
                    f"Place 0 in a row of {self.uri} is {dimension.name} = {first}, its first "
                    "cell, so another array's places may mean other coordinates. Give the array "
                    "a current domain to fix them, or give shape= to accept this."
                )

    def _remark(self, spans: Sequence[int]) -> None:
        times = sum(spans) * self.row_bytes // max(len(spans), 1) // CHUNK_BYTES
        if times > 4 and len(spans) > 1:
            self.remarks.append(
                f"The tiles of {self.uri} cut across {self._tile_rows:,} rows, so each is "
                "decoded several times an epoch. Copy it with write_tiledb, or store it in "
                "row-major order with a smaller tile on the first dimension."
            )


@dataclass(frozen=True)
class _MatrixReader:
    key: Attribute
    dimensions: tuple[CellType, ...]
    row: Bounds
    written: Bounds | None
    features: Mapping[str, Feature]

    def __call__(
        self, array: Any, chunk: KeyRange, tally: Tally
    ) -> tuple[Column, dict[str, Column]]:
        keys = counted_keys(chunk, self.key)
        if not self.features:
            return keys, {}
        cells = self._cells(array, chunk)
        tally.bytes_read += sum(one.nbytes for one in cells.values())
        shape = box_shape(self.row)
        size = math.prod(shape)
        places = np.zeros(len(cells[self.dimensions[0].name].values), np.int64)
        for stored, (first, last) in zip(self.dimensions, (chunk[:2], *self.row), strict=True):
            places *= last - first + 1
            places += _distances(cells.pop(stored.name).values, first)
        order = None if (places[1:] >= places[:-1]).all() else np.argsort(places, kind="stable")
        columns = {name: one.decode(array, cells) for name, one in self.features.items()}
        if order is not None:
            places, columns = places[order], {n: c.take(order) for n, c in columns.items()}
        if not (is_new := places[1:] != places[:-1]).all():
            starts = np.flatnonzero(np.concatenate([[True], is_new]))
            columns = {n: _summed(c, starts, f"{n!r} in {array.uri}") for n, c in columns.items()}
            places = places[starts]
            tally.warn(
                f"duplicates in {array.uri}",
                f"{array.uri} has several cells at one coordinate, which are added up. To keep "
                f"them apart, {AS_CELLS}.",
            )
        row_starts = np.arange(chunk.rows + 1) * size
        offsets = np.searchsorted(places, row_starts)
        places -= np.repeat(row_starts[:-1], np.diff(offsets))
        places = places.astype(place_dtype(shape))
        return keys, {n: Sparse.of(offsets, places, c, shape) for n, c in columns.items()}

    def _cells(self, array: Any, chunk: KeyRange) -> dict[str, Buffers]:
        wanted = [*self.dimensions, *(s for one in self.features.values() for s in one.stored)]
        if self.written:  # `shape=` may reach past the domain, where TileDB refuses to look
            rows = (max(chunk.first, self.written[0][0]), min(chunk.last, self.written[0][1]))
            if rows[0] <= rows[1]:
                return read_sparse(array, (rows,), wanted)
        return {stored.name: Buffers(np.zeros(0, stored.item), None, None) for stored in wanted}


def _written(
    version: ArrayVersion, array: Any, dimensions: Sequence[CellType]
) -> tuple[Bounds | None, int]:
    """The bounds of the cells, and about how many there are."""
    if all(fragment.end <= version.pinned.timestamp for fragment in version.fragments):
        return version.box, sum(fragment.cells for fragment in version.fragments)
    # Later writes were consolidated in, and the footers count their cells too.
    boxes, count = [], 0
    for index, (first, last) in enumerate(version.ranges(SCAN_CELLS // array.schema.capacity or 1)):
        cells = read_sparse(array, ((first + bool(index), last),), dimensions)
        axes = [cells[dimension.name].values for dimension in dimensions]
        if len(axes[0]):
            boxes.append(tuple((int(axis.min()), int(axis.max())) for axis in axes))
            count += len(axes[0])
    return bounds(boxes), count


def _distances(coordinates: Array, first: int) -> Array:
    if coordinates.dtype == np.uint64:
        return (coordinates - np.uint64(first)).view(np.int64)
    wide = coordinates.astype(np.int64, copy=False)
    return wide - first if first else wide


def _summed(cells: Column, starts: Array, subject: str) -> Column:
    """Each run of duplicates as one cell. Nulls count as nothing, unless all of a run are null."""
    if isinstance(cells, Nullable):
        total = _summed(Dense(np.where(cells.nulls, False, cells.values)), starts, subject)
        nulls = np.logical_and.reduceat(cells.nulls, starts)
        return with_nulls(total.array(), nulls, cells.origin, cells.time)
    values = cells.array()
    sums = np.add.reduceat(values, starts, dtype=values.dtype)
    if values.dtype.kind in "iu":
        rough = np.add.reduceat(values, starts, dtype=np.float64)
        if (wrapped := np.abs(rough - sums) > 2.0 ** (8 * values.itemsize - 1)).any():
            raise DataError(
                f"duplicate cells of {subject} add up to {rough[wrapped][0]:.0f}, which "
                f"{values.dtype} cannot hold. Store a wider type; {AS_CELLS}."
            )
    return Dense(sums, cells.field.time)


def _extent(array: Any, written: Bounds | None, shape: Shape | None) -> Bounds:
    """The coordinates that the rows, and the places in a row, stand for."""
    schema = array.schema
    if shape is not None and len(shape) != schema.ndim:
        raise RecipeError(
            f"read_tiledb: shape={shape} has {len(shape)} entries, but {array.uri} has "
            f"{schema.ndim} dimensions. Give one for each, the rows first; None keeps its own."
        )
    current = None if schema.current_domain.is_empty else schema.current_domain.ndrectangle
    box = []
    for axis, dimension in enumerate(schema.domain):
        size = shape[axis] if shape else None
        start, stop = map(plain_coordinate, current.range(axis) if current else dimension.domain)
        used = written[axis] if written else (start, start - 1)
        if size is not None:
            starts = (start,) if current else (start, 0, used[0])
            fitting = (one for one in starts if start <= one <= used[0] and used[1] < one + size)
            first = next(fitting, None)
            if first is None or (first != start and first != _origin(start, used)):
                raise DataError(
                    f"shape={shape} gives dimension {dimension.name!r} of {array.uri} {size:,} "
                    f"places from {_origin(start, used)}, but cells were written from {used[0]} to "
                    f"{used[1]}. Give a larger size, or None."
                )
            if axis == 0 and first + size - 1 > np.iinfo(CellType.of(dimension).item).max:
                raise RecipeError(
                    f"read_tiledb: shape={shape} has more rows than dimension {dimension.name!r} "
                    f"of {array.uri}, which is {dimension.dtype}, can number. Give fewer."
                )
            box.append((first, first + size - 1))
        elif current:
            box.append((start, stop))
        else:
            box.append((_origin(start, used), used[1]) if axis else used)
    return tuple(box)


def _origin(start: int, used: Run) -> int:
    """Where an axis begins. Empty places at its start must not move the others."""
    return next(one for one in (start, 0, used[0]) if one >= start and 0 <= used[0] - one < NEAR)
