"""Columns that Hive-style folders hold in their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from urllib.parse import unquote

import pyarrow as pa

from feeds.formats.parquet.listing import Listing

NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")

Values = dict[str, str | int | None]


@dataclass(frozen=True)
class Partitions:
    types: dict[str, pa.DataType]
    values: dict[str, Values]  # by the path of a file; the files of a folder share them


def find_partitions(listing: Listing, paths: Sequence[str]) -> Partitions:
    """From the key=value folders below the root, and those that the root ends in."""
    own = list(takewhile(_is_pair, reversed(listing.root.split("/"))))[::-1]
    folders = {path: listing.name(path).rpartition("/")[0] for path in paths}
    texts = {
        folder: _pairs([*own, *folder.split("/")]) for folder in dict.fromkeys(folders.values())
    }
    types: dict[str, pa.DataType] = {}
    for pairs in texts.values():
        for key, text in pairs.items():
            is_whole = key not in types or types[key] == pa.int64()
            types[key] = pa.int64() if is_whole and _is_integer(text) else pa.large_string()
    typed: dict[str, Values] = {
        folder: {k: int(v) if v and types[k] == pa.int64() else v for k, v in pairs.items()}
        for folder, pairs in texts.items()
    }
    return Partitions(types, {path: typed[folder] for path, folder in folders.items()})


def _is_pair(name: str) -> bool:
    return name.find("=") > 0


def _pairs(names: list[str]) -> dict[str, str | None]:
    parts = (name.partition("=") for name in names if _is_pair(name))
    return {unquote(key): None if text == NULL else unquote(text) for key, _, text in parts}


def _is_integer(text: str | None) -> bool:
    """Only if the number is written back the same, so that 007 stays text."""
    return text is None or (bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63)
