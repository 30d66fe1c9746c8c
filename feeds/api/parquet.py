"""A feed of Parquet files."""

import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal

from feeds.api.feed import Feed
from feeds.core.errors import FeedWarning, RecipeError, flag, one_of, whole_number
from feeds.core.schema import column_names
from feeds.formats.parquet.catalog import ParquetOptions
from feeds.formats.parquet.filters import as_expression
from feeds.formats.parquet.partitions import declared_types
from feeds.formats.parquet.patterns import natural_order
from feeds.formats.parquet.source import ParquetSource
from feeds.recipe.recipe import Recipe
from feeds.storage.cache import DEFAULT_BYTES, DiskCache
from feeds.storage.places import full_path, is_url
from feeds.storage.stores import Stores

Path = str | PathLike[str]


def read_parquet(
    paths: Path | Iterable[Path],
    *,
    columns: str | Iterable[str] | None = None,
    filter: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    on_bad_file: Literal["raise", "skip"] = "raise",
    snapshot: Path | None = None,
    cache: Path | None = None,
    cache_bytes: float = DEFAULT_BYTES,
    sort_paths: bool = True,
    partition_types: Mapping[str, Any] | None = None,
) -> Feed:
    """A feed of files, folders or globs, local or remote, in path order with numbers as numbers.

    It reads every footer now, and no rows. `filter` is a pyarrow expression; folders and row groups
    that it rules out are never read. `storage_options` go to fsspec. `on_bad_file="skip"` omits
    files whose footer is unreadable. `snapshot` is a file that keeps the list of files, so that a
    restarted job resumes although the folder has grown. `cache` is a folder on each node for up to
    `cache_bytes` of what is fetched. `sort_paths=False` keeps a list's order and its repeats.
    `partition_types` gives key=value folders their types, as in `{"month": "int32"}`.
    """
    one_of("on_bad_file", on_bad_file, ("raise", "skip"))
    places = full_paths(paths, "read_parquet")
    options = ParquetOptions(
        columns=None if columns is None else column_names(columns, "read_parquet"),
        filter=as_expression(filter),
        skips_bad_files=on_bad_file == "skip",
        sort_paths=flag("sort_paths", sort_paths),
        partition_types={} if partition_types is None else declared_types(partition_types),
        snapshot=None if snapshot is None else full_path(snapshot, "snapshot"),
    )
    source = ParquetSource(
        places,
        Stores(storage_options, _cache(cache, whole_number("cache_bytes", cache_bytes))),
        options,
    )
    return feed_of(source)


def feed_of(source: ParquetSource) -> Feed:
    for text in source.warnings():
        warnings.warn(text, FeedWarning, stacklevel=3)
    return Feed(Recipe(source))


def full_paths(paths: object, call: str) -> list[str]:
    """The `paths` argument of `call`, which is one path or several."""
    is_many = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    given: list[Any] = list(paths) if is_many else [paths]  # type: ignore[call-overload]
    if not given:
        raise RecipeError(f"{call} needs a path, and was given an empty list.")
    places = [full_path(path, call) for path in given]
    if isinstance(paths, set | frozenset):  # its order differs from process to process
        places.sort(key=natural_order)
    return places


def _cache(folder: Path | None, most: int) -> DiskCache | None:
    if folder is None:
        return None
    if is_url(path := full_path(folder, "cache")):
        raise RecipeError(f"cache must be a folder on each node's disk, not {path}.")
    return DiskCache(path, most)
