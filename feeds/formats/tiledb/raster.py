"""The windows of one large dense TileDB array."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.pieces import as_cells
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, FeedWarning, RecipeError
from feeds.core.schema import Field, Schema, fixed_bytes, require_columns, require_unused
from feeds.core.tally import Tally
from feeds.formats.source import ListedSource, Manifest, Reader, Span
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.attributes import Feature, attributes_of, lost_units, read_rows
from feeds.formats.tiledb.coverage import NEVER_WRITTEN, Bounds, covers
from feeds.formats.tiledb.cutting import Tiling
from feeds.formats.tiledb.evolution import without_unwritten
from feeds.formats.tiledb.fragments import digest
from feeds.formats.tiledb.member import tiling_of
from feeds.formats.tiledb.pinned import PinnedArray
from feeds.formats.tiledb.raster_chunks import (
    MAX_BYTES,
    Chunking,
    TiledAxis,
    cell_ranges,
    chunk_spans,
)
from feeds.formats.tiledb.stitched import refuse_half_stitched
from feeds.formats.tiledb.version import CHANGED_REMEDY, ArrayVersion
from feeds.order.arrays import Array
from feeds.order.windows import FILLED_EDGES, Box, Grid, piece_ends
from feeds.windows import sliding
from feeds.windows.cutting import Wholes, piece_field
from feeds.windows.sliding import ORIGIN, SlidingWindow

CALL = "read_tiledb_windows"
MAX_WINDOW_BYTES = 2 << 30
MAX_CHUNKS = 1 << 22
NOTABLE_WASTE = 2


class RasterSource(ListedSource):
    """The array is the bounding box of what was written. A chunk is a box of whole windows."""

    changed_remedy = CHANGED_REMEDY

    def __init__(
        self,
        address: Address,
        window: SlidingWindow,
        columns: Sequence[str] | None,
        timestamp: int | None,
    ) -> None:
        version, uri = ArrayVersion.take(address, timestamp), address.uri
        self._pinned, self._window = version.pinned, window
        self._checksum, self._is_consolidated = version.checksum, version.is_consolidated
        self._metadata = version.metadata
        refuse_half_stitched(uri, self._metadata)
        self._features, tilings = self._pinned.read_once(partial(_attributes_and_tiles, version))
        if (box := version.box) is None:
            raise DataError(f"{uri} is empty: no cell was ever written to it. Write it first.")
        self._corner = tuple(first for first, _ in box)
        grid = sliding.grid_of(window, [last - first + 1 for first, last in box], f"{CALL}, {uri}")
        self.schema = self._schema(grid, columns)
        self.label = f"{CALL}({uri!r}, {window})"
        self.selection = f"{CALL}({sliding.placement(window)})"

        cells = [self._features[n].cell for n in self.schema if n != ORIGIN]
        cell_bytes = max(sum(fixed_bytes(cell) for cell in cells), 1)
        axes = [
            TiledAxis(axis, tile, (first - origin) % tile)
            for axis, (origin, tile), first in zip(grid.axes, tilings, self._corner, strict=True)
        ]
        spans = _spans(axes, cell_bytes, uri)
        bounds = tuple(axis.bounds(span) for axis, span in zip(axes, spans, strict=True))
        self._chunking = Chunking(grid, bounds)
        self._written: Array | None = None  # (fragments, axes, 2), where they leave holes
        if not covers([fragment.box for fragment in version.fragments], box):
            self._written = np.array([self._relative(f.box) for f in version.fragments])
        rows = self._row_counts()
        self._chunks = np.flatnonzero(rows)
        rows, left_out = rows[self._chunks], grid.count - int(rows.sum())
        held = self._chunking.cell_counts()[self._chunks] if len(rows) else rows
        self.manifest = Manifest(
            rows=rows,
            nbytes=held * cell_bytes + rows * 8 * len(axes),
            identity=digest(version.identity, spans),
            summary=f"{int(rows.sum()):,} windows at timestamp={version.timestamp}",
            dropped={NEVER_WRITTEN: left_out} if left_out else {},
        )
        self._remarks = _remarks(version, axes, spans, cell_bytes)
        used = {name: one for name, one in self._features.items() if name in self.schema}
        for said in lost_units(uri, used).values():
            warnings.warn(said, FeedWarning, stacklevel=4)
        if left_out:
            warnings.warn(
                f"{left_out:,} of the {grid.count:,} windows of {uri} have cells that were never "
                "written, and are left out. Write those cells to get them.",
                FeedWarning,
                stacklevel=4,
            )

    @cached_property
    def overlap(self) -> int:  # type: ignore[override]
        return self._chunking.overlap() if len(self._chunks) else 0

    @property
    def metadata(self) -> Mapping[str, object]:
        return self._metadata

    def checksum(self, chunks: Sequence[int]) -> str:
        return self._checksum

    def remarks(self) -> list[str]:
        return self._remarks

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        raster = _RasterReader(
            self._pinned,
            self._corner,
            self._window,
            {name: self._features[name] for name in columns if name != ORIGIN},
            {name: self.schema[name] for name in columns},
            self._is_consolidated,
        )
        return partial(raster.read, [self._chunk(int(self._chunks[s.chunk])) for s in spans])

    def _schema(self, grid: Grid, columns: Sequence[str] | None) -> Schema:
        require_unused(self._features, [ORIGIN], CALL)
        names = [name for name in columns or self._features if name != ORIGIN]
        require_columns({name: f.cell for name, f in self._features.items()}, names, CALL)
        schema = {}
        for name in names:
            cell, subject = self._features[name].cell, f"attribute {name!r} in {self._pinned.uri}"
            if cell.is_text or cell.is_ragged:
                problem = f"{subject} holds {cell}, but windows hold numbers. Leave it out with"
                cell = Field("", problem=f"{problem} columns=.")
            whole = cell.reshaped((*grid.shape, *cell.shape))
            schema[name] = cell if cell.problem else piece_field(self._window, whole, subject)
        return schema | {ORIGIN: Field("int64", (len(grid.axes),))}

    def _relative(self, box: Bounds) -> Box:
        """TileDB's first and last coordinates as starts and stops, counted from the corner."""
        return tuple((a - at, b - at + 1) for (a, b), at in zip(box, self._corner, strict=True))

    def _row_counts(self) -> Array:
        if not self._chunking.grid.count:
            return np.zeros(0, np.int64)
        counts = self._chunking.window_counts()
        if self._written is None:
            return counts
        return np.array([self._chunk(number).kept().sum() for number in range(len(counts))])

    def _chunk(self, number: int) -> "_WindowBox":
        chunk = _WindowBox(self._chunking.grid, self._chunking.windows_of(number), None)
        if self._written is None:
            return chunk
        low, high = np.array(chunk.cells).T
        boxes = np.clip(self._written, low[:, None], high[:, None])
        return _WindowBox(chunk.grid, chunk.windows, boxes[(np.diff(boxes) > 0).all(axis=(1, 2))])


@dataclass(frozen=True, eq=False)
class _WindowBox:
    grid: Grid
    windows: Box
    written: Array | None  # (boxes, axes, 2); None if all is

    @property
    def cells(self) -> Box:
        pairs = zip(self.grid.axes, self.windows, strict=True)
        return tuple(axis.cells_needed(*windows) for axis, windows in pairs)

    def kept(self) -> Array:
        """For each window along every axis, whether all its cells were written."""
        counts = [stop - first for first, stop in self.windows]
        if self.written is None or not len(self.written):
            return np.full(counts, self.written is None)
        # Cut at every border of a write, the chunk is a few boxes, each written or a hole.
        borders = [np.union1d(self.written[:, a], span) for a, span in enumerate(self.cells)]
        holes = np.ones([len(edges) - 1 for edges in borders], np.int64)
        for box in self.written:
            spans = (np.searchsorted(edges, span) for edges, span in zip(borders, box, strict=True))
            holes[tuple(slice(*span) for span in spans)] = 0
        for at, (axis, (first, stop)) in enumerate(zip(self.grid.axes, self.windows, strict=True)):
            lows, highs = cell_ranges(axis, np.arange(first, stop + 1))
            before = np.insert(holes.cumsum(at), 0, 0, axis=at)
            holes = before.take(np.searchsorted(borders[at], highs), at)
            holes -= before.take(np.searchsorted(borders[at], lows, side="right") - 1, at)
        kept: Array = holes == 0
        return kept

    def origins(self) -> Array:
        pairs = zip(np.nonzero(self.kept()), self.windows, strict=True)
        return self.grid.origins_of_places([places + first for places, (first, _) in pairs])


@dataclass(frozen=True)
class _RasterReader:
    """What a task needs to read any chunk."""

    pinned: PinnedArray
    corner: tuple[int, ...]
    window: SlidingWindow
    features: dict[str, Feature]
    schema: Schema
    is_consolidated: bool

    def read(self, chunks: list[_WindowBox], tally: Tally) -> Iterator[tuple[int, Rows]]:
        return ((index, self._rows(chunk, tally)) for index, chunk in enumerate(chunks))

    def _rows(self, chunk: _WindowBox, tally: Tally) -> Rows:
        origins, spans = chunk.origins(), chunk.cells
        lengths = np.broadcast_to(chunk.grid.shape, origins.shape)
        ends = piece_ends(sliding.rules_of(self.window), lengths, origins)
        box = tuple((at + a, at + b - 1) for at, (a, b) in zip(self.corner, spans, strict=True))
        found = self.pinned.read(read_rows, box, self.features, self.is_consolidated, tally)
        low = np.array(spans)[:, 0]
        columns = {
            name: self._pieces(cells, origins - low, ends - low, self.schema[name])
            for name, cells in found.items()
        } | {ORIGIN: Dense(origins)}
        return Rows({name: columns[name] for name in self.schema}, len(origins), (self.pinned.uri,))

    def _pieces(self, cells: Column, origins: Array, ends: Array, field: Field) -> Column:
        shape = np.array([[len(cells), *cells.field.shape]])
        rank, wholes = origins.shape[1], Wholes(as_cells(cells), shape)
        # A cell of several values adds an axis, which stays whole.
        origins = np.pad(origins, [(0, 0), (0, shape.size - rank)])
        ends = np.hstack([ends, shape[:, rank:].repeat(len(ends), axis=0)])
        if self.window.edge in FILLED_EDGES:
            wholes = wholes.filled_to(ends.max(axis=0, keepdims=True), self.window)
        kept = [*sliding.kept_axes(self.window), *range(rank, shape.size)]
        return wholes.pieces(np.zeros(len(ends), np.int64), origins, ends, kept, field.shape)


def _attributes_and_tiles(
    version: ArrayVersion, array: Any
) -> tuple[dict[str, Feature], list[Tiling]]:
    if array.schema.sparse:
        raise RecipeError(
            f"{CALL} cuts a dense array, but {array.uri} is sparse. Open it with read_tiledb, and "
            "cut its rows with slide."
        )
    features = without_unwritten(version, array, attributes_of(array))
    return features, [tiling_of(dimension) for dimension in array.schema.domain]


def _spans(axes: Sequence[TiledAxis], cell_bytes: int, uri: str) -> list[int]:
    sizes = tuple(tiled.axis.size for tiled in axes)
    if (nbytes := cell_bytes * math.prod(sizes)) > MAX_WINDOW_BYTES:
        raise RecipeError(
            f"{CALL}: a window of {uri} has shape {sizes} and takes {nbytes:,} bytes; the limit "
            "is 2 GiB. Use a smaller window."
        )
    spans = chunk_spans(axes, cell_bytes)
    pairs = zip(axes, spans, strict=True)
    if math.prod(-(-a.axis.count // max(a.windows(span), 1)) for a, span in pairs) > MAX_CHUNKS:
        raise RecipeError(
            f"{CALL}: what was written to {uri} spans {tuple(a.axis.length for a in axes)} cells, "
            f"which is more than {MAX_CHUNKS:,} chunks. Keep distant parts in arrays of their own."
        )
    return spans


def _remarks(
    version: ArrayVersion, axes: Sequence[TiledAxis], spans: Sequence[int], cell_bytes: int
) -> list[str]:
    uri, remarks = version.pinned.uri, []
    waste = math.prod(axis.waste(span) for axis, span in zip(axes, spans, strict=True))
    total = cell_bytes * math.prod(tiled.axis.length for tiled in axes)
    if waste > NOTABLE_WASTE and total > MAX_BYTES:
        remarks.append(
            f"Each tile of {uri} is fetched about {float(waste):.1f} times an epoch. Use tiles of "
            "about 1 MB or less, or windows that are smaller or overlap less."
        )
    if version.is_consolidated:
        remarks.append(
            f"{uri} was consolidated, so cells that were never written cannot be told from data. "
            "If it had any, filter out the windows that hold fill values."
        )
    return remarks
