"""Writing an array so that, wherever the write stops, a reader finds the old one or the new.

A bucket changes one object at a time, so empty files in the array's folder say what counts:

- `feeds.<id>.begun`: the first write here has not finished.
- `feeds.<id>.ready`: the array is the draft in the folder `feeds.<id>.new`, which is being copied
  over the old one. Of several, the highest id counts.

TileDB ignores names with a dot, and a finished write leaves none of them.
"""

import contextlib
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from feeds.core.errors import DataError, FeedError, FeedWarning
from feeds.formats.tiledb.address import Address, twice

Occupant = Literal["nothing", "an unfinished write", "an array", "a damaged array", "other files"]

_OWN = re.compile(r"feeds\.(\d{8})-[0-9a-f]{8}\.(begun|new|ready)")
_FOLDERS = {"__commits", "__fragment_meta", "__fragments", "__labels", "__meta", "__schema"}


def whole_array(address: Address) -> Address:
    """Where the array's files are now. It is an error if there is none, or half of one."""
    if is_draft(address):  # it may have been put in place since
        address = replace(address, uri=address.uri.rpartition("/")[0])
    names = address.names_in()
    if ready := _ending(names, "ready"):
        return address.inside(max(ready).replace("ready", "new"))
    if _ending(names, "begun"):
        raise DataError(
            f"{address.uri} is incomplete: write_tiledb or a Stitcher's result() was interrupted, "
            "or is still running. Wait for it, or run it again; it needs no overwrite=True."
        )
    address.require_array()
    return address


def is_draft(address: Address) -> bool:
    return bool(_OWN.fullmatch(address.uri.rpartition("/")[2]))


def occupant(target: Address) -> Occupant:
    names = target.names_in()
    if _ending(names, "ready"):
        return "an array"
    is_tiledbs = all(name in _FOLDERS or _OWN.fullmatch(name) for name in names)
    if _ending(names, "begun"):
        return "an unfinished write" if is_tiledbs else "other files"
    if not names:
        with target.errors("open"):
            return "other files" if target.files().is_file(target.uri) else "nothing"
    if target.kind() == "array":
        return "an array"
    return "a damaged array" if is_tiledbs else "other files"


@contextlib.contextmanager
def replacing(target: Address) -> Iterator[Address]:
    """Where to create an array. When the block ends, it replaces whatever `target` holds."""
    names = target.names_in()
    earlier = max((int(own[1]) for own in map(_OWN.fullmatch, names) if own), default=0)
    stem = f"feeds.{earlier + 1:08}-{uuid.uuid4().hex[:8]}"
    if not names:
        _touch(target, f"{stem}.begun")
        yield target
        _require_kept(target, f"{stem}.begun")
        twice(partial(_remove, target, f"{stem}.begun"))
        return
    draft = target.inside(f"{stem}.new")
    try:
        yield draft
        _require_kept(target, f"{stem}.new")
    except BaseException:
        with contextlib.suppress(FeedError):  # the next write removes it too
            _remove(target, f"{stem}.new")
        raise
    twice(partial(_put_in_place, target, stem))
    try:
        twice(partial(_remove, target, f"{stem}.new"))
    except DataError as error:
        message = f"{target.uri} is written, but {draft.uri} is left over: delete it. {error}"
        warnings.warn(message, FeedWarning, stacklevel=2)


def _put_in_place(target: Address, stem: str) -> None:
    draft = target.inside(f"{stem}.new")
    _touch(target, f"{stem}.ready")
    # Other programs know no drafts. Without a schema, they never read a part of either array.
    for name in sorted(target.names_in(), key=lambda name: name != "__schema"):
        if not name.startswith(stem):
            _remove(target, name)
    for name in sorted(draft.names_in(), key=lambda name: name == "__schema"):
        folders = (draft.inside(name).uri, target.inside(name).uri)
        with target.errors("write"):
            if target.is_remote:
                target.files().copy_dir(*folders)
            else:
                shutil.copytree(*folders, copy_function=_link)
    _remove(target, f"{stem}.ready")


def _require_kept(target: Address, name: str) -> None:
    if name not in target.names_in():
        raise DataError(
            f"{target.uri} was replaced or deleted while it was written. Let one process write it."
        )


def _ending(names: Iterable[str], end: str) -> list[str]:
    return [name for name in names if _OWN.fullmatch(name) and name.endswith(end)]


def _touch(folder: Address, name: str) -> None:
    with folder.errors("write"):
        if not folder.is_remote:
            os.makedirs(os.path.realpath(folder.uri), exist_ok=True)
        folder.files().touch(folder.inside(name).uri)


def _remove(folder: Address, name: str) -> None:
    files, uri = folder.files(), folder.inside(name).uri
    with folder.errors("write"):
        if files.is_dir(uri):
            files.remove_dir(uri)
        elif files.is_file(uri):
            files.remove_file(uri)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        shutil.copyfile(source, target)
