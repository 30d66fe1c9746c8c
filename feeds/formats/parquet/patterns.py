"""Rules about file names: globs, order, and what is not data."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

_MAGIC = re.compile(r"[*?\[]")
_DIGITS = re.compile(r"((?<==)-[0-9]+|[0-9]+)")  # a minus is a sign only in key=-1
_PARQUET = (".parquet", ".parq", ".pq", ".pqt")
_NOT_DATA = (
    *(".crc", ".md5", ".sha256", ".md", ".txt", ".rst", ".json", ".yaml", ".yml", ".html", ".log"),
    *(".tmp", ".temp", ".gstmp", ".inprogress", ".partial", ".bak", ".orig", "~", "._copying_"),
)


def literal_start(pattern: str) -> str:
    """The pattern up to its first wildcard."""
    return _MAGIC.split(pattern, maxsplit=1)[0]


def has_wildcard(pattern: str) -> bool:
    return literal_start(pattern) != pattern


def is_hidden(name: str) -> bool:
    """Whether Spark and Hive would pass over a file or folder of this name."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def is_pair(name: str) -> bool:
    """Whether a folder is named key=value."""
    return name.find("=") > 0


def is_named_parquet(name: str) -> bool:
    return name.lower().endswith(_PARQUET)


def is_named_otherwise(name: str) -> bool:
    """Whether the name marks a note, a checksum, or an unfinished or spare copy."""
    return name.lower().endswith(_NOT_DATA)


def matches(pattern: Sequence[str], names: Sequence[str], *, folder: bool = False) -> bool:
    """Whether a relative path, or a folder above it, matches. Wildcards skip hidden names.

    With `folder`, whether anything inside it could.
    """
    if not pattern:
        return not any(map(is_hidden, names))
    pattern = [*pattern, "**"]
    places = _past_stars(pattern, {0})
    for name in names:
        reached = set()
        for place in places - {len(pattern)}:
            part = pattern[place]
            if part == "**":
                reached |= set() if is_hidden(name) else {place}
            elif (is_hidden(part) or not is_hidden(name)) and (
                name == part or fnmatchcase(name, part)
            ):
                reached.add(place + 1)
        places = _past_stars(pattern, reached)
    return bool(places) if folder else len(pattern) in places


def natural_order(path: str) -> tuple[list[tuple[str | int, ...]], str]:
    """A key that sorts folder by folder, and numbers as numbers."""
    return list(map(_name_order, path.split("/"))), path


@lru_cache(256)  # files share their folders' names
def _name_order(name: str) -> tuple[str | int, ...]:
    return tuple(int(piece) if i % 2 else piece for i, piece in enumerate(_DIGITS.split(name)))


def _past_stars(pattern: Sequence[str], places: set[int]) -> set[int]:
    for place, part in enumerate(pattern):
        if part == "**" and place in places:
            places.add(place + 1)
    return places
