"""A feed of the windows of large TileDB arrays."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Literal

from feeds.api.feed import Feed
from feeds.api.tiledb import Uri, named_uris
from feeds.core.errors import RecipeError, one_of, whole_number
from feeds.core.schema import column_names
from feeds.formats.tiledb.address import Address, twice
from feeds.formats.tiledb.raster import Addresses, RasterSource
from feeds.formats.tiledb.scene import CALL
from feeds.formats.tiledb.version import milliseconds
from feeds.recipe.recipe import Recipe
from feeds.storage.base import AccessError
from feeds.windows.sliding import SlidingWindow, require_window

Scene = Uri | Mapping[str, Uri]


def read_tiledb_windows(
    uri: Scene | Sequence[Scene],
    window: SlidingWindow,
    *,
    columns: str | Iterable[str] | None = None,
    timestamp: int | datetime | None = None,
    config: Mapping[str, Any] | None = None,
    origins: Any = None,
    seed: int = 0,
) -> Feed:
    """Dense arrays of any size, local or on `gs://`. A row is one window of each attribute.

    `{name: uri}` cuts arrays on one grid together, and a list of those or of URIs is one feed with
    the column `scene`. `window_origin` is a window's offset from the corner of what was written.
    `origins` is "random", for new places from `seed` in each epoch, or the places themselves: an
    array of shape (windows, axes), or one for each scene. Neighbouring windows are read together
    and come together, so the order is not that of `window.slice`, nor of `origins`.
    """

    def addresses(scene: object) -> Addresses:
        return {n: Address.of(one, config, CALL) for n, one in named_uris(scene, CALL).items()}

    scenes = list(uri) if isinstance(uri, list | tuple) else None
    if scenes == []:
        raise RecipeError(f"{CALL} needs an array, and was given an empty list.")
    window = require_window(window, CALL)
    if origins is not None and window.edge == "partial":
        raise RecipeError(f'{CALL}: with origins= windows are whole. Leave out edge="partial".')
    opening = partial(
        RasterSource,
        addresses(uri) if scenes is None else [addresses(scene) for scene in scenes],
        window,
        None if columns is None else column_names(columns, CALL),
        milliseconds(timestamp, CALL),
        _origins(origins, scenes),
        whole_number(f"{CALL}'s seed", seed, least=0),
    )
    return Feed(Recipe(twice(opening, AccessError)))


def _origins(origins: Any, scenes: list[Any] | None) -> Literal["random"] | list[object] | None:
    if origins is None:
        return None
    if isinstance(origins, str):
        one_of(f"{CALL}'s origins, if not the places themselves,", origins, ["random"])
        return "random"
    if scenes is None:
        return [origins]
    if not isinstance(origins, list | tuple) or len(origins) != len(scenes):
        raise RecipeError(
            f"{CALL}: for {len(scenes)} scenes, origins= takes a list of {len(scenes)} arrays of "
            "places."
        )
    return list(origins)
