"""One dense array, or several on one grid, from which windows are cut together."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feeds.columns.base import Column
from feeds.columns.pieces import as_cells
from feeds.columns.rows import concat
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, Schema, fixed_bytes, require_columns, require_unused
from feeds.core.tally import Tally
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.attributes import Feature, attributes_of, lost_units, read_rows
from feeds.formats.tiledb.coverage import box_shape, covers
from feeds.formats.tiledb.cutting import Tiling
from feeds.formats.tiledb.evolution import without_unwritten
from feeds.formats.tiledb.fragments import digest
from feeds.formats.tiledb.member import tiling_of
from feeds.formats.tiledb.pinned import PinnedArray
from feeds.formats.tiledb.raster_chunks import TiledAxis
from feeds.formats.tiledb.stitched import refuse_half_stitched
from feeds.formats.tiledb.version import ArrayVersion
from feeds.order import boxes
from feeds.order.arrays import Array
from feeds.order.windows import FILLED_EDGES, Grid, piece_ends
from feeds.windows import sliding
from feeds.windows.cutting import Wholes, piece_field
from feeds.windows.sliding import SlidingWindow

CALL = "read_tiledb_windows"
SMALL_READ_CELLS = 1 << 14  # fewer are not worth a query of their own


@dataclass(frozen=True, eq=False)
class Layer:
    """What a task needs to cut one array: the bounding box of what was written to it."""

    pinned: PinnedArray
    corner: tuple[int, ...]
    window: SlidingWindow  # with this array's axes
    axes: tuple[TiledAxis, ...]
    features: dict[str, Feature]  # by column
    is_consolidated: bool

    @property
    def grid(self) -> Grid:
        return Grid(tuple(tiled.axis for tiled in self.axes))

    @property
    def cell_bytes(self) -> int:
        return sum(fixed_bytes(feature.cell) for feature in self.features.values())

    @property
    def window_bytes(self) -> int:
        return self.cell_bytes * math.prod(tiled.axis.size for tiled in self.axes)

    def only(self, columns: Iterable[str]) -> "Layer":
        return replace(self, features={n: self.features[n] for n in columns if n in self.features})

    def on_cuts(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(values[axis] for axis in sliding.cut_axes(self.window))

    def field(self, name: str) -> Field:
        cell, subject = self.features[name].cell, f"attribute {name!r} in {self.pinned.uri}"
        if cell.is_text or cell.is_ragged:
            problem = f"{subject} holds {cell}, but windows hold numbers. Leave it out with"
            return Field("", problem=f"{problem} columns=.")
        whole = cell.reshaped((*self.grid.shape, *cell.shape))
        return cell if cell.problem else piece_field(self.window, whole, subject)

    def cut(self, origins: Array, is_full: bool, tally: Tally) -> dict[str, Column]:
        """Unless the windows are known to fill their bounds, only tiles near them are read."""
        lows, highs = cells_used(self.grid, origins, origins)
        if is_full:
            return self._cut_box(origins, lows, highs, tally)
        tile, phase = np.array([(axis.tile, axis.phase) for axis in self.axes]).T
        least = round(SMALL_READ_CELLS ** (1 / len(tile)))
        unit = tile * np.maximum(least // tile, 1) if tile.prod() < SMALL_READ_CELLS else tile
        groups = list(boxes.neighbourhoods((lows + phase) // unit, -(-(highs + phase) // unit)))
        parts = [self._cut_box(origins[at], lows[at], highs[at], tally) for at in groups]
        order = np.argsort(np.concatenate(groups))
        return {name: concat([p[name].compact() for p in parts]).take(order) for name in parts[0]}

    def _cut_box(
        self, origins: Array, lows: Array, highs: Array, tally: Tally
    ) -> dict[str, Column]:
        low, high = lows.min(axis=0), highs.max(axis=0)
        spans = zip(self.corner, low.tolist(), high.tolist(), strict=True)
        box = tuple((at + start, at + stop - 1) for at, start, stop in spans)
        found = self.pinned.read(read_rows, box, self.features, self.is_consolidated, tally)
        lengths = np.broadcast_to(self.grid.shape, origins.shape)
        ends = piece_ends(sliding.rules_of(self.window), lengths, origins)
        return {
            name: self._pieces(cells, origins - low, ends - low, self.field(name))
            for name, cells in found.items()
        }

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


class Scene:
    """The name None stands for an array read alone. `taken` are the columns that the feed adds."""

    def __init__(
        self,
        addresses: Mapping[str | None, Address],
        window: SlidingWindow,
        columns: Sequence[str] | None,
        taken: Sequence[str],
        timestamp: int | None,
    ) -> None:
        versions = {name: ArrayVersion.take(one, timestamp) for name, one in addresses.items()}
        layers = _layers(versions, window)
        self.window, self.uri = window, layers[0].pinned.uri
        homes = {name: layer for layer in layers for name in layer.features}
        if len(homes) < sum(len(layer.features) for layer in layers):
            raise RecipeError(f"{CALL}: two arrays of {list(addresses)} give one column's name.")
        require_unused(homes, taken, CALL)
        names = [name for name in columns or homes if name not in taken]
        require_columns({name: one.features[name].cell for name, one in homes.items()}, names, CALL)
        self.schema: Schema = {name: homes[name].field(name) for name in names}
        self.layers = [layer.only(names) for layer in layers]
        self.axes = self._tiled_axes()
        self.grid = Grid(tuple(tiled.axis for tiled in self.axes))
        self.window_bytes = sum(layer.window_bytes for layer in self.layers)
        cells = math.prod(axis.size for axis in self.grid.axes)
        self.cell_bytes = max(-(-self.window_bytes // cells), 1)
        found = list(versions.values())
        self._written = [_written(v, layer) for v, layer in zip(found, layers, strict=True)]
        self.has_holes = any(written is not None for written in self._written)
        self.timestamp = max(version.timestamp for version in found)
        self.metadata = {k: v for version in reversed(found) for k, v in version.metadata.items()}
        self.identity = combined(sorted(version.identity for version in found))
        self.checksum = combined(sorted(version.checksum for version in found))

    def is_written(self, lows: Array, highs: Array) -> Array:
        """Which of these boxes of cells every array has."""
        kept = np.ones(len(lows), bool)
        for layer, written in zip(self.layers, self._written, strict=True):
            if written is not None:
                stops = np.tile(layer.grid.shape, (len(highs), 1))
                stops[:, sliding.cut_axes(layer.window)] = highs[:, sliding.cut_axes(self.window)]
                starts = sliding.own_origins(lows, self.window, layer.window)
                kept &= boxes.within(starts, stops, written)
        return kept

    def surprises(self) -> list[str]:
        found = (lost_units(layer.pinned.uri, layer.features) for layer in self.layers)
        return [said for one in found for said in one.values()]

    def _tiled_axes(self) -> list[TiledAxis]:
        """The window's axes, with the tiles of the array that has the most bytes."""
        axes = list(next(one for one in self.layers if one.window.size == self.window.size).axes)
        widest = max(self.layers, key=lambda layer: layer.window_bytes)
        cuts = zip(sliding.cut_axes(self.window), sliding.cut_axes(widest.window), strict=True)
        for axis, own in cuts:
            axes[axis] = widest.axes[own]
        return axes


def cells_used(grid: Grid, firsts: Array, lasts: Array) -> tuple[Array, Array]:
    """Where the cells start and stop of windows whose origins lie from `firsts` to `lasts`."""
    lengths, ends = np.array(grid.shape), lasts + [axis.size for axis in grid.axes]
    if grid.axes[0].rule.edge == "mirror":
        reflected = np.clip(2 * lengths - 1 - ends, 0, firsts)
        firsts = np.where(ends > lengths, reflected, firsts)
    return firsts, np.minimum(ends, lengths)


def combined(digests: Sequence[str]) -> str:
    return digests[0] if len(digests) == 1 else digest(digests)


def _layers(versions: Mapping[str | None, ArrayVersion], window: SlidingWindow) -> list[Layer]:
    layers = [_layer(name, version, window) for name, version in versions.items()]
    first = layers[0]
    if all(layer.window.size != window.size for layer in layers):
        sliding.check_fit(window, first.grid.shape, f"{CALL}, {first.pinned.uri}: the array")
    places = [(one.on_cuts(one.grid.shape), one.on_cuts(one.corner)) for one in layers]
    for layer, place in zip(layers, places, strict=True):
        if place != places[0]:
            raise DataError(
                f"{CALL}: joined arrays need the same cells on the axes that {window} cuts, but "
                f"{first.pinned.uri} has shape {first.grid.shape} from {first.corner}, and "
                f"{layer.pinned.uri} has {layer.grid.shape} from {layer.corner}. Write them on "
                "one grid, and give the window -1 where only one has an axis."
            )
    return layers


def _layer(name: str | None, version: ArrayVersion, window: SlidingWindow) -> Layer:
    uri = version.pinned.uri
    refuse_half_stitched(uri, version.metadata)
    features, tilings = version.pinned.read_once(partial(_attributes_and_tiles, version))
    if (box := version.box) is None:
        raise DataError(f"{uri} is empty: no cell was ever written to it. Write it first.")
    if name is not None:
        is_one = len(features) == 1
        features = {name if is_one else f"{name}.{own}": one for own, one in features.items()}
    own, corner = sliding.for_rank(window, len(box)), tuple(first for first, _ in box)
    grid = sliding.grid_of(own, box_shape(box), f"{CALL}, {uri}")
    axes = tuple(
        TiledAxis(axis, tile, (first - origin) % tile)
        for axis, (origin, tile), first in zip(grid.axes, tilings, corner, strict=True)
    )
    return Layer(version.pinned, corner, own, axes, features, version.is_consolidated)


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


def _written(version: ArrayVersion, layer: Layer) -> Array | None:
    """Where the writes start and stop, (fragments, axes, 2), if they leave holes."""
    found = [fragment.box for fragment in version.fragments]
    if covers(found, version.box or ()):
        return None
    pairs = (zip(box, layer.corner, strict=True) for box in found)
    return np.array([[(a - at, b - at + 1) for (a, b), at in box] for box in pairs])
