"""Where the windows of a scene lie: on a grid, at random, or where the user says.

Saved states count in chunks and rows, so the arithmetic here may never change.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feeds.core.errors import RecipeError
from feeds.formats.tiledb.raster_chunks import Chunking, TiledAxis, chunk_spans
from feeds.formats.tiledb.scene import CALL, Scene, cells_used
from feeds.order.arrays import Array
from feeds.order.seeds import Purpose, bits
from feeds.order.split import mixed
from feeds.order.windows import FILLED_EDGES, WHOLE, Box, Grid
from feeds.windows import arrays, sliding

MAX_WINDOW_BYTES = 2 << 30
MAX_CHUNKS = 1 << 22


class Spots(ABC):
    """The windows of one chunk. It is small and picklable."""

    @abstractmethod
    def origins(self, epoch: int) -> Array:
        """int64 (windows, axes)."""

    def limits(self) -> tuple[Array, Array]:
        """The least and the greatest origin that each window has in any epoch."""
        origins = self.origins(0)
        return origins, origins


class RasterPlacing(ABC):
    """The windows of one scene, in chunks."""

    axes: Sequence[TiledAxis]
    spans: list[int]
    counts: Array  # the windows in each chunk
    shared: list[int]  # on each axis, how far a window can reach into the cells of the next

    @abstractmethod
    def spots(self, chunk: int) -> Spots: ...

    @abstractmethod
    def cell_counts(self) -> Array:
        """About how many cells each chunk holds."""

    def overlap(self) -> int:
        """How many places apart two windows that share a cell can be, at most."""
        return int(self.counts.sum()) - 1


class GridPlacing(RasterPlacing):
    def __init__(self, scene: Scene) -> None:
        self.axes, self.spans = scene.axes, _spans(scene.axes, scene)
        bounds = tuple(a.bounds(span) for a, span in zip(self.axes, self.spans, strict=True))
        self._chunking = Chunking(scene.grid, bounds)
        self.counts = self._chunking.window_counts() if scene.grid.count else np.zeros(0, np.int64)
        self.shared = [max(a.size - a.rule.stride, 0) * (a.count > 1) for a in scene.grid.axes]

    def spots(self, chunk: int) -> Spots:
        return _GridSpots(self._chunking.grid, self._chunking.windows_of(chunk))

    def cell_counts(self) -> Array:
        return self._chunking.cell_counts() if len(self.counts) else self.counts

    def overlap(self) -> int:
        return self._chunking.overlap() if len(self.counts) else 0


class RandomPlacing(RasterPlacing):
    """As many windows as on the grid. Each is drawn from its own equal share of all origins.

    So every origin is as likely as any other, no part goes without, and a chunk stays one box.
    """

    def __init__(self, scene: Scene, seed: int, number: int) -> None:
        grid, self._seed, self._number = scene.grid, seed, number
        choices = _choices(grid)
        if any(n * axis.count >= 2**62 for n, axis in zip(choices, grid.axes, strict=True)):
            raise RecipeError(
                f"{CALL}: {scene.uri} has too many windows to place at random. Use a larger stride."
            )
        self.axes = [_LooseAxis(**vars(tiled)) for tiled in scene.axes]
        self.spans, bounds = _spans(self.axes, scene), []
        for tiled, span, places in zip(self.axes, self.spans, choices, strict=True):
            count = tiled.axis.count
            edges = np.arange(span - tiled.phase, places, span)
            bounds.append(np.unique(np.concatenate([[0], -(-edges * count // places), [count]])))
        self._chunking = Chunking(grid, tuple(bounds))
        self.counts = self._chunking.window_counts() if grid.count else np.zeros(0, np.int64)
        self.shared = [(axis.size - 1) * axis.is_cut for axis in grid.axes]

    def spots(self, chunk: int) -> Spots:
        chunking = self._chunking
        return _RandomSpots(chunking.grid, chunking.windows_of(chunk), self._seed, self._number)

    def cell_counts(self) -> Array:
        box = math.prod(a.cells(span) for a, span in zip(self.axes, self.spans, strict=True))
        cells: Array = np.minimum(box, self.counts * math.prod(a.axis.size for a in self.axes))
        return cells


class GivenPlacing(RasterPlacing):
    """A chunk is the windows that start in one box of tiles, in the order given."""

    def __init__(self, scene: Scene, origins: Array) -> None:
        self._grid = scene.grid
        self.axes = [_LooseAxis(**vars(tiled)) for tiled in scene.axes]
        self.spans = _spans(self.axes, scene)
        places = (origins + [tiled.phase for tiled in self.axes]) // self.spans
        order = np.lexsort(places.T[::-1])
        self._origins = origins[order]
        firsts = np.flatnonzero(np.diff(places[order], axis=0, prepend=-1).any(axis=1))
        self._bounds = np.append(firsts, len(origins))
        self.counts = np.diff(self._bounds)
        self.shared = [(axis.size - 1) * axis.is_cut for axis in scene.grid.axes]

    def spots(self, chunk: int) -> Spots:
        return _GivenSpots(self._origins[self._bounds[chunk] : self._bounds[chunk + 1]])

    def cell_counts(self) -> Array:
        if not len(self.counts):
            return self.counts
        lows, highs = cells_used(self._grid, self._origins, self._origins)
        firsts = self._bounds[:-1]
        box = (np.maximum.reduceat(highs, firsts) - np.minimum.reduceat(lows, firsts)).prod(axis=1)
        cells: Array = np.minimum(box, self.counts * math.prod(a.size for a in self._grid.axes))
        return cells


def checked_origins(given: object, scene: Scene) -> Array:
    """A user's places in a scene, with an entry for each of the window's axes."""
    window, grid, cuts = scene.window, scene.grid, sliding.cut_axes(scene.window)
    found = arrays.to_numpy(arrays.as_numbers(given, f"{CALL}: origins"))
    origins = np.zeros((len(found) if found.ndim else 0, len(grid.axes)), np.int64)
    if found.ndim and not len(found):
        return origins
    found = found[:, None] if found.ndim == len(cuts) == 1 else found
    if found.dtype.kind not in "iu" or found.shape[1:] not in ((len(cuts),), (len(grid.axes),)):
        raise RecipeError(
            f"{CALL}: the origins in {scene.uri} must be integers of shape (windows, "
            f"{len(grid.axes)}), not {found.dtype} of shape {found.shape}."
        )
    origins[:, cuts if found.shape[1] == len(cuts) else slice(None)] = found
    is_filled = window.edge in FILLED_EDGES
    last = [a.length - (1 if is_filled and a.rule.size != WHOLE else a.size) for a in grid.axes]
    if (outside := ((origins < 0) | (origins > last)).any(axis=1)).any():
        raise RecipeError(
            f"{CALL}: {int(outside.sum()):,} of the origins, such as "
            f"{tuple(origins[outside][0].tolist())}, put {window} outside {scene.uri}, whose shape "
            f"is {grid.shape}. They count from its corner: clip them to between 0 and {last}."
        )
    return origins


@dataclass(frozen=True)
class _LooseAxis(TiledAxis):
    """Its windows may start at any cell."""

    def overhang(self, span: int) -> int:
        return self.axis.size - 1


@dataclass(frozen=True, eq=False)
class _GridSpots(Spots):
    grid: Grid
    windows: Box

    def origins(self, epoch: int) -> Array:
        return self.grid.origins_of_places(list(_numbers(self.windows).T))


@dataclass(frozen=True, eq=False)
class _RandomSpots(Spots):
    grid: Grid
    windows: Box
    seed: int
    scene: int

    def origins(self, epoch: int) -> Array:
        # By the window's number, so that neither the tiles nor `columns` move it.
        numbers, rank = _numbers(self.windows), len(self.windows)
        keys = mixed(np.ravel_multi_index(tuple(numbers.T), self.grid.counts).astype(np.uint64))
        salts = bits(self.seed, Purpose.USER, epoch, self.scene).jumped().random_raw(rank)
        draws = mixed(keys[:, None] + salts) % _choices(self.grid).astype(np.uint64)
        return self._at(numbers, draws.astype(np.int64))

    def limits(self) -> tuple[Array, Array]:
        numbers = _numbers(self.windows)
        return self._at(numbers, 0), self._at(numbers, _choices(self.grid) - 1)

    def _at(self, numbers: Array, draws: Array | int) -> Array:
        origins: Array = (numbers * _choices(self.grid) + draws) // self.grid.counts
        return origins


@dataclass(frozen=True, eq=False)
class _GivenSpots(Spots):
    places: Array

    def origins(self, epoch: int) -> Array:
        return self.places


def _numbers(windows: Box) -> Array:
    """Each window's number along every axis: (windows, axes)."""
    inside = np.indices([stop - first for first, stop in windows]).reshape(len(windows), -1)
    numbers: Array = inside.T + [first for first, _ in windows]
    return numbers


def _choices(grid: Grid) -> Array:
    """How many origins each axis has."""
    return np.array([max(axis.length - axis.size + 1, 1) for axis in grid.axes])


def _spans(axes: Sequence[TiledAxis], scene: Scene) -> list[int]:
    sizes = tuple(tiled.axis.size for tiled in axes)
    if (nbytes := scene.cell_bytes * math.prod(sizes)) > MAX_WINDOW_BYTES:
        raise RecipeError(
            f"{CALL}: a window of {scene.uri} has shape {sizes} and takes {nbytes:,} bytes; the "
            "limit is 2 GiB. Use a smaller window."
        )
    spans = chunk_spans(axes, scene.cell_bytes)
    pairs = zip(axes, spans, strict=True)
    if math.prod(-(-a.axis.count // max(a.windows(span), 1)) for a, span in pairs) > MAX_CHUNKS:
        raise RecipeError(
            f"{CALL}: what was written to {scene.uri} spans {scene.grid.shape} cells, which is "
            f"more than {MAX_CHUNKS:,} chunks. Keep distant parts in arrays of their own."
        )
    return spans
