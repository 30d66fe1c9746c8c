"""Columns that Hive-style folders hold in their names."""

import datetime
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from feeds.columns.arrow import plain_type
from feeds.core.errors import DataError, RecipeError, nearest_names
from feeds.formats.parquet.columns import type_name
from feeds.formats.parquet.listing import Listing
from feeds.formats.parquet.patterns import is_pair
from feeds.storage.base import AccessError
from feeds.storage.places import joined
from feeds.storage.stores import Stores

NULL = "__HIVE_DEFAULT_PARTITION__"
TEXT = pa.large_string()
MAX_TOPS, MAX_NEIGHBOURS = 4, 5000  # how far to look for partitions that were not asked for
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_NAMED_TYPES: dict[Any, pa.DataType] = {
    **dict.fromkeys([str, "str"], TEXT),
    **dict.fromkeys([int, "int"], pa.int64()),
    **dict.fromkeys([float, "float"], pa.float64()),
    **dict.fromkeys([datetime.date, "date"], pa.date32()),
    **dict.fromkeys([datetime.datetime, "datetime", "timestamp"], pa.timestamp("us")),
}
_READINGS = (
    *(pa.int64(), pa.float64(), pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")),
    pa.bool_(),
)

# As the names of the listed folders alone suggest. Identities hold them, whatever the key's type.
Values = dict[str, str | int | None]


@dataclass(frozen=True)
class Partitions:
    types: dict[str, pa.DataType]
    values: dict[str, Values]  # by the path of a file; the files of a folder share them
    warnings: dict[str, str]  # by key

    def other_type(self, key: str) -> pa.DataType | None:
        """What a filter may take the key for: text, or what the text spells."""
        if self.types[key] != TEXT:
            return TEXT
        texts = {values.get(key) for values in self.values.values()}
        for kind in _READINGS:
            with suppress(pa.ArrowException):
                typed(texts, kind)
                return kind
        return None


def typed(values: Iterable[str | int | None], kind: pa.DataType) -> pa.Array:
    """Folders' values in a type. Raises Arrow's error for one that does not fit."""
    nulls = (None,) if kind in (TEXT, pa.large_binary()) else (None, "", "NULL")
    return pa.array([None if v in nulls else str(v) for v in values], TEXT).cast(kind)


def declared_types(given: object) -> dict[str, pa.DataType]:
    """`partition_types=`, checked."""
    if isinstance(given, pa.Schema):
        given = dict(zip(given.names, given.types, strict=True))
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise RecipeError(
            f"partition_types must be a dict such as {{'month': 'int32'}}, not {given!r}."
        )
    return {key: _declared_type(key, kind) for key, kind in given.items()}


def find_partitions(
    listing: Listing, stores: Stores, declared: Mapping[str, pa.DataType]
) -> Partitions:
    """From the key=value folders below the root, and those that the root ends in.

    Only the listed folders decide a key's type. It warns where their neighbours would give another.
    """
    own = list(takewhile(is_pair, reversed(listing.root.split("/"))))[::-1]
    folders = {file.path: listing.name(file.path).rpartition("/")[0] for file in listing.files}
    texts = {
        folder: _pairs([*own, *folder.split("/")]) for folder in dict.fromkeys(folders.values())
    }
    whole: dict[str, bool] = {}
    for pairs in texts.values():
        for key, text in pairs.items():
            whole[key] = whole.get(key, True) and _is_integer(text)
    values: dict[str, Values] = {
        folder: {k: int(v) if v and whole[k] else v for k, v in pairs.items()}
        for folder, pairs in texts.items()
    }
    types, warnings = {key: pa.int64() if whole[key] else TEXT for key in whole}, {}
    guessed = {key for key in whole if whole[key] and key not in declared}
    if guessed and not listing.is_whole:
        for key, folder in _text_among_neighbours(listing, len(own), guessed, stores).items():
            warnings[key] = (
                f"Column {key!r} is read as int64, as the folders that were asked for name plain "
                f"integers. Read with {folder}, it would be text. Choose with "
                f"partition_types={{{key!r}: 'int64'}} or {{{key!r}: 'string'}}."
            )
    by_path = {path: values[folder] for path, folder in folders.items()}
    for key, kind in declared.items():
        if key not in types:
            raise RecipeError(
                f"partition_types names {key!r}, but no folder is named {key}=.... "
                f"{nearest_names(key, types)}"
            )
        _require_fit(key, kind, by_path)
    return Partitions(types | dict(declared), by_path, warnings)


def arrow_type(given: Any) -> pa.DataType | None:
    """For a name, or a Python, numpy or Arrow type; None if it is no type."""
    with suppress(TypeError, ValueError, pa.ArrowException):
        if isinstance(given, pa.DataType) or given is None:
            return given
        if given in _NAMED_TYPES:
            return _NAMED_TYPES[given]
        if isinstance(given, str):
            return pa.type_for_alias(given)
        return pa.from_numpy_dtype(np.dtype(given))
    return None


def _declared_type(key: str, given: Any) -> pa.DataType:
    with suppress(TypeError, ValueError, pa.ArrowException):
        plain = None if (kind := arrow_type(given)) is None else plain_type(kind)
        if plain is not None and not pa.types.is_nested(plain):
            typed([None], plain)
            return plain
    raise RecipeError(
        f"partition_types: a folder's name cannot be read as {given!r}, as asked for {key!r}. Use "
        "a type such as 'int32', 'float64', 'bool', 'string', 'date' or 'timestamp[us]'."
    )


def _require_fit(key: str, kind: pa.DataType, by_path: Mapping[str, Values]) -> None:
    for value, path in {values.get(key): path for path, values in by_path.items()}.items():
        try:
            typed([value], kind)
        except pa.ArrowException:
            raise DataError(
                f"{path} lies in a folder {key}={value}, which is not a valid {type_name(kind)}. "
                f"Give {key!r} another type in partition_types, or leave the folder out."
            ) from None


def _text_among_neighbours(
    listing: Listing, own: int, keys: set[str], stores: Stores
) -> dict[str, str]:
    """For the keys that have one, a folder of the same data set whose value is no integer."""
    depths: defaultdict[str, int] = defaultdict(int)  # by the folder above the first pair
    first = listing.root.rstrip("/").count("/") + 1 - own if listing.root else 0
    for folder in dict.fromkeys(file.path.rpartition("/")[0] for file in listing.files):
        names = folder.split("/")
        pairs = [n for n in range(first, len(names)) if is_pair(names[n])]
        if wanted := [n for n in pairs if _pairs([names[n]]).keys() & keys]:
            top = "/".join(names[: pairs[0]]) or "/"
            depths[top] = max(depths[top], wanted[-1] - pairs[0] + 1)
    found: dict[str, str] = {}
    for top, depth in islice(depths.items(), MAX_TOPS):
        for name in sorted(_pair_folders(stores, top, depth)):
            for key, text in _pairs(name.split("/")[-1:]).items():
                if key in keys and not _is_integer(text):
                    found.setdefault(key, joined(top, name))
    return found


def _pair_folders(stores: Stores, top: str, depth: int) -> set[str]:
    """The key=value folders down to `depth` below `top`, by relative name."""
    seen: set[str] = set()

    def enter(name: str) -> bool:
        seen.add(name)
        is_open = name.count("/") + 1 < depth and len(seen) < MAX_NEIGHBOURS
        return is_open and is_pair(name.rpartition("/")[2])

    with suppress(AccessError):  # access may end at the folder that was asked for
        for file in islice(stores[top].walk(top, enter=enter), MAX_NEIGHBOURS):
            seen.add(file.path.removeprefix(joined(top, "")).rpartition("/")[0])

    def above(name: str) -> Iterator[str]:
        names = list(takewhile(is_pair, name.split("/")[:depth]))
        return ("/".join(names[: end + 1]) for end in range(len(names)))

    return {folder for name in seen for folder in above(name)}


def _pairs(names: list[str]) -> dict[str, str | None]:
    parts = (name.partition("=") for name in names if is_pair(name))
    return {unquote(key): None if text == NULL else unquote(text) for key, _, text in parts}


def _is_integer(text: str | None) -> bool:
    """Only if the number is written back the same, so that 007 stays text."""
    return text is None or (bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63)
