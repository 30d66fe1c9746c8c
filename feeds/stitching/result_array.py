"""The dense TileDB array that a Stitcher writes.

Format 1: dimensions `axis_0`, `axis_1`, ... from 0, and one attribute, `data`. The metadata says
that it was begun, and gets the description of its pieces once every cell is written.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import tiledb

from feeds.core.errors import DataError
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.stitched import BEGUN_KEY, is_half_stitched
from feeds.order.arrays import Array
from feeds.order.windows import Box, Grid
from feeds.stitching.piece_array import FORMAT, LAST, Description, describe

TILE_CELLS = 1 << 16
BLOCK_CELLS = 1 << 23
_OWN_FOLDERS = {"__commits", "__fragment_meta", "__fragments", "__labels", "__meta", "__schema"}


@dataclass(frozen=True)
class ResultArray:
    address: Address

    def exists(self) -> bool:
        """Whether there is an array, other than an interrupted result. Other things are errors."""
        address = self.address
        if (kind := address.kind()) == "array":
            return not self._is_interrupted()
        with address.errors("open"):
            is_file = address.files().is_file(address.uri)
        if kind or is_file or set(address.names_in()) - _OWN_FOLDERS:
            raise DataError(
                f"Stitcher: {address.uri} holds something that is not an array, and only an array "
                "is ever overwritten. Give another out=, or remove it."
            )
        return False

    def write(
        self, grid: Grid, dtype: str, cells_of: Callable[[Box], Array], description: Description
    ) -> None:
        """Replaces what is there, asking for one block of cells at a time."""
        dtype = "float32" if dtype == "float16" else dtype  # which TileDB lacks
        shape, ones = grid.shape, [1] * len(grid.axes)
        tile = _doubled(ones, shape, ones, TILE_CELLS)
        block = _doubled(tile, shape, [axis.size for axis in grid.axes], BLOCK_CELLS)
        uri, context = self.address.uri, self.address.context()
        with self.address.errors("write"):
            self._remove()
            tiledb.Array.create(uri, _schema(shape, tile, dtype, context), ctx=context)
            with tiledb.open(uri, "w", ctx=context) as array:
                array.meta[BEGUN_KEY] = FORMAT
            with tiledb.open(uri, "w", ctx=context) as array:
                for box in _boxes(shape, block):
                    where = tuple(slice(*span) for span in box)
                    array[where] = cells_of(box).astype(dtype, copy=False)
                describe(array, description)

    def _is_interrupted(self) -> bool:
        uri, context = self.address.uri, self.address.context()
        with self.address.errors(), tiledb.open(uri, ctx=context, timestamp=LAST) as array:
            keys, schema = list(array.meta.keys()), array.schema
            is_ours = schema.domain.has_dim("axis_0") and schema.has_attr("data")
            return is_half_stitched(keys) or (is_ours and not keys and not array.nonempty_domain())

    def _remove(self) -> None:
        files = self.address.files()
        # The schema first: without it, what is left is never read as an array.
        for folder in (f"{self.address.uri}/__schema", self.address.uri):
            if files.is_dir(folder):
                files.remove_dir(folder)


def _doubled(
    extents: Sequence[int], shape: Sequence[int], units: Sequence[int], cells: int
) -> list[int]:
    """Doubles the extent that is shortest in its unit, while the box stays within `cells`."""
    box = list(extents)
    while growing := [axis for axis, length in enumerate(shape) if box[axis] < length]:
        axis = min(growing, key=lambda axis: (box[axis] / units[axis], -axis))
        wider = [*box[:axis], min(2 * box[axis], shape[axis]), *box[axis + 1 :]]
        if math.prod(wider) > cells:
            break
        box = wider
    return box


def _boxes(shape: Sequence[int], block: Sequence[int]) -> Iterator[Box]:
    pairs = zip(shape, block, strict=True)
    return product(*([(at, min(at + step, n)) for at in range(0, n, step)] for n, step in pairs))


def _schema(shape: Sequence[int], tile: Sequence[int], dtype: str, context: Any) -> Any:
    dimensions = [
        tiledb.Dim(f"axis_{axis}", (0, length - 1), tile=tile[axis], dtype="int64", ctx=context)
        for axis, length in enumerate(shape)
    ]
    data = tiledb.Attr("data", dtype=dtype, ctx=context)
    return tiledb.ArraySchema(tiledb.Domain(*dimensions, ctx=context), [data], ctx=context)
