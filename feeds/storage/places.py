"""Paths and URLs as users give them."""

import os
import re
from urllib.parse import unquote

from feeds.core.errors import RecipeError
from feeds.storage.base import GS

# pathlib makes "gs:/bucket" of a URL. Under any other name, "run:/a" is a local path.
_KNOWN_SCHEMES = "gs|gcs|file|s3|s3a|az|azure|abfs|abfss|hdfs|hf|http|https|tiledb|mem"
_URL = re.compile(rf"(?:([a-z][\w+.-]*)://|({_KNOWN_SCHEMES}):/)(.*)", re.DOTALL | re.IGNORECASE)


def full_path(given: object, call: str, *, any_scheme: bool = False) -> str:
    """An absolute path or a URL, with no slash at the end. Every place is parsed here.

    `any_scheme` is for a library that has its own way to reach a URL, and may want a login in it.
    """
    if not isinstance(given, str | os.PathLike) or not (path := os.fsdecode(given)):
        raise RecipeError(f"{call} takes a path or a URL, not {given!r}.")
    url = _URL.fullmatch(path)
    scheme, rest = ((url[1] or url[2]).lower(), url[3]) if url else ("", path)
    if url and scheme == "file":
        rest = re.sub(r"(?i)^localhost(?=/)", "", rest) if url[1] else f"/{rest}"
        scheme, rest = "", unquote(rest, errors="surrogateescape")
    if "\0" in rest:
        raise RecipeError(f"{call}: a path cannot hold a NUL character.")
    if not scheme:
        return os.path.abspath(os.path.expanduser(rest))
    if scheme in ("gs", "gcs"):
        bucket = rest.partition("/")[0]
        # pyarrow takes gs://anonymous@bucket.
        if not re.fullmatch(r"[\w.-]+", bucket.rpartition("@")[2] if any_scheme else bucket):
            raise RecipeError(f"{call}: a URL begins with a bucket's name, as in gs://bucket/data.")
        return GS + rest.rstrip("/")
    is_signed = scheme in ("http", "https") and "?" in rest
    if not any_scheme and (is_signed or re.match(r"[^/]*:[^/]*@", rest)):
        # Paths show in errors and logs.
        raise RecipeError(
            f"{call} takes no password or query in a {scheme}:// URL. Pass them in storage_options."
        )
    return f"{scheme}://{rest.rstrip('/')}"


def is_url(path: str) -> bool:
    """Whether a path from `full_path` is anywhere but on a disk."""
    return _URL.match(path) is not None


def joined(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def split(path: str) -> tuple[str, list[str]]:
    """The disk's root or the bucket, and the names below it."""
    if is_url(path):
        scheme, _, bucket, *names = path.split("/")
        return f"{scheme}//{bucket}", names
    return "/", [name for name in path.split("/") if name]


def parent(path: str) -> str:
    """The folder that holds `path`. A root is its own."""
    root, names = split(path)
    return joined(root, "/".join(names[:-1])) if names[1:] else root
