"""What lets an interrupted write go on: its recipe, and a receipt for each finished part.

Version 1 of the recipe's file is {"version", "writer", "recipe": [text]}, and a receipt is
{name: size}. Receipts are named for their writer, so those of another write never count. The
write that finishes deletes them all.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

from feeds.core.errors import DataError
from feeds.core.versions import readable_version
from feeds.formats.parquet import marker, table_logs
from feeds.storage.base import File, Store
from feeds.storage.places import joined

NAME = "_feeds-unfinished.json"
VERSION = 1
RECEIPT = re.compile(r"_feeds-([0-9a-f]{16})-(\d+)\.json")
_DAMAGED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

Sizes = dict[str, int]  # of files, by name


@dataclass(frozen=True)
class Unfinished:
    writer: str
    recipe: list[str]

    def save(self, store: Store, folder: str) -> None:
        saved = {"version": VERSION, "writer": self.writer, "recipe": self.recipe}
        store.write(joined(folder, NAME), json.dumps(saved, indent=1).encode())

    def difference(self, recipe: list[str]) -> str | None:
        for old, new in zip_longest(self.recipe, recipe, fillvalue="nothing"):
            if old != new:
                return f"it had {old!r:.200} where this feed has {new!r:.200}"
        return None

    def finished(self, store: Store, listed: Mapping[str, File]) -> dict[int, Sizes]:
        """The files of each part whose receipt and files are whole."""
        found = ((RECEIPT.fullmatch(name), file) for name, file in listed.items())
        own = {int(match[2]): file for match, file in found if match and match[1] == self.writer}
        parts = {}
        for part, data in zip(own, table_logs.contents(store, own.values()), strict=True):
            with suppress(*_DAMAGED):
                sizes = json.loads(data)
                if all(marker.PART.fullmatch(n) and listed[n].size == s for n, s in sizes.items()):
                    parts[part] = sizes
        return parts


def read_unfinished(store: Store, folder: str) -> Unfinished | None:
    """None if there is none or it is damaged: the write then starts afresh."""
    path = joined(folder, NAME)
    with suppress(*_DAMAGED):
        saved = json.loads(store.read(path, marker.MAX_BYTES) or b"")
        readable_version(saved["version"], VERSION, path, DataError)
        if RECEIPT.fullmatch(_receipt_name(saved["writer"], 0)):
            return Unfinished(saved["writer"], list(saved["recipe"]))
    return None


def write_receipt(store: Store, folder: str, writer: str, part: int, sizes: Sizes) -> None:
    store.write(joined(folder, _receipt_name(writer, part)), json.dumps(sizes).encode())


def _receipt_name(writer: str, part: int) -> str:
    return f"_feeds-{writer}-{part:05}.json"
