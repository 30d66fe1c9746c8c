"""From the paths that a user gives to text files."""

from collections.abc import Sequence

from feeds.core.errors import DataError, nearest_names
from feeds.core.warning import warn
from feeds.formats.parquet import listing, patterns
from feeds.formats.text.blocks import CODECS
from feeds.storage.ahead import read_ahead
from feeds.storage.base import File, Store
from feeds.storage.stores import Stores


def list_files(paths: Sequence[str], stores: Stores, endings: Sequence[str]) -> list[File]:
    """In the order of the paths, and each folder or glob in path order."""
    files: list[File] = []
    for path, file in read_ahead(paths, lambda path: stores[path].stat(path)):
        is_file = file and (file.size or not stores[path].has_folder(path))
        files += [file] if file and is_file else _inside(stores[path], path, endings)
    return files


def has_ending(name: str, *endings: str) -> bool:
    """Whether the name ends so, before the ending of any compression."""
    return name.lower().endswith(tuple(e + packed for e in endings for packed in ("", *CODECS)))


def _inside(store: Store, path: str, endings: Sequence[str]) -> list[File]:
    root, pattern = listing.root_and_pattern(store, path)
    listed = listing.walk(store, root, pattern)
    names = found = [name for name in listed if patterns.matches(pattern, name.split("/"))]
    if not pattern or pattern[-1] in ("*", "**"):
        choices = ([name for name in found if has_ending(name, ending)] for ending in endings)
        names = next(filter(None, choices), [])
    if not names:
        hint = nearest_names("", found) if found else "Check its spelling."
        raise DataError(
            f"There is no {' or '.join(endings)} file at {path}. {hint} A glob takes any ending."
        )
    others = set(found).difference(names)
    if others := {
        n for n in others if has_ending(n, *endings) or not patterns.is_named_otherwise(n)
    }:
        warn(
            f"Left out {len(others):,} file(s) of {path} for their endings, such as "
            f"{min(others)}. Name the files to read with a glob."
        )
    return [listed[name] for name in sorted(names, key=patterns.natural_order)]
