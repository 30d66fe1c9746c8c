"""Putting pieces back together as they come, in any order."""

import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from feeds.core.errors import DataError, FeedWarning, RecipeError, flag, whole_number
from feeds.order.arrays import Array
from feeds.windows import arrays, outputs, sliding
from feeds.windows.canvas import Blend, Canvas, Pattern
from feeds.windows.outputs import Scale
from feeds.windows.sliding import SlidingWindow

if TYPE_CHECKING:
    from feeds.stitching.likeness import Likeness

MAX_PIECES = 2**31
NAMED_PIECES = 5


class _Stitch(Protocol):
    remedy: str  # for missing pieces

    def add(self, pieces: list[Any], origins: Array, numbers: Array) -> None: ...

    def seen(self) -> Array:
        """bool (pieces,)."""

    def result(self) -> Any: ...


class Stitcher:
    """Like `window.unslice`, for pieces that come in any order, and some perhaps twice.

    Without `out`, the result grows in this process, on the device of the first piece. With `out`,
    a TileDB URI, any number of processes may `add`, each to a copy or to a Stitcher of its own with
    the same arguments. Their pieces wait in `<out>.pieces` until one process calls `result`.
    `config` holds TileDB settings, and `overwrite` lets the result replace an array.

    `shape` and the origins are the input's. With `channels`, a piece is that many classes and then
    the axes that are cut. `scale` is its size over the input's, and `margin` the cells that it then
    lacks at each end. `like`, a TileDB URI, lends the result its shape, coordinates and metadata.
    """

    def __init__(
        self,
        window: SlidingWindow,
        shape: Sequence[int] | None = None,
        *,
        blend: Blend = "avg",
        out: str | PathLike[str] | None = None,
        config: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        channels: int | None = None,
        scale: Scale = 1,
        margin: int | Sequence[int] = 0,
        like: str | PathLike[str] | None = None,
    ) -> None:
        self._window = sliding.require_window(window, "Stitcher")
        overwrite = flag("Stitcher's overwrite", overwrite)
        if out is None and (config is not None or overwrite or like is not None):
            raise RecipeError(
                "Stitcher: config=, overwrite= and like= need out=, the array to write."
            )
        likeness = None if like is None else _likeness(like, config, window, shape)
        if (shape := likeness.shape if shape is None and likeness else shape) is None:
            raise RecipeError("Stitcher needs the shape that was cut, or like=, an array of it.")
        pattern = sliding.pattern_of(window, shape, blend, "Stitcher")
        self._grid = pattern.grid
        if self._grid.count > MAX_PIECES:
            raise RecipeError(
                f"Stitcher takes at most {MAX_PIECES:,} pieces, but {window} cuts "
                f"{self._grid.shape} into {self._grid.count:,}. Use a larger stride."
            )
        scales = outputs.scales_of(window, scale, "Stitcher")
        pattern = outputs.scaled(pattern, scales, "Stitcher")
        pattern = outputs.cropped(pattern, window, margin, "Stitcher")
        axes: list[int | None] = list(range(len(window.size)))
        self._channels = None if channels is None else whole_number("Stitcher's channels", channels)
        if self._channels:
            axes = [None, *sliding.cut_axes(window)]
            pattern = outputs.arranged(pattern, axes, self._channels)
        self._outputs = pattern.grid
        self._stitch: _Stitch
        if out is None:
            self._stitch = _MemoryStitch(pattern)
        else:
            from feeds.stitching.stored_stitch import StoredStitch

            lent = likeness.lent(axes, scales) if likeness else []
            metadata = likeness.metadata if likeness else {}
            self._stitch = StoredStitch(window, pattern, out, config, overwrite, lent, metadata)
        if likeness and likeness.metadata and set(scales) != {1}:
            warnings.warn(
                f"Stitcher copies the metadata of {likeness.uri} unchanged, at scale={scale!r}. "
                "If it holds a cell's size, as a geotransform does, correct that in the result.",
                FeedWarning,
                stacklevel=2,
            )
        sliding.warn_of_gaps(window, pattern, "Stitcher")

    def add(self, pieces: Iterable[Any], origins: Any) -> None:
        """Takes a batch of pieces and their `window_origin`. With `out`, they are then stored."""
        pieces = [_detached(piece) for piece in pieces]
        places = self._places(origins, len(pieces))
        numbers = self._grid.numbers_at(places)
        if (numbers < 0).any():
            origin = tuple(places[numbers < 0][0].tolist())
            raise DataError(
                f"Stitcher: {self._window} has no piece at {origin} in shape {self._grid.shape}. "
                "Use the window and the shape that were cut."
            )
        for piece in pieces if self._channels else ():
            if piece.shape[:1] != (self._channels,):
                raise DataError(
                    f"Stitcher: with channels={self._channels}, a piece's first axis is that long, "
                    f"but one has shape {tuple(piece.shape)}. Put the classes first."
                )
        numbers, firsts = np.unique(numbers, return_index=True)
        if len(numbers):
            self._stitch.add([pieces[at] for at in firsts], self._outputs.origins(numbers), numbers)

    def missing(self) -> Array:
        """The origins of the pieces that have not come yet: int64 (pieces, axes)."""
        return self._grid.origins(np.flatnonzero(~self._stitch.seen()))

    def result(self) -> Any:
        """The stitched array or tensor; with `out`, the URI of the finished array."""
        if (absent := np.flatnonzero(~self._stitch.seen())).size:
            named = [tuple(at) for at in self._grid.origins(absent[:NAMED_PIECES]).tolist()]
            more = " and more, which missing() lists" if len(absent) > NAMED_PIECES else ""
            raise DataError(
                f"Stitcher lacks {len(absent):,} of its {self._grid.count:,} pieces, at "
                f"{', '.join(map(str, named))}{more}. {self._stitch.remedy}"
            )
        return self._stitch.result()

    def __repr__(self) -> str:
        return f"Stitcher({self._window}, {self._grid.shape})"

    def _places(self, origins: Any, count: int) -> Array:
        expected = (count, len(self._grid.axes))
        places = arrays.to_numpy(arrays.as_numbers(origins, "Stitcher: origins"))
        if not count and not places.size:
            return np.zeros(expected, np.int64)
        if places.shape != expected or places.dtype.kind not in "iu":
            raise DataError(
                f"Stitcher: the origins of {count} pieces are integers of shape {expected}, not "
                f"{places.dtype} of shape {places.shape}. Pass a batch and its window_origin."
            )
        return places.astype(np.int64)


class _MemoryStitch:
    remedy = "Add them. To add from several processes, give out=: copies in memory share nothing."

    def __init__(self, pattern: Pattern) -> None:
        self._canvas = Canvas(pattern)
        self._seen = np.zeros(pattern.grid.count, bool)
        self._result: Any = None
        self._lock = threading.Lock()

    def add(self, pieces: list[Any], origins: Array, numbers: Array) -> None:
        with self._lock:
            for piece, origin, number in zip(pieces, origins.tolist(), numbers, strict=True):
                if not self._seen[number]:
                    self._canvas.add(piece, origin)
                    self._seen[number] = True

    def seen(self) -> Array:
        return self._seen

    def result(self) -> Any:
        with self._lock:
            if self._result is None:
                self._result = self._canvas.finish()
            return self._result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def _likeness(
    like: object, config: object, window: SlidingWindow, shape: Sequence[int] | None
) -> "Likeness":
    from feeds.stitching.likeness import Likeness

    found = Likeness.of(like, config, window)
    given = found.shape if shape is None else sliding.grid_of(window, shape, "Stitcher").shape
    if any(given[axis] != found.shape[axis] for axis in sliding.cut_axes(window)):
        raise RecipeError(
            f"Stitcher: shape is {given}, but like={found.uri} has {found.shape}. Leave shape out."
        )
    return found


def _detached(piece: Any) -> Any:
    """Without its graph, or the Stitcher would keep every forward pass alive."""
    numbers = arrays.as_numbers(piece, "Stitcher: a piece")
    return numbers.detach() if arrays.is_tensor(numbers) else numbers
