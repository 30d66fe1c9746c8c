"""A feed of TileDB arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from os import PathLike
from typing import Any, Literal

from feeds.api.feed import Feed
from feeds.api.parquet import read_parquet
from feeds.core.errors import RecipeError, nearest_names, whole_number
from feeds.core.schema import column_names
from feeds.formats.parquet.filters import as_expression
from feeds.formats.source import ListedSource
from feeds.formats.tiledb.address import Address, twice
from feeds.formats.tiledb.source import Extent, TileDBSource
from feeds.formats.tiledb.version import milliseconds
from feeds.recipe.recipe import Recipe
from feeds.storage.base import AccessError

Uri = str | PathLike[str]
Shape = Sequence[int | None] | Literal["cells"]


def read_tiledb(
    uri: Uri | Mapping[str, Uri | Feed],
    *,
    columns: str | Iterable[str] | None = None,
    shape: Shape | Mapping[str, Shape] | None = None,
    timestamp: int | datetime | None = None,
    config: Mapping[str, Any] | None = None,
    filter: Any = None,
    rows: Any = None,
) -> Feed:
    """A dense or sparse array, local or on `gs://`, as it is now or was at `timestamp`.

    A row is one coordinate of the first dimension, which is also a column. `{name: uri}` joins
    arrays on it. `shape` is a sparse matrix's extent, the rows first, or "cells" for a row for each
    of its cells; a join takes `{name: shape}`. `config` holds TileDB's own settings.

    A join may hold labels too: a path that ends in .parquet, or a feed without stages. `filter` is
    a pyarrow expression on 1-D arrays and labels, and `rows` are coordinates. Both are applied now,
    and the other arrays are read only where rows remain.
    """
    uris = named_uris(uri, "read_tiledb")
    tables = {n: t for n, one in uris.items() if n and (t := _table(n, one)) is not None}
    uris = {name: one for name, one in uris.items() if name not in tables}
    if not uris:
        raise RecipeError("read_tiledb needs a TileDB array to set the labels beside.")
    opening = partial(
        TileDBSource,
        {name: Address.of(one, config, "read_tiledb") for name, one in uris.items()},
        _shapes(shape, list(uris)),
        None if columns is None else column_names(columns, "read_tiledb"),
        milliseconds(timestamp, "read_tiledb"),
        tables,
        _expression(filter),
        list(rows) if isinstance(rows, Iterator) else rows,
    )
    return Feed(Recipe(twice(opening, AccessError)))


def named_uris(uri: object, call: str) -> dict[str | None, object]:
    """The name None stands for an array read alone."""
    if not isinstance(uri, Mapping):
        return {None: uri}
    if not uri or not all(isinstance(name, str) and name for name in uri):
        raise RecipeError(f"{call} joins {{name: uri}}, not {uri!r}.")
    return dict(uri)


def _table(name: str, given: object) -> ListedSource | None:
    if isinstance(given, str | PathLike) and str(given).rstrip("/").endswith(".parquet"):
        given = read_parquet(given)
    if not isinstance(given, Feed):
        return None
    recipe = given._recipe
    if recipe.stages or recipe.batching or not isinstance(recipe.source, ListedSource):
        raise RecipeError(
            f"read_tiledb: the labels {name!r} must be a feed as read_parquet or from_columns "
            "gives it. Put the stages after the join."
        )
    return recipe.source


def _expression(given: object) -> Any:
    try:
        return as_expression(given)
    except RecipeError:
        raise RecipeError(
            "read_tiledb: filter must be a pyarrow expression such as pc.field('obs.tissue') == "
            f"'lung', or a list such as [('obs.tissue', '=', 'lung')], not {given!r}."
        ) from None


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
