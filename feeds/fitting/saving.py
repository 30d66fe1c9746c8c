"""Fitted objects as JSON files: {"format": "feeds.<kind>", "version": 1, ...}."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from feeds.errors import RecipeError, StateError

VERSION = 1
MAX_BYTES = 1 << 30

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def save(kind: str, content: dict[str, Any], path: Location, options: StorageOptions) -> None:
    """Replaces the file whole, or not at all."""
    saved = {"format": f"feeds.{kind}", "version": VERSION, **content}
    data = json.dumps(saved, ensure_ascii=False, allow_nan=False, indent=1).encode() + b"\n"
    write_whole(path, data, options)


@contextlib.contextmanager
def loading(kind: str, path: Location, options: StorageOptions) -> Iterator[dict[str, Any]]:
    """The file's content. Whatever the block cannot make sense of is reported as damage."""
    data, name = read_whole(path, options), repr(os.fspath(path))
    try:
        saved = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StateError(f"{name} is not JSON ({error}). Fit and save the {kind} again.") from None
    found = saved.get("format") if isinstance(saved, dict) else None
    if found != f"feeds.{kind}":
        holds = f" It holds a {found!r:.40}." if found else ""
        raise StateError(f"{name} was not written by {kind.title()}.save.{holds}")
    if saved.get("version") != VERSION:
        raise StateError(
            f"{name} has format version {saved.get('version')!r:.40}, and this release reads "
            f"version {VERSION}. Upgrade feeds."
        )
    try:
        yield saved
    except (RecipeError, AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise StateError(f"{name} is damaged ({error!r}). Fit and save the {kind} again.") from None


def write_whole(path: Location, data: bytes, options: StorageOptions) -> None:
    target = Path(path).expanduser()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(data)
    draft.replace(target)


def read_whole(path: Location, options: StorageOptions) -> bytes:
    return Path(path).expanduser().read_bytes()
