"""From files, folders and globs to a sorted table of files, quickly enough for millions."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.utils import glob_translate

from feeds.core.errors import DataError
from feeds.formats.parquet import patterns
from feeds.formats.parquet.listing import _common_folder, root_and_pattern
from feeds.order.arrays import Array
from feeds.storage.ahead import read_ahead
from feeds.storage.base import File, Store
from feeds.storage.places import joined, parent
from feeds.storage.stores import Stores

# What systems and tools leave in a folder. A leading _ is no sign: cameras write _DSC0001.JPG.
STRAY = re.compile(
    r"(?:^|/)(?:\.|(?:__macosx|@eadir|\$recycle\.bin)(?:/|$)"
    r"|(?:(?:eh)?thumbs\.db|desktop\.ini|icon\r|_success)$)|_\$folder\$$",
    re.IGNORECASE,
)
DIGITS = 20  # numbers up to this long sort by their value


class Listed(NamedTuple):
    root: str  # the deepest folder that holds all the paths; "" if there is none
    paths: pa.Array  # large_string
    sizes: Array
    versions: Array


def list_files(places: Sequence[str], stores: Stores) -> Listed:
    """Each file once, in path order with numbers as numbers."""
    found: dict[str, File] = {}
    roots = set()
    for place, file in read_ahead(dict.fromkeys(places), lambda path: stores[path].stat(path)):
        # On GCS, an empty object may stand for a folder of its name.
        if file and (file.size or not stores[place].has_folder(place)):
            found[place] = file
            roots.add(parent(place))
            continue
        root, pattern = root_and_pattern(stores[place], place)
        if not (files := {file.path: file for file in _under(stores[place], root, pattern)}):
            raise DataError(
                f"No file {'matches' if pattern else 'is at or under'} {place}. Check its "
                "spelling. Hidden files are left out, unless the path names them."
            )
        found |= files
        roots.add(root)
    if empty := {path for path, file in found.items() if not file.size}:
        for folder in empty & {path.rpartition("/")[0] for path in found}:
            del found[folder]
    try:
        paths = pa.array(list(found), pa.large_string())
    except UnicodeEncodeError as error:
        raise DataError(f"The name {error.object!r} is not UTF-8. Rename that file.") from None
    sizes = np.fromiter((file.size for file in found.values()), np.int64, len(found))
    versions = np.fromiter((file.version for file in found.values()), np.int64, len(found))
    order = _natural_order(paths, root := _common_folder(list(roots)))
    return Listed(root, paths.take(order), sizes[order], versions[order])


def _under(store: Store, root: str, pattern: Sequence[str]) -> Iterator[File]:
    start = len(joined(root, ""))
    # As for Parquet, a folder that matches gives all that it holds.
    glob = glob_translate("/".join(pattern) or "**").removesuffix(r"\Z").removesuffix(r"\z")
    matches = re.compile(rf"{glob}(?:/|\Z)").match
    names_stray = STRAY.search("/".join(pattern))

    def is_wanted(name: str) -> bool:
        return bool(names_stray or not STRAY.search(name))

    for file in store.walk(root, patterns.literal_start(pattern[0]) if pattern else "", is_wanted):
        if is_wanted(name := file.path[start:]) and (not pattern or matches(name)):
            yield file


def _natural_order(paths: pa.Array, root: str) -> Array:
    names = pc.utf8_slice_codeunits(paths, len(root))
    keys = pc.replace_substring_regex(names, "[0-9]+", "0" * DIGITS + r"\0")
    keys = pc.replace_substring_regex(keys, f"0*([0-9]{{{DIGITS}}})", r"\1")
    table = pa.table({"key": pc.replace_substring(keys, "/", "\x01"), "name": names})
    order = pc.sort_indices(table, [("key", "ascending"), ("name", "ascending")])
    return np.asarray(order, np.int64)
