"""The dense TileDB array that a Stitcher writes.

Its dimensions are `axis_0`, `axis_1`, ... from 0, unless `like=` lends others, and its one
attribute is `data`. The metadata says that it was begun, and gets the description of its pieces
once every cell is written.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import tiledb

from feeds.core.errors import DataError
from feeds.formats.tiledb import native
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.attributes import free_name
from feeds.formats.tiledb.replacing import occupant, replacing, whole_array
from feeds.formats.tiledb.stitched import BEGUN_KEY, is_half_stitched
from feeds.order.arrays import Array
from feeds.order.windows import Box, Grid
from feeds.stitching.likeness import Dimension
from feeds.stitching.piece_array import LAST, Description, describe, format_of

TILE_CELLS = 1 << 16
BLOCK_CELLS = 1 << 23


@dataclass(frozen=True)
class ResultArray:
    address: Address
    lent: Sequence[Dimension | None] = ()
    metadata: Mapping[str, object] = field(default_factory=dict)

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
        dimensions = self._dimensions(len(shape))
        with replacing(self.address) as place, place.errors("write"):
            books = place.for_bookkeeping()
            context = books.context()
            schema = _schema(dimensions, shape, tile, dtype, context)
            tiledb.Array.create(place.uri, schema, ctx=context)
            with books.open("w") as array:
                array.meta[BEGUN_KEY] = format_of(description)
                array.meta.update(self.metadata)
            with place.open("w") as array:
                for box in _boxes(shape, block):
                    spans = zip(dimensions, box, strict=True)
                    ranges = [(one.first + low, one.first + high - 1) for one, (low, high) in spans]
                    cells = np.ascontiguousarray(cells_of(box), dtype).reshape(-1)
                    parts = cells.view(cells.real.dtype)  # TileDB has no complex numbers
                    where = native.subarray(array, enumerate(ranges))
                    native.write(array, where, "ROW_MAJOR", {"data": native.RawBuffers(parts)})
            with books.open("w") as array:
                describe(array, description)

    def _dimensions(self, rank: int) -> list[Dimension]:
        """Those of a dense array share one type. A narrow one may not hold the last tile."""
        lent = self.lent or [None] * rank
        kinds = {one.dtype if one else "int64" for one in lent}
        kind = kinds.pop() if len(kinds) == 1 else "int64"
        kind = kind if np.dtype(kind).itemsize == 8 else "int64"
        taken, dimensions = {"data"}, []
        for axis, one in enumerate(lent):
            is_named = one and not one.name.startswith("__")  # TileDB's own for a nameless one
            taken.add(name := free_name(one.name if one and is_named else f"axis_{axis}", taken))
            dimensions.append(Dimension(name, one.first if one else 0, kind))
        return dimensions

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


def _schema(
    named: Sequence[Dimension], shape: Sequence[int], tile: Sequence[int], dtype: str, context: Any
) -> Any:
    dimensions = [
        tiledb.Dim(
            name,
            tuple(np.array([first, first + length - 1], kind)),
            extent,
            dtype=kind,
            ctx=context,
        )
        for (name, first, kind), length, extent in zip(named, shape, tile, strict=True)
    ]
    filters = [tiledb.ByteShuffleFilter(ctx=context), tiledb.ZstdFilter(1, ctx=context)]
    data = tiledb.Attr("data", dtype, filters=tiledb.FilterList(filters, ctx=context), ctx=context)
    return tiledb.ArraySchema(tiledb.Domain(*dimensions, ctx=context), [data], ctx=context)
