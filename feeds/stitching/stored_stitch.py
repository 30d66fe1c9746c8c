"""Stitching into TileDB: pieces are stored as they come, and blended block by block at the end."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from feeds.core.errors import DataError, FeedWarning, RecipeError, StateError
from feeds.formats.tiledb.address import Address, twice
from feeds.formats.tiledb.replacing import whole_array
from feeds.order.arrays import Array
from feeds.order.windows import Box, piece_ends
from feeds.stitching import piece_array
from feeds.stitching.likeness import Dimension
from feeds.stitching.piece_array import Description, PieceArray
from feeds.stitching.result_array import ResultArray
from feeds.storage.base import AccessError
from feeds.windows import arrays
from feeds.windows.canvas import Canvas, Pattern, require_dtype
from feeds.windows.sliding import SlidingWindow

READ_BYTES = 16 << 20
SMALL_PIECE_CELLS = 1 << 12  # smaller pieces share a tile while they wait
ABANDONED_HOURS = 2  # a restart, or a writer that starts late, comes sooner
DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}


class StoredStitch:
    """Holds only addresses, so that it can be pickled, and so that a restart loses nothing."""

    remedy = "Add them, and call result() only after every process has finished adding."

    def __init__(
        self,
        window: SlidingWindow,
        pattern: Pattern,
        out: object,
        config: object,
        overwrite: bool,
        dimensions: Sequence[Dimension | None],
        metadata: Mapping[str, object],
    ) -> None:
        self._window, self._pattern, self._overwrite = window, pattern, overwrite
        self._dimensions, self._metadata = dimensions, metadata
        self._out = Address.of(out, config, "Stitcher")
        self._pieces = PieceArray(Address(f"{self._out.uri}.pieces", self._out.config))
        self._agreed: Description | None = None
        self._has_finished = False
        if not pattern.grid.count:
            raise RecipeError(
                f"Stitcher: {window} cuts no piece from {pattern.grid.shape}. Use a smaller "
                'window, or edge="constant", "mirror" or "partial".'
            )
        self._is_finished()  # refuses to replace something, before any work is spent
        if self._stored_description() and (hours := self._pieces.idle_hours()) >= ABANDONED_HOURS:
            warnings.warn(
                f"{self._pieces.address.uri} holds pieces that were last added to {hours:,.0f} "
                "hours ago, and they count until they are added again. If they are from an "
                "abandoned run, delete that folder.",
                FeedWarning,
                stacklevel=3,
            )

    def add(self, pieces: list[Any], origins: Array, numbers: Array) -> None:
        pieces = [arrays.to_numpy(piece) for piece in pieces]
        pattern, dtype = self._pattern.fitted_to(pieces[0].shape), pieces[0].dtype.name
        for piece, origin in zip(pieces, origins.tolist(), strict=True):
            pattern.unsqueezed(piece, origin)
            require_dtype(piece.dtype.name, dtype, origin)
        if dtype not in DTYPES or not pieces[0].size:
            raise DataError(f"Stitcher cannot store {dtype} pieces of shape {pieces[0].shape}.")
        if (description := self._describe(pattern, dtype)) != self._agreed:
            self._join(description, pieces[0].size)
        little = np.dtype(dtype).newbyteorder("<")
        pieces = [piece.astype(little, copy=False) for piece in pieces]
        twice(partial(self._pieces.write, numbers, pieces), AccessError)

    def seen(self) -> Array:
        count = self._pattern.grid.count
        if self._is_finished():
            return np.ones(count, bool)
        return self._pieces.seen(count) if self._stored_description() else np.zeros(count, bool)

    def result(self) -> str:
        if not self._is_finished():
            description = self._stored_description()
            assert description
            self._write(description)
        self._has_finished, self._agreed = True, None
        twice(self._pieces.remove)
        return self._out.uri

    def _describe(self, pattern: Pattern, dtype: str) -> Description:
        window = self._window
        is_whole = window.value % 1 == 0
        rules = [axis.rule for axis in self._pattern.grid.axes]
        margins = (
            {"margin": list(map(pattern.margin, range(len(rules))))} if pattern.margins else {}
        )
        return margins | {
            "size": [rule.size for rule in rules],
            "stride": [rule.stride for rule in rules],
            "edge": window.edge,
            "value": str(int(window.value) if is_whole else window.value),  # JSON has no NaN
            "squeeze": bool(window.squeeze),
            "blend": pattern.blend,
            "shape": list(pattern.grid.shape),
            "dtype": dtype,
        }

    def _fitted(self, stored: Description) -> Pattern:
        """The pattern, with the lengths that only the pieces could tell."""
        shape = stored.get("shape")
        is_shape = isinstance(shape, list) and all(type(n) is int and n > 0 for n in shape)
        if not is_shape or len(stored["shape"]) != len(self._pattern.grid.axes):
            return self._pattern
        return self._pattern.fitted_to([stored["shape"][axis] for axis in self._pattern.kept])

    def _expected(self, stored: Description) -> Description:
        dtype = str(stored.get("dtype"))
        return self._describe(self._fitted(stored), dtype if dtype in DTYPES else "a number type")

    def _stored_description(self, own: Description | None = None) -> Description | None:
        """What the waiting pieces are. It is an error if any of them belong to another stitch."""
        stored = self._pieces.descriptions()
        for description in stored:
            expected = own or self._expected(stored[0])
            if differences := _differences(description, expected):
                raise StateError(
                    f"{self._pieces.address.uri} holds pieces of another stitch: {differences}. "
                    "Make every process add the same kind; to start again, delete that folder."
                )
        return stored[0] if stored else None

    def _join(self, description: Description, piece_cells: int) -> None:
        if self._is_finished():
            raise DataError(
                f"{self._out.uri} is already stitched, so it takes no more pieces. To replace it, "
                "make a new Stitcher with overwrite=True."
            )
        if not self._stored_description(description):
            self._pieces.create(description, max(SMALL_PIECE_CELLS // piece_cells, 1))
            self._stored_description(description)
        self._agreed = description

    def _is_finished(self) -> bool:
        """Whether `out` holds the result. It is an error if it holds what must not be replaced."""
        if self._has_finished:
            return True
        if not ResultArray(self._out).exists() or self._overwrite:
            return False
        stored = piece_array.descriptions_of(whole_array(self._out))
        if not stored or _differences(stored[0], self._expected(stored[0])):
            raise DataError(
                f"{self._out.uri} already holds another array. Give the Stitcher another out=, or "
                "overwrite=True to replace it."
            )
        return True

    def _write(self, description: Description) -> None:
        pattern, dtype = self._fitted(description), description["dtype"]

        def blended(box: Box) -> Any:
            canvas = Canvas(pattern, box, dtype)
            for piece, origin in self._read(pieces, pattern, dtype, box):
                canvas.add(piece, origin)
            return canvas.finish()

        with self._pieces.opened() as pieces:
            result = ResultArray(self._out, self._dimensions, self._metadata)
            result.write(pattern.grid, pattern.result_dtype(dtype), blended, description)

    def _read(
        self, array: Any, pattern: Pattern, dtype: str, box: Box
    ) -> Iterator[tuple[Array, list[int]]]:
        """The pieces on a box, in the order of `slice`, so that sums round as in `unslice`."""
        numbers = pattern.grid.numbers_touching(box)
        origins, item = pattern.grid.origins(numbers), np.dtype(dtype).newbyteorder("<")
        shapes = _piece_shapes(pattern, origins)[:, pattern.kept]
        sizes = shapes.prod(axis=1) * item.itemsize
        step = max(READ_BYTES // int(sizes.max(initial=1)), 1)
        for start in range(0, len(numbers), step):
            some = slice(start, start + step)
            found = self._pieces.read(array, numbers[some], sizes[some])
            for cells, shape, origin in zip(found, shapes[some], origins[some], strict=True):
                yield cells.view(item).reshape(shape), origin.tolist()


def _differences(stored: Description, own: Description) -> str:
    differing = [key for key in own | stored if stored.get(key) != own.get(key)]
    return ", ".join(f"{key} {stored.get(key)!r}, not {own.get(key)!r}" for key in differing)


def _piece_shapes(pattern: Pattern, origins: Array) -> Array:
    grid = pattern.grid
    lengths = np.broadcast_to(grid.shape, origins.shape)
    shapes: Array = piece_ends([axis.rule for axis in grid.axes], lengths, origins) - origins
    shapes -= [2 * pattern.margin(at) for at in range(len(grid.axes))]
    return shapes
