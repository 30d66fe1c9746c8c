"""A feed of whole files."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from feeds.api.feed import Feed
from feeds.core.errors import RecipeError
from feeds.formats.files.source import FilesSource
from feeds.recipe.recipe import Recipe
from feeds.storage.places import full_path
from feeds.storage.stores import Stores

Path = str | PathLike[str]


def read_files(
    paths: Path | Iterable[Path], *, storage_options: Mapping[str, Any] | None = None
) -> Feed:
    """A row for each file in these folders or globs: `path`, `folder` (its parent's name), `bytes`.

    It lists the files now, in path order, without hidden ones and those that systems leave behind.
    Bytes are fetched after the shuffle, many at once, and only if something uses them.
    """
    given = paths if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    if not (places := [full_path(path, "read_files") for path in given]):
        raise RecipeError("read_files needs a path, and was given an empty list.")
    return Feed(Recipe(FilesSource(sorted(places), Stores(storage_options))))
