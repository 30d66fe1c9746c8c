"""A feed of the windows of one large TileDB array."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import partial
from os import PathLike
from typing import Any

from feeds.api.feed import Feed
from feeds.core.schema import column_names
from feeds.formats.tiledb.address import Address, twice
from feeds.formats.tiledb.raster import CALL, RasterSource
from feeds.formats.tiledb.version import milliseconds
from feeds.recipe.recipe import Recipe
from feeds.storage.base import AccessError
from feeds.windows.sliding import SlidingWindow, require_window


def read_tiledb_windows(
    uri: str | PathLike[str],
    window: SlidingWindow,
    *,
    columns: str | Iterable[str] | None = None,
    timestamp: int | datetime | None = None,
    config: Mapping[str, Any] | None = None,
) -> Feed:
    """A dense array of any size, local or on `gs://`. A row is one window of each attribute.

    `window_origin` is its offset from the corner of what was written. Neighbouring windows are read
    together and come together, so the order is not that of `window.slice`.
    """
    opening = partial(
        RasterSource,
        Address.of(uri, config, CALL),
        require_window(window, CALL),
        None if columns is None else column_names(columns, CALL),
        milliseconds(timestamp, CALL),
    )
    return Feed(Recipe(twice(opening, AccessError)))
