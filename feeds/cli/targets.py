"""TARGET to a feed."""

import json
import os
import re
import runpy
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import feeds
from feeds.api.feed import Feed
from feeds.core.errors import FeedError, FeedWarning, RecipeError, nearest_names
from feeds.formats.source import ListedSource
from feeds.storage.places import Stores, full_path, joined

TILEDB_FOLDERS = ("__schema", "__group")
TILEDB_FILES = ("__array_schema.tdb", "__tiledb_group.tdb")


def open_target(target: str, settings: Sequence[str], *, batchable: bool = False) -> Feed:
    """With `batchable`, stored data loses what a batch cannot hold, which is said in a warning."""
    if script := re.fullmatch(r"(.+\.py)(?::(.*))?", target, re.DOTALL):
        return _from_script(script[1], script[2])
    options = dict(map(_setting, settings))
    for_tiledb = {key: value for key, value in options.items() if "." in key}
    for_gcsfs = {key: _typed(value) for key, value in options.items() if "." not in key}
    if _is_tiledb(target, for_gcsfs, bool(for_tiledb)):
        feed = feeds.read_tiledb(target, config=for_tiledb)
    else:
        feed = feeds.read_parquet(target, storage_options=for_gcsfs)
    return _batchable(feed) if batchable else feed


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


def _is_tiledb(target: str, options: dict[str, Any], has_tiledb_settings: bool) -> bool:
    if has_tiledb_settings or target.startswith("tiledb://"):
        return True
    path = full_path(target, "TARGET")
    store = Stores(options)[path]
    return any(store.has_folder(joined(path, name)) for name in TILEDB_FOLDERS) or any(
        store.stat(joined(path, name)).result() for name in TILEDB_FILES
    )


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
