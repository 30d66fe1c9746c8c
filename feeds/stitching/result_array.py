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
from feeds.formats.tiledb.replacing import occupant, replacing, whole_array
from feeds.formats.tiledb.stitched import BEGUN_KEY, is_half_stitched
from feeds.order.arrays import Array
from feeds.order.windows import Box, Grid
from feeds.stitching.piece_array import FORMAT, LAST, Description, describe

TILE_CELLS = 1 << 16
BLOCK_CELLS = 1 << 23


@dataclass(frozen=True)
class ResultArray:
    address: Address

    def exists(self) -> bool:
        """Whether there is an array, other than an interrupted result. Other things are errors."""
        found = occupant(self.address)
        if found == "other files":
            raise DataError(
                f"Stitcher: {self.address.uri} holds something that is not an array, and only an "
                "array is ever overwritten. Give another out=, or remove it."
            )
        return found == "an array" and not self._is_interrupted()

    def write(
        self, grid: Grid, dtype: str, cells_of: Callable[[Box], Array], description: Description
    ) -> None:
        """Replaces what is there, asking for one block of cells at a time."""
        dtype = "float32" if dtype == "float16" else dtype  # which TileDB lacks
        shape, ones = grid.shape, [1] * len(grid.axes)
        tile = _doubled(ones, shape, ones, TILE_CELLS)
        block = _doubled(tile, shape, [axis.size for axis in grid.axes], BLOCK_CELLS)
        with replacing(self.address) as place, place.errors("write"):
            books = place.for_bookkeeping()
            context = books.context()
            tiledb.Array.create(place.uri, _schema(shape, tile, dtype, context), ctx=context)
            with books.open("w") as array:
                array.meta[BEGUN_KEY] = FORMAT
            with place.open("w") as array:
                for box in _boxes(shape, block):
                    where = tuple(slice(*span) for span in box)
                    array[where] = cells_of(box).astype(dtype, copy=False)
            with books.open("w") as array:
                describe(array, description)

    def _is_interrupted(self) -> bool:
        """Releases that put no mark in the folder leave only these signs."""
        address = whole_array(self.address)
        with address.errors(), address.open(timestamp=LAST) as array:
            keys, schema = list(array.meta.keys()), array.schema
            is_ours = schema.domain.has_dim("axis_0") and schema.has_attr("data")
            return is_half_stitched(keys) or (is_ours and not keys and not array.nonempty_domain())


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
