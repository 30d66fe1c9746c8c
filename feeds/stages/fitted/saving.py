"""Fitted objects as JSON files: {"format": "feeds.<kind>", "version": 1, ...}."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from feeds.core.errors import RecipeError, StateError
from feeds.core.versions import readable_version
from feeds.storage.places import full_path
from feeds.storage.stores import Stores

VERSION = 1
MAX_BYTES = 1 << 30

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def save(kind: str, content: dict[str, Any], path: Location, options: StorageOptions) -> None:
    """Replaces the file whole, or not at all. The content may name a later version."""
    saved = {"format": f"feeds.{kind}", "version": VERSION, **content}
    data = json.dumps(saved, ensure_ascii=False, allow_nan=False, indent=1).encode() + b"\n"
    place = full_path(path, f"{kind.title()}.save")
    Stores(options)[place].write(place, data)


@contextlib.contextmanager
def loading(
    kind: str, path: Location, options: StorageOptions, newest: int = VERSION
) -> Iterator[dict[str, Any]]:
    """The file's content. Whatever the block cannot make sense of is reported as damage."""
    name = full_path(path, f"{kind.title()}.load")
    if (data := Stores(options)[name].read(name, MAX_BYTES)) is None:
        raise StateError(f"There is no file {name}. Give the path that {kind.title()}.save had.")
    try:
        saved = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StateError(f"{name} is not JSON ({error}). Fit and save the {kind} again.") from None
    found = saved.get("format") if isinstance(saved, dict) else None
    if found != f"feeds.{kind}":
        holds = f" It holds a {found!r:.40}." if found else ""
        raise StateError(f"{name} was not written by {kind.title()}.save.{holds}")
    readable_version(saved.get("version"), newest, name, StateError)
    try:
        yield saved
    except (RecipeError, AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise StateError(f"{name} is damaged ({error!r}). Fit and save the {kind} again.") from None
