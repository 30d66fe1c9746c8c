"""The windows of large dense TileDB arrays."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, FeedWarning
from feeds.core.schema import Field
from feeds.core.tally import Tally
from feeds.formats.source import ListedSource, Manifest, Reader, Span
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.coverage import NEVER_WRITTEN
from feeds.formats.tiledb.fragments import digest
from feeds.formats.tiledb.raster_chunks import MAX_BYTES
from feeds.formats.tiledb.raster_places import (
    GivenPlacing,
    GridPlacing,
    RandomPlacing,
    RasterPlacing,
    Spots,
    checked_origins,
)
from feeds.formats.tiledb.scene import CALL, Layer, Scene, cells_used, combined
from feeds.formats.tiledb.selection import contents_digest
from feeds.formats.tiledb.version import CHANGED_REMEDY, now
from feeds.order import hold_out
from feeds.order.arrays import Array
from feeds.windows import sliding
from feeds.windows.sliding import ORIGIN, SlidingWindow

Addresses = Mapping[str | None, Address]

SCENE = "scene"
NOTABLE_WASTE = 2
NOTABLE_GAP = 0.25


class RasterSource(ListedSource):
    """A chunk is neighbouring windows of one scene. `origins` has an entry for each scene."""

    changed_remedy = CHANGED_REMEDY

    def __init__(
        self,
        given: Addresses | Sequence[Addresses],
        window: SlidingWindow,
        columns: Sequence[str] | None,
        timestamp: int | None,
        origins: Literal["random"] | Sequence[object] | None,
        seed: int,
    ) -> None:
        listed = [given] if isinstance(given, Mapping) else given
        added = {ORIGIN: Field("int64", (len(window.size),))}
        if not isinstance(given, Mapping):
            added[SCENE], self.apart_by = Field("int64"), SCENE
        if timestamp is None and sum(map(len, listed)) > 1:
            timestamp = now()
        self._scenes = [Scene(one, window, columns, list(added), timestamp) for one in listed]
        _require_alike(self._scenes)
        self.schema = self._scenes[0].schema | added
        self._placings, choice = _placings(self._scenes, origins, seed)
        self.varies_by_epoch = origins == "random"
        self._is_grid = origins is None
        uris = {name: address.uri for name, address in listed[0].items()}
        shown = repr(uris.get(None, uris))
        shown = f"[{shown} and {len(listed) - 1:,} more]" if listed[1:] else shown
        self.label = f"{CALL}({shown}, {window}{choice})"
        self.selection = f"{CALL}({sliding.placement(window)}{choice})"
        self._list_chunks()
        self._leave_out_holes()
        small = [scene.uri for scene in self._scenes if not scene.grid.count]
        if small and len(small) < len(listed):
            warnings.warn(
                f"{len(small):,} of the scenes, such as {small[0]}, are too small for {window}, "
                'and are left out. Give the window edge="constant" or "mirror" to fill them up.',
                FeedWarning,
                stacklevel=4,
            )
        for said in dict.fromkeys(said for scene in self._scenes for said in scene.surprises()):
            warnings.warn(said, FeedWarning, stacklevel=4)

    @cached_property
    def overlap(self) -> int:  # type: ignore[override]
        return max(0, *(placing.overlap() for placing in self._placings))

    @property
    def metadata(self) -> Mapping[str, object]:
        return self._scenes[0].metadata

    def checksum(self, chunks: Sequence[int]) -> str:
        return combined([scene.checksum for scene in self._scenes])

    def sorted_columns(self) -> list[str]:
        return [SCENE] if self._scenes[1:] else []

    def remarks(self) -> list[str]:
        pairs = zip(self._scenes, self._placings, strict=True)
        return [remark for pair in pairs for remark in _remarks(*pair)]

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        return self.reader_in(0, spans, columns)

    def reader_in(self, epoch: int, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        chunks = [self._chunk(span.chunk) for span in spans]
        used = {chunk.scene for chunk in chunks}
        layers = {at: [layer.only(columns) for layer in self._scenes[at].layers] for at in used}
        raster = _RasterReader(self._scenes[0].window, layers, tuple(columns), self._is_grid)
        return partial(raster.read, chunks, epoch if self.varies_by_epoch else 0)

    def split(self, test_size: int | float, seed: int) -> tuple["RasterSource", "RasterSource"]:
        call, total = f"train_test_split({test_size}, seed={seed})", int(self.manifest.rows.sum())
        held_out = test_size if isinstance(test_size, int) else math.floor(total * test_size + 0.5)
        if not 0 < held_out < total:
            raise _empty_side(call, total, max(total - held_out, 0), min(held_out, total))
        windows = np.bincount(self._chunks[:, 0], self.manifest.rows, len(self._scenes))
        extents = [
            hold_out.Extent(
                int(count), [max(a.length - a.size, 0) + 1 for a in scene.grid.axes], one.shared
            )
            for count, scene, one in zip(windows, self._scenes, self._placings, strict=True)
        ]
        masks: tuple[list[Array], list[Array]] = ([], [])
        for pair in hold_out.sides(extents, self._cells, held_out, seed):
            for side, mask in zip(masks, pair, strict=True):
                side.append(np.packbits(mask))
        train, test = copy.copy(self), copy.copy(self)
        train._narrow(dict(enumerate(masks[0])))
        test._narrow(dict(enumerate(masks[1])))
        kept = int(train.manifest.rows.sum())
        if not kept:
            raise _empty_side(call, total, kept, held_out)
        if (gap := total - kept - held_out) > NOTABLE_GAP * total:
            warnings.warn(
                f"{call} gives {gap:,} of {total:,} windows to neither side, as they share cells "
                "with the test windows. Smaller windows, or a longer stride, lose fewer.",
                FeedWarning,
                stacklevel=4,
            )
        for number, (source, others) in enumerate([(train, held_out), (test, kept)]):
            source.label += f".{call}[{number}]"
            source.selection += f".{call}[{number}]"
            source._drop({"split": others, "split_gap": gap})
        test.varies_by_epoch = False  # so that the scores of two epochs can be compared
        return train, test

    def _list_chunks(self) -> None:
        pairs = list(zip(self._scenes, self._placings, strict=True))
        counts = [placing.counts for placing in self._placings]
        scenes = np.repeat(np.arange(len(counts)), list(map(len, counts)))
        self._chunks = np.c_[scenes, np.concatenate([np.arange(len(one)) for one in counts])]
        self._masks: dict[int, Array] = {}  # packed bits, for chunks that lack some windows
        rows = np.concatenate(counts)
        held = np.concatenate([one.cell_counts() * scene.cell_bytes for scene, one in pairs])
        self._timestamp = max(scene.timestamp for scene in self._scenes)
        self.manifest = Manifest(
            rows=rows,
            nbytes=held + rows * 8 * len(self._scenes[0].axes),
            identity=combined([digest(scene.identity, one.spans) for scene, one in pairs]),
            summary=self._summary(rows),
        )

    def _leave_out_holes(self) -> None:
        holed = np.flatnonzero([scene.has_holes for scene in self._scenes])
        masks, total = {}, int(self.manifest.rows.sum())
        for index in np.flatnonzero(np.isin(self._chunks[:, 0], holed)).tolist():
            cells = self._cells_of(index)
            masks[index] = np.packbits(self._scenes[cells.scene].is_written(*cells[2:]))
        self._narrow(masks)
        if left_out := total - int(self.manifest.rows.sum()):
            self._drop({NEVER_WRITTEN: left_out})
            where = self._scenes[holed[0]].uri + " and other scenes" * (len(self._scenes) > 1)
            warnings.warn(
                f"{left_out:,} of the {total:,} windows of {where} have cells that were never "
                "written, and are left out. Write those cells to get them.",
                FeedWarning,
                stacklevel=5,
            )

    def _narrow(self, masks: Mapping[int, Array]) -> None:
        """Keeps, of the windows that each of these chunks has now, those whose bit is set."""
        rows, narrowed = self.manifest.rows.copy(), dict(self._masks)
        for index, bits in masks.items():
            scene, number = self._chunks[index]
            mask = np.ones(self._placings[scene].counts[number], bool)
            if index in narrowed:
                mask = _unpacked(narrowed[index], len(mask))
            mask[mask.copy()] = _unpacked(bits, rows[index])
            rows[index] = np.count_nonzero(mask)
            if not mask.all():
                narrowed[index] = np.packbits(mask)
        kept = np.flatnonzero(rows)
        lost = (self.manifest.rows - rows) * 8 * len(self._scenes[0].axes)
        self._chunks = self._chunks[kept]
        self._masks = {int(np.searchsorted(kept, i)): m for i, m in narrowed.items() if rows[i]}
        self.manifest = replace(
            self.manifest,
            rows=rows[kept],
            nbytes=(self.manifest.nbytes - lost)[kept],
            summary=self._summary(rows),
        )

    def _drop(self, more: Mapping[str, int]) -> None:
        dropped = dict(self.manifest.dropped)
        dropped |= {reason: dropped.get(reason, 0) + rows for reason, rows in more.items() if rows}
        self.manifest = replace(self.manifest, dropped=dropped)

    def _summary(self, rows: Array) -> str:
        return f"{int(rows.sum()):,} windows at timestamp={self._timestamp}"

    def _chunk(self, index: int) -> "_Chunk":
        scene, number = self._chunks[index].tolist()
        return _Chunk(scene, self._placings[scene].spots(number), self._masks.get(index))

    def _cells(self) -> Iterator[hold_out.Cells]:
        return map(self._cells_of, range(len(self._chunks)))

    def _cells_of(self, index: int) -> hold_out.Cells:
        chunk = self._chunk(index)
        firsts, lasts = map(chunk.kept, chunk.spots.limits())
        used = cells_used(self._scenes[chunk.scene].grid, firsts, lasts)
        return hold_out.Cells(chunk.scene, firsts, *used)


@dataclass(frozen=True, eq=False)
class _Chunk:
    scene: int
    spots: Spots
    mask: Array | None

    def kept(self, values: Array) -> Array:
        return values if self.mask is None else values[_unpacked(self.mask, len(values))]


@dataclass(frozen=True)
class _RasterReader:
    """What a task needs to read its chunks."""

    window: SlidingWindow
    layers: dict[int, list[Layer]]  # by scene
    columns: tuple[str, ...]
    is_grid: bool

    def read(self, chunks: list[_Chunk], epoch: int, tally: Tally) -> Iterator[tuple[int, Rows]]:
        return ((index, self._rows(chunk, epoch, tally)) for index, chunk in enumerate(chunks))

    def _rows(self, chunk: _Chunk, epoch: int, tally: Tally) -> Rows:
        origins, layers = chunk.kept(chunk.spots.origins(epoch)), self.layers[chunk.scene]
        found: dict[str, Column] = {
            ORIGIN: Dense(np.ascontiguousarray(origins)),
            SCENE: Dense(np.full(len(origins), chunk.scene, np.int64)),
        }
        for layer in layers:
            if layer.features:
                own = sliding.own_origins(origins, self.window, layer.window)
                found |= layer.cut(own, self.is_grid and chunk.mask is None, tally)
        uris = tuple(layer.pinned.uri for layer in layers)
        return Rows({name: found[name] for name in self.columns}, len(origins), uris)


def _placings(
    scenes: Sequence[Scene], origins: Literal["random"] | Sequence[object] | None, seed: int
) -> tuple[list[RasterPlacing], str]:
    """With the arguments that chose them, as text."""
    if origins is None:
        return [GridPlacing(scene) for scene in scenes], ""
    if origins == "random":
        placings: list[RasterPlacing] = [
            RandomPlacing(one, seed, at) for at, one in enumerate(scenes)
        ]
        return placings, f", origins='random', seed={seed}"
    places = [checked_origins(*pair) for pair in zip(origins, scenes, strict=True)]
    choice = f", origins=<{sum(map(len, places)):,} places, {contents_digest(*places)}>"
    return [GivenPlacing(*pair) for pair in zip(scenes, places, strict=True)], choice


def _require_alike(scenes: Sequence[Scene]) -> None:
    first, *others = ({n: f.described for n, f in one.schema.items()} for one in scenes)
    for scene, columns in zip(scenes[1:], others, strict=True):
        if columns != first:
            raise DataError(
                f"{CALL}: all scenes need the same columns, but {scenes[0].uri} gives {first} and "
                f"{scene.uri} gives {columns}. Choose with columns=, or write them alike."
            )


def _unpacked(bits: Array, count: int) -> Array:
    return np.unpackbits(bits, count=count).view(bool)


def _empty_side(call: str, total: int, train: int, test: int) -> DataError:
    return DataError(
        f"{call} leaves {train} of {total} windows for training and {test} for testing, as the "
        "sides may share no cell. Change test_size, or use smaller windows."
    )


def _remarks(scene: Scene, placing: RasterPlacing) -> Iterator[str]:
    waste = math.prod(a.waste(span) for a, span in zip(placing.axes, placing.spans, strict=True))
    if waste > NOTABLE_WASTE and scene.cell_bytes * math.prod(scene.grid.shape) > MAX_BYTES:
        yield (
            f"Each tile of {scene.uri} is fetched about {float(waste):.1f} times an epoch. Use "
            "tiles of about 1 MB or less, or windows that are smaller or overlap less."
        )
    for layer in scene.layers:
        if layer.is_consolidated:
            yield (
                f"{layer.pinned.uri} was consolidated, so cells that were never written cannot be "
                "told from data. If it had any, filter out the windows that hold fill values."
            )
