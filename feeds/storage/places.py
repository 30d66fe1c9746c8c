"""Paths as users give them, and the store behind each."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from feeds.core.errors import RecipeError
from feeds.storage.base import Store
from feeds.storage.cache import DiskCache
from feeds.storage.local import LocalStore

GS = "gs://"


def full_path(given: object, call: str) -> str:
    """An absolute path or a gs:// URL, with no slash at the end."""
    if not isinstance(given, str | os.PathLike) or not (path := os.fsdecode(given)):
        raise RecipeError(f"{call} takes a path or a gs:// URL, not {given!r}.")
    # pathlib makes "gs:/bucket" of a URL.
    if url := re.fullmatch(r"(?:gs|gcs)://?([^/]*)(.*)", path, re.DOTALL | re.IGNORECASE):
        if not re.fullmatch(r"[\w.-]+", url[1]):
            raise RecipeError(f"{call}: a URL begins with a bucket's name, as in gs://bucket/data.")
        return f"{GS}{url[1]}{url[2].rstrip('/')}"
    if path.startswith("file://"):
        path = unquote(path.removeprefix("file://"))
    elif scheme := re.match(r"([A-Za-z][\w+.-]*)://", path):
        # The rest of the URL is left out, as it may be signed.
        raise RecipeError(f"{call} takes local paths and gs:// URLs, not {scheme[0]} ones.")
    return os.path.abspath(os.path.expanduser(path))


def joined(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def split(path: str) -> tuple[str, list[str]]:
    """The disk's root or the bucket, and the names below it."""
    if path.startswith(GS):
        bucket, *names = path.removeprefix(GS).split("/")
        return GS + bucket, names
    return "/", [name for name in path.split("/") if name]


def parent(path: str) -> str:
    """The folder that holds `path`. A root is its own."""
    root, names = split(path)
    return joined(root, "/".join(names[:-1])) if names[1:] else root


class Stores:
    """Finds the store for a path. gcsfs is loaded only for a gs:// one."""

    def __init__(self, options: Mapping[str, Any] | None, cache: DiskCache | None = None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise RecipeError(f"storage_options must be a dict, not {type(options).__name__}.")
        self._options, self._cache = dict(options or {}), cache
        self._local = LocalStore()
        self._remote: Store | None = None

    def __getitem__(self, path: str) -> Store:
        if not path.startswith(GS):
            return self._local
        if self._remote is None:
            from feeds.storage.gcs import GcsStore

            self._remote = GcsStore(self._options, self._cache)
        return self._remote
