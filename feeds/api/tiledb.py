"""A feed of TileDB arrays."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from os import PathLike
from typing import Any, Literal

from feeds.api.feed import Feed
from feeds.core.errors import RecipeError, nearest_names, whole_number
from feeds.core.schema import column_names
from feeds.formats.tiledb.address import Address, twice
from feeds.formats.tiledb.source import Extent, TileDBSource
from feeds.formats.tiledb.version import milliseconds
from feeds.recipe.recipe import Recipe
from feeds.storage.base import AccessError

Uri = str | PathLike[str]
Shape = Sequence[int | None] | Literal["cells"]


def read_tiledb(
    uri: Uri | Mapping[str, Uri],
    *,
    columns: str | Iterable[str] | None = None,
    shape: Shape | Mapping[str, Shape] | None = None,
    timestamp: int | datetime | None = None,
    config: Mapping[str, Any] | None = None,
) -> Feed:
    """A dense or sparse array, local or on `gs://`, as it is now or was at `timestamp`.

    A row is one coordinate of the first dimension, which is also a column. `{name: uri}` joins
    arrays on it. `shape` is a sparse matrix's extent, the rows first, or "cells" for a row for each
    of its cells; a join takes `{name: shape}`. `config` holds TileDB's own settings.
    """
    uris: dict[str | None, object] = {None: uri}
    if isinstance(uri, Mapping):
        if not uri or not all(isinstance(name, str) and name for name in uri):
            raise RecipeError(f"read_tiledb joins {{name: uri}}, not {uri!r}.")
        uris = dict(uri.items())
    opening = partial(
        TileDBSource,
        {name: Address.of(one, config, "read_tiledb") for name, one in uris.items()},
        _shapes(shape, list(uris)),
        None if columns is None else column_names(columns, "read_tiledb"),
        milliseconds(timestamp, "read_tiledb"),
    )
    return Feed(Recipe(twice(opening, AccessError)))


def _shapes(shape: object, names: list[str | None]) -> dict[str | None, Extent]:
    if not isinstance(shape, Mapping):
        return {None: _extent(shape)}
    for name in shape:
        if name not in names:
            known = nearest_names(str(name), filter(None, names))
            raise RecipeError(f"read_tiledb: shape= names no joined array {name!r}. {known}")
    return {name: _extent(one) for name, one in shape.items()}


def _extent(shape: object) -> Extent:
    if shape is None:
        return None
    if isinstance(shape, str) and shape == "cells":
        return "cells"
    if isinstance(shape, str | bytes) or not isinstance(shape, Iterable):
        raise RecipeError(
            f'read_tiledb: shape= takes a size for each dimension, or "cells", not {shape!r}.'
        )
    return tuple(None if size is None else whole_number("A size in shape", size) for size in shape)
