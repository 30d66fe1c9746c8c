"""TARGET to a feed."""

import json
import os
import re
import runpy
import sys
import traceback
import warnings
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

import feeds
from feeds.api.feed import Feed
from feeds.core.errors import FeedError, FeedWarning, RecipeError, nearest_names, one_of
from feeds.formats.parquet.patterns import is_hidden
from feeds.formats.source import ListedSource
from feeds.formats.text import csv
from feeds.formats.text.listing import has_ending
from feeds.storage.places import full_path, joined
from feeds.storage.stores import Stores

TEXT_ARGUMENTS = ("types", "encoding", "compression")
FORMATS = {  # with the arguments that --option may give
    "parquet": (),
    "tiledb": (),
    "jsonl": TEXT_ARGUMENTS,
    "csv": (*TEXT_ARGUMENTS, *csv.OPTIONS),
    "delta": ("version", "log_options"),
    "iceberg": ("snapshot_id",),
}
FOLDERS = {"tiledb": ("__schema", "__group"), "delta": ("_delta_log",)}
FILES = {
    "tiledb": ("__array_schema.tdb", "__tiledb_group.tdb"),
    "iceberg": ("metadata/version-hint.text",),
}
ENDINGS = [
    ("parquet", (".parquet", ".parq", ".pq", ".pqt")),
    ("jsonl", (".jsonl", ".ndjson")),
    ("csv", (".csv", ".tsv")),
]


def open_target(target: str, settings: Sequence[str], *, batchable: bool = False) -> Feed:
    """With `batchable`, stored data loses what a batch cannot hold, which is said in a warning."""
    if script := re.fullmatch(r"(.+\.py)(?::(.*))?", target, re.DOTALL):
        return _from_script(script[1], script[2])
    feed = open_stored(target, settings)
    return _batchable(feed) if batchable else feed


def open_stored(target: str, settings: Sequence[str], **more: Any) -> Feed:
    """The KEY=VALUE `settings` are `format`, the reader's own arguments, and those of storage."""
    given = dict(map(_setting, settings))
    for_tiledb = {key: value for key, value in given.items() if "." in key}
    options = {key: _typed(value) for key, value in given.items() if "." not in key} | more
    name = options.pop("format", None) or _format(target, options, bool(for_tiledb))
    one_of("format", name, FORMATS)
    own = {key: options.pop(key) for key in ("columns", *FORMATS[name]) if key in options}
    if name == "tiledb":
        return feeds.read_tiledb(target, config=for_tiledb, **own)
    if name == "csv" and has_ending(target, ".tsv"):
        own.setdefault("delimiter", "\t")
    feed: Feed = getattr(feeds, f"read_{name}")(target, storage_options=options, **own)
    return feed


def _setting(text: str) -> tuple[str, str]:
    key, is_pair, value = text.partition("=")
    if not key or not is_pair:
        raise RecipeError("--option takes KEY=VALUE, such as token=anon.")  # it may be a secret
    return key, value


def _typed(value: str) -> Any:
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value


def _format(target: str, options: dict[str, Any], has_tiledb_settings: bool) -> str:
    """By names alone: the target's ending, or what lies in its folder."""
    if has_tiledb_settings or target.startswith("tiledb://"):
        return "tiledb"
    path, arguments = full_path(target, "TARGET"), {"columns"}.union(*FORMATS.values())
    store = Stores({key: value for key, value in options.items() if key not in arguments})[path]
    if path.endswith(".metadata.json"):
        return "iceberg"
    for name, marks in FOLDERS.items():
        if any(store.has_folder(joined(path, mark)) for mark in marks):
            return name
    for name, marks in FILES.items():
        if any(store.stat(joined(path, mark)).result() for mark in marks):
            return name
    names = [path]
    if store.has_folder(path):
        inside = (file.path.removeprefix(path) for file in islice(store.walk(path), 1000))
        names = [name for name in inside if not any(map(is_hidden, name.split("/")))]
    for name, endings in ENDINGS:
        if any(has_ending(one, *endings) for one in names):
            return name
    return "jsonl" if names and all(has_ending(one, ".json") for one in names) else "parquet"


def _batchable(feed: Feed) -> Feed:
    """A bare path has no recipe in which its user could have dealt with nulls or odd columns."""
    if unreadable := [name for name, field in feed.schema.items() if field.problem]:
        warnings.warn(f"Left out the unreadable columns {unreadable}.", FeedWarning, stacklevel=1)
        feed = feed.select([name for name in feed.schema if name not in unreadable])
    source = feed._recipe.source
    assert isinstance(source, ListedSource)
    nulls = source.null_counts()
    whole = [n for n, f in feed.schema.items() if not f.is_text and np.dtype(f.dtype).kind in "biu"]
    if known := [name for name in whole if nulls.get(name)]:
        warnings.warn(f"{known} hold nulls, and are shown as floats.", FeedWarning, stacklevel=1)
        feed = feed.cast(dict.fromkeys(known, "float64"))
    return feed


def _from_script(path: str, name: str | None) -> Feed:
    if not os.path.isfile(path):
        raise RecipeError(f"There is no file {path}.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))  # as `python file.py` would
    arguments, sys.argv = sys.argv, [path]
    try:
        names = runpy.run_path(path, run_name="feeds_target")
        found = names.get(name or "")
        found = found() if callable(found) else found
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        kind = "" if isinstance(error, FeedError) else f"{type(error).__name__}: "
        raise RecipeError(
            f"{path}{f', line {lines[-1]}' if lines else ''}: {kind}{error}"
        ) from None
    finally:
        sys.argv = arguments
    if isinstance(found, Feed):
        return found
    if name in names:
        raise RecipeError(f"{name!r} in {path} is a {type(found).__name__}, not a feed.")
    offered = nearest_names(
        name or "", [n for n, value in names.items() if isinstance(value, Feed)]
    )
    raise RecipeError(f"Name a feed, or a function that returns one, as {path}:NAME. {offered}")
