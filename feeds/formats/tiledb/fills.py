"""Cells that hold TileDB's fill value, and may never have been written."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feeds.core.tally import Tally
from feeds.formats.tiledb import native
from feeds.formats.tiledb.buffers import Buffers, CellType


def warn_of_fill_values(
    array: Any, types: list[CellType], cells: Mapping[str, Buffers], rows: int, tally: Tally
) -> None:
    """Consolidation stores the fill value where nothing was written."""
    for one in types:
        if one.values and not one.nullable and (fill := native.default_fill(array, one.name)):
            bits = np.dtype(f"u{min(one.item.itemsize, 8)}")
            is_fill = cells[one.name].values.view(bits) == np.frombuffer(fill, bits)[0]
            # A single byte has that value by chance, as in a white pixel; a whole row rarely.
            by_row = is_fill.reshape(rows, -1).all(axis=1) if bits.itemsize == 1 else is_fill
            if one.dtype != "bool" and by_row.any():
                tally.warn(
                    f"fill values in {array.uri}",
                    f"{array.uri} was consolidated, and attribute {one.name!r} holds TileDB's fill "
                    "value, so those cells may never have been written. Write them, or filter "
                    "them out.",
                )
